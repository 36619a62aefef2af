"""SUPPORT: a softmax over each row's own few ids. Only those rows of the weight are read."""

from typing import Any

import torch
from torch import Tensor

from ...utils.tuples import map_tensors
from ..backends import Segments, backend_for
from ..plan import Plan
from ..problem import Inputs
from ..softmax import Stats
from .base import refuse_second_derivative


def support_stats(inputs: Inputs, plan: Plan) -> Stats:
    """Each row of `support_ids` holds the target, and may hold repeats and -1."""
    assert inputs.support_ids is not None
    spec, support = plan.spec, inputs.support_ids.sort(dim=1).values.contiguous()
    counted = (support >= 0) & (support != torch.nn.functional.pad(support[:, :-1], (1, 0), value=-1))
    support = spec.shard.local(support)
    picks = support.clamp(0, len(inputs.weight) - 1)
    here = counted & (picks == support)
    with torch.cuda.device_of(inputs.hidden):
        scores = _PickedScores.apply(plan, picks, here, *inputs._replace(bias=None, support_ids=None, score_ids=None))
    # These tensors are small, and float64 keeps 1 - p as p nears 1.
    z = scores.double() if inputs.bias is None else scores + inputs.bias.double()[picks]
    z = spec.shard.joined(z.masked_fill(~here, 0))
    if spec.softcap_scale is not None:
        z = (z * spec.softcap_scale).tanh()
    logits = (z * inputs.logit_multiplier[:, None]).masked_fill(~counted, -torch.inf)
    logps = logits.log_softmax(1)
    own = logps.masked_fill(~counted | (support != inputs.ids[:, None]), 0).sum(1)
    entropy = -(logps.exp() * logps.clamp(min=-1e4)).sum(1)
    stats = Stats(own, entropy, logsumexp=logits.logsumexp(1) if spec.logsumexp else None)
    if inputs.score_ids is not None:
        wanted = spec.shard.local(inputs.score_ids).contiguous()
        places = torch.searchsorted(support, wanted).clamp_(max=spec.support_size - 1)
        found = logps.gather(1, places).masked_fill(support.gather(1, places) != wanted, -torch.inf)
        stats = stats._replace(score_logps=found.masked_fill(inputs.score_ids < 0, 0))
    return map_tensors(lambda each: each.to(scores.dtype), stats)


class _PickedScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, picks: Tensor, counted: Tensor, *tensors: Any) -> Tensor:
        ctx.plan, backend = plan, backend_for(Inputs(*tensors), plan.spec, plan.store)
        ctx.save_for_backward(picks, counted, *tensors)
        return backend.picked_scores(picks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        picks, counted, *tensors = ctx.saved_tensors
        inputs, shard = Inputs(*tensors), ctx.plan.spec.shard
        backend = backend_for(inputs, ctx.plan.spec, ctx.plan.store)
        (count, size), (vocabulary, trained), grad = picks.shape, inputs.weight.shape, grad.flatten().contiguous()
        d_hidden = d_weight = None
        if ctx.needs_input_grad[3]:
            bounds = torch.arange(count + 1, device=picks.device) * size
            dtype = inputs.hidden.dtype if shard.group is None else grad.dtype
            d_hidden = shard.sum(
                backend.weighted_rows(
                    backend.weight, picks.flatten(), grad, Segments(bounds[:-1], bounds[1:], size), dtype
                )
            )
        if ctx.needs_input_grad[4]:
            # Sorting by id turns the scatter into sums with a fixed order. Padding, whose gradient is 0, sorts last.
            ranked, order = picks.masked_fill(~counted, vocabulary).flatten().int().sort(stable=True)
            bounds = torch.searchsorted(ranked, torch.arange(vocabulary + 1, device=picks.device, dtype=torch.int32))
            hidden, segments = backend.rows.hidden[:, -trained:], Segments(bounds[:-1], bounds[1:], count)
            d_weight = backend.weighted_rows(hidden, order // size, grad[order], segments, inputs.weight.dtype)
        return None, None, None, d_hidden, d_weight, *[None] * (len(inputs) - 2)
