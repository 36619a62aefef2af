"""The GPU back end: our matmul makes the scores and the softmax, and cuBLAS does the two backward matmuls."""

from functools import cached_property

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import cublas
from .backend import Backend, Block, Factored, Rows, SlabGradient
from .kernels import cutoff, matmul, rowwise, sparse
from .kernels.common import INTERPRETED
from .softmax import Coefficients, Softmax, Stats, coefficients
from .tiling import Tiling, launch_shape

CHUNK_BYTES = 7 * 2**28
# Each chunk reads and writes all of dW's float32 sums, which shows in the time below this many rows.
EFFICIENT_ROWS = 4096
# One float32 sum over a whole vocabulary would round its many small terms away.
FLOAT32_DEPTH = 4096


class TritonBackend(Backend):
    repeatable = True

    @staticmethod
    def check(device: torch.device, dtype: torch.dtype) -> None:
        if dtype == torch.float64:
            raise ValueError('backend="triton" has no float64; pass backend="torch".')
        if INTERPRETED:
            return
        if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            raise ValueError(
                f"The Triton back end needs an NVIDIA GPU of compute capability 8.0 or more, which {device} is not; "
                'pass backend="torch".'
            )

    @property
    def matrix_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def chunk_rows(self) -> int:
        vocabulary, width = self.shard.widest, self.weight.shape[1]
        row_bytes = vocabulary * self._stored_dtype.itemsize
        # A chunk may outgrow CHUNK_BYTES as far as dW's sums do.
        rows = max(CHUNK_BYTES // row_bytes, min(EFFICIENT_ROWS, 4 * vocabulary * width // row_bytes), 128)
        return min(1 << rows.bit_length() - 1, 2**16)

    def spared_rows(self, dtype: torch.dtype | None) -> int:
        return 4 * self.trained // self._stored_dtype.itemsize if dtype == self.dtype == torch.bfloat16 else 0

    @cached_property
    def _tiling(self) -> Tiling:
        return launch_shape(self.weight.device, self.dtype, self.weight.shape[1])[0]

    def _can_keep_less(self) -> bool:
        """Blocks then keep exp(u), not scores. It overflows float16, and gives back u too coarsely for the rest."""
        return not self.truncation and self.dtype != torch.float16

    @property
    def _stored_dtype(self) -> torch.dtype:
        if self.logps_only:
            return self.dtype
        return torch.float32 if self.truncation or self.dtype == torch.float32 else torch.float16

    def footprint(self, rows: int, columns: int, keep: bool) -> int:
        tiles, stored = cdiv(columns, self._tiling.columns), self._stored_dtype.itemsize
        # A slab of exponentials needs no sums. One tile's are vectors of length n, and so are not counted: the
        # narrowest slab then fits the budget whichever outputs turn out to have a gradient.
        sums = 12 * (tiles - 1) * (columns >= self.shard.widest or not self.logps_only)
        ranking = 48 * tiles * bool(self.truncation)
        narrowed = self.dtype.itemsize * (keep and stored != self.dtype.itemsize)
        return rows * (sums + ranking + tiles * self._tiling.columns * (stored * bool(keep or ranking) + narrowed))

    def workspace(self, rows: int, columns: int) -> Tensor:
        padded = cdiv(columns, self._tiling.columns) * self._tiling.columns
        return self.weight.new_empty(rows, padded, dtype=self._stored_dtype)

    def forward(self, rows: Rows, keep: Tensor | None) -> Block:
        count, (vocabulary, width) = len(rows.ids), self.weight.shape
        if keep is None and self.truncation:
            keep = self.workspace(count, vocabulary)
        values = None if keep is None else keep[:count]
        target = rows.gain.new_empty(count)
        matmul.target_scores[(cdiv(count, 64),)](
            rows.hidden, self.weight, self.bias, rows.ids, target, count, vocabulary, width, self.weight.stride(0),
            self.steepness, self.capped, ROWS=64, DEPTH=self._tiling.depth, num_stages=4,
        )  # fmt: skip
        partials = self._score(rows, slice(0, vocabulary), self.shard.sum(target), values, sums=True)
        assert partials is not None
        block = Block(rows, self.shard.merged(_merge(partials, rows.gain, target), rows.gain), values, partials[:, 0])
        if self.truncation:
            self._truncate(block)
        return block

    def differentiate(self, block: Block, slopes: Stats) -> Factored:
        weights, unit = self._weights(block.rows.gain, block.softmax, block.truncated, slopes)
        return Factored(self._gradient(block, len(self.weight), weights), unit)

    def recompute(self, rows: Rows, softmax: Softmax, slopes: Stats) -> tuple[Tensor, SlabGradient]:
        weights, unit = self._weights(rows.gain, softmax, None, slopes)

        def matrix(slab: slice, workspace: Tensor) -> Tensor:
            local = rows._replace(ids=rows.ids - slab.start)
            partials = self._score(local, slab, softmax.base, workspace, sums=not self.logps_only)
            block = Block(local, softmax, workspace, None if partials is None else partials[:, 0])
            return self._gradient(block, slab.stop - slab.start, weights)

        return unit, matrix

    @staticmethod
    def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
        if a.is_cuda and a.dtype != torch.float32:
            cublas.matmul(a, b, out, add)
            return
        for start in range(0, len(b), FLOAT32_DEPTH):
            inner = slice(start, start + FLOAT32_DEPTH)
            torch.addmm(out, a[:, inner].float(), b[inner].float(), beta=int(add or start > 0), out=out)

    @staticmethod
    def rounds_to(matrix_dtype: torch.dtype, dtype: torch.dtype, device: torch.device) -> bool:
        return dtype == torch.float32 or (matrix_dtype == dtype == torch.bfloat16 and device.type == "cuda")

    def picked_scores(self, ids: Tensor) -> Tensor:
        hidden, (count, picks), width = self.rows.hidden, ids.shape, self.weight.shape[1]
        scores = hidden.new_empty(count, picks, dtype=torch.float32)
        sparse.picked_scores[(count * cdiv(picks, 16),)](
            hidden, self.weight, ids, scores, picks, width, self.weight.stride(0), PICKS=16, BLOCK=256
        )
        return scores

    def weighted_rows(self, table: Tensor, ids: Tensor, weights: Tensor, bounds: Tensor, dtype: torch.dtype) -> Tensor:
        count, width = len(bounds) - 1, table.shape[1]
        out = table.new_empty(count, width, dtype=dtype)
        sparse.weighted_rows[(count, cdiv(width, 1024))](
            table, ids, weights, bounds, out, width, table.stride(0), PICKS=8, BLOCK=1024
        )
        return out

    @staticmethod
    def scale(matrix: Tensor, factor: Tensor, out: Tensor) -> Tensor:
        count, width = matrix.shape
        factor_stride = factor.stride(0) if factor.dim() else 0
        rowwise.scale_rows[(cdiv(count, 16) * cdiv(width, 256),)](
            matrix, factor, out, count, width, matrix.stride(0), factor_stride, ROWS=16, BLOCK=256
        )
        return out

    def _score(self, rows: Rows, columns: slice, base: Tensor, values: Tensor | None, sums: bool) -> Tensor | None:
        tiling, programs = launch_shape(self.weight.device, self.dtype, self.weight.shape[1])
        count, weight = len(rows.ids), self.weight[columns]
        vocabulary = len(weight)
        partials = base.new_empty(cdiv(vocabulary, tiling.columns), 3, count) if sums else None
        store = matmul.NOTHING if values is None else matmul.EXPONENTIALS if self.logps_only else matmul.SCORES

        def tiled(matrix: Tensor, *block: int) -> TensorDescriptor | tuple[Tensor, int]:
            return TensorDescriptor.from_tensor(matrix, list(block)) if tiling.tma else (matrix, matrix.stride(0))

        matmul.score_tiles[(programs,)](
            tiled(rows.hidden, tiling.rows, tiling.depth),
            tiled(weight, tiling.columns, tiling.depth),
            None if values is None else tiled(values, tiling.rows, tiling.columns // values.itemsize),
            None if self.bias is None else self.bias[columns],
            rows.ids, rows.gain, base, partials, count, vocabulary, programs, self.steepness,
            self.capped, store.value, weight.stride(0), tiling.rows, tiling.columns, tiling.depth, tiling.band,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        return partials

    def _truncate(self, block: Block) -> None:
        assert self.truncation is not None and block.values is not None and block.peaks is not None
        (tiles, count), softmax, gain = block.peaks.shape, block.softmax, block.rows.gain
        ranked, order = block.peaks.T.contiguous().sort(dim=1, descending=True, stable=True)
        block.cutoff, partials = gain.new_empty(count), gain.new_empty(1, 3, count)
        cutoff.truncate_rows[(count,)](
            block.values, order, ranked, gain, softmax.target, softmax.base, softmax.total, block.cutoff, partials,
            count, tiles, block.values.stride(0), self.truncation.top_k or 0, self.truncation.top_p or 1.0,
            self._tiling.columns, num_warps=8,
        )  # fmt: skip
        block.truncated = _merge(partials, gain, softmax.target)

    def _weights(
        self, gain: Tensor, softmax: Softmax, truncated: Softmax | None, slopes: Stats
    ) -> tuple[Tensor, Tensor]:
        """What `_gradient` needs for each row, and the unit of its result."""
        bend = 1 - softmax.target.square() if self.capped else None
        if self.logps_only:
            unit = slopes.logps * gain / softmax.total * -self.steepness
            return softmax.rest if bend is None else softmax.rest * bend, unit
        parts = coefficients(gain, softmax, truncated, slopes)
        weights = torch.stack(parts if bend is None else parts._replace(target=parts.target * bend))
        if self.dtype != torch.float16:
            return weights, torch.full_like(gain, self.steepness)
        size, rest = _bound(parts, softmax.rest)
        return weights / size * (2**15 / rest), size * rest * (self.steepness / 2**15)

    def _gradient(self, block: Block, vocabulary: int, weights: Tensor) -> Tensor:
        (_, ids, gain), softmax, values = block.rows, block.softmax, block.values
        assert values is not None
        count, stride, columns = len(ids), values.stride(0), self._tiling.columns
        if self.logps_only:
            rowwise.settle_exponentials[(count,)](
                values, block.peaks, ids, gain, softmax.target, softmax.base, weights, count, vocabulary, stride,
                columns, BLOCK=2048,
            )  # fmt: skip
            return values[:, :vocabulary]
        in_place = values.element_size() == self.dtype.itemsize
        out = values.view(self.dtype) if in_place else torch.empty_like(values, dtype=self.dtype)
        rowwise.scores_to_gradient[(count, cdiv(vocabulary, 16 * columns))](
            values, out, block.peaks, ids, gain, softmax.base, block.cutoff, weights, count, vocabulary, stride,
            self.capped, columns, TILES=16,
        )  # fmt: skip
        return out[:, :vocabulary]


def cdiv(count: int, size: int) -> int:
    """Triton's own is a kernel function, and many times slower to call."""
    return -(-count // size)


def _merge(partials: Tensor, gain: Tensor, target: Tensor) -> Softmax:
    tiles, _, count = partials.shape
    out = gain.new_empty(len(Softmax._fields), count)
    rowwise.merge_tiles[(cdiv(count, 16),)](partials, gain, target, out, count, tiles, ROWS=16, TILES=128, num_warps=8)
    return Softmax(*out.unbind())


def _bound(parts: Coefficients, rest: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors whose product no entry of a row's gradient exceeds. Multiplied together they could underflow."""
    rest = rest.clamp(min=1e-20)
    # The terms' mean |u| is at most |log(rest)| + log(V).
    size = parts.everywhere.abs() + parts.inside.abs() + parts.tilt.abs() * (rest.log().abs() + 16)
    return size.clamp(min=torch.finfo(size.dtype).tiny), rest
