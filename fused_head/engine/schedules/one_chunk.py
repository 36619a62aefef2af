"""ONE_CHUNK: the call's only chunk waits for the gradient that really arrives, and dW is written once."""

from ..backends import Backend, ChunkState, backend_for
from ..chunks import chunk_gradient, score_chunk
from ..plan import Plan
from ..prediction import GradPrediction
from ..problem import Inputs
from ..row_stats import Picks, RowStats
from ..softmax import Stats
from ..spec import Store
from .base import Found, Prepared, Saved
from .gradients import Gradients, HeadGrad, HiddenGrad


class OneChunk(Prepared):
    def __init__(self, backend: Backend, plan: Plan, prediction: GradPrediction, found: Found) -> None:
        self._plan, self._state = plan, score_all(backend)
        found[0] = self._state.stats

    def backward(self, inputs: Inputs, stats: RowStats, grad_outputs: Stats, saved: Saved) -> Gradients | None:
        if self._plan.store is Store.EXPONENTIALS and grad_outputs.entropy is not None:
            return None
        return gradients_of(backend_for(inputs, self._plan.spec, self._plan.store), self._state, grad_outputs)


def score_all(backend: Backend, picks: Picks | None = None) -> ChunkState:
    return score_chunk(
        backend, backend.rows_to_score, backend.buffer(len(backend.rows.ids), len(backend.weight)), picks
    )


def gradients_of(backend: Backend, state: ChunkState, grad_outputs: Stats) -> Gradients:
    grad, hidden = chunk_gradient(backend, state, grad_outputs), HiddenGrad(backend, len(state.rows.ids))
    hidden.write(backend, slice(None), grad)
    head = HeadGrad(backend).whole(state.rows.hidden, grad)
    return Gradients(hidden.finish(None, len(state.rows.ids)), *head)
