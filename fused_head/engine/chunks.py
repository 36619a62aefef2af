"""The work on one chunk, whatever outputs the call has. The schedules put these steps in order."""

from torch import Tensor

from . import divergence
from .backends import Backend, ChunkState, Rows, ScoreGrad, VocabChunkGrad
from .picks import exact_entries, picks_of
from .row_stats import Picks, RowStats
from .softmax import Stats


def score_chunk(
    backend: Backend, rows: Rows, keep: Tensor | None, picks: Picks | None = None, gradient_follows: bool = False
) -> ChunkState:
    """With a buffer in `keep`, the chunk can be differentiated, once. `picks` are those of an earlier pass.

    If `gradient_follows`, a divergence may be left for `chunk_gradient` to fill in.
    """
    state, spec = backend.forward(rows, keep), backend.spec
    if spec.score_size or spec.top_size:
        state.picks = picks or picks_of(backend, state)
    if spec.teacher:
        divergence.add_teacher(backend, state, gradient_follows)
    return state


def chunk_gradient(backend: Backend, state: ChunkState, grad_outputs: Stats) -> ScoreGrad:
    if backend.spec.teacher:
        return divergence.gradient(backend, state, grad_outputs)
    if (exact := exact_entries(backend.spec, state.rows, state.stats, grad_outputs)) is None:
        return backend.differentiate(state, grad_outputs)
    grad = backend.differentiate(state, exact.elsewhere, largest=exact.values.abs().amax(1))
    exact.write(grad, backend.spec)
    return grad


def gradient_by_vocab(backend: Backend, stats: RowStats, grad_outputs: Stats) -> tuple[Tensor, VocabChunkGrad]:
    """All rows' untruncated gradient: its row scales, and a way to form its matrix in chunks of the vocabulary."""
    if backend.spec.teacher:
        return divergence.recompute(backend, stats, grad_outputs)
    if (exact := exact_entries(backend.spec, backend.rows, stats, grad_outputs)) is None:
        return backend.recompute(stats.softmax, grad_outputs)
    row_scale, matrix_of = backend.recompute(stats.softmax, exact.elsewhere, largest=exact.values.abs().amax(1))

    def matrix(vocab_chunk: slice, buffer: Tensor) -> Tensor:
        grad = ScoreGrad(matrix_of(vocab_chunk, buffer), row_scale)
        exact.write(grad, backend.spec, vocab_chunk.start)
        return grad.matrix

    return row_scale, matrix
