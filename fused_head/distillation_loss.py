"""`DistillationLoss`: a student's head and its divergence from a teacher in one call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack, overload

import torch
import torch.distributed as dist
from torch import Tensor

from .engine import Stats
from .inputs import Arguments, Boundaries, HeadLike
from .loss_module import LossModule
from .losses.batch_loss import BatchLoss
from .losses.config import LossConfig
from .losses.distillation import DIVERGENCES
from .losses.evaluation import evaluate
from .losses.metrics import scalar
from .losses.registry import Objective
from .losses.tokens import Tokens
from .options import Divergence, LossKeywords
from .output import DistillationOutput
from .step import LogicalStep
from .utils.checks import check_choice, check_number, check_tensor


class DistillationKeywords(LossKeywords, total=False):
    """The options of `DistillationLoss`, whose docstring explains them."""

    cross_entropy_coef: float


class DistillationLoss(LossModule):
    """Replaces both models' `lm_head` and the loss call. `loss_type` is one of the names below.

    Each option is also an attribute, and may be assigned between calls; `update` changes several at once. A bare
    `lm_head` carries no soft cap or logit scale: pass a `Head` for such models.

    Loss types, for the teacher's probabilities p and the student's q:
        forward_kl, reverse_kl, jsd: KL(p || q), KL(q || p), and the Jensen-Shannon divergence.
        total_variation, lk_alpha: 1 - a and -log(a), where a = sum(min(p, q)) is a draft token's acceptance rate.
        lk_lambda: w * KL(p || q) + (1 - w) * (1 - a), with w = exp(-lk_eta * a) taken as a constant.

    Options:
        jsd_beta=0.5: the teacher's share of the mixture in "jsd".
        lk_eta=3: how soon "lk_lambda" turns from the KL to the total variation, as the acceptance rises.
        tail="bucket": what becomes of the ids outside a teacher's top K. They are one outcome, or each side is
            divided by its own sum ("renormalize"), or they are left out of the forward KL ("drop").
        vocab_size=None: uses only that many first rows of both heads, where they are padded to different sizes.
        temperature=1: divides both models' logits.
        cross_entropy_coef=0: the weight of the untempered cross-entropy of `token_ids`.
        normalizer="token_mean": or "sequence_mean", "constant_length", "sequence_sum" or "sum".
        max_completion_length: the length that "constant_length" divides by.
        grad_samples=None: with a teacher's top K, estimates the gradients from this many entries of each row.
        chunk_size=None: the tokens in a chunk.
        max_workspace=None: a memory budget, in bytes.
        backend="auto": "triton" or "torch".
        top_k, top_p: refused, unless they truncate nothing.
    """

    _advice = (
        "This happens when out.divergence is weighted token by token, or out.logps is differentiated beside out.loss. "
        "Pass such weights as token_weights, and the cross-entropy's as cross_entropy_coef."
    )

    @overload
    def __init__(self, loss_type: Divergence = "forward_kl", **options: Unpack[DistillationKeywords]) -> None: ...

    @overload
    def __init__(self, loss_type: str, **options: Unpack[DistillationKeywords]) -> None: ...

    def __init__(self, loss_type: str = "forward_kl", **options: Any) -> None:
        super().__init__(loss_type, options)

    def forward(
        self,
        hidden: Tensor,
        head: HeadLike,
        token_ids: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        token_weights: Tensor | None = None,
        teacher_hidden: Tensor | None = None,
        teacher_head: HeadLike | None = None,
        teacher_ids: Tensor | None = None,
        teacher_logps: Tensor | None = None,
        cu_seqlens: Boundaries | None = None,
        segment_ids: Tensor | None = None,
        sequence_group: dist.ProcessGroup | None = None,
        step: LogicalStep | None = None,
    ) -> DistillationOutput:
        """The teacher is `teacher_hidden` and `teacher_head`, or its top K as `teacher_ids` and `teacher_logps`.

        `token_weights` multiplies each token's term, has no gradient, and leaves the normaliser's count as it is.
        """
        ids = self._any_ids(hidden) if token_ids is None else token_ids
        arguments = Arguments(
            hidden=hidden, head=head, token_ids=ids, mask=mask, teacher_hidden=teacher_hidden,
            teacher_head=teacher_head, teacher_ids=teacher_ids, teacher_logps=teacher_logps, cu_seqlens=cu_seqlens,
            segment_ids=segment_ids, sequence_group=sequence_group, token_weights=token_weights,
        )  # fmt: skip
        out = self._run(arguments, step)
        if token_ids is None:
            out.logps = None
        return out

    def _any_ids(self, hidden: Tensor) -> Tensor:
        """The engine needs a target in each row, and a divergence is the same for any."""
        if self._config.has_policy_term:
            raise ValueError("cross_entropy_coef needs token_ids; pass them to the call, or set it to 0.")
        check_tensor("hidden", hidden)
        if hidden.dim() not in (2, 3):
            raise ValueError(f"hidden has shape {tuple(hidden.shape)}; pass it as (B, T, H), or packed as (N, H).")
        return hidden.new_zeros(hidden.shape[:-1], dtype=torch.long)

    def _configure(self, loss_type: Any, options: Mapping[str, Any]) -> LossConfig:
        return DistillationConfig(loss_type, options)

    def _output(self, loss: BatchLoss, stats: Stats) -> DistillationOutput:
        inputs, layout = loss.inputs, loss.batch.layout
        evaluation = evaluate(loss.config, inputs, stats)
        tokens = evaluation.tokens
        with torch.no_grad():
            means = {"divergence": tokens.divergence, "entropy": tokens.entropy}
            if inputs.teacher_logps is not None and stats.score_logps is not None:
                means["student_mass"] = (stats.score_logps.exp() * inputs.teacher_logps.isfinite()).sum(1)
                means["teacher_mass"] = inputs.teacher_logps.exp().sum(1).to(stats.logps.dtype)
            if stats.teacher_entropy is not None:
                means["teacher_entropy"] = stats.teacher_entropy
            if stats.acceptance is not None:
                means["acceptance"] = stats.acceptance
            if loss.config.has_policy_term:
                means["cross_entropy"] = _cross_entropy(tokens)
            sums = layout.sequences.weighted(torch.stack(list(means.values()))).sum(1)
            metrics = dict(zip(means, sums / inputs.denominators.tokens, strict=True))
        metrics["num_tokens"] = scalar(layout.sequences.num_tokens, sums)
        divergence, logps = loss.by_token(tokens.divergence), loss.by_token(tokens.logps)
        return DistillationOutput(loss.own_loss.loss(evaluation.loss()), divergence, logps, metrics)


def _cross_entropy(tokens: Tokens) -> Tensor:
    return -tokens.extras.get("untempered_logps", tokens.logps)


@dataclass(frozen=True)
class _HardLoss:
    cross_entropy_coef: float = 0.0

    def __post_init__(self) -> None:
        check_number("cross_entropy_coef", self.cross_entropy_coef, least=0)

    def __call__(self, tokens: Tokens) -> Tensor:
        return self.cross_entropy_coef * _cross_entropy(tokens)


class DistillationConfig(LossConfig):
    """A policy loss with a teacher, whose objective is the cross-entropy."""

    scores_whole_head = False

    def __init__(self, loss_type: str, options: Mapping[str, Any]) -> None:
        check_choice("loss_type", loss_type, DIVERGENCES)
        for name in options:
            if name not in OPTIONS:
                raise ValueError(f'DistillationLoss has no option "{name}"; it takes {", ".join(OPTIONS)}.')
        objective = Objective(
            loss_type, _HardLoss, "token_mean", built_in=True, takes_advantages=False, needs_advantage=False
        )
        super().__init__(objective, {**options, "distillation": loss_type})
        if (self.engine.top_k or 0) > 0 or (self.engine.top_p or 1) < 1:
            raise ValueError(
                "DistillationLoss does not truncate the student's softmax, so it takes no top_k or top_p. For the "
                "teacher's top K, pass teacher_ids and teacher_logps to the call."
            )
        self.loss_type, self.options = loss_type, options
        self.has_policy_term = bool(options.get("cross_entropy_coef"))
        self.has_two_softmaxes = self.has_policy_term and bool(self.general.temperature != 1)

    def values(self) -> dict[str, Any]:
        return {name: value for name, value in super().values().items() if name in ("loss_type", *OPTIONS)}


OPTIONS = tuple(DistillationKeywords.__annotations__)
