"""Every per-token quantity, declared once: the outputs, and the sums that they come from.

The engine's *logits* z are the matmul's result plus the bias or, under a soft cap, the tanh of that. The softmax is
that of `multiplier * z`, so the logit scale, the cap's height and the temperature cost nothing per element.

The kernels pass some of these tuples as tables with a row for each field, and find a field by its name.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.tuples import map_tensors


class Stats(NamedTuple):
    """A call's outputs for each row, or a loss's gradients with respect to them. What is absent is None."""

    logps: Tensor
    entropy: Tensor | None = None
    full_logps: Tensor | None = None  # without truncation
    logsumexp: Tensor | None = None
    mean_logits: Tensor | None = None  # under `class_weights`, and after the multiplier
    score_logps: Tensor | None = None  # (n, K): at `score_ids`, and then at the likeliest ids
    tail_logps: Tensor | None = None  # of all the ids outside `score_ids` together
    divergence: Tensor | None = None  # from the teacher
    untempered_logps: Tensor | None = None  # beside a divergence
    # The rest have no gradient.
    picked_ids: Tensor | None = None  # the ids of `score_logps`
    teacher_entropy: Tensor | None = None
    is_top1: Tensor | None = None  # whether the target is likelier than every other id
    log_sum_sq_probs: Tensor | None = None
    acceptance: Tensor | None = None  # the chance that the teacher accepts the student's draft token

    def at(self, rows: slice | Tensor) -> "Stats":
        return map_tensors(lambda values: values[rows], self)

    @property
    def others(self) -> frozenset[str]:
        """The names of what is here besides the log-probs."""
        return frozenset(name for name in self._fields[1:] if getattr(self, name) is not None)

    def differentiable(self) -> "Stats":
        return Stats(self.logps, *self[1:NUM_DIFFERENTIABLE])

    def nonzero_rows(self) -> Tensor:
        return torch.column_stack([values for values in self if values is not None]).any(1)

    def nan_or_zero(self, stats: "RowStats") -> Tensor:
        """0, unless one of these gradients or a row's softmax is not finite."""
        return (
            torch.column_stack([values for values in (*self, stats.softmax.total) if values is not None]).mul_(0).sum()
        )


NUM_DIFFERENTIABLE = Stats._fields.index("picked_ids")


class TileSums(NamedTuple):
    """What the first matmul leaves for each tile of columns in each row. Its exponents are to the base 2."""

    maximum: Tensor
    rest: Tensor
    moment: Tensor
    squares: Tensor


class Softmax(NamedTuple):
    """Each row's softmax, in terms of u = multiplier * (z - base)."""

    target: Tensor  # the target's logit
    base: Tensor  # the target's logit too, unless exp(u) could then overflow
    maximum: Tensor  # the largest other logit. Unless `is_top1` is asked for, it may be the target's too
    rest: Tensor  # the sum of exp(u) over all but the target: leaving it out keeps 1 - p exact as p nears 1
    moment: Tensor  # the sum of exp(u) * u over the same
    squares: Tensor  # the sum of exp(2 u) over the same, or 0 if nothing asks for it
    total: Tensor  # `rest` with the target
    mean: Tensor  # the mean of u under the softmax
    logps: Tensor
    entropy: Tensor

    @classmethod
    def from_sums(cls, multiplier: Tensor, target: Tensor, base: Tensor, sums: TileSums) -> "Softmax":
        """`sums` are those of the whole row, with natural exponents."""
        own = multiplier * (target - base)
        total = sums.rest + own.exp()
        log_total = torch.where(own == 0, sums.rest.log1p(), total.log())
        mean = (sums.moment + own.exp() * own.nan_to_num(math.nan)) / total
        logps, entropy = own - log_total, log_total - mean
        return cls(target, base, **sums._asdict(), total=total, mean=mean, logps=logps, entropy=entropy)

    def log_sum_sq_probs(self) -> Tensor:
        return torch.logaddexp(2 * self.logps, self.squares.log() - 2 * self.total.log())


class Picks(NamedTuple):
    """(n, K): a row's `score_ids` and then its likeliest ids, counted over the whole vocabulary, with -1 as padding."""

    ids: Tensor
    logits: Tensor
    logps: Tensor  # 0 for padding, and -inf outside a truncated softmax


class Tail(NamedTuple):
    """The ids outside `score_ids`. They have a softmax of their own, so that no part of it is found by subtraction."""

    softmax: Softmax  # leaves the target out too
    log_mass: Tensor  # the probability of that softmax's ids
    logps: Tensor  # the same with the target, unless that is among `score_ids`


class Acceptance(NamedTuple):
    """The sum over the ids of min(p, q), where q is the student's probability and p the teacher's."""

    log: Tensor
    # The shares of it that are q, and so have a gradient: the target's, and that of all other ids.
    target_share: Tensor
    rest_share: Tensor


class Divergence(NamedTuple):
    value: Tensor
    rest: Tensor  # the sum, without the target, of the value's derivatives with respect to the student's log-probs
    untempered: Softmax | None  # the student's
    acceptance: Acceptance | None


