"""The two backward matmuls, and the float32 sums of their results."""

from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Backend, Factored

# The bias's gradient is a matmul with this many equal columns, the fewest that the fast kernels take.
BIAS_COLUMNS = 8


class Wanted(NamedTuple):
    """The dtype of each gradient, or None for one that is not needed."""

    hidden: torch.dtype | None
    weight: torch.dtype | None
    bias: torch.dtype | None

    @property
    def head(self) -> bool:
        return bool(self.weight or self.bias)


class Gradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class HiddenSums:
    """dX of the first `count` rows, which still lacks each row's unit."""

    def __init__(self, backend: Backend, count: int) -> None:
        self._sums = backend.rows.gain.new_empty(count, backend.weight.shape[1])
        self._units: list[Tensor] = []
        self._scale = backend.scale

    def write(self, backend: Backend, chunk: slice, gradient: Factored) -> None:
        backend.matmul(gradient.matrix, backend.weight, self._sums[chunk], add=False)
        self._units.append(gradient.unit)

    def finish(self, factor: Tensor, count: int, dtype: torch.dtype) -> Tensor:
        """The sums times one factor, or one for each row, and then zeros up to `count` rows."""
        done, width = self._sums.shape
        in_place = (done, self._sums.dtype) == (count, dtype)
        out = self._sums if in_place else self._sums.new_empty(count, width, dtype=dtype)
        self._scale(self._sums, factor * torch.cat(self._units), out[:done])
        if done < count:
            out[done:] = 0
        return out


class Weighted(NamedTuple):
    """What a gradient's matrix is multiplied with to give dW and db, both in units of `scale` (None for 1)."""

    hidden: Tensor | None
    ones: Tensor | None
    scale: Tensor | None


class HeadProducts:
    """Makes dW and db, from float32 sums over chunks or a slab at a time."""

    def __init__(self, backend: Backend, wanted: Wanted) -> None:
        # Only the class: the instance may hold a copy of the weight.
        self._backend, self._dtype = type(backend), backend.matrix_dtype
        self._vocabulary, self._trained, self._wanted = len(backend.weight), backend.trained, wanted
        self._sums: list[Tensor | None] = []
        self._scale: Tensor | None = None

    def weighted(self, hidden: Tensor, unit: Tensor) -> Weighted:
        hidden, scale = hidden[:, -self._trained :], None
        if self._dtype == torch.float16:
            # The products fill float16's range, whatever the loss scale.
            largest = (unit.abs() * torch.linalg.vector_norm(hidden, torch.inf, dim=1).clamp(min=1)).max()
            scale = (largest / 2**15).clamp(min=torch.finfo(unit.dtype).tiny)
            scale = scale if self._scale is None else torch.maximum(scale, self._scale)
            unit = unit / scale
        return Weighted(
            self._backend.scale(hidden, unit, unit.new_empty(hidden.shape, dtype=self._dtype))
            if self._wanted.weight
            else None,
            unit.to(self._dtype)[:, None].repeat(1, BIAS_COLUMNS) if self._wanted.bias else None,
            scale,
        )

    def add(self, matrix: Tensor, weighted: Weighted) -> None:
        """Add a chunk of rows to the float32 sums."""
        first = not self._sums
        if first:
            dtype = torch.promote_types(self._dtype, torch.float32)
            self._sums = self._buffers(matrix, *(dtype if each else None for each in self._wanted[1:]))
        for sums, factor in zip(self._sums, weighted[:2], strict=True):
            if sums is not None and factor is not None:
                if self._scale is not None and weighted.scale is not None:
                    self._backend.scale(sums, self._scale / weighted.scale, sums)
                self._backend.matmul(matrix.T, factor, sums, add=not first)
        self._scale = weighted.scale

    def finish(self, factor: Tensor) -> list[Tensor | None]:
        """The sums times `factor`, in the dtypes that are wanted."""
        factor = factor if self._scale is None else factor * self._scale
        return [
            None
            if sums is None
            else self._backend.scale(sums, factor, sums if sums.dtype == dtype else torch.empty_like(sums, dtype=dtype))
            for sums, dtype in zip(self._sums, self._wanted[1:], strict=True)
        ]

    def outputs(self, like: Tensor) -> list[Tensor | None]:
        return self._buffers(like, *self._wanted[1:])

    def write(self, matrix: Tensor, weighted: Weighted, outputs: list[Tensor | None], slab: slice) -> None:
        """Write a slab of the finished gradients, from a matrix that has every row."""
        for out, factor in zip(outputs, weighted[:2], strict=True):
            if out is None or factor is None:
                continue
            out = sums = out[slab]
            if not self._backend.rounds_to(self._dtype, out.dtype, out.device):
                sums = torch.empty_like(out, dtype=torch.promote_types(self._dtype, torch.float32))
            self._backend.matmul(matrix.T, factor, sums, add=False)
            if weighted.scale is not None:
                self._backend.scale(sums, weighted.scale, out)
            elif sums is not out:
                out.copy_(sums)

    def _buffers(self, like: Tensor, *dtypes: torch.dtype | None) -> list[Tensor | None]:
        pairs = zip((self._trained, BIAS_COLUMNS), dtypes, strict=True)
        return [like.new_empty(self._vocabulary, width, dtype=dtype) if dtype else None for width, dtype in pairs]


def gradients_of(hidden: Tensor | None, weight: Tensor | None = None, bias: Tensor | None = None) -> Gradients:
    return Gradients(hidden, weight, None if bias is None else bias[:, 0].contiguous())
