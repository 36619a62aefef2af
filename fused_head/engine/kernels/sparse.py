"""Products with a few picked rows of a matrix."""

import triton
import triton.language as tl

from .common import narrow


@triton.jit(do_not_specialize=["picks"])
def picked_products(
    hidden: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    picks: int,
    width: int,
    stride: int,
    PICKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    groups = tl.cdiv(picks, PICKS)
    row = (tl.program_id(0) // groups).to(tl.int64)
    places = tl.program_id(0) % groups * PICKS + tl.arange(0, PICKS)
    picked = tl.load(ids + row * picks + places, places < picks, 0)
    sums = tl.zeros((PICKS, BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        inner = start + tl.arange(0, BLOCK)[None, :]
        x = tl.load(hidden + row * stride + inner, inner < width, 0.0)
        w = tl.load(weight + picked[:, None] * stride + inner, inner < width, 0.0)
        sums += x.to(tl.float32) * w.to(tl.float32)
    tl.store(out + row * picks + places, tl.sum(sums, 1), places < picks)


@triton.jit
def _add_terms(
    sums: tl.tensor, terms: tl.tuple, start: tl.tensor, stop: tl.tensor, inside: tl.tensor, PICKS: tl.constexpr
) -> tl.tensor:
    """Add to each row of `sums` its terms from `start` to `stop`. A weight of 0 costs no read of the table."""
    table, ids, weights, stride = terms
    for first in range(0, tl.max(stop - start), PICKS):
        # Unrolled, so that several rows of the table are on their way at once.
        for pick in tl.static_range(PICKS):
            at = start + first + pick
            weight, picked = tl.load(weights + at, at < stop, 0.0), tl.load(ids + at, at < stop, 0)
            sums += weight * tl.load(table + picked.to(tl.int64) * stride, (weight != 0) & inside, 0.0).to(tl.float32)
    return sums


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids", "weights", "starts", "stops"])
def weighted_rows(
    table: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    pieces: tl.tensor,
    out: tl.tensor,
    count: int,
    width: int,
    stride: int,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Row i of `out` is the sum of `weights[j] * table[ids[j]]` over `starts[i] <= j < stops[i]`.

    Row k of `pieces`, if given, already holds that sum from `k * PIECE` to `(k + 1) * PIECE`, wherever one row of
    `out` has all of those terms. Columns are the grid's slow axis, so that a strip of the table stays in L2.
    """
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    start, stop = tl.load(starts + rows, rows < count, 0), tl.load(stops + rows, rows < count, 0)
    terms, inside = (table + columns, ids, weights, stride), columns < width
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    if pieces is not None:
        first, last = tl.cdiv(start, PIECE), stop // PIECE
        if tl.max(last - first) > 0:
            sums = _add_terms(sums, terms, start, tl.where(first < last, first * PIECE, start), inside, PICKS)
            for step in range(tl.max(last - first)):
                piece = (first + step).to(tl.int64)
                sums += tl.load(pieces + piece * width + columns, (piece < last) & inside, 0.0)
            start = tl.where(first < last, last * PIECE, start)
    sums = _add_terms(sums, terms, start, stop, inside, PICKS)
    tl.store(out + rows * width + columns, narrow(sums, out.dtype.element_ty), (rows < count) & inside)
