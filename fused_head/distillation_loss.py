"""`DistillationLoss`: a student's head and its divergence from a teacher in one call."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Unpack, overload

import torch
import torch.distributed as dist
from torch import Tensor

from . import engine
from .engine import GradPrediction, Problem, Stats, WarnOnce
from .inputs import Arguments, Batch, Boundaries, HeadLike
from .inputs.teacher import teacher_logps, teacher_problem
from .losses.distillation import DistillationConfig
from .losses.metrics import scalar
from .losses.tokens import add_scaled
from .options import EngineKeywords, LossModule, NormalizerKeywords
from .output import DistillationOutput
from .step import LogicalStep, denominators_for


class DistillationKeywords(EngineKeywords, NormalizerKeywords, total=False):
    """The options of `DistillationLoss`, whose docstring explains them."""

    jsd_beta: float
    tail: Literal["bucket", "renormalize", "drop"]
    temperature: float
    cross_entropy_coef: float


class DistillationLoss(LossModule):
    """Replaces both models' `lm_head` and the loss call. `loss_type` is "forward_kl", "reverse_kl" or "jsd".

    Each option is also an attribute, and may be assigned between calls; `update` changes several at once. A bare
    `lm_head` carries no soft cap or logit scale: pass a `Head` for such models.

    Options:
        jsd_beta=0.5: the teacher's share of the mixture in "jsd".
        tail="bucket": what becomes of the ids outside a teacher's top K. They are one outcome, or each side is
            divided by its own sum ("renormalize"), or they are left out of the forward KL ("drop").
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
        "Weights of 0 and 1 are quicker as the mask."
    )
    _config: DistillationConfig

    @overload
    def __init__(
        self,
        loss_type: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl",
        **options: Unpack[DistillationKeywords],
    ) -> None: ...

    @overload
    def __init__(self, loss_type: str, **options: Unpack[DistillationKeywords]) -> None: ...

    def __init__(self, loss_type: str = "forward_kl", **options: Any) -> None:
        super().__init__(loss_type, options)

    def forward(
        self,
        hidden: Tensor,
        head: HeadLike,
        token_ids: Tensor,
        *,
        mask: Tensor | None = None,
        teacher_hidden: Tensor | None = None,
        teacher_head: HeadLike | None = None,
        teacher_ids: Tensor | None = None,
        teacher_logps: Tensor | None = None,
        cu_seqlens: Boundaries | None = None,
        segment_ids: Tensor | None = None,
        sequence_group: dist.ProcessGroup | None = None,
        step: LogicalStep | None = None,
    ) -> DistillationOutput:
        """The teacher is `teacher_hidden` and `teacher_head`, or its top K as `teacher_ids` and `teacher_logps`."""
        arguments = Arguments(
            hidden=hidden, head=head, token_ids=token_ids, mask=mask, teacher_hidden=teacher_hidden,
            teacher_head=teacher_head, teacher_ids=teacher_ids, teacher_logps=teacher_logps, cu_seqlens=cu_seqlens,
            segment_ids=segment_ids, sequence_group=sequence_group,
        )  # fmt: skip
        return self._run(arguments, step)

    def _configure(self, loss_type: Any, options: Mapping[str, Any]) -> DistillationConfig:
        return DistillationConfig(loss_type, options)

    def _compute(
        self, config: DistillationConfig, arguments: Arguments, step: LogicalStep | None
    ) -> DistillationOutput:
        config.check_arguments(arguments)
        batch = Batch(arguments, config.engine, temperature=config.divergence.temperature, score_name="teacher_ids")
        layout, by_sequence = batch.layout, config.normalizer.needs_sequences
        if by_sequence and not layout.has_sequences:
            raise ValueError(
                f'normalizer="{config.normalizer.normalizer}" depends on where sequences end, but hidden is a packed '
                "(N, H); pass cu_seqlens or segment_ids."
            )
        denominators = denominators_for(layout, step, by_sequence)
        weights = config.normalizer.token_weights(layout.sequences, denominators, batch.problem.spec.sum_dtype)
        distilled = distil(config, batch, lambda: weights, self._warning)
        losses, means = distilled.divergence, {"divergence": distilled.divergence, **distilled.metrics}
        if distilled.cross_entropy is not None:
            losses = add_scaled(losses, distilled.cross_entropy, config.divergence.cross_entropy_coef)
            means["cross_entropy"] = distilled.cross_entropy
        with torch.no_grad():
            sums = layout.sequences.weighted(torch.stack(list(means.values()))).sum(1)
            metrics = dict(zip(means, sums / denominators.tokens, strict=True))
        metrics["num_tokens"] = scalar(layout.sequences.num_tokens, losses)
        divergence, logps = layout.unflatten(distilled.divergence), layout.unflatten(distilled.logps)
        return DistillationOutput((weights * losses).sum(), divergence, logps, metrics)


