"""The draw of `entries.py`, which reads only a few of a row's tiles.

The matmul left each tile's sum. That gives the tile's length on the line, unless an entry of it may be certain. So
only such tiles are read to lay out the line, and then those that a point falls on.
Lengths are integers, so that no rounding can miss a certain entry or count it twice.
"""

import triton
import triton.language as tl

from .. import entries
from .common import ABSENT, LOG2E, base_of, floored

FILL, RISES, DENSEST = tl.constexpr(entries.FILL), tl.constexpr(entries.RISES), tl.constexpr(entries.DENSEST)
# The length of an entry that is certain to be kept. A line of MAX_SLOTS such entries fits in an int32.
LOG2_CERTAIN = tl.constexpr(20)
CERTAIN = tl.constexpr(2**LOG2_CERTAIN.value)
# A smaller rise of the density is not worth reading the tiles again.
LEAST_RISE = tl.constexpr(1.1)
# At this density every entry that float32 can hold is certain.
WHOLE = tl.constexpr(2.0**126)


@triton.jit
def _maxima(row: tl.tuple, tile: tl.tensor, live: tl.tensor) -> tl.tensor:
    _, maxima, count, _, _, _ = row
    return tl.load(maxima + tile.to(tl.int64) * count, live, ABSENT)


@triton.jit
def _maximum_exponents(row: tl.tuple, maximum: tl.tensor, density: tl.tensor) -> tl.tensor:
    """The base-2 logarithm of the length that a tile's best entry would have, if lengths had no limit."""
    _, _, _, base, multiplier, _ = row
    return (maximum - base) * multiplier + (tl.log2(density) + LOG2_CERTAIN)


@triton.jit
def _lengths(
    row: tl.tuple, tile: tl.tensor, columns: tl.tensor, exponent: tl.tensor, live: tl.tensor, TRUNCATED: tl.constexpr
) -> tl.tensor:
    """The lengths of a tile's entries. They are rounded up, so that every entry above 0 has a chance."""
    logits, _, _, _, multiplier, cutoff = row
    stored = tl.load(logits + columns, live, float("-inf"))
    if stored.dtype == tl.float32:
        below_maximum = (tl.where(stored >= cutoff, stored, ABSENT) if TRUNCATED else stored) - _maxima(row, tile, live)
    else:
        below_maximum = stored.to(tl.float32)
    return tl.ceil(tl.minimum(tl.exp2(tl.fma(below_maximum, multiplier, exponent)), CERTAIN)).to(tl.int32)


