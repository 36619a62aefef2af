"""Which back end a call runs on."""

import torch

from .backend import Backend
from .problem import Inputs, Setup
from .torch_backend import TorchBackend


def backend_for(inputs: Inputs, setup: Setup, logps_only: bool) -> Backend:
    name, device = setup.settings.backend, inputs.hidden.device
    if name == "torch" or (name == "auto" and (device.type != "cuda" or setup.dtype == torch.float64)):
        return TorchBackend(inputs, setup, logps_only)
    try:
        from .triton_backend import TritonBackend
    except ModuleNotFoundError as error:
        raise ImportError('The Triton back end needs Triton: install it, or pass backend="torch".') from error
    TritonBackend.check(device, setup.dtype)
    return TritonBackend(inputs, setup, logps_only)
