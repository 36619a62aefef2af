"""TRL's GRPO trainer at three matmuls: we predict the gradient from its config, and its own code makes the loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...engine import WarnOnce
from ...options import checked_engine_options
from ..frameworks import find_hook, missing_hook
from ..losses import ExpectedFloat64Loss, ExpectedLoss, options_of
from .scoring import Expectation
from .trainers import accelerate_trainer, policy_call

ADVICE = (
    "This happens with top_entropy_quantile, which needs the whole batch before any gradient, with a value that "
    "PolicyLoss refuses, with a loss that a subclass changes, and on TRL 1.17 with a KL under sequence-level "
    "importance sampling."
)
HOOKS = ("_compute_loss", "_get_per_token_logps_and_entropies")
LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


class GRPOTrainer(find_hook("trl", "GRPOTrainer")):  # type: ignore[misc]
    """`trl.GRPOTrainer`, with the same arguments, results and logs.

    `engine_options` is a dict of the engine's options, such as `{"max_workspace": 2**30}`.
    """

    def __init__(self, *args: Any, engine_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        engine_options = checked_engine_options(engine_options)
        for name in HOOKS:
            if not hasattr(super(), name):
                raise missing_hook("trl", f"trl.GRPOTrainer.{name}")
        super().__init__(*args, **kwargs)
        accelerate_trainer(self, engine_options=engine_options)
        self._fused_warning = WarnOnce(ADVICE)

    def _compute_loss(self, model: Any, inputs: Mapping[str, Any]) -> Tensor:
        call = policy_call(self)
        call.expectation = expectation_of(self, inputs, call.engine_options, self._fused_warning)
        try:
            loss = super()._compute_loss(model, inputs if call.expectation.loss is None else in_float64(inputs))
        finally:
            call.expectation = Expectation()
        return loss.to(torch.promote_types(self.model.dtype, torch.float32))

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        logps, *entropies_and_rest = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        expectation = policy_call(self).expectation
        if expectation.mask is not None and "old_logps" in expectation.arguments:
            # A tool's tokens are not scored. TRL multiplies their terms by 0, so their ratio must be finite.
            logps = torch.where(expectation.mask, logps, expectation.arguments["old_logps"])
        # The terms of TRL's KL cancel where the policy is near its reference. In float32 its gradient there is only
        # rounding, which no prediction could match.
        return logps if expectation.loss is None else logps.double(), *entropies_and_rest


def expectation_of(
    trainer: Any, inputs: Mapping[str, Any], engine_options: Mapping[str, Any], warning: WarnOnce
) -> Expectation:
    """TRL's loss in our terms, up to the one factor that the engine finds for itself."""
    advantages = inputs["advantages"]
    arguments = {
        # A subclass may give (B, 1).
        "advantages": advantages.squeeze(1) if advantages.dim() == 2 else advantages,
        "old_logps": inputs.get("old_per_token_logps"),
        "ref_logps": inputs.get("ref_per_token_logps"),
        "gen_logps": inputs.get("sampling_per_token_logps"),
    }
    loss = _expected_loss(trainer, inputs, engine_options, warning) if torch.is_grad_enabled() else None
    if loss is None and torch.is_grad_enabled():
        warning.warn()
    mask = inputs["tool_mask"].bool() if "tool_mask" in inputs else None
    return Expectation(loss, {name: value for name, value in arguments.items() if value is not None}, mask)


def in_float64(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """TRL sums a sequence's rollout corrections, and in float32 that sum's rounding would not match the prediction."""
    names = "old_per_token_logps", "sampling_per_token_logps"
    return {name: value.double() if name in names and value is not None else value for name, value in inputs.items()}


def _expected_loss(
    trainer: Any, inputs: Mapping[str, Any], engine_options: Mapping[str, Any], warning: WarnOnce
) -> ExpectedLoss | None:
    loss_type, args = trainer.loss_type, trainer.args
    if trainer.top_entropy_quantile < 1 or loss_type not in LOSS_TYPES:
        return None
    options = {
        **{name: getattr(trainer if hasattr(trainer, name) else args, name) for name in options_of(loss_type)},
        "beta": trainer.beta,
        "off_policy_mask_threshold": trainer.off_policy_mask_threshold,
        "importance_sampling_level": "token" if loss_type == "vespo" else trainer.importance_sampling_level,
        "entropy_coef": _entropy_coef(trainer, inputs),
    }
    if trainer.beta:
        options["use_bias_correction_kl"] = args.use_bias_correction_kl
    if loss_type == "dr_grpo":
        options["max_completion_length"] = trainer.max_completion_length
    if trainer.use_vllm and trainer.vllm_importance_sampling_correction:
        options["rollout_correction"] = trainer.vllm_importance_sampling_mode
        options["truncated_importance_sampling_ratio"] = trainer.vllm_importance_sampling_clip_max
        options["truncated_importance_sampling_ratio_min"] = trainer.vllm_importance_sampling_clip_min
    try:
        return ExpectedFloat64Loss(loss_type, warning, **options, **engine_options)
    except (ValueError, TypeError):
        # TRL takes values that `PolicyLoss` refuses, and its loss is the one that counts.
        return None


def _entropy_coef(trainer: Any, inputs: Mapping[str, Any]) -> float:
    """The bonus's weight beside our own normaliser of the policy term."""
    if trainer.use_adaptive_entropy and trainer._last_world_entropy > trainer.args.entropy_target:
        return 0.0
    if not trainer.entropy_coef or trainer.loss_type not in ("dapo", "cispo", "vespo"):
        return trainer.entropy_coef
    tokens = max(float(inputs["num_items_in_batch"]), 1) / trainer.accelerator.num_processes
    pieces = trainer.args.steps_per_generation if trainer.model.training else 1
    count = int((inputs["completion_mask"] * inputs.get("tool_mask", 1)).sum())
    return trainer.entropy_coef * tokens / pieces / max(count, 1)
