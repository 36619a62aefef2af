"""The back end for NVIDIA's GPUs: our matmul makes the logits and the softmax, and cuBLAS does the other two."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..devices import TOP_GROUP, Tiling, cdiv, multiprocessors, power_of_2
from ..entries import PIECE, Entries, Seed
from ..kernels import cutoff, divergence, matmul, picks, rowwise, sampling, sparse
from ..kernels.common import ABSENT, INTERPRETED
from ..problem import Inputs, Store
from ..stats import DivergenceSums, RowStats, Softmax, TileSums
from .base import Backend, Chunk, LogitsGrad, LogitsPair, Segments, Stored, write_entries

MAXIMUM, REST = TileSums._fields.index("maximum"), TileSums._fields.index("rest")
STORES = {Store.EXPONENTIALS: matmul.EXPONENTIALS, Store.LOGITS: matmul.LOGITS, Store.EXACT_LOGITS: matmul.LOGITS}
# One warp sums 512 columns of one row. With more terms on their way at once, the weight's strip falls out of L2.
# The interpreter's time goes by the number of operations, whatever their size, so it takes large blocks.
PRODUCT = dict(ROWS=512, PICKS=1, BLOCK=128) if INTERPRETED else dict(ROWS=1, PICKS=2, BLOCK=512)
# How many logits the draw reads at a time.
DRAW_BLOCK = 2**15 if INTERPRETED else 2048


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Whether Triton fuses multiplications with additions by default depends on its release."""
    kernel[grid](*arguments, enable_fp_fusion=True, **options)


