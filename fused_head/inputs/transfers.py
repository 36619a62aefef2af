"""Small copies between the device and NumPy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

NUMPY_DTYPES = {torch.long: np.int64, torch.float32: np.float32, torch.float64: np.float64}


def on_device(numbers: list[int] | np.ndarray, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Without a wait for the work that the device has in hand."""
    values = torch.from_numpy(np.asarray(numbers, NUMPY_DTYPES[dtype]))
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


def on_host(first: Tensor, *others: Tensor | None) -> list[Any]:
    """Each as a flat array that is only to be read. All that lie on the first one's device come in one copy."""
    tensors: list[Any] = [first, *others]
    places = [place for place, tensor in enumerate(tensors) if tensor is not None and tensor.device == first.device]
    if len(places) > 1:
        parts = [_bytes(tensors[place]) for place in places]
        for place, part in zip(places, _read(torch.cat(parts)).split([len(part) for part in parts]), strict=True):
            # A copy, since a part may not start on a whole element.
            tensors[place] = part.clone().view(tensors[place].dtype)
    else:
        tensors[0] = _read(first)
    return [None if tensor is None else _numpy(tensor) for tensor in tensors]


def _read(values: Tensor) -> Tensor:
    return values.cpu()


def _bytes(values: Any) -> Tensor:
    return values.detach().flatten()[:, None].view(torch.uint8).flatten()


def _numpy(values: Tensor) -> np.ndarray:
    """NumPy has no bf16 or 8-bit floats."""
    return (values.double() if values.is_floating_point() else values).numpy(force=True).ravel()
