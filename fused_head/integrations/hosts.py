"""What every adapter needs: a framework's hooks, and the engine's options."""

from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from ..engine import Settings


def checked_engine_options(engine_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """An adapter's `engine_options` as a new dict of keywords for the engine, with every name and value checked."""
    if engine_options is None:
        return {}
    if not isinstance(engine_options, Mapping):
        raise TypeError(f'engine_options is {engine_options!r}; pass a dict, such as {{"backend": "torch"}}.')
    if "temperature" in engine_options:
        raise ValueError('engine_options has "temperature", which belongs to the framework; set it there.')
    known = [field.name for field in fields(Settings)]
    if unknown := [repr(name) for name in engine_options if name not in known]:
        raise ValueError(f"engine_options has no option {' or '.join(unknown)}; it takes {', '.join(known)}.")
    try:
        Settings(**engine_options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"engine_options: {error}") from None
    return dict(engine_options)


def missing_hook(framework: str, hook: str) -> ImportError:
    """The error for a framework that is not installed, or whose release does not have `hook`."""
    try:
        installed = f"{framework} {version(framework)}"
    except PackageNotFoundError:
        return ImportError(f"fused_head needs {hook}, but {framework} is not installed; install it.")
    return ImportError(
        f"fused_head needs {hook}, but the installed {installed} does not provide it. If that release is old, upgrade "
        f"{framework}. If it is new, the hook has changed: upgrade fused_head, or use a release that its "
        "docs/limits.md lists as tested."
    )


def find_hook(module: str, name: str) -> Any:
    """`module.name` of a framework, or the error of `missing_hook`."""
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise missing_hook(module.partition(".")[0], f"{module}.{name}") from error
