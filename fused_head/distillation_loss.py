"""`DistillationLoss`: a student's head and its divergence from a teacher in one call."""

from collections.abc import Callable
from dataclasses import MISSING, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import engine
from .engine import GradPrediction, Problem, Stats, WarnOnce
from .inputs import Arguments, Batch, Boundaries, HeadLike
from .inputs.teacher import teacher_logps, teacher_problem
from .losses.distillation import DistillationConfig, Divergence
from .losses.metrics import scalar
from .output import DistillationOutput
from .step import LogicalStep, counts_for
from .utils.tracing import has_fixed_shapes

ADVICE = (
    "This happens when out.divergence is weighted token by token, or out.logps is differentiated beside out.loss. "
    "Weights of 0 and 1 are quicker as the mask."
)


class DistillationLoss(nn.Module):
    """Replaces both models' `lm_head` and the loss call. docs/distillation.md has the options.

    `loss_type` is "forward_kl", "reverse_kl" or "jsd". Each option is also an attribute, and may be assigned between
    calls. A bare `lm_head` carries no soft cap or logit scale: pass a `Head` for such models.
    """

    def __init__(self, loss_type: str = "forward_kl", **options: Any) -> None:
        super().__init__()
        self._config, self._warning = DistillationConfig.of({"loss_type": loss_type, **options}), WarnOnce(ADVICE)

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
            segment_ids=segment_ids, sequence_group=sequence_group, temperature=self._config.divergence.temperature,
        )  # fmt: skip
        compute = _compute if has_fixed_shapes(hidden) else _outside_the_graph
        return compute(self._config, arguments, step, self._warning)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._config.options.items())

    def __getattr__(self, name: str) -> Any:
        value = self._config.value_of(name) if "_config" in vars(self) else MISSING
        return super().__getattr__(name) if value is MISSING else value

    def __setattr__(self, name: str, value: Any) -> None:
        if "_config" not in vars(self) or self._config.value_of(name) is MISSING:
            super().__setattr__(name, value)
        else:
            self._config = DistillationConfig.of({**self._config.options, name: value})

    def __getstate__(self) -> dict[str, Any]:
        """What `nn.Module` keeps, and the constructor's arguments."""
        state = {name: each for name, each in super().__getstate__().items() if name not in ("_config", "_warning")}
        return state | {"_arguments": dict(self._config.options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: each for name, each in state.items() if name != "_arguments"})
        self._config, self._warning = DistillationConfig.of(state["_arguments"]), WarnOnce(ADVICE)


def _compute(
    config: DistillationConfig, arguments: Arguments, step: LogicalStep | None, warning: WarnOnce
) -> DistillationOutput:
    batch = distillation_batch(config, arguments)
    layout, by_sequence = batch.layout, config.normalizer.needs_sequences
    if by_sequence and not layout.has_sequences:
        raise ValueError(
            f'normalizer="{config.normalizer.normalizer}" depends on where sequences end, but hidden is a packed '
            "(N, H); pass cu_seqlens or segment_ids."
        )
    counts = counts_for(layout, step, by_sequence)
    weights = config.normalizer.token_weights(layout.sequences, counts, batch.problem.spec.sum_dtype)
    found = distil(config.divergence, batch, lambda: weights, warning)
    each, means = found.divergence, {"divergence": found.divergence, **found.metrics}
    if found.cross_entropy is not None:
        each = each.add(found.cross_entropy, alpha=config.divergence.cross_entropy_coef)
        means["cross_entropy"] = found.cross_entropy
    with torch.no_grad():
        metrics = dict(
            zip(means, layout.sequences.weighted(torch.stack(list(means.values()))).sum(1) / counts.tokens, strict=True)
        )
    metrics["num_tokens"] = scalar(layout.sequences.num_tokens, each)
    loss = (weights * each).sum()
    return DistillationOutput(loss, layout.unflatten(found.divergence), layout.unflatten(found.logps), metrics)


_outside_the_graph = torch.compiler.disable(_compute)


