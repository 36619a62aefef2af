"""TRL's GRPO trainer at three matmuls: we forecast the gradient from its config, and its own code makes the loss."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...batching import Batcher
from ...engine import Forecast, Notice
from ...forecasting import forecast_of
from ...objectives import AnyCapCispo
from ...recipe import Recipe
from ...registry import find
from ...scoring import Scorer
from ..hosts import checked_engine_options, find_hook, missing_hook
from .scoring import Expectation, with_prompt
from .trainers import accelerate_trainer, policy_call

ADVICE = (
    "This happens with top_entropy_quantile, which needs the whole batch before any gradient, with vespo under a "
    "sequence-level vLLM correction, with a value that PolicyLoss refuses, such as a negative beta, with a loss that a "
    "subclass changes, and on TRL 1.17 with a KL under sequence-level importance sampling."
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
        self._fused_notice = Notice(ADVICE)
        self._fused_fill: tuple[Tensor, Tensor] | None = None

    def _compute_loss(self, model: Any, inputs: Mapping[str, Any]) -> Tensor:
        call, tools = policy_call(self), inputs.get("tool_mask")
        call.expectation = Expectation(
            partial(forecast_for, self, inputs, self._fused_notice),
            mask=None if tools is None else tools.bool(),
            advantages=None if self.beta or self.entropy_coef else _advantages(inputs),
        )
        old = inputs.get("old_per_token_logps")
        self._fused_fill = None if tools is None or old is None else (tools.bool(), old)
        try:
            return super()._compute_loss(model, inputs)
        finally:
            call.expectation, self._fused_fill = Expectation(), None

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        logps, *others = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        if self._fused_fill is not None:
            # A tool's tokens are not scored. TRL multiplies their terms by 0, so their ratio must be finite.
            scored, old = self._fused_fill
            logps = torch.where(scored, logps, old)
        return logps, *others


def forecast_for(trainer: Any, inputs: Mapping[str, Any], notice: Notice, scorer: Scorer) -> Forecast:
    """The gradient of TRL's loss, up to the one factor that the engine finds for itself."""
    if not torch.is_grad_enabled():
        return Forecast()
    recipe, device = _recipe(trainer, inputs, scorer.layout.count), scorer.layout.device
    if recipe is None:
        notice.give()
        return Forecast()
    given = {
        "advantages": _advantages(inputs),
        "old_logps": inputs.get("old_per_token_logps"),
        "ref_logps": inputs.get("ref_per_token_logps"),
        "gen_logps": inputs.get("sampling_per_token_logps"),
        "rollout_weights": None,
    }
    given = {name: with_prompt(each, scorer.layout.shape[1], device) for name, each in given.items()}
    return forecast_of(recipe, Batcher(recipe, scorer, given, None, None, {}), False, notice)


def _advantages(inputs: Mapping[str, Any]) -> Tensor:
    """As (B,) for each sequence or (B, T) for each token. A subclass may also give (B, 1)."""
    advantages = inputs["advantages"]
    return advantages.squeeze(1) if advantages.dim() == 2 else advantages


def _recipe(trainer: Any, inputs: Mapping[str, Any], count: int) -> Recipe | None:
    """TRL's loss in our terms, or None if it has no forecast."""
    kind, args = trainer.loss_type, trainer.args
    if trainer.top_entropy_quantile < 1 or kind not in LOSS_TYPES:
        return None
    own = {name: getattr(trainer if hasattr(trainer, name) else args, name) for name in find(kind).options}
    options = {
        "beta": trainer.beta,
        "use_bias_correction_kl": args.use_bias_correction_kl,
        "off_policy_mask_threshold": trainer.off_policy_mask_threshold,
        "importance_sampling_level": "token" if kind == "vespo" else trainer.importance_sampling_level,
        "entropy_coef": _entropy_coef(trainer, inputs, count),
    }
    if kind == "dr_grpo":
        options["max_completion_length"] = trainer.max_completion_length
    if trainer.use_vllm and trainer.vllm_importance_sampling_correction:
        options["rollout_correction"] = trainer.vllm_importance_sampling_mode
        options["truncated_importance_sampling_ratio"] = trainer.vllm_importance_sampling_clip_max
        options["truncated_importance_sampling_ratio_min"] = trainer.vllm_importance_sampling_clip_min
    try:
        if kind == "cispo":
            return replace(Recipe.from_options(kind, options), formula=AnyCapCispo(**own))
        return Recipe.from_options(kind, options | own)
    except (ValueError, TypeError):
        # TRL takes values that `PolicyLoss` refuses, and its loss is the one that counts.
        return None


def _entropy_coef(trainer: Any, inputs: Mapping[str, Any], count: int) -> float:
    """The bonus's weight beside our own normaliser of the policy term."""
    if trainer.use_adaptive_entropy and trainer._last_world_entropy > trainer.args.entropy_target:
        return 0.0
    if not trainer.entropy_coef or trainer.loss_type not in ("dapo", "cispo", "vespo"):
        return trainer.entropy_coef
    tokens = max(float(inputs["num_items_in_batch"]), 1) / trainer.accelerator.num_processes
    pieces = trainer.args.steps_per_generation if trainer.model.training else 1
    return trainer.entropy_coef * tokens / pieces / max(count, 1)
