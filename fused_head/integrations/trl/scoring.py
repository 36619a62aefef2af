"""TRL's call `model(..., labels=labels, fused_lm_head=True)`, answered by our head."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...engine import Forecast, Head, Settings
from ...scoring import Scorer
from ...stats import token_stats
from ..hosts import seam
from ..transformers.attachment import call_with_head_fn

FusedCausalLMOutput = seam("trl.trainer.utils", "FusedCausalLMOutput")
# Rows in one matmul of a capped head's mean logit.
STRIP = 256


@dataclass
class Expectation:
    """What a trainer knows of the loss that comes next.

    mask: the tokens that it reads. stakes: a value for each sequence, 0 for one that will have no gradient.
    """

    forecast: Callable[[Scorer], Forecast] = lambda _: Forecast()
    mask: Tensor | None = None
    stakes: Tensor | None = None


@dataclass
class FusedCall:
    """The first three fields are the arguments that the trainer gave TRL's `add_fused_lm_head`."""

    temperature: float
    cast_lm_head_to_fp32: bool
    outputs: tuple[str, ...]
    settings: Settings
    expectation: Expectation = field(default_factory=Expectation)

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
        if score_ids is not None:
            raise ValueError("fused_head scores one token at each position, so it takes no score_ids; use TRL's head.")
        kwargs |= {"use_cache": False, "return_dict": True}
        found, rest = call_with_head_fn(model, *args, head_fn=partial(self._per_token, support_ids), **kwargs)
        count = found["label_mask"].sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        loss, aux_loss = -found["log_probs"].sum() / count, None
        config = model.config.get_text_config()
        if kwargs.get("output_router_logits", getattr(config, "output_router_logits", False)):
            if rest.get("router_logits") and rest.get("aux_loss") is None:
                raise ValueError(f"{type(model).__name__} gives no aux_loss without logits; turn the router loss off.")
            aux_loss = loss.new_zeros(()) + rest.get("aux_loss", 0)
            own = getattr(config, "router_aux_loss_coef", 0.0)
            loss = loss + (own if router_aux_loss_coef is None else router_aux_loss_coef) * aux_loss
        return FusedCausalLMOutput(loss=loss, aux_loss=aux_loss, **found)

    def _per_token(
        self, support_ids: Tensor | None, hidden: Tensor, head: Head, token_ids: Tensor, *, mask: Tensor, **_: Any
    ) -> dict[str, Tensor]:
        if self.expectation.mask is not None:
            mask = mask & self.expectation.mask.to(mask.device)
        if support_ids is not None:
            support_ids = support_ids[:, -token_ids.shape[1] :].to(hidden.device)
        if not self.cast_lm_head_to_fp32:
            return self._outputs(hidden, head, token_ids, mask, support_ids)
        with torch.autocast(hidden.device.type, enabled=False):
            return self._outputs(hidden.float(), head, token_ids, mask, support_ids)

    def _outputs(
        self, hidden: Tensor, head: Head, token_ids: Tensor, mask: Tensor, support_ids: Tensor | None
    ) -> dict[str, Tensor]:
        stats_at = partial(token_stats, hidden, head, token_ids, mask=mask, **vars(self.settings))
        found = {"label_mask": mask}
        if support_ids is None or set(self.outputs) != {"log_probs"}:
            # Under a kept set, all TRL's outputs but the log-probs are still those of the whole vocabulary.
            stakes = None if self.expectation.stakes is None else self.expectation.stakes.to(hidden.device)
            scorer = Scorer(
                hidden, head, token_ids, settings=self.settings, mask=mask, temperature=self.temperature, stakes=stakes
            )
            forecast = self.expectation.forecast(scorer) if support_ids is None else Forecast()
            stats, is_top1 = scorer.ranked_stats(forecast)
            flat = {"log_probs": stats.logps, "entropy": stats.entropy, "is_top1": is_top1}
            wanted = flat.keys() & {"log_probs", *self.outputs}
            found |= {
                name: scorer.layout.restore(each) for name, each in flat.items() if name in wanted and each is not None
            }
        with torch.no_grad():
            if "log_sum_sq_probs" in self.outputs:
                # At half the temperature, a token's probability is p^2 / sum(p^2).
                found["log_sum_sq_probs"] = 2 * found["log_probs"] - stats_at(temperature=self.temperature / 2).logps
            if "mean_logits" in self.outputs:
                found["mean_logits"] = torch.where(mask, _mean_logits(hidden, head) / self.temperature, 0)
        if support_ids is not None:
            found["log_probs"] = stats_at(temperature=self.temperature, support_ids=support_ids).logps
        return found


def _mean_logits(hidden: Tensor, head: Head) -> Tensor:
    """For a metric. Without a cap it is the logit of the mean row; with one it costs a matmul."""
    rows, dtype = hidden.flatten(0, 1), torch.promote_types(hidden.dtype, torch.float32)
    if head.softcap is None:
        sums = (rows * head.weight.sum(0, dtype=dtype)).sum(1)
        sums = head.logit_scale * (sums if head.bias is None else sums + head.bias.sum(dtype=dtype))
    else:
        logits = (torch.nn.functional.linear(strip, head.weight, head.bias).to(dtype) for strip in rows.split(STRIP))
        sums = head.softcap * torch.cat([(each * (head.logit_scale / head.softcap)).tanh_().sum(1) for each in logits])
    sums = torch.cat([sums, sums.new_tensor([len(head.weight)])])
    if head.group is not None:
        dist.all_reduce(sums, group=head.group)
    return (sums[:-1] / sums[-1]).view(hidden.shape[:-1])
