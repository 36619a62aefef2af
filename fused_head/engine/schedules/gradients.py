"""The two backward matmuls, and the float32 sums of their results. A gradient that is not needed costs nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import Backend, ScoreGrad
from ..memory import BIAS_COLUMNS, rows_written_at_once
from ..plan import even_chunks


class Gradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None


class HiddenGrad:
    """dX of the first `count` rows, which lacks each row's scale until it is finished."""

    def __init__(self, backend: Backend, count: int) -> None:
        self._dtype, self._scale = backend.spec.grads.hidden, backend.scale
        self._sums = backend.multiplier.new_empty(count, backend.spec.width) if self._dtype else None
        self._row_scales: list[Tensor] = []

    def write(self, backend: Backend, chunk: slice, grad: ScoreGrad) -> None:
        if self._sums is not None:
            backend.matmul(grad.matrix, backend.weight, self._sums[chunk], add=False)
            self._row_scales.append(grad.row_scale)

    def finish(self, factor: Tensor | None, rows: int) -> Tensor | None:
        """The sums times one factor, or one for each row, and then zeros up to `rows`."""
        if self._sums is None:
            return None
        done, width = self._sums.shape
        row_scale = self._row_scales[0] if len(self._row_scales) == 1 else torch.cat(self._row_scales)
        in_place = (done, self._sums.dtype) == (rows, self._dtype)
        out = self._sums if in_place else self._sums.new_empty(rows, width, dtype=self._dtype)
        self._scale(self._sums, row_scale if factor is None else factor * row_scale, out[:done])
        if done < rows:
            out[done:] = 0
        return out


class HeadPair(NamedTuple):
    """A matrix for dW, and one of BIAS_COLUMNS equal columns for db. Both lack the factor `scale`, if any."""

    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None = None

    def finished(self) -> tuple[Tensor | None, Tensor | None]:
        return self.weight, None if self.bias is None else self.bias[:, 0].contiguous()


class HeadGrad:
    """dW and db: summed over chunks of tokens in float32, or written once from a matrix that has every token."""

    def __init__(self, backend: Backend) -> None:
        self._spec, self._matmul, self._scale = backend.spec, backend.matmul, backend.scale
        self._vocabulary, self._like = len(backend.weight), backend.multiplier
        self._sums: HeadPair | None = None

    def scaled(self, hidden: Tensor, row_scale: Tensor) -> HeadPair:
        """What the transpose of a `ScoreGrad`'s matrix is multiplied with."""
        hidden, dtype, scale = hidden[:, -self._spec.trained_width :], self._spec.matrix_dtype, None
        if dtype == torch.float16:
            # The products fill float16's range, whatever the loss scale.
            largest = (row_scale.abs() * torch.linalg.vector_norm(hidden, torch.inf, dim=1).clamp(min=1)).max()
            scale = (largest / 2**15).clamp(min=torch.finfo(row_scale.dtype).tiny)
            scale = scale if self._sums is None else scale.clamp(min=self._sums.scale)
            row_scale = row_scale / scale
        grads = self._spec.grads
        return HeadPair(
            self._scale(hidden, row_scale, row_scale.new_empty(hidden.shape, dtype=dtype)) if grads.weight else None,
            row_scale.to(dtype)[:, None].repeat(1, BIAS_COLUMNS) if grads.bias else None,
            scale,
        )

    def add(self, hidden: Tensor, grad: ScoreGrad) -> None:
        """Add a chunk of tokens to the float32 sums."""
        scaled, earlier = self.scaled(hidden, grad.row_scale), self._sums
        self._sums = (earlier or self.outputs(self._spec.sum_dtype))._replace(scale=scaled.scale)
        for sums, factor in zip(self._sums[:2], scaled[:2], strict=True):
            if sums is not None and factor is not None:
                if earlier and earlier.scale is not None and scaled.scale is not None:
                    self._scale(sums, earlier.scale / scaled.scale, sums)
                self._matmul(grad.matrix.T, factor, sums, add=earlier is not None)

    def finish(self, factor: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The sums times `factor`, in the gradients' own dtypes."""
        assert self._sums is not None
        factor = self._like.new_ones(()) if factor is None else factor
        factor = factor if self._sums.scale is None else factor * self._sums.scale

        def rounded(sums: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
            if sums is None:
                return None
            return self._scale(sums, factor, sums if sums.dtype == dtype else torch.empty_like(sums, dtype=dtype))

        grads = self._spec.grads
        return HeadPair(rounded(self._sums.weight, grads.weight), rounded(self._sums.bias, grads.bias)).finished()

    def whole(self, hidden: Tensor, grad: ScoreGrad) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of a call's only chunk."""
        outputs, scaled = self.outputs(), self.scaled(hidden, grad.row_scale)
        for part in even_chunks(0, self._vocabulary, rows_written_at_once(self._spec)):
            self.write(grad.matrix[:, part], scaled, outputs, part)
        return outputs.finished()

    def outputs(self, dtype: torch.dtype | None = None) -> HeadPair:
        """Empty gradients, in `dtype` or their own."""

        def empty(own: torch.dtype | None, width: int) -> Tensor | None:
            return self._like.new_empty(self._vocabulary, width, dtype=dtype or own) if own else None

        grads = self._spec.grads
        return HeadPair(empty(grads.weight, self._spec.trained_width), empty(grads.bias, BIAS_COLUMNS))

    def write(self, matrix: Tensor, scaled: HeadPair, outputs: HeadPair, vocab_chunk: slice) -> None:
        """Write a finished part of `outputs`, from a matrix that has every token."""
        for out, factor in zip(outputs[:2], scaled[:2], strict=True):
            if out is None or factor is None:
                continue
            out = out[vocab_chunk]
            sums = out if self._spec.matmul_writes(out.dtype) else torch.empty_like(out, dtype=self._spec.sum_dtype)
            self._matmul(matrix.T, factor, sums, add=False)
            if scaled.scale is not None:
                self._scale(sums, scaled.scale, out)
            elif sums is not out:
                out.copy_(sums)
