"""A call's schedule and its chunks, within `max_workspace`."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

import torch

from . import memory
from .devices import cdiv, slices
from .entries import MAX_SLOTS
from .prediction import GradPrediction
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
# A chunk may grow to this many times its default size, to hold a sequence that the loss needs whole. Beside
# a teacher the default is smaller.
MOST_GROWTH, MOST_GROWTH_WITH_TEACHER = 3, 4
# Wider chunks of the vocabulary are hardly faster.
AMPLE_COLUMNS = 16384
# A chunk that is only drawn from has enough work to hide its launches at this many bytes, and at least this many rows,
# or more under truncation. From EFFICIENT_ROWS on, its reading of the whole weight no longer shows in the time.
SPARSE_CHUNK_BYTES, SPARSE_ROWS, SPARSE_TRUNCATED_ROWS = 2**28, 1152, 1536
# An entry of a sparse product takes about as long as this many of a dense one.
SPARSE_COST = 128
MAX_ENTRIES, MAX_CHUNK_ROWS = 2**31 - 1, 2**16
# Under a budget, the sizes of chunks are multiples of this.
STEP = 128


class Schedule(Enum):
    FORWARD_ONLY = "the logits' matmul alone"
    DENSE = "form dX and dW from each chunk while it is at hand"
    RECOMPUTE = "compute the logits again in the backward pass"
    SPARSE = "keep a few entries of each row, and form dX and dW by sparse products"
    SUPPORT = "products with only the weight's rows in support_ids"


class Plan(NamedTuple):
    spec: Spec
    schedule: Schedule
    reason: str
    store: Store
    size: int  # the most rows in a chunk, or columns if `by_vocab`
    chunks: Sequence[slice] = ()  # the rows that the schedule works on
    forward_only: Sequence[slice] = ()  # the rows after those
    other_grads: frozenset[str] = frozenset()  # the outputs, besides the log-probs, that may have a gradient
    weight_sum_dtype: torch.dtype | None = None  # what the chunks' parts of dW are added up in
    only_logps: bool = False  # whether each chunk is differentiated before the log-probs' gradient is known
    unfinished: frozenset[int] = frozenset()  # the first rows of the chunks that end inside a sequence
    by_vocab: bool = False  # whether the logits are computed again in chunks of the vocabulary

    @property
    def workspace(self) -> int:
        """A bound on the peak memory, less the gradients that are returned and vectors of one entry a row."""
        spec, store, size = self.spec, self.store, self.size
        match self.schedule:
            case Schedule.FORWARD_ONLY:
                return memory.forward_only(spec, store, size)
            case Schedule.SUPPORT:
                return memory.support(spec)
            case Schedule.SPARSE:
                return memory.sparse(spec, store, size)
        if self.by_vocab:
            return memory.by_vocab(spec, store, size)
        return memory.by_tokens(spec, store, size, self.weight_sum_dtype, 1 + bool(self.unfinished), self.only_logps)

    @property
    def relies_on_prediction(self) -> bool:
        """Whether the forward pass does work, or leaves any out, for a gradient that it was told of."""
        if self.schedule is Schedule.DENSE:
            return bool(self.forward_only) or (len(self.chunks) > 1 and (self.spec.grads.head or not self.only_logps))
        return self.schedule is Schedule.FORWARD_ONLY

    @property
    def needs_fitted_factor(self) -> bool:
        """Whether even a loss of ours is checked: to join a sequence's parts, or to spare dW one rounding too many."""
        is_at_limit = self.weight_sum_dtype == torch.bfloat16 and not _adds_in_place(self.chunks, one_more=True)
        return bool(self.unfinished) or (is_at_limit and self.spec.may_wait)

    @property
    def fits(self) -> bool:
        return _fits(self.spec, lambda: self.workspace)


