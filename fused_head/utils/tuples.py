"""Named tuples of tensors, which may nest and may hold None."""

from collections.abc import Callable
from typing import Any, TypeVar

Tensors = TypeVar("Tensors")


def map_tensors(function: Callable[..., Any], first: Tensors, *others: Tensors) -> Tensors:
    """`function` of each tensor and its like in `others`. This runs often, and is many times quicker than a pytree."""
    if not isinstance(first, tuple):
        return first if first is None else function(first, *others)
    if others:
        fields = [
            None if alike[0] is None else map_tensors(function, *alike) for alike in zip(first, *others, strict=True)
        ]
    else:
        fields = [
            None if field is None else map_tensors(function, field) if isinstance(field, tuple) else function(field)
            for field in first
        ]
    make: Any = type(first)
    return make(*fields)
