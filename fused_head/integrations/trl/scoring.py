"""TRL's call `model(..., labels=labels, fused_lm_head=True)`, answered by our head."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from ... import Head, token_stats
from ...utils.tracing import has_fixed_shapes, untraceable
from ..frameworks import find_hook
from ..losses import ExpectedLoss
from ..transformers.calling import call_with_head_fn

FusedCausalLMOutput = find_hook("trl.trainer.utils", "FusedCausalLMOutput")
# Rows in one matmul of a capped head's mean logit.
STRIP = 256
OPTIONAL_OUTPUTS = ("entropy", "is_top1", "log_sum_sq_probs")


@dataclass(frozen=True)
class Expectation:
    """What a trainer knows of the loss that comes next. Its tensors cover the completion, and not the prompt."""

    loss: ExpectedLoss | None = None
    arguments: Mapping[str, Tensor] = field(default_factory=dict)
    mask: Tensor | None = None  # the tokens that the loss reads


@dataclass
class FusedCall:
    """The first three fields are as in TRL's `add_fused_lm_head`."""

    temperature: float
    cast_lm_head_to_fp32: bool
    outputs: tuple[str, ...]
    engine_options: Mapping[str, Any]
    expectation: Expectation = field(default_factory=Expectation)
    gave_gradient: bool = False
    advice_if_unused: ClassVar[str] = (
        "The loss must come from model(..., fused_lm_head=True): compute_loss_func, label smoothing and a compute_loss "
        "that reads logits all go round it."
    )

    def __call__(
        self,
        model: Any,
        /,
        *args: Any,
        fused_lm_head: bool,
        num_items_in_batch: Any = None,
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        router_aux_loss_coef: float | None = None,
        **kwargs: Any,
    ) -> Any:
        self.gave_gradient |= torch.is_grad_enabled()
        config = model.config.get_text_config()
        kwargs |= {"use_cache": False, "return_dict": True}
        if getattr(config, "output_router_logits", False):
            kwargs.setdefault("output_router_logits", True)
        head_fn = partial(self._per_token, support_ids, score_ids)
        outputs, model_output = call_with_head_fn(model, *args, head_fn=head_fn, **kwargs)
        count = outputs["label_mask"].sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        loss, aux_loss = -outputs["log_probs"].sum() / count, None
        if kwargs.get("output_router_logits"):
            aux_loss = loss.new_zeros(()) + _router_loss(model, model_output, kwargs.get("attention_mask"))
            if router_aux_loss_coef is None:
                router_aux_loss_coef = getattr(config, "router_aux_loss_coef", 0.0)
            loss = loss + router_aux_loss_coef * aux_loss
        return FusedCausalLMOutput(loss=loss, aux_loss=aux_loss, **outputs)

    def _per_token(
        self,
        support_ids: Tensor | None,
        score_ids: Tensor | None,
        hidden: Tensor,
        head: Head,
        token_ids: Tensor,
        *,
        mask: Tensor,
        **_: Any,
    ) -> dict[str, Tensor]:
        if has_fixed_shapes(hidden):
            raise untraceable("under TRL's trainers")
        length = token_ids.shape[1]
        if (loss_mask := _with_prompt(self.expectation.mask, length, mask.device)) is not None:
            mask = mask & loss_mask
        support_ids, score_ids = (_with_prompt(ids, length, hidden.device) for ids in (support_ids, score_ids))
        if not self.cast_lm_head_to_fp32:
            return self._outputs(hidden, head, token_ids, mask, support_ids, score_ids)
        with torch.autocast(hidden.device.type, enabled=False):
            # Widened hidden states would hide that they are exact in bf16, which makes the matmuls many times quicker.
            hidden = hidden if (hidden.dtype, head.weight.dtype) == (torch.bfloat16, torch.float32) else hidden.float()
            return self._outputs(hidden, head, token_ids, mask, support_ids, score_ids)

    def _outputs(
        self,
        hidden: Tensor,
        head: Head,
        token_ids: Tensor,
        mask: Tensor,
        support_ids: Tensor | None,
        score_ids: Tensor | None,
    ) -> dict[str, Tensor]:
        stats_at = partial(token_stats, hidden, head, token_ids, mask=mask, temperature=self.temperature)
        # Over a kept set, be it the sampler's or that of top_k and top_p, TRL normalises only the log-probs. Its other
        # outputs are still those of the whole vocabulary.
        untruncated = {name: value for name, value in self.engine_options.items() if name not in ("top_k", "top_p")}
        top_k, top_p = self.engine_options.get("top_k") or 0, self.engine_options.get("top_p") or 1
        truncated = support_ids is not None or top_k > 0 or top_p < 1
        outputs: dict[str, Any] = {"label_mask": mask}
        if not truncated or set(self.outputs) != {"log_probs"}:
            requested: dict[str, Any] = {name: True for name in self.outputs if name in OPTIONAL_OUTPUTS}
            if self.expectation.loss is not None and not truncated and score_ids is None:
                given, length = self.expectation.arguments, token_ids.shape[1]
                arguments = {name: _with_prompt(value, length, hidden.device) for name, value in given.items()}
                stats = self.expectation.loss(
                    hidden, head, token_ids, mask=mask, temperature=self.temperature, **arguments
                )
            else:
                stats = stats_at(score_ids=None if truncated else score_ids, **requested, **untruncated)
            outputs["log_probs"] = stats.logps
            if stats.score_logps is not None:
                outputs["score_log_probs"] = stats.score_logps
            outputs |= {name: getattr(stats, name) for name in requested}
        if "mean_logits" in self.outputs:
            with torch.no_grad():
                outputs["mean_logits"] = torch.where(mask, _mean_logits(hidden, head) / self.temperature, 0)
        if truncated:
            # Over given ids the exact gradient is already sparse.
            exact_gradient: dict[str, Any] = {"grad_samples": None}
            options = {**self.engine_options, **({} if support_ids is None else exact_gradient)}
            kept = stats_at(support_ids=support_ids, score_ids=score_ids, **options)
            outputs["log_probs"] = kept.logps
            if score_ids is not None:
                scored_ids = torch.cat([token_ids[..., None], score_ids], -1)
                among_scored = partial(
                    stats_at, support_ids=scored_ids, score_ids=score_ids, **untruncated | exact_gradient
                )
                outputs["score_log_probs"] = _finite_scores(kept, among_scored)
        return outputs


