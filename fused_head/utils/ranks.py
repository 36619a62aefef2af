"""Reading what the other ranks of a process group hold."""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


def stacked(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's `values`, along a new first axis."""
    parts = [torch.empty_like(values) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, values, group=group)
    return torch.stack(parts)


def from_every_rank(value: Value, group: dist.ProcessGroup | None, device: torch.device) -> list[Value]:
    if group is None:
        return [value]
    values = [value] * dist.get_world_size(group)
    # NCCL would use the current GPU, which is the first one on every rank until `set_device` is called.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        dist.all_gather_object(values, value, group=group)
    return values


def is_distributed(tensor: object) -> bool:
    """Whether it is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "device_mesh")
