"""Statistics of a softmax over each row's own few ids. Only those rows of the weight are read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .autograd import refuse_second_derivative
from .backend import Backend, Stats
from .head import Head
from .plan import Settings, compute_dtype


def support_stats(
    hidden: Tensor, head: Head, ids: Tensor, temperature: Tensor, settings: Settings, support: Tensor
) -> Stats:
    """As `head_stats`, over the set of ids in each row of `support` (n, K), which holds the target and may hold -1."""
    dtype = compute_dtype(hidden, head)
    make = settings.backend_for(hidden.device, dtype)
    support = support.sort(dim=1).values.contiguous()
    counted = (support >= 0) & (support != torch.nn.functional.pad(support[:, :-1], (1, 0), value=-1))
    with torch.cuda.device_of(hidden):
        scores = _PickedScores.apply(
            lambda weight: make(Head(weight), dtype, None, True), hidden, head.weight, support.clamp(min=0), counted
        )
    # These tensors are small, and float64 keeps 1 - p as p nears 1.
    logits = scores.double()
    if head.bias is not None:
        logits = logits + head.bias.double()[support.clamp(min=0)]
    logits = logits * head.logit_scale
    if head.softcap is not None:
        logits = (logits / head.softcap).tanh() * head.softcap
    logps = (logits / temperature[:, None]).masked_fill(~counted, -torch.inf).log_softmax(1)
    own = logps.masked_fill(~counted | (support != ids[:, None]), 0).sum(1)
    entropy = -(logps.exp() * logps.clamp(min=-1e4)).sum(1)
    return Stats(own.to(scores.dtype), entropy.to(scores.dtype))


class _PickedScores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend_of: Callable[[Tensor], Backend], hidden: Tensor, weight: Tensor, ids: Tensor, counted: Tensor
    ) -> Tensor:
        ctx.backend_of = backend_of
        ctx.save_for_backward(hidden, weight, ids, counted)
        backend = backend_of(weight)
        return backend.picked_scores(backend.operand(hidden), ids)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        hidden, weight, ids, counted = ctx.saved_tensors
        backend: Backend = ctx.backend_of(weight)
        (count, picks), slopes = ids.shape, slopes.flatten().contiguous()
        d_hidden = d_weight = None
        if ctx.needs_input_grad[1]:
            bounds = torch.arange(count + 1, device=ids.device) * picks
            d_hidden = backend.weighted_rows(backend.weight, ids.flatten(), slopes, bounds, hidden.dtype)
        if ctx.needs_input_grad[2]:
            # Sorting by id turns the scatter into sums with a fixed order. Padding, whose slope is 0, sorts last.
            ranked, order = ids.masked_fill(~counted, len(weight)).flatten().int().sort(stable=True)
            bounds = torch.searchsorted(ranked, torch.arange(len(weight) + 1, device=ids.device, dtype=torch.int32))
            d_weight = backend.weighted_rows(
                backend.operand(hidden), order // picks, slopes[order], bounds, weight.dtype
            )
        return None, d_hidden, d_weight, None, None
