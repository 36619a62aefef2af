"""EARLY_HIDDEN_GRAD: when only the log-probs have a gradient, a row of dX is that number times a fixed vector.

So dX's matmul needs no gradient, and keeps the GPU busy while the CPU launches the loss. A head that trains has only
one chunk here, which is kept for dW.
"""

import torch
from torch import Tensor

from ..backends import Backend, ChunkState, ScoreGrad
from ..plan import Plan
from ..prediction import GradPrediction
from ..problem import Inputs
from ..row_stats import RowStats
from ..softmax import Stats
from .base import Found, Prepared, Saved, for_each_chunk, read_later
from .gradients import Gradients, HeadGrad, HiddenGrad


class EarlyHiddenGrad(Prepared):
    def __init__(self, backend: Backend, plan: Plan, prediction: GradPrediction, found: Found) -> None:
        self._count = plan.chunks[-1].stop
        self._hidden, self._head = HiddenGrad(backend, self._count), HeadGrad(backend)
        self._kept: tuple[Tensor, ScoreGrad] | None = None

        def differentiate(chunk: slice, state: ChunkState) -> None:
            grad = backend.differentiate(state, Stats(torch.ones_like(state.rows.multiplier)))
            self._hidden.write(backend, chunk, grad)
            if plan.spec.grads.head:
                self._kept = state.rows.hidden, grad

        found |= for_each_chunk(backend, plan.chunks, differentiate)

    def backward(self, inputs: Inputs, stats: RowStats, grad_outputs: Stats, saved: Saved) -> Gradients | None:
        if grad_outputs.others:
            return None
        scale, skipped = grad_outputs.logps[: self._count], grad_outputs.logps[self._count :]
        missed = read_later(skipped.any()) if len(skipped) else None
        head = () if self._kept is None else self._head.whole(self._kept[0], self._kept[1].times(scale))
        gradients = Gradients(self._hidden.finish(scale, len(grad_outputs.logps)), *head)
        return None if missed and missed() else gradients
