"""What the schedules share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backends import Backend, ChunkState
from ..chunks import score_chunk
from ..plan import Plan
from ..prediction import GradPrediction
from ..problem import Inputs
from ..row_stats import Picks, RowStats
from ..softmax import Stats
from .gradients import Gradients

# The statistics of each chunk, by its first row.
Found = dict[int, RowStats]
Saved = Sequence[Tensor]


class Prepared(ABC):
    """What a schedule's forward pass leaves for the backward pass. It must hold no copy of the weight."""

    @abstractmethod
    def __init__(self, backend: Backend, plan: Plan, prediction: GradPrediction, found: Found) -> None:
        """The forward pass over `plan.chunks`, which adds their statistics to `found`."""

    def hand_over(self) -> Saved:
        """Tensors for autograd to save. A schedule that has some serves any number of backward passes."""
        return ()

    @abstractmethod
    def backward(self, inputs: Inputs, stats: RowStats, grad_outputs: Stats, saved: Saved) -> Gradients | None:
        """The gradients, or None if what was prepared does not fit `grad_outputs`. `saved` was handed over."""


def for_each_chunk(
    backend: Backend, chunks: Sequence[slice], use: Callable[[slice, ChunkState], None], picks: Picks | None = None
) -> Found:
    """Score each chunk into the same buffer, and `use` it for its gradient before the next one overwrites it."""
    buffer, found = backend.buffer(max(chunk.stop - chunk.start for chunk in chunks), len(backend.weight)), {}
    for chunk in chunks:
        known = picks and Picks(*(each[chunk] for each in picks))
        state = score_chunk(backend, backend.rows_to_score.at(chunk), buffer, known, gradient_follows=True)
        use(chunk, state)
        found[chunk.start] = state.stats
        del state
    return found


def read_later(flag: Tensor) -> Callable[[], bool]:
    """A way to read `flag` that does not wait for what is launched in the meantime."""
    if not flag.is_cuda:
        return flag.__bool__
    copy, copied = flag.to("cpu", non_blocking=True), torch.cuda.current_stream(flag.device).record_event()

    def read() -> bool:
        copied.synchronize()
        return bool(copy)

    return read


def refuse_second_derivative() -> None:
    """`once_differentiable` would let a gradient penalty pass as a constant, so refuse to build the graph at all."""
    if torch.is_grad_enabled():
        raise RuntimeError("fused_head has no second derivative; call backward or grad without create_graph=True.")
