"""How large a call's chunks are when memory is no constraint, and where they end."""

from bisect import bisect_right
from collections.abc import Collection, Sequence

import torch

from .devices import cdiv, slices
from .problem import Spec, Store

# What a chunk stores of one head, by default, and the most logits in one of a call that multiplies in float32.
CHUNK_BYTES, FLOAT32_CHUNK_LOGITS = 600 * 2**20, 2**26
# Each chunk reads and writes all of dW, which shows in the time below this many rows.
EFFICIENT_ROWS = 2048
# Under a budget, chunks of fewer rows than this take longer than computing the logits again.
FEWEST_ROWS = 512
# Each addition to a bf16 dW rounds it. Up to this many keep its error on a trained model's rows under 5.5e-3. A call
# of more than LONG_CALL rows gets fewer, since more of dW's rows then get a term from every chunk.
MOST_ADDITIONS, MOST_ADDITIONS_IF_LONG, LONG_CALL = 16, 10, 16384
# Wider chunks of the vocabulary are hardly faster.
AMPLE_COLUMNS = 16384
# A chunk that is only drawn from has enough work to hide its launches at this many bytes, and at least this many rows,
# or more under truncation. From EFFICIENT_ROWS on, its reading of the whole weight no longer shows in the time.
SPARSE_CHUNK_BYTES, SPARSE_ROWS, SPARSE_TRUNCATED_ROWS = 2**28, 1152, 1536
MAX_CHUNK_ROWS = 2**16
# Under a budget, the sizes of chunks are multiples of this.
STEP = 128


def default_chunk_rows(spec: Spec, store: Store) -> int:
    if spec.options.chunk_size is not None:
        return int(spec.options.chunk_size)
    if spec.tiling is None and spec.matrix_dtype.itemsize > 2:
        return max(FLOAT32_CHUNK_LOGITS // spec.shard.widest, 1)
    itemsize = spec.stored_dtype(store).itemsize
    # A chunk may outgrow CHUNK_BYTES as far as dW does. One with a tail has twice the launches to hide.
    width = spec.width * (1 + ("tail_logps" in spec.outputs))
    efficient = min(EFFICIENT_ROWS, spec.dtype.itemsize * width // itemsize)
    rows = max(CHUNK_BYTES // (spec.shard.widest * itemsize), efficient, STEP)
    # So that the tiles of dX's matmul fill the card evenly.
    multiple = 1024 if rows >= 1024 else STEP
    return min(rows - rows % multiple, MAX_CHUNK_ROWS)


def chunk_sizes(spec: Spec, default: int, rows: int, cuts: Sequence[int] | None) -> list[int]:
    """The best size, and then the smaller ones that a budget may call for."""
    size = default
    may_grow = spec.options.chunk_size is None and spec.grads.weight and spec.matrix_dtype.itemsize == 2
    if may_grow and (spec.matrix_dtype == torch.float16 or not adds_in_place(*cut(rows, default, cuts))):
        # Twice the rows either need no float32 sums of dW, or hide the traffic on them.
        size = min(2 * default, MAX_CHUNK_ROWS)
    size = min(size, rows)
    smaller = range(FEWEST_ROWS, size, STEP) if spec.options.max_workspace else ()
    return [size, *reversed(smaller)]


def sparse_chunk_rows(spec: Spec, store: Store) -> int:
    if spec.options.chunk_size is not None or spec.tiling is None:
        return max(min(default_chunk_rows(spec, store), spec.rows), 1)
    itemsize = spec.stored_dtype(store).itemsize
    # A chunk is freed before dW is made, so one of the size of a 16-bit dW adds nothing to the peak.
    free = min(2 * spec.width // itemsize, EFFICIENT_ROWS)
    fewest = SPARSE_TRUNCATED_ROWS if spec.truncation else SPARSE_ROWS
    rows = max(free, fewest, SPARSE_CHUNK_BYTES // (spec.shard.widest * itemsize))
    return max(min(rows - rows % STEP, MAX_CHUNK_ROWS, spec.rows), 1)


def default_columns(spec: Spec, chunk_rows: int) -> int:
    """Each chunk of the vocabulary reads and writes all of dX, so none is narrower than 2 H."""
    if spec.truncation:
        # A cutoff needs its whole row.
        return 0
    # With the scaled hidden states it takes what a chunk of tokens does, so a longer call takes no less than a shorter.
    columns = cdiv(chunk_rows * (spec.shard.widest + spec.width), max(spec.rows, 1)) - spec.width
    columns = max(columns, min(2 * spec.width, AMPLE_COLUMNS))
    columns = min(columns, AMPLE_COLUMNS if spec.options.max_workspace else spec.shard.widest)
    return cdiv(columns, STEP) * STEP if columns > STEP else columns


def cut(rows: int, size: int, cuts: Sequence[int] | None) -> tuple[list[slice], frozenset[int]]:
    """The fewest chunks of at most `size` rows that end at `cuts`, and the starts of those that cannot."""
    if cuts is None:
        return slices(0, rows, size), frozenset()
    chunks, unfinished, start = [], set(), 0
    while start < rows:
        stop = cuts[bisect_right(cuts, min(start + size, rows)) - 1]
        if stop <= start:
            stop = start + size
            unfinished.add(start)
        chunks.append(slice(start, stop))
        start = stop
    return chunks, frozenset(unfinished)


def adds_in_place(chunks: Sequence[slice], one_more: Collection[int] | bool) -> bool:
    most = MOST_ADDITIONS if not chunks or chunks[-1].stop <= LONG_CALL else MOST_ADDITIONS_IF_LONG
    return len(chunks) + bool(one_more) <= most


def weight_sum_dtype(spec: Spec, chunks: Sequence[slice], unfinished: Collection[int] = ()) -> torch.dtype | None:
    """What the chunks' parts of dW are added up in. A single chunk needs no sum."""
    if (dtype := spec.grads.weight) is None or len(chunks) == 1:
        return None
    return dtype if spec.matmul_writes(dtype) and adds_in_place(chunks, unfinished) else spec.sum_dtype
