"""The engine's entry point."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .function import HeadStats
from .memory import gradient_bytes, held_by_support
from .operators import traced
from .plan import Plan, check_limits, plan_call
from .prediction import GradPrediction
from .problem import Problem
from .schedules.support import support_stats
from .softmax import Softmax, Stats
from .spec import GradDtypes, Spec

logger = logging.getLogger("fused_head")


class Result(NamedTuple):
    stats: Stats
    picked_ids: Tensor | None = None  # the ids of `stats.score_logps`
    teacher_entropy: Tensor | None = None
    softmax: Softmax | None = None  # None under `support_ids`, and in a trace

    def is_top1(self) -> Tensor:
        """Whether each row's target has its best score."""
        assert self.softmax is not None
        return self.softmax.target >= self.softmax.peak


def run(problem: Problem, prediction: GradPrediction, full_logps: bool = False, full_logps_grad: bool = True) -> Result:
    """Each row's differentiable statistics.

    Top-k and top-p always give the untruncated log-probs too. Under `support_ids` those take a pass over the whole
    vocabulary, so `full_logps` must ask for them.
    """
    inputs, spec = problem
    if not spec.support_size:
        if not torch.compiler.is_dynamo_compiling():
            check_limits(spec)
        return _over_vocabulary(problem, prediction)
    full = replace(spec, support_size=0, score_size=0, grads=spec.grads if full_logps_grad else GradDtypes())
    full = full.beside(held_by_support(spec))
    check_limits(spec, *[full] * full_logps)
    stats = support_stats(inputs, _planned(spec, GradPrediction()))
    if not full_logps:
        return Result(stats)
    with torch.set_grad_enabled(any(full.grads)):
        untruncated = _over_vocabulary(Problem(inputs, full), prediction.of_full_logps(stats))
    return Result(stats._replace(full_logps=untruncated.stats.logps))


def sharing_budget(*problems: Problem) -> list[Problem]:
    """`problems` that are to run side by side, each with an equal part of `max_workspace`."""
    if (budget := problems[0].spec.options.max_workspace) is None:
        return list(problems)
    # Autograd adds up their gradients.
    specs = [spec.beside(gradient_bytes(spec)) for _, spec in problems]
    if not torch.compiler.is_dynamo_compiling():
        check_limits(*specs, parts=len(specs))
    options = replace(specs[0].options, max_workspace=budget // len(specs))
    return [Problem(each.inputs, replace(spec, options=options)) for each, spec in zip(problems, specs, strict=True)]


def _over_vocabulary(problem: Problem, prediction: GradPrediction) -> Result:
    inputs, spec = problem
    if spec.options.grad_samples:
        # Even with no gradient: a reentrant checkpoint runs once without one and once with, and whatever draws random
        # numbers after the head must get the same ones both times.
        inputs = inputs._replace(seed=torch.randint(2**62, (1,), device=inputs.hidden.device))
    if torch.compiler.is_dynamo_compiling():
        return Result(*traced(Problem(inputs, spec)))
    plan = _planned(spec, prediction)
    rows, *stats = HeadStats.apply(plan, prediction, inputs, inputs.hidden, inputs.weight, inputs.bias)
    return Result(Stats(*stats), rows.picks and rows.picks.ids, rows.teacher and rows.teacher.entropy, rows.softmax)


def _planned(spec: Spec, prediction: GradPrediction) -> Plan:
    plan = plan_call(spec, prediction)
    logger.debug("%s, because %s", plan.schedule.name, plan.reason, extra={"plan": plan, "prediction": prediction})
    return plan
