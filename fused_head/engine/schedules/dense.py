"""DENSE: three matmuls, because each chunk is differentiated while its logits are at hand.

1. The forward pass computes a chunk's softmax, asks the caller for a prediction of its outputs' gradients, and adds
   the chunk's parts of dX and dW to their sums. The next chunk overwrites it.
2. The last chunk is kept, and waits for the real gradient. So a call of one chunk predicts nothing.
3. The backward pass multiplies the sums by the factor from the prediction to the real gradient, and adds the last
   chunk. For a loss of ours that factor is the loss's own gradient. For any other it is fitted and checked, and if
   there is no such factor, the logits are computed again.

If only the log-probs have a gradient, a row of dX is that number times a fixed vector. So dX's matmul needs no
prediction, and keeps the GPU busy while the CPU makes one for dW.

A chunk may end inside a sequence whose gradient is known only up to a factor. Such chunks' parts of dW are added up
apart, and join the sum when their sequence ends and gives that factor.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...utils.tuples import map_tensors
from ..backends import Backend, Chunk, LogitsGrad, Stored
from ..chunks import chunk_gradient, forward_chunk
from ..plan import Plan
from ..prediction import Comparison, GradPrediction, fitted_factor, joined_predictions, read_later
from ..problem import Inputs, Store
from ..stats import RowStats, Stats, concatenated
from .gradients import GradSums, HeadGrad, HeadMatrices, HiddenGrad


class Saved(NamedTuple):
    last_chunk: Stored | None = None
    last_grad: LogitsGrad | None = None  # in its place, if dX is done: its gradient, for gradients of 1
    hidden_sums: Tensor | None = None
    row_scale: Tensor | None = None
    head_sums: HeadMatrices | None = None
    predicted: Stats | None = None


def forward(backend: Backend, plan: Plan, prediction: GradPrediction) -> tuple[list[RowStats], Saved]:
    buffer, last = backend.buffer(plan.size, backend.vocabulary), plan.chunks[-1]
    if len(plan.chunks) == 1 and not plan.only_logps:
        only = forward_chunk(backend, last, buffer)
        return [only.stats], Saved(only.stored)

    hidden_grad, head_grad = HiddenGrad.empty(backend, last.stop), HeadGrad(backend, plan.weight_sum_dtype)
    predictor, stats = _Predictor(backend, plan, prediction, head_grad), []
    # The last chunk's dX keeps the GPU busy: during any check of a prediction, and otherwise during the loss.
    predicts = last.start > 0 and (plan.spec.grads.head or not plan.only_logps)
    chunk: Chunk | None
    for rows in plan.chunks:
        # The earlier chunk's teacher and gradient must be freed first.
        chunk = grad = None
        chunk = forward_chunk(backend, rows, buffer, gradient_follows=rows != last and not prediction.reads_divergence)
        if rows == last and predicts:
            predictor.end_sequence(rows, chunk)
        elif plan.only_logps:
            grad = backend.differentiate_logps(chunk)
            hidden_grad.write(rows, grad)
            if predicts:
                predictor.add_to_head(rows, chunk, grad)
        else:
            grad = chunk_gradient(backend, chunk, predictor.predict(rows, chunk))
            hidden_grad.write(rows, grad)
            head_grad.add(chunk.rows.hidden, grad)
        stats.append(chunk.stats)

    assert chunk is not None
    return stats, Saved(
        last_chunk=chunk.stored if predicts else None,
        last_grad=grad if plan.spec.grads.head else None,
        hidden_sums=hidden_grad.sums,
        row_scale=hidden_grad.row_scale,
        head_sums=head_grad.sums,
        predicted=joined_predictions(predictor.predicted) if predictor.predicted else None,
    )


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
        check = _check(backend.inputs, stats, saved.predicted, grad_outputs, last)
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


class _Predictor:
    """Asks for each chunk's gradient, and keeps in `predicted` what the sums were made from."""

    def __init__(self, backend: Backend, plan: Plan, prediction: GradPrediction, head_grad: HeadGrad) -> None:
        self._plan, self._prediction, self._head_grad = plan, prediction, head_grad
        self.predicted: list[Stats] = []
        # Of the sequence that has not ended yet: its part of dW, its outputs, and their gradients up to a factor.
        self._apart = HeadGrad(backend, plan.weight_sum_dtype)
        self._outputs: list[Stats] = []
        self._unscaled: list[Tensor] = []

    def predict(self, rows: slice, chunk: Chunk) -> Stats:
        assert self._prediction.predict is not None
        self.predicted.append(self._prediction.predict(rows, self._outputs_of(chunk)))
        return self.predicted[-1]

    def add_to_head(self, rows: slice, chunk: Chunk, grad: LogitsGrad) -> None:
        """`grad` is that for log-probs whose gradients are all 1."""
        if rows.start in self._plan.unfinished:
            assert self._prediction.predict_unscaled is not None
            self._outputs.append(self._outputs_of(chunk))
            self._unscaled.append(self._prediction.predict_unscaled(rows, self._outputs[-1]).logps)
            self._apart.add(chunk.rows.hidden, grad.times(self._unscaled[-1]))
        elif (grad_logps := self.end_sequence(rows, chunk)) is not None:
            self.predicted.append(Stats(grad_logps))
            self._head_grad.add(chunk.rows.hidden, grad.times(grad_logps))
        else:
            self._head_grad.add(chunk.rows.hidden, grad.times(self.predict(rows, chunk).logps))

    def end_sequence(self, rows: slice, chunk: Chunk) -> Tensor | None:
        """Add any unfinished chunks to dW, and then return the prediction for `chunk`, in which their sequence ends."""
        if not self._unscaled:
            return None
        assert self._prediction.predict is not None
        unscaled = concatenated(*self._unscaled)
        outputs = map_tensors(concatenated, *self._outputs, self._outputs_of(chunk))
        predicted = self._prediction.predict(slice(rows.start - len(unscaled), rows.stop), outputs).logps
        factor = fitted_factor(unscaled.double(), predicted[: len(unscaled)]).to(unscaled.dtype)
        self._head_grad.add_sums(self._apart, factor)
        self.predicted.append(Stats(factor * unscaled))
        self._outputs, self._unscaled = [], []
        return predicted[len(unscaled) :]

    def _outputs_of(self, chunk: Chunk) -> Stats:
        return chunk.stats.outputs(chunk.rows.logit_multiplier, self._plan.spec.outputs).differentiable()


def _check(
    inputs: Inputs, stats: RowStats, predicted: Stats | None, arrived: Stats, last: slice
) -> Callable[[], float | None]:
    """Starts the check of all rows but the `last` chunk's. The result gives the sums' factor, or None if it fails."""
    arrived = arrived._replace(logps=stats.with_nans(arrived.logps))
    if predicted is None:
        any_skipped_row_has_one = read_later(arrived.at(slice(last.stop, None)).nonzero_rows().any())
        return lambda: None if any_skipped_row_has_one() else 1.0
    comparison = Comparison(predicted, arrived, unchecked=last)
    read = read_later(torch.stack([comparison.factor, comparison.every_row_agrees()]))

    def checked_factor() -> float | None:
        factor, agrees = read()
        if agrees:
            return factor
        lengths = inputs.hidden[:, -inputs.weight.shape[1] :].norm(dim=1)
        norms = torch.stack([inputs.logit_multiplier, inputs.logit_multiplier * lengths])
        return factor if comparison.excess_is_negligible(norms, (stats.truncated or stats.softmax).logps) else None

    return checked_factor
