"""The engine's entry point, and the autograd function that takes a plan's two passes to autograd."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..utils.tuples import map_tensors
from . import operators, schedules
from .budget import check_limits
from .handover import through_one_node
from .memory import gradient_bytes, held_by_support
from .plan import Plan, Schedule, plan_call
from .prediction import GradPrediction, WarnOnce
from .problem import GradDtypes, Inputs, Problem, Spec
from .saving import check_backward, load, save, unversioned, watch
from .schedules.support import support_stats
from .stats import NUM_DIFFERENTIABLE, RowStats, Stats

logger = logging.getLogger("fused_head")


def run(problem: Problem, prediction: GradPrediction, full_logps: bool = False, full_logps_grad: bool = True) -> Stats:
    """Each row's outputs.

    Top-k and top-p always give the untruncated log-probs too. Under `support_ids` those take a pass over the whole
    vocabulary, so `full_logps` must ask for them.
    """
    inputs, spec = problem
    if not spec.support_size:
        return _over_vocabulary(problem, prediction)
    full = replace(spec, support_size=0, score_size=0, grads=spec.grads if full_logps_grad else GradDtypes())
    full = full.holding(held_by_support(spec))
    check_limits(spec, *[full] * full_logps)
    stats = support_stats(inputs, _logged_plan(spec, GradPrediction()))
    if not full_logps:
        return stats
    with torch.set_grad_enabled(any(full.grads)):
        untruncated = _over_vocabulary(Problem(inputs, full), prediction.of_full_logps(stats.differentiable()))
    return stats._replace(full_logps=untruncated.logps)


def sharing_budget(*problems: Problem) -> list[Problem]:
    """`problems` that are to run side by side, each with an equal part of `max_workspace`."""
    if (budget := problems[0].spec.options.max_workspace) is None:
        return list(problems)
    # Autograd adds up their gradients.
    specs = [spec.holding(gradient_bytes(spec)) for _, spec in problems]
    if not torch.compiler.is_dynamo_compiling():
        check_limits(*specs, parts=len(specs))
    options = replace(specs[0].options, max_workspace=budget // len(specs))
    return [Problem(inputs, replace(spec, options=options)) for (inputs, _), spec in zip(problems, specs, strict=True)]


def _over_vocabulary(problem: Problem, prediction: GradPrediction) -> Stats:
    inputs, spec = problem
    if spec.options.grad_samples:
        # Even with no gradient: a reentrant checkpoint runs once without one and once with, and whatever draws random
        # numbers after the head must get the same ones both times.
        inputs = inputs._replace(seed=torch.randint(2**62, (1,), device=inputs.hidden.device))
    own_loss, warning = prediction.own_loss, prediction.warning
    if torch.compiler.is_dynamo_compiling():
        return operators.run(Problem(inputs, spec), own_loss)
    if not spec.may_wait and (own_loss is None or (warning and warning.outputs_have_grads)):
        # The check of a prediction would have to be read.
        prediction = GradPrediction(other_grads=prediction.other_grads, warning=warning)
    check_limits(spec)
    plan = _logged_plan(spec, prediction)
    with torch.no_grad():
        stats, saved = schedules.forward(inputs, plan, prediction)
        outputs = stats.outputs(inputs.logit_multiplier, spec.outputs)
    if not any(spec.grads):
        return outputs
    is_tied = own_loss is not None and plan.relies_on_prediction and not plan.needs_fitted_factor
    leaves = through_one_node([inputs.hidden], [inputs.weight, inputs.bias])
    results = HeadStats.apply(*leaves, plan, warning, is_tied, outputs, (inputs, stats, saved))
    if own_loss and is_tied:
        own_loss.scalars = results[:2]
    return Stats(*results[2:], *outputs[NUM_DIFFERENTIABLE:])


def _logged_plan(spec: Spec, prediction: GradPrediction) -> Plan:
    plan = plan_call(spec, prediction)
    logger.debug("%s, because %s", plan.schedule.name, plan.reason)
    return plan


class HeadStats(torch.autograd.Function):
    """Gives the scalars of an `OwnLoss` and the differentiable fields of a `Stats`, and runs the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        plan: Plan,
        warning: WarnOnce | None,
        is_tied: bool,
        outputs: Stats,
        saved: tuple[Inputs, RowStats, schedules.Saved],
    ) -> tuple[Tensor | None, ...]:
        inputs, stats, kept = saved
        ctx.plan, ctx.warning, ctx.overwritten = plan, warning, False
        if inputs.teacher:
            # Most backward passes do not read a teacher, so autograd is not to check it.
            ctx.teacher_changed = watch(inputs.teacher)
            inputs = inputs._replace(teacher=map_tensors(unversioned, inputs.teacher))
        save(ctx, inputs, stats, kept)
        ctx.set_materialize_grads(False)
        scalars = [inputs.logit_multiplier.new_empty(()) if is_tied else None for _ in range(2)]
        return *scalars, *[None if output is None else output.detach() for output in outputs[:NUM_DIFFERENTIABLE]]

    @staticmethod
    def backward(
        ctx: Any, loss_grad: Tensor | None, outputs_grad: Tensor | None, logps: Tensor | None, *others: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        check_backward(logps, *others)
        plan, warning, (inputs, stats, *saved) = ctx.plan, ctx.warning, load(ctx)
        if plan.schedule is Schedule.DENSE:
            # Its buffers become the gradients, so they serve once, and a second backward pass recomputes. Autograd
            # would refuse that pass if it saw them change.
            saved = [None if ctx.overwritten else map_tensors(unversioned, saved[0])]
            ctx.overwritten = True
        if warning and (loss_grad is not None or outputs_grad is not None):
            warning.outputs_have_grads = outputs_grad is not None
        if inputs.hidden.is_cuda:
            # A capture may need cuBLAS in this thread where its warm-up did not, and could not start it then.
            torch.cuda.current_blas_handle()
        gradients = schedules.backward(
            inputs,
            plan,
            stats,
            saved,
            Stats(torch.zeros_like(inputs.logit_multiplier) if logps is None else logps, *others),
            factor=loss_grad if outputs_grad is None else None,
            warning=warning,
            teacher_changed=bool(inputs.teacher) and ctx.teacher_changed(),
        )
        return *gradients, None, None, None, None, None
