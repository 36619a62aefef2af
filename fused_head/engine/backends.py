"""Which back end a call runs on."""

from functools import cache

import torch

from .backend import Backend
from .problem import Inputs, Setup
from .torch_backend import TorchBackend


def backend_for(inputs: Inputs, setup: Setup, logps_only: bool) -> Backend:
    return _kind(setup.settings.backend, inputs.hidden.device, setup.dtype)(inputs, setup, logps_only)


@cache
def _kind(name: str, device: torch.device, dtype: torch.dtype) -> type[Backend]:
    if name == "torch" or (name == "auto" and (device.type != "cuda" or dtype == torch.float64)):
        return TorchBackend
    try:
        from .triton_backend import TritonBackend
    except ModuleNotFoundError as error:
        raise ImportError('The Triton back end needs Triton: install it, or pass backend="torch".') from error
    TritonBackend.check(device, dtype)
    return TritonBackend
