"""SPARSE: the forward pass keeps a few entries of each row, and dX and dW are sparse products.

Under `grad_samples` the entries are drawn, and give an estimate. Under a small `top_k` they are all that it keeps.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import Backend, Segments
from ..chunks import forward_chunk
from ..entries import Entries, Seed
from ..mean_logits import sampled_capped_gradient
from ..picks import exact_entries
from ..plan import Plan
from ..prediction import read_later
from ..problem import Spec
from ..stats import Coefficients, RowStats, Stats
from .gradients import Gradients


class Saved(NamedTuple):
    entries: Entries  # of the softmax that the log-probs and the entropy come from, or of its tail
    full_entries: Entries | None  # under truncation, of the untruncated one

    @classmethod
    def empty(cls, spec: Spec, vector: Tensor) -> "Saved":
        return cls(Entries.empty(vector, spec.slots), Entries.empty(vector, spec.slots) if spec.draws == 2 else None)


def forward(backend: Backend, plan: Plan) -> tuple[list[RowStats], Saved]:
    inputs, stats, saved = backend.inputs, [], None
    buffer = backend.buffer(plan.size, backend.vocabulary)
    for rows in plan.chunks:
        chunk = forward_chunk(backend, rows, buffer)
        if saved is None:
            # The device idles until the first matmul is launched, so all else comes after it.
            saved = Saved.empty(plan.spec, inputs.logit_multiplier)
            # An exact call uses no row that was estimated, so any seed will do.
            seed = inputs.ids.new_zeros(1) if inputs.seed is None else inputs.seed
        whole, tail = chunk.stats.softmax, chunk.stats.tail
        softmax = tail.softmax if tail else chunk.stats.truncated or whole
        backend.draw(chunk, softmax, chunk.stored.cutoff, Seed(seed, rows.start), saved.entries.at(rows))
        if saved.full_entries:
            backend.draw(chunk, whole, None, Seed(seed + 1, rows.start), saved.full_entries.at(rows))
        stats.append(chunk.stats)
        del chunk
    assert saved is not None
    return stats, saved


def backward(backend: Backend, stats: RowStats, saved: Saved, grad_outputs: Stats) -> Gradients | None:
    """None if the gradient must be exact, and the entries do not hold all of it."""
    if backend.spec.options.grad_samples:
        return products(backend, *_gradient(backend, saved, stats, grad_outputs))
    if grad_outputs.full_logps is not None and grad_outputs.full_logps.any():
        return None
    overflowed = read_later((grad_outputs.nonzero_rows() & ~saved.entries.whole).any())
    gradients = products(backend, *_gradient(backend, saved, stats, grad_outputs))
    if not overflowed():
        return gradients
    warnings.warn(
        "fused_head is recomputing the logits, because many of them tie at the cutoff of top_k. The result is right, "
        "but takes about three times as long.",
        stacklevel=1,
    )
    return None


def _gradient(backend: Backend, saved: Saved, stats: RowStats, grad_outputs: Stats) -> tuple[Tensor, Tensor]:
    """The gradient with respect to `hidden @ weight.T + bias`, as each row's columns and the values there."""
    spec, rows, entries, last_column = backend.spec, backend.inputs, saved.entries, backend.vocabulary - 1
    multiplier, exact = rows.logit_multiplier, exact_entries(spec, rows, stats, grad_outputs)
    drawn, drawn_grads = (exact.stats, exact.elsewhere) if exact else (stats, grad_outputs)
    coefficients = Coefficients.of(multiplier, drawn.softmax, drawn.truncated, drawn_grads)
    factor = coefficients.kept[:, None]
    if grad_outputs.entropy is not None:
        exponents = (entries.logits - drawn.softmax.base[:, None]).mul_(multiplier[:, None])
        factor = exponents.mul_(coefficients.entropy[:, None]).add_(factor)
    parts = [(entries.ids.clone(), entries.logits, entries.terms * factor)]
    if grad_outputs.full_logps is not None and (full := saved.full_entries):
        parts.append((full.ids, full.logits, full.terms * coefficients.full[:, None]))
    if exact and exact.ids.shape[1] > 1:
        if not stats.tail:
            # What is known exactly takes the place of what was drawn there. A tail is drawn without those ids.
            known = exact.ids.int().sort().values
            for ids, _, values in parts:
                places = torch.searchsorted(known, ids).clamp_(max=known.shape[1] - 1)
                values.masked_fill_(known.gather(1, places) == ids, 0)
        columns = exact.ids[:, 1:].clamp(0, last_column)
        values = exact.values[:, 1:].masked_fill(columns != exact.ids[:, 1:], 0)
        parts.append((columns.int(), exact.logits[:, 1:].nan_to_num(neginf=0), values))
    ids, logits, values = parts[0] if len(parts) == 1 else (torch.cat(field, 1) for field in zip(*parts, strict=True))

    # A softmax's gradient sums to 0. Making the estimate do so too cancels whatever all rows of the weight share.
    # With a sharded vocabulary, one rank holds the target of all the ranks' entries.
    target = spec.shard.sum(stats.with_nans(-values.sum(1)))
    if grad_outputs.logsumexp is not None:
        target.addcmul_(grad_outputs.logsumexp, multiplier)
    if spec.softcap_scale is not None:
        values *= (1 - logits.square()).mul_(spec.softcap_scale)
        target *= (1 - stats.softmax.target.square()) * spec.softcap_scale
    columns = rows.ids.clamp(0, last_column)
    ids[:, 0], values[:, 0] = columns, target.masked_fill_(columns != rows.ids, 0)
    if spec.has_dense_mean and grad_outputs.mean_logits is not None:
        more_ids, more_values = sampled_capped_gradient(backend, grad_outputs.mean_logits)
        return torch.cat([ids, more_ids], 1), torch.cat([values, more_values], 1)
    return ids, values


