"""What each schedule allocates: a bound on its peak, less the gradients that it returns and vectors of one entry a row.

`rows` and `columns` are a chunk's.
"""

import torch

from .devices import cdiv, power_of_2
from .entries import PIECE
from .problem import Spec, Store
from .stats import TileSums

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
# The torch back end works on a strip of a chunk at a time. On the CPU it fits the cache; a GPU needs fewer launches.
STRIP_ELEMENTS, GPU_STRIPS = 2**20, 4
# How many of that back end's temporaries are alive at once, at most, counting a sort's indices and scratch.
STRIP_TEMPORARIES = 16
# A float32 matmul sums this many terms at a time, so that a long tail of small ones is not rounded away.
FLOAT32_DEPTH = 2048


def forward_only(spec: Spec, store: Store, rows: int, room: int = 0) -> int:
    """`room` is memory that is taken only later."""
    chunk = _chunk(spec, store, rows, spec.shard.widest, kept=False)
    return _held(spec) + max(chunk - room, _picking(spec, spec.rows))


def by_tokens(
    spec: Spec, store: Store, rows: int, weight_sum_dtype: torch.dtype | None, copies: int, only_logps: bool
) -> int:
    """Chunks of tokens, with that many `copies` of dW's sums. Without their dtype, one chunk writes dW."""
    vocabulary, dtype = spec.shard.widest, weight_sum_dtype
    if dtype is None:
        weight = _weight_bytes(spec, vocabulary, spec.grads.weight) + _rounding(spec, rows_written_at_once(spec))
    else:
        weight = copies * _weight_bytes(spec, vocabulary, dtype)
    chunk = _chunk(spec, store, rows, vocabulary)
    # The check of a prediction runs beside the last chunk's logits, before any room is made for their gradient.
    logits = _chunk(spec, store, rows, vocabulary, kept=False) if store is Store.EXACT_LOGITS else chunk
    working = max(chunk, logits + _picking(spec, spec.rows)) + _scaled_hidden(spec, rows) + weight
    if dtype is None and only_logps and store is Store.EXPONENTIALS:
        # The only chunk's tile sums are freed before dW is made.
        working -= min(rows * _tile_sums(spec, vocabulary), weight)
    # The last chunk is freed before the sums are rounded.
    rounding = 0 if dtype in (None, spec.grads.weight) else _weight_bytes(spec, vocabulary, dtype)
    return _held(spec) + _hidden_sums(spec) + max(working - gradient_bytes(spec), rounding)


def by_vocab(spec: Spec, store: Store, columns: int) -> int:
    # The scaled hidden states live in the memory of dX until that is written.
    borrowed = spec.grads.hidden == spec.matrix_dtype != spec.sum_dtype and spec.trained_width == spec.width
    scaled = _scaled_hidden(spec, 0 if borrowed else spec.rows)
    return (
        _held(spec) + _chunk(spec, store, spec.rows, columns) + scaled + _hidden_sums(spec) + _rounding(spec, columns)
    )


def sparse(spec: Spec, store: Store, rows: int) -> int:
    """The chunk and the sort of the entries are both freed before the first gradient is made."""
    itemsize = spec.sum_dtype.itemsize
    slots = spec.slots * (spec.draws + 2 * spec.has_dense_mean) + spec.picks + ("logsumexp" in spec.outputs)
    chunk = _chunk(spec, store, rows, spec.shard.widest, kept=store is Store.LOGITS)
    drawing = chunk + rows * _draw_scratch(spec, slots)
    gradient = spec.rows * slots * (4 + itemsize)
    sorting = gradient + spec.rows * slots * (SORT_BYTES + 2 * itemsize) + _picking(spec, spec.rows)
    multiplying = 2 * gradient + _sparse_products(spec, slots)
    if spec.tiling:
        # dW comes first. dX needs no sorted entries, and pieces of sums only if its rows are long.
        multiplying -= min(gradient + _pieces(spec, slots) * (slots <= PIECE), _hidden_gradient(spec))
    entries = spec.rows * spec.slots * spec.draws * (4 + 2 * itemsize)
    return _held(spec) + entries + max(max(drawing, sorting) - gradient_bytes(spec), multiplying)


def support(spec: Spec) -> int:
    ids = spec.rows * spec.support_size
    strip = 0 if spec.tiling else strip_elements(spec, spec.rows, spec.support_size * _operand_width(spec))
    products = _sparse_products(spec, spec.support_size) + 4 * strip * spec.sum_dtype.itemsize
    return _held(spec) + _picking(spec, spec.rows) + ids * BYTES_PER_SUPPORT_ID + products


def held_by_support(spec: Spec) -> int:
    """What SUPPORT keeps alive while a second pass, over the whole vocabulary, runs beside it."""
    return 2 * gradient_bytes(spec) + spec.rows * spec.support_size * BYTES_PER_SUPPORT_ID


