"""The divergence of a student's softmax from a teacher's, and its gradient, from both heads' unrounded logits.

With q the student's probabilities and d the divergence's derivatives with respect to log q, the gradient with respect
to the student's logits is `d - q * sum(d)`. For the forward KL that sum is 0, so one pass over a chunk gives the value
and the gradient. The others need a pass for the sums first.

The draft models' losses are functions of the acceptance, the sum of min(p, q), and of the forward KL. One pair of
passes serves them all: it takes the acceptance's logarithm, which stays finite where the sum itself underflows.
"""

import torch
from torch import Tensor

from .backends import Backend, Chunk, LogitsGrad, LogitsPair, VocabChunkGrad
from .problem import Inputs, Spec
from .stats import (
    Acceptance,
    Divergence,
    DivergenceCoefficients,
    DivergenceRow,
    DivergenceSums,
    RowStats,
    Softmax,
    Stats,
    TileSums,
)

# A logarithm under this comes of a logit of -inf.
LEAST_LOG = -1e11


def covers(spec: Spec, grad_outputs: Stats) -> bool:
    """Whether the divergence's own pass can form the whole gradient."""
    others = grad_outputs.others - {"divergence", "untempered_logps", "logsumexp"}
    return not spec.truncation and others <= (set() if spec.has_dense_mean else {"mean_logits"})


def add_teacher(backend: Backend, chunk: Chunk, gradient_follows: bool) -> None:
    spec = backend.spec
    assert chunk.rows.teacher is not None
    teacher = backend.teacher.forward(chunk.rows.teacher, buffer=None)
    chunk.stats = chunk.stats._replace(teacher=teacher.stats.softmax)
    chunk.stored, chunk.tile_sums = chunk.stored._replace(maxima=None, teacher_logits=teacher.stored.values), None
    one_pass = gradient_follows and spec.divergence == "forward_kl" and "untempered_logps" not in spec.outputs
    if not one_pass:
        sums, _ = backend.divergence(_pair(backend, chunk), None, with_sums=True)
        _add_sums(spec, chunk, sums)


def gradient(backend: Backend, chunk: Chunk, grad_outputs: Stats) -> LogitsGrad:
    coefficients, row_scale = _coefficients(backend.spec, chunk.rows, chunk.stats.divergence, grad_outputs)
    lacks_sums = chunk.stats.divergence is None
    sums, matrix = backend.divergence(_pair(backend, chunk), coefficients, with_sums=lacks_sums)
    if lacks_sums:
        _add_sums(backend.spec, chunk, sums)
    chunk.stored = chunk.stored._replace(teacher_logits=None)
    return LogitsGrad(matrix, row_scale)


def gradient_by_vocab(backend: Backend, stats: RowStats, grad_outputs: Stats) -> tuple[Tensor, VocabChunkGrad]:
    rows, teacher = backend.rows, backend.teacher
    coefficients, row_scale = _coefficients(backend.spec, rows, stats.divergence, grad_outputs)
    table = _table(rows, stats)

    def matrix(columns: slice, buffer: Tensor) -> Tensor:
        width = columns.stop - columns.start
        # Unrounded logits need no base, so any vector will do.
        teacher_logits = teacher.store_columns(columns, stats.softmax.base, teacher.buffer(len(rows.ids), width))
        student_logits = backend.store_columns(columns, stats.softmax.base, buffer)
        pair = LogitsPair(student_logits.values, teacher_logits.values, width, rows.ids - columns.start, table)
        return backend.divergence(pair, coefficients, with_sums=False)[1]

    return row_scale, matrix


def _pair(backend: Backend, chunk: Chunk) -> LogitsPair:
    student, teacher = chunk.stored.values, chunk.stored.teacher_logits
    assert teacher is not None
    return LogitsPair(student, teacher, backend.vocabulary, chunk.rows.ids, _table(chunk.rows, chunk.stats))


def _table(rows: Inputs, stats: RowStats) -> Tensor:
    """A row for each field of `DivergenceRow`. Those that the call has no use for are never read."""
    assert rows.teacher is not None and stats.teacher is not None
    q, p, unused = stats.softmax, stats.teacher, rows.logit_multiplier
    beta, untempered = rows.jsd_beta, rows.untempered_multiplier
    row = DivergenceRow(
        *(rows.logit_multiplier, q.base, q.total, q.rest, q.logps),
        *(rows.teacher.logit_multiplier, p.base, p.total, p.rest, p.logps),
        q_share=unused if beta is None else (1 - beta).to(unused.dtype),
        p_share=unused if beta is None else beta.to(unused.dtype),
        untempered_multiplier=unused if untempered is None else untempered,
        untempered_base=unused if untempered is None else _untempered_base(q),
    )
    return torch.stack(row)


def _untempered_base(softmax: Softmax) -> Tensor:
    """One that is safe at any temperature."""
    return torch.maximum(softmax.maximum, softmax.target)


def _add_sums(spec: Spec, chunk: Chunk, table: Tensor) -> None:
    # Every rank has the target's whole part.
    spec.shard.sum(table[: DivergenceSums._fields.index("target_value")])
    sums, softmax, untempered = DivergenceSums(*table.unbind()), chunk.stats.softmax, None
    if (multiplier := chunk.rows.untempered_multiplier) is not None:
        base = _untempered_base(softmax)
        only_rest = TileSums._make([0 * base] * len(TileSums._fields))._replace(rest=sums.untempered_rest)
        untempered = Softmax.from_sums(multiplier, softmax.target, base, only_rest)
    value, acceptance = (sums.value + sums.target_value).clamp_(min=0), None
    if spec.has_acceptance:
        acceptance = _acceptance(spec, chunk.stats, sums)
        value = _draft_loss(spec, chunk.rows, acceptance.log, forward_kl=value)
    chunk.stats = chunk.stats._replace(divergence=Divergence(value, sums.rest, untempered, acceptance))


