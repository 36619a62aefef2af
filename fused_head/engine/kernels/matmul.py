"""The matmul that makes a chunk's logits and does the softmax's work on them before they leave the registers."""

import triton
import triton.language as tl

from ..stats import TileSums
from .common import ABSENT, LOG2E, base_of, dot, floored, narrow, store_fields, tanh

# What the matmul stores.
NOTHING = tl.constexpr(0)
EXPONENTIALS = tl.constexpr(1)  # exp(u), with the tile's base: the log-prob's gradient, up to a factor for each row
LOGITS = tl.constexpr(2)  # z in float32, or z less the tile's maximum in float16: finest where the mass lies


@triton.jit(do_not_specialize=["count", "vocabulary"], do_not_specialize_on_alignment=["ids"])
def target_logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    count: int,
    vocabulary: int,
    width: int,
    stride: int,
    softcap_scale: float,
    CAPPED: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each row's target's logit, or 0 for an id outside the vocabulary.

    It is the diagonal of a small matmul, so that it rounds as the logits that it is compared with do.
    """
    lanes = tl.arange(0, ROWS)
    rows = tl.program_id(0) * ROWS + lanes
    column = tl.load(ids + rows, rows < count, -1)
    present = (column >= 0) & (column < vocabulary)
    sums = tl.zeros((ROWS, ROWS), tl.float32)
    for start in range(0, width, DEPTH):
        inner = start + tl.arange(0, DEPTH)[None, :]
        inside = present[:, None] & (inner < width)
        x = tl.load(hidden + rows.to(tl.int64)[:, None] * stride + inner, inside, 0.0)
        w = tl.load(weight + column[:, None] * stride + inner, inside, 0.0)
        sums = dot(x, w.T, sums)
    z = tl.sum(tl.where(lanes[:, None] == lanes[None, :], sums, 0.0), 1)
    if bias is not None:
        z += tl.load(bias + column, present, 0.0)
    if CAPPED:
        z = tanh(z * softcap_scale)
    tl.store(out + rows, z, rows < count)


@triton.jit
def _corner(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down a band of rows and then across, so that the band and one strip of the weight stay in L2."""
    top = tile // (BAND * column_tiles) * BAND
    height = min(row_tiles - top, BAND)
    within = tile - top * column_tiles
    return top + within % height, within // height


