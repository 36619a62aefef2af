"""The map from hidden states to logits."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from ..utils.checks import check_number
from ..utils.ranks import is_distributed


@dataclass(frozen=True, eq=False)
class Head:
    """A head whose logits are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`.

    Without `softcap` they are `logit_scale * (hidden @ weight.T + bias)`. The temperature divides them afterwards.
    With `group`, `weight` and `bias` are this rank's slice of the vocabulary, and the slices lie in order of rank.
    """

    weight: Tensor
    _: KW_ONLY
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    group: dist.ProcessGroup | None = None

    def __post_init__(self) -> None:
        _check_parameter("weight", self.weight)
        if self.weight.dim() != 2:
            raise ValueError(
                f"The head's weight must be (V, H), but has shape {tuple(self.weight.shape)}. If it holds several "
                "heads, make one call for each, with its (V, H) slice."
            )
        if self.bias is not None:
            _check_parameter("bias", self.bias)
            if self.bias.shape != self.weight.shape[:1] or self.bias.device != self.weight.device:
                raise ValueError(
                    f"The head's bias is {tuple(self.bias.shape)} on {self.bias.device}, but its weight is "
                    f"{tuple(self.weight.shape)} on {self.weight.device}; give one bias for each row, on that device."
                )
        check_number("logit_scale", self.logit_scale, above=0)
        if self.softcap is not None:
            check_number("softcap", self.softcap, above=0)
        if self.group is not None and not isinstance(self.group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group, but is {self.group!r}; for a mesh, pass mesh.get_group().")

    def split(self, vocab_size: int | None) -> tuple["Head", "Head | None"]:
        """The first `vocab_size` rows, and any after those."""
        rows = self.weight.shape[0]
        if vocab_size is not None and self.group is not None:
            raise ValueError("vocab_size cannot cut a sharded head; cut each rank's weight and bias, and leave it out.")
        if vocab_size is None or vocab_size == rows:
            return self, None
        if vocab_size > rows:
            raise ValueError(f"vocab_size={vocab_size}, but the head has only {rows:,} rows; pass at most that.")
        names = [name for name in ("weight", "bias", "up") if getattr(self, name, None) is not None]
        parts = {name: getattr(self, name).split([vocab_size, rows - vocab_size]) for name in names}
        first, rest = (replace(self, **{name: pair[side] for name, pair in parts.items()}) for side in (0, 1))
        return first, rest


@dataclass(frozen=True, eq=False, kw_only=True)
class LowRankHead(Head):
    """A head that adds `down(hidden) @ up.T` to `hidden @ weight.T`, as LoRA does."""

    down: Callable[[Tensor], Tensor]
    up: Tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_parameter("adapter", self.up)

    def widened(self, hidden: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The two products as one: the wider hidden states, and the weight's frozen and trained columns."""
        padding = (0, -self.up.shape[1] % 8)
        down, up = (torch.nn.functional.pad(matrix, padding) for matrix in (self.down(hidden), self.up))
        hidden = torch.cat([hidden, down.to(hidden.dtype)], dim=1)
        if self.weight.requires_grad:
            return hidden, None, torch.cat([self.weight, up], dim=1)
        return hidden, self.weight, up


def _check_parameter(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"The head's {name} must be a tensor, but is a {type(value).__name__}.")
    if is_distributed(value):
        raise TypeError(
            f"The head's {name} is a DTensor, and an FSDP2 shard looks like a vocabulary shard. Call "
            "attach(model) before sharding, or pass this rank's slice of the vocabulary as Head(slice, group=group)."
        )
    if value.is_meta:
        raise ValueError(f"The head's {name} is on the meta device; load the model's weights onto a real device.")
    if value.numel() == 0:
        raise ValueError(
            f"The head's {name} is empty, as under ZeRO-3 outside the head's forward. Call attach(model), which "
            "computes inside that forward, where the parameter is gathered."
        )
    if not value.is_floating_point() or value.element_size() < 2:
        raise TypeError(f"The head's {name} is {value.dtype}; keep the head unquantised, in 16, 32 or 64-bit floats.")