def plan_call(spec: Spec, prediction: GradPrediction) -> Plan:
    """The schedule with the fewest matmuls that the call allows. `check_limits` has accepted `spec`."""
    other_grads, sampled = prediction.other_grads, spec.options.grad_samples is not None
    store = spec.store(other_grads)
    rows_with_grad = spec.rows if sampled else spec.rows - prediction.zero_grad_rows
    if spec.support_size:
        return Plan(spec, Schedule.SUPPORT, "support_ids is given", store, spec.rows)
    if not any(spec.grads) or not rows_with_grad:
        size = _forward_rows(spec, store, gradients_later=False)
        plan = Plan(spec, Schedule.FORWARD_ONLY, "nothing needs a gradient", store, size)
        return plan._replace(forward_only=slices(0, spec.rows, size), other_grads=other_grads)
    if sampled or ("full_logps" not in other_grads and _top_k_is_sparse(spec, store)):
        reason = "grad_samples is set" if sampled else "only the top k entries have a gradient"
        size = _largest(spec, _sparse_chunk_rows(spec, store), lambda size: memory.sparse(spec, store, size))
        return Plan(spec, Schedule.SPARSE, reason, store, size, slices(0, spec.rows, size))

    reason = "the loss's gradient is not known until the backward pass"
    if prediction.predict:
        reason = "the loss needs whole sequences, and one is too long for a chunk"
    for plan in _dense_plans(spec, store, prediction, rows_with_grad):
        if not plan.fits:
            reason = "max_workspace has no room for chunks that are worth keeping"
        elif rows_with_grad == spec.rows:
            return plan
        else:
            size = _forward_rows(spec, store, gradients_later=True)
            return plan._replace(forward_only=slices(rows_with_grad, spec.rows, size))
    return recomputing_plan(spec, other_grads, reason)


def recomputing_plan(spec: Spec, other_grads: frozenset[str], reason: str) -> Plan:
    """Its chunks are those of the forward pass. Its size and its workspace are those of the backward pass."""
    store = spec.store(other_grads)
    forward_only = slices(0, spec.rows, _forward_rows(spec, store, gradients_later=True))
    plan = plan_recomputation(spec.with_known_top(), other_grads, spec.rows)
    return plan._replace(spec=spec, reason=reason, store=store, chunks=(), forward_only=forward_only)


def _dense_plans(spec: Spec, store: Store, prediction: GradPrediction, rows: int) -> Iterator[Plan]:
    """The ways to differentiate the first `rows` without computing their logits again, best first."""
    default, only_logps = default_chunk_rows(spec, store), not prediction.other_grads
    dense = Plan(spec, Schedule.DENSE, "the tokens fit in one chunk", store, rows, other_grads=prediction.other_grads)
    if rows <= default:
        # An early dX keeps the GPU busy while the CPU takes the loss, which a graph has no need of.
        starts_early = only_logps and prediction.predict is not None and spec.may_wait
        yield dense._replace(chunks=[slice(0, rows)], only_logps=starts_early)
    if only_logps and not spec.grads.head:
        dense, cuts = dense._replace(reason="the head is frozen", only_logps=True), None
    elif prediction.predict:
        # Our own prediction for single tokens is too quick for an early dX to be worth its launch.
        cuts, is_quick = prediction.cuts, prediction.own_loss is not None and prediction.cuts is None
        dense = dense._replace(reason="the loss gives each chunk's gradient", only_logps=only_logps and not is_quick)
    else:
        return

    sizes = _chunk_sizes(spec, default, rows, cuts)
    longest = 1 if cuts is None else _longest_sequence(cuts, rows)
    may_split = only_logps and prediction.predict_unscaled is not None
    whole = None
    growth = MOST_GROWTH_WITH_TEACHER if spec.teacher else MOST_GROWTH
    if sizes[0] < longest <= growth * default and spec.options.chunk_size is None:
        whole = _with_chunks(dense, rows, max(longest, min(2 * default, cdiv(rows, MOST_ADDITIONS_IF_LONG))), cuts)
    for size in sizes:
        if longest <= size or may_split:
            plan = _with_chunks(dense, rows, size, cuts)
            if whole and whole.workspace <= plan.workspace:
                yield whole
            yield plan
    if whole:
        yield whole


