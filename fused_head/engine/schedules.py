"""The orders in which a call's matmuls run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Backend, Block, Factored, Rows, Softmax, Stats


class Wanted(NamedTuple):
    """The dtype of each gradient, or None for one that is not needed."""

    hidden: torch.dtype | None
    weight: torch.dtype | None
    bias: torch.dtype | None


class Gradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Record:
    """Every row's softmax and statistics, filled in chunk by chunk."""

    def __init__(self, backend: Backend, count: int) -> None:
        fields = len(Softmax._fields)
        self._table = backend.weight.new_zeros(fields + 2 * bool(backend.truncation), count, dtype=backend.sum_dtype)
        self.softmax = Softmax(*self._table[:fields])
        self.stats = Stats(self.softmax.logps, self.softmax.entropy)
        if backend.truncation:
            self.stats = Stats(self._table[fields], self._table[fields + 1], self.softmax.logps)

    def write(self, chunk: slice, block: Block) -> None:
        truncated = block.stats()[:2] if block.truncated else ()
        self._table[:, chunk] = torch.stack([*block.softmax, *truncated])


class Accumulator:
    """Float32 sums of the gradients over chunks of rows. Each row of dX still lacks its unit."""

    def __init__(self, backend: Backend, count: int, wanted: Wanted) -> None:
        vocabulary, width = backend.weight.shape

        def buffer(*shape: int) -> Tensor:
            return backend.weight.new_empty(shape, dtype=backend.sum_dtype)

        self.wanted = wanted
        self.hidden = buffer(count, width) if wanted.hidden else None
        self.weight = buffer(vocabulary, width) if wanted.weight else None
        self.bias = buffer(1, vocabulary) if wanted.bias else None
        self.units = buffer(count)
        self.head_unit: Tensor | None = None
        self._scaled = backend.scaled

    def add(self, backend: Backend, chunk: slice, hidden: Tensor, gradient: Factored) -> None:
        self.units[chunk] = gradient.unit
        if self.hidden is not None:
            backend.matmul(gradient.matrix, backend.weight, self.hidden[chunk], add=False)
        if self.weight is None and self.bias is None:
            return
        unit = gradient.unit
        if (head_unit := _head_unit(backend, hidden, unit)) is not None:
            unit = unit / self._widen(head_unit)
        if self.weight is not None:
            weighted = backend.scaled(hidden, unit, backend.matrix_dtype)
            backend.matmul(gradient.matrix.T, weighted, self.weight, add=chunk.start > 0)
        if self.bias is not None:
            backend.matmul(unit[None].to(backend.matrix_dtype), gradient.matrix, self.bias, add=chunk.start > 0)

    def _widen(self, head_unit: Tensor) -> Tensor:
        """Restate the head's sums so far in the larger of their unit and this chunk's."""
        if self.head_unit is not None:
            head_unit = torch.maximum(head_unit, self.head_unit)
            for sums in (self.weight, self.bias):
                if sums is not None:
                    self._scaled(sums, self.head_unit / head_unit, sums.dtype, out=sums)
        self.head_unit = head_unit
        return head_unit

    def finish(self, factor: Tensor) -> Gradients:
        """The sums times `factor`: one scalar, or one for each row where only dX is wanted."""
        head = factor if self.head_unit is None else factor * self.head_unit

        def rounded(sums: Tensor | None, scale: Tensor, dtype: torch.dtype | None) -> Tensor | None:
            return None if sums is None or dtype is None else self._scaled(sums, scale, dtype)

        bias = rounded(self.bias, head, self.wanted.bias)
        return Gradients(
            rounded(self.hidden, factor * self.units, self.wanted.hidden),
            rounded(self.weight, head, self.wanted.weight),
            None if bias is None else bias[0],
        )


def _head_unit(backend: Backend, hidden: Tensor, unit: Tensor) -> Tensor | None:
    """In float16, the scalar to take out of `unit` so that `unit * hidden` fills the range, whatever the loss scale."""
    if backend.matrix_dtype != torch.float16:
        return None
    largest = (unit.abs() * torch.linalg.vector_norm(hidden, torch.inf, dim=1).clamp(min=1)).max()
    return (largest / 2**15).clamp(min=torch.finfo(unit.dtype).tiny)


def statistics_only(backend: Backend, rows: Rows, chunks: Sequence[slice], record: Record) -> None:
    """One matmul."""
    for chunk in chunks:
        record.write(chunk, backend.forward(rows.at(chunk), keep=None))


def single_pass(
    backend: Backend,
    rows: Rows,
    chunks: Sequence[slice],
    record: Record,
    slopes_of: Callable[[slice, Stats], Stats],
    wanted: Wanted,
) -> Accumulator:
    """Three matmuls: each chunk is differentiated while its logits are at hand."""
    sums = Accumulator(backend, len(rows.ids), wanted)
    workspace = backend.workspace(max(chunk.stop - chunk.start for chunk in chunks), len(backend.weight))
    for chunk in chunks:
        block = backend.forward(rows.at(chunk), keep=workspace)
        record.write(chunk, block)
        gradient = backend.differentiate(block, slopes_of(chunk, record.stats))
        sums.add(backend, chunk, block.rows.hidden, gradient)
    return sums


def from_block(backend: Backend, block: Block, slopes: Stats, wanted: Wanted) -> Gradients:
    """The two backward matmuls of a call of one chunk, whose logits were kept."""
    count = len(block.rows.ids)
    sums = Accumulator(backend, count, wanted)
    sums.add(backend, slice(0, count), block.rows.hidden, backend.differentiate(block, slopes))
    block.values = None
    return sums.finish(slopes.logps.new_ones(()))


def recompute(
    backend: Backend, rows: Rows, slabs: Sequence[slice], softmax: Softmax, slopes: Stats, wanted: Wanted
) -> Gradients:
    """Three backward matmuls over slabs of the vocabulary, so that each part of dW is written once."""
    unit, matrices = backend.recompute(rows, softmax, slopes, slabs)
    if (head_unit := _head_unit(backend, rows.hidden, unit)) is None:
        head_unit = unit.new_ones(())
    row_unit = unit / head_unit
    hidden = unit.new_empty(rows.hidden.shape) if wanted.hidden else None
    weight = unit.new_empty(backend.weight.shape, dtype=wanted.weight) if wanted.weight else None
    bias = unit.new_empty(1, len(backend.weight)) if wanted.bias else None
    if weight is not None:
        weighted = backend.scaled(rows.hidden, row_unit, backend.matrix_dtype)
        part = unit.new_empty(slabs[0].stop, weight.shape[1])
    for slab, matrix in zip(slabs, matrices, strict=True):
        if hidden is not None:
            backend.matmul(matrix, backend.weight[slab], hidden, add=slab.start > 0)
        if weight is not None:
            backend.matmul(matrix.T, weighted, part[: matrix.shape[1]], add=False)
            backend.scaled(part[: matrix.shape[1]], head_unit, weight.dtype, out=weight[slab])
        if bias is not None:
            backend.matmul(row_unit[None].to(backend.matrix_dtype), matrix, bias[:, slab], add=False)
    return Gradients(
        None if hidden is None or wanted.hidden is None else backend.scaled(hidden, unit, wanted.hidden),
        weight,
        None if bias is None else (bias[0] * head_unit).to(wanted.bias),
    )
