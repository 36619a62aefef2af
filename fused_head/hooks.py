"""All that an integration may use besides the public API and `utils`. These names are private, and may change."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from . import engine
from .engine import EngineOptions, GradPrediction, LowRankHead, WarnOnce
from .inputs import IGNORED_ID, Arguments, Batch
from .inputs.modules import read_module, saved_copy
from .losses.config import Conventions, LossConfig
from .losses.prediction import prediction_for
from .losses.registry import Objective, find
from .options import checked_engine_options
from .output import LossOutput
from .policy_loss import check_call, compute_loss
from .utils.tracing import untraceable

__all__ = [
    "IGNORED_ID",
    "Conventions",
    "FrameworkLoss",
    "LowRankHead",
    "WarnOnce",
    "checked_engine_options",
    "options_of",
    "ranked_stats",
    "read_module",
    "saved_copy",
]


class FrameworkLoss:
    """`PolicyLoss` under another framework's conventions. `loss_type` may also be a bare function of `Tokens`."""

    def __init__(
        self,
        loss_type: str | Callable[..., Any],
        options: Mapping[str, Any],
        conventions: Conventions,
        warning: WarnOnce,
    ) -> None:
        objective = find(loss_type) if isinstance(loss_type, str) else Objective(loss_type.__name__, loss_type, "sum")
        self.config, self.warning = LossConfig.of(objective, options, conventions), warning

    def __call__(self, **arguments: Any) -> LossOutput:
        return compute_loss(self.config, Arguments(**arguments), None, self.warning)


class RankedStats(NamedTuple):
    logps: Tensor
    entropy: Tensor
    is_top1: Tensor  # whether the token is the likeliest
    score_logps: Tensor | None


def ranked_stats(engine_options: Mapping[str, Any], expected: FrameworkLoss | None, **arguments: Any) -> RankedStats:
    """`token_stats` for a framework that computes the loss itself.

    If that loss is `expected` times a constant, its gradient takes three matmuls and not four. `arguments` then also
    holds the loss's own, such as `advantages`.
    """
    if expected is None:
        batch = Batch(Arguments(**arguments), EngineOptions(**engine_options))
        prediction = GradPrediction(other_grads=frozenset({"score_logps"} if batch.problem.spec.score_size else ()))
    else:
        config = replace(expected.config, engine=EngineOptions(**engine_options))
        batch, inputs = check_call(config, Arguments(**arguments), None)
        prediction = prediction_for(config, batch, inputs, expected.warning)
    if batch.fixed:
        raise untraceable("under TRL's trainers")
    result, unflatten = engine.run(batch.problem, prediction), batch.layout.unflatten
    stats = result.stats
    assert stats.entropy is not None
    scored = None if stats.score_logps is None else unflatten(stats.score_logps)
    return RankedStats(unflatten(stats.logps), unflatten(stats.entropy), unflatten(result.is_top1()), scored)


def options_of(loss_type: str) -> list[str]:
    """The names of an objective's own options."""
    return list(find(loss_type).options)
