"""Other frameworks' losses in our terms: their options, and subclasses of `PolicyLoss` for where they differ."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..distillation_loss import DistillationLoss
from ..engine import Stats, WarnOnce
from ..inputs import Arguments, Batch, Layout, Sequences
from ..losses.batch_loss import BatchLoss
from ..losses.config import LossConfig
from ..losses.evaluation import LossInputs
from ..losses.registry import BUILT_IN, Objective
from ..losses.terms import Denominators
from ..losses.tokens import Tokens
from ..output import TokenStats
from ..policy_loss import PolicyLoss
from ..step import LogicalStep
from ..utils.checks import check_number

# Liger bounds a sequence's log-weight in vespo by log(1e-8) and 20.
VESPO_FLOOR, VESPO_CEILING = 1e-8, 20.0


def options_of(loss_type: str) -> list[str]:
    """The names of a built-in objective's own options."""
    return list(BUILT_IN[loss_type].options)


def number(value: Any) -> Any:
    """A schedule may keep an option in a tensor. As in Liger, it gets no gradient."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def divergence_loss(beta: float, engine_options: Mapping[str, Any], **options: Any) -> DistillationLoss:
    """`beta` is 0 for the forward KL, 1 for the reverse KL, and otherwise the JSD's own."""
    check_number("beta", beta, least=0, most=1)
    in_effect = {
        "top_k": (engine_options.get("top_k") or 0) > 0,
        "top_p": (engine_options.get("top_p") or 1) < 1,
        "grad_samples": engine_options.get("grad_samples") is not None,
    }
    if refused := [name for name in in_effect if in_effect[name]]:
        raise ValueError(
            f"engine_options has {refused[0]}, which does not apply to a divergence over the whole vocabulary; leave "
            "it out."
        )
    if beta in (0, 1):
        return DistillationLoss("reverse_kl" if beta else "forward_kl", **options, **engine_options)
    return DistillationLoss("jsd", jsd_beta=beta, **options, **engine_options)


class _AnyBounds(LossConfig):
    def check_bounds(self) -> None:
        """Both frameworks take a negative `beta`, and a CISPO cap below 1."""


class FrameworkLoss(PolicyLoss):
    """Every row counts as a sequence, even a wholly masked one. A name is ours, whatever a user has registered."""

    _config_class = _AnyBounds

    def __init__(self, loss_type: Any, **options: Any) -> None:
        super().__init__(BUILT_IN.get(loss_type, loss_type), **options)

    def _denominators(self, config: LossConfig, layout: Layout, step: LogicalStep | None) -> Denominators:
        return super()._denominators(config, layout, step)._replace(sequences=max(layout.batch_size, 1))


class _LigerConfig(_AnyBounds):
    fractional_mask = True

    def kl_ratio(self, tokens: Tokens) -> Tensor:
        """At the sequence level, it is the sequence's ratio."""
        return tokens.ratio

    def has_constant_policy_gradient(self, arguments: Arguments) -> bool:
        kl_sums_sequences = self.has_kl and self.penalties.use_bias_correction_kl
        return super().has_constant_policy_gradient(arguments) and not kl_sums_sequences

    def correction_weights(self, old_logps: Tensor, gen_logps: Tensor, sequences: Sequences | None) -> Tensor:
        """A ratio that is not finite is 0."""
        weights = (old_logps - gen_logps).exp().nan_to_num(0, 0, 0).clamp(*self.correction.bounds)
        return weights.clamp(min=VESPO_FLOOR) if self.objective.name == "vespo" else weights


class LigerLoss(FrameworkLoss):
    _advice = "With this class that is not expected; please report it."
    _config_class = _LigerConfig


class _ExpectedConfig(_AnyBounds):
    takes_loss = False

    @property
    def reads_logsumexp(self) -> bool:
        return False

    @property
    def outputs(self) -> list[str]:
        """Trainers report an accuracy only for supervised losses, and it makes the first matmul do more."""
        is_policy_loss = self.objective.built_in and self.objective.takes_advantages
        return super().outputs if is_policy_loss else [*super().outputs, "is_top1"]


class ExpectedLoss(FrameworkLoss):
    """For a trainer that takes the loss itself, from the `TokenStats` that this returns.

    If the trainer's loss is a multiple of this one, its gradient takes three matmuls and not four. If it is not,
    `warning` says so.
    """

    _config_class = _ExpectedConfig

    def __init__(self, loss_type: Any, warning: WarnOnce, **options: Any) -> None:
        super().__init__(loss_type, **options)
        self._warning = warning

    def _output(self, loss: BatchLoss, stats: Stats) -> TokenStats:
        unflatten = loss.batch.layout.unflatten
        assert stats.entropy is not None
        is_top1 = None if stats.is_top1 is None else unflatten(stats.is_top1)
        return TokenStats(unflatten(stats.logps), unflatten(stats.entropy), None, is_top1=is_top1)


class _Float64Config(_ExpectedConfig):
    def dtype(self, batch: Batch) -> torch.dtype:
        return torch.float64


class ExpectedFloat64Loss(ExpectedLoss):
    """For a trainer that takes its loss in float64."""

    _config_class = _Float64Config


class Float64Prediction(BatchLoss):
    """That of an `ExpectedFloat64Loss` which sums `token_losses`, for an adapter that runs the engine itself.

    `gather` gives fields of `LossInputs`, once the first matmul is running.
    """

    def __init__(
        self,
        token_losses: Callable[[Tokens], Tensor],
        batch: Batch,
        gather: Callable[[], dict[str, Any]],
        needs: str,
        entropy_gradient: bool,
    ) -> None:
        self._gather_fields = gather
        config = _Float64Config(Objective("expected", token_losses, "sum", needs, entropy_gradient), {})
        super().__init__(config, batch, Denominators(1, 1), 1)

    def _gather(self) -> LossInputs:
        return replace(super()._gather(), **self._gather_fields())
