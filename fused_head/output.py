"""The results of the two entry points."""

from dataclasses import dataclass

from torch import Tensor
from torch.utils._pytree import register_dataclass


@dataclass
class TokenStats:
    """Differentiable, in the shape of `token_ids`, and 0 where masked. What was not asked for is None."""

    logps: Tensor
    entropy: Tensor | None
    full_logps: Tensor | None


@dataclass
class LossOutput:
    """`logps` and `entropy` are differentiable, in the shape of `token_ids`, and 0 where masked.

    `entropy` is None when neither the metrics nor the loss asks for it. `metrics` holds 0-d tensors.
    """

    loss: Tensor
    logps: Tensor
    entropy: Tensor | None
    metrics: dict[str, Tensor]


# DDP and FSDP look through a module's output for the tensors to hook.
register_dataclass(TokenStats)
register_dataclass(LossOutput)
