"""A distillation loss's options, and the divergence from a teacher's top K."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from ..engine import EngineOptions
from ..inputs import Arguments
from ..utils.checks import by_name, check_choice, check_number, replaced_unchecked
from .terms import Normalizer

# The logarithm of the top K's whole probability is capped at this, so that the bucket for the rest is never empty.
MOST_LOG_MASS = -1e-7


@dataclass(frozen=True)
class Divergence:
    loss_type: str
    jsd_beta: float = 0.5
    tail: str = "bucket"
    temperature: float = 1.0
    cross_entropy_coef: float = 0.0

    def __post_init__(self) -> None:
        check_choice("loss_type", self.loss_type, ("forward_kl", "reverse_kl", "jsd"))
        check_number("jsd_beta", self.jsd_beta)
        if not 0 < self.jsd_beta < 1:
            raise ValueError(
                f"jsd_beta must lie strictly between 0 and 1, but is {self.jsd_beta}; for 0 and 1, other libraries "
                'mean "forward_kl" and "reverse_kl".'
            )
        check_choice("tail", self.tail, ("bucket", "renormalize", "drop"))
        if self.tail == "drop" and self.loss_type != "forward_kl":
            raise ValueError(
                f'tail="drop" is for "forward_kl", not "{self.loss_type}"; pass "bucket" or "renormalize".'
            )
        check_number("temperature", self.temperature, above=0)
        check_number("cross_entropy_coef", self.cross_entropy_coef, least=0)

    def of_top_k(self, logq: Tensor, logp: Tensor) -> tuple[Tensor, Tensor]:
        """From the student's and the teacher's (n, K) log-probs: each row's divergence, and its derivatives."""
        if self.tail == "renormalize":
            logq, logp = (
                each - each.logsumexp(1, keepdim=True).nan_to_num(torch.nan, neginf=0) for each in (logq, logp)
            )
        elif self.tail == "bucket":
            masses = [each.logsumexp(1, keepdim=True) for each in (logq, logp)]
            rests = [(-each.clamp(max=MOST_LOG_MASS).expm1()).log() for each in masses]
            logq, logp = torch.cat([logq, rests[0]], 1), torch.cat([logp, rests[1]], 1)
        q, p, gap = logq.exp(), logp.exp(), logq - logp
        if self.loss_type == "forward_kl":
            values, derivatives = -_times(p, gap), -p
        elif self.loss_type == "reverse_kl":
            values = _times(q, gap)
            derivatives = values + q
        else:
            mixture = torch.lerp(q, p, self.jsd_beta).log()
            derivatives = (1 - self.jsd_beta) * _times(q, logq - mixture)
            values = derivatives + self.jsd_beta * _times(p, logp - mixture)
        if self.tail == "renormalize":
            derivatives = derivatives - q * derivatives.sum(1, keepdim=True)
        elif self.tail == "bucket":
            through_rest = (derivatives[:, -1:] / q[:, -1:]).masked_fill(masses[0] > MOST_LOG_MASS, 0)
            derivatives = derivatives[:, :-1] - q[:, :-1] * through_rest
        return values.sum(1), derivatives


def _times(probabilities: Tensor, values: Tensor) -> Tensor:
    return (probabilities * values).masked_fill(probabilities == 0, 0)


class DistillationConfig:
    """It does not change once it is built."""

    def __init__(self, loss_type: str, options: Mapping[str, Any]) -> None:
        known = [field.name for part in (Divergence, Normalizer, EngineOptions) for field in fields(part)]
        for name in options:
            if name not in known:
                raise ValueError(f'DistillationLoss has no option "{name}"; it takes {", ".join(known[1:])}.')
        given = {"loss_type": loss_type, "normalizer": "token_mean", **options}
        divergence, engine = by_name(Divergence, given), by_name(EngineOptions, given)
        if divergence.loss_type != "jsd" and divergence.jsd_beta != Divergence.jsd_beta:
            raise ValueError(f'jsd_beta has no effect under "{divergence.loss_type}"; leave it out, or pass "jsd".')
        if (engine.top_k or 0) > 0 or (engine.top_p or 1) < 1:
            raise ValueError(
                "DistillationLoss does not truncate the student's softmax, so it takes no top_k or top_p. For the "
                "teacher's top K, pass teacher_ids and teacher_logps to the call."
            )
        self.loss_type, self.options = loss_type, options
        self.divergence, self.normalizer, self.engine = divergence, by_name(Normalizer, given), engine
        # Whatever decides a branch is settled here, since `with_tensors` makes the numbers unreadable.
        self.has_cross_entropy = bool(divergence.cross_entropy_coef)
        self.has_two_softmaxes = self.has_cross_entropy and bool(divergence.temperature != 1)
        # The options as numbers, whatever `with_tensors` does, for the engine's operator.
        self.numbers = divergence

    def values(self) -> dict[str, Any]:
        return vars(self.divergence) | vars(self.normalizer) | vars(self.engine)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        parts = {part: replaced_unchecked(getattr(self, part), tensors) for part in ("divergence", "normalizer")}
        return replaced_unchecked(self, parts)

    def check_arguments(self, arguments: Arguments) -> None:
        whole, top = ("teacher_hidden", "teacher_head"), ("teacher_ids", "teacher_logps")
        given = tuple(name for name in (*whole, *top) if getattr(arguments, name) is not None)
        if given not in (whole, top):
            raise ValueError(
                "Pass the teacher either as teacher_hidden and teacher_head, or as teacher_ids and teacher_logps; the "
                f"call has {' and '.join(given) or 'none of them'}."
            )
        if given == whole and self.divergence.tail != Divergence.tail:
            raise ValueError(
                f'tail="{self.divergence.tail}" is for a teacher\'s top K; with teacher_head, leave it out.'
            )
        if given == whole and self.engine.grad_samples:
            raise ValueError(
                "grad_samples cannot estimate a divergence over the whole vocabulary; leave it out, or pass the "
                "teacher's top K as teacher_ids and teacher_logps."
            )
