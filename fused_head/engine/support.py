"""Statistics of a softmax over each row's own few ids. Only those rows of the weight are read."""

from typing import Any

import torch
from torch import Tensor

from .autograd import refuse_second_derivative, wanted_of
from .backends import backend_for
from .plan import BYTES_PER_PICK, check_budget, plan_for, support_footprint
from .problem import Inputs, Setup
from .softmax import Stats


def support_stats(inputs: Inputs, setup: Setup, support: Tensor) -> Stats:
    """As `head_stats`, over the set of ids in each row of `support` (n, K), which holds the target and may hold -1."""
    support = support.sort(dim=1).values.contiguous()
    counted = (support >= 0) & (support != torch.nn.functional.pad(support[:, :-1], (1, 0), value=-1))
    support = setup.shard.local(support)
    picks = support.clamp(0, len(inputs.weight) - 1)
    here = counted & (picks == support)
    with torch.cuda.device_of(inputs.hidden):
        scores = _PickedScores.apply(setup, picks, here, *inputs._replace(bias=None))
    # These tensors are small, and float64 keeps 1 - p as p nears 1.
    z = scores.double() if inputs.bias is None else scores + inputs.bias.double()[picks]
    z = setup.shard.joined(z.masked_fill(~here, 0))
    if setup.steepness is not None:
        z = (z * setup.steepness).tanh()
    logps = (z * inputs.gain[:, None]).masked_fill(~counted, -torch.inf).log_softmax(1)
    own = logps.masked_fill(~counted | (support != inputs.ids[:, None]), 0).sum(1)
    entropy = -(logps.exp() * logps.clamp(min=-1e4)).sum(1)
    return Stats(own.to(scores.dtype), entropy.to(scores.dtype))


def beside_support(inputs: Inputs, setup: Setup, size: int) -> Setup:
    """`setup` for a pass over the whole vocabulary beside one over kept sets, whose gradients wait for this one's.

    A budget that is too small for either is refused here, before both.
    """
    if setup.settings.max_workspace is None:
        return setup
    with torch.no_grad():
        backend = backend_for(inputs, setup, True)
    gradients = sum(each.nbytes for each in inputs[:2] if each.requires_grad)
    copied = setup.copied + 2 * gradients + len(inputs.ids) * size * BYTES_PER_PICK
    setup = setup._replace(copied=copied, least=support_footprint(backend, inputs, setup, size))
    plan_for(backend, inputs, setup, wanted_of(inputs, setup))
    return setup


class _PickedScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setup: Setup, picks: Tensor, counted: Tensor, *tensors: Any) -> Tensor:
        ctx.setup, inputs = setup, Inputs(*tensors)
        ctx.save_for_backward(picks, counted, *inputs)
        backend = backend_for(inputs, setup, logps_only=True)
        check_budget(setup.settings.max_workspace, support_footprint(backend, inputs, setup, picks.shape[1]))
        return backend.picked_scores(picks)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        picks, counted, *tensors = ctx.saved_tensors
        inputs, shard = Inputs(*tensors), ctx.setup.shard
        backend = backend_for(inputs, ctx.setup, logps_only=True)
        (count, size), (vocabulary, trained), slopes = picks.shape, inputs.weight.shape, slopes.flatten().contiguous()
        d_hidden = d_weight = None
        if ctx.needs_input_grad[3]:
            bounds = torch.arange(count + 1, device=picks.device) * size
            dtype = inputs.hidden.dtype if shard.group is None else slopes.dtype
            d_hidden = shard.sum(backend.weighted_rows(backend.weight, picks.flatten(), slopes, bounds, dtype))
        if ctx.needs_input_grad[4]:
            # Sorting by id turns the scatter into sums with a fixed order. Padding, whose slope is 0, sorts last.
            ranked, order = picks.masked_fill(~counted, vocabulary).flatten().int().sort(stable=True)
            bounds = torch.searchsorted(ranked, torch.arange(vocabulary + 1, device=picks.device, dtype=torch.int32))
            hidden = backend.rows.hidden[:, -trained:]
            d_weight = backend.weighted_rows(hidden, order // size, slopes[order], bounds, inputs.weight.dtype)
        return None, None, None, d_hidden, d_weight, None, None, None, None
