"""A head whose vocabulary is split across ranks. Only per-token sums and dX cross between them."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..utils.ranks import stacked
from .head import Head
from .stats import Softmax, TileSums


class Shard(NamedTuple):
    """This rank's part of the vocabulary. Without a group it is the whole, and nothing here does anything."""

    start: int
    vocabulary: int
    widest: int  # the most rows that any rank has: plans go by it, so that all ranks cut the same chunks
    group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, head: Head, shared: Callable[[], Mapping[str, object]]) -> "Shard":
        """`shared` gives, by name, what must be the same on all the ranks."""
        rows = head.weight.shape[0]
        if head.group is None:
            return cls(0, rows, rows)
        values = shared()
        mine = torch.tensor([rows, *map(_checksum, values.values())], device=head.weight.device)
        sizes, *checksums = stacked(mine, head.group).T.tolist()
        for name, by_rank in zip(values, checksums, strict=True):
            if len(set(by_rank)) > 1:
                raise ValueError(
                    f"The ranks of the head's group must all score the same tokens alike, but differ in {name}. Pass "
                    "the tensor-parallel group, and gather sequence-parallel inputs first."
                )
        return cls(sum(sizes[: dist.get_rank(head.group)]), sum(sizes), max(sizes), head.group)

    def local(self, ids: Tensor) -> Tensor:
        return ids - self.start if self.start else ids

    def sum(self, values: Tensor) -> Tensor:
        """`values` added over the ranks, in place."""
        if self.group is not None:
            dist.all_reduce(values, group=self.group)
        return values

    def logsumexp(self, values: Tensor) -> Tensor:
        """The same for sums that are held as logarithms."""
        return values if self.group is None else stacked(values, self.group).logsumexp(0)

    def joined(self, values: Tensor) -> Tensor:
        """The same, differentiable. Every rank holds the whole loss, so the gradient passes as it is."""
        return values if self.group is None else _Joined.apply(values, self)

    def merged(self, own: Softmax, multiplier: Tensor) -> Softmax:
        """The whole vocabulary's softmax, from each rank's."""
        if self.group is None:
            return own
        table = torch.stack([own.base, *(getattr(own, name) for name in TileSums._fields)])
        bases, *fields = stacked(table, self.group).unbind(1)
        ranks, base = TileSums(*fields), bases.amax(0)
        drop = (multiplier * (bases - base)).clamp(min=-1e4)
        sums = TileSums(
            maximum=ranks.maximum.amax(0),
            rest=(drop.exp() * ranks.rest).sum(0),
            moment=(drop.exp() * (ranks.moment + drop * ranks.rest)).sum(0),
            squares=((2 * drop).exp() * ranks.squares).sum(0),
        )
        return Softmax.from_sums(multiplier, own.target, base, sums)


def _checksum(value: object) -> int:
    return zlib.crc32(value.double().cpu().numpy().tobytes() if isinstance(value, Tensor) else repr(value).encode())


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, shard: Shard) -> Tensor:
        return shard.sum(values.clone())

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor, None]:
        return grad_outputs, None
