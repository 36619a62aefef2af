"""The matmul's tile for each kind of GPU. It never depends on the batch, so a row's bits do not either."""

from functools import cache
from typing import NamedTuple

import torch

# Up to this hidden size a tile's epilogue takes about as long as its matmul.
NARROW = 1024


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    band: int = 16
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
def launch_shape(device: torch.device, dtype: torch.dtype, width: int) -> tuple[Tiling, int]:
    """The tiling and the number of persistent programs. The interpreter runs Hopper's tiling."""
    if device.type != "cuda":
        return tiling_for((9, 0), dtype, width), 2
    card = torch.cuda.get_device_properties(device)
    tiling = tiling_for((card.major, card.minor), dtype, width)
    return tiling, tiling.programs * card.multi_processor_count
