"""How a call is cut into chunks of rows and slabs of the vocabulary, within `max_workspace`."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .backend import Backend
from .gradients import BIAS_COLUMNS, Wanted
from .problem import Inputs, Setup

WIDEST_SLAB = 16384
# Under a budget, chunks and slabs are multiples of this.
STEP = 128
# CUDA's allocator may hand each of our large buffers up to 1 MiB more than it asked for.
SLACK = 8 * 2**20
# A kept set's softmax, its derivative and the sort of its ids, in float64 and int64.
BYTES_PER_PICK = 20 * 8


class Plan(NamedTuple):
    scoring_rows: int  # the size of a chunk that only gives statistics
    rows: int  # the size of a chunk that is differentiated; 0 if there is no room to sum gradients over chunks
    columns: int  # the width of a slab; 0 to recompute by chunks instead
    joined_rows: int = 0  # chunks with no more rows than this in all are joined, which spares dW's sums their time


def plan_for(backend: Backend, inputs: Inputs, setup: Setup, wanted: Wanted) -> Plan:
    (count, width), vocabulary = inputs.hidden.shape, setup.shard.widest
    size = int(setup.settings.chunk_size or backend.chunk_rows)
    # A slab holds a chunk's worth of scores. Each reads and writes all of dX, so none is narrower than 2 H.
    columns = min(max(size * vocabulary // max(count, 1), 2 * width), WIDEST_SLAB)
    plan = Plan(size, size, columns - columns % STEP if columns > STEP else columns)
    if backend.truncation:
        # A cutoff needs its whole row.
        plan = plan._replace(columns=0)
    if setup.settings.max_workspace is not None:
        plan = _within_budget(
            plan, Footprint(backend, inputs, setup, wanted), setup.settings.max_workspace, setup.least
        )
    elif setup.settings.chunk_size is None and (spared := backend.spared_rows(wanted.weight)):
        # Past two chunks the time that is saved matters little, and joining adds up to dW's size to the peak.
        plan = plan._replace(joined_rows=size + min(size, spared))
    # A chunk finds its softmax anew, which then fits its own scores, however they were rounded.
    by_chunks = plan.rows and not backend.repeatable and setup.shard.group is None
    return plan._replace(columns=0) if by_chunks else plan


class Footprint:
    """The workspace of each schedule: its peak, less the gradients that it returns and vectors of length n."""

    def __init__(self, backend: Backend, inputs: Inputs, setup: Setup, wanted: Wanted) -> None:
        self._backend, self._wanted, self._vocabulary = backend, wanted, setup.shard.widest
        (self.count, width), self._trained = inputs.hidden.shape, inputs.weight.shape[1]
        self.differentiates = any(wanted)
        self._sum = backend.sum_dtype.itemsize
        self._device = inputs.hidden.device
        self.held = setup.copied + SLACK * inputs.hidden.is_cuda
        self.held += backend.rows.hidden.stride(0) * backend.dtype.itemsize * self._copied_rows(inputs)
        if inputs.bias is not None:
            self.held += self._vocabulary * (BIAS_COLUMNS + 2) * self._sum
        # Across shards dX is added up in float32, beside the gradient that is returned.
        self._hidden_sums = self.count * width * self._sum * bool(wanted.hidden) * (1 + (setup.shard.group is not None))
        self._returned = self.count * width * inputs.hidden.element_size() * bool(wanted.hidden)
        self._returned += self._vocabulary * self._trained * _itemsize(wanted.weight)
        self._width = width

    def _copied_rows(self, inputs: Inputs) -> int:
        backend = self._backend
        return self.count * (backend.rows.hidden is not inputs.hidden) + self._vocabulary * (
            backend.weight is not inputs.weight
        )

    def scoring(self, rows: int) -> int:
        return self.held + self._backend.footprint(rows, self._vocabulary, keep=False)

    def by_chunks(self, rows: int) -> int:
        sums = self._hidden_sums + self._vocabulary * self._trained * self._sum * bool(self._wanted.weight)
        chunk = self._backend.footprint(rows, self._vocabulary, keep=True) + self._weighted(rows)
        # The chunk's memory is free before the gradients take theirs, unless it is the only one, and is kept.
        return self.held + sums + (chunk if rows >= self.count else max(chunk - self._returned, 0))

    def by_slabs(self, columns: int) -> int:
        backend, (hidden, weight, _) = self._backend, self._wanted
        direct = weight is None or backend.rounds_to(backend.matrix_dtype, weight, self._device)
        part = 0 if direct else columns * self._trained * self._sum
        # The weighted hidden states live in the memory of dX until that is written.
        borrowed = hidden == backend.matrix_dtype != backend.sum_dtype and self._trained == self._width
        weighted = 0 if borrowed else self._weighted(self.count)
        return self.held + self._hidden_sums + weighted + part + backend.footprint(self.count, columns, keep=True)

    def _weighted(self, rows: int) -> int:
        return rows * self._trained * self._backend.matrix_dtype.itemsize * bool(self._wanted.weight)


def _itemsize(dtype: torch.dtype | None) -> int:
    return 0 if dtype is None else dtype.itemsize


def _within_budget(plan: Plan, footprint: Footprint, budget: float, other_pass: int) -> Plan:
    def sizes(most: int) -> list[int]:
        return [*range(STEP, most, STEP), most] if most else []

    def largest(cost: Callable[[int], int], most: int) -> int:
        return next((size for size in reversed(sizes(most)) if cost(size) <= budget), 0)

    rows = max(min(plan.rows, footprint.count), 1)
    least = footprint.scoring(min(rows, STEP))
    if footprint.differentiates:
        ways = [*map(footprint.by_chunks, sizes(rows)[:1]), *map(footprint.by_slabs, sizes(plan.columns)[:1])]
        least = max(least, min(ways))
    check_budget(budget, max(least, other_pass))
    return Plan(
        largest(footprint.scoring, rows), largest(footprint.by_chunks, rows), largest(footprint.by_slabs, plan.columns)
    )


def support_footprint(backend: Backend, inputs: Inputs, setup: Setup, size: int) -> int:
    """A softmax over kept sets of `size` ids is not cut into pieces, so its workspace is what it is."""
    (count, width), vocabulary = inputs.hidden.shape, setup.shard.widest
    held = Footprint(backend, inputs, setup, Wanted(None, None, None)).held + backend.picking_footprint(size)
    sums = count * width * 4 * (setup.shard.group is not None) + vocabulary * 32
    return held + sums + count * size * BYTES_PER_PICK


def check_budget(budget: float | None, least: int) -> None:
    if budget is not None and budget < least:
        raise ValueError(
            f"max_workspace={budget} is too small for this call; the least that works is {least} bytes "
            f"({least / 2**20:.1f} MiB). Raise it, or pass fewer tokens at a time."
        )


def even_chunks(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def chunks_at(cuts: Sequence[int], count: int, size: int) -> list[slice]:
    """The fewest chunks of at most `size` of the first `count` rows that end at sorted `cuts`, or none at all."""
    chunks, start = [], 0
    while start < count:
        stop = cuts[bisect_right(cuts, min(start + size, count)) - 1]
        if stop == start:
            return []
        chunks.append(slice(start, stop))
        start = stop
    return chunks
