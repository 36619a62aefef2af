"""What the schedules share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..backends import Backend, ChunkState
from ..plan import Plan
from ..prediction import GradPrediction
from ..problem import Inputs
from ..softmax import Softmax, Stats
from .gradients import Gradients


class SavedStats:
    """Every row's softmax and statistics, filled in chunk by chunk."""

    def __init__(self, like: Tensor, truncated: bool) -> None:
        self._like, self._truncated = like, truncated

    @cached_property
    def _table(self) -> Tensor:
        """Made on first use, so that the first matmul starts sooner."""
        return self._like.new_zeros(len(Softmax._fields) + 2 * self._truncated, len(self._like))

    @property
    def softmax(self) -> Tensor:
        """A row for each field of a `Softmax`."""
        return self._table[: len(Softmax._fields)]

    @cached_property
    def stats(self) -> Stats:
        logps, entropy, *truncated = self._table[Softmax._fields.index("logps") :].unbind()
        return Stats(truncated[0], truncated[1], logps) if truncated else Stats(logps, entropy)

    def write(self, chunk: slice, state: ChunkState) -> None:
        truncated = (state.truncated.logps, state.truncated.entropy) if state.truncated else ()
        table = torch.stack([*state.softmax, *truncated])
        if table.shape[1] == len(self._like):
            self._table = table
        else:
            self._table[:, chunk] = table


class Prepared(ABC):
    """What a schedule's forward pass leaves for the backward pass. It must hold no copy of the weight."""

    @abstractmethod
    def __init__(self, backend: Backend, plan: Plan, prediction: GradPrediction, saved: SavedStats) -> None:
        """The forward pass over `plan.chunks`, which writes their statistics to `saved`."""

    @abstractmethod
    def backward(self, inputs: Inputs, grad_outputs: Stats) -> Gradients | None:
        """The gradients, or None if what was prepared does not fit `grad_outputs`."""


def for_each_chunk(
    backend: Backend, chunks: Sequence[slice], saved: SavedStats | None, use: Callable[[slice, ChunkState], None]
) -> None:
    """Score each chunk into the same buffer, and `use` it before the next one overwrites it."""
    buffer = backend.buffer(max(chunk.stop - chunk.start for chunk in chunks), len(backend.weight))
    for chunk in chunks:
        state = backend.forward(backend.rows.at(chunk), keep=buffer)
        if saved is not None:
            saved.write(chunk, state)
        use(chunk, state)
        del state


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
