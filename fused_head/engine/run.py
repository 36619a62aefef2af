"""The engine's entry point."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .function import HeadStats
from .memory import held_by_support
from .plan import Plan, check_budget, plan_call
from .prediction import GradPrediction
from .problem import Problem
from .schedules.support import support_stats
from .softmax import Softmax, Stats
from .spec import GradDtypes, Spec

logger = logging.getLogger("fused_head")


class Result(NamedTuple):
    stats: Stats
    softmax: Tensor | None = None  # a row for each field of a `Softmax`; None under `support_ids`

    def is_top1(self) -> Tensor:
        """Whether each row's target has its best score."""
        assert self.softmax is not None
        softmax = Softmax(*self.softmax.unbind())
        return softmax.target >= softmax.peak


def run(problem: Problem, prediction: GradPrediction, full_logps: bool = False, full_logps_grad: bool = True) -> Result:
    """Each row's differentiable statistics.

    Top-k and top-p always give the untruncated log-probs too. Under `support_ids` those take a pass over the whole
    vocabulary, so `full_logps` must ask for them.
    """
    inputs, spec = problem
    if not spec.support_size:
        check_budget(spec)
        return _over_vocabulary(problem, prediction)
    full = replace(spec, support_size=0, grads=spec.grads if full_logps_grad else GradDtypes())
    full = replace(full, copied_bytes=spec.copied_bytes + held_by_support(spec))
    check_budget(spec, *[full] * full_logps)
    stats = support_stats(inputs, _planned(spec, GradPrediction()))
    if not full_logps:
        return Result(stats)
    with torch.set_grad_enabled(any(full.grads)):
        untruncated = _over_vocabulary(Problem(inputs, full), prediction.of_full_logps(stats))
    return Result(stats._replace(full_logps=untruncated.stats.logps))


def _over_vocabulary(problem: Problem, prediction: GradPrediction) -> Result:
    *stats, softmax = HeadStats.apply(_planned(problem.spec, prediction), prediction, *problem.inputs)
    return Result(Stats(*stats), softmax)


def _planned(spec: Spec, prediction: GradPrediction) -> Plan:
    plan = plan_call(spec, prediction)
    logger.debug("%s, because %s", plan.schedule.name, plan.reason, extra={"plan": plan})
    return plan
