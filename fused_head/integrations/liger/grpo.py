"""A drop-in for Liger's fused GRPO loss. It has Liger's maths where that differs from ours."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import Head, token_stats
from ...options import checked_engine_options
from ...utils.checks import check_choice, check_count, check_flag, check_number, check_tensor
from ..losses import VESPO_CEILING, VESPO_FLOOR, LigerLoss, number, options_of

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
SHARED_OPTIONS = (
    "importance_sampling_level",
    "entropy_coef",
    "force_on_policy_tis",
    "truncated_importance_sampling_ratio",
    "truncated_importance_sampling_ratio_min",
)


class LigerFusedLinearGRPOLoss(nn.Module):
    """Liger 0.8.7's constructor, call and result. `compiled` and `chunk_size` tune Liger's speed, and we need neither.

    With `force_on_policy_tis`, `vllm_is_ratio` carries the sampler's log-probs, and the weights are formed in the call.
    `engine_options` is a dict of the engine's options, such as `{"max_workspace": 2**30}`.
    """

    def __init__(
        self,
        beta: float | Tensor = 0.04,
        compiled: bool = True,
        use_ref_model: bool = True,
        chunk_size: int = 1,
        epsilon_low: float = 0.2,
        epsilon_high: float = 0.2,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        temperature: float | Tensor = 1.0,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0,
        vespo_k_neg: float = 3.0,
        vespo_lambda_neg: float = 2.0,
        *,
        entropy_coef: float = 0.0,
        force_on_policy_tis: bool = False,
        truncated_importance_sampling_ratio: float | None = None,
        truncated_importance_sampling_ratio_min: float | None = None,
        engine_options: Mapping[str, Any] | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        # As in Liger, these are attributes, which a schedule may change between calls.
        vars(self).update(options)
        check_count("chunk_size", chunk_size)
        self._loss()
        if loss_type == "cispo" and epsilon_high < 1:
            warnings.warn(
                f"cispo's epsilon_high={epsilon_high} is an absolute cap on the ratio, so it caps on-policy tokens "
                "too. TRL's default is 5.",
                stacklevel=2,
            )

    @torch.compiler.disable
    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The loss, and `(kl, clip_ratio)`, or `(clip_ratio,)` when `beta` is 0."""
        options = vars(self)
        if options["use_ref_model"] and ref_per_token_logps is None and (ref_input is None or ref_weight is None):
            raise ValueError("use_ref_model=True needs ref_per_token_logps, or ref_input and ref_weight; pass them.")
        if options["force_on_policy_tis"] and (vllm_is_ratio is None or old_per_token_logps is not None):
            raise ValueError(
                "force_on_policy_tis=True needs the sampler's log-probs in vllm_is_ratio, and no old_per_token_logps."
            )
        loss_fn, engine_options = self._loss()
        batch = dict(token_ids=selected_token_ids, mask=attention_mask, temperature=number(options["temperature"]))
        ref_logps = ref_per_token_logps if loss_fn.beta else None
        if loss_fn.beta and ref_logps is None:
            assert ref_input is not None and ref_weight is not None
            check_tensor("attention_mask", attention_mask)
            live: dict[str, Any] = batch | {"mask": attention_mask != 0}
            with torch.no_grad():
                ref_head = Head(ref_weight, bias=ref_bias)
                ref_logps = token_stats(ref_input, ref_head, **live, full_logps=True, **engine_options).full_logps
        out = loss_fn(
            hidden=_input,
            head=Head(lin_weight, bias=bias),
            **batch,
            advantages=advantages,
            old_logps=old_per_token_logps,
            ref_logps=ref_logps,
            **self._correction(vllm_is_ratio, attention_mask),
        )
        loss, clip_ratio = out.loss, out.metrics["clip_ratio"]
        if options["loss_type"] in ("dapo", "cispo", "vespo"):
            loss = loss * _share_of_step(out.metrics["num_tokens"], num_items_in_batch)
        kl = out.metrics.get("kl", torch.zeros_like(clip_ratio))
        return loss, (kl, clip_ratio) if options["beta"] else (clip_ratio,)

    def _loss(self) -> tuple[LigerLoss, dict[str, Any]]:
        """Liger takes every loss type's options and reads one's."""
        given = vars(self)
        loss_type = given["loss_type"]
        check_choice("loss_type", loss_type, LOSS_TYPES)
        if loss_type in ("cispo", "sapo", "vespo") and given["importance_sampling_level"] == "sequence":
            raise ValueError(
                f'Liger\'s loss_type="{loss_type}" has no importance_sampling_level="sequence"; pass "token".'
            )
        names = [*SHARED_OPTIONS, *options_of(loss_type), *["max_completion_length"] * (loss_type == "dr_grpo")]
        options = {name: number(given[name]) for name in names}
        options["beta"] = number(given["beta"]) if given["use_ref_model"] else 0
        check_flag("use_bias_correction_kl", given["use_bias_correction_kl"])
        if options["beta"]:
            options["use_bias_correction_kl"] = given["use_bias_correction_kl"]
        if not isinstance(temperature := number(given["temperature"]), Tensor):
            check_number("temperature", temperature, above=0)
        # A loss that release 0.1.0 pickled has no engine_options.
        engine_options = checked_engine_options(given.get("engine_options"))
        return LigerLoss(loss_type, **options, **engine_options), engine_options

    def _correction(self, ratio: Tensor | None, mask: Tensor) -> dict[str, Tensor | None]:
        if ratio is None or vars(self)["force_on_policy_tis"]:
            return {"gen_logps": ratio}
        check_tensor("vllm_is_ratio", ratio)
        if vars(self)["loss_type"] == "vespo" and ratio.shape in ((len(mask),), (len(mask), 1)):
            # Liger counts a sequence's weight once, so each of its tokens takes an equal root.
            log_ratio = ratio.flatten().double().clamp(min=VESPO_FLOOR).log().clamp(max=VESPO_CEILING)
            ratio = (log_ratio / (mask != 0).sum(1).clamp(min=1)).exp()
        elif vars(self)["loss_type"] == "vespo":
            # A weight of 0 drops no token.
            ratio = ratio.to(torch.promote_types(ratio.dtype, torch.float32)).clamp(min=VESPO_FLOOR)
        return {"rollout_weights": ratio}


def _share_of_step(count: Tensor, num_items_in_batch: Tensor | float | None) -> Tensor:
    """This call's live tokens, over the step's for one rank."""
    total = count.clone() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).to(count)
    if dist.is_initialized():
        if num_items_in_batch is None:
            dist.all_reduce(total)
        total = total / dist.get_world_size()
    return count.clamp(min=1) / total.clamp(min=1)