@triton.jit
def _halves(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(z, (z.shape[0], 2, z.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _load(
    matrix: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([row, column])
    else:
        # Rows past the end repeat the last one, which needs no mask. What comes of them is never read.
        rows, columns = tl.minimum(row + tl.arange(0, ROWS), height - 1), column + tl.arange(0, DEPTH)[None, :]
        places = matrix[0] + rows.to(tl.int64)[:, None] * WIDTH + columns
        return tl.load(places) if WIDTH % DEPTH == 0 else tl.load(places, columns < WIDTH, 0.0)


@triton.jit
def _store(
    values: tl.tensor_descriptor, row: tl.tensor, column: tl.tensor, count: tl.tensor, z: tl.tensor, half: tl.tensor
) -> None:
    """Store `z` if `values` is float32, and otherwise `half`."""
    if not isinstance(values, tl.tensor_descriptor):
        pointer, stride = values
        rows = row + tl.arange(0, z.shape[0])[:, None]
        places = pointer + rows.to(tl.int64) * stride + column + tl.arange(0, z.shape[1])[None, :]
        dtype: tl.constexpr = pointer.dtype.element_ty
        tl.store(places, z if dtype == tl.float32 else narrow(half, dtype), rows < count)
    elif values.dtype == tl.float32:
        # In two steps, to take no more shared memory than 16-bit values do.
        left, right = _halves(z)
        values.store([row, column], left)
        values.store([row, column + left.shape[1]], right)
    else:
        values.store([row, column], narrow(half, values.dtype))


@triton.jit
def _emit(
    z: tl.tensor,
    row_values: tl.tuple,
    values: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    CAPPED: tl.constexpr,
    STORE: tl.constexpr,
    SKIP_TARGET: tl.constexpr,
) -> TileSums:
    """Store half a tile, and return its rows' sums. The compiler drops those that are not used."""
    base, maximum, multiplier, own, count = row_values
    u = (z - base[:, None]) * (multiplier * LOG2E)[:, None]
    terms = tl.exp2(u)
    if SKIP_TARGET:
        # Here the comparison runs beside the exponential, on another unit, and costs no time.
        terms = tl.where(tl.arange(0, z.shape[1])[None, :] == (own - column)[:, None], 0.0, terms)
    if STORE == EXPONENTIALS:
        stored = terms * tl.maximum(tl.fma(-z, z, 1.0), 0.0) if CAPPED else terms
        _store(values, row, column, count, stored, stored)
    elif STORE == LOGITS:
        _store(values, row, column, count, z, z - maximum[:, None])
    return TileSums(maximum, tl.sum(terms, 1), tl.sum(terms * u, 1), tl.sum(terms * terms, 1))


@triton.jit
def _product(
    hidden: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    i: tl.tensor,
    j: tl.tensor,
    call: tl.tuple,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    _, _, _, count, vocabulary, _ = call
    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range((WIDTH + DEPTH - 1) // DEPTH):
        x = _load(hidden, i * ROWS, step * DEPTH, count, ROWS, DEPTH, WIDTH)
        z = dot(x, _load(weight, j * COLUMNS, step * DEPTH, vocabulary, COLUMNS, DEPTH, WIDTH).T, z)
    return z


@triton.jit
def _row_inputs(call: tl.tuple, i: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    ids, multipliers, targets, count, _, _ = call
    rows = i * ROWS + tl.arange(0, ROWS)
    multiplier = tl.load(multipliers + rows, rows < count, 1.0)
    base = tl.load(targets + rows, rows < count, 0.0)
    return multiplier, base, tl.load(ids + rows, rows < count, -1).to(tl.int32)


@triton.jit
def _epilogue(
    z: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    call: tl.tuple,
    row_inputs: tl.tuple,
    values: tl.tensor_descriptor,
    bias: tl.tensor,
    tile_sums: tl.tensor,
    CAPPED: tl.constexpr,
    STORE: tl.constexpr,
    DROP_TARGET: tl.constexpr,
    SQUARES: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    _, _, _, count, vocabulary, softcap_scale = call
    top, first = i * z.shape[0], j * z.shape[1]
    rows, lanes = top + tl.arange(0, z.shape[0]), tl.arange(0, z.shape[1])
    multiplier, base, own = row_inputs
    maximum = base
    if bias is not None:
        offsets = floored(tl.load(bias + first + lanes, lanes < vocabulary - first, 0.0))[None, :]
        # Triton would fold a plain sum into a matmul of one step, which rounds it otherwise than our other kernels do.
        z = tl.fma(z, 1.0, tl.broadcast_to(offsets, z.shape))
    if CAPPED:
        z = tanh(z * softcap_scale)
    if tile_sums is not None:
        if EDGE:
            z = tl.where(lanes[None, :] < vocabulary - first, z, ABSENT)
        if DROP_TARGET:
            z = tl.where(lanes[None, :] == (own - first)[:, None], ABSENT, z)
        maximum = tl.max(z, 1)
        base = base_of(maximum, floored(base), multiplier)
    left, right = _halves(z)
    row_values, middle = (base, maximum, multiplier, own, count), first + left.shape[1]
    one = _emit(left, row_values, values, top, first, CAPPED, STORE, tile_sums is not None and not DROP_TARGET)
    other = _emit(right, row_values, values, top, middle, CAPPED, STORE, tile_sums is not None and not DROP_TARGET)
    if tile_sums is not None:
        squares = one.squares + other.squares if SQUARES else tl.zeros_like(maximum)
        sums = TileSums(maximum=maximum, rest=one.rest + other.rest, moment=one.moment + other.moment, squares=squares)
        stride = tl.cast(tl.cdiv(vocabulary, z.shape[1]), tl.int64) * count
        store_fields(tile_sums + j.to(tl.int64) * count + rows, stride, rows < count, sums)


@triton.jit(
    do_not_specialize=["count", "vocabulary", "programs"],
    do_not_specialize_on_alignment=["bias", "ids", "multipliers", "targets"],
)
def logit_tiles(
    hidden: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    bias: tl.tensor,
    ids: tl.tensor,
    multipliers: tl.tensor,
    targets: tl.tensor,
    tile_sums: tl.tensor,
    count: int,
    vocabulary: int,
    programs: int,
    softcap_scale: float,
    CAPPED: tl.constexpr,
    STORE: tl.constexpr,
    DROP_TARGET: tl.constexpr,
    SQUARES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """Write `tile_sums` (fields, tiles, count), a table of `TileSums` without the target's column.

    Under DROP_TARGET, which stored logits need, the maximum leaves it out too. It picks the same base either way.
    Without `tile_sums`, `targets` holds the rows' bases, which are known to be safe. On cards before Hopper, each
    descriptor is a pointer and the stride of its rows instead.
    """
    call = (ids, multipliers, targets, count, vocabulary, softcap_scale)
    row_tiles, all_columns = tl.cdiv(count, ROWS), tl.cdiv(vocabulary, COLUMNS)
    column_tiles = all_columns if tile_sums is None else vocabulary // COLUMNS
    finished = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, programs, flatten=True):
        i, j = _corner(tile, row_tiles, column_tiles, BAND)
        if COLUMNS > 128 and not CAPPED:
            # The tensor cores idle through the wide tile's epilogue, so what that needs is loaded during the matmul.
            row_inputs = _row_inputs(call, i, ROWS)
            z = _product(hidden, weight, i, j, call, WIDTH, ROWS, COLUMNS, DEPTH)
        else:
            # These would spill registers if they kept anything through the matmul, so they count tiles twice.
            z = _product(hidden, weight, i, j, call, WIDTH, ROWS, COLUMNS, DEPTH)
            finished += programs
            i, j = _corner(finished, row_tiles, column_tiles, BAND)
            row_inputs = _row_inputs(call, i, ROWS)
        _epilogue(z, i, j, call, row_inputs, values, bias, tile_sums, CAPPED, STORE, DROP_TARGET, SQUARES, EDGE=False)
    if tile_sums is not None:
        # Tiles that reach past the vocabulary need a mask, and get a loop of their own. A run-time branch in the
        # loop above makes Triton 3.6 misplace its wait for the matmul.
        edge_tiles = row_tiles * (all_columns - column_tiles)
        for edge in range(programs - 1 - tl.program_id(0), edge_tiles, programs):
            z = _product(hidden, weight, edge, column_tiles, call, WIDTH, ROWS, COLUMNS, DEPTH)
            row_inputs = _row_inputs(call, edge, ROWS)
            _epilogue(
                z, edge, column_tiles, call, row_inputs, values, bias, tile_sums, CAPPED, STORE, DROP_TARGET, SQUARES,
                EDGE=True,
            )  # fmt: skip