@triton.jit
def _measure(
    row: tl.tuple,
    scratch: tl.tuple,
    masses: tl.tensor,
    density: tl.tensor,
    most: tl.tensor,
    TRUNCATED: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each tile's length, and how many entries are certain. It gives up once more than `most` are."""
    listed, measured = scratch
    tiles = tl.arange(0, masses.shape[0])
    # Under truncation a tile's sum includes entries that were dropped.
    read = masses > 0 if TRUNCATED else masses * density >= 1
    tl.store(listed + tl.cumsum(read.to(tl.int32)) - 1, tiles, read)
    tl.debug_barrier()
    first, needed, certain = 0, tl.sum(read.to(tl.int32)), 0
    while (first < needed) & (certain <= most):
        at = first + tl.arange(0, GROUP)[:, None]
        live = at < needed
        tile = tl.load(listed + at, live, 0)
        exponent = _maximum_exponents(row, _maxima(row, tile, live), density)
        lengths = _lengths(row, tile, tile * COLUMNS + tl.arange(0, COLUMNS)[None, :], exponent, live, TRUNCATED)
        tl.store(measured + tile, tl.sum(lengths, 1, keep_dims=True), live)
        first, certain = first + GROUP, certain + tl.sum(tl.sum(lengths >> LOG2_CERTAIN, 1))
    tl.debug_barrier()
    return tl.where(read, tl.load(measured + tiles, read), tl.ceil(masses * density * CERTAIN).to(tl.int32)), certain


@triton.jit
def _lay_out(
    row: tl.tuple,
    scratch: tl.tuple,
    masses: tl.tensor,
    sums: tl.tuple,
    points: tl.tensor,
    TRUNCATED: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The density that suits this many points, and each tile's length at it."""
    rest, total = sums
    room = FILL * points
    bounded = tl.minimum(room / rest, WHOLE / 2)
    # Triton 3.8's interpreter takes a constant times a tensor for a constant, so the tensor comes first.
    densest = tl.maximum(bounded, tl.minimum(points * DENSEST / total, WHOLE / 2))
    proposal = tl.where(tl.sum((masses > 0).to(tl.int32)) <= points, WHOLE, bounded)
    # Were `density` to start as `proposal`, the compiler would take it for unchanged by the loop.
    density, lengths, rises = tl.zeros((), tl.float32), tl.zeros(masses.shape, tl.int32), tl.zeros((), tl.int32)
    while proposal > 0:
        density = proposal
        lengths, certain = _measure(row, scratch, masses, density, points, TRUNCATED, COLUMNS, GROUP)
        length = tl.sum(lengths.to(tl.int64))
        if density == WHOLE:
            proposal = tl.where((certain <= points) & (length <= points * CERTAIN), 0.0, bounded)
        else:
            # Newton's method on the line's length, which is concave in the density, so that no step overshoots.
            tail = (length - certain * CERTAIN).to(tl.float32) / CERTAIN
            proposal = tl.minimum(density * ((room - certain) / tail), densest)
            proposal = tl.where((rises < RISES) & (proposal > density * LEAST_RISE), proposal, 0.0)
            rises += 1
    return density, lengths


@triton.jit
def _find_tiles(
    ends: tl.tensor, tiles: tl.tensor, point: tl.tensor, live: tl.tensor, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile that each point falls on and where it starts, by bisection of the tiles' `ends`."""
    tile, start, step = tl.zeros_like(point), tl.zeros_like(point), TILES // 2
    while step > 0:
        ahead = live & (tile + step < tiles)
        end = tl.load(ends + tile + step - 1, ahead, 0)
        ahead &= end <= point
        tile, start, step = tl.where(ahead, tile + step, tile), tl.where(ahead, end, start), step // 2
    return tile, start


@triton.jit
def _below(limit: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """A random integer under `limit`, from the low 31 of `bits`."""
    return tl.umulhi(limit.to(tl.uint32), bits.to(tl.uint32, bitcast=True) << 1).to(tl.int32)


@triton.jit
def _find_entries(
    row: tl.tuple,
    scratch: tl.tensor,
    asked: tl.tuple,
    used: tl.tensor,
    TRUNCATED: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For slots 1 to `used`: the column at a place in a tile, and the tile's length. A negative place is random bits.

    The slots pass through `scratch`: outside the loop each thread has its own, and inside it a warp shares one.
    """
    tile, exponent, place = asked
    SLOTS: tl.constexpr = tile.shape[0]
    own = scratch + tl.arange(0, SLOTS)
    tl.store(own, tile)
    tl.store(own + SLOTS, exponent.to(tl.int32, bitcast=True))
    tl.store(own + 2 * SLOTS, place)
    tl.debug_barrier()
    for first in range(0, used, GROUP):
        slot = 1 + first + tl.arange(0, GROUP)[:, None]
        at, live = scratch + slot, slot <= used
        tiles, places = tl.load(at, live, 0), tl.load(at + 2 * SLOTS, live, 0)
        exponents = tl.load(at + SLOTS, live, 0).to(tl.float32, bitcast=True)
        lengths = _lengths(row, tiles, tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :], exponents, live, TRUNCATED)
        length = tl.sum(lengths, 1, keep_dims=True)
        # The sign bit counts the entries that end beyond the place, in fewer instructions than a comparison.
        beyond = (tl.where(places < 0, _below(length, places), places) - tl.cumsum(lengths, 1)) >> 31
        tl.store(at + 3 * SLOTS, COLUMNS + tl.sum(beyond, 1, keep_dims=True), live)
        tl.store(at + 4 * SLOTS, length, live)
    tl.debug_barrier()
    return tile * COLUMNS + tl.load(own + 3 * SLOTS), tl.load(own + 4 * SLOTS)


@triton.jit(
    do_not_specialize=["count", "vocabulary", "slots", "first_row"],
    do_not_specialize_on_alignment=[
        *("tile_rests", "logit_multipliers", "cutoffs", "targets", "bases", "rests", "totals"),
        *("out_ids", "out_logits", "out_terms", "out_whole"),
    ],
)
def draw_entries(
    logits: tl.tensor,
    tile_maxima: tl.tensor,
    tile_rests: tl.tensor,
    logit_multipliers: tl.tensor,
    cutoffs: tl.tensor,
    targets: tl.tensor,
    bases: tl.tensor,
    rests: tl.tensor,
    totals: tl.tensor,
    seed: tl.tensor,
    scratch: tl.tensor,
    out_ids: tl.tensor,
    out_logits: tl.tensor,
    out_terms: tl.tensor,
    out_whole: tl.tensor,
    count: int,
    vocabulary: int,
    stride: int,
    slots: int,
    first_row: int,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Write a row of `Entries` from the matmul's logits and tiles. `scratch` is (count, 2 TILES + 5 SLOTS)."""
    TRUNCATED: tl.constexpr = cutoffs is not None
    index = tl.program_id(0).to(tl.int64)
    base, logit_multiplier = tl.load(bases + index), tl.load(logit_multipliers + index)
    cutoff = tl.load(cutoffs + index) if TRUNCATED else tl.full((), ABSENT, tl.float32)
    logits += index * stride
    row = (logits, tile_maxima + index, count, base, logit_multiplier * LOG2E, cutoff)
    ends = scratch + index * (2 * TILES + 5 * SLOTS)

    tiles, every_tile = tl.cdiv(vocabulary, COLUMNS), tl.arange(0, TILES)
    maxima = _maxima(row, every_tile, every_tile < tiles)
    drop = tl.exp((base_of(maxima, floored(tl.load(targets + index)), logit_multiplier) - base) * logit_multiplier)
    masses = tl.load(tile_rests + every_tile.to(tl.int64) * count + index, every_tile < tiles, 0.0) * drop
    masses = tl.where((masses > 0) & (maxima >= cutoff), masses, 0.0)
    sums, points = (tl.load(rests + index), tl.load(totals + index)), slots - 1
    density, lengths = _lay_out(row, (ends + TILES, ends), masses, sums, points, TRUNCATED, COLUMNS, GROUP)
    tl.debug_barrier()
    tl.store(ends + every_tile, tl.cumsum(lengths))
    tl.debug_barrier()

    # Should rounding up ever overfill the line, wider spacing keeps the estimate unbiased.
    length = tl.sum(lengths)
    spacing = tl.maximum(tl.cdiv(length, points), CERTAIN)
    slot = tl.arange(0, SLOTS)
    bits = tl.randint(tl.load(seed), (first_row + tl.program_id(0)) * slots + slot).to(tl.int32, bitcast=True)
    # Slot 0 is the target's and has no point, so its bits choose the start.
    first = _below(spacing, tl.sum(tl.where(slot == 0, bits, 0)))
    used = tl.minimum(tl.cdiv(length - first, spacing), points)
    point, live = first + (slot - 1) * spacing, (slot > 0) & (slot <= used)
    tile, start = _find_tiles(ends, tiles, point, live, TILES)
    extent, maximum = tl.load(ends + tile, live, 0) - start, _maxima(row, tile, live)

    # A short tile's units are too coarse to tell its entries apart. It is magnified, and gets a new random place.
    short = extent <= CERTAIN
    exponent = tl.where(short, LOG2_CERTAIN, _maximum_exponents(row, maximum, density))
    asked = (tile, exponent, tl.where(short, bits | -(2**31), point - start))
    column, magnified = _find_entries(row, ends + 2 * TILES, asked, used, TRUNCATED, COLUMNS, GROUP)
    live &= (column >= 0) & (column < vocabulary) & (column // COLUMNS == tile)
    chance = tl.where(short, extent / magnified, 1.0) * _lengths(row, tile, column, exponent, live, False) / spacing

    stored = tl.load(logits + column, live, 0.0)
    z = stored if stored.dtype == tl.float32 else stored.to(tl.float32) + maximum
    at = index * slots + slot
    tl.store(out_ids + at, tl.where(live, column, 0), slot < slots)
    tl.store(out_logits + at, tl.where(live, z, 0.0), slot < slots)
    tl.store(out_terms + at, tl.where(live, tl.exp((z - base) * logit_multiplier) / chance, 0.0), slot < slots)
    tl.store(out_whole + index, density == WHOLE)
