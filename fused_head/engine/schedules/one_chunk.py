"""ONE_CHUNK: the call's only chunk waits for the gradient that really arrives, and dW is written once."""

from ..backends import Backend, ChunkState, backend_for
from ..plan import Plan
from ..prediction import GradPrediction
from ..problem import Inputs
from ..softmax import Stats
from ..spec import Store
from .base import Prepared, SavedStats
from .gradients import Gradients, HeadGrad, HiddenGrad


class OneChunk(Prepared):
    def __init__(self, backend: Backend, plan: Plan, prediction: GradPrediction, saved: SavedStats) -> None:
        self._plan, self._state = plan, score_all(backend)
        saved.write(plan.chunks[0], self._state)

    def backward(self, inputs: Inputs, grad_outputs: Stats) -> Gradients | None:
        if self._plan.store is Store.EXPONENTIALS and grad_outputs.has_others:
            return None
        return gradients_of(backend_for(inputs, self._plan.spec, self._plan.store), self._state, grad_outputs)


def score_all(backend: Backend) -> ChunkState:
    return backend.forward(backend.rows, keep=backend.buffer(len(backend.rows.ids), len(backend.weight)))


def gradients_of(backend: Backend, state: ChunkState, grad_outputs: Stats) -> Gradients:
    grad, hidden = backend.differentiate(state, grad_outputs), HiddenGrad(backend, len(state.rows.ids))
    hidden.write(backend, slice(None), grad)
    head = HeadGrad(backend).whole(state.rows.hidden, grad)
    return Gradients(hidden.finish(None, len(state.rows.ids)), *head)
