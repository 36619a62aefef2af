"""The results of the entry points."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import register_dataclass


@dataclass
class TokenStats:
    """Differentiable, in the shape of `token_ids`, and 0 where masked. What was not asked for is None.

    `score_logps`, `top_ids` and `top_logps` have one more axis. `top_ids` is -1 where masked, and `is_top1` False.
    `is_top1` is False for a tie too. `log_sum_sq_probs` has no gradient.
    """

    logps: Tensor
    entropy: Tensor | None
    full_logps: Tensor | None
    score_logps: Tensor | None = None
    top_ids: Tensor | None = None
    top_logps: Tensor | None = None
    logsumexp: Tensor | None = None
    is_top1: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.logps.device


class _LateMetrics:
    """`metrics` may be given as a `partial`. It runs when they are first read, which may be after the backward pass."""

    def __post_init__(self) -> None:
        if isinstance(self.metrics, partial):
            self._compute_metrics = vars(self).pop("metrics")

    @cached_property
    @torch.compiler.disable
    def metrics(self) -> dict[str, Tensor]:
        return vars(self).pop("_compute_metrics")()

    def __getstate__(self) -> dict[str, Any]:
        return {"metrics": self.metrics, **vars(self)}


@dataclass
class LossOutput(_LateMetrics):
    """`logps`, `entropy` and `divergence` are differentiable, in the shape of `token_ids`, and 0 where masked.

    `entropy` is None when neither the metrics nor the loss asks for it, and `divergence` without a teacher.
    `metrics` holds 0-d tensors.
    """

    loss: Tensor
    logps: Tensor
    entropy: Tensor | None
    metrics: dict[str, Tensor] = field()
    divergence: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.loss.device


@dataclass
class DistillationOutput:
    """`divergence` and the student's `logps` are differentiable, have an entry for each token, and are 0 where masked.

    `logps` is None if the call had no `token_ids`.
    """

    loss: Tensor
    divergence: Tensor
    logps: Tensor | None
    metrics: dict[str, Tensor]

    @property
    def device(self) -> torch.device:
        return self.loss.device


# DDP and FSDP look through a module's output for the tensors to hook.
register_dataclass(TokenStats)
register_dataclass(LossOutput)
register_dataclass(DistillationOutput)
