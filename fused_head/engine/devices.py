"""What a device can run, and the tiles that the kernels use on it."""

from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

# Up to this hidden size a tile's epilogue takes about as long as its matmul.
NARROW = 1024
# The search for a row's likeliest ids narrows from tiles to groups of this many columns.
TOP_GROUP = 16


class Tiling(NamedTuple):
    """A tile never depends on the batch, so a row's bits do not either."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    band: int = 16  # how many rows of tiles are worked on together
    programs: int = 1  # on each multiprocessor
    tma: bool = True  # whether tiles move by tensor descriptors, which cards before Hopper only emulate, and slowly


def tiling_for(capability: tuple[int, int], dtype: torch.dtype, width: int) -> Tiling:
    roomy = capability[0] in (9, 10)  # 227 KiB of shared memory, where other cards have 99 or 163
    tma = capability >= (9, 0)
    if dtype == torch.float32:
        return Tiling(128, 128, 32, warps=8, stages=3) if roomy else Tiling(64, 128, 32, warps=4, stages=2, tma=tma)
    if not roomy:
        return Tiling(128, 128, 32, warps=8, stages=4, tma=tma)
    if width <= NARROW:
        # Two programs share a multiprocessor, so that one's matmul runs during the other's epilogue.
        return Tiling(128, 128, 64, warps=4, stages=3, programs=2)
    return Tiling(128, 256, 64, warps=8, stages=3)


@cache
def tiling_on(device: torch.device, dtype: torch.dtype, width: int) -> Tiling:
    """Raises if the Triton back end cannot run there. Triton's interpreter runs Hopper's tiling."""
    if dtype == torch.float64:
        raise ValueError('backend="triton" has no float64; pass backend="torch".')
    try:
        from .kernels.common import INTERPRETED
    except ModuleNotFoundError as error:
        raise ImportError('The Triton back end needs Triton: install it, or pass backend="torch".') from error
    if INTERPRETED:
        return tiling_for((9, 0), dtype, width)
    if not runs_kernels(device):
        raise ValueError(
            f"The Triton back end needs an NVIDIA GPU of compute capability 8.0 or more, which {device} is not; "
            'pass backend="torch".'
        )
    return tiling_for(torch.cuda.get_device_capability(device), dtype, width)


@cache
def runs_kernels(device: torch.device) -> bool:
    return _is_nvidia(device) and torch.cuda.get_device_capability(device) >= (8, 0) and bool(find_spec("triton"))


@cache
def has_16_bit_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `torch.mm` multiplies in `dtype` there, and takes `out_dtype=torch.float32`."""
    if _is_nvidia(device) and dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return dtype.itemsize == 2 and (device.type == "cuda" or (device.type == "xpu" and torch.__version__ >= "2.13"))


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def matmul_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """What a linear layer would round them to."""
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    return dtype if dtype == torch.float64 else autocast_dtype(hidden.device) or dtype


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def cdiv(count: int, size: int) -> int:
    """Triton's own is a kernel function, and many times slower to call."""
    return -(-count // size)


def power_of_2(size: int) -> int:
    """The least length of a Triton block that holds `size`."""
    return max(1 << (size - 1).bit_length(), 16)


def slices(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