def _finite_scores(kept: Any, among_scored: Callable[[], Any]) -> Tensor:
    """Outside the kept set TRL gives an id's logit less that set's logsumexp, where the engine gives -inf.

    Its score centering multiplies those by 0. A softmax over the target and the scored ids has the gaps in logits.
    """
    outside = kept.score_logps.isneginf()
    if not outside.any():
        return kept.score_logps
    scored = among_scored()
    return torch.where(outside, scored.score_logps + (kept.logps - scored.logps)[..., None], kept.score_logps)


def _with_prompt(values: Tensor | None, length: int, device: torch.device) -> Tensor | None:
    """Values for a batch's last tokens, padded or cut in front to the `length` positions that the head gets.

    Only the head knows that length, since prompt tuning adds virtual tokens. Values for whole sequences pass through.
    """
    if values is None:
        return None
    if values.dim() > 1:
        values = torch.nn.functional.pad(values, (0, 0) * (values.dim() - 2) + (length - values.shape[1], 0))
    return values.to(device)


def _router_loss(model: Any, output: Any, attention_mask: Tensor | None) -> Tensor | float:
    """TRL gives every mixture of experts Mixtral's load-balancing loss, whether or not it has one of its own."""
    if not hasattr(output, "router_logits"):
        raise ValueError(f"{type(model).__name__} returns no router_logits; set router_aux_loss_coef=0.")
    if not output.router_logits:
        return 0.0
    balance = find_hook("transformers.models.mixtral.modeling_mixtral", "load_balancing_loss_func")
    experts, chosen = output.router_logits[0].shape[-1], model.config.get_text_config().num_experts_per_tok
    return balance(output.router_logits, experts, chosen, attention_mask)


def _mean_logits(hidden: Tensor, head: Head) -> Tensor:
    """For a metric. Without a cap it is the logit of the mean row; with one it costs a matmul."""
    rows, dtype = hidden.flatten(0, 1), torch.promote_types(hidden.dtype, torch.float32)
    if head.softcap is None:
        sums = (rows * head.weight.sum(0, dtype=dtype)).sum(1)
        sums = head.logit_scale * (sums if head.bias is None else sums + head.bias.sum(dtype=dtype))
    else:
        strips = (torch.nn.functional.linear(strip, head.weight, head.bias).to(dtype) for strip in rows.split(STRIP))
        factor = head.logit_scale / head.softcap
        sums = head.softcap * torch.cat([(logits * factor).tanh_().sum(1) for logits in strips])
    sums = torch.cat([sums, sums.new_tensor([len(head.weight)])])
    if head.group is not None:
        dist.all_reduce(sums, group=head.group)
    return (sums[:-1] / sums[-1]).view(hidden.shape[:-1])