class Distilled(NamedTuple):
    """For each live token. `metrics` have no gradient, and `cross_entropy` is None without its coefficient."""

    divergence: Tensor
    logps: Tensor
    cross_entropy: Tensor | None
    metrics: dict[str, Tensor]


def distil(config: DistillationConfig, batch: Batch, weights: Callable[[], Tensor], warning: WarnOnce) -> Distilled:
    """The loss is expected to be the divergence plus its multiple of the cross-entropy, summed with `weights`."""
    return (_whole_vocabulary if batch.arguments.teacher_ids is None else _top_k)(config, batch, weights, warning)


def _whole_vocabulary(
    config: DistillationConfig, batch: Batch, weights: Callable[[], Tensor], warning: WarnOnce
) -> Distilled:
    options = config.divergence
    coef = options.cross_entropy_coef
    apart = config.numbers.temperature if config.has_two_softmaxes else None
    jsd_beta = float(config.numbers.jsd_beta)
    problem = engine.with_teacher(batch.problem, teacher_problem(batch), options.loss_type, jsd_beta, apart)

    def predict(chunk: slice, _: Stats) -> Stats:
        each = weights()[chunk]
        if apart:
            return Stats(torch.zeros_like(each), divergence=each, untempered_logps=-coef * each)
        return Stats(-coef * each, divergence=each)

    others = frozenset({"divergence", "untempered_logps"})
    stats = batch.run(problem, GradPrediction(predict=predict, other_grads=others, warning=warning))
    assert stats.divergence is not None and stats.entropy is not None and stats.teacher_entropy is not None
    untempered = stats.logps if stats.untempered_logps is None else stats.untempered_logps
    metrics = {"entropy": stats.entropy.detach(), "teacher_entropy": stats.teacher_entropy}
    return Distilled(stats.divergence, stats.logps, -untempered if config.has_cross_entropy else None, metrics)


def _top_k(config: DistillationConfig, batch: Batch, weights: Callable[[], Tensor], warning: WarnOnce) -> Distilled:
    options, problem = config.divergence, batch.problem
    coef, logp = options.cross_entropy_coef, teacher_logps(batch, options.tail != "renormalize")
    inputs, spec = problem
    padding, untempered = logp.isneginf(), None
    if config.has_two_softmaxes:
        # Another softmax, and so a pass of its own.
        inputs = inputs._replace(logit_multiplier=inputs.logit_multiplier * options.temperature, score_ids=None)
        problem, second = engine.sharing_budget(problem, Problem(inputs, replace(spec, score_size=0)))
        expected = GradPrediction(predict=lambda chunk, _: Stats(-weights()[chunk]), warning=warning)
        untempered = batch.run(second, expected).logps

    def evaluate(rows: slice, stats: Stats) -> tuple[Tensor, Tensor, Tensor]:
        assert stats.score_logps is not None
        logq = stats.score_logps.detach().double().masked_fill(padding[rows], -torch.inf)
        values, derivatives = options.of_top_k(logq, logp[rows])
        return values.to(spec.sum_dtype), derivatives.to(spec.sum_dtype), logq

    def predict(chunk: slice, stats: Stats) -> Stats:
        each = weights()[chunk]
        return Stats(each * (-coef if untempered is None else 0), score_logps=each[:, None] * evaluate(chunk, stats)[1])

    prediction = GradPrediction(predict=predict, other_grads=frozenset({"score_logps"}), warning=warning)
    stats = batch.run(problem, prediction)
    assert stats.entropy is not None
    values, derivatives, logq = evaluate(slice(None), stats)
    masses = {"student_mass": logq, "teacher_mass": logp}
    metrics = {
        "entropy": stats.entropy.detach(),
        **{name: x.exp().sum(1).to(values.dtype) for name, x in masses.items()},
    }
    cross_entropy = -(stats.logps if untempered is None else untempered) if config.has_cross_entropy else None
    values = batch.layout.sequences.weighted(values)
    return Distilled(
        _WithDerivatives.apply(stats.score_logps, values, derivatives), stats.logps, cross_entropy, metrics
    )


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
