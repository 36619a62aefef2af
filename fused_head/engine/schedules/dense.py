"""DENSE: three matmuls, because each chunk is differentiated while its logits are at hand.

1. The forward pass computes a chunk's softmax, asks the caller for a prediction of its outputs' gradients, and adds
   the chunk's parts of dX and dW to their sums. The next chunk overwrites it.
2. The last chunk is kept, and waits for the real gradient. So a call of one chunk predicts nothing.
3. The backward pass multiplies the sums by the factor from the prediction to the real gradient, and adds the last
   chunk. For a loss of ours that factor is the loss's own gradient. For any other it is fitted and checked, and if
   there is no such factor, the logits are computed again.

If only the log-probs have a gradient, a row of dX is that number times a fixed vector. So dX's matmul needs no
prediction, and keeps the GPU busy while the CPU makes one for dW.
"""

from typing import NamedTuple

from torch import Tensor

from ..backends import Backend, Chunk, LogitsGrad, Stored
from ..chunks import chunk_gradient, forward_chunk
from ..plan import Plan
from ..prediction import GradPrediction, joined_predictions
from ..problem import Store
from ..stats import RowStats, Stats
from .gradients import GradSums, HeadGrad, HeadMatrices, HiddenGrad
from .predictor import Predictor, start_check


class Saved(NamedTuple):
    last_chunk: Stored | None = None
    last_grad: LogitsGrad | None = None  # in its place, if dX is done: its gradient, for gradients of 1
    hidden_sums: Tensor | None = None
    row_scale: Tensor | None = None
    head_sums: HeadMatrices | None = None
    predicted: Stats | None = None


def forward(backend: Backend, plan: Plan, prediction: GradPrediction) -> tuple[list[RowStats], Saved]:
    buffer, (*earlier, last) = backend.buffer(plan.size, backend.vocabulary), plan.chunks
    if not (earlier or plan.only_logps):
        only = forward_chunk(backend, last, buffer)
        return [only.stats], Saved(only.stored)

    hidden_grad, head_grad = HiddenGrad.empty(backend, last.stop), HeadGrad(backend, plan.weight_sum_dtype)
    predictor, stats = Predictor(backend, plan, prediction, head_grad), []
    for rows in earlier:
        chunk = forward_chunk(backend, rows, buffer, gradient_follows=not prediction.reads_divergence)
        if plan.only_logps:
            hidden_grad.write(rows, grad := backend.differentiate_logps(chunk))
            predictor.add_to_head(rows, chunk, grad)
        else:
            hidden_grad.write(rows, grad := chunk_gradient(backend, chunk, predictor.predict(rows, chunk)))
            head_grad.add(chunk.rows.hidden, grad)
        stats.append(chunk.stats)
        # Its teacher and its gradient must be freed before the next chunk's are made.
        del chunk, grad

    # The last chunk's dX keeps the GPU busy: during the check of a prediction if there is one, or else during the loss.
    chunk, last_chunk, last_grad = forward_chunk(backend, last, buffer), None, None
    if predictor.predicted or predictor.is_inside_sequence:
        predictor.end_sequence(last, chunk)
        last_chunk = chunk.stored
    else:
        hidden_grad.write(last, grad := backend.differentiate_logps(chunk))
        last_grad = grad if plan.spec.grads.head else None
    predicted = joined_predictions(predictor.predicted) if predictor.predicted else None
    saved = Saved(last_chunk, last_grad, hidden_grad.sums, hidden_grad.row_scale, head_grad.sums, predicted)
    return [*stats, chunk.stats], saved


def backward(
    backend: Backend, plan: Plan, stats: RowStats, saved: Saved, grad_outputs: Stats, factor: Tensor | float | None
) -> GradSums | None:
    """None if what the forward pass prepared does not fit `grad_outputs`."""
    if plan.only_logps and grad_outputs.others:
        return None
    if plan.store is Store.EXPONENTIALS and grad_outputs.entropy is not None:
        return None
    last, grad = plan.chunks[-1], saved.last_grad
    check = None
    if factor is None and plan.relies_on_prediction:
        if not plan.spec.may_wait:
            return None
        check = start_check(backend.inputs, stats, saved.predicted, grad_outputs, last)
    head_grad = HeadGrad(backend, plan.weight_sum_dtype, saved.head_sums)
    hidden_grad = HiddenGrad(backend, saved.hidden_sums, saved.row_scale)
    rows = backend.rows.at(last)
    if plan.only_logps:
        hidden_grad.scale_first(grad_outputs.logps[: last.start if saved.last_chunk else last.stop])
    if saved.last_chunk:
        hidden_grad = hidden_grad if last.start else HiddenGrad.empty(backend, last.stop)
        grad = chunk_gradient(backend, Chunk(rows, stats.at(last), saved.last_chunk), grad_outputs.at(last))
        hidden_grad.write(last, grad)
    elif grad:
        row_scale = hidden_grad.row_scale
        grad = grad.times(grad_outputs.logps[last]) if row_scale is None else grad._replace(row_scale=row_scale)

    if check and (factor := check()) is None:
        return None
    if factor is not None and last.start and not plan.only_logps:
        hidden_grad.scale_first(factor)
    if grad and last.start:
        head_grad.add(rows.hidden, grad, 1.0 if factor is None else factor)
    elif grad:
        head_grad.write_all(rows.hidden, grad)
    return GradSums(hidden_grad, head_grad)
