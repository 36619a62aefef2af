"""Options that users give to a loss or an adapter."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from .engine import EngineOptions


def checked_engine_options(engine_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """An adapter's `engine_options` as a new dict of keywords for the engine, with every name and value checked."""
    if engine_options is None:
        return {}
    if not isinstance(engine_options, Mapping):
        raise TypeError(f'engine_options is {engine_options!r}; pass a dict, such as {{"backend": "torch"}}.')
    if "temperature" in engine_options:
        raise ValueError('engine_options has "temperature", which belongs to the framework; set it there.')
    known = [field.name for field in fields(EngineOptions)]
    if unknown := [repr(name) for name in engine_options if name not in known]:
        raise ValueError(f"engine_options has no option {' or '.join(unknown)}; it takes {', '.join(known)}.")
    try:
        EngineOptions(**engine_options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"engine_options: {error}") from None
    return dict(engine_options)
