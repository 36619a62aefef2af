"""The launches of the sparse schedule's kernels, and their sizes."""

import torch
from torch import Tensor

from ..entries import PIECE, Entries, Seed
from ..kernels import sampling, sparse
from ..kernels.common import INTERPRETED
from ..softmax import Softmax
from ..tiling import power_of_2
from .base import ChunkState, Segments

# One warp sums 512 columns of one row. With more terms on their way at once, the weight's strip falls out of L2.
# The interpreter's time goes by the number of operations, whatever their size, so it takes large blocks.
PRODUCT = dict(ROWS=512, PICKS=1, BLOCK=128) if INTERPRETED else dict(ROWS=1, PICKS=2, BLOCK=512)
# How many scores the draw reads at a time.
DRAW_BLOCK = 2**15 if INTERPRETED else 2048


def draw(
    state: ChunkState, softmax: Softmax, cutoff: Tensor | None, seed: Seed, out: Entries, vocabulary: int, columns: int
) -> None:
    """`Backend.draw`, from scores that the matmul stored in tiles of `columns`."""
    assert state.values is not None and state.peaks is not None
    (tiles, count), slots = state.peaks.shape, out.ids.shape[1]
    padded_tiles, padded_slots = power_of_2(tiles), power_of_2(slots)
    scratch = out.ids.new_empty(count, 2 * padded_tiles + 5 * padded_slots)
    # Much of the draw is waiting on loads, which few registers, and so more programs, hide.
    warps = min(max(padded_tiles // 512, 4), 16)
    sampling.draw_entries[(count,)](
        state.values, state.peaks, state.rows.multiplier, cutoff, softmax.target, softmax.base, softmax.rest,
        softmax.total, seed.value, scratch, *out, count, vocabulary, state.values.stride(0), slots, seed.first_row,
        columns, padded_tiles, padded_slots, DRAW_BLOCK // columns, num_warps=warps, maxnreg=64,
    )  # fmt: skip


def weighted_rows(table: Tensor, ids: Tensor, weights: Tensor, segments: Segments, dtype: torch.dtype) -> Tensor:
    """`Backend.weighted_rows`."""
    starts, stops, longest = segments
    pieces = None
    if longest > PIECE:
        firsts = torch.arange(0, len(ids), PIECE, dtype=starts.dtype, device=starts.device)
        room = stops[torch.searchsorted(starts[1:], firsts, right=True)] - firsts
        # A piece that no one segment covers is never read, so it is left empty.
        lasts = torch.add(firsts, room >= PIECE, alpha=PIECE)
        pieces = _product(table, ids, weights, firsts, lasts, None, torch.float32)
    return _product(table, ids, weights, starts, stops, pieces, dtype)


def _product(
    table: Tensor,
    ids: Tensor,
    weights: Tensor,
    starts: Tensor,
    stops: Tensor,
    pieces: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    count, width = len(starts), table.shape[1]
    out = table.new_empty(count, width, dtype=dtype)
    sparse.weighted_rows[(-(-count // PRODUCT["ROWS"]), -(-width // PRODUCT["BLOCK"]))](
        table, ids, weights, starts, stops, pieces, out, count, width, table.stride(0), PIECE, **PRODUCT, num_warps=1
    )
    return out
