"""RECOMPUTE: a backward pass that computes the logits again, and so suits any loss."""

from collections.abc import Iterator

from torch import Tensor

from ...utils.tuples import map_tensors
from ..backends import Backend, backend_for, matmul
from ..chunk_sizes import AMPLE_COLUMNS
from ..chunks import chunk_gradient, forward_chunk, gradient_by_vocab
from ..devices import slices
from ..plan import Plan, plan_recomputation
from ..problem import Inputs, Spec, Store
from ..stats import RowStats, Stats
from .gradients import Gradients, GradSums, HeadGrad, HiddenGrad

# Rows without a gradient are left out when that saves more than copying the others costs.
WORTH_GATHERING = 0.95


def backward(inputs: Inputs, spec: Spec, stats: RowStats, grad_outputs: Stats) -> Gradients:
    count, gathered = spec.rows, None
    if spec.may_wait:
        rows = grad_outputs._replace(logps=stats.with_nans(grad_outputs.logps)).nonzero_rows().nonzero()[:, 0]
        count = len(rows)
        gathered = rows if count <= WORTH_GATHERING * spec.rows and not spec.options.max_workspace else None
    if count == 0:
        return Gradients.full(inputs, spec, inputs.logit_multiplier.new_zeros(()))
    if gathered is not None:
        inputs, stats, grad_outputs = inputs.at(gathered), stats.at(gathered), grad_outputs.at(gathered)

    plan = plan_recomputation(spec, grad_outputs.others, len(inputs.ids))
    backend = backend_for(inputs, spec, plan.store)
    if plan.by_vocab:
        gradients = _by_vocab(backend, plan.size, stats, grad_outputs)
    else:
        gradients = _by_tokens(backend, plan, stats, grad_outputs).finish()
    if gathered is not None and (hidden := gradients.hidden) is not None:
        return gradients._replace(hidden=hidden.new_zeros(spec.rows, spec.width).index_copy_(0, gathered, hidden))
    return gradients


def _by_vocab(backend: Backend, size: int, stats: RowStats, grad_outputs: Stats) -> Gradients:
    """Each part of dW is written once, so dW needs no sums, however small the chunks are."""
    spec, hidden = backend.spec, backend.rows.hidden
    row_scale, matrix_of = gradient_by_vocab(backend, stats, grad_outputs)
    head_grad = HeadGrad(backend, spec.grads.weight)
    operands = head_grad.operands(hidden, row_scale)
    sums = row_scale.new_empty(len(hidden), spec.width) if spec.grads.hidden else None
    for columns, buffer in _vocab_chunks(backend, size, head_grad.outputs().weight):
        matrix = matrix_of(columns, buffer)
        if sums is not None:
            matmul(matrix, backend.weight_for_gradient[columns], sums, beta=float(columns.start > 0))
        head_grad.write(matrix, operands, columns)
        del matrix
    if sums is None:
        return Gradients(None, *head_grad.finish())
    wanted = sums.shape, backend.hidden_grad_dtype
    spare = [
        matrix for matrix in (sums, operands.weight) if matrix is not None and (matrix.shape, matrix.dtype) == wanted
    ]
    out = spare[0] if spare else sums.new_empty(sums.shape, dtype=backend.hidden_grad_dtype)
    return Gradients(backend.scale(sums, row_scale, out), *head_grad.finish())


def _vocab_chunks(backend: Backend, size: int, d_weight: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk and its buffer. Wider ones are faster, so while the unwritten part of dW is roomier, it serves."""
    count, vocabulary, start = len(backend.inputs.ids), backend.vocabulary, 0
    buffer = backend.buffer(count, min(size, vocabulary))
    if d_weight is not None and backend.store is Store.EXPONENTIALS and backend.spec.matmul_writes(d_weight.dtype):
        spare = d_weight.view(-1).view(buffer.dtype)
        width = d_weight.shape[1] * d_weight.itemsize // buffer.itemsize
        while (wider := min((vocabulary - start) * width // (count + width), AMPLE_COLUMNS) // 256 * 256) > size:
            start += wider
            yield slice(start - wider, start), spare[start * width :][: count * wider].view(count, wider)
    for columns in slices(start, vocabulary, size):
        yield columns, buffer


def _by_tokens(backend: Backend, plan: Plan, stats: RowStats, grad_outputs: Stats) -> GradSums:
    """For what needs whole rows."""
    buffer = backend.buffer(plan.size, backend.vocabulary)
    hidden_grad, head_grad = HiddenGrad.empty(backend, plan.chunks[-1].stop), HeadGrad(backend, plan.weight_sum_dtype)
    add_to_head = head_grad.write_all if len(plan.chunks) == 1 else head_grad.add
    for rows in plan.chunks:
        picks = map_tensors(lambda field, rows=rows: field[rows], stats.picks)
        chunk = forward_chunk(backend, rows, buffer, picks, gradient_follows=True)
        grad = chunk_gradient(backend, chunk, grad_outputs.at(rows))
        hidden_grad.write(rows, grad)
        add_to_head(chunk.rows.hidden, grad)
        del chunk, grad
    return GradSums(hidden_grad, head_grad)
