"""The two backward matmuls, and the sums of their results. A gradient that is not needed costs nothing."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import Backend, LogitsGrad, matmul
from ..devices import slices
from ..memory import BIAS_COLUMNS, rows_written_at_once
from ..problem import Inputs, Spec
from ..stats import concatenated


class Gradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None

    @classmethod
    def full(cls, inputs: Inputs, spec: Spec, value: Tensor) -> "Gradients":
        pairs = zip((inputs.hidden.shape, inputs.weight.shape, inputs.weight.shape[:1]), spec.grads, strict=True)
        return cls(*(value.new_empty(shape, dtype=dtype).fill_(value) if dtype else None for shape, dtype in pairs))


class HiddenGrad:
    """dX of the first rows in float32, where each row lacks its scale until the end."""

    def __init__(self, backend: Backend, sums: Tensor | None, row_scale: Tensor | None = None) -> None:
        self._backend, self.sums = backend, sums
        self._row_scales = [] if row_scale is None else [row_scale]

    @classmethod
    def empty(cls, backend: Backend, rows: int) -> "HiddenGrad":
        spec = backend.spec
        return cls(backend, backend.inputs.logit_multiplier.new_empty(rows, spec.width) if spec.grads.hidden else None)

    @property
    def row_scale(self) -> Tensor | None:
        return concatenated(*self._row_scales) if self._row_scales else None

    def write(self, rows: slice, grad: LogitsGrad) -> None:
        """The chunks come in order."""
        if self.sums is not None:
            matmul(grad.matrix, self._backend.weight_for_gradient, self.sums[rows])
            self._row_scales.append(grad.row_scale)

    def scale_first(self, factor: Tensor | float) -> None:
        """Multiply the rows that this was made with by one factor, or by one for each."""
        if self.sums is not None:
            self._row_scales[0] = self._row_scales[0] * factor

    def finish(self) -> Tensor | None:
        """In its own dtype, with zeros for any further rows."""
        sums, row_scale, dtype = self.sums, self.row_scale, self._backend.hidden_grad_dtype
        if sums is None or row_scale is None:
            return None
        done, rows = sums.shape[0], self._backend.inputs.ids.shape[0]
        out = sums if (done, sums.dtype) == (rows, dtype) else sums.new_empty(rows, sums.shape[1], dtype=dtype)
        self._backend.scale(sums, row_scale, out if done == rows else out[:done])
        if done < rows:
            out[done:] = 0
        return out


class HeadMatrices(NamedTuple):
    """A matrix for dW, and one of BIAS_COLUMNS equal columns for db. In float16 both lack the factor `scale`."""

    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None = None


class HeadGrad:
    """dW and db: added up over chunks of tokens, with dW's sum in `dtype`, or written once from all tokens."""

    def __init__(self, backend: Backend, dtype: torch.dtype | None, sums: HeadMatrices | None = None) -> None:
        self._backend, self._spec, self._dtype, self.sums = backend, backend.spec, dtype, sums

    def add(self, hidden: Tensor, grad: LogitsGrad, factor: Tensor | float = 1.0) -> None:
        """Multiply the sums by `factor` and add a chunk of tokens. Only a number can share that sum's rounding."""
        if not self._spec.grads.head:
            return
        if self.sums and self.sums.scale is not None and (isinstance(factor, Tensor) or factor != 1):
            sign = factor.sign() if isinstance(factor, Tensor) else math.copysign(1, factor)
            self.sums, factor = self.sums._replace(scale=self.sums.scale * (sign * factor)), sign
        if isinstance(factor, Tensor):
            self._multiply(factor)
            factor = 1.0
        operands = self.operands(hidden, grad.row_scale)
        if self.sums is None:
            self.sums, factor = self._empty(self._dtype)._replace(scale=operands.scale), 0.0
        for sums, operand in zip(self.sums[:2], operands[:2], strict=True):
            if sums is not None and operand is not None:
                matmul(grad.matrix.T, operand, sums, beta=factor)

    def _multiply(self, factor: Tensor) -> None:
        """On the Triton back end, a factor of 1 takes no pass over the sums."""
        for sums in self.sums[:2] if self.sums else ():
            if sums is not None:
                self._backend.scale(sums, factor, sums)

    def add_sums(self, addend: "HeadGrad", factor: Tensor) -> None:
        """Add `factor` times the sums of `other`, and take their memory if there are none here yet."""
        assert addend.sums is not None
        scale, adds = None, self.sums is not None
        if addend.sums.scale is not None:
            factor = factor * addend.sums.scale
            scale = self._scale_for(factor.abs())
            factor = factor / scale
        self.sums = self.sums or addend.sums._replace(scale=scale)
        for sums, part in zip(self.sums[:2], addend.sums[:2], strict=True):
            if sums is not None and part is not None:
                self._backend.scale(part, factor, sums, add=adds)
        addend.sums = None

    def write_all(self, hidden: Tensor, grad: LogitsGrad) -> None:
        """From a call's only chunk."""
        if self._spec.grads.head:
            operands, vocabulary = self.operands(hidden, grad.row_scale), self._backend.vocabulary
            parts = slices(0, vocabulary, rows_written_at_once(self._spec))
            for columns in parts:
                self.write(grad.matrix if len(parts) == 1 else grad.matrix[:, columns], operands, columns)

    def write(self, matrix: Tensor, operands: HeadMatrices, columns: slice) -> None:
        """Write the finished gradients of a chunk of the vocabulary, from a matrix that has every token."""
        for whole, operand in zip(self.outputs()[:2], operands[:2], strict=True):
            if whole is None or operand is None:
                continue
            out = whole if matrix.shape[1] == whole.shape[0] else whole[columns]
            sums = out if self._spec.matmul_writes(out.dtype) else out.new_empty(out.shape, dtype=self._spec.sum_dtype)
            matmul(matrix.T, operand, sums)
            if operands.scale is not None:
                self._backend.scale(sums, operands.scale, out)
            elif sums is not out:
                out.copy_(sums)

    def outputs(self) -> HeadMatrices:
        """What `write` writes to."""
        self.sums = self.sums or self._empty(self._spec.grads.weight)
        return self.sums

    def operands(self, hidden: Tensor, row_scale: Tensor) -> HeadMatrices:
        """What the transpose of a `LogitsGrad`'s matrix is multiplied with."""
        spec, scale = self._spec, None
        hidden = hidden if hidden.shape[1] == spec.trained_width else hidden[:, -spec.trained_width :]
        dtype = spec.matrix_dtype
        if dtype == torch.float16:
            # The products fill float16's range, whatever the loss scale.
            largest = (row_scale.abs() * torch.linalg.vector_norm(hidden, torch.inf, dim=1).clamp(min=1)).max()
            scale = self._scale_for(largest / 2**15)
            row_scale = row_scale / scale
        weight = bias = None
        if spec.grads.weight:
            weight = self._backend.scale(hidden, row_scale, row_scale.new_empty(hidden.shape, dtype=dtype))
        if spec.grads.bias:
            bias = row_scale.to(dtype)[:, None].repeat(1, BIAS_COLUMNS)
        return HeadMatrices(weight, bias, scale)

    def finish(self) -> tuple[Tensor | None, Tensor | None]:
        """In the gradients' own dtypes."""
        (weight, bias, scale), grads = self.sums or HeadMatrices(None, None), self._spec.grads
        self.sums = None
        if weight is not None and scale is not None:
            out = weight if weight.dtype == grads.weight else weight.new_empty(weight.shape, dtype=grads.weight)
            weight = self._backend.scale(weight, scale, out)
        if bias is not None:
            bias = (bias[:, 0] * (1 if scale is None else scale)).to(grads.bias)
        return None if weight is None else weight.to(grads.weight), bias

    def _empty(self, weight_dtype: torch.dtype | None) -> HeadMatrices:
        spec, like, vocabulary = self._spec, self._backend.inputs.logit_multiplier, self._backend.vocabulary
        return HeadMatrices(
            like.new_empty(vocabulary, spec.trained_width, dtype=weight_dtype) if spec.grads.weight else None,
            like.new_empty(vocabulary, BIAS_COLUMNS) if spec.grads.bias else None,
        )

    def _scale_for(self, least: Tensor) -> Tensor:
        """Bring the float16 call's sums to a scale of at least `least`, and return that scale."""
        scale = least.clamp(min=torch.finfo(least.dtype).tiny)
        if self.sums and self.sums.scale is not None:
            scale = scale.maximum(self.sums.scale)
            self._multiply(self.sums.scale / scale)
            self.sums = self.sums._replace(scale=scale)
        return scale


class GradSums(NamedTuple):
    hidden: HiddenGrad
    head: HeadGrad

    def finish(self) -> Gradients:
        weight, bias = self.head.finish()
        return Gradients(self.hidden.finish(), weight, bias)
