"""A matmul of 16-bit matrices on cuBLAS's fast kernels, summed in float32."""

import torch
from torch import Tensor


def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """Write or add `a @ b` to `out`, which is float32, or has the inputs' dtype and is only written."""
    # cuBLAS takes a kernel four times slower unless the contiguous axis is a multiple of 8, so an odd end goes apart.
    length = a.shape[a.stride(1) == 1]
    even = length - length % 8
    if even in (0, length):
        _matmul(a, b, out, add)
    elif a.stride(1) == 1:
        _matmul(a[:, :even], b[:even], out, add)
        _matmul(a[:, even:], b[even:], out, add=True)
    else:
        _matmul(a[:even], b, out[:even], add)
        _matmul(a[even:], b, out[even:], add)


def _matmul(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    if out.dtype == torch.float32:
        torch.addmm(out, a, b, beta=int(add), out_dtype=torch.float32, out=out)
    else:
        torch.mm(a, b, out=out)
