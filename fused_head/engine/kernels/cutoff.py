"""Top-k and top-p: each row's lowest kept logit, found exactly and without sorting the vocabulary."""

import triton
import triton.language as tl

from ..stats import TileSums
from .common import ABSENT, LOG2E, store_fields

MARKS = tl.constexpr(8)
# Where many logits are kept, top-p's cutoff lies within this many doublings of its lower bound.
LIKELY = tl.constexpr(6.0)


@triton.jit
def _strip(
    logits: tl.tensor, order: tl.tensor, first: tl.tensor, needed: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """1,024 logits from a row's tiles, which are taken by falling maximum."""
    lanes = tl.arange(0, 1024)
    rank = first + lanes // COLUMNS
    tile = tl.load(order + rank, rank < needed, 0).to(tl.int32)
    columns = tl.max_contiguous(tl.multiple_of(tile * COLUMNS + lanes % COLUMNS, COLUMNS), COLUMNS)
    return tl.load(logits + columns, rank < needed, ABSENT)


@triton.jit
def _tiles_reaching(ranked: tl.tensor, tiles: tl.tensor, logit: tl.tensor) -> tl.tensor:
    found = 0
    for first in range(0, tiles, 1024):
        rank = first + tl.arange(0, 1024)
        found += tl.sum(((tl.load(ranked + rank, rank < tiles, ABSENT) >= logit) & (rank < tiles)).to(tl.int32))
    return found


@triton.jit
def _measured(measures: tl.tuple, marks: tl.tuple, z: tl.tensor, weight: tl.tensor) -> tl.tuple:
    grown: tl.tuple = ()
    for mark in tl.static_range(MARKS):
        grown += (tl.where(z >= marks[mark], measures[mark] + weight, measures[mark]),)
    return grown


@triton.jit
def _inserted(slots: tl.tuple, z: tl.tensor) -> tl.tuple:
    """Each lane's highest logits so far, in falling order."""
    grown: tl.tuple = ()
    for slot in tl.static_range(MARKS):
        grown += (tl.maximum(slots[slot], z),)
        z = tl.minimum(slots[slot], z)
    return grown


@triton.jit
def _finish(
    row: tl.tuple, bracket: tl.tuple, limit: tl.tensor, MASS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Close the bracket in one more pass, if its logits fit in registers. Otherwise it stays as it is."""
    logits, order, ranked, tiles, target, base, multiplier = row
    low, top, high = bracket
    slots: tl.tuple = ()
    for _ in tl.static_range(MARKS):
        slots += (tl.full((1024,), ABSENT, tl.float32),)
    above, needed = tl.zeros((1024,), tl.float32), _tiles_reaching(ranked, tiles, low)
    for first in tl.range(0, needed, 1024 // COLUMNS, loop_unroll_factor=4):
        z = _strip(logits, order, first, needed, COLUMNS)
        above += tl.where(z >= high, tl.exp2((z - base) * multiplier) if MASS else 1.0, 0.0)
        slots = _inserted(slots, tl.where((z >= low) & (z < high), z, ABSENT))
    own, fits = tl.exp2((target - base) * multiplier) if MASS else 1.0, tl.max(slots[MARKS - 1]) == ABSENT
    while fits & (low < top):
        middle = tl.where(low + (top - low) / 2 > low, low + (top - low) / 2, top)
        measure = above
        least = tl.full((1024,), tl.where(target >= middle, tl.minimum(target, top), top), tl.float32)
        greatest = tl.full((1024,), tl.where(target < middle, tl.maximum(target, low), low), tl.float32)
        for slot in tl.static_range(MARKS):
            held = slots[slot]
            measure += tl.where(held >= middle, tl.exp2((held - base) * multiplier) if MASS else 1.0, 0.0)
            least = tl.where(held >= middle, tl.minimum(least, held), least)
            greatest = tl.where(held < middle, tl.maximum(greatest, held), greatest)
        reached = tl.sum(measure) + tl.where(target >= middle, own, 0.0) >= limit
        low, top = tl.where(reached, tl.min(least), low), tl.where(reached, top, tl.max(greatest))
    return low, top


@triton.jit
def _search(row: tl.tuple, low: tl.tensor, limit: tl.tensor, MASS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The highest logit whose count, or mass, with all above it reaches `limit`. `low` is known to reach it.

    Each pass cuts the bracket into eight, until it holds one distinct logit or few enough to finish in registers.
    """
    logits, order, ranked, tiles, target, base, multiplier = row
    top = tl.maximum(tl.load(ranked), target)
    high = tl.full((), float("inf"), tl.float32)
    own = tl.exp2((target - base) * multiplier) if MASS else 1.0
    span, passes = tl.minimum(top - low, LIKELY.value / multiplier) if MASS else top - low, 0
    while low < top:
        # Tuples, because the compiler would spread an axis of marks over threads, and move every logit to them.
        marks: tl.tuple = ()
        measures: tl.tuple = ()
        for mark in tl.static_range(MARKS):
            marks += (top if mark == MARKS - 1 else tl.minimum(low + span * ((mark + 1) / MARKS), top),)
            measures += (tl.zeros((1024,), tl.float32),)
        least, greatest = tl.full((1024,), float("inf"), tl.float32), tl.full((1024,), ABSENT, tl.float32)
        needed, floor = _tiles_reaching(ranked, tiles, low), tl.maximum(low, ABSENT * 0.999)
        for first in tl.range(0, needed, 1024 // COLUMNS, loop_unroll_factor=4):
            z = _strip(logits, order, first, needed, COLUMNS)
            measures = _measured(measures, marks, z, tl.exp2((z - base) * multiplier) if MASS else 1.0)
            least = tl.where(z >= floor, tl.minimum(least, z), least)
            greatest = tl.where(z < high, tl.maximum(greatest, z), greatest)
        lowest = tl.minimum(tl.min(least), tl.where(target >= low, target, float("inf")))
        highest = tl.maximum(tl.max(greatest), tl.where(target < high, target, ABSENT))
        low = tl.maximum(low, tl.minimum(lowest, highest))
        for mark in tl.static_range(MARKS):
            reached = tl.sum(measures[mark]) + tl.where(target >= marks[mark], own, 0.0) >= limit
            low = tl.where(reached, tl.maximum(low, marks[mark]), low)
            high = tl.where(reached | (marks[mark] <= low), high, tl.minimum(high, marks[mark]))
        top, passes = tl.minimum(highest, high), passes + 1
        if (passes > MASS) & (low < top):
            low, top = _finish(row, (low, top, high), limit, MASS, COLUMNS)
        span = top - low
    return low


@triton.jit
def _kept_sums(row: tl.tuple, cutoff: tl.tensor, COLUMNS: tl.constexpr) -> TileSums:
    logits, order, ranked, tiles, _, base, multiplier = row
    needed = _tiles_reaching(ranked, tiles, cutoff)
    rest, moment, squares = tl.zeros((1024,), tl.float32), tl.zeros((1024,), tl.float32), tl.zeros((1024,), tl.float32)
    for first in tl.range(0, needed, 1024 // COLUMNS, loop_unroll_factor=4):
        z = _strip(logits, order, first, needed, COLUMNS)
        u = (z - base) * multiplier
        terms = tl.where(z < cutoff, 0.0, tl.exp2(u))
        rest += terms
        moment += terms * u
        squares += terms * terms
    return TileSums(maximum=base, rest=tl.sum(rest), moment=tl.sum(moment), squares=tl.sum(squares))


@triton.jit(
    do_not_specialize=["count", "tiles", "top_k"],
    do_not_specialize_on_alignment=["multipliers", "targets", "bases", "totals"],
)
def truncate_rows(
    logits: tl.tensor,
    order: tl.tensor,
    ranked: tl.tensor,
    multipliers: tl.tensor,
    targets: tl.tensor,
    bases: tl.tensor,
    totals: tl.tensor,
    cutoffs: tl.tensor,
    tile_sums: tl.tensor,
    count: int,
    tiles: int,
    stride: int,
    top_k: int,
    top_p: float,
    COLUMNS: tl.constexpr,
) -> None:
    """Write each row's cutoff, and the `TileSums` of the logits that reach it, as if they were one tile.

    `ranked` and `order` (count, tiles) are the tiles' maxima in falling order. A `top_k` of 0 or `top_p` of 1 is off.
    """
    index = tl.program_id(0).to(tl.int64)
    target, base, multiplier = tl.load(targets + index), tl.load(bases + index), tl.load(multipliers + index) * LOG2E
    ranked += index * tiles
    row = (logits + index * stride, order + index * tiles, ranked, tiles, target, base, multiplier)
    cutoff, total = tl.full((), ABSENT, tl.float32), tl.load(totals + index)
    if top_k > 0:
        cutoff = _search(row, tl.load(ranked + top_k - 1, top_k <= tiles, ABSENT), top_k, False, COLUMNS)
    if top_p < 1:
        if top_k > 0:
            own = tl.where(target >= cutoff, tl.exp2((target - base) * multiplier), 0)
            total = _kept_sums(row, cutoff, COLUMNS).rest + own
        # All the logits under this one together weigh less than what top-p drops.
        light = base + tl.log2((1 - top_p) * total / (tiles * COLUMNS)) / multiplier
        cutoff = _search(row, tl.maximum(cutoff, light), top_p * total, True, COLUMNS)
    tl.store(cutoffs + index, cutoff)
    store_fields(tile_sums + index, count, index < count, _kept_sums(row, cutoff, COLUMNS))