class Distilled(NamedTuple):
    """For each live token. `metrics` have no gradient, and `cross_entropy` is None without its coefficient."""

    divergence: Tensor
    logps: Tensor
    cross_entropy: Tensor | None
    metrics: dict[str, Tensor]


def distillation_batch(config: DistillationConfig, arguments: Arguments) -> Batch:
    config.check_arguments(arguments)
    return Batch(arguments, config.engine, score_name="teacher_ids")


def distil(options: Divergence, batch: Batch, weights: Callable[[], Tensor], warning: WarnOnce) -> Distilled:
    """The loss is expected to be the divergence plus its multiple of the cross-entropy, summed with `weights`."""
    return (_whole_vocabulary if batch.arguments.teacher_ids is None else _top_k)(options, batch, weights, warning)


def _whole_vocabulary(options: Divergence, batch: Batch, weights: Callable[[], Tensor], warning: WarnOnce) -> Distilled:
    coef = options.cross_entropy_coef
    apart = options.temperature if coef and options.temperature != 1 else None
    problem = engine.with_teacher(
        batch.problem, teacher_problem(batch), options.loss_type, float(options.jsd_beta), apart
    )

    def predict(chunk: slice, _: Stats) -> Stats:
        each = weights()[chunk]
        if apart:
            return Stats(torch.zeros_like(each), divergence=each, untempered_logps=-coef * each)
        return Stats(-coef * each, divergence=each)

    others = frozenset({"divergence", "untempered_logps"})
    result = batch.run(problem, GradPrediction(predict=predict, other_grads=others, warning=warning))
    stats = result.stats
    assert stats.divergence is not None and stats.entropy is not None and result.teacher_entropy is not None
    untempered = stats.logps if stats.untempered_logps is None else stats.untempered_logps
    metrics = {"entropy": stats.entropy.detach(), "teacher_entropy": result.teacher_entropy}
    return Distilled(stats.divergence, stats.logps, -untempered if coef else None, metrics)


def _top_k(options: Divergence, batch: Batch, weights: Callable[[], Tensor], warning: WarnOnce) -> Distilled:
    problem, coef, logp = batch.problem, options.cross_entropy_coef, teacher_logps(batch, options.tail != "renormalize")
    inputs, spec = problem
    assert inputs.score_ids is not None
    padding, untempered = inputs.score_ids < 0, None
    if coef and options.temperature != 1:
        # Another softmax, and so a pass of its own.
        inputs = inputs._replace(logit_multiplier=inputs.logit_multiplier * options.temperature, score_ids=None)
        problem, second = engine.sharing_budget(problem, Problem(inputs, replace(spec, score_size=0)))
        expected = GradPrediction(predict=lambda chunk, _: Stats(-weights()[chunk]), warning=warning)
        untempered = batch.run(second, expected).stats.logps

    def evaluate(rows: slice, stats: Stats) -> tuple[Tensor, Tensor, Tensor]:
        assert stats.score_logps is not None
        logq = stats.score_logps.detach().double().masked_fill(padding[rows], -torch.inf)
        values, derivatives = options.of_top_k(logq, logp[rows])
        return values.to(spec.sum_dtype), derivatives.to(spec.sum_dtype), logq

    def predict(chunk: slice, stats: Stats) -> Stats:
        each = weights()[chunk]
        return Stats(each * (-coef if untempered is None else 0), score_logps=each[:, None] * evaluate(chunk, stats)[1])

    prediction = GradPrediction(predict=predict, other_grads=frozenset({"score_logps"}), warning=warning)
    stats = batch.run(problem, prediction).stats
    assert stats.entropy is not None
    values, derivatives, logq = evaluate(slice(None), stats)
    masses = {"student_mass": logq, "teacher_mass": logp}
    metrics = {
        "entropy": stats.entropy.detach(),
        **{name: x.exp().sum(1).to(values.dtype) for name, x in masses.items()},
    }
    cross_entropy = -(stats.logps if untempered is None else untempered) if coef else None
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
