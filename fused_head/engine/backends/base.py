"""What a schedule asks of a back end, and the values that pass between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import Inputs, needs_copy
from ..softmax import Softmax, Stats
from ..spec import Spec, Store

# From a chunk of the vocabulary, and a buffer with room for it, to those columns of a `ScoreGrad`'s matrix.
VocabChunkGrad = Callable[[slice, Tensor], Tensor]


class Rows(NamedTuple):
    """Live tokens: (n, H) hidden states, and each one's target and logit multiplier."""

    hidden: Tensor
    ids: Tensor
    multiplier: Tensor

    def at(self, rows: slice | Tensor) -> "Rows":
        return Rows(*(each[rows] for each in self))


@dataclass
class ChunkState:
    """A chunk's forward pass, with what the back end kept to differentiate it."""

    rows: Rows
    softmax: Softmax
    values: Tensor | None
    peaks: Tensor | None = None  # (tiles, n): the best score besides the target's in each tile of columns
    cutoff: Tensor | None = None  # under truncation, the lowest score that is kept
    truncated: Softmax | None = None


class ScoreGrad(NamedTuple):
    """A gradient with respect to `hidden @ weight.T + bias`, as `row_scale[:, None] * matrix`."""

    matrix: Tensor
    row_scale: Tensor

    def times(self, factors: Tensor) -> "ScoreGrad":
        return ScoreGrad(self.matrix, self.row_scale * factors)


class Backend(ABC):
    """One pass's arithmetic on one head."""

    def __init__(self, inputs: Inputs, spec: Spec, store: Store) -> None:
        self.spec, self.store = spec, store
        self.capped, self.softcap_scale = spec.softcap_scale is not None, spec.softcap_scale or 1.0
        self.rows = Rows(self._operand(inputs.hidden), inputs.ids, inputs.logit_multiplier)
        self.weight = self._operand(*(each for each in (inputs.frozen_weight, inputs.weight) if each is not None))
        self.bias = None if inputs.bias is None else inputs.bias.to(spec.sum_dtype).contiguous()

    def _operand(self, *parts: Tensor) -> Tensor:
        """`parts` side by side, as the matmuls need them."""
        first, widths, width = parts[0], [part.shape[1] for part in parts], self.spec.width
        if len(parts) == 1 and not needs_copy(first, self.spec.dtype):
            return first
        matrix = first.new_empty(len(first), width + -width % 8, dtype=self.spec.dtype)
        # The kernels read whole 16 bytes.
        for place, part in zip(matrix.split([*widths, -width % 8], 1), (*parts, 0), strict=True):
            place[:] = part
        return matrix[:, :width]

    @abstractmethod
    def buffer(self, rows: int, columns: int) -> Tensor:
        """Room for that many scores."""

    @abstractmethod
    def forward(self, rows: Rows, keep: Tensor | None) -> ChunkState:
        """The rows' softmax. With a buffer in `keep`, the chunk can be differentiated, once."""

    @abstractmethod
    def differentiate(self, state: ChunkState, grad_outputs: Stats) -> ScoreGrad:
        """The chunk's gradient, formed in its buffer."""

    @abstractmethod
    def recompute(self, softmax: Softmax, grad_outputs: Stats) -> tuple[Tensor, VocabChunkGrad]:
        """All rows' untruncated gradient: its row scales, and a way to form its matrix in chunks of the vocabulary."""

    @abstractmethod
    def picked_scores(self, ids: Tensor) -> Tensor:
        """`hidden[i] @ weight[ids[i, k]]` in `sum_dtype`, reading only those rows of the weight."""

    @abstractmethod
    def weighted_rows(self, table: Tensor, ids: Tensor, weights: Tensor, bounds: Tensor, dtype: torch.dtype) -> Tensor:
        """Row i is the sum of `weights[j] * table[ids[j]]` over `bounds[i] <= j < bounds[i + 1]`, in a fixed order."""

    @staticmethod
    @abstractmethod
    def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
        """Write or add `a @ b` to `out`, which has `sum_dtype` or another dtype that `Spec.matmul_writes`."""

    @staticmethod
    @abstractmethod
    def scale(matrix: Tensor, factor: Tensor, out: Tensor) -> Tensor:
        """Write `matrix` times one factor, or one for each row, to the contiguous `out`, with one rounding."""
