import inspect

import pytest

from ..test_work import matmuls


@pytest.fixture
def torch_matmuls(monkeypatch):
    """`matmuls` on the torch back end alone, since an adapter does the same on each."""
    return inspect.unwrap(matmuls)("torch", monkeypatch)
