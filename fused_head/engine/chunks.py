"""The work on one chunk, whatever outputs the call has. The schedules put these steps in order."""

import torch
from torch import Tensor

from . import divergence
from .backends import Backend, Chunk, LogitsGrad, VocabChunkGrad
from .mean_logits import mean_logits
from .picks import add_tail, exact_entries, picks_of
from .stats import Picks, RowStats, Stats


def forward_chunk(
    backend: Backend,
    rows: slice,
    buffer: Tensor | None,
    picks: Picks | None = None,
    gradient_follows: bool = False,
) -> Chunk:
    """With a `buffer`, the chunk can be differentiated, once. `picks` are those of an earlier pass.

    If `gradient_follows`, a divergence may be left for `chunk_gradient` to fill in.
    """
    spec = backend.spec
    chunk = backend.forward(backend.rows_for_forward.at(rows), buffer)
    if "mean_logits" in spec.outputs:
        chunk.stats = chunk.stats._replace(mean_logits=mean_logits(backend, chunk))
    if spec.picks:
        chunk.stats = chunk.stats._replace(picks=picks or picks_of(backend, chunk))
    if "tail_logps" in spec.outputs:
        add_tail(backend, chunk)
    if spec.teacher:
        divergence.add_teacher(backend, chunk, gradient_follows)
    return chunk


def chunk_gradient(backend: Backend, chunk: Chunk, grad_outputs: Stats) -> LogitsGrad:
    if not (backend.spec.teacher or backend.spec.picks or grad_outputs.others):
        return backend.differentiate_logps(chunk, grad_outputs.logps)
    if not backend.spec.teacher:
        return _softmax_gradient(backend, chunk, grad_outputs)
    if divergence.covers(backend.spec, grad_outputs):
        return divergence.gradient(backend, chunk, grad_outputs)
    # Either part may overwrite the logits.
    copy = Chunk(chunk.rows, chunk.stats, chunk.stored._replace(values=chunk.stored.values.clone()))
    own = _softmax_gradient(backend, copy, grad_outputs)
    return divergence.gradient(backend, chunk, _only_divergence(grad_outputs)).plus(own)


def gradient_by_vocab(backend: Backend, stats: RowStats, grad_outputs: Stats) -> tuple[Tensor, VocabChunkGrad]:
    """All rows' untruncated gradient: its row scales, and a way to form its matrix in chunks of the vocabulary."""
    if not backend.spec.teacher:
        return _softmax_gradient_by_vocab(backend, stats, grad_outputs)
    if divergence.covers(backend.spec, grad_outputs):
        return divergence.gradient_by_vocab(backend, stats, grad_outputs)
    row_scale, matrix_of = divergence.gradient_by_vocab(backend, stats, _only_divergence(grad_outputs))
    own_scale, own_matrix_of = _softmax_gradient_by_vocab(backend, stats, grad_outputs)

    def matrix(columns: slice, buffer: Tensor) -> Tensor:
        own = LogitsGrad(own_matrix_of(columns, torch.empty_like(buffer)), own_scale)
        return LogitsGrad(matrix_of(columns, buffer), row_scale).plus(own).matrix

    return row_scale + own_scale, matrix


def _only_divergence(grad_outputs: Stats) -> Stats:
    return Stats(torch.zeros_like(grad_outputs.logps), divergence=grad_outputs.divergence)


def _softmax_gradient(backend: Backend, chunk: Chunk, grad_outputs: Stats) -> LogitsGrad:
    exact = exact_entries(backend.spec, chunk.rows, chunk.stats, grad_outputs)
    if exact is None:
        return backend.differentiate(chunk, grad_outputs)
    grad = backend.differentiate(Chunk(chunk.rows, exact.stats, chunk.stored), exact.elsewhere, exact.largest())
    exact.write(grad, backend.spec)
    return grad


def _softmax_gradient_by_vocab(backend: Backend, stats: RowStats, grad_outputs: Stats) -> tuple[Tensor, VocabChunkGrad]:
    exact = exact_entries(backend.spec, backend.rows, stats, grad_outputs)
    if exact is None:
        return backend.gradient_by_vocab(stats, grad_outputs)
    row_scale, matrix_of = backend.gradient_by_vocab(exact.stats, exact.elsewhere, exact.largest())

    def matrix(columns: slice, buffer: Tensor) -> Tensor:
        grad = LogitsGrad(matrix_of(columns, buffer), row_scale)
        exact.write(grad, backend.spec, columns.start)
        return grad.matrix

    return row_scale, matrix
