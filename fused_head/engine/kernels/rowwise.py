"""The kernels around the matmuls: merging tiles into a softmax, and turning what was stored into a gradient."""

import triton
import triton.language as tl

from .common import ABSENT, LN2, LOG2E, base_of, floored, narrow


@triton.jit(do_not_specialize=["count", "tiles"], do_not_specialize_on_alignment=["multipliers", "targets"])
def merge_tiles(
    partials: tl.tensor,
    multipliers: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    count: int,
    tiles: int,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Write `out` (9, count), the fields of a `Softmax`. The order of a row's sums depends on `tiles` alone."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    multiplier, target = tl.load(multipliers + rows, live, 1.0), tl.load(targets + rows, live, 0.0)
    lanes = tl.arange(0, TILES).to(tl.int64)[:, None]

    peaks = tl.full((TILES, ROWS), ABSENT, tl.float32)
    for first in range(0, tiles, TILES):
        at = partials + 3 * (first + lanes) * count + rows[None, :]
        peaks = tl.maximum(peaks, tl.load(at, (first + lanes < tiles) & live[None, :], ABSENT))
    peak = tl.max(peaks, 0)
    base = base_of(peak, floored(target), multiplier)

    rests, moments = tl.zeros((TILES, ROWS), tl.float32), tl.zeros((TILES, ROWS), tl.float32)
    for first in range(0, tiles, TILES):
        at = partials + 3 * (first + lanes) * count + rows[None, :]
        inside = (first + lanes < tiles) & live[None, :]
        tile_base = base_of(tl.load(at, inside, ABSENT), floored(target)[None, :], multiplier[None, :])
        drop = (tile_base - base[None, :]) * (multiplier * LOG2E)[None, :]
        tile_rest = tl.load(at + count, inside, 0.0)
        rests += tl.exp2(drop) * tile_rest
        moments += tl.exp2(drop) * (tl.load(at + count + count, inside, 0.0) + drop * tile_rest)
    rest, moment = tl.sum(rests, 0), tl.sum(moments, 0) * LN2

    own = (target - base) * multiplier
    total = rest + tl.exp(own)
    # log1p(rest), by undoing the rounding of 1 + rest. It holds for a raised base too, where it is log(total).
    log_total = tl.where(total == 1, rest + (tl.exp(own) - 1), tl.log(total))
    log_total *= tl.where((own == 0) & (total != 1), rest / (total - 1), 1.0)
    mean = (moment + tl.exp(own) * floored(own)) / total
    entropy = log_total - mean
    fields = (target, base, peak, rest, moment, total, mean, own - log_total, tl.where(entropy < 0, 0.0, entropy))
    for field in tl.static_range(9):
        tl.store(out + field * count + rows, fields[field], live)


@triton.jit(
    do_not_specialize=["count", "vocabulary"],
    do_not_specialize_on_alignment=["ids", "multipliers", "targets", "bases", "rests"],
)
def finish_exponentials(
    values: tl.tensor,
    peaks: tl.tensor,
    ids: tl.tensor,
    multipliers: tl.tensor,
    targets: tl.tensor,
    bases: tl.tensor,
    rests: tl.tensor,
    count: int,
    vocabulary: int,
    stride: int,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write `-rest` into the target's column. In the rare row whose base rose, first bring every tile to that base."""
    row = tl.program_id(0).to(tl.int64)
    values += row * stride
    own = tl.load(ids + row)
    if peaks is not None:
        target, base, multiplier = floored(tl.load(targets + row)), tl.load(bases + row), tl.load(multipliers + row)
        if base != target:
            for start in range(0, vocabulary, BLOCK):
                columns = start + tl.arange(0, BLOCK)
                inside = (columns < vocabulary) & (columns != own)
                peak = tl.load(peaks + 3 * (columns // COLUMNS).to(tl.int64) * count + row, inside, ABSENT)
                drop = tl.exp((base_of(peak, target, multiplier) - base) * multiplier)
                terms = tl.load(values + columns, inside).to(tl.float32) * drop
                tl.store(values + columns, narrow(terms, values.dtype.element_ty), inside)
    tl.store(values + own, narrow(-tl.load(rests + row), values.dtype.element_ty), (own >= 0) & (own < vocabulary))


@triton.jit(
    do_not_specialize=["count", "vocabulary"], do_not_specialize_on_alignment=["ids", "multipliers", "bases", "cutoffs"]
)
def scores_to_gradient(
    scores: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    ids: tl.tensor,
    multipliers: tl.tensor,
    bases: tl.tensor,
    cutoffs: tl.tensor,
    weights: tl.tensor,
    count: int,
    vocabulary: int,
    stride: int,
    CAPPED: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Apply `weights` (4, count), a `Coefficients`. `out` may be the memory of `scores`; both have padded rows."""
    row = tl.program_id(0).to(tl.int64)
    tiles = tl.program_id(1) * TILES + tl.arange(0, TILES)[:, None]
    columns = tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = tiles * COLUMNS < vocabulary
    z = tl.load(scores + row * stride + columns, inside, 0.0).to(tl.float32)
    if scores.dtype.element_ty != tl.float32:
        z = floored(z + tl.load(peaks + 3 * tiles.to(tl.int64) * count + row, inside, 0.0))
    u = (z - tl.load(bases + row)) * tl.load(multipliers + row)
    factor = tl.load(weights + count + row) + tl.load(weights + 2 * count + row) * tl.maximum(u, -1e4)
    if cutoffs is not None:
        factor = tl.load(weights + row) + tl.where(z >= tl.load(cutoffs + row), factor, 0.0)
    gradient = tl.exp(u) * factor
    if CAPPED:
        gradient *= 1 - tl.maximum(z, -1.0) * tl.maximum(z, -1.0)
    gradient = tl.where(columns == tl.load(ids + row), tl.load(weights + 3 * count + row), gradient)
    tl.store(out + row * stride + columns, narrow(gradient, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count", "scale_stride"], do_not_specialize_on_alignment=["scales"])
def scale_rows(
    matrix: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    count: int,
    width: int,
    stride: int,
    scale_stride: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    rows = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < width)
    scale = tl.load(scales + rows * scale_stride, rows < count)
    product = tl.load(matrix + rows * stride + columns, inside).to(tl.float32) * scale
    tl.store(out + rows * width + columns, narrow(product, out.dtype.element_ty), inside)
