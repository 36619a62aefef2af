"""The result of a loss call."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class LossOutput:
    """`logps` and `entropy` are differentiable, in the shape of `token_ids`, and 0 where masked.

    `entropy` is None when neither the metrics nor the loss asks for it. `metrics` holds 0-d tensors.
    """

    loss: Tensor
    logps: Tensor
    entropy: Tensor | None
    metrics: dict[str, Tensor]
