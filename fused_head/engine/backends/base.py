"""What a schedule asks of a back end, the values that pass between them, and what both back ends do alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..devices import slices
from ..entries import Entries, Seed
from ..memory import FLOAT32_DEPTH
from ..problem import Inputs, Spec, Store, needs_copy
from ..stats import Coefficients, RowStats, Softmax, Stats

# From a chunk of the vocabulary, and a buffer with room for it, to those columns of a `LogitsGrad`'s matrix.
VocabChunkGrad = Callable[[slice, Tensor], Tensor]


class Stored(NamedTuple):
    """What a back end keeps of a chunk's logits to differentiate it."""

    values: Tensor  # as the `Store` says, in padded rows
    maxima: Tensor | None = None  # (tiles, n): the largest logit besides the target's in each tile of columns
    cutoff: Tensor | None = None  # under truncation, the lowest logit that is kept
    teacher_logits: Tensor | None = None


@dataclass
class Chunk:
    rows: Inputs
    stats: RowStats
    stored: Stored  # whose `values` are None if the chunk was given no buffer, unless they are EXACT_LOGITS
    tile_sums: Tensor | None = None  # (fields, tiles, n): a table of `TileSums`


class LogitsGrad(NamedTuple):
    """A gradient with respect to `hidden @ weight.T + bias`, as `row_scale[:, None] * matrix`."""

    matrix: Tensor
    row_scale: Tensor

    def times(self, factors: Tensor) -> "LogitsGrad":
        return LogitsGrad(self.matrix, self.row_scale * factors)

    def plus(self, other: "LogitsGrad") -> "LogitsGrad":
        """In place. Both have positive scales, whose sum is the result's, so that float16 cannot overflow."""
        total = self.row_scale + other.row_scale
        own, others = ((scale / total).nan_to_num(0)[:, None] for scale in (self.row_scale, other.row_scale))
        return LogitsGrad(self.matrix.mul_(own).addcmul_(other.matrix, others), total)


class Segments(NamedTuple):
    """Ranges of a list of weighted terms, in order from 0. The terms between and after them have a weight of 0."""

    starts: Tensor
    stops: Tensor
    longest: int  # about the most terms that one may have; only the speed depends on it


class LogitsPair(NamedTuple):
    """A student's and a teacher's unrounded logits in the same `columns` columns, from which `ids` count."""

    student: Tensor
    teacher: Tensor
    columns: int
    ids: Tensor
    table: Tensor  # a row for each field of `DivergenceRow`


