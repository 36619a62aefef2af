"""SUPPORT: a softmax over each row's own few ids. Only those rows of the weight are read."""

from typing import Any

import torch
from torch import Tensor

from ..backends import backend_for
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
        scores = _PickedScores.apply(plan, picks, here, *inputs._replace(bias=None, support_ids=None))
    # These tensors are small, and float64 keeps 1 - p as p nears 1.
    z = scores.double() if inputs.bias is None else scores + inputs.bias.double()[picks]
    z = spec.shard.joined(z.masked_fill(~here, 0))
    if spec.softcap_scale is not None:
        z = (z * spec.softcap_scale).tanh()
    logps = (z * inputs.logit_multiplier[:, None]).masked_fill(~counted, -torch.inf).log_softmax(1)
    own = logps.masked_fill(~counted | (support != inputs.ids[:, None]), 0).sum(1)
    entropy = -(logps.exp() * logps.clamp(min=-1e4)).sum(1)
    return Stats(own.to(scores.dtype), entropy.to(scores.dtype))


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
            d_hidden = shard.sum(backend.weighted_rows(backend.weight, picks.flatten(), grad, bounds, dtype))
        if ctx.needs_input_grad[4]:
            # Sorting by id turns the scatter into sums with a fixed order. Padding, whose gradient is 0, sorts last.
            ranked, order = picks.masked_fill(~counted, vocabulary).flatten().int().sort(stable=True)
            bounds = torch.searchsorted(ranked, torch.arange(vocabulary + 1, device=picks.device, dtype=torch.int32))
            hidden = backend.rows.hidden[:, -trained:]
            d_weight = backend.weighted_rows(hidden, order // size, grad[order], bounds, inputs.weight.dtype)
        return None, None, None, d_hidden, d_weight, None, None, None, None, None