def _acceptance(spec: Spec, stats: RowStats, sums: DivergenceSums) -> Acceptance:
    assert stats.teacher is not None
    logq, logp = stats.softmax.logps, stats.teacher.logps
    log_overlap, log_below = spec.shard.logsumexp(torch.stack([sums.log_overlap, sums.log_below]))
    lower, higher = torch.minimum(logq, logp), torch.maximum(logq, logp).clamp_(min=LEAST_LOG)
    variation = (sums.distance - higher.exp() * (lower - higher).expm1()) / 2
    # Each form is accurate where the other is mostly rounding.
    log = torch.where(variation < 0.5, (-variation).log1p(), torch.logaddexp(log_overlap, lower))
    shares = (torch.stack([logq.where(logq < logp, -torch.inf), log_below]) - log.clamp(min=LEAST_LOG)).exp_()
    return Acceptance(log, *shares)


def _draft_loss(spec: Spec, rows: Inputs, log_acceptance: Tensor, forward_kl: Tensor) -> Tensor:
    if spec.divergence == "lk_alpha":
        return -log_acceptance
    variation = -log_acceptance.expm1()
    if rows.lk_eta is None:
        return variation
    on_kl, on_variation = _lk_weights(rows.lk_eta, log_acceptance)
    return on_kl * forward_kl + on_variation * variation


def _draft_derivatives(spec: Spec, rows: Inputs, log_acceptance: Tensor) -> tuple[Tensor | float, Tensor | float]:
    """Those of `_draft_loss` with respect to the forward KL and the acceptance's logarithm."""
    if spec.divergence == "lk_alpha":
        return 0.0, -1.0
    if rows.lk_eta is None:
        return 0.0, -log_acceptance.exp()
    on_kl, on_variation = _lk_weights(rows.lk_eta, log_acceptance)
    return on_kl, -on_variation * log_acceptance.exp()


def _lk_weights(eta: Tensor, log_acceptance: Tensor) -> tuple[Tensor, Tensor]:
    """Lambda and 1 - lambda, which count as constants. Lambda is never 0, since the KL may be infinite."""
    exponent = -eta * log_acceptance.exp()
    return exponent.exp().clamp_(min=torch.finfo(eta.dtype).tiny), -exponent.expm1()


def _coefficients(spec: Spec, rows: Inputs, sums: Divergence | None, grad_outputs: Stats) -> tuple[Tensor, Tensor]:
    """A row for each field of `DivergenceCoefficients`, and the row scales of the matrix that they give."""
    zeros, multiplier = torch.zeros_like(grad_outputs.logps), rows.logit_multiplier
    factors = DivergenceCoefficients(
        divergence=zeros if grad_outputs.divergence is None else grad_outputs.divergence,
        logps=grad_outputs.logps,
        logsumexp=zeros if grad_outputs.logsumexp is None else grad_outputs.logsumexp,
        untempered=zeros,
        below=zeros,
        rest=sums.rest if sums else zeros,
        untempered_rest=zeros,
        log_acceptance=zeros,
    )
    if sums and (acceptance := sums.acceptance):
        derivatives = _draft_derivatives(spec, rows, acceptance.log)
        on_kl, on_log = (factors.divergence * derivative for derivative in derivatives)
        # The target's own d, and the other ids' part of `-q * sum(d)`, are gradients of outputs that exist.
        factors = factors._replace(
            divergence=on_kl,
            logps=factors.logps.addcmul(on_log, acceptance.target_share),
            logsumexp=factors.logsumexp.addcmul(on_log, acceptance.rest_share, value=-1),
            below=on_log,
            log_acceptance=acceptance.log.clamp(min=LEAST_LOG),
        )
    if grad_outputs.untempered_logps is not None and sums and sums.untempered:
        assert rows.untempered_multiplier is not None
        untempered = grad_outputs.untempered_logps * (rows.untempered_multiplier / multiplier) / sums.untempered.total
        factors = factors._replace(untempered=untempered, untempered_rest=sums.untempered.rest)
    row_scale = multiplier * (spec.softcap_scale or 1)
    if spec.matrix_dtype == torch.float16:
        # No entry exceeds this size, so the entries fill float16's range, whatever the loss scale.
        size = factors.divergence.abs() * 2 * _largest_derivative(spec, rows, sums)
        size = (
            size
            + factors.logps.abs()
            + factors.logsumexp.abs()
            + factors.below.abs()
            + factors.untempered.abs() * (1 + factors.untempered_rest)
        )
        size = (size / 2**15).clamp(min=torch.finfo(size.dtype).tiny)
        factors = factors._replace(**{name: getattr(factors, name) / size for name in factors._fields[:5]})
        row_scale = row_scale * size
    return torch.stack(factors), row_scale


def _largest_derivative(spec: Spec, rows: Inputs, sums: Divergence | None) -> Tensor | float:
    """A bound on each of the derivatives d, and on their sum."""
    if (beta := rows.jsd_beta) is not None:
        return torch.minimum(beta, (1 - beta) * (1 - (-beta).log1p())).to(spec.sum_dtype)
    return 1 + sums.value.nan_to_num(posinf=0) if sums and spec.divergence == "reverse_kl" else 1.0