class RowStats(NamedTuple):
    """All that is known of some rows once their logits are gone."""

    softmax: Softmax
    truncated: Softmax | None = None
    mean_logits: Tensor | None = None
    picks: Picks | None = None
    tail: Tail | None = None
    teacher: Softmax | None = None
    divergence: Divergence | None = None

    @classmethod
    def joined(cls, chunks: Sequence["RowStats"]) -> "RowStats":
        if len(chunks) == 1:
            return chunks[0]
        # One launch for the softmax, which every call has.
        fields = [field for field in zip(*(chunk.softmax for chunk in chunks), strict=True) if field[0] is not None]
        table = torch.cat([part for field in fields for part in field]).view(len(fields), -1)
        others = zip(*(chunk[1:] for chunk in chunks), strict=True)
        return cls(Softmax(*table.unbind()), *(map_tensors(concatenated, *parts) for parts in others))

    def at(self, rows: slice | Tensor) -> "RowStats":
        return map_tensors(lambda values: values[rows], self)

    def outputs(self, multiplier: Tensor, asked: Collection[str]) -> Stats:
        """`asked` names the outputs that a call has only on request."""
        softmax, divergence = self.truncated or self.softmax, self.divergence
        return Stats(
            logps=softmax.logps,
            entropy=softmax.entropy,
            full_logps=self.softmax.logps if self.truncated else None,
            logsumexp=softmax.total.log().addcmul_(multiplier, softmax.base) if "logsumexp" in asked else None,
            mean_logits=self.mean_logits,
            score_logps=self.picks.logps if self.picks else None,
            tail_logps=self.tail.logps if self.tail else None,
            divergence=divergence.value if divergence else None,
            untempered_logps=divergence.untempered.logps if divergence and divergence.untempered else None,
            picked_ids=self.picks.ids if self.picks else None,
            teacher_entropy=self.teacher.entropy if self.teacher else None,
            is_top1=self.softmax.target > self.softmax.maximum if "is_top1" in asked else None,
            log_sum_sq_probs=softmax.log_sum_sq_probs() if "log_sum_sq_probs" in asked else None,
            acceptance=divergence.acceptance.log.exp() if divergence and divergence.acceptance else None,
        )

    def with_nans(self, grad_logps: Tensor) -> Tensor:
        """`grad_logps`, with NaN where a row's softmax has one. Such a row is never skipped for a gradient of 0."""
        return grad_logps.add(self.softmax.total, alpha=0)


def concatenated(*parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Coefficients(NamedTuple):
    """The gradient with respect to z: `exp(u) * (full + is_kept * (kept + entropy * u))`, or `target` there.

    If the call `has_dense_mean`, `mean * class_weights` is added to it.
    """

    full: Tensor
    kept: Tensor
    entropy: Tensor
    mean: Tensor
    target: Tensor

    @classmethod
    def of(cls, multiplier: Tensor, whole: Softmax, truncated: Softmax | None, grad_outputs: Stats) -> "Coefficients":
        softmax = truncated or whole
        kept = -grad_outputs.logps / softmax.total
        target = -kept * softmax.rest
        if grad_outputs.logsumexp is not None:
            kept = kept.addcdiv(grad_outputs.logsumexp, softmax.total)
            target = target.addcmul(grad_outputs.logsumexp, softmax.logps.exp())
        full = entropy = zeros = torch.zeros_like(kept)
        if grad_outputs.entropy is not None:
            entropy = -grad_outputs.entropy / softmax.total
            kept = kept - entropy * softmax.mean
            u = (multiplier * (softmax.target - softmax.base)).clamp(min=-1e30)
            target = target + entropy * u.exp() * (u - softmax.mean)
        if grad_outputs.full_logps is not None:
            full = -grad_outputs.full_logps / whole.total
            target = target - full * whole.rest
        mean = zeros if grad_outputs.mean_logits is None else grad_outputs.mean_logits
        return cls(*torch.stack(cls(full, kept, entropy, mean, target)) * multiplier)


class DivergenceRow(NamedTuple):
    """What turns a row of both heads' logits into log-probs. q is the student's softmax, and p the teacher's."""

    q_multiplier: Tensor
    q_base: Tensor
    q_total: Tensor
    q_rest: Tensor
    q_logp: Tensor  # the target's
    p_multiplier: Tensor
    p_base: Tensor
    p_total: Tensor
    p_rest: Tensor
    p_logp: Tensor
    # The shares in the JSD's mixture. Either may be too small to be found from the other in float32.
    q_share: Tensor
    p_share: Tensor
    untempered_multiplier: Tensor
    untempered_base: Tensor


class DivergenceSums(NamedTuple):
    """What one pass over both heads' logits adds up. All but `target_value` leave the target out."""

    value: Tensor
    rest: Tensor  # as in `Divergence`
    untempered_rest: Tensor
    distance: Tensor  # the sum of |p - q|. This and the last two are 0 unless the call has an `Acceptance`
    target_value: Tensor
    log_overlap: Tensor  # the logarithm of the sum of min(p, q), which itself may underflow
    log_below: Tensor  # the same over the ids at which q < p


class DivergenceCoefficients(NamedTuple):
    """The factors on each output in the gradient of the student's logits, and the sums that it needs."""

    divergence: Tensor
    logps: Tensor
    logsumexp: Tensor
    untempered: Tensor  # on the untempered exponentials
    below: Tensor  # on q over the acceptance, at the ids besides the target at which q < p
    rest: Tensor
    untempered_rest: Tensor
    log_acceptance: Tensor
