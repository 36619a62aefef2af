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
from ..hosts import lacking, seam
from .scoring import Expectation
from .trainers import accelerate_trainer, policy_call

ADVICE = (
    "This happens with top_entropy_quantile, which needs the whole batch before any gradient, with vespo under a "
    "sequence-level vLLM correction, with a value that PolicyLoss refuses, such as a negative beta, and with a loss "
    "that a subclass changes."
)
SEAMS = ("_compute_loss", "_get_per_token_logps_and_entropies")
LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


class GRPOTrainer(seam("trl", "GRPOTrainer")):  # type: ignore[misc]
    """`trl.GRPOTrainer`, with the same arguments, results and logs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not all(hasattr(super(GRPOTrainer, self), name) for name in SEAMS):
            raise lacking("trl", f"GRPOTrainer's {' and '.join(SEAMS)}")
        super().__init__(*args, **kwargs)
        accelerate_trainer(self)
        self._fused_notice = Notice(ADVICE)
        self._fused_fill: tuple[Tensor, Tensor] | None = None

    def _compute_loss(self, model: Any, inputs: Mapping[str, Any]) -> Tensor:
        call, tools = policy_call(self), inputs.get("tool_mask")
        call.expectation = Expectation(
            partial(forecast_for, self, inputs, self._fused_notice),
            mask=None if tools is None else _with_prompt(inputs, tools).bool(),
            stakes=None if self.beta or self.entropy_coef else _with_prompt(inputs, inputs["advantages"]),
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
        "advantages": inputs["advantages"],
        "old_logps": inputs.get("old_per_token_logps"),
        "ref_logps": inputs.get("ref_per_token_logps"),
        "gen_logps": inputs.get("sampling_per_token_logps"),
        "rollout_weights": None,
    }
    given = {name: each if each is None else _with_prompt(inputs, each).to(device) for name, each in given.items()}
    return forecast_of(recipe, Batcher(recipe, scorer, given, None, None, {}), False, notice)


def _with_prompt(inputs: Mapping[str, Any], values: Tensor) -> Tensor:
    """Values for the completion's tokens, in the shape of the model's shifted labels."""
    if values.shape != inputs["completion_ids"].shape:
        return values
    return torch.nn.functional.pad(values, (inputs["prompt_ids"].shape[1] - 1, 0))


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
