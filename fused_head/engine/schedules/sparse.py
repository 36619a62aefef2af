"""SAMPLED and SPARSE_TOP_K: the forward pass keeps a few entries of each row, and dX and dW are sparse products."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import Backend, Segments, backend_for
from ..choice import Schedule
from ..chunks import score_chunk
from ..entries import Entries, Seed
from ..picks import exact_entries
from ..plan import Plan
from ..prediction import GradPrediction
from ..problem import Inputs
from ..row_stats import RowStats
from ..softmax import Stats, coefficients
from .base import Found, Prepared, Saved, read_later
from .gradients import Gradients


class Kept(NamedTuple):
    entries: Entries  # of the softmax that the log-probs and the entropy come from
    full_entries: Entries | None  # under truncation, of the untruncated one

    @classmethod
    def from_flat(cls, tensors: Saved) -> "Kept":
        size = len(Entries._fields)
        return cls(Entries(*tensors[:size]), Entries(*tensors[size:]) if tensors[size:] else None)


class Sparse(Prepared):
    def __init__(self, backend: Backend, plan: Plan, prediction: GradPrediction, found: Found) -> None:
        spec, buffer = plan.spec, backend.buffer(plan.size, len(backend.weight))
        self._plan, self._kept = plan, None
        for chunk in plan.chunks:
            state = score_chunk(backend, backend.rows_to_score.at(chunk), buffer)
            if self._kept is None:
                # The device idles until the first matmul is launched, so all else comes after it.
                draws = [Entries.empty(backend.multiplier, spec.slots) for _ in range(spec.draws)]
                self._kept = Kept(draws[0], draws[1] if spec.draws == 2 else None)
                # An exact call uses no row that was estimated, so any seed will do.
                seed = state.rows.ids.new_zeros(1) if backend.seed is None else backend.seed
            softmax, entries = state.truncated or state.softmax, self._kept.entries.at(chunk)
            backend.draw(state, softmax, state.cutoff, Seed(seed, chunk.start), entries)
            if self._kept.full_entries:
                backend.draw(state, state.softmax, None, Seed(seed + 1, chunk.start), self._kept.full_entries.at(chunk))
            found[chunk.start] = state.stats
            del state

    def hand_over(self) -> Saved:
        kept, self._kept = self._kept, None
        return () if kept is None else (*kept.entries, *(kept.full_entries or ()))

    def backward(self, inputs: Inputs, stats: RowStats, grad_outputs: Stats, saved: Saved) -> Gradients | None:
        exact, kept = self._plan.schedule is Schedule.SPARSE_TOP_K, Kept.from_flat(saved)
        if exact and grad_outputs.full_logps is not None and grad_outputs.full_logps.any():
            return None
        overflowed = read_later((grad_outputs.nonzero_rows() & ~kept.entries.whole).any()) if exact else None
        backend = backend_for(inputs, self._plan.spec, self._plan.store)
        gradients = sparse_gradients(backend, kept, stats, grad_outputs)
        if overflowed and overflowed():
            warnings.warn(
                "fused_head is recomputing the logits, because many of them tie at the cutoff of top_k. The result is "
                "right, but takes about three times as long.",
                stacklevel=1,
            )
            return None
        return gradients


def sparse_gradients(backend: Backend, kept: Kept, stats: RowStats, grad_outputs: Stats) -> Gradients:
    return _products(backend, *_gradient(backend, kept, stats, grad_outputs))


def _gradient(backend: Backend, kept: Kept, stats: RowStats, grad_outputs: Stats) -> tuple[Tensor, Tensor]:
    """The gradient with respect to `hidden @ weight.T + bias`, as each row's columns and the values there."""
    rows, softmax, entries = backend.rows, stats.softmax, kept.entries
    exact = exact_entries(backend.spec, rows, stats, grad_outputs)
    weights = coefficients(rows.multiplier, softmax, stats.truncated, exact.elsewhere if exact else grad_outputs)
    factor = weights.kept[:, None]
    if grad_outputs.entropy is not None:
        exponents = (entries.scores - softmax.base[:, None]).mul_(rows.multiplier[:, None])
        factor = exponents.mul_(weights.entropy[:, None]).add_(factor)
    parts = [(entries.ids.clone(), entries.scores, entries.terms * factor)]
    if grad_outputs.full_logps is not None and (full := kept.full_entries):
        parts.append((full.ids, full.scores, full.terms * weights.full[:, None]))
    if exact and exact.ids.shape[1] > 1:
        # What is known exactly takes the place of what was drawn there.
        known = exact.ids.int().sort().values
        for ids, _, values in parts:
            values.masked_fill_(
                known.gather(1, torch.searchsorted(known, ids).clamp_(max=known.shape[1] - 1)) == ids, 0
            )
        columns = exact.ids[:, 1:].clamp(0, len(backend.weight) - 1)
        values = exact.values[:, 1:].masked_fill(columns != exact.ids[:, 1:], 0)
        parts.append((columns.int(), exact.scores[:, 1:].nan_to_num(neginf=0), values))
    ids, scores, values = parts[0] if len(parts) == 1 else (torch.cat(each, 1) for each in zip(*parts, strict=True))

    # A softmax's gradient sums to 0. Making the estimate do so too cancels whatever all rows of the weight share.
    # A row's NaN need not be among its entries, but is in its total. With a sharded vocabulary, one rank holds the
    # target of all the ranks' entries.
    target = backend.spec.shard.sum(0 * softmax.total - values.sum(1))
    if grad_outputs.logsumexp is not None:
        target.addcmul_(grad_outputs.logsumexp, rows.multiplier)
    if backend.capped:
        values *= (1 - scores.square()).mul_(backend.softcap_scale)
        target *= (1 - softmax.target.square()) * backend.softcap_scale
    columns = rows.ids.clamp(0, len(backend.weight) - 1)
    ids[:, 0], values[:, 0] = columns, target.masked_fill_(columns != rows.ids, 0)
    return ids, values


