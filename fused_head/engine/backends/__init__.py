"""The arithmetic on one chunk, in Triton or in plain PyTorch."""

from ..problem import Inputs
from ..spec import Spec, Store
from .base import Backend, ChunkState, Rows, ScoreGrad, ScorePair, Segments, VocabChunkGrad
from .torch_backend import TorchBackend

__all__ = ["Backend", "ChunkState", "Rows", "ScoreGrad", "ScorePair", "Segments", "VocabChunkGrad", "backend_for"]


def backend_for(inputs: Inputs, spec: Spec, store: Store) -> Backend:
    if spec.tiling is None:
        return TorchBackend(inputs, spec, store)
    from .triton_backend import TritonBackend

    return TritonBackend(inputs, spec, store)
