"""What a schedule asks of a back end, and the values that pass between them.

A back end works on *scores* z: the matmul's result plus the bias, or, under a soft cap, the tanh of that.
A row's logits are `gain * z`, so the logit scale, the cap's height and the temperature cost nothing per element.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .head import Head


class Stats(NamedTuple):
    """The differentiable per-row outputs, or a loss's slopes with respect to them (None for no slope)."""

    logps: Tensor
    entropy: Tensor | None = None
    full_logps: Tensor | None = None

    def at(self, rows: slice) -> "Stats":
        return Stats(self.logps[rows], *(None if each is None else each[rows] for each in self[1:]))


class Rows(NamedTuple):
    """Live tokens: (n, H) hidden states, and each one's target and gain."""

    hidden: Tensor
    ids: Tensor
    gain: Tensor

    def at(self, rows: slice) -> "Rows":
        return Rows(*(each[rows] for each in self))


class Softmax(NamedTuple):
    """Each row's softmax, in terms of u = gain * (z - base)."""

    target: Tensor  # the target's score
    base: Tensor  # the target's score too, unless exp(u) could then overflow
    rest: Tensor  # the sum of exp(u) over all but the target: leaving it out keeps 1 - p exact as p nears 1
    total: Tensor  # the same with the target
    mean: Tensor  # the mean of u under the softmax
    logps: Tensor
    entropy: Tensor


class Truncation(NamedTuple):
    top_k: int | None
    top_p: float | None


@dataclass
class Block:
    """A chunk's forward pass, with what the back end kept to differentiate it."""

    rows: Rows
    softmax: Softmax
    values: Tensor | None
    peaks: Tensor | None = None  # (tiles, n): the best score besides the target's in each tile of columns
    cutoff: Tensor | None = None  # under truncation, the lowest score that is kept
    truncated: Softmax | None = None

    def stats(self) -> Stats:
        if self.truncated is None:
            return Stats(self.softmax.logps, self.softmax.entropy)
        return Stats(self.truncated.logps, self.truncated.entropy, self.softmax.logps)


class Factored(NamedTuple):
    """A gradient with respect to `hidden @ weight.T + bias`, as `unit[:, None] * matrix`."""

    matrix: Tensor
    unit: Tensor


class Coefficients(NamedTuple):
    """The gradient with respect to z: `exp(u) * (everywhere + kept * (inside + tilt * u))`, and `target` there."""

    everywhere: Tensor
    inside: Tensor
    tilt: Tensor
    target: Tensor


def coefficients(gain: Tensor, full: Softmax, truncated: Softmax | None, slopes: Stats) -> Coefficients:
    softmax = truncated or full
    inside = -slopes.logps / softmax.total
    target = -inside * softmax.rest
    everywhere = tilt = torch.zeros_like(inside)
    if slopes.entropy is not None:
        tilt = -slopes.entropy / softmax.total
        inside = inside - tilt * softmax.mean
        u = (gain * (softmax.target - softmax.base)).clamp(min=-1e30)
        target = target + tilt * u.exp() * (u - softmax.mean)
    if slopes.full_logps is not None:
        everywhere = -slopes.full_logps / full.total
        target = target - everywhere * full.rest
    return Coefficients(*torch.stack([everywhere, inside, tilt, target]) * gain)


class Backend(ABC):
    """One call's arithmetic on one head.

    `dtype` is what the inputs are rounded to. `logps_only` promises that no other output will have a slope.
    """

    def __init__(self, head: Head, dtype: torch.dtype, truncation: Truncation | None, logps_only: bool) -> None:
        self.dtype, self.truncation = dtype, truncation
        self._logps_only = logps_only
        self.sum_dtype = torch.promote_types(dtype, torch.float32)
        self.weight = self.operand(head.weight)
        self.bias = None if head.bias is None else head.bias.to(self.sum_dtype).contiguous()
        self.capped = head.softcap is not None
        self.height = head.softcap or head.logit_scale
        self.steepness = head.logit_scale / self.height

    def rows(self, hidden: Tensor, ids: Tensor, temperature: Tensor) -> Rows:
        return Rows(self.operand(hidden), ids.contiguous(), self.height / temperature.to(self.sum_dtype))

    @property
    def logps_only(self) -> bool:
        """Whether what a block keeps can serve no slope but the log-probs'."""
        return False

    @abstractmethod
    def operand(self, matrix: Tensor) -> Tensor:
        """`matrix` in `dtype`, laid out as this back end's matmuls need it."""

    @abstractmethod
    def workspace(self, rows: int, columns: int) -> Tensor:
        """Room for that many logits."""

    @abstractmethod
    def forward(self, rows: Rows, keep: Tensor | None) -> Block:
        """The rows' softmax. With a workspace in `keep`, the block can be differentiated, once."""

    @abstractmethod
    def differentiate(self, block: Block, slopes: Stats) -> Factored:
        """The block's gradient, formed in its workspace."""

    @abstractmethod
    def recompute(
        self, rows: Rows, softmax: Softmax, slopes: Stats, slabs: Sequence[slice]
    ) -> tuple[Tensor, Iterator[Tensor]]:
        """The untruncated gradient's unit, and its matrix for each slab of the vocabulary in turn."""

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
        """Write or add `a @ b` to `out`, which has `sum_dtype`."""

    @abstractmethod
    def picked_scores(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """`hidden[i] @ weight[ids[i, k]]` in `sum_dtype`, reading only those rows of the weight."""

    @abstractmethod
    def weighted_rows(self, table: Tensor, ids: Tensor, weights: Tensor, bounds: Tensor, dtype: torch.dtype) -> Tensor:
        """Row i is the sum of `weights[j] * table[ids[j]]` over `bounds[i] <= j < bounds[i + 1]`, in a fixed order."""

    @staticmethod
    @abstractmethod
    def scaled(matrix: Tensor, scale: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """`matrix` times one scale, or one for each row, rounded once to `dtype`."""

    @property
    @abstractmethod
    def matrix_dtype(self) -> torch.dtype:
        """The dtype of a `Factored` matrix."""

    @property
    @abstractmethod
    def chunk_rows(self) -> int:
        """How many rows a chunk has by default."""
