"""The sum of a row's logits times `class_weights`, which label smoothing needs.

Without a soft cap it is a product with the weight's mean row. Its gradient then has rank one, and is added to the
finished dX and dW. Under a cap it is summed from the stored logits, and its gradient is part of the chunk's.
A loss whose softmax term may all but cancel that gradient asks for the same, with the output "dense_mean".
"""

import torch
from torch import Tensor

from .backends import Backend, Chunk, weighted_sum, write_entries
from .devices import cdiv


def mean_logits(backend: Backend, chunk: Chunk) -> Tensor:
    rows, weights = chunk.rows, backend.inputs.class_weights
    assert weights is not None
    if backend.capped:
        # The target's own logit may be missing there, and later steps expect that.
        logits, ids = chunk.stored.values[:, : backend.vocabulary], rows.ids[:, None]
        stored = backend.logits_at(chunk, ids)
        write_entries(logits, ids, chunk.stats.softmax.target[:, None])
        sums = torch.mv(logits, weights, out=torch.empty_like(rows.logit_multiplier))
        write_entries(logits, ids, stored)
    else:
        sums = weighted_sum(backend.mean_row, rows.hidden.T)
        sums = sums if backend.bias is None else sums + (weights * backend.bias).sum()
    return backend.spec.shard.sum(sums) * rows.logit_multiplier


def add_uncapped_gradient(
    backend: Backend, grad_output: Tensor, d_hidden: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None
) -> None:
    rows, weights = backend.rows, backend.inputs.class_weights
    assert weights is not None
    factors = grad_output * rows.logit_multiplier
    if d_hidden is not None:
        mean_row = weighted_sum(weights, backend.weight_for_gradient)
        backend.scale(mean_row.expand_as(d_hidden), factors, d_hidden, add=True)
    if d_weight is not None:
        hidden_sum = weighted_sum(factors, rows.hidden[:, -backend.spec.trained_width :])
        backend.scale(hidden_sum.expand_as(d_weight), weights, d_weight, add=True)
    if d_bias is not None:
        d_bias += weights * factors.sum()


def sampled_capped_gradient(backend: Backend, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    """Columns at equal steps from a random start, and values there that are the gradient in expectation."""
    rows, vocabulary, slots = backend.inputs, backend.vocabulary, backend.spec.slots
    assert rows.class_weights is not None and rows.seed is not None
    step, device = cdiv(vocabulary, slots), rows.ids.device
    starts = (rows.seed + torch.arange(len(rows.ids), device=device)) % step
    ids = starts[:, None] + step * torch.arange(slots, device=device)
    columns = ids.clamp(max=vocabulary - 1)
    logits = backend.picked_products(columns)
    if backend.bias is not None:
        logits += backend.bias[columns]
    tanh_grad = 1 - logits.mul_(backend.softcap_scale).tanh_().square_()
    factors = grad_output * rows.logit_multiplier * (step * backend.softcap_scale)
    values = tanh_grad.mul_(rows.class_weights[columns]).mul_(factors[:, None])
    return columns.int(), values.masked_fill_(columns != ids, 0)
