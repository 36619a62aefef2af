"""PREDICTED: each chunk is differentiated while it is at hand, and the backward pass checks the prediction."""

import torch
from torch import Tensor

from ..backends import Backend, ChunkState
from ..chunks import chunk_gradient
from ..plan import Plan
from ..prediction import Comparison, GradPrediction
from ..problem import Inputs
from ..row_stats import RowStats
from ..softmax import Stats
from .base import Found, Prepared, Saved, for_each_chunk, read_later
from .gradients import Gradients, HeadGrad, HiddenGrad


class Predicted(Prepared):
    def __init__(self, backend: Backend, plan: Plan, prediction: GradPrediction, found: Found) -> None:
        self._count, self._other_grads = plan.chunks[-1].stop, prediction.other_grads
        self._hidden, self._head = HiddenGrad(backend, self._count), HeadGrad(backend)
        self._predicted: list[Stats] = []

        def predict(chunk: slice, state: ChunkState) -> Stats:
            assert prediction.predict is not None
            self._predicted.append(prediction.predict(chunk, state.stats.outputs(plan.spec, state.rows.multiplier)))
            return self._predicted[-1]

        def accumulate(chunk: slice, state: ChunkState) -> None:
            # As in EARLY_HIDDEN_GRAD, dX does not wait for the log-probs' gradient if no other output has one.
            grad_outputs = predict(chunk, state) if self._other_grads else Stats(torch.ones_like(state.rows.multiplier))
            grad = chunk_gradient(backend, state, grad_outputs)
            self._hidden.write(backend, chunk, grad)
            self._head.add(state.rows.hidden, grad if self._other_grads else grad.times(predict(chunk, state).logps))

        found |= for_each_chunk(backend, plan.chunks, accumulate)

    def backward(self, inputs: Inputs, stats: RowStats, grad_outputs: Stats, saved: Saved) -> Gradients | None:
        if grad_outputs.others - self._other_grads:
            return None
        comparison = Comparison(self._predicted, grad_outputs)
        agrees = read_later(comparison.every_row_agrees())
        head = self._head.finish(comparison.scale)
        scale = comparison.scale if self._other_grads else grad_outputs.logps[: self._count]
        gradients = Gradients(self._hidden.finish(scale, len(grad_outputs.logps)), *head)
        return gradients if agrees() or comparison.excess_is_negligible(_row_norms(inputs, stats)) else None


def _row_norms(inputs: Inputs, stats: RowStats) -> Tensor:
    """The norm of each log-prob's derivative with respect to its logits, to a factor of 1.5, and to the weight."""
    logits = -(stats.truncated or stats.softmax).logps.double().expm1() * inputs.logit_multiplier
    return torch.stack([logits, logits * inputs.hidden[:, -inputs.weight.shape[1] :].norm(dim=1)])
