"""Small copies between the device and NumPy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

NUMPY_DTYPES = {torch.bool: np.bool_, torch.long: np.int64, torch.float32: np.float32, torch.float64: np.float64}


def on_device(
    numbers: list[int] | np.ndarray, device: torch.device, dtype: torch.dtype = torch.long, is_idle: bool = False
) -> Tensor:
    """Without a wait for the work that the device has in hand, which takes pinned memory unless it `is_idle`."""
    values = torch.from_numpy(np.asarray(numbers, NUMPY_DTYPES[dtype]))
    return (values.pin_memory() if device.type == "cuda" and not is_idle else values).to(device, non_blocking=True)


def on_host(first: Tensor, *others: Tensor | None) -> list[Any]:
    """Each as a flat array that is only to be read. All that lie on the first one's device come in one copy."""
    tensors: list[Any] = [first, *others]
    places = [place for place, tensor in enumerate(tensors) if tensor is not None and tensor.device == first.device]
    if len(places) > 1:
        host, stop = torch.cat([_bytes(tensors[place]) for place in places]).cpu().numpy(), 0
        for place in places:
            start, stop = stop, stop + tensors[place].nbytes
            tensors[place] = _typed(host[start:stop], tensors[place].dtype)
    return [_numpy(values.cpu()) if isinstance(values, Tensor) else values for values in tensors]


def _bytes(values: Tensor) -> Tensor:
    flat = values.ravel()
    # Even a contiguous tensor has any stride if it has only one element.
    return (flat if flat.stride(0) == 1 else flat.as_strided(flat.shape, (1,))).view(torch.uint8)


def _typed(data: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    if dtype in NUMPY_DTYPES:
        return data.view(NUMPY_DTYPES[dtype])
    return _numpy(torch.frombuffer(data.copy(), dtype=dtype)) if len(data) else data


def _numpy(values: Tensor) -> np.ndarray:
    """NumPy has no bf16 or 8-bit floats."""
    return (values.detach().double() if values.is_floating_point() else values).numpy().ravel()