def _chunk_sizes(spec: Spec, default: int, rows: int, cuts: Sequence[int] | None) -> list[int]:
    """The best size, and then the smaller ones that a budget may call for."""
    size = default
    may_grow = spec.options.chunk_size is None and spec.grads.weight and spec.matrix_dtype.itemsize == 2
    if may_grow and (spec.matrix_dtype == torch.float16 or not _adds_in_place(*_cut(rows, default, cuts))):
        # Twice the rows either need no float32 sums of dW, or hide the traffic on them.
        size = min(2 * default, MAX_CHUNK_ROWS)
    size = min(size, rows)
    smaller = range(FEWEST_ROWS, size, STEP) if spec.options.max_workspace else ()
    return [size, *reversed(smaller)]


def _with_chunks(plan: Plan, rows: int, size: int, cuts: Sequence[int] | None) -> Plan:
    spec, (chunks, unfinished) = plan.spec, _cut(rows, size, cuts)
    dtype = spec.grads.weight
    if len(chunks) == 1:
        dtype = None
    elif dtype and not (spec.matmul_writes(dtype) and _adds_in_place(chunks, unfinished)):
        dtype = spec.sum_dtype
    return plan._replace(size=size, chunks=chunks, unfinished=unfinished, weight_sum_dtype=dtype)


def _adds_in_place(chunks: Sequence[slice], one_more: Collection[int] | bool) -> bool:
    most = MOST_ADDITIONS if not chunks or chunks[-1].stop <= LONG_CALL else MOST_ADDITIONS_IF_LONG
    return len(chunks) + bool(one_more) <= most


def _cut(rows: int, size: int, cuts: Sequence[int] | None) -> tuple[list[slice], frozenset[int]]:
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


def _longest_sequence(cuts: Sequence[int], rows: int) -> int:
    if isinstance(cuts, range):
        return cuts.step
    return max(cuts[place + 1] - cuts[place] for place in range(len(cuts) - 1) if cuts[place] < rows)


def plan_recomputation(spec: Spec, other_grads: frozenset[str], rows: int) -> Plan:
    """How a backward pass computes the logits of that many rows again, whether that was planned or not."""
    store = spec.store(other_grads)
    default = default_chunk_rows(spec, store)
    plan = Plan(spec, Schedule.RECOMPUTE, "", store, 0, other_grads=other_grads)
    vocab_store = store if spec.tiling else Store.EXACT_LOGITS
    columns = _default_columns(spec, default)
    columns = columns and _largest(spec, columns, lambda size: memory.by_vocab(spec, vocab_store, size))
    # The torch back end's logits depend on the matmul's shape. A chunk of tokens finds its softmax anew, to fit them.
    if not columns or (spec.tiling is None and spec.shard.group is None):
        sizes = _chunk_sizes(spec, default, rows, None)
        for size in (*sizes, *reversed(range(STEP, sizes[-1], STEP))):
            if (by_tokens := _with_chunks(plan, rows, size, None)).fits:
                return by_tokens
    return plan._replace(store=vocab_store, size=columns, by_vocab=True)


def check_limits(*passes: Spec, parts: int = 1) -> None:
    """Each of `passes` gets one of that many equal `parts` of `max_workspace`."""
    spec, budget = passes[0], passes[0].options.max_workspace
    if spec.options.grad_samples and _entries(spec) > MAX_ENTRIES:
        raise ValueError(
            f"grad_samples={spec.options.grad_samples} with {spec.rows:,} tokens keeps {_entries(spec):,} entries, and "
            f"the limit for one call is {MAX_ENTRIES:,}; split it."
        )
    if budget is not None and budget < (least := parts * max(map(_least_workspace, passes))):
        raise ValueError(
            f"max_workspace={budget} is too small for this call; the least that works is {least} bytes "
            f"({least / 2**20:.1f} MiB). Raise it, or pass fewer tokens at a time."
        )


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


def _forward_rows(spec: Spec, store: Store, gradients_later: bool) -> int:
    """The size of the chunks that are not differentiated. The kernels store nothing of those, unless to rank them."""
    size = default_chunk_rows(spec, store)
    if spec.tiling and store is not Store.EXACT_LOGITS and spec.options.chunk_size is None:
        size = min(2 * size, MAX_CHUNK_ROWS)
    # Gradients that are made later leave their room to this pass.
    room = memory.gradient_bytes(spec) * gradients_later
    return _largest(spec, max(min(size, spec.rows), 1), lambda size: memory.forward_only(spec, store, size, room))


