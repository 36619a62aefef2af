"""A row's softmax as a few sums, the outputs that come of it, and the derivative of those."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Stats(NamedTuple):
    """The differentiable per-row outputs, or a loss's slopes with respect to them (None for no slope)."""

    logps: Tensor
    entropy: Tensor | None = None
    full_logps: Tensor | None = None

    def at(self, rows: slice | Tensor) -> "Stats":
        return Stats(self.logps[rows], *(None if each is None else each[rows] for each in self[1:]))

    @property
    def logps_only(self) -> bool:
        return self.entropy is None and self.full_logps is None


class Softmax(NamedTuple):
    """Each row's softmax, in terms of u = gain * (z - base)."""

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
        cls, target: Tensor, base: Tensor, peak: Tensor, rest: Tensor, moment: Tensor, gain: Tensor
    ) -> "Softmax":
        own = gain * (target - base)
        total = rest + own.exp()
        log_total = torch.where(own == 0, rest.log1p(), total.log())
        mean = (moment + own.exp() * own.nan_to_num(math.nan)) / total
        return cls(target, base, peak, rest, moment, total, mean, own - log_total, log_total - mean)


class Coefficients(NamedTuple):
    """The gradient with respect to z: `exp(u) * (everywhere + kept * (inside + tilt * u))`, and `target` there."""

    everywhere: Tensor
    inside: Tensor
    tilt: Tensor
    target: Tensor


def coefficients(gain: Tensor, full: Softmax, truncated: Softmax | None, slopes: Stats) -> Coefficients:
    softmax = truncated or full
    inside = -slopes.logps / softmax.total
    target = -inside * softmax.rest
    everywhere = tilt = torch.zeros_like(inside)
    if slopes.entropy is not None:
        tilt = -slopes.entropy / softmax.total
        inside = inside - tilt * softmax.mean
        u = (gain * (softmax.target - softmax.base)).clamp(min=-1e30)
        target = target + tilt * u.exp() * (u - softmax.mean)
    if slopes.full_logps is not None:
        everywhere = -slopes.full_logps / full.total
        target = target - everywhere * full.rest
    return Coefficients(*torch.stack([everywhere, inside, tilt, target]) * gain)
