"""A caller's prediction of the gradient that the backward pass will bring, and the check of it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..utils.tuples import map_tensors
from .softmax import Stats

# The relative error that a prediction may leave, in units of the machine epsilon of the per-token gradients.
TOLERANCE = 16


@dataclass
class WarnOnce:
    """Tells the user, once, why a loss is slower than it could be."""

    advice: str
    warned: bool = False

    def warn(self) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(
                "fused_head is recomputing the logits, because it could not predict the gradient that reached it. "
                f"The result is right, but takes up to twice as long. {self.advice}",
                stacklevel=1,
            )


@dataclass(frozen=True, kw_only=True)
class GradPrediction:
    """Lets the forward pass accumulate gradients. A wrong prediction costs time, never a wrong result.

    predict: from a chunk and its statistics to their gradients, up to one factor for the whole call. The statistics
        may lack the divergence.
    cuts: the sorted rows, from 0 to n, at which a chunk may end; None for anywhere.
    other_grads: the outputs besides the log-probs that may have a gradient.
    zero_grad_rows: how many rows, at the end, will have no gradient at all. It needs `predict`.
    warning: what is given when the prediction fails.
    """

    predict: Callable[[slice, Stats], Stats] | None = None
    cuts: Sequence[int] | None = None
    other_grads: frozenset[str] = frozenset()
    zero_grad_rows: int = 0
    warning: WarnOnce | None = None

    def of_full_logps(self, truncated: Stats) -> "GradPrediction":
        """As a second, untruncated pass sees it: that pass's log-probs are the loss's `full_logps`."""
        if (predict := self.predict) is None:
            return GradPrediction()
        # The second pass keeps this function, which so must not keep the first one's graph.
        known = map_tensors(Tensor.detach, truncated)

        def predict_full(chunk: slice, full: Stats) -> Stats:
            found = predict(chunk, known.at(chunk)._replace(full_logps=full.logps)).full_logps
            return Stats(torch.zeros_like(full.logps) if found is None else found)

        return GradPrediction(predict=predict_full, cuts=self.cuts, warning=self.warning)


class Comparison:
    """The gradients that arrived beside their prediction. `scale` best takes the one to the other."""

    def __init__(self, chunks: Sequence[Stats], arrived: Stats) -> None:
        """Past the last of `chunks`, the prediction is 0."""
        like, limits = arrived.logps, torch.finfo(arrived.logps.dtype)
        lengths = [len(chunk.logps) for chunk in chunks]
        lengths.append(len(like) - sum(lengths))
        columns: tuple[list[Tensor], list[Tensor]] = [], []
        for *parts, actual in zip(*chunks, arrived, strict=True):
            if (example := next((each for each in (actual, *parts) if each is not None), None)) is None:
                continue
            zeros = like.new_zeros(len(like), *example.shape[1:])
            filled = [
                zeros[:size] if part is None else part for part, size in zip([*parts, None], lengths, strict=True)
            ]
            columns[0].append(torch.cat(filled))
            columns[1].append(zeros if actual is None else actual)
        # A row for each output, or for each column of one, with the log-probs first.
        predicted, actual = torch.column_stack(columns[0] + columns[1]).T.double().chunk(2)
        # Least squares, without the squares of small gradients, which underflow.
        weights = predicted / predicted.abs().max().clamp(min=limits.tiny)
        self.scale = ((weights * actual).sum() / (weights * predicted).sum().clamp(min=limits.tiny)).to(like.dtype)
        self._tolerance, self._size = TOLERANCE * limits.eps, actual.abs()
        self._excess = (actual - self.scale * predicted).abs().sub_(self._size, alpha=self._tolerance).sub_(limits.tiny)

    def every_row_agrees(self) -> Tensor:
        """Whether each gradient that arrived is within the tolerance of `scale` times its prediction."""
        return (self._excess <= 0).all()

    def excess_is_negligible(self, norms: Tensor) -> Tensor:
        """Whether all that lies beyond the tolerance, added up, is within it of the L2 norm of the whole gradient.

        A row whose terms cancel needs this. `norms` (k, n) says how far a unit gradient of each row's log-prob moves
        each of k results. The other outputs have no such measure, and must agree row by row.
        """
        whole = self._size[0] * norms
        largest = whole.amax(1, keepdim=True).clamp(min=torch.finfo(whole.dtype).tiny)
        excess = (self._excess[0].clamp(min=0) * norms / largest).sum(1)
        return (excess <= self._tolerance * (whole / largest).norm(dim=1)).all() & (self._excess[1:] <= 0).all()
