"""Products with a few picked rows of a matrix, for a softmax over the sampler's kept set."""

import triton
import triton.language as tl

from .common import narrow


@triton.jit(do_not_specialize=["picks"])
def picked_scores(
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
def weighted_rows(
    table: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    width: int,
    stride: int,
    PICKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    stop = tl.load(bounds + row + 1)
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(tl.load(bounds + row), stop, PICKS):
        places = first + tl.arange(0, PICKS)[:, None]
        picked = tl.load(ids + places, places < stop, 0)
        rows = tl.load(table + picked * stride + columns[None, :], (places < stop) & (columns < width)[None, :], 0.0)
        sums += tl.sum(rows.to(tl.float32) * tl.load(weights + places, places < stop, 0.0), 0)
    tl.store(out + row * width + columns, narrow(sums, out.dtype.element_ty), columns < width)