class TritonBackend(Backend):
    @property
    def _tiling(self) -> Tiling:
        assert self.spec.tiling is not None
        return self.spec.tiling

    def _with_target_logits(self, rows: Inputs) -> Inputs:
        """One launch finds them for all the chunks."""
        count, weight = rows.ids.shape[0], self.weight
        target = rows.logit_multiplier.new_empty(count)
        launch(
            matmul.target_logits, (cdiv(count, 64),), rows.hidden, weight, self.bias, rows.ids, target, count,
            *weight.shape, weight.stride(0), self.softcap_scale, self.capped, ROWS=64, DEPTH=self._tiling.depth,
            num_stages=4,
        )  # fmt: skip
        return rows._replace(target_logits=self.spec.shard.sum(target))

    def forward(self, rows: Inputs, buffer: Tensor | None) -> Chunk:
        count, multiplier, target = rows.ids.shape[0], rows.logit_multiplier, rows.target_logits
        assert target is not None
        if buffer is None and self.store is Store.EXACT_LOGITS:
            buffer = self.buffer(count, self.vocabulary)
        values: Any = buffer if buffer is None or buffer.shape[0] == count else buffer[:count]
        table = self._logits(rows, slice(0, self.vocabulary), target, values, with_sums=True)
        assert table is not None
        softmax = self.spec.shard.merged(_merged(table, multiplier, target), multiplier)
        chunk = Chunk(rows, RowStats(softmax), Stored(values, table[MAXIMUM]), table)
        if self.spec.truncation:
            self._truncate(chunk)
        return chunk

    def store_columns(self, columns: slice, base: Tensor, buffer: Tensor) -> Stored:
        rows = self.rows._replace(ids=self.rows.ids - columns.start) if self.store is Store.LOGITS else self.rows
        table = self._logits(rows, columns, base, buffer, with_sums=self.store is Store.LOGITS)
        return Stored(buffer, None if table is None else table[MAXIMUM])

    def _logits(self, rows: Inputs, columns: slice, base: Tensor, out: Tensor | None, with_sums: bool) -> Tensor | None:
        """The first matmul, and its table of `TileSums`."""
        tiling, count, width = self._tiling, rows.ids.shape[0], columns.stop - columns.start
        programs = tiling.programs * multiprocessors(base.device)
        if width == self.vocabulary:
            weight, bias = self._tiled_weight, self.bias
        else:
            weight = self._tiled(self.weight[columns], tiling.columns, tiling.depth)
            bias = None if self.bias is None else self.bias[columns]
        table = base.new_empty(len(TileSums._fields), cdiv(width, tiling.columns), count) if with_sums else None
        store = matmul.NOTHING if out is None else STORES[self.store]
        drop_target = store.value == matmul.LOGITS.value or (with_sums and "is_top1" in self.spec.outputs)
        launch(
            matmul.logit_tiles, (programs,), self._tiled(rows.hidden, tiling.rows, tiling.depth), weight,
            None if out is None else self._tiled(out, tiling.rows, tiling.columns // out.itemsize),
            bias, rows.ids, rows.logit_multiplier, base, table, count, width, programs, self.softcap_scale,
            self.capped, store.value, drop_target, "log_sum_sq_probs" in self.spec.outputs, self.weight.stride(0),
            tiling.rows, tiling.columns, tiling.depth, tiling.band, num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        return table

    def _tiled(self, matrix: Tensor, *block: int) -> TensorDescriptor | tuple[Tensor, int]:
        return TensorDescriptor.from_tensor(matrix, list(block)) if self._tiling.tma else (matrix, matrix.stride(0))

    @cached_property
    def _tiled_weight(self) -> TensorDescriptor | tuple[Tensor, int]:
        return self._tiled(self.weight, self._tiling.columns, self._tiling.depth)

    def _truncate(self, chunk: Chunk) -> None:
        values, maxima, truncation = chunk.stored.values, chunk.stored.maxima, self.spec.truncation
        assert truncation is not None and maxima is not None
        (tiles, count), softmax, multiplier = maxima.shape, chunk.stats.softmax, chunk.rows.logit_multiplier
        ranked, order = maxima.T.contiguous().sort(dim=1, descending=True, stable=True)
        cutoffs, table = multiplier.new_empty(count), multiplier.new_empty(len(TileSums._fields), 1, count)
        launch(
            cutoff.truncate_rows, (count,), values, order, ranked, multiplier, softmax.target, softmax.base,
            softmax.total, cutoffs, table, count, tiles, values.stride(0), truncation.top_k or 0,
            truncation.top_p or 1.0, self._tiling.columns, num_warps=8,
        )  # fmt: skip
        chunk.stats = chunk.stats._replace(truncated=_merged(table, multiplier, softmax.target))
        chunk.stored = chunk.stored._replace(cutoff=cutoffs)

    def differentiate_logps(self, chunk: Chunk, grad_logps: Tensor | None = None) -> LogitsGrad:
        """The usual call takes one launch here."""
        if self.store is not Store.EXPONENTIALS or self.capped:
            return super().differentiate_logps(chunk, grad_logps)
        rests, row_scale = chunk.stats.softmax.rest, torch.empty_like(chunk.rows.logit_multiplier)
        return LogitsGrad(self._finish_exponentials(chunk, self.vocabulary, rests, grad_logps, row_scale), row_scale)

    def _finish_exponentials(
        self, chunk: Chunk, columns: int, rests: Tensor, grads: Tensor | None = None, row_scale: Tensor | None = None
    ) -> Tensor:
        rows, softmax, values = chunk.rows, chunk.stats.softmax, chunk.stored.values
        count = rows.ids.shape[0]
        launch(
            rowwise.finish_exponentials, (count,), values, chunk.stored.maxima, rows.ids, rows.logit_multiplier,
            softmax.target, softmax.base, rests, softmax.total, rests if grads is None else grads.contiguous(),
            row_scale, int(grads is not None), count, columns, values.stride(0), self._tiling.columns, BLOCK=2048,
        )  # fmt: skip
        return values[:, :columns]

    def _to_gradient(self, chunk: Chunk, columns: int, coefficients: Tensor) -> Tensor:
        rows, softmax, (values, maxima, cutoffs, _) = chunk.rows, chunk.stats.softmax, chunk.stored
        count, stride, tile, dtype = rows.ids.shape[0], values.stride(0), self._tiling.columns, self.spec.dtype
        if self.store is Store.EXPONENTIALS:
            return self._finish_exponentials(chunk, columns, coefficients)
        class_weights = rows.class_weights if self.spec.has_dense_mean else None
        out = values.view(dtype) if values.itemsize == dtype.itemsize else values.new_empty(values.shape, dtype=dtype)
        launch(
            rowwise.logits_to_gradient, (count, cdiv(columns, 16 * tile)), values, out, maxima, rows.ids,
            rows.logit_multiplier, softmax.base, cutoffs, coefficients, class_weights,
            count, columns, stride, self.capped, tile, TILES=16,
        )  # fmt: skip
        return out[:, :columns]

    def softmax_without(self, chunk: Chunk, ids: Tensor) -> Softmax:
        values, table, multiplier = chunk.stored.values, chunk.tile_sums, chunk.rows.logit_multiplier
        assert table is not None
        _, tiles, count = table.shape
        write_entries(values[:, : self.vocabulary], ids, torch.full_like(multiplier, ABSENT.value)[:, None])
        # A tile whose sum is 0 is read again.
        table[REST].T.scatter_(1, ids.clamp(0, self.vocabulary - 1) // self._tiling.columns, 0)
        launch(
            rowwise.sum_tiles_again, (cdiv(count, 16), tiles), values, table, multiplier, chunk.stats.softmax.target,
            count, values.stride(0), self._tiling.columns, ROWS=16,
        )  # fmt: skip
        return _merged(table, multiplier, torch.full_like(multiplier, -math.inf))

    def logits_at(self, chunk: Chunk, ids: Tensor) -> Tensor:
        if self.store is Store.EXACT_LOGITS:
            return super().logits_at(chunk, ids)
        (count, size), weight = ids.shape, self.weight
        logits = chunk.rows.logit_multiplier.new_empty(count, size)
        launch(
            picks.logits_at_ids, (count * cdiv(size, 64),), chunk.rows.hidden, weight, self.bias, ids.contiguous(),
            logits, size, *weight.shape, weight.stride(0), self.softcap_scale, self.capped, PICKS=64, DEPTH=64,
            num_stages=4,
        )  # fmt: skip
        return logits

    def logps_at(self, chunk: Chunk, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        softmax, rows, (count, size) = chunk.stats.truncated or chunk.stats.softmax, chunk.rows, ids.shape
        logps = logits.new_empty(count, size)
        launch(
            picks.logps_at_ids, (cdiv(count * size, 1024),), ids.contiguous(), logits, logps, rows.ids,
            rows.logit_multiplier, softmax.target, softmax.base, softmax.total, softmax.logps, chunk.stored.cutoff,
            count, size, self.spec.shard.start, BLOCK=1024,
        )  # fmt: skip
        return logits, logps

    def top_logits(self, chunk: Chunk, count: int) -> tuple[Tensor, Tensor]:
        """They lie in the tiles with the highest maxima, and within those in the groups with the highest maxima."""
        values, maxima, ids, width = chunk.stored.values, chunk.stored.maxima, chunk.rows.ids, self._tiling.columns
        assert maxima is not None
        tiles = highest_places(maxima.T.contiguous(), min(count, maxima.shape[0]))
        (rows, size), stride = tiles.shape, values.stride(0)
        group_maxima = values.new_empty(rows, size * width // TOP_GROUP)
        launch(
            picks.group_maxima, (rows, cdiv(size, 16)), values, tiles, ids, group_maxima, size, self.vocabulary, stride,
            width, TOP_GROUP, TILES=16,
        )  # fmt: skip
        chosen = min(count, group_maxima.shape[1])
        groups, shape = highest_places(group_maxima, chosen), (rows, chosen * TOP_GROUP + 1)
        logits, columns = values.new_empty(shape), ids.new_empty(shape)
        launch(
            picks.group_logits, (rows, cdiv(shape[1], 512)), values, tiles, groups, ids, chunk.stats.softmax.target,
            logits, columns, size, chosen, self.vocabulary, stride, width, TOP_GROUP, BLOCK=512,
        )  # fmt: skip
        best = highest_places(logits, count)
        logits, order = logits.gather(1, best).sort(descending=True, stable=True)
        return logits, columns.gather(1, best.gather(1, order))

    def divergence(self, pair: LogitsPair, coefficients: Tensor | None, with_sums: bool) -> tuple[Tensor, Tensor]:
        count, out = len(pair.ids), pair.student.view(self.spec.dtype)
        sums = pair.table.new_empty(len(DivergenceSums._fields) * with_sums, count)
        launch(
            divergence.divergence_rows, (count,), pair.student, pair.teacher, pair.ids, pair.table, coefficients,
            sums if with_sums else None, out, count, pair.columns, pair.student.stride(0), pair.teacher.stride(0),
            self.spec.summed_divergence, self.spec.has_acceptance, "untempered_logps" in self.spec.outputs, self.capped,
            BLOCK=2048, num_warps=8,
        )  # fmt: skip
        return sums, out[:, : pair.columns]

    def draw(self, chunk: Chunk, softmax: Softmax, cutoff: Tensor | None, seed: Seed, out: Entries) -> None:
        values, sums, tile = chunk.stored.values, chunk.tile_sums, self._tiling.columns
        assert sums is not None
        (_, tiles, count), slots = sums.shape, out.ids.shape[1]
        padded_tiles, padded_slots = power_of_2(tiles), power_of_2(slots)
        scratch = out.ids.new_empty(count, 2 * padded_tiles + 5 * padded_slots)
        # Much of the draw is waiting on loads, which few registers, and so more programs, hide.
        warps = min(max(padded_tiles // 512, 4), 16)
        launch(
            sampling.draw_entries, (count,), values, sums[MAXIMUM], sums[REST], chunk.rows.logit_multiplier, cutoff,
            softmax.target, softmax.base, softmax.rest, softmax.total, seed.value, scratch, *out, count,
            self.vocabulary, values.stride(0), slots, seed.first_row, tile, padded_tiles, padded_slots,
            DRAW_BLOCK // tile, num_warps=warps, maxnreg=64,
        )  # fmt: skip

    def picked_products(self, ids: Tensor) -> Tensor:
        (count, size), weight = ids.shape, self.weight
        products = weight.new_empty(count, size, dtype=torch.float32)
        launch(
            sparse.picked_products, (count * cdiv(size, 16),), self.rows.hidden, weight, ids, products, size,
            weight.shape[1], weight.stride(0), PICKS=16, BLOCK=256,
        )  # fmt: skip
        return products

    def weighted_rows(
        self, table: Tensor, ids: Tensor, weights: Tensor, segments: Segments, dtype: torch.dtype
    ) -> Tensor:
        def product(starts: Tensor, stops: Tensor, pieces: Tensor | None, dtype: torch.dtype) -> Tensor:
            count, width = len(starts), table.shape[1]
            out = table.new_empty(count, width, dtype=dtype)
            launch(
                sparse.weighted_rows, (cdiv(count, PRODUCT["ROWS"]), cdiv(width, PRODUCT["BLOCK"])), table, ids,
                weights, starts, stops, pieces, out, count, width, table.stride(0), PIECE, **PRODUCT, num_warps=1,
            )  # fmt: skip
            return out

        starts, stops, longest = segments
        if longest <= PIECE:
            return product(starts, stops, None, dtype)
        firsts = torch.arange(0, len(ids), PIECE, dtype=starts.dtype, device=starts.device)
        room = stops[torch.searchsorted(starts[1:], firsts, right=True)] - firsts
        # A piece that no one segment covers is never read, so it is left empty.
        lasts = torch.add(firsts, room >= PIECE, alpha=PIECE)
        return product(starts, stops, product(firsts, lasts, None, torch.float32), dtype)

    def scale(self, matrix: Tensor, factor: Tensor, out: Tensor, add: bool = False) -> Tensor:
        (count, width), in_place = matrix.shape, out is matrix and not add
        launch(
            rowwise.scale_rows, (cdiv(count, 16) * cdiv(width, 256),), matrix, factor, out, count, width,
            matrix.stride(0), factor.stride(0) if factor.dim() else 0, add, in_place, ROWS=16, BLOCK=256,
        )  # fmt: skip
        return out

    def _split(self, weight: Tensor, low: Tensor, high: Tensor) -> None:
        count, width = weight.shape
        launch(
            rowwise.split_weight, (cdiv(count, 16), cdiv(width, 256)), weight, low, high, count, width,
            *weight.stride(), low.stride(0), ROWS=16, BLOCK=256,
        )  # fmt: skip


def _merged(tile_sums: Tensor, multiplier: Tensor, target: Tensor) -> Softmax:
    _, tiles, count = tile_sums.shape
    out = multiplier.new_empty(len(Softmax._fields), count)
    launch(
        rowwise.merge_tiles, (cdiv(count, 16),), tile_sums, multiplier, target, out, count, tiles, ROWS=16, TILES=128,
        num_warps=8,
    )  # fmt: skip
    return Softmax(*out.unbind())


def highest_places(values: Tensor, size: int) -> Tensor:
    """The unsorted indices of `values.topk(size)`, which is slower on such short rows."""
    (count, length), rows = values.shape, 64 if INTERPRETED else 1
    out, block = values.new_empty(count, size, dtype=torch.long), power_of_2(length)
    warps = min(cdiv(block, 1024), 32)
    launch(picks.highest_places, (cdiv(count, rows),), values, out, count, length, size, rows, block, num_warps=warps)
    return out
