"""The kernels around the matmuls: merging tiles into a softmax, and turning what was stored into a gradient."""

import triton
import triton.language as tl

from ..stats import Coefficients, Softmax, TileSums
from .common import ABSENT, LN2, LOG2E, TILE_SUMS, base_of, floored, load_fields, narrow, store_fields

COEFFICIENTS = tl.constexpr(len(Coefficients._fields))
# A tile's sum under this may have lost terms to underflow.
LEAST_SUM = tl.constexpr(1e-25)


@triton.jit(do_not_specialize=["count", "tiles"], do_not_specialize_on_alignment=["multipliers", "targets"])
def merge_tiles(
    tile_sums: tl.tensor,
    multipliers: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    count: int,
    tiles: int,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Write `out`, a table of `Softmax`. The order of a row's sums depends on `tiles` alone."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    multiplier, target = tl.load(multipliers + rows, live, 1.0), tl.load(targets + rows, live, 0.0)
    lanes, stride = tl.arange(0, TILES).to(tl.int64)[:, None], tl.cast(tiles, tl.int64) * count

    maxima = tl.full((TILES, ROWS), ABSENT, tl.float32)
    for first in range(0, tiles, TILES):
        inside = (first + lanes < tiles) & live[None, :]
        tile = TileSums(*load_fields(tile_sums + (first + lanes) * count + rows[None, :], stride, inside, TILE_SUMS))
        maxima = tl.maximum(maxima, tl.where(inside, tile.maximum, ABSENT))
    maximum = tl.max(maxima, 0)
    base = base_of(maximum, floored(target), multiplier)

    rests, moments = tl.zeros((TILES, ROWS), tl.float32), tl.zeros((TILES, ROWS), tl.float32)
    squares = tl.zeros((TILES, ROWS), tl.float32)
    for first in range(0, tiles, TILES):
        inside = (first + lanes < tiles) & live[None, :]
        tile = TileSums(*load_fields(tile_sums + (first + lanes) * count + rows[None, :], stride, inside, TILE_SUMS))
        tile_base = base_of(tl.where(inside, tile.maximum, ABSENT), floored(target)[None, :], multiplier[None, :])
        drop = (tile_base - base[None, :]) * (multiplier * LOG2E)[None, :]
        rests += tl.exp2(drop) * tile.rest
        moments += tl.exp2(drop) * (tile.moment + drop * tile.rest)
        squares += tl.exp2(2 * drop) * tile.squares
    rest, moment = tl.sum(rests, 0), tl.sum(moments, 0) * LN2

    own = (target - base) * multiplier
    total = rest + tl.exp(own)
    # log1p(rest), by undoing the rounding of 1 + rest. It holds for a raised base too, where it is log(total).
    log_total = tl.where(total == 1, rest + (tl.exp(own) - 1), tl.log(total))
    log_total *= tl.where((own == 0) & (total != 1), rest / (total - 1), 1.0)
    mean = (moment + tl.exp(own) * floored(own)) / total
    entropy = log_total - mean
    softmax = Softmax(
        target=target,
        base=base,
        maximum=maximum,
        rest=rest,
        moment=moment,
        squares=tl.sum(squares, 0),
        total=total,
        mean=mean,
        logps=own - log_total,
        entropy=tl.where(entropy < 0, 0.0, entropy),
    )
    store_fields(out + rows, count, live, softmax)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["multipliers", "targets"])