def _products(backend: Backend, ids: Tensor, values: Tensor) -> Gradients:
    grads, d_hidden, d_weight, d_bias = backend.spec.grads, None, None, None
    if grads.head:
        by_column = _by_column(ids, values, len(backend.weight))
        if grads.weight:
            hidden = backend.rows.hidden[:, -backend.spec.trained_width :]
            d_weight = backend.weighted_rows(hidden, *by_column, grads.weight)
        if grads.bias:
            d_bias = backend.weighted_rows(values.new_ones(len(ids), 1), *by_column, grads.bias)[:, 0]
        del by_column
    if grads.hidden:
        d_hidden = backend.weighted_rows(backend.weight, *_by_row(ids, values), grads.hidden)
    return Gradients(d_hidden, d_weight, d_bias)


def _by_row(ids: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Segments]:
    """Each row's columns and values. Most rows leave slots unused, so a segment ends at its last value besides 0."""
    count, slots = ids.shape
    starts = torch.arange(0, count * slots, slots, dtype=ids.dtype, device=ids.device)
    used = (values.bool() * torch.arange(1, slots + 1, dtype=torch.int16, device=ids.device)).amax(1)
    return ids.flatten(), values.flatten(), Segments(starts, starts + used, slots)


def _by_column(ids: Tensor, values: Tensor, vocabulary: int) -> tuple[Tensor, Tensor, Segments]:
    """Each column's rows and values. A stable sort gives each sum a fixed order, which atomic additions would not."""
    count, slots = ids.shape
    # Zeros go last, in no column.
    columns, order = torch.where(values.bool(), ids, vocabulary).flatten().sort(stable=True)
    every = torch.arange(vocabulary + 1, dtype=ids.dtype, device=ids.device)
    bounds = torch.searchsorted(columns, every, out_int32=True)
    return order.int().floor_divide_(slots), values.take(order), Segments(bounds[:-1], bounds[1:], count)
