"""A call's sizes, dtypes and options, without its tensors. Planning and counting memory need nothing else."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import torch

from .options import EngineOptions, Truncation
from .shards import Shard
from .tiling import Tiling, cdiv

# Beside the top k and the target, a row has slots for at least this many ties at the cutoff.
SPARE_SLOTS = 8


def sum_dtype_of(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


class GradDtypes(NamedTuple):
    """The dtype of each gradient, or None for one that is not needed."""

    hidden: torch.dtype | None = None
    weight: torch.dtype | None = None
    bias: torch.dtype | None = None

    @property
    def head(self) -> bool:
        return bool(self.weight or self.bias)


class Store(Enum):
    """What a chunk keeps for its gradient."""

    # exp(logit - target's logit), which already is the log-prob's gradient but for one factor in each row.
    EXPONENTIALS = auto()
    # The scores, from which one more pass over the chunk forms any output's gradient.
    # In a 16-bit call they are float16, less each tile's peak.
    SCORES = auto()
    # The scores unrounded, to be ranked or compared with a teacher's.
    EXACT_SCORES = auto()


class Teacher(NamedTuple):
    """A second head, and the divergence of the two softmaxes."""

    spec: "Spec"
    divergence: str  # "forward_kl", "reverse_kl" or "jsd"
    jsd_beta: float
    temperature: float | None  # if the student's untempered log-probs are wanted too, what undoes the temperature


@dataclass(frozen=True, kw_only=True)
class Spec:
    rows: int
    width: int  # the hidden size, with the rank of an adapter
    trained_width: int  # how many of the weight's last columns may get a gradient
    shard: Shard
    has_bias: bool
    softcap_scale: float | None  # under a soft cap, the factor inside the tanh
    support_size: int  # how many ids each row's softmax is over; 0 for the whole vocabulary
    dtype: torch.dtype  # what the matmuls' inputs are rounded to
    hidden_dtype: torch.dtype
    grads: GradDtypes
    on_gpu: bool
    tiling: Tiling | None  # None on the torch back end
    options: EngineOptions
    held_bytes: int = 0  # the copies of its inputs that the call makes, and whatever else lives beside this pass
    logsumexp: bool = False  # whether that is an output
    score_size: int = 0  # how many `score_ids` a row has
    top_size: int = 0  # how many of its likeliest ids are wanted
    teacher: Teacher | None = None
    may_wait: bool = True  # whether a value may be read from the device

    @property
    def sum_dtype(self) -> torch.dtype:
        return sum_dtype_of(self.dtype)

    @property
    def matrix_dtype(self) -> torch.dtype:
        """The dtype of the gradient of a chunk's scores."""
        return self.dtype if self.tiling else self.sum_dtype

    @property
    def truncation(self) -> Truncation | None:
        return self.options.truncation(self.shard.vocabulary)

    @property
    def slots(self) -> int:
        """How many entries of a row the sparse schedules keep, in each of `draws`."""
        if self.options.grad_samples:
            return min(int(self.options.grad_samples), self.shard.widest + 1)
        top_k = self.truncation.top_k if self.truncation else None
        return cdiv(top_k + 1 + SPARE_SLOTS, 16) * 16 if top_k else 0

    @property
    def draws(self) -> int:
        """Under truncation `full_logps` has another softmax, which `grad_samples` draws from too."""
        return 2 if self.options.grad_samples and self.truncation else 1

    def store(self, other_grads: frozenset[str]) -> Store:
        """`other_grads` names the outputs, besides the log-probs, that have a gradient."""
        if self.truncation or self.top_size or self.teacher or self.tiling is None:
            return Store.EXACT_SCORES
        # Exponentials would overflow float16.
        scores = self.dtype == torch.float16 or "entropy" in other_grads or self.options.grad_samples
        return Store.SCORES if scores else Store.EXPONENTIALS

    def stored_dtype(self, store: Store) -> torch.dtype:
        if store is Store.EXPONENTIALS:
            return self.dtype
        return torch.float16 if store is Store.SCORES and self.dtype.itemsize == 2 else self.sum_dtype

    def with_known_top(self) -> "Spec":
        """Once the forward pass has found the likeliest ids, they are like any other `score_ids`."""
        return replace(self, score_size=self.score_size + self.top_size, top_size=0) if self.top_size else self

    def beside(self, held_bytes: int) -> "Spec":
        return replace(self, held_bytes=self.held_bytes + held_bytes)

    def matmul_writes(self, dtype: torch.dtype) -> bool:
        """Whether a matmul can write a finished gradient in `dtype`, with no float32 sums in between."""
        return dtype == self.sum_dtype or (dtype == self.matrix_dtype == torch.bfloat16 and self.on_gpu)
