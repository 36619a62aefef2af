"""The engine's options."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..utils.checks import check_choice, check_count, check_number
from .entries import MAX_SLOTS


class Truncation(NamedTuple):
    top_k: int | None
    top_p: float | None


@dataclass(frozen=True)
class EngineOptions:
    top_k: int | None = None
    top_p: float | None = None
    chunk_size: int | None = None
    max_workspace: int | None = None
    backend: str = "auto"
    grad_samples: int | None = None

    def __post_init__(self) -> None:
        if self.top_k is not None:
            # Samplers spell "no top-k" as 0 or -1.
            check_count("top_k", self.top_k, least=-1)
        if self.top_p is not None:
            check_number("top_p", self.top_p, above=0, most=1)
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)
        if self.max_workspace is not None:
            check_number("max_workspace", self.max_workspace, above=0)
        check_choice("backend", self.backend, ("auto", "triton", "torch"))
        if self.grad_samples is not None:
            check_count("grad_samples", self.grad_samples, least=4)
            if self.grad_samples > MAX_SLOTS:
                raise ValueError(
                    f"grad_samples must be at most {MAX_SLOTS}, but is {self.grad_samples}; more would be no faster "
                    "than the exact gradient, which grad_samples=None gives."
                )

    def uses_triton(self, on_gpu: bool, dtype: torch.dtype) -> bool:
        return self.backend == "triton" or (self.backend == "auto" and on_gpu and dtype != torch.float64)

    def truncation(self, vocabulary: int) -> Truncation | None:
        top_k = int(self.top_k) if self.top_k is not None and 0 < self.top_k < vocabulary else None
        top_p = float(self.top_p) if self.top_p is not None and self.top_p < 1 else None
        return Truncation(top_k, top_p) if top_k or top_p else None
