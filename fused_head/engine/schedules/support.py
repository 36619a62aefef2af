"""SUPPORT: a softmax over each row's own few ids. Only those rows of the weight are read."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...utils.tuples import map_tensors
from ..backends import backend_for
from ..handover import through_one_node
from ..plan import Plan
from ..problem import Inputs
from ..saving import check_backward, load, save
from ..stats import Stats
from .sparse import products


def support_stats(inputs: Inputs, plan: Plan) -> Stats:
    """Each row of `support_ids` holds the target, and may hold repeats and -1."""
    assert inputs.support_ids is not None
    spec, support = plan.spec, inputs.support_ids.sort(dim=1).values.contiguous()
    counted = (support >= 0) & (support != torch.nn.functional.pad(support[:, :-1], (1, 0), value=-1))
    support = spec.shard.local(support)
    columns = support.clamp(0, len(inputs.weight) - 1)
    without_bias = inputs._replace(bias=None, support_ids=None, score_ids=None)
    product = _PickedProducts.apply(*through_one_node([inputs.hidden], [inputs.weight]), plan, without_bias, columns)
    # These tensors are small, and float64 keeps 1 - p as p nears 1.
    z = product.double() if inputs.bias is None else product + inputs.bias.double()[columns]
    z = spec.shard.joined(z.masked_fill(~counted | (columns != support), 0))
    if spec.softcap_scale is not None:
        z = (z * spec.softcap_scale).tanh()
    logits = (z * inputs.logit_multiplier[:, None].double()).masked_fill(~counted, -torch.inf)
    logps = logits.log_softmax(1)
    own = logps.masked_fill(~counted | (support != inputs.ids[:, None]), 0).sum(1)
    entropy = -(logps.exp() * logps.clamp(min=-1e4)).sum(1)
    stats = Stats(own, entropy, logsumexp=logits.logsumexp(1) if "logsumexp" in spec.outputs else None)
    if inputs.score_ids is not None:
        wanted = spec.shard.local(inputs.score_ids).contiguous()
        places = torch.searchsorted(support, wanted).clamp_(max=spec.support_size - 1)
        score_logps = logps.gather(1, places).masked_fill(support.gather(1, places) != wanted, -torch.inf)
        stats = stats._replace(score_logps=score_logps.masked_fill(inputs.score_ids < 0, 0))
    if "log_sum_sq_probs" in spec.outputs:
        stats = stats._replace(log_sum_sq_probs=(2 * logps.detach()).logsumexp(1))
    stats = map_tensors(lambda output: output.to(product.dtype), stats)
    if "is_top1" not in spec.outputs:
        return stats
    return stats._replace(is_top1=own > logps.masked_fill(support == inputs.ids[:, None], -torch.inf).amax(1))


class _PickedProducts(torch.autograd.Function):
    """`hidden[i] @ weight[columns[i, k]]`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, plan: Plan, inputs: Inputs, columns: Tensor) -> Tensor:
        # Autograd gives the bias its gradient.
        ctx.spec, ctx.store = replace(plan.spec, grads=plan.spec.grads._replace(bias=None)), plan.store
        if any(ctx.spec.grads):
            save(ctx, inputs, columns)
        with torch.cuda.device_of(inputs.hidden):
            return backend_for(inputs, ctx.spec, ctx.store).picked_products(columns)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        check_backward(grad_output)
        inputs, columns = load(ctx)
        hidden, weight, _ = products(backend_for(inputs, ctx.spec, ctx.store), columns.int(), grad_output.contiguous())
        hidden = None if hidden is None else ctx.spec.shard.sum(hidden)
        return hidden, weight, None, None, None
