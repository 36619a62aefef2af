"""A call's sizes, dtypes and options, without its tensors. Planning and counting memory need nothing else."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch

from .options import EngineOptions, Truncation
from .shards import Shard
from .tiling import Tiling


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
    SCORES = auto()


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
    copied_bytes: int  # the copies of its inputs that the call makes

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def matrix_dtype(self) -> torch.dtype:
        """The dtype of the gradient of a chunk's scores."""
        return self.dtype if self.tiling else self.sum_dtype

    @property
    def truncation(self) -> Truncation | None:
        return self.options.truncation(self.shard.vocabulary)

    def store(self, other_grads: bool) -> Store:
        """`other_grads`: whether `entropy` or `full_logps` has a gradient. Exponentials would overflow float16."""
        scores = other_grads or self.tiling is None or self.truncation or self.dtype == torch.float16
        return Store.SCORES if scores else Store.EXPONENTIALS

    def stored_dtype(self, store: Store) -> torch.dtype:
        if store is Store.EXPONENTIALS:
            return self.dtype
        return torch.float16 if self.matrix_dtype.itemsize == 2 and not self.truncation else self.sum_dtype

    def matmul_writes(self, dtype: torch.dtype) -> bool:
        """Whether a matmul can write a finished gradient in `dtype`, with no float32 sums in between."""
        return dtype == self.sum_dtype or (dtype == self.matrix_dtype == torch.bfloat16 and self.on_gpu)
