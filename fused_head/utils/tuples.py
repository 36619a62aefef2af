"""Named tuples of tensors, which may nest and may hold None."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

Tensors = TypeVar("Tensors")


def map_tensors(function: Callable[..., Any], first: Tensors, *others: Tensors) -> Tensors:
    """`function` of each tensor and its like in `others`. This runs often, and is many times quicker than a pytree."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, tuple):
        return type(first)(*(map_tensors(function, *fields) for fields in zip(first, *others, strict=True)))
    return first