def sum_tiles_again(
    logits: tl.tensor,
    tile_sums: tl.tensor,
    multipliers: tl.tensor,
    targets: tl.tensor,
    count: int,
    stride: int,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Give each of `tile_sums` its own maximum as its base. One whose sum is next to 0 is summed from `logits`."""
    rows, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1).to(tl.int64)
    live, field_stride = rows < count, tl.cast(tl.num_programs(1), tl.int64) * count
    multiplier, target = tl.load(multipliers + rows, live, 1.0), tl.load(targets + rows, live, 0.0)
    tile_sums += column * count + rows
    tile = TileSums(*load_fields(tile_sums, field_stride, live, TILE_SUMS))
    maximum, again = tile.maximum, live & (tile.rest < LEAST_SUM)
    rise = (base_of(maximum, floored(target), multiplier) - maximum) * (multiplier * LOG2E)
    rest, moment = tl.exp2(rise) * tile.rest, tl.exp2(rise) * (tile.moment + rise * tile.rest)
    if tl.max(again.to(tl.int32)) > 0:
        places = logits + rows.to(tl.int64)[:, None] * stride + column * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        z = tl.load(places, again[:, None], ABSENT)
        largest = tl.max(z, 1)
        u = (z - largest[:, None]) * (multiplier * LOG2E)[:, None]
        terms = tl.where(z < ABSENT / 2, 0.0, tl.exp2(u))
        maximum = tl.where(again, largest, maximum)
        rest, moment = tl.where(again, tl.sum(terms, 1), rest), tl.where(again, tl.sum(terms * u, 1), moment)
    # Several threads hold each row's sums, and all must have read them.
    tl.debug_barrier()
    store_fields(tile_sums, field_stride, live, TileSums(maximum, rest, moment, tl.zeros_like(rest)))


@triton.jit(
    do_not_specialize=["has_grads", "count", "vocabulary"],
    do_not_specialize_on_alignment=["ids", "multipliers", "targets", "bases", "rests", "totals", "grads"],
)
def finish_exponentials(
    values: tl.tensor,
    maxima: tl.tensor,
    ids: tl.tensor,
    multipliers: tl.tensor,
    targets: tl.tensor,
    bases: tl.tensor,
    rests: tl.tensor,
    totals: tl.tensor,
    grads: tl.tensor,
    row_scales: tl.tensor,
    has_grads: int,
    count: int,
    vocabulary: int,
    stride: int,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write `-rest` into the target's column. In the rare row whose base rose, first bring every tile to that base.

    `row_scales`, if given, gets the factor that makes the row its log-prob's gradient, times `grads` if `has_grads`.
    That depends on a call's length, so it is no constant, for which a new length would compile a second kernel.
    """
    row = tl.program_id(0).to(tl.int64)
    if row_scales is not None:
        scale = -tl.div_rn(tl.load(multipliers + row), tl.load(totals + row))
        tl.store(row_scales + row, scale * tl.load(grads + row, has_grads != 0, 1.0))
    values += row * stride
    own = tl.load(ids + row)
    if maxima is not None:
        target, base, multiplier = floored(tl.load(targets + row)), tl.load(bases + row), tl.load(multipliers + row)
        if base != target:
            for start in range(0, vocabulary, BLOCK):
                columns = start + tl.arange(0, BLOCK)
                inside = (columns < vocabulary) & (columns != own)
                maximum = tl.load(maxima + (columns // COLUMNS).to(tl.int64) * count + row, inside, ABSENT)
                drop = tl.exp((base_of(maximum, target, multiplier) - base) * multiplier)
                terms = tl.load(values + columns, inside).to(tl.float32) * drop
                tl.store(values + columns, narrow(terms, values.dtype.element_ty), inside)
    tl.store(values + own, narrow(-tl.load(rests + row), values.dtype.element_ty), (own >= 0) & (own < vocabulary))


@triton.jit(
    do_not_specialize=["count", "vocabulary"],
    do_not_specialize_on_alignment=["ids", "multipliers", "bases", "cutoffs", "class_weights"],
)
def logits_to_gradient(
    logits: tl.tensor,
    out: tl.tensor,
    maxima: tl.tensor,
    ids: tl.tensor,
    multipliers: tl.tensor,
    bases: tl.tensor,
    cutoffs: tl.tensor,
    coefficients: tl.tensor,
    class_weights: tl.tensor,
    count: int,
    vocabulary: int,
    stride: int,
    CAPPED: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Apply a table of `Coefficients`. `out` may be the memory of `logits`; both have padded rows."""
    row = tl.program_id(0).to(tl.int64)
    tiles = tl.program_id(1) * TILES + tl.arange(0, TILES)[:, None]
    columns = tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = tiles * COLUMNS < vocabulary
    z = tl.load(logits + row * stride + columns, inside, 0.0).to(tl.float32)
    if logits.dtype.element_ty != tl.float32:
        z = floored(z + tl.load(maxima + tiles.to(tl.int64) * count + row, inside, 0.0))
    u = (z - tl.load(bases + row)) * tl.load(multipliers + row)
    weights = Coefficients(*load_fields(coefficients + row, count, row < count, COEFFICIENTS))
    factor = weights.kept + weights.entropy * tl.maximum(u, -1e4)
    if cutoffs is not None:
        factor = weights.full + tl.where(z >= tl.load(cutoffs + row), factor, 0.0)
    gradient = tl.exp(u) * factor
    if class_weights is not None:
        gradient += weights.mean * tl.load(class_weights + columns, columns < vocabulary, 0.0)
    if CAPPED:
        gradient *= 1 - tl.maximum(z, -1.0) * tl.maximum(z, -1.0)
    gradient = tl.where(columns == tl.load(ids + row), weights.target, gradient)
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
    ADD: tl.constexpr,
    IN_PLACE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, BLOCK)
    rows = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < width)
    scale = tl.load(scales + rows * scale_stride, rows < count)
    if IN_PLACE:
        inside &= scale != 1
    product = tl.load(matrix + rows * stride + columns, inside).to(tl.float32) * scale
    if ADD:
        product += tl.load(out + rows * width + columns, inside).to(tl.float32)
    tl.store(out + rows * width + columns, narrow(product, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def split_weight(
    weight: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    count: int,
    width: int,
    row_stride: int,
    column_stride: int,
    out_stride: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`Backend._split`, in one pass."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (columns < width)
    whole = tl.load(weight + rows * row_stride + columns * column_stride, inside).to(tl.float32)
    rounded = narrow(whole, tl.bfloat16)
    tl.store(high + rows * out_stride + columns, rounded, inside)
    tl.store(low + rows * out_stride + columns, narrow(whole - rounded.to(tl.float32), tl.bfloat16), inside)
