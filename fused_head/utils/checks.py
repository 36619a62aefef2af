"""Checks of arguments, worded alike wherever one is taken."""

import copy
import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from .ranks import is_distributed

Fields = TypeVar("Fields")


def check_number(
    name: str, value: object, *, above: float = -math.inf, least: float = -math.inf, most: float = math.inf
) -> None:
    """Refuse anything but a finite real number with `above < value` and `least <= value <= most`."""
    if isinstance(value, bool) or not isinstance(value, (float, Real)):
        raise TypeError(f"{name} must be a number, but is {value!r}; pass a Python int or float.")
    if not (above < float(value) < math.inf and least <= float(value) <= most):
        bounds = {"above": above, "at least": least, "at most": most}
        wanted = "".join(f" and {word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))
        raise ValueError(f"{name} must be finite{wanted}, but is {value!r}.")


def check_bound(name: str, value: object, **limits: float) -> None:
    """`check_number` for an option that clips, which infinity turns off."""
    if not (isinstance(value, Real) and value == math.inf):
        check_number(name, value, **limits)


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {value!r}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown; choose one of {', '.join(choices)}.")


def check_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}; convert it with torch.as_tensor.")
    if is_distributed(value):
        raise TypeError(
            f"{name} is a DTensor; pass {name}.full_tensor(), or {name}.to_local() if this rank is to score only its "
            "own tokens."
        )
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the rest of the batch is on {device}; move it there.")


def check_integers(name: str, value: Tensor) -> None:
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, but is {value.dtype}; convert it with .long().")


def by_name(kind: type[Fields], values: Mapping[str, Any]) -> Fields:
    """The dataclass `kind`, from those of `values` that name its fields."""
    return kind(**{name: values[name] for name in vars(kind)["__dataclass_fields__"] if name in values})


def replaced_unchecked(part: Fields, values: Mapping[str, Any]) -> Fields:
    """A copy of the dataclass `part`, with those of `values` that name its fields, and without its checks."""
    part = copy.copy(part)
    vars(part).update({name: value for name, value in values.items() if name in vars(part)})
    return part
