"""A call's schedule and the sizes of its chunks, within `max_workspace`."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .choice import Facts, Schedule, choose_schedule
from .memory import workspace_bytes
from .prediction import GradPrediction
from .spec import Spec, Store

TORCH_CHUNK_ELEMENTS = 2**26
TRITON_CHUNK_BYTES = 7 * 2**28
# Each chunk reads and writes all of dW's float32 sums, which shows in the time below this many rows.
EFFICIENT_ROWS = 4096
WIDEST_VOCAB_CHUNK = 16384
# Under a budget, the sizes of chunks are multiples of this.
STEP = 128


class Plan(NamedTuple):
    spec: Spec
    schedule: Schedule
    reason: str
    store: Store
    size: int  # the most tokens in one of the schedule's chunks, or entries of the vocabulary
    chunks: Sequence[slice] = ()  # the rows that the forward pass keeps or differentiates
    forward_only: Sequence[slice] = ()  # the other rows

    @property
    def workspace(self) -> int:
        return workspace_bytes(self.schedule, self.spec, self.store, self.size)


def plan_call(spec: Spec, prediction: GradPrediction) -> Plan:
    """`check_budget` has accepted `spec`."""
    store, active = spec.store(prediction.other_grads), spec.rows - prediction.zero_grad_rows
    default, recomputation = default_chunk_rows(spec, store), plan_recomputation(spec, store)
    most = max(min(default, spec.rows), 1)
    size = _largest(Schedule.PREDICTED, spec, store, most)
    predicted = _chunks_at(prediction.cuts or range(spec.rows + 1), active, size) if prediction.predict else []
    one_chunk = active <= (default + _joined_rows(spec, store, default) if predicted else default)
    one_chunk = one_chunk and _fits(Schedule.ONE_CHUNK, spec, store, active)
    facts = Facts(
        support=spec.support_size > 0,
        gradient=any(spec.grads) and active > 0,
        frozen_head=not spec.grads.head,
        other_grads=prediction.other_grads,
        predictable=prediction.predict is not None,
        one_chunk=one_chunk,
        room_for_sums=size > 0,
        sequences_fit=bool(predicted),
        vocab_chunks=recomputation.schedule is Schedule.RECOMPUTE_BY_VOCAB,
    )
    schedule, reason = choose_schedule(facts)
    forward_size = _largest(Schedule.FORWARD_ONLY, spec, store, most)
    match schedule:
        case Schedule.SUPPORT:
            return Plan(spec, schedule, reason, store, spec.rows)
        case Schedule.ONE_CHUNK | Schedule.EARLY_HIDDEN_GRAD:
            size = active if one_chunk else size
            chunks = even_chunks(0, active, size)
        case Schedule.PREDICTED:
            chunks = predicted
        case _:
            chunks, size = [], forward_size if schedule is Schedule.FORWARD_ONLY else recomputation.size
    forward_only = even_chunks(active if chunks else 0, spec.rows, forward_size)
    return Plan(spec, schedule, reason, store, size, chunks, forward_only)


def plan_recomputation(spec: Spec, store: Store) -> Plan:
    """How a backward pass computes the logits again, whether that was planned or not."""
    default = default_chunk_rows(spec, store)
    rows = _largest(Schedule.RECOMPUTE_BY_TOKENS, spec, store, max(min(default, spec.rows), 1))
    columns = _largest(Schedule.RECOMPUTE_BY_VOCAB, spec, store, _default_columns(spec, default))
    # The torch back end's scores depend on the matmul's shape. A chunk of tokens finds its softmax anew, to fit them.
    if not columns or (rows and spec.tiling is None and spec.shard.group is None):
        return Plan(spec, Schedule.RECOMPUTE_BY_TOKENS, "", store, rows)
    return Plan(spec, Schedule.RECOMPUTE_BY_VOCAB, "", store, columns)


def check_budget(*passes: Spec) -> None:
    budget = passes[0].options.max_workspace
    if budget is not None and budget < (least := max(map(_least_workspace, passes))):
        raise ValueError(
            f"max_workspace={budget} is too small for this call; the least that works is {least} bytes "
            f"({least / 2**20:.1f} MiB). Raise it, or pass fewer tokens at a time."
        )


def default_chunk_rows(spec: Spec, store: Store) -> int:
    if spec.options.chunk_size is not None:
        return int(spec.options.chunk_size)
    if spec.tiling is None:
        return max(TORCH_CHUNK_ELEMENTS // spec.shard.widest, 1)
    itemsize = spec.stored_dtype(store).itemsize
    # A chunk may outgrow TRITON_CHUNK_BYTES as far as dW's float32 sums do.
    efficient = min(EFFICIENT_ROWS, 4 * spec.width // itemsize)
    rows = max(TRITON_CHUNK_BYTES // (spec.shard.widest * itemsize), efficient, 128)
    return min(1 << rows.bit_length() - 1, 2**16)


def even_chunks(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _joined_rows(spec: Spec, store: Store, default: int) -> int:
    """One chunk needs no float32 sums of dW, so a second may join it if it fits in the room that those would take."""
    unasked = spec.options.chunk_size is None and spec.options.max_workspace is None
    if not (unasked and spec.grads.weight == spec.matrix_dtype == torch.bfloat16):
        return 0
    return min(default, 4 * spec.trained_width // spec.stored_dtype(store).itemsize)


def _default_columns(spec: Spec, chunk_rows: int) -> int:
    """As many scores as a chunk of tokens has. Each reads and writes all of dX, so none is narrower than 2 H."""
    if spec.truncation:
        # A cutoff needs its whole row.
        return 0
    columns = min(max(chunk_rows * spec.shard.widest // max(spec.rows, 1), 2 * spec.width), WIDEST_VOCAB_CHUNK)
    return columns - columns % STEP if columns > STEP else columns


def _least_workspace(spec: Spec) -> int:
    store = spec.store(other_grads=False)
    if spec.support_size:
        return workspace_bytes(Schedule.SUPPORT, spec, store, spec.rows)
    default = default_chunk_rows(spec, store)
    rows, columns = max(min(default, spec.rows, STEP), 1), min(_default_columns(spec, default), STEP)
    backward = [(Schedule.RECOMPUTE_BY_TOKENS, rows), (Schedule.RECOMPUTE_BY_VOCAB, columns)]
    least = min(workspace_bytes(schedule, spec, store, size) for schedule, size in backward if size)
    return max(workspace_bytes(Schedule.FORWARD_ONLY, spec, store, rows), least * any(spec.grads))


def _fits(schedule: Schedule, spec: Spec, store: Store, size: int) -> bool:
    budget = spec.options.max_workspace
    return budget is None or workspace_bytes(schedule, spec, store, size) <= budget


def _largest(schedule: Schedule, spec: Spec, store: Store, most: int) -> int:
    """The largest size up to `most` that fits the budget, or 0."""
    if _fits(schedule, spec, store, most):
        return most
    return next((size for size in reversed(range(STEP, most, STEP)) if _fits(schedule, spec, store, size)), 0)


def _chunks_at(cuts: Sequence[int], count: int, size: int) -> list[slice]:
    """The fewest chunks of at most `size` of the first `count` rows that end at sorted `cuts`, or none at all."""
    chunks, start = [], 0
    while start < count:
        stop = cuts[bisect_right(cuts, min(start + size, count)) - 1]
        if stop == start:
            return []
        chunks.append(slice(start, stop))
        start = stop
    return chunks
