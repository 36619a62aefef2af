"""A drop-in for Liger's fused GRPO loss. It has Liger's maths where that differs from ours, and does not import it."""

import warnings
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..corrections import Correction
from ..engine import Head
from ..engine.checks import check_choice, check_count, check_tensor
from ..loss import PolicyLoss
from ..objectives import AnyCapCispo, Vespo
from ..recipe import Recipe
from ..registry import find
from ..sequences import Sequences
from ..stats import token_stats
from ..tokens import LOG_RATIO_LIMIT, Tokens

__all__ = ["LigerFusedLinearGRPOLoss"]

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
VESPO_FLOOR = 1e-8


class LigerFusedLinearGRPOLoss(nn.Module):
    """Liger 0.8.7's constructor, call and result. `compiled` and `chunk_size` tune Liger's speed, and we need neither.

    With `force_on_policy_tis`, `vllm_is_ratio` carries the sampler's log-probs, and the weights are formed in the call.
    """

    def __init__(
        self,
        beta: float = 0.04,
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
        temperature: float = 1.0,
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
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        # As in Liger, these are attributes, which a schedule may change between calls.
        vars(self).update(options)
        check_count("chunk_size", chunk_size)
        self._policy_loss()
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
        ref_logps = ref_per_token_logps if options["use_ref_model"] and options["beta"] else None
        if options["use_ref_model"] and options["beta"] and ref_logps is None and ref_weight is not None:
            with torch.no_grad():
                ref_head, scale = Head(ref_weight, bias=ref_bias), options["temperature"]
                ref_logps = token_stats(
                    ref_input, ref_head, selected_token_ids, mask=attention_mask, temperature=scale
                ).logps
        out = self._policy_loss()(
            _input,
            Head(lin_weight, bias=bias),
            selected_token_ids,
            mask=attention_mask,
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

    def _policy_loss(self) -> PolicyLoss:
        """Liger takes every loss type's options and reads one's."""
        given = vars(self)
        kind = given["loss_type"]
        check_choice("loss_type", kind, LOSS_TYPES)
        if kind in ("cispo", "sapo", "vespo") and given["importance_sampling_level"] == "sequence":
            raise ValueError(f'Liger\'s loss_type="{kind}" has no importance_sampling_level="sequence"; pass "token".')
        names = ["importance_sampling_level", "temperature", "use_bias_correction_kl", "entropy_coef"]
        names += [
            "force_on_policy_tis",
            "truncated_importance_sampling_ratio",
            "truncated_importance_sampling_ratio_min",
        ]
        names += ["max_completion_length"] * (kind == "dr_grpo") + [*find(kind).options] * (kind != "cispo")
        beta = given["beta"] if given["use_ref_model"] else 0
        loss = PolicyLoss(kind, beta=beta, **{name: given[name] for name in names})
        recipe = replace(_LigerRecipe(**vars(loss._recipe)), correction=_Guarded(**vars(loss._recipe.correction)))
        if kind in ("cispo", "vespo"):
            formula = AnyCapCispo(given["epsilon_high"]) if kind == "cispo" else _FlooredVespo(**vars(recipe.formula))
            recipe = replace(recipe, formula=formula)
        loss._recipe = recipe
        return loss

    def _correction(self, ratio: Tensor | None, mask: Tensor) -> dict[str, Tensor | None]:
        if ratio is None or vars(self)["force_on_policy_tis"]:
            return {"gen_logps": ratio}
        check_tensor("vllm_is_ratio", ratio)
        if vars(self)["loss_type"] == "vespo" and ratio.shape in ((len(mask),), (len(mask), 1)):
            # Liger counts a sequence's weight once, so each of its tokens takes an equal root.
            log = ratio.flatten().double().clamp(min=VESPO_FLOOR).log().clamp(max=LOG_RATIO_LIMIT)
            ratio = (log / mask.sum(1).clamp(min=1)).exp()
        return {"rollout_weights": ratio}


class _LigerRecipe(Recipe):
    def kl(self, tokens: Tokens, full_logps: Tensor, ref_logps: Tensor) -> Tensor:
        """At the sequence level, Liger's factor is the sequence's ratio."""
        return self.penalties.kl(full_logps, ref_logps, tokens.ratio)


class _Guarded(Correction):
    def weights(self, old_logps: Tensor, gen_logps: Tensor, sequences: Sequences | None) -> Tensor:
        return (old_logps - gen_logps).exp().nan_to_num(0, 0, 0).clamp(*self.bounds)


@dataclass(frozen=True)
class _FlooredVespo(Vespo):
    """A weight of 0 drops no token in Liger: it counts as a tiny one."""

    def __call__(self, tokens: Tokens) -> Tensor:
        extras = {name: weights.clamp(min=VESPO_FLOOR) for name, weights in tokens.extras.items()}
        return super().__call__(replace(tokens, extras=extras))


def _share_of_step(count: Tensor, num_items_in_batch: Tensor | float | None) -> Tensor:
    """This call's live tokens, over the step's for one rank."""
    total = count.clone() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).to(count)
    if dist.is_initialized():
        if num_items_in_batch is None:
            dist.all_reduce(total)
        total = total / dist.get_world_size()
    return count / total.clamp(min=1)