def products(backend: Backend, ids: Tensor, values: Tensor) -> Gradients:
    """From the gradient of each row's logits: (n, K) int32 columns, and the values there."""
    grads, d_hidden, d_weight, d_bias = backend.spec.grads, None, None, None
    if grads.head:
        by_column = _by_column(ids, values, backend.vocabulary)
        if grads.weight:
            hidden = backend.rows.hidden[:, -backend.spec.trained_width :]
            d_weight = backend.weighted_rows(hidden, *by_column, grads.weight)
        if grads.bias:
            d_bias = backend.weighted_rows(values.new_ones(len(ids), 1), *by_column, grads.bias)[:, 0]
        del by_column
    if grads.hidden:
        d_hidden = backend.weighted_rows(backend.weight_for_gradient, *_by_row(ids, values), grads.hidden)
    return Gradients(d_hidden, d_weight, d_bias)


def _by_row(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Segments]:
    """Each row's columns and values. Most rows leave slots unused, so a segment ends at its last value besides 0."""
    count, slots = ids.shape
    starts = torch.arange(0, count * slots, slots, dtype=ids.dtype, device=ids.device)
    lengths = torch.arange(1, slots + 1, dtype=torch.int16 if slots < 2**15 else torch.int32, device=ids.device)
    used = (values.bool() * lengths).amax(1)
    return ids.flatten(), values.flatten(), Segments(starts, starts + used, slots)


def _by_column(ids: Tensor, values: Tensor, vocabulary: int) -> tuple[Tensor, Tensor, Segments]:
    """Each column's rows and values. A stable sort gives each sum a fixed order, which atomic additions would not."""
    count, slots = ids.shape
    # Zeros go last, in no column.
    columns, order = torch.where(values.bool(), ids, vocabulary).flatten().sort(stable=True)
    every = torch.arange(vocabulary + 1, dtype=ids.dtype, device=ids.device)
    bounds = torch.searchsorted(columns, every, out_int32=True)
    return order.int().floor_divide_(slots), values.take(order), Segments(bounds[:-1], bounds[1:], count)
