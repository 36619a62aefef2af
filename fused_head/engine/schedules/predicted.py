"""PREDICTED: each chunk is differentiated while it is at hand, and the backward pass checks the prediction."""

import torch
from torch import Tensor

from ..backends import Backend, ChunkState
from ..plan import Plan
from ..prediction import Comparison, GradPrediction
from ..problem import Inputs
from ..softmax import Stats
from .base import Prepared, SavedStats, for_each_chunk, read_later
from .gradients import Gradients, HeadGrad, HiddenGrad


class Predicted(Prepared):
    def __init__(self, backend: Backend, plan: Plan, prediction: GradPrediction, saved: SavedStats) -> None:
        self._count, self._other_grads, self._saved = plan.chunks[-1].stop, prediction.other_grads, saved
        self._hidden, self._head = HiddenGrad(backend, self._count), HeadGrad(backend)
        self._predicted: list[Stats] = []

        def predict(chunk: slice) -> Stats:
            assert prediction.predict is not None
            self._predicted.append(prediction.predict(chunk, saved.stats.at(chunk)))
            return self._predicted[-1]

        def accumulate(chunk: slice, state: ChunkState) -> None:
            # As in EARLY_HIDDEN_GRAD, dX does not wait for the log-probs' gradient if no other output has one.
            grad_outputs = predict(chunk) if self._other_grads else Stats(torch.ones_like(state.rows.multiplier))
            grad = backend.differentiate(state, grad_outputs)
            self._hidden.write(backend, chunk, grad)
            self._head.add(state.rows.hidden, grad if self._other_grads else grad.times(predict(chunk).logps))

        for_each_chunk(backend, plan.chunks, saved, accumulate)

    def backward(self, inputs: Inputs, grad_outputs: Stats) -> Gradients | None:
        if grad_outputs.has_others and not self._other_grads:
            return None
        comparison = Comparison(self._predicted, grad_outputs)
        agrees = read_later(comparison.every_row_agrees())
        head = self._head.finish(comparison.scale)
        scale = comparison.scale if self._other_grads else grad_outputs.logps[: self._count]
        gradients = Gradients(self._hidden.finish(scale, len(grad_outputs.logps)), *head)
        return gradients if agrees() or comparison.excess_is_negligible(self._row_norms(inputs)) else None

    def _row_norms(self, inputs: Inputs) -> Tensor:
        """The norm of each log-prob's derivative with respect to its logits, to a factor of 1.5, and to the weight."""
        logits = -self._saved.stats.logps.double().expm1() * inputs.logit_multiplier
        return torch.stack([logits, logits * inputs.hidden[:, -inputs.weight.shape[1] :].norm(dim=1)])
