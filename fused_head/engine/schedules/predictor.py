"""The dense schedule's use of a prediction: asking for each chunk's, and checking them all in the backward pass.

A chunk may end inside a sequence whose gradient is known only up to a factor. Such chunks' parts of dW are added up
apart, and join the sum when their sequence ends and gives that factor.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ...utils.tuples import map_tensors
from ..backends import Backend, Chunk, LogitsGrad
from ..plan import Plan
from ..prediction import Comparison, GradPrediction, fitted_factor, read_later
from ..problem import Inputs
from ..stats import RowStats, Stats, concatenated
from .gradients import HeadGrad


class Predictor:
    """Asks for each chunk's gradient, and keeps in `predicted` what the sums were made from."""

    def __init__(self, backend: Backend, plan: Plan, prediction: GradPrediction, head_grad: HeadGrad) -> None:
        self._plan, self._prediction, self._head_grad = plan, prediction, head_grad
        self.predicted: list[Stats] = []
        # Of the sequence that has not ended yet: its part of dW, its outputs, and their gradients up to a factor.
        self._apart = HeadGrad(backend, plan.weight_sum_dtype)
        self._outputs: list[Stats] = []
        self._unscaled: list[Tensor] = []

    @property
    def is_inside_sequence(self) -> bool:
        return bool(self._unscaled)

    def predict(self, rows: slice, chunk: Chunk) -> Stats:
        assert self._prediction.predict is not None
        self.predicted.append(self._prediction.predict(rows, self._outputs_of(chunk)))
        return self.predicted[-1]

    def add_to_head(self, rows: slice, chunk: Chunk, grad: LogitsGrad) -> None:
        """`grad` is that for log-probs whose gradients are all 1."""
        if not self._plan.spec.grads.head:
            return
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
        if not self.is_inside_sequence:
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


def start_check(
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
