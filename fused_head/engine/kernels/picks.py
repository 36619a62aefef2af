"""The kernels behind `score_ids` and `top_logps`."""

import triton
import triton.language as tl

from .common import ABSENT, LN2, LOG2E, dot, floored, tanh


@triton.jit(do_not_specialize=["picks", "vocabulary"], do_not_specialize_on_alignment=["ids"])
def logits_at_ids(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    picks: int,
    vocabulary: int,
    width: int,
    stride: int,
    softcap_scale: float,
    CAPPED: tl.constexpr,
    PICKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each row's logits at its ids, or 0 outside the vocabulary.

    They are one column of a small matmul, so that they round as the logits in the softmax's sum do.
    """
    groups = tl.cdiv(picks, PICKS)
    row = (tl.program_id(0) // groups).to(tl.int64)
    places, lanes = tl.program_id(0) % groups * PICKS + tl.arange(0, PICKS), tl.arange(0, 16)
    column = tl.load(ids + row * picks + places, places < picks, -1)
    present = (column >= 0) & (column < vocabulary)
    sums = tl.zeros((PICKS, 16), tl.float32)
    for start in range(0, width, DEPTH):
        inner = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(hidden + (row + lanes[:, None]) * stride + inner, (lanes[:, None] == 0) & (inner < width), 0.0)
        w = tl.load(weight + column[:, None] * stride + inner, present[:, None] & (inner < width), 0.0)
        sums = dot(w, x.T, sums)
    z = tl.sum(tl.where(lanes[None, :] == 0, sums, 0.0), 1)
    if bias is not None:
        z += tl.load(bias + column, present, 0.0)
    if CAPPED:
        z = tanh(z * softcap_scale)
    tl.store(out + row * picks + places, tl.where(present, z, 0.0), places < picks)


@triton.jit(do_not_specialize=["count", "length", "picks"])
def highest_places(
    values: tl.tensor, out: tl.tensor, count: int, length: int, picks: int, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The places of each row's `picks` (under 2,048) highest values. A NaN is the highest; ties go to the first."""
    rows, places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < count) & (places < length)
    z = tl.load(values + rows * length + places, inside, 0.0)
    # Unsigned integers in the order of the floats, so that the lowest one to take can be found bit by bit.
    bits = z.to(tl.int32, bitcast=True)
    keys = tl.where(inside, tl.where(z == z, bits ^ (bits >> 31 | -(2**31)), -1), 0).to(tl.uint32, bitcast=True)
    lowest, reached, bit = tl.zeros((ROWS, 1), tl.uint32), tl.zeros((ROWS, 1), tl.int32) + length, 31
    while (bit >= 0) & (tl.max(tl.where(rows < count, reached, 0)) > picks):
        trial = lowest | (tl.full((ROWS, 1), 1, tl.uint32) << tl.cast(bit, tl.uint32))
        found = tl.sum((keys >= trial).to(tl.int32), 1, keep_dims=True)
        lowest, reached, bit = (
            tl.where(found >= picks, trial, lowest),
            tl.where(found >= picks, found, reached),
            bit - 1,
        )
    # One running sum counts both the values above the lowest, in 11 bits, and those that tie with it.
    marks = tl.where(keys > lowest, 1, tl.where(inside & (keys == lowest), 2048, 0))
    sums, room = tl.cumsum(marks, 1), picks - tl.sum(marks, 1, keep_dims=True) % 2048
    taken = (marks == 1) | ((marks == 2048) & (sums >> 11 <= room))
    tl.store(out + rows * picks + (sums & 2047) + tl.minimum(sums >> 11, room) - 1, places, taken)


