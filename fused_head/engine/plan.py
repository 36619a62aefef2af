"""The engine's options, and how a call is cut into chunks of rows and slabs of the vocabulary."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .backend import Backend, Truncation
from .checks import check_choice, check_count, check_number
from .head import Head
from .torch_backend import TorchBackend

WIDEST_SLAB = 16384


@dataclass(frozen=True)
class Settings:
    top_k: int | None = None
    top_p: float | None = None
    chunk_size: int | None = None
    backend: str = "auto"

    def __post_init__(self) -> None:
        if self.top_k is not None:
            # Samplers spell "no top-k" as 0 or -1.
            check_count("top_k", self.top_k, least=-1)
        if self.top_p is not None:
            check_number("top_p", self.top_p, above=0, most=1)
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)
        check_choice("backend", self.backend, ("auto", "triton", "torch"))

    def truncation(self, vocabulary: int) -> Truncation | None:
        top_k = int(self.top_k) if self.top_k is not None and 0 < self.top_k < vocabulary else None
        top_p = float(self.top_p) if self.top_p is not None and self.top_p < 1 else None
        return Truncation(top_k, top_p) if top_k or top_p else None

    def backend_for(self, device: torch.device, dtype: torch.dtype) -> type[Backend]:
        if self.backend == "torch" or (self.backend == "auto" and (device.type != "cuda" or dtype == torch.float64)):
            return TorchBackend
        try:
            from .triton_backend import TritonBackend
        except ModuleNotFoundError as error:
            raise ImportError('The Triton back end needs Triton: install it, or pass backend="torch".') from error
        TritonBackend.check(device, dtype)
        return TritonBackend


def compute_dtype(hidden: Tensor, head: Head) -> torch.dtype:
    """What the matmuls' inputs are rounded to: autocast's dtype, or else the wider of the two."""
    dtype = torch.promote_types(hidden.dtype, head.weight.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    return dtype


def even_chunks(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def chunks_at(cuts: Sequence[int], size: int) -> list[slice] | None:
    """The fewest chunks of at most `size` rows that end at sorted `cuts`; None where two cuts lie further apart."""
    chunks, start = [], 0
    while start < cuts[-1]:
        stop = cuts[bisect_right(cuts, start + size) - 1]
        if stop == start:
            return None
        chunks.append(slice(start, stop))
        start = stop
    return chunks


def slabs(count: int, chunk_size: int, vocabulary: int, width: int) -> list[slice]:
    """Slabs of the vocabulary that, over all `count` rows, hold a chunk's worth of logits.

    Each slab reads and writes all of dX, so none is narrower than twice the hidden size: an N x H term.
    """
    columns = min(max(chunk_size * vocabulary // count, 2 * width), WIDEST_SLAB)
    return even_chunks(vocabulary, columns - columns % 256 if columns > 256 else columns)
