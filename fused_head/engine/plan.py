"""The choice of a call's schedule and its chunks."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

import torch

from . import budget, memory
from .chunk_sizes import (
    MOST_ADDITIONS_IF_LONG,
    STEP,
    adds_in_place,
    chunk_sizes,
    cut,
    default_chunk_rows,
    default_columns,
    sparse_chunk_rows,
    weight_sum_dtype,
)
from .devices import cdiv, slices
from .entries import MAX_SLOTS
from .prediction import GradPrediction
from .problem import Spec, Store

# A chunk may grow to this many times its default size, to hold a sequence that the loss needs whole. Beside
# a teacher the default is smaller.
MOST_GROWTH, MOST_GROWTH_WITH_TEACHER = 3, 4
# An entry of a sparse product takes about as long as this many of a dense one.
SPARSE_COST = 128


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
        is_at_limit = self.weight_sum_dtype == torch.bfloat16 and not adds_in_place(self.chunks, one_more=True)
        return bool(self.unfinished) or (is_at_limit and self.spec.may_wait)

    @property
    def fits(self) -> bool:
        return budget.fits(self.spec, lambda: self.workspace)


def plan_call(spec: Spec, prediction: GradPrediction) -> Plan:
    """The schedule with the fewest matmuls that the call allows. `check_limits` has accepted `spec`."""
    other_grads, sampled = prediction.other_grads, spec.options.grad_samples is not None
    store = spec.store(other_grads)
    rows_with_grad = spec.rows if sampled else spec.rows - prediction.zero_grad_rows
    if spec.support_size:
        return Plan(spec, Schedule.SUPPORT, "support_ids is given", store, spec.rows)
    if not any(spec.grads) or not rows_with_grad:
        size = budget.forward_rows(spec, store, gradients_later=False)
        plan = Plan(spec, Schedule.FORWARD_ONLY, "nothing needs a gradient", store, size)
        return plan._replace(forward_only=slices(0, spec.rows, size), other_grads=other_grads)
    if sampled or ("full_logps" not in other_grads and _top_k_is_sparse(spec, store)):
        reason = "grad_samples is set" if sampled else "only the top k entries have a gradient"
        size = budget.largest(spec, sparse_chunk_rows(spec, store), lambda size: memory.sparse(spec, store, size))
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
            size = budget.forward_rows(spec, store, gradients_later=True)
            return plan._replace(forward_only=slices(rows_with_grad, spec.rows, size))
    return recomputing_plan(spec, other_grads, reason)


def recomputing_plan(spec: Spec, other_grads: frozenset[str], reason: str) -> Plan:
    """Its chunks are those of the forward pass. Its size and its workspace are those of the backward pass."""
    store = spec.store(other_grads)
    forward_only = slices(0, spec.rows, budget.forward_rows(spec, store, gradients_later=True))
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

    if cuts is None:
        yield from (_with_chunks(dense, rows, size, None) for size in chunk_sizes(spec, default, rows, None))
    else:
        yield from _plans_by_sequence(dense, rows, cuts, only_logps and prediction.predict_unscaled is not None)


def _plans_by_sequence(dense: Plan, rows: int, cuts: Sequence[int], may_split: bool) -> Iterator[Plan]:
    """For a loss that needs whole sequences. A chunk grows to hold a long one, or ends inside it if `may_split`."""
    spec, default = dense.spec, default_chunk_rows(dense.spec, dense.store)
    sizes, longest, whole = chunk_sizes(spec, default, rows, cuts), _longest_sequence(cuts, rows), None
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


def _with_chunks(plan: Plan, rows: int, size: int, cuts: Sequence[int] | None) -> Plan:
    spec, (chunks, unfinished) = plan.spec, cut(rows, size, cuts)
    dtype = weight_sum_dtype(spec, chunks, unfinished)
    return plan._replace(size=size, chunks=chunks, unfinished=unfinished, weight_sum_dtype=dtype)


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
    columns = default_columns(spec, default)
    columns = columns and budget.largest(spec, columns, lambda size: memory.by_vocab(spec, vocab_store, size))
    # The torch back end's logits depend on the matmul's shape. A chunk of tokens finds its softmax anew, to fit them.
    if not columns or (spec.tiling is None and spec.shard.group is None):
        sizes = chunk_sizes(spec, default, rows, None)
        for size in (*sizes, *reversed(range(STEP, sizes[-1], STEP))):
            if (by_tokens := _with_chunks(plan, rows, size, None)).fits:
                return by_tokens
    return plan._replace(store=vocab_store, size=columns, by_vocab=True)


def _top_k_is_sparse(spec: Spec, store: Store) -> bool:
    # A divergence has a gradient at every id.
    if not spec.may_wait or not spec.slots or spec.teacher:
        return False
    most_slots = min(spec.shard.widest // SPARSE_COST, MAX_SLOTS)
    if spec.slots > most_slots or budget.sparse_entries(spec) > budget.MAX_ENTRIES:
        return False
    fewest = min(sparse_chunk_rows(spec, store), STEP)
    # A row with too many ties is recomputed.
    return budget.fits(spec, lambda: max(memory.sparse(spec, store, fewest), budget.least_workspace(spec)))
