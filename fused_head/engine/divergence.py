"""The divergence of a student's softmax from a teacher's, and its gradient, from both heads' unrounded scores.

With q the student's probabilities and d the divergence's derivatives with respect to log q, the gradient with respect
to the student's logits is `d - q * sum(d)`. For the forward KL that sum is 0, so one pass over a chunk gives the value
and the gradient. The others need a pass for the sums first.
"""

import torch
from torch import Tensor

from .backends import Backend, ChunkState, Rows, ScoreGrad, ScorePair, VocabChunkGrad
from .row_stats import DivergenceSums, RowStats
from .softmax import Softmax, Stats
from .spec import Spec


def add_teacher(backend: Backend, state: ChunkState, gradient_follows: bool) -> None:
    teacher = backend.spec.teacher
    assert teacher is not None and state.rows.teacher is not None
    state.teacher = backend.teacher.forward(state.rows.teacher, keep=None)
    state.peaks = state.teacher.peaks = None
    if not (gradient_follows and teacher.divergence == "forward_kl" and teacher.temperature is None):
        state.divergence = _summed(backend.spec, state, backend.divergence(_pair(backend, state), None, sums=True)[0])


def gradient(backend: Backend, state: ChunkState, grad_outputs: Stats) -> ScoreGrad:
    weights, row_scale = _weights(backend.spec, state.rows, state.divergence, grad_outputs)
    sums, matrix = backend.divergence(_pair(backend, state), weights, sums=state.divergence is None)
    state.divergence = state.divergence or _summed(backend.spec, state, sums)
    assert state.teacher is not None
    state.teacher.values = None
    return ScoreGrad(matrix, row_scale)


def recompute(backend: Backend, stats: RowStats, grad_outputs: Stats) -> tuple[Tensor, VocabChunkGrad]:
    """As `Backend.recompute`."""
    rows = backend.rows
    weights, row_scale = _weights(backend.spec, rows, stats.divergence, grad_outputs)
    table = _table(backend.spec, rows, stats)

    def matrix(vocab_chunk: slice, buffer: Tensor) -> Tensor:
        columns = vocab_chunk.stop - vocab_chunk.start
        teacher = backend.teacher.scores(vocab_chunk, backend.teacher.buffer(len(rows.ids), columns))
        pair = ScorePair(backend.scores(vocab_chunk, buffer), teacher, columns, rows.ids - vocab_chunk.start, table)
        return backend.divergence(pair, weights, sums=False)[1]

    return row_scale, matrix


def _pair(backend: Backend, state: ChunkState) -> ScorePair:
    assert state.values is not None and state.teacher is not None and state.teacher.values is not None
    table = _table(backend.spec, state.rows, state.stats)
    return ScorePair(state.values, state.teacher.values, len(backend.weight), state.rows.ids, table)


def _table(spec: Spec, rows: Rows, stats: RowStats) -> Tensor:
    assert spec.teacher is not None and rows.teacher is not None and stats.teacher is not None
    heads = (rows.multiplier, stats.softmax), (rows.teacher.multiplier, stats.teacher)
    fields = [
        field for multiplier, each in heads for field in (multiplier, each.base, each.total, each.rest, each.logps)
    ]
    return torch.stack([*fields, *(_untempered(spec, rows, stats.softmax) if spec.teacher.temperature else ())])


def _untempered(spec: Spec, rows: Rows, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """The logit multiplier without the temperature, and a base that is safe with it."""
    assert spec.teacher is not None and spec.teacher.temperature is not None
    return rows.multiplier * spec.teacher.temperature, torch.maximum(softmax.peak, softmax.target)


def _summed(spec: Spec, state: ChunkState, sums: Tensor) -> DivergenceSums:
    assert spec.teacher is not None
    (value, rest, untempered_rest), untempered = spec.shard.sum(sums[:3]), None
    if spec.teacher.temperature:
        multiplier, base = _untempered(spec, state.rows, state.softmax)
        untempered = Softmax.from_sums(state.softmax.target, base, base, untempered_rest, 0 * base, multiplier)
    return DivergenceSums((value + sums[3]).clamp_(min=0), rest, untempered)


def _weights(spec: Spec, rows: Rows, sums: DivergenceSums | None, grad_outputs: Stats) -> tuple[Tensor, Tensor]:
    """The weights that `Backend.divergence` takes, and the row scales of its result."""
    assert spec.teacher is not None and grad_outputs.others <= {"divergence", "untempered_logps"}
    zeros, row_scale = torch.zeros_like(grad_outputs.logps), rows.multiplier * (spec.softcap_scale or 1)
    untempered = untempered_rest = zeros
    if grad_outputs.untempered_logps is not None and sums and sums.untempered and spec.teacher.temperature:
        untempered = grad_outputs.untempered_logps * spec.teacher.temperature / sums.untempered.total
        untempered_rest = sums.untempered.rest
    divergence = zeros if grad_outputs.divergence is None else grad_outputs.divergence
    weights = torch.stack([divergence, grad_outputs.logps, untempered, sums.rest if sums else zeros, untempered_rest])
    if spec.matrix_dtype == torch.float16:
        # No entry exceeds this size, so the entries fill float16's range, whatever the loss scale.
        reverse = sums.value.nan_to_num(posinf=0) if sums and spec.teacher.divergence == "reverse_kl" else 0
        size = (
            divergence.abs() * (2 + 2 * reverse) + grad_outputs.logps.abs() + untempered.abs() * (1 + untempered_rest)
        )
        size = (size / 2**15).clamp(min=torch.finfo(size.dtype).tiny)
        weights[:3] /= size
        row_scale = row_scale * size
    return weights, row_scale
