"""A caller's forecast of the slopes that the backward pass will bring, and the check of it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from .softmax import Stats

# How far a slope may lie from its forecast, in units of rounding of the terms that were summed to make it.
ROUNDINGS = 16


@dataclass
class Notice:
    """Tells the user, once, why a loss is slower than it could be."""

    advice: str
    given: bool = False

    def give(self) -> None:
        if not self.given:
            self.given = True
            warnings.warn(
                "fused_head is recomputing the logits, because it could not forecast the gradient that reached it. "
                f"The result is right, but takes up to twice as long. {self.advice}",
                stacklevel=1,
            )


@dataclass(frozen=True)
class Forecast:
    """Lets the forward pass accumulate gradients. A wrong forecast costs time, never a wrong result.

    slopes: from a chunk and all rows' statistics (0 past the chunk) to the chunk's slopes; None if there is none.
    cuts: the sorted rows, from 0 to n, at which a chunk may end; None for anywhere.
    logps_only: whether the log-probs alone will have slopes, which spares a pass over each chunk.
    idle: how many rows, at the end, will have no slope at all.
    terms: from all rows' statistics to the summed magnitudes of the terms of each log-prob's slope, which may cancel.
    notice: what is given when the forecast misses.
    """

    slopes: Callable[[slice, Stats], Stats] | None = None
    cuts: Sequence[int] | None = None
    logps_only: bool = True
    idle: int = 0
    terms: Callable[[Stats], Tensor] | None = None
    notice: Notice | None = None


class Comparison:
    """The slopes that arrived beside their forecast. `factor` is the scalar that best takes the one to the other."""

    def __init__(self, chunks: Sequence[Stats], actual: Stats) -> None:
        """Past the last of `chunks`, the forecast is 0."""
        self._zero = torch.zeros_like(actual.logps)
        idle = self._zero[sum(len(chunk.logps) for chunk in chunks) :]
        forecast = [None if parts[0] is None else torch.cat([*parts, idle]) for parts in zip(*chunks, strict=True)]
        self._used = [a is not None or b is not None for a, b in zip(forecast, actual, strict=True)]
        expected, found = self._table(forecast), self._table(actual)
        self._size, tiny = expected.abs(), torch.finfo(expected.dtype).tiny
        # Least squares, without the squares of small slopes, which underflow.
        weights = expected / self._size.max().clamp(min=tiny)
        self._factor = (weights * found).sum() / (weights * expected).sum().clamp(min=tiny)
        self._residual = (found - self._factor * expected).abs()
        self.factor = self._factor.to(self._zero.dtype)

    def agrees(self, terms: Tensor | None = None) -> Tensor:
        """Whether every row is `factor` times its forecast, to rounding. Zero agrees with zero."""
        size = self._size if terms is None else self._size + self._table((terms, None, terms))
        limits = torch.finfo(self._zero.dtype)
        return (self._residual <= ROUNDINGS * limits.eps * self._factor.abs() * size + limits.tiny).all()

    def _table(self, slopes: Sequence[Tensor | None]) -> Tensor:
        rows = [self._zero if each is None else each for each in compress(slopes, self._used)]
        return torch.stack(rows).double()
