"""What each schedule allocates: its peak, less the gradients that it returns and vectors of one entry a row."""

from .choice import Schedule
from .entries import PIECE
from .spec import Spec, Store
from .tiling import STRIP_COLUMNS, STRIP_ELEMENTS, cdiv, power_of_2

# The bias's gradient is a matmul with this many equal columns, the fewest that the fast kernels take.
BIAS_COLUMNS = 8
# CUDA's allocator may hand each of our large buffers up to 1 MiB more than it asked for.
ALLOCATOR_SLACK = 8 * 2**20
# A softmax over `support_ids`, its derivative and the sort of its ids, in float64 and int64.
BYTES_PER_SUPPORT_ID = 20 * 8
# For each of `score_ids`: what the call holds (the ids, the results and their gradients), and what is needed for a
# moment (the exact entries, or the check of a prediction).
HELD_PER_SCORE_ID, SCRATCH_PER_SCORE_ID = 8 * 8, 16 * 8
# The groups of columns among which one of a row's likeliest ids is sought.
BYTES_PER_TOP_ID = 768
# A stable sort of int32 keys holds them, their int64 places, and two more copies of both.
SORT_BYTES = 3 * (4 + 8)
# CUDA sorts rows of up to this length in place.
SHORT_SORT = 4096
# A dW that is rounded from float32 is written in at most this many parts, each a multiple of this many rows.
ROUNDED_PARTS, ROUNDED_ROWS = 4, 4096
# How many of the torch back end's temporaries are alive at once, at most, counting a sort's indices and scratch.
STRIP_TEMPORARIES = 16


def workspace_bytes(schedule: Schedule, spec: Spec, store: Store, size: int, later: bool = False) -> int:
    """A bound, when a chunk has `size` tokens, or `size` entries of the vocabulary under RECOMPUTE_BY_VOCAB.

    `later`: whether a backward pass, with a workspace of its own, will make the gradients.
    """
    vocabulary = spec.shard.widest
    held = spec.held_bytes + ALLOCATOR_SLACK * spec.on_gpu
    held += vocabulary * (BIAS_COLUMNS + 2) * spec.sum_dtype.itemsize * spec.has_bias
    held += spec.rows * (spec.score_size + spec.top_size) * HELD_PER_SCORE_ID
    scoring = _scoring(spec, spec.rows)
    match schedule:
        case Schedule.FORWARD_ONLY:
            # Gradients that are made later leave their room to this pass.
            chunk = _chunk(spec, store, size, vocabulary, keep=False)
            return held + max(chunk - gradient_bytes(spec) * later, scoring)
        case Schedule.SUPPORT:
            return held + scoring + _support(spec)
        case Schedule.SAMPLED | Schedule.SPARSE_TOP_K:
            return held + held_by_entries(spec) + _sparse(spec, store, size)
        case Schedule.RECOMPUTE_BY_VOCAB:
            # The scaled hidden states live in the memory of dX until that is written.
            borrowed = spec.grads.hidden == spec.matrix_dtype != spec.sum_dtype and spec.trained_width == spec.width
            scaled = _scaled_hidden(spec, 0 if borrowed else spec.rows)
            return held + _chunk(spec, store, spec.rows, size) + scaled + _hidden_sums(spec) + _rounding(spec, size)
    chunk, scaled = _chunk(spec, store, size, vocabulary), _scaled_hidden(spec, size)
    early = schedule is Schedule.EARLY_HIDDEN_GRAD and spec.grads.head
    if early or schedule is Schedule.ONE_CHUNK or (schedule is Schedule.RECOMPUTE_BY_TOKENS and size >= spec.rows):
        # The scaled hidden states are freed before dX is made, and under EARLY_HIDDEN_GRAD the tiles' sums before dW.
        sums = size * _tile_sums(spec, vocabulary) * early
        freed = min(min(scaled, _hidden_gradient(spec)) + sums, gradient_bytes(spec))
        return held + chunk + scaled - freed + _hidden_sums(spec) + _rounding(spec, rows_written_at_once(spec))
    # The last chunk is freed before the gradients take their memory.
    sums = _hidden_sums(spec) + _weight_sums(spec, vocabulary)
    return held + max(chunk + scaled - gradient_bytes(spec), scoring) + sums


def gradient_bytes(spec: Spec) -> int:
    weight = spec.shard.widest * spec.trained_width * spec.grads.weight.itemsize if spec.grads.weight else 0
    return _hidden_gradient(spec) + weight


def rows_written_at_once(spec: Spec) -> int:
    """Of the dW of a call's only chunk. Rounding all of it at once would take more than a longer call does."""
    vocabulary = spec.shard.widest
    if not spec.grads.weight or spec.matmul_writes(spec.grads.weight):
        return vocabulary
    return min(cdiv(vocabulary, ROUNDED_PARTS * ROUNDED_ROWS) * ROUNDED_ROWS, vocabulary)


def held_by_support(spec: Spec) -> int:
    """What SUPPORT keeps alive while a second pass, over the whole vocabulary, runs beside it."""
    return 2 * gradient_bytes(spec) + spec.rows * spec.support_size * BYTES_PER_SUPPORT_ID


def held_by_entries(spec: Spec) -> int:
    """What the sparse schedules keep from the forward pass to the backward pass."""
    return spec.rows * spec.slots * spec.draws * (4 + 2 * spec.sum_dtype.itemsize)


