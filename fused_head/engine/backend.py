"""What a schedule asks of a back end, and the values that pass between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .problem import Inputs, Setup
from .softmax import Softmax, Stats

# From a slab of the vocabulary, and a workspace with room for it, to that part of a gradient's matrix.
SlabGradient = Callable[[slice, Tensor], Tensor]


class Rows(NamedTuple):
    """Live tokens: (n, H) hidden states, and each one's target and gain."""

    hidden: Tensor
    ids: Tensor
    gain: Tensor

    def at(self, rows: slice | Tensor) -> "Rows":
        return Rows(*(each[rows] for each in self))


@dataclass
class Block:
    """A chunk's forward pass, with what the back end kept to differentiate it."""

    rows: Rows
    softmax: Softmax
    values: Tensor | None
    peaks: Tensor | None = None  # (tiles, n): the best score besides the target's in each tile of columns
    cutoff: Tensor | None = None  # under truncation, the lowest score that is kept
    truncated: Softmax | None = None


class Factored(NamedTuple):
    """A gradient with respect to `hidden @ weight.T + bias`, as `unit[:, None] * matrix`."""

    matrix: Tensor
    unit: Tensor


class Backend(ABC):
    """One pass's arithmetic on one head. `logps_only` promises that no other output will have a slope."""

    # Whether a score has the same bits in a matmul of any shape, and so fits a softmax that was found earlier.
    repeatable: ClassVar[bool]

    def __init__(self, inputs: Inputs, setup: Setup, logps_only: bool) -> None:
        self.dtype, self.truncation, self.shard = setup.dtype, setup.truncation, setup.shard
        self.sum_dtype = inputs.gain.dtype
        self.capped, self.steepness = setup.steepness is not None, setup.steepness or 1.0
        # Whether what a block keeps can serve no slope but the log-probs'.
        self.logps_only = logps_only and self._can_keep_less()
        self.rows = Rows(self.operand(inputs.hidden), inputs.ids, inputs.gain)
        self.weight = self.operand(*([] if inputs.frozen is None else [inputs.frozen]), inputs.weight)
        self.trained = inputs.weight.shape[1]  # how many of its last columns may get a gradient
        self.bias = None if inputs.bias is None else inputs.bias.to(self.sum_dtype).contiguous()

    def operand(self, *parts: Tensor) -> Tensor:
        """`parts` side by side in `dtype`. Tensor descriptors and fast matmuls need rows that start on 16 bytes."""
        first, widths = parts[0], [part.shape[1] for part in parts]
        width = sum(widths)
        aligned = first.stride() == (width, 1) and width % 8 == 0 and first.data_ptr() % 16 == 0
        if len(parts) == 1 and first.dtype == self.dtype and aligned:
            return first
        matrix = first.new_empty(len(first), width + -width % 8, dtype=self.dtype)
        # The kernels read whole 16 bytes.
        for place, part in zip(matrix.split([*widths, -width % 8], 1), (*parts, 0), strict=True):
            place[:] = part
        return matrix[:, :width]

    def _can_keep_less(self) -> bool:
        return False

    @property
    @abstractmethod
    def matrix_dtype(self) -> torch.dtype:
        """The dtype of a `Factored` matrix."""

    @property
    @abstractmethod
    def chunk_rows(self) -> int:
        """How many rows a chunk has by default."""

    def spared_rows(self, dtype: torch.dtype | None) -> int:
        """A call's only chunk writes dW in `dtype` with no float32 sums: how many rows their room would hold."""
        return 0

    @abstractmethod
    def footprint(self, rows: int, columns: int, keep: bool) -> int:
        """A bound on the bytes that work on that many scores takes, with or without a workspace to keep them in."""

    def picking_footprint(self, size: int) -> int:
        """The same for `picked_scores` and `weighted_rows`, with `size` ids for each row."""
        return 0

    @abstractmethod
    def workspace(self, rows: int, columns: int) -> Tensor:
        """Room for that many scores."""

    @abstractmethod
    def forward(self, rows: Rows, keep: Tensor | None) -> Block:
        """The rows' softmax. With a workspace in `keep`, the block can be differentiated, once."""

    @abstractmethod
    def differentiate(self, block: Block, slopes: Stats) -> Factored:
        """The block's gradient, formed in its workspace."""

    @abstractmethod
    def recompute(self, rows: Rows, softmax: Softmax, slopes: Stats) -> tuple[Tensor, SlabGradient]:
        """The untruncated gradient's unit, and a way to form its matrix a slab at a time."""

    @abstractmethod
    def picked_scores(self, ids: Tensor) -> Tensor:
        """`hidden[i] @ weight[ids[i, k]]` in `sum_dtype`, reading only those rows of the weight."""

    @abstractmethod
    def weighted_rows(self, table: Tensor, ids: Tensor, weights: Tensor, bounds: Tensor, dtype: torch.dtype) -> Tensor:
        """Row i is the sum of `weights[j] * table[ids[j]]` over `bounds[i] <= j < bounds[i + 1]`, in a fixed order."""

    @staticmethod
    @abstractmethod
    def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
        """Write or add `a @ b` to `out`, which has `sum_dtype` or a dtype that `rounds_to` allows."""

    @staticmethod
    def rounds_to(matrix_dtype: torch.dtype, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether a matmul can write a finished gradient in `dtype`."""
        return dtype == torch.promote_types(matrix_dtype, torch.float32)

    @staticmethod
    @abstractmethod
    def scale(matrix: Tensor, factor: Tensor, out: Tensor) -> Tensor:
        """Write `matrix` times one factor, or one for each row, to the contiguous `out`, with one rounding."""
