"""Options as Liger's users give them."""

from typing import Any

from torch import Tensor


def number(value: Any) -> Any:
    """A schedule may keep an option in a tensor. As in Liger, it gets no gradient."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