def _sparse_chunk_rows(spec: Spec, store: Store) -> int:
    if spec.options.chunk_size is not None or spec.tiling is None:
        return max(min(default_chunk_rows(spec, store), spec.rows), 1)
    itemsize = spec.stored_dtype(store).itemsize
    # A chunk is freed before dW is made, so one of the size of a 16-bit dW adds nothing to the peak.
    free = min(2 * spec.width // itemsize, EFFICIENT_ROWS)
    fewest = SPARSE_TRUNCATED_ROWS if spec.truncation else SPARSE_ROWS
    rows = max(free, fewest, SPARSE_CHUNK_BYTES // (spec.shard.widest * itemsize))
    return max(min(rows - rows % STEP, MAX_CHUNK_ROWS, spec.rows), 1)


def _entries(spec: Spec) -> int:
    return spec.rows * (spec.slots * (spec.draws + spec.has_dense_mean) + spec.picks + 1)


def _top_k_is_sparse(spec: Spec, store: Store) -> bool:
    # A divergence has a gradient at every id.
    if not spec.may_wait or not spec.slots or spec.teacher:
        return False
    if spec.slots > min(spec.shard.widest // SPARSE_COST, MAX_SLOTS) or _entries(spec) > MAX_ENTRIES:
        return False
    fewest = min(_sparse_chunk_rows(spec, store), STEP)
    # A row with too many ties is recomputed.
    return _fits(spec, lambda: max(memory.sparse(spec, store, fewest), _least_workspace(spec)))


def _default_columns(spec: Spec, chunk_rows: int) -> int:
    """Each chunk of the vocabulary reads and writes all of dX, so none is narrower than 2 H."""
    if spec.truncation:
        # A cutoff needs its whole row.
        return 0
    # With the scaled hidden states it takes what a chunk of tokens does, so a longer call takes no less than a shorter.
    columns = cdiv(chunk_rows * (spec.shard.widest + spec.width), max(spec.rows, 1)) - spec.width
    columns = max(columns, min(2 * spec.width, AMPLE_COLUMNS))
    columns = min(columns, AMPLE_COLUMNS if spec.options.max_workspace else spec.shard.widest)
    return cdiv(columns, STEP) * STEP if columns > STEP else columns


def _least_workspace(spec: Spec) -> int:
    if spec.support_size:
        return memory.support(spec)
    store = spec.store(frozenset())
    rows = max(min(default_chunk_rows(spec, store), spec.rows, STEP), 1)
    # The backward pass may bring an entropy gradient that nobody declared.
    stores = {store, spec.store(frozenset({"entropy"}))}
    forward = max(memory.forward_only(spec, store, rows) for store in stores)
    if not any(spec.grads):
        return forward
    if spec.options.grad_samples:
        return max(forward, memory.sparse(spec, store, rows))
    spec = spec.with_known_top()
    store = spec.store(frozenset({"entropy"}))
    default = default_chunk_rows(spec, store)
    size = max(min(default, spec.rows, STEP), 1)
    backward = _with_chunks(Plan(spec, Schedule.RECOMPUTE, "", store, size), spec.rows, size, None).workspace
    if columns := min(_default_columns(spec, default), STEP):
        backward = min(backward, memory.by_vocab(spec, store, columns))
    return max(forward, backward)


def _fits(spec: Spec, workspace: Callable[[], int]) -> bool:
    return spec.options.max_workspace is None or workspace() <= spec.options.max_workspace


def _largest(spec: Spec, most: int, workspace: Callable[[int], int]) -> int:
    """The largest size up to `most` whose workspace fits the budget, or 0."""
    if spec.options.max_workspace is None:
        return most
    sizes = most, *reversed(range(STEP, most, STEP))
    return next((size for size in sizes if workspace(size) <= spec.options.max_workspace), 0)
