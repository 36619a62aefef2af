"""A row's softmax as a few sums, the outputs that come of it, and the derivative of those."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.tuples import map_tensors


class Stats(NamedTuple):
    """The differentiable per-row outputs, or a loss's gradients with respect to them (None for no gradient)."""

    logps: Tensor
    entropy: Tensor | None = None
    full_logps: Tensor | None = None
    logsumexp: Tensor | None = None
    score_logps: Tensor | None = None  # (n, K): at `score_ids`, and then at the likeliest ids
    divergence: Tensor | None = None  # from the teacher
    untempered_logps: Tensor | None = None  # beside a divergence

    def at(self, rows: slice | Tensor) -> "Stats":
        return map_tensors(lambda each: each[rows], self)

    @property
    def others(self) -> frozenset[str]:
        """The names of what is here besides the log-probs."""
        return frozenset(name for name, each in zip(self._fields[1:], self[1:], strict=True) if each is not None)

    def nonzero_rows(self) -> Tensor:
        return torch.column_stack([each for each in self if each is not None]).any(1)


class Softmax(NamedTuple):
    """Each row's softmax, in terms of u = multiplier * (z - base)."""

    target: Tensor  # the target's score
    base: Tensor  # the target's score too, unless exp(u) could then overflow
    peak: Tensor  # the best score, which may leave the target out
    rest: Tensor  # the sum of exp(u) over all but the target: leaving it out keeps 1 - p exact as p nears 1
    moment: Tensor  # the sum of exp(u) * u over the same
    total: Tensor  # `rest` with the target
    mean: Tensor  # the mean of u under the softmax
    logps: Tensor
    entropy: Tensor

    @classmethod
    def from_sums(
        cls, target: Tensor, base: Tensor, peak: Tensor, rest: Tensor, moment: Tensor, multiplier: Tensor
    ) -> "Softmax":
        own = multiplier * (target - base)
        total = rest + own.exp()
        log_total = torch.where(own == 0, rest.log1p(), total.log())
        mean = (moment + own.exp() * own.nan_to_num(math.nan)) / total
        return cls(target, base, peak, rest, moment, total, mean, own - log_total, log_total - mean)


class Coefficients(NamedTuple):
    """The gradient with respect to z: `exp(u) * (full + is_kept * (kept + entropy * u))`, or `target` there."""

    full: Tensor
    kept: Tensor
    entropy: Tensor
    target: Tensor


def coefficients(multiplier: Tensor, whole: Softmax, truncated: Softmax | None, grad_outputs: Stats) -> Coefficients:
    softmax = truncated or whole
    kept = -grad_outputs.logps / softmax.total
    target = -kept * softmax.rest
    full = entropy = torch.zeros_like(kept)
    if grad_outputs.entropy is not None:
        entropy = -grad_outputs.entropy / softmax.total
        kept = kept - entropy * softmax.mean
        u = (multiplier * (softmax.target - softmax.base)).clamp(min=-1e30)
        target = target + entropy * u.exp() * (u - softmax.mean)
    if grad_outputs.full_logps is not None:
        full = -grad_outputs.full_logps / whole.total
        target = target - full * whole.rest
    return Coefficients(*torch.stack([full, kept, entropy, target]) * multiplier)