class Backend(ABC):
    """One pass's arithmetic on one head. It copies an input only when that is first needed."""

    def __init__(self, inputs: Inputs, spec: Spec, store: Store) -> None:
        self.inputs, self.spec, self.store, self.vocabulary = inputs, spec, store, inputs.weight.shape[0]
        self.capped, self.softcap_scale = spec.softcap_scale is not None, spec.softcap_scale or 1.0

    @cached_property
    def weight(self) -> Tensor:
        """The first matmul's. A float32 weight's two halves lie side by side, the small one first."""
        inputs = self.inputs
        parts = [part for part in (inputs.frozen_weight, inputs.weight) if part is not None]
        if any(tensor is not None and not tensor.untyped_storage().nbytes() for tensor in (*parts, inputs.bias)):
            raise RuntimeError(
                "A head's weight or bias has been freed, as FSDP does outside that head's forward. For a sharded "
                "teacher, return the head from its head_fn, and call that model under torch.no_grad()."
            )
        return self._operand(parts, self._split)

    @cached_property
    def weight_for_gradient(self) -> Tensor:
        """Of a split weight, dX needs only the large half."""
        return self.weight[:, -self.spec.width :] if self.spec.split_weight else self.weight

    @cached_property
    def bias(self) -> Tensor | None:
        return None if self.inputs.bias is None else self.inputs.bias.to(self.spec.sum_dtype).contiguous()

    @cached_property
    def mean_row(self) -> Tensor:
        assert self.inputs.class_weights is not None
        return weighted_sum(self.inputs.class_weights, self.weight)

    @cached_property
    def rows(self) -> Inputs:
        """`inputs`, with the hidden states as the first matmul needs them."""
        hidden = self._operand([self.inputs.hidden], _twice)
        return self.inputs if hidden is self.inputs.hidden else self.inputs._replace(hidden=hidden)

    @cached_property
    def rows_for_forward(self) -> Inputs:
        rows = self._with_target_logits(self.rows)
        return rows._replace(teacher=self.teacher.rows_for_forward) if self.spec.teacher else rows

    @cached_property
    def teacher(self) -> "Backend":
        from . import backend_for

        assert self.inputs.teacher is not None and self.spec.teacher is not None
        return backend_for(self.inputs.teacher, self.spec.teacher, Store.EXACT_LOGITS)

    @property
    def hidden_grad_dtype(self) -> torch.dtype | None:
        """The gradient of `mean_logits` cancels whatever the weight's rows share, so dX is rounded only after it."""
        return self.spec.sum_dtype if "mean_logits" in self.spec.outputs else self.spec.grads.hidden

    def buffer(self, rows: int, columns: int) -> Tensor:
        """Room for that many logits."""
        return self.inputs.ids.new_empty(rows, self.spec.padded(columns), dtype=self.spec.stored_dtype(self.store))

    def differentiate(self, chunk: Chunk, grad_outputs: Stats, largest: Tensor | None = None) -> LogitsGrad:
        """The chunk's gradient, formed in its buffer. Its row scales leave room for entries of the size `largest`."""
        coefficients, row_scale = self._coefficients(chunk.rows, chunk.stats, grad_outputs, largest)
        return LogitsGrad(self._to_gradient(chunk, self.vocabulary, coefficients), row_scale)

    def differentiate_logps(self, chunk: Chunk, grad_logps: Tensor | None = None) -> LogitsGrad:
        """The same where only the log-probs have gradients, which are all 1 by default."""
        return self.differentiate(
            chunk, Stats(torch.ones_like(chunk.rows.logit_multiplier) if grad_logps is None else grad_logps)
        )

    def gradient_by_vocab(
        self, stats: RowStats, grad_outputs: Stats, largest: Tensor | None = None
    ) -> tuple[Tensor, VocabChunkGrad]:
        """All rows' untruncated gradient: its row scales, and a way to form its matrix in chunks of the vocabulary."""
        coefficients, row_scale = self._coefficients(self.rows, stats, grad_outputs, largest)

        def matrix(columns: slice, buffer: Tensor) -> Tensor:
            rows = self.rows._replace(ids=self.rows.ids - columns.start)
            if rows.class_weights is not None:
                rows = rows._replace(class_weights=rows.class_weights[columns])
            chunk = Chunk(rows, stats, self.store_columns(columns, stats.softmax.base, buffer))
            return self._to_gradient(chunk, columns.stop - columns.start, coefficients)

        return row_scale, matrix

    def logits_at(self, chunk: Chunk, ids: Tensor) -> Tensor:
        """The chunk's logits at (n, K) ids, or 0 outside this rank's slice. The target's own may be missing."""
        columns = ids.clamp(0, self.vocabulary - 1)
        return chunk.stored.values.gather(1, columns).masked_fill_(columns != ids, 0)

    def _operand(self, parts: list[Tensor], split: Callable[[Tensor, Tensor, Tensor], None]) -> Tensor:
        """`parts` side by side, as the first matmul needs them. `split` fills both halves from a part."""
        spec, first = self.spec, parts[0]
        if len(parts) == 1 and not spec.split_weight and not needs_copy(first, spec.dtype):
            return first
        # The kernels read whole 16 bytes.
        padding = -spec.width % 8
        halves = first.new_empty(len(first), 1 + spec.split_weight, spec.width + padding, dtype=spec.dtype)
        *places, unused = halves.split([*(part.shape[1] for part in parts), padding], 2)
        unused.zero_()
        for place, part in zip(places, parts, strict=True):
            if spec.split_weight:
                split(part, *place.unbind(1))
            else:
                place[:, 0] = part
        matrix = halves.flatten(1)
        return matrix[:, : matrix.shape[1] - padding]

    def _coefficients(
        self, rows: Inputs, stats: RowStats, grad_outputs: Stats, largest: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """What `_to_gradient` needs for each row, and the row scales of its result."""
        softmax, multiplier = stats.softmax, rows.logit_multiplier
        tanh_grad = 1 - softmax.target.square() if self.capped else None
        if self.store is Store.EXPONENTIALS:
            factor, target = grad_outputs.logps * multiplier, None
            if grad_outputs.logsumexp is not None:
                on_softmax = grad_outputs.logsumexp * multiplier
                target = torch.addcmul(on_softmax * softmax.logps.exp(), factor, softmax.rest / softmax.total)
                factor, largest = factor - on_softmax, target.abs()
            if largest is not None:
                # Entries are divided by it, so it may not be 0. This much is lost in their float32 rounding.
                least = largest * 2**-26
                factor = torch.where(factor.abs() < least, least, factor)
            row_scale = factor / softmax.total * -self.softcap_scale
            own = softmax.rest if target is None else (target / factor).masked_fill_(factor == 0, 0).mul_(softmax.total)
            return own if tanh_grad is None else own * tanh_grad, row_scale
        parts = Coefficients.of(multiplier, softmax, stats.truncated, grad_outputs)
        table = torch.stack(parts if tanh_grad is None else parts._replace(target=parts.target * tanh_grad))
        if self.spec.matrix_dtype != torch.float16:
            return table, torch.full_like(multiplier, self.softcap_scale)
        # No entry exceeds size * rest, which could underflow. The terms' mean |u| is at most |log(rest)| + log(V).
        rest = softmax.rest.clamp(min=1e-20)
        size = parts.full.abs() + parts.kept.abs() + parts.entropy.abs() * (rest.log().abs() + 16)
        size = size.clamp(min=torch.finfo(size.dtype).tiny)
        if self.spec.has_dense_mean and rows.class_weights is not None:
            size = size + parts.mean.abs() * rows.class_weights.abs().max().clamp(min=1e-30) / rest
        size = torch.maximum(size, (parts.target.abs() if largest is None else largest) / rest)
        return table / size * (2**15 / rest), size * rest * (self.softcap_scale / 2**15)

    def _with_target_logits(self, rows: Inputs) -> Inputs:
        return rows

    @abstractmethod
    def _split(self, weight: Tensor, low: Tensor, high: Tensor) -> None:
        """Write `weight` rounded to bf16, and what that leaves of it."""

    @abstractmethod
    def _to_gradient(self, chunk: Chunk, columns: int, coefficients: Tensor) -> Tensor:
        """The matrix of the gradient. `coefficients` is the target's entry negated, or a table of `Coefficients`."""

    @abstractmethod
    def forward(self, rows: Inputs, buffer: Tensor | None) -> Chunk:
        """The rows' softmax. Their logits are stored if there is a `buffer`, or the store is EXACT_LOGITS."""

    @abstractmethod
    def store_columns(self, columns: slice, base: Tensor, buffer: Tensor) -> Stored:
        """All rows' logits in a chunk of the vocabulary, whose softmax is known to have that `base`."""

    @abstractmethod
    def softmax_without(self, chunk: Chunk, ids: Tensor) -> Softmax:
        """Drop the (n, K) `ids` from the chunk's EXACT_LOGITS. The softmax of the rest has a target of -inf."""

    @abstractmethod
    def logps_at(self, chunk: Chunk, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """From logits at (n, K) ids of the whole vocabulary: the `logits` and the `logps` of a `Picks`."""

    @abstractmethod
    def top_logits(self, chunk: Chunk, count: int) -> tuple[Tensor, Tensor]:
        """Each row's highest EXACT_LOGITS, in falling order, and their columns."""

    @abstractmethod
    def divergence(self, pair: LogitsPair, coefficients: Tensor | None, with_sums: bool) -> tuple[Tensor, Tensor]:
        """One pass over the logits, for a table of `DivergenceSums` or the gradient's matrix, or both.

        The matrix needs a table of `DivergenceCoefficients`, and may take the place of the student's logits.
        """

    @abstractmethod
    def draw(self, chunk: Chunk, softmax: Softmax, cutoff: Tensor | None, seed: Seed, out: Entries) -> None:
        """Draw entries from the chunk's logits that reach `cutoff`, whose sums are `softmax`. The logits stay."""

    @abstractmethod
    def picked_products(self, ids: Tensor) -> Tensor:
        """`hidden[i] @ weight[ids[i, k]]` in `sum_dtype`, reading only those rows of the weight."""

    @abstractmethod
    def weighted_rows(
        self, table: Tensor, ids: Tensor, weights: Tensor, segments: Segments, dtype: torch.dtype
    ) -> Tensor:
        """Row i is the sum of `weights[j] * table[ids[j]]` over the j of segment i, in a fixed order."""

    @abstractmethod
    def scale(self, matrix: Tensor, factor: Tensor, out: Tensor, add: bool = False) -> Tensor:
        """Write or add `matrix` times one factor, or one for each row, to the contiguous `out`, with one rounding."""


def _twice(hidden: Tensor, first: Tensor, second: Tensor) -> None:
    first.copy_(hidden)
    second.copy_(hidden)


def matmul(a: Tensor, b: Tensor, out: Tensor, beta: float = 0.0) -> None:
    """`out = a @ b + beta * out`, summed in float32 or float64, and rounded once."""
    if a.is_cpu or a.itemsize > 2:
        sums = out if out.itemsize > 2 else out.float()
        for inner in slices(0, len(b), FLOAT32_DEPTH):
            torch.addmm(sums, a[:, inner].to(sums.dtype), b[inner].to(sums.dtype), beta=beta, out=sums)
            beta = 1.0
        if sums is not out:
            out.copy_(sums)
        return
    # cuBLAS takes a kernel four times slower unless the contiguous axis is a multiple of 8, so an odd end goes apart.
    length = a.shape[a.stride(1) == 1]
    even = length - length % 8
    if even in (0, length):
        _matmul_16_bit(a, b, out, beta)
    elif a.stride(1) == 1:
        _matmul_16_bit(a[:, :even], b[:even], out, beta)
        _matmul_16_bit(a[:, even:], b[even:], out, beta=1.0)
    else:
        _matmul_16_bit(a[:even], b, out[:even], beta)
        _matmul_16_bit(a[even:], b, out[even:], beta)


def _matmul_16_bit(a: Tensor, b: Tensor, out: Tensor, beta: float) -> None:
    flags = torch.backends.cuda.matmul
    if a.dtype == torch.float16 and flags.allow_fp16_accumulation:
        # Under that flag cuBLAS gives no float32 result, and our sums would overflow float16.
        flags.allow_fp16_accumulation = False
        try:
            _matmul_16_bit(a, b, out, beta)
        finally:
            flags.allow_fp16_accumulation = True
    elif out.dtype == torch.float32:
        torch.addmm(out, a, b, beta=beta, out_dtype=torch.float32, out=out)
    else:
        torch.addmm(out, a, b, beta=beta, out=out)


def weighted_sum(weights: Tensor, matrix: Tensor) -> Tensor:
    """`weights @ matrix` in the dtype of `weights`. They enter a 16-bit matmul as two halves."""
    size = weights.abs().max().clamp(min=torch.finfo(weights.dtype).tiny)
    weights = weights / size
    high = weights.to(matrix.dtype)
    sums = weights.new_empty(2, matrix.shape[1])
    matmul(torch.stack([high, (weights - high).to(matrix.dtype)]), matrix, sums)
    return sums.sum(0).mul_(size)


def write_entries(matrix: Tensor, columns: Tensor, values: Tensor) -> None:
    """`matrix.scatter_(1, columns, values)` for those `columns` that lie in it. A mask would wait for the device."""
    clamped = columns.clamp(0, matrix.shape[1] - 1)
    inside = clamped == columns
    values = torch.where(inside, values.to(matrix.dtype), matrix.gather(1, clamped))
    # The others repeat the row's first entry that is inside, or else write back what is there.
    first = inside.view(torch.uint8).argmax(1, keepdim=True)
    matrix.scatter_(1, clamped.where(inside, clamped.gather(1, first)), values.where(inside, values.gather(1, first)))