@triton.jit(do_not_specialize=["picks", "vocabulary"], do_not_specialize_on_alignment=["ids"])
def group_maxima(
    logits: tl.tensor,
    tiles: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    picks: int,
    vocabulary: int,
    stride: int,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """The best logit, besides the target's, in each group of columns of a row's `picks` chosen `tiles`."""
    row = tl.program_id(0).to(tl.int64)
    GROUPS: tl.constexpr = COLUMNS // GROUP
    groups = tl.program_id(1) * TILES * GROUPS + tl.arange(0, TILES * GROUPS)
    live = groups < picks * GROUPS
    first = tl.load(tiles + row * picks + groups // GROUPS, live, 0).to(tl.int32) * COLUMNS + groups % GROUPS * GROUP
    columns = first[:, None] + tl.arange(0, GROUP)[None, :]
    z = tl.load(logits + row * stride + columns, live[:, None])
    z = tl.where((columns < vocabulary) & (columns != tl.load(ids + row)), z, float("-inf"))
    tl.store(out + row * picks * GROUPS + groups, tl.max(z, 1), live)


@triton.jit(do_not_specialize=["picks", "chosen", "vocabulary"], do_not_specialize_on_alignment=["ids", "targets"])
def group_logits(
    logits: tl.tensor,
    tiles: tl.tensor,
    groups: tl.tensor,
    ids: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    out_columns: tl.tensor,
    picks: int,
    chosen: int,
    vocabulary: int,
    stride: int,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The logits and columns of a row's `chosen` `groups`, and last the target's, which the matmul left out."""
    row, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, size = tl.load(ids + row), chosen * GROUP
    first = tl.load(groups + row * chosen + places // GROUP, places < size, 0) * GROUP
    columns = tl.load(tiles + row * picks + first // COLUMNS) * COLUMNS + first % COLUMNS + places % GROUP
    z = tl.load(logits + row * stride + columns, (columns < vocabulary) & (columns != own), float("-inf"))
    target = tl.where((own >= 0) & (own < vocabulary), floored(tl.load(targets + row)), float("-inf"))
    at = row * (size + 1) + places
    tl.store(out + at, tl.where(places < size, z, target), places <= size)
    tl.store(out_columns + at, tl.where(places < size, columns, own), places <= size)


@triton.jit(
    do_not_specialize=["count", "picks", "start"],
    do_not_specialize_on_alignment=[
        "picked",
        "ids",
        "multipliers",
        "targets",
        "bases",
        "totals",
        "own_logps",
        "cutoffs",
    ],
)
def logps_at_ids(
    picked: tl.tensor,
    logits: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    multipliers: tl.tensor,
    targets: tl.tensor,
    bases: tl.tensor,
    totals: tl.tensor,
    own_logps: tl.tensor,
    cutoffs: tl.tensor,
    count: int,
    picks: int,
    start: int,
    BLOCK: tl.constexpr,
) -> None:
    """`Backend.logps_at`. `logits` gains the target's, and has -inf again where the matmul floored it."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = at // picks
    live = row < count
    column, z = tl.load(picked + at, live, -1), tl.load(logits + at, live, 0.0)
    is_target = column - start == tl.load(ids + row, live, 0)
    z = tl.where(is_target, tl.load(targets + row, live, 0.0), tl.where(z < ABSENT / 2, float("-inf"), z))
    # The term rounds as it did in the matmul's sum, so that 1 - p stays accurate for the likeliest id.
    u = (z - tl.load(bases + row, live, 0.0)) * (tl.load(multipliers + row, live, 1.0) * LOG2E)
    term, total = tl.exp2(u), tl.load(totals + row, live, 1.0)
    odds = tl.maximum(total - term, 0.0) / term
    # log1p(odds), by undoing the rounding of 1 + odds.
    near = tl.where(1 + odds == 1, odds, tl.log(1 + odds) * (odds / ((1 + odds) - 1)))
    logps = tl.where(2 * term > total, -near, u * LN2 - tl.log(total))
    if cutoffs is not None:
        logps = tl.where(z < tl.load(cutoffs + row, live, 0.0), float("-inf"), logps)
    logps = tl.where(is_target, tl.load(own_logps + row, live, 0.0), logps)
    tl.store(logits + at, z, live)
    tl.store(out + at, tl.where(column < 0, 0.0, logps), live)
