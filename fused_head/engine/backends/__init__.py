"""The arithmetic on one chunk, in Triton or in plain PyTorch."""

from ..problem import Inputs, Spec, Store
from .base import (
    Backend,
    Chunk,
    LogitsGrad,
    LogitsPair,
    Segments,
    Stored,
    VocabChunkGrad,
    matmul,
    weighted_sum,
    write_entries,
)
from .torch import TorchBackend

__all__ = [
    "Backend",
    "Chunk",
    "LogitsGrad",
    "LogitsPair",
    "Segments",
    "Stored",
    "VocabChunkGrad",
    "backend_for",
    "matmul",
    "weighted_sum",
    "write_entries",
]


def backend_for(inputs: Inputs, spec: Spec, store: Store) -> Backend:
    if spec.tiling is None:
        return TorchBackend(inputs, spec, store)
    from .triton import TritonBackend

    return TritonBackend(inputs, spec, store)
