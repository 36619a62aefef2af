"""The options of a divergence from a teacher, and its value from the teacher's top K."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..engine import Stats
from ..inputs import Arguments
from ..utils.checks import check_choice, check_count, check_number

DRAFT_DIVERGENCES = ("total_variation", "lk_alpha", "lk_lambda")
DIVERGENCES = ("forward_kl", "reverse_kl", "jsd", *DRAFT_DIVERGENCES)
# A log-prob under this comes of a logit of -inf.
NEVER = -1e18
# The teacher's rest is found by subtraction, so one under this may be nothing but rounding.
LOG_ROUNDING = -11.0


@dataclass(frozen=True)
class Distillation:
    distillation: str | None = None
    distillation_coef: float = 1.0
    jsd_beta: float = 0.5
    tail: str = "bucket"
    vocab_size: int | None = None
    lk_eta: float = 3.0

    def __post_init__(self) -> None:
        if self.distillation is None:
            if given := [field.name for field in fields(self) if getattr(self, field.name) != field.default]:
                raise ValueError(f"{given[0]} has no effect without a teacher; pass distillation too, or leave it out.")
            return
        check_choice("distillation", self.distillation, DIVERGENCES)
        check_number("distillation_coef", self.distillation_coef, least=0)
        check_number("jsd_beta", self.jsd_beta)
        if not 0 < self.jsd_beta < 1:
            raise ValueError(
                f"jsd_beta must lie strictly between 0 and 1, but is {self.jsd_beta}; for 0 and 1, other libraries "
                'mean "forward_kl" and "reverse_kl".'
            )
        if self.distillation != "jsd" and self.jsd_beta != Distillation.jsd_beta:
            raise ValueError(f'jsd_beta has no effect under "{self.distillation}"; leave it out, or pass "jsd".')
        check_number("lk_eta", self.lk_eta, least=0)
        if self.distillation != "lk_lambda" and self.lk_eta != Distillation.lk_eta:
            raise ValueError(f'lk_eta has no effect under "{self.distillation}"; leave it out, or pass "lk_lambda".')
        check_choice("tail", self.tail, ("bucket", "renormalize", "drop"))
        if self.tail == "drop" and self.distillation != "forward_kl":
            raise ValueError(
                f'tail="drop" is for "forward_kl", not "{self.distillation}"; pass "bucket" or "renormalize".'
            )
        if self.vocab_size is not None:
            check_count("vocab_size", self.vocab_size)

    def check_arguments(self, arguments: Arguments, grad_samples: int | None) -> None:
        whole, top = ("teacher_hidden", "teacher_head"), ("teacher_ids", "teacher_logps")
        given = tuple(name for name in (*whole, *top) if getattr(arguments, name) is not None)
        if self.distillation is None:
            if given:
                raise ValueError(f'{given[0]} needs a divergence; pass the loss one, as distillation="reverse_kl".')
            return
        if given not in (whole, top):
            raise ValueError(
                "Pass the teacher either as teacher_hidden and teacher_head, or as teacher_ids and teacher_logps; the "
                f"call has {' and '.join(given) or 'none of them'}."
            )
        if given == top and self.distillation in DRAFT_DIVERGENCES:
            raise ValueError(
                f'"{self.distillation}" compares the two probabilities of every id, which a teacher\'s top K does not '
                "give. Pass teacher_hidden and teacher_head in place of teacher_ids and teacher_logps, or choose a KL "
                'or "jsd".'
            )
        if given == whole and self.tail != Distillation.tail:
            raise ValueError(f'tail="{self.tail}" is for a teacher\'s top K; with teacher_head, leave it out.')
        if given == whole and grad_samples:
            raise ValueError(
                "grad_samples cannot estimate a divergence over the whole vocabulary; leave it out, or pass the "
                "teacher's top K as teacher_ids and teacher_logps."
            )

    def from_top_k(self, stats: Stats, teacher_logps: Tensor, in_tail: Tensor | None) -> Tensor:
        """The teacher's K ids are the last of `stats.score_logps`. `in_tail` flags those before that it lacks."""
        assert stats.score_logps is not None
        size, logp = teacher_logps.shape[1], teacher_logps
        logq = stats.score_logps[:, -size:].masked_fill(logp.isneginf(), -torch.inf)
        if stats.tail_logps is not None:
            rest = stats.tail_logps[:, None]
            if in_tail is not None:
                others = stats.score_logps[:, :-size].masked_fill(~in_tail, -torch.inf)
                rest = torch.cat([rest.clamp(min=2 * NEVER), others], 1).logsumexp(1, keepdim=True)
            teacher_rest = (-logp.logsumexp(1, keepdim=True).clamp(max=-1e-7).expm1()).log()
            is_empty = (rest < NEVER) & (teacher_rest < LOG_ROUNDING)
            logq, logp = (
                torch.cat([logq, rest], 1),
                torch.cat([logp, teacher_rest.masked_fill(is_empty, -torch.inf)], 1),
            )
        values, derivatives = self._of_outcomes(logq.detach().double(), logp)
        return _WithDerivatives.apply(logq, values.to(logq.dtype), derivatives.to(logq.dtype))

    def _of_outcomes(self, logq: Tensor, logp: Tensor) -> tuple[Tensor, Tensor]:
        """From the student's and the teacher's log-probs: each row's divergence, and its derivatives."""
        if self.tail == "renormalize":
            logp = _normalised(logp)
        if self.tail != "drop":
            # With a bucket they add up to 1 already, but only to float32's precision.
            logq = _normalised(logq)
        q, p, gap = logq.exp(), logp.exp(), logq - logp
        if self.distillation == "forward_kl":
            values, derivatives = -_times(p, gap), -p
        elif self.distillation == "reverse_kl":
            values = derivatives = _times(q, gap)
        else:
            mixture = ((1 - self.jsd_beta) * q + self.jsd_beta * p).log()
            derivatives = (1 - self.jsd_beta) * _times(q, logq - mixture)
            values = derivatives + self.jsd_beta * _times(p, logp - mixture)
        if self.tail != "drop":
            derivatives = derivatives - q * derivatives.sum(1, keepdim=True)
        return values.sum(1), derivatives


