"""A batch under `torch.compile(fullgraph=True)` or in a CUDA graph, where the mask is data and cannot be read.

Every position is then a row. A masked one holds zeros, and has no weight. A bad value cannot raise an error, so the
results of the tokens that it touches become NaN.
"""

from typing import Any

import torch
from torch import Tensor

from ..utils.checks import check_integers, check_tensor
from .boundaries import Boundaries
from .layout import IGNORED_ID, Layout
from .sequences import Sequences


class FixedSequences(Sequences):
    """`ids` names each position's sequence, of which there are `number`, and at most `most`."""

    live: Tensor

    def __init__(self, ids: Tensor, live: Tensor, most: int, number: Tensor | int) -> None:
        self.live, self.most, self.number, self._ids, self.device, self.group = (
            live,
            most,
            number,
            ids,
            ids.device,
            None,
        )
        self.weights, self._lengths = live, self._sums(live.double())

    @property
    def ids(self) -> Tensor:
        return self._ids

    @property
    def num_tokens(self) -> Any:
        return self._lengths.sum()

    @property
    def num_nonempty(self) -> Any:
        return (self._lengths > 0).sum()

    @property
    def sizes(self) -> Tensor:
        return self._lengths[self._ids].clamp(min=1)

    def sum(self, values: Tensor) -> Tensor:
        sums = self._sums(self.weighted(values).double())[self._ids]
        return sums.to(values.dtype if values.is_floating_point() else torch.float32)

    def weighted(self, values: Tensor) -> Tensor:
        return values.masked_fill(~self.live, 0)

    def filled(self, value: Any, dtype: torch.dtype) -> Tensor:
        return self.live.to(dtype) * value

    def _sums(self, values: Tensor) -> Tensor:
        """In float64, where the order of the additions does not show in a float32 result."""
        return values.new_zeros(self.most).index_add(0, self._ids, values)


class FixedLayout(Layout):
    """`live` marks the rows that are not masked, and `bad` those that a bad value touches."""

    sequences: FixedSequences

    def __init__(
        self, token_ids: Tensor, *, mask: Tensor | None, cu_seqlens: Boundaries | None, segment_ids: Tensor | None
    ) -> None:
        self.shape, self.device, self.index, self.zero_grad_tokens = token_ids.shape, token_ids.device, None, 0
        self.has_sequences = cu_seqlens is not None or segment_ids is not None or token_ids.dim() == 2
        check_integers("token_ids", token_ids)
        self._check_boundaries(cu_seqlens, segment_ids)
        ids = token_ids.flatten().long()
        live, self.bad = ids != IGNORED_ID, torch.zeros_like(ids, dtype=torch.bool)
        if mask is not None:
            mask = self.check_per_token("mask", mask).flatten()
            live = live & mask.bool()
            self.bad = self.bad if mask.dtype == torch.bool else mask != 1
        self.live, self._by_segments, self._one_token_each = live, segment_ids is not None, False
        self.sequences = FixedSequences(*self._sequences(cu_seqlens, segment_ids, live))
        self._sequence_count, self.ids = self.sequences.most, self._live(ids)

    def refuse(self, rows: Tensor, message: str) -> None:
        self.bad = self.bad | rows

    def checked(self, values: Tensor) -> Tensor:
        """A result with 0 where it is masked and NaN where it is bad. A product makes the gradient NaN too."""
        factors = torch.where(self.bad & self.live, torch.nan, 1.0)
        return self._live(values * (factors if values.dim() == 1 else factors[:, None]))

    def check_ids(self, vocabulary: int) -> None:
        inside = self.ids.clamp(0, vocabulary - 1)
        self.bad, self.ids = self.bad | (inside != self.ids), inside

    def flatten(self, name: str, values: Tensor) -> Tensor:
        if self.is_per_token(name, values):
            return self.flatten_per_token(values)
        return self._live(values.flatten()[self.sequences.ids.clamp(max=values.shape[0] - 1)])

    def unflatten(self, values: Tensor, masked: int = 0) -> Tensor:
        return self._live(values, masked).reshape(*self.shape, *values.shape[1:])

    def is_per_token(self, name: str, values: Tensor) -> bool:
        if not self._by_segments:
            return self._is_batch_shape(values.shape) if self.shape[-1] == 1 else super().is_per_token(name, values)
        # The number of sequences is on the device.
        check_tensor(name, values, self.device)
        if self._is_batch_shape(values.shape):
            if values.dim() == 1:
                in_order = (self.sequences.ids == torch.arange(values.shape[0], device=self.device)).all()
                self.bad = self.bad | ((self.sequences.number == values.shape[0]) & ~in_order)
            return True
        if values.dim() != 1 and values.shape[1:] != (1,):
            raise ValueError(f"{name} must have an entry for each token or for each sequence.")
        self.bad = self.bad | (self.sequences.number != values.shape[0])
        return False

    def has_one_number_each(self, values: Tensor) -> bool:
        if self._by_segments and values.shape[1:] == (1,) and not self._is_batch_shape(values.shape[:1]):
            return True
        return super().has_one_number_each(values)

    def _live(self, flat: Tensor, masked: int = 0) -> Tensor:
        return flat.masked_fill(~self.live[(..., *[None] * (flat.dim() - 1))], masked)

    def _sequences(
        self, cu_seqlens: Boundaries | None, segment_ids: Tensor | None, live: Tensor
    ) -> tuple[Tensor, Tensor, int, Tensor | int]:
        size = live.shape[0]
        places = torch.arange(size, device=self.device)
        if segment_ids is not None:
            given = segment_ids.flatten().long()
            ids, number = given.clamp(0, size - 1), given.amax().clamp(min=-1) + 1
            present = torch.zeros_like(ids).index_add(0, ids, (given >= 0).long()) > 0
            self.bad = self.bad | (present.sum() != number) | (live & (given < 0)).any()
            return ids, live, size, number
        if cu_seqlens is None:
            rows = self.shape[0] if len(self.shape) == 2 else 1
            return places // self.shape[-1], live, rows, rows
        if not torch.compiler.is_dynamo_compiling():
            # A copy from the CPU would be captured with the numbers of this call.
            check_tensor("In a CUDA graph, cu_seqlens", cu_seqlens, self.device)
        bounds = torch.as_tensor(cu_seqlens, device=self.device)
        check_integers("cu_seqlens", bounds)
        self.bad = self.bad | (bounds[0] != 0) | (bounds[-1] != size) | (bounds[1:] < bounds[:-1]).any()
        count = bounds.shape[0] - 1
        return (torch.bucketize(places, bounds.long(), right=True) - 1).clamp(0, count - 1), live, count, count
