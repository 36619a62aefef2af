"""What a schedule asks of a back end, and the values that pass between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...utils.tuples import map_tensors
from ..entries import Entries, Seed
from ..problem import Inputs, needs_copy
from ..row_stats import DivergenceSums, Picks, RowStats
from ..softmax import Softmax, Stats
from ..spec import Spec, Store

# From a chunk of the vocabulary, and a buffer with room for it, to those columns of a `ScoreGrad`'s matrix.
VocabChunkGrad = Callable[[slice, Tensor], Tensor]


class Rows(NamedTuple):
    """Live tokens: (n, H) hidden states, and each one's target and logit multiplier."""

    hidden: Tensor
    ids: Tensor
    multiplier: Tensor
    score_ids: Tensor | None = None
    teacher: "Rows | None" = None
    target: Tensor | None = None  # the target's score, if the back end finds that before the softmax

    def at(self, rows: slice) -> "Rows":
        if rows == slice(0, self.ids.shape[0]):
            return self
        return map_tensors(lambda each: each[rows], self)


@dataclass
class ChunkState:
    """A chunk's forward pass, with what the back end kept to differentiate it."""

    rows: Rows
    softmax: Softmax
    values: Tensor | None
    peaks: Tensor | None = None  # (tiles, n): the best score besides the target's in each tile of columns
    cutoff: Tensor | None = None  # under truncation, the lowest score that is kept
    truncated: Softmax | None = None
    picks: Picks | None = None
    teacher: "ChunkState | None" = None
    divergence: DivergenceSums | None = None

    @property
    def stats(self) -> RowStats:
        teacher = self.teacher.softmax if self.teacher else None
        return RowStats(self.softmax, self.truncated, self.picks, teacher, self.divergence)


class ScoreGrad(NamedTuple):
    """A gradient with respect to `hidden @ weight.T + bias`, as `row_scale[:, None] * matrix`."""

    matrix: Tensor
    row_scale: Tensor

    def times(self, factors: Tensor) -> "ScoreGrad":
        return ScoreGrad(self.matrix, self.row_scale * factors)


class Segments(NamedTuple):
    """Ranges of a list of weighted terms, in order from 0. The terms between and after them have a weight of 0."""

    starts: Tensor
    stops: Tensor
    longest: int  # about the most terms that one may have; only the speed depends on it


class ScorePair(NamedTuple):
    """A student's and a teacher's unrounded scores in the same `columns` columns, from which `ids` count.

    `table` has five rows for the student and five for the teacher: the logit multiplier, and the softmax's base, total,
    rest and log-prob. If untempered log-probs are wanted, their multiplier and base follow.
    """

    student: Tensor
    teacher: Tensor
    columns: int
    ids: Tensor
    table: Tensor