def _chunk(spec: Spec, store: Store, rows: int, columns: int, keep: bool = True) -> int:
    """The work on that many scores of each head, with or without keeping them for the gradient."""
    if spec.teacher:
        # The gradient takes the place of the student's scores.
        return sum(_scores(each, store, rows, columns, keep=False) for each in (spec, spec.teacher.spec))
    return _scores(spec, store, rows, columns, keep) + rows * spec.top_size * BYTES_PER_TOP_ID + _scoring(spec, rows)


def _scoring(spec: Spec, rows: int) -> int:
    return rows * (spec.score_size + spec.top_size) * SCRATCH_PER_SCORE_ID


def _tile_sums(spec: Spec, columns: int) -> int:
    """Of one row. One tile's are vectors, and so are not counted: the narrowest chunk of the vocabulary then fits the
    budget whichever outputs turn out to have a gradient."""
    return 12 * (cdiv(columns, spec.tiling.columns) - 1) if spec.tiling else 0


def _scores(spec: Spec, store: Store, rows: int, columns: int, keep: bool) -> int:
    if spec.tiling is None:
        strip = min(max(STRIP_ELEMENTS, columns, spec.width), rows * max(columns, spec.width))
        upcast = (rows + min(columns, STRIP_COLUMNS)) * spec.width * (spec.dtype != spec.sum_dtype)
        return (rows * columns + STRIP_TEMPORARIES * strip + upcast) * spec.sum_dtype.itemsize
    tiles, stored = cdiv(columns, spec.tiling.columns), spec.stored_dtype(store).itemsize
    # Recomputed exponentials need no sums.
    sums = _tile_sums(spec, columns) * (columns >= spec.shard.widest or store is Store.SCORES)
    ranking = (16 if tiles <= SHORT_SORT else 48) * tiles * bool(spec.truncation or spec.top_size)
    each = stored * (keep or store is Store.EXACT_SCORES) + spec.dtype.itemsize * (
        keep and stored != spec.dtype.itemsize
    )
    return rows * (sums + ranking + tiles * spec.tiling.columns * each)


def _hidden_gradient(spec: Spec) -> int:
    return spec.rows * spec.width * spec.hidden_dtype.itemsize * bool(spec.grads.hidden)


def _hidden_sums(spec: Spec) -> int:
    """Across shards dX is also added up in float32, beside the gradient that is returned."""
    copies = bool(spec.grads.hidden) * (1 + (spec.shard.group is not None))
    return copies * spec.rows * spec.width * spec.sum_dtype.itemsize


def _weight_sums(spec: Spec, entries: int) -> int:
    return entries * spec.trained_width * spec.sum_dtype.itemsize * bool(spec.grads.weight)


def _rounding(spec: Spec, entries: int) -> int:
    """The float32 sums of a part of dW that the matmul cannot write in its own dtype."""
    return 0 if spec.grads.weight and spec.matmul_writes(spec.grads.weight) else _weight_sums(spec, entries)


def _scaled_hidden(spec: Spec, rows: int) -> int:
    return rows * spec.trained_width * spec.matrix_dtype.itemsize * bool(spec.grads.weight)


def _sparse(spec: Spec, store: Store, rows: int) -> int:
    """The chunk and the sort of the entries are both freed before the first gradient is made."""
    vocabulary, itemsize = spec.shard.widest, spec.sum_dtype.itemsize
    slots = spec.slots * spec.draws + spec.score_size + spec.top_size + spec.logsumexp
    chunk = _chunk(spec, store, rows, vocabulary, keep=store is Store.SCORES)
    drawing = chunk + rows * _draw_scratch(spec, slots)
    gradient = spec.rows * slots * (4 + itemsize)
    sorting = gradient + spec.rows * slots * (SORT_BYTES + 2 * itemsize) + _scoring(spec, spec.rows)
    multiplying = 2 * gradient + _sparse_products(spec, slots)
    if spec.tiling:
        # dW comes first. dX needs no sorted entries, and pieces of sums only if its rows are long.
        multiplying -= min(gradient + _pieces(spec, slots) * (slots <= PIECE), _hidden_gradient(spec))
    return max(drawing - gradient_bytes(spec), sorting - gradient_bytes(spec), multiplying)


def _draw_scratch(spec: Spec, slots: int) -> int:
    if spec.tiling is None:
        return spec.shard.widest // 8 + 48 * slots + 512
    return 4 * (2 * power_of_2(cdiv(spec.shard.widest, spec.tiling.columns)) + 5 * power_of_2(spec.slots))


def _sparse_products(spec: Spec, slots: int) -> int:
    rows, width, vocabulary = spec.rows, spec.width, spec.shard.widest
    total = rows * width * spec.sum_dtype.itemsize * (spec.shard.group is not None) + vocabulary * 32
    return total + (_pieces(spec, slots) if spec.tiling else 2 * (rows + vocabulary) * width * spec.sum_dtype.itemsize)


def _pieces(spec: Spec, slots: int) -> int:
    return cdiv(spec.rows * slots, PIECE) * (4 * spec.width + 64)


def _support(spec: Spec) -> int:
    ids, width = spec.rows * spec.support_size, spec.width
    strip = 0 if spec.tiling else min(max(STRIP_ELEMENTS, spec.support_size * width), ids * width)
    return ids * BYTES_PER_SUPPORT_ID + _sparse_products(spec, spec.support_size) + 4 * strip * spec.sum_dtype.itemsize