def gradient_bytes(spec: Spec) -> int:
    return _hidden_gradient(spec) + _weight_bytes(spec, spec.shard.widest, spec.grads.weight)


def rows_written_at_once(spec: Spec) -> int:
    """Of the dW of a call's only chunk. Rounding all of it at once would take more than a longer call does."""
    vocabulary = spec.shard.widest
    if not spec.grads.weight or spec.matmul_writes(spec.grads.weight):
        return vocabulary
    return min(cdiv(vocabulary, ROUNDED_PARTS * ROUNDED_ROWS) * ROUNDED_ROWS, vocabulary)


def strip_elements(spec: Spec, rows: int, columns: int) -> int:
    """How much of that matrix the torch back end works on at a time: a whole number of its rows."""
    strip = max(STRIP_ELEMENTS // columns, cdiv(rows, GPU_STRIPS) if spec.on_gpu else 1)
    return min(strip, max(rows, 1)) * columns


def _held(spec: Spec) -> int:
    bias_sums = spec.shard.widest * (2 * BIAS_COLUMNS + 2) * spec.sum_dtype.itemsize * spec.has_bias
    class_weights = spec.shard.widest * 8 * spec.sum_dtype.itemsize * ("mean_logits" in spec.outputs)
    score_ids = spec.rows * spec.picks * HELD_PER_SCORE_ID
    return spec.held_bytes + ALLOCATOR_SLACK * spec.on_gpu + bias_sums + class_weights + score_ids


def _chunk(spec: Spec, store: Store, rows: int, columns: int, kept: bool = True) -> int:
    """The work on that many logits of each head, with or without keeping them for the gradient."""
    if spec.teacher:
        # The kernel's gradient takes the place of the student's logits. That of other terms needs room of its own.
        student = _logits(spec, store, rows, columns, kept=kept and not spec.tiling)
        other_terms = _logits(spec, store, rows, columns, kept) * ("entropy" in spec.outputs and kept)
        return student + other_terms + _logits(spec.teacher, store, rows, columns, kept=False) + _picking(spec, rows)
    return _logits(spec, store, rows, columns, kept) + rows * spec.top_size * BYTES_PER_TOP_ID + _picking(spec, rows)


def _picking(spec: Spec, rows: int) -> int:
    return rows * spec.picks * SCRATCH_PER_SCORE_ID


def _logits(spec: Spec, store: Store, rows: int, columns: int, kept: bool) -> int:
    stored, gradient = spec.stored_dtype(store).itemsize, spec.matrix_dtype.itemsize
    itemsize = stored * (kept or store is Store.EXACT_LOGITS) + gradient * (kept and stored != gradient)
    values = rows * spec.padded(columns) * itemsize
    if spec.tiling is None:
        temporaries = 2 if store is Store.EXPONENTIALS else STRIP_TEMPORARIES
        strip = strip_elements(spec, rows, spec.padded(columns))
        upcast = (rows + min(columns, FLOAT32_DEPTH)) * spec.width * (spec.dtype != spec.matrix_dtype)
        return values + (temporaries * strip + upcast) * spec.sum_dtype.itemsize
    tiles = cdiv(columns, spec.tiling.columns)
    # Recomputed exponentials need no sums.
    has_sums = columns >= spec.shard.widest or store is Store.LOGITS
    sums = _tile_sums(spec, columns) * has_sums
    ranking = (16 if tiles <= SHORT_SORT else 48) * tiles * bool(spec.truncation or spec.top_size)
    return values + rows * (sums + ranking)


def _tile_sums(spec: Spec, columns: int) -> int:
    """Of one row. One tile's are vectors, and so are not counted."""
    return 4 * len(TileSums._fields) * (cdiv(columns, spec.tiling.columns) - 1) if spec.tiling else 0


def _operand_width(spec: Spec) -> int:
    return (spec.width + -spec.width % 8) * (1 + spec.split_weight)


def _hidden_gradient(spec: Spec) -> int:
    return spec.rows * spec.width * spec.hidden_dtype.itemsize * bool(spec.grads.hidden)


def _hidden_sums(spec: Spec) -> int:
    """Across shards dX is also added up in float32, beside the gradient that is returned."""
    copies = bool(spec.grads.hidden) * (1 + (spec.shard.group is not None))
    return copies * spec.rows * spec.width * spec.sum_dtype.itemsize


def _weight_bytes(spec: Spec, rows: int, dtype: torch.dtype | None) -> int:
    return rows * spec.trained_width * dtype.itemsize if dtype else 0


def _rounding(spec: Spec, rows: int) -> int:
    """The float32 sums of a part of dW that the matmul cannot write in its own dtype."""
    dtype = spec.grads.weight
    return _weight_bytes(spec, rows, spec.sum_dtype) if dtype and not spec.matmul_writes(dtype) else 0


def _scaled_hidden(spec: Spec, rows: int) -> int:
    return rows * spec.trained_width * spec.matrix_dtype.itemsize * bool(spec.grads.weight)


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