class Backend(ABC):
    """One pass's arithmetic on one head."""

    def __init__(self, inputs: Inputs, spec: Spec, store: Store) -> None:
        self.spec, self.store, self._inputs, self.multiplier = spec, store, inputs, inputs.logit_multiplier
        parameters = inputs.weight, inputs.frozen_weight, inputs.bias
        if any(each is not None and not each.untyped_storage().nbytes() for each in parameters):
            raise RuntimeError(
                "A head's weight or bias has been freed, as FSDP does outside that head's forward. For a sharded "
                "teacher, pass a copy of them, made inside its head_fn."
            )
        self.capped, self.softcap_scale = spec.softcap_scale is not None, spec.softcap_scale or 1.0
        self.weight = self._operand(*(each for each in (inputs.frozen_weight, inputs.weight) if each is not None))
        self.bias = None if inputs.bias is None else inputs.bias.to(spec.sum_dtype).contiguous()

    @cached_property
    def rows(self) -> Rows:
        inputs, teacher = self._inputs, self.teacher.rows if self.spec.teacher else None
        return Rows(self._operand(inputs.hidden), inputs.ids, inputs.logit_multiplier, inputs.score_ids, teacher)

    @cached_property
    def rows_to_score(self) -> Rows:
        """`rows` as `forward` needs them."""
        return self.rows._replace(teacher=self.teacher.rows_to_score) if self.spec.teacher else self.rows

    @property
    def seed(self) -> Tensor | None:
        return self._inputs.seed

    @cached_property
    def teacher(self) -> "Backend":
        assert self._inputs.teacher is not None and self.spec.teacher is not None
        return type(self)(self._inputs.teacher, self.spec.teacher.spec, Store.EXACT_SCORES)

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

    def _gathered(self, scores: Tensor, ids: Tensor) -> Tensor:
        columns = ids.clamp(0, len(self.weight) - 1)
        return scores.gather(1, columns).masked_fill_(columns != ids, 0)

    @abstractmethod
    def buffer(self, rows: int, columns: int) -> Tensor:
        """Room for that many scores."""

    @abstractmethod
    def forward(self, rows: Rows, keep: Tensor | None) -> ChunkState:
        """The rows' softmax. Their values are kept if there is a buffer in `keep`, or the store is EXACT_SCORES."""

    @abstractmethod
    def differentiate(self, state: ChunkState, grad_outputs: Stats, largest: Tensor | None = None) -> ScoreGrad:
        """The chunk's gradient, formed in its buffer. Its row scales leave room for entries of the size `largest`."""

    @abstractmethod
    def recompute(
        self, softmax: Softmax, grad_outputs: Stats, largest: Tensor | None = None
    ) -> tuple[Tensor, VocabChunkGrad]:
        """All rows' untruncated gradient: its row scales, and a way to form its matrix in chunks of the vocabulary."""

    @abstractmethod
    def scores(self, vocab_chunk: slice, buffer: Tensor) -> Tensor:
        """All rows' EXACT_SCORES in those columns."""

    @abstractmethod
    def scores_at(self, state: ChunkState, ids: Tensor) -> Tensor:
        """The chunk's scores at (n, K) ids, or 0 outside this rank's slice. The target's own may be missing."""

    @abstractmethod
    def logps_at(self, state: ChunkState, ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """From scores at (n, K) ids of the whole vocabulary: the `scores` and the `logps` of a `Picks`."""

    @abstractmethod
    def best_scores(self, state: ChunkState, count: int) -> tuple[Tensor, Tensor]:
        """Each row's highest EXACT_SCORES, in falling order, and their columns."""

    @abstractmethod
    def divergence(self, pair: ScorePair, weights: Tensor | None, sums: bool) -> tuple[Tensor, Tensor]:
        """One pass over the scores: for the (4, n) sums if `sums`, and for the gradient's matrix if `weights`.

        The sums, without the target, are of the divergence, its derivatives and the untempered exponentials; the last
        is the target's part of the divergence. The matrix takes the place of the student's scores. `weights` (5, n) are
        the factors on the divergence, the log-prob and the untempered exponentials, and the second and third sum.
        """

    @abstractmethod
    def draw(self, state: ChunkState, softmax: Softmax, cutoff: Tensor | None, seed: Seed, out: Entries) -> None:
        """Draw entries from the chunk's scores that reach `cutoff`, whose sums are `softmax`. The scores stay."""

    @abstractmethod
    def picked_scores(self, ids: Tensor) -> Tensor:
        """`hidden[i] @ weight[ids[i, k]]` in `sum_dtype`, reading only those rows of the weight."""

    @abstractmethod
    def weighted_rows(
        self, table: Tensor, ids: Tensor, weights: Tensor, segments: Segments, dtype: torch.dtype
    ) -> Tensor:
        """Row i is the sum of `weights[j] * table[ids[j]]` over the j of segment i, in a fixed order."""

    @staticmethod
    @abstractmethod
    def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
        """Write or add `a @ b` to `out`, which has `sum_dtype` or another dtype that `Spec.matmul_writes`."""

    @staticmethod
    @abstractmethod
    def scale(matrix: Tensor, factor: Tensor, out: Tensor) -> Tensor:
        """Write `matrix` times one factor, or one for each row, to the contiguous `out`, with one rounding."""
