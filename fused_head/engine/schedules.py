"""The orders in which a call's matmuls run."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from .backend import Backend, Block, Factored, Rows
from .gradients import Gradients, HeadProducts, HiddenSums, Wanted, gradients_of
from .plan import WIDEST_SLAB, even_chunks
from .softmax import Softmax, Stats


class Record:
    """Every row's softmax and statistics, filled in chunk by chunk."""

    def __init__(self, gain: Tensor, truncated: bool) -> None:
        self._gain, self._truncated = gain, truncated

    @cached_property
    def _table(self) -> Tensor:
        """Made on first use, which is behind the first matmul."""
        return self._gain.new_zeros(len(Softmax._fields) + 2 * self._truncated, len(self._gain))

    @property
    def softmax(self) -> Tensor:
        """A row for each field of a `Softmax`."""
        return self._table[: len(Softmax._fields)]

    @cached_property
    def stats(self) -> Stats:
        logps, entropy, *truncated = self._table[Softmax._fields.index("logps") :].unbind()
        return Stats(truncated[0], truncated[1], logps) if truncated else Stats(logps, entropy)

    def write(self, chunk: slice, block: Block) -> None:
        truncated = (block.truncated.logps, block.truncated.entropy) if block.truncated else ()
        table = torch.stack([*block.softmax, *truncated])
        if table.shape[1] == len(self._gain):
            self._table = table
        else:
            self._table[:, chunk] = table


def statistics_only(backend: Backend, rows: Rows, chunks: Sequence[slice], record: Record) -> None:
    """One matmul."""
    for chunk in chunks:
        record.write(chunk, backend.forward(rows.at(chunk), keep=None))


class SinglePass:
    """Three matmuls: each chunk of the first `covered` rows is differentiated while its scores are at hand.

    Where only the log-probs have slopes (`linear`), a row's gradient is its slope times a fixed vector. Then dX needs
    no slopes, and its matmul keeps the device busy while the host finds them for dW. A call's `only` chunk is kept
    until the real slopes arrive, and its dW needs no float32 sums.
    """

    def __init__(self, backend: Backend, wanted: Wanted, covered: int, only: bool, linear: bool = False) -> None:
        self.covered, self.linear, self._only, self._wanted = covered, linear, only, wanted
        self._hidden = HiddenSums(backend, covered) if wanted.hidden else None
        self._head = HeadProducts(backend, wanted) if wanted.head else None
        self._kept: tuple[Tensor, Factored] | None = None

    def run(
        self,
        backend: Backend,
        rows: Rows,
        chunks: Sequence[slice],
        record: Record,
        slopes_of: Callable[[slice, Stats], Stats],
    ) -> None:
        workspace = backend.workspace(max(chunk.stop - chunk.start for chunk in chunks), len(backend.weight))
        for chunk in chunks:
            block = backend.forward(rows.at(chunk), keep=workspace)
            record.write(chunk, block)
            self.differentiate(backend, chunk, block, lambda at: slopes_of(at, record.stats))
            del block

    def differentiate(self, backend: Backend, chunk: slice, block: Block, slopes_of: Callable[[slice], Stats]) -> None:
        hidden, _, gain = block.rows
        gradient = backend.differentiate(block, Stats(torch.ones_like(gain)) if self.linear else slopes_of(chunk))
        if self._hidden is not None:
            self._hidden.write(backend, chunk, gradient)
        if self._head is None:
            return
        if self._only:
            self._kept = hidden, gradient
            return
        unit = gradient.unit * slopes_of(chunk).logps if self.linear else gradient.unit
        self._head.add(gradient.matrix, self._head.weighted(hidden, unit))

    def finish(self, slopes: Stats, factor: Tensor | None = None) -> Gradients:
        """The gradients under `slopes`, which are `factor` (None for 1) times those that `slopes_of` gave."""
        if factor is None:
            factor = slopes.logps.new_ones(())
        each = slopes.logps[: self.covered] if self.linear else factor
        head: list[Tensor | None] = []
        if self._head is not None and self._kept is not None:
            hidden, (matrix, unit) = self._kept
            head = self._head.outputs(unit)
            self._head.write(matrix, self._head.weighted(hidden, unit * each), head, slice(None))
        elif self._head is not None:
            head = self._head.finish(factor)
        if self._hidden is None or self._wanted.hidden is None:
            return gradients_of(None, *head)
        return gradients_of(self._hidden.finish(each, len(slopes.logps), self._wanted.hidden), *head)


def recompute(backend: Backend, rows: Rows, columns: int, softmax: Softmax, slopes: Stats, wanted: Wanted) -> Gradients:
    """Three backward matmuls over slabs of the vocabulary, so that each part of dW is written once."""
    unit, matrix_of = backend.recompute(rows, softmax, slopes)
    head = HeadProducts(backend, wanted)
    weighted, outputs = head.weighted(rows.hidden, unit), head.outputs(unit)
    sums = unit.new_empty(rows.hidden.shape) if wanted.hidden else None
    for slab, workspace in _slabs(backend, len(unit), columns, outputs[0]):
        matrix = matrix_of(slab, workspace)
        if sums is not None:
            backend.matmul(matrix, backend.weight[slab], sums, add=slab.start > 0)
        head.write(matrix, weighted, outputs, slab)
        del matrix
    if sums is None:
        return gradients_of(None, *outputs)
    spare = [each for each in (sums, weighted.hidden) if each is not None and each.shape == sums.shape]
    out = next((each for each in spare if each.dtype == wanted.hidden), None)
    out = torch.empty_like(sums, dtype=wanted.hidden) if out is None else out
    return gradients_of(backend.scale(sums, unit, out), *outputs)


def _slabs(backend: Backend, count: int, columns: int, d_weight: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """Each slab and its workspace. Wider ones are faster, so while the unwritten part of dW is roomier, it serves."""
    vocabulary, start = len(backend.weight), 0
    own = backend.workspace(count, min(columns, vocabulary))
    if d_weight is not None and backend.logps_only and backend.rounds_to(own.dtype, d_weight.dtype, own.device):
        spare, width = d_weight.view(-1).view(own.dtype), d_weight.shape[1] * d_weight.itemsize // own.itemsize
        while (size := min((vocabulary - start) * width // (count + width), WIDEST_SLAB) // 256 * 256) > columns:
            start += size
            yield slice(start - size, start), spare[start * width :][: count * size].view(count, size)
    for slab in even_chunks(start, vocabulary, columns):
        yield slab, own
