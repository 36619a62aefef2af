"""A caller's prediction of the gradient that the backward pass will bring, and how it is seen to hold."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..utils.tuples import map_tensors
from .stats import Stats

# The relative error that a prediction may leave, in units of the machine epsilon of the per-token gradients.
TOLERANCE = 16


@dataclass
class WarnOnce:
    """Tells the user, once, why a loss is slower than it could be."""

    advice: str
    warned: bool = False
    outputs_have_grads: bool = False  # whether the last backward pass of an `OwnLoss` brought any besides the loss's

    def warn(self) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(
                "fused_head is recomputing the logits, because it could not predict the gradient that reached it. "
                f"The result is right, but takes up to twice as long. {self.advice}",
                stacklevel=1,
            )


@dataclass
class OwnLoss:
    """Says that `predict` is the very gradient of a loss of ours, so that no check is needed.

    All that the user gets of the engine's outputs must then go through `loss` or `output`. These tie it to two scalars
    that the engine returns. The first one's gradient is the loss's, and the second has one only if an output does.

    An operator cannot call `predict`. It calls what `traced_gradient` gave that `name` to, with these `tensors`.
    """

    name: str | None = None
    tensors: Sequence[Tensor | None] = ()
    scalars: Sequence[Tensor] = ()  # none, if nothing was predicted

    def loss(self, loss: Tensor) -> Tensor:
        return _TiedToScalar.apply(loss, self.scalars[0]) if self.scalars else loss

    def output(self, values: Tensor) -> Tensor:
        return _TiedToScalar.apply(values, self.scalars[1]) if self.scalars else values


class _TiedToScalar(torch.autograd.Function):
    """`values`. The scalar's gradient is theirs if that is one number, and otherwise its size."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, scalar: Tensor) -> Tensor:
        return values.clone() if torch.compiler.is_compiling() else values.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        return grad_output, grad_output.abs().sum() if grad_output.dim() else grad_output


@dataclass(frozen=True, kw_only=True)
class GradPrediction:
    """Lets the forward pass accumulate gradients. A wrong prediction costs time, never a wrong result.

    predict: from a chunk and its statistics to their gradients, up to one factor for the whole call.
    predict_unscaled: the same for a part of one sequence, up to one factor for that sequence. With it, a chunk may end
        inside a sequence that `predict` needs whole.
    cuts: the sorted rows, from 0 to n, at which what `predict` gets may end; None for anywhere.
    other_grads: the outputs besides the log-probs that may have a gradient.
    reads_divergence: whether `predict` must be given the divergence, which may take one more pass over the chunk.
    zero_grad_rows: how many rows, at the end, will have no gradient at all. It needs `predict`.
    warning: what is given when the prediction fails.
    own_loss: given if the factor is 1, and the caller takes that loss itself.
    """

    predict: Callable[[slice, Stats], Stats] | None = None
    predict_unscaled: Callable[[slice, Stats], Stats] | None = None
    cuts: Sequence[int] | None = None
    other_grads: frozenset[str] = frozenset()
    reads_divergence: bool = False
    zero_grad_rows: int = 0
    warning: WarnOnce | None = None
    own_loss: OwnLoss | None = None

    def of_full_logps(self, truncated: Stats) -> "GradPrediction":
        """As a second, untruncated pass sees it: that pass's log-probs are the loss's `full_logps`."""
        if (predict := self.predict) is None:
            return GradPrediction()
        known = map_tensors(Tensor.detach, truncated)

        def predict_full(chunk: slice, full: Stats) -> Stats:
            gradient = predict(chunk, known.at(chunk)._replace(full_logps=full.logps)).full_logps
            return Stats(torch.zeros_like(full.logps) if gradient is None else gradient)

        return GradPrediction(predict=predict_full, cuts=self.cuts, warning=self.warning)


def joined_predictions(chunks: Sequence[Stats]) -> Stats:
    """An output may have a gradient in only some of the chunks."""

    def joined(parts: Sequence[Tensor | None]) -> Tensor | None:
        if (example := next((part for part in parts if part is not None), None)) is None:
            return None
        filled = [
            example.new_zeros(len(chunk.logps), *example.shape[1:]) if part is None else part
            for chunk, part in zip(chunks, parts, strict=True)
        ]
        return torch.cat(filled)

    return chunks[0] if len(chunks) == 1 else Stats._make(map(joined, zip(*chunks, strict=True)))


def fitted_factor(predicted: Tensor, actual: Tensor) -> Tensor:
    """The factor that best takes one to the other, by least squares, but without squares that would underflow."""
    tiny = torch.finfo(predicted.dtype).tiny
    weights = predicted / predicted.abs().max().clamp(min=tiny)
    return (weights * actual).sum() / (weights * predicted).sum().clamp(min=tiny)


class Comparison:
    """The gradients that arrived beside their prediction. `factor` best takes the one to the other.

    `predicted` covers the first rows. The rows of `unchecked` needed no prediction, and that of all others is 0.
    """

    def __init__(self, predicted: Stats, arrived: Stats, unchecked: slice) -> None:
        count, limits = len(arrived.logps), torch.finfo(arrived.logps.dtype)
        expected_columns: list[Tensor] = []
        actual_columns: list[Tensor] = []
        self._unbounded: list[int] = []
        for name, expected, actual in zip(Stats._fields, predicted, arrived, strict=True):
            if (example := actual if expected is None else expected) is None:
                continue
            if name in ("entropy", "divergence"):
                self._unbounded.append(sum(columns.numel() // count for columns in actual_columns))
            zeros = example.new_zeros(count, *example.shape[1:])
            expected_columns.append(zeros if expected is None else torch.cat([expected, zeros[len(expected) :]]))
            actual_columns.append(zeros if actual is None else actual)
        # A row for each output, or for each column of one, with the log-probs first.
        expected, actual = torch.column_stack(expected_columns + actual_columns).T.double().chunk(2)
        self.factor = fitted_factor(expected, actual)
        self._tolerance, self._size = TOLERANCE * limits.eps, actual.abs()
        errors = torch.addcmul(actual, expected, self.factor, value=-1).abs_()
        self._excess = errors.sub_(self._size, alpha=self._tolerance).sub_(limits.tiny)
        self._excess[:, unchecked] = 0

    def every_row_agrees(self) -> Tensor:
        """Whether each gradient that arrived is within the tolerance of `factor` times its prediction."""
        return (self._excess <= 0).all()

    def excess_is_negligible(self, norms: Tensor, logps: Tensor) -> Tensor:
        """Whether all that lies beyond the tolerance, added up, is within it of the L2 norm of the log-probs' part.

        A row whose terms cancel needs this. `norms` (k, n) says how far a unit gradient of a row's logits moves each of
        k results. That of a log-prob is about 1 - p such units, and that of most other outputs at most about 1. The
        entropy and the divergence have no such bound, and must agree row by row.
        """
        excess, units = self._excess.clamp(min=0), -logps.double().expm1()
        whole = self._size[0] * units * norms
        largest = whole.amax(1, keepdim=True).clamp(min=torch.finfo(whole.dtype).tiny)
        total = ((excess[0] * units + excess[1:].sum(0)) * norms / largest).sum(1)
        return (total <= self._tolerance * (whole / largest).norm(dim=1)).all() & ~excess[self._unbounded].any()


def read_later(values: Tensor) -> Callable[[], Any]:
    """A way to read `values` as Python's that does not wait for what is launched in the meantime."""
    if not values.is_cuda:
        return values.tolist
    copy = values.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()

    def read() -> Any:
        copied.synchronize()
        return copy.tolist()

    return read
