"""Sums over the sequences of a flat vector of live tokens."""

from bisect import bisect_left
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .transfers import on_device


class Sequences:
    """Consecutive runs of tokens.

    counts: the live tokens here of each sequence, as a list and as the tensor `lengths`.
    totals: the same over all the ranks of `group`, where the sequences are split across them.
    weights: each token's value in a fractional mask, by which it then counts in means.
    live: None, unless masked tokens have a place too.
    """

    live: Tensor | None = None

    def __init__(
        self,
        counts: list[int],
        device: torch.device,
        group: dist.ProcessGroup | None = None,
        weights: Tensor | None = None,
    ) -> None:
        self.counts, self.totals, self.device, self.group, self.weights = counts, counts, device, group, weights
        self.cuts = [0, *accumulate(counts)]
        if group is not None:
            totals = self.lengths.clone()
            dist.all_reduce(totals, group=group)
            self.totals = totals.tolist()

    @cached_property
    def num_tokens(self) -> float:
        """On this rank."""
        return self.cuts[-1] if self.weights is None else self.weights.double().sum().item()

    @property
    def num_nonempty(self) -> int:
        """How many have a live token, on any rank of `group`."""
        return len(self.totals) - self.totals.count(0)

    @cached_property
    def lengths(self) -> Tensor:
        return on_device(self.counts, self.device)

    @cached_property
    def ids(self) -> Tensor:
        """Each token's sequence."""
        return self.by_token(np.arange(len(self.counts)))

    @cached_property
    def sizes(self) -> Tensor:
        """The length of each token's sequence."""
        if self.weights is not None:
            return self.sum(self.weights.double()).clamp(min=1)
        return self.by_token(self.totals)

    def by_token(self, numbers: list[int] | np.ndarray, dtype: torch.dtype = torch.long) -> Tensor:
        """Each sequence's number at each of its tokens. One copy to the device is quicker than several launches."""
        return on_device(np.repeat(numbers, self.counts), self.device, dtype)

    def mean_weights(self, sequences: Any, dtype: torch.dtype) -> Tensor:
        """Each token's weight in the mean, over that many sequences, of each sequence's own mean."""
        if self.weights is None:
            return self.by_token(1 / (np.maximum(self.totals, 1) * sequences), dtype)
        return self.weighted((self.sizes.to(dtype) * sequences).reciprocal())

    def sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its sequence."""
        return _SequenceSum.apply(values, self.lengths, self.ids, self.group)

    def mean(self, values: Tensor) -> Tensor:
        sums = self.sum(self.weighted(values))
        return sums / (self.sizes if self.weights is None else self.sizes.to(sums.dtype))

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weights is None else values * self.weights.to(values.dtype)

    def filled(self, value: float, dtype: torch.dtype) -> Tensor:
        """`value` for each token, weighted."""
        return self.weighted(torch.full((self.cuts[-1],), value, dtype=dtype, device=self.device))

    def part(self, span: slice) -> "Sequences":
        """The sequences of a span of tokens that cuts none of them."""
        counts = self.counts[bisect_left(self.cuts, span.start) : bisect_left(self.cuts, span.stop)]
        return Sequences(counts, self.device, weights=None if self.weights is None else self.weights[span])


class UnfinishedSequence(Sequences):
    """A part of one sequence, for its gradient up to a factor. Its sums are 0, where no rule clips or drops a token."""

    def sum(self, values: Tensor) -> Tensor:
        zeros = values - values.detach()
        if zeros.requires_grad:
            # A sum gives all its terms the same gradient.
            zeros.register_hook(torch.ones_like)
        return zeros


class _SequenceSum(torch.autograd.Function):
    """Its own adjoint. Indexing's own gradient would add with atomics, in an order that changes from run to run."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, lengths: Tensor, ids: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        ctx.save_for_backward(lengths, ids)
        if len(values):
            # In float32, the sum of a long sequence's equal gradients drifts.
            sums = torch.segment_reduce(values.double(), "sum", lengths=lengths, unsafe=True)
            if values.dtype == torch.float64:
                # There is no wider dtype, but the drift shows in the sum of the differences from the mean.
                drift = torch.segment_reduce(values - (sums / lengths)[ids], "sum", lengths=lengths, unsafe=True)
                sums += drift.nan_to_num(0, 0, 0)
        else:
            sums = values.new_zeros(len(lengths), dtype=torch.float64)
        if group is not None:
            dist.all_reduce(sums, group=group)
        return sums.to(values.dtype if values.is_floating_point() else torch.float32)[ids]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        return _SequenceSum.apply(grad_output, *ctx.saved_tensors, ctx.group), None, None, None
