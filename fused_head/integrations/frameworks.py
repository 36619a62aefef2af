"""Finding a framework's hooks, and the error for one that is missing."""

from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any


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
