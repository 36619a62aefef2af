"""Keeping a call within `max_workspace`, and refusing one that cannot be."""

from collections.abc import Callable

from . import memory
from .chunk_sizes import MAX_CHUNK_ROWS, STEP, default_chunk_rows, default_columns, weight_sum_dtype
from .devices import slices
from .problem import Spec, Store

MAX_ENTRIES = 2**31 - 1


def check_limits(*passes: Spec, parts: int = 1) -> None:
    """Each of `passes` gets one of that many equal `parts` of `max_workspace`."""
    spec, budget = passes[0], passes[0].options.max_workspace
    if spec.options.grad_samples and (entries := sparse_entries(spec)) > MAX_ENTRIES:
        raise ValueError(
            f"grad_samples={spec.options.grad_samples} with {spec.rows:,} tokens keeps {entries:,} entries, and "
            f"the limit for one call is {MAX_ENTRIES:,}; split it."
        )
    if budget is not None and budget < (least := parts * max(map(least_workspace, passes))):
        raise ValueError(
            f"max_workspace={budget} is too small for this call; the least that works is {least} bytes "
            f"({least / 2**20:.1f} MiB). Raise it, or pass fewer tokens at a time."
        )


def sparse_entries(spec: Spec) -> int:
    return spec.rows * (spec.slots * (spec.draws + spec.has_dense_mean) + spec.picks + 1)


def least_workspace(spec: Spec) -> int:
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
    backward = memory.by_tokens(spec, store, size, weight_sum_dtype(spec, slices(0, spec.rows, size)), 1, False)
    if columns := min(default_columns(spec, default), STEP):
        backward = min(backward, memory.by_vocab(spec, store, columns))
    return max(forward, backward)


def forward_rows(spec: Spec, store: Store, gradients_later: bool) -> int:
    """The size of the chunks that are not differentiated. The kernels store nothing of those, unless to rank them."""
    size = default_chunk_rows(spec, store)
    if spec.tiling and store is not Store.EXACT_LOGITS and spec.options.chunk_size is None:
        size = min(2 * size, MAX_CHUNK_ROWS)
    # Gradients that are made later leave their room to this pass.
    room = memory.gradient_bytes(spec) * gradients_later
    return largest(spec, max(min(size, spec.rows), 1), lambda size: memory.forward_only(spec, store, size, room))


def fits(spec: Spec, workspace: Callable[[], int]) -> bool:
    return spec.options.max_workspace is None or workspace() <= spec.options.max_workspace


def largest(spec: Spec, most: int, workspace: Callable[[int], int]) -> int:
    """The largest size up to `most` whose workspace fits the budget, or 0."""
    if spec.options.max_workspace is None:
        return most
    sizes = most, *reversed(range(STEP, most, STEP))
    return next((size for size in sizes if workspace(size) <= spec.options.max_workspace), 0)