def with_other_rows(stats: Stats, logsumexp: Tensor, entropy: Tensor) -> Stats:
    """The whole head's outputs, from those of its first `vocab_size` rows and the other rows' own two."""
    assert stats.logsumexp is not None and stats.entropy is not None
    gap = (logsumexp - stats.logsumexp).clamp(min=-1e4)
    shift = softplus(gap, threshold=50)
    return stats._replace(
        logps=stats.logps - shift,
        entropy=shift + torch.lerp(stats.entropy, entropy - gap, gap.sigmoid()),
        logsumexp=stats.logsumexp + shift,
    )


def beats_other_rows(stats: Stats, other_rows: Stats) -> Tensor:
    """Whether the target's logit is above that of the likeliest row past `vocab_size`."""
    assert stats.logsumexp is not None and other_rows.logsumexp is not None and other_rows.score_logps is not None
    terms = torch.stack([stats.logps, stats.logsumexp, -other_rows.score_logps[:, 0], -other_rows.logsumexp])
    # The two come from different softmaxes, so a tie shows only to within their rounding.
    return terms.sum(0) > 8 * torch.finfo(terms.dtype).eps * (1 + terms.abs().sum(0))


def _normalised(logps: Tensor) -> Tensor:
    return logps - logps.logsumexp(1, keepdim=True).nan_to_num(torch.nan, neginf=0)


def _times(probabilities: Tensor, values: Tensor) -> Tensor:
    return (probabilities * values).masked_fill(probabilities == 0, 0)


class _WithDerivatives(torch.autograd.Function):
    """`values` as a function of `inputs`. Its gradient is one product, so it is a multiple of what was predicted."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, values: Tensor, derivatives: Tensor) -> Tensor:
        ctx.save_for_backward(derivatives)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        # A token that the caller gives no weight may have an infinite divergence.
        weights = grad_output[:, None]
        return (weights * ctx.saved_tensors[0]).masked_fill_(weights == 0, 0), None, None
