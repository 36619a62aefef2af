import os
import zlib

import pytest
import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from fused_head.engine import tiling


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Work buffers start as NaN, so that reading one before it is written fails a test."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        buffer = new_empty(self, *args, **kwargs)
        return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture(autouse=True)
def either_tile(request, monkeypatch):
    """Nearly all test heads are narrow, so every other test gives them the tile of a wide one."""
    if request.node.get_closest_marker("wide") or zlib.crc32(request.node.name.encode()) % 2:
        monkeypatch.setattr(tiling, "NARROW", 0)
    tiling.launch_shape.cache_clear()
