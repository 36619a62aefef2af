"""A batch under `torch.compile(fullgraph=True)` or in a CUDA graph, where the mask is data and cannot be read.

Every position is then a row. A masked one holds zeros, and has no weight. A bad value cannot raise an error, so the
results of the tokens that it touches become NaN.
"""

from typing import Any

import torch
from torch import Tensor

from ..utils.checks import check_integers, check_tensor
from .layout import TOKEN_IDS, Boundaries, Layout, TokenIds
from .sequences import Sequences


class FixedSequences(Sequences):
    """`ids` names each position's sequence. There are at most `capacity`, and `lengths` has an entry for each.

    Where each fills a row of `width` positions, rows are summed and repeated. Indexing by `ids` takes atomic additions,
    which Inductor cannot compile for a CPU's threads when it sees that neighbours have one id.
    """

    live: Tensor

    def __init__(self, ids: Tensor, live: Tensor, capacity: int, width: int | None = None) -> None:
        self.device, self.group = ids.device, None
        self.live, self.weights = live, live
        self.capacity, self.width, self._ids = capacity, width, ids
        self._lengths = self.sums(live.double())

    @property
    def ids(self) -> Tensor:
        return self._ids

    @property
    def lengths(self) -> Tensor:
        return self._lengths

    @property
    def num_tokens(self) -> Any:
        return self._lengths.sum()

    @property
    def num_nonempty(self) -> Any:
        return self._lengths.sign().sum()

    @property
    def sizes(self) -> Tensor:
        return self.for_each_token(self._lengths).clamp(min=1)

    def sum(self, values: Tensor) -> Tensor:
        sums = self.for_each_token(self.sums(self.weighted(values).double()))
        return sums.to(values.dtype if values.is_floating_point() else torch.float32)

    def weighted(self, values: Tensor) -> Tensor:
        return values.masked_fill(~self.live, 0)

    def filled(self, value: Any, dtype: torch.dtype) -> Tensor:
        return self.live.to(dtype) * value

    def sums(self, values: Tensor) -> Tensor:
        """One for each sequence. In float64, the order of the additions does not show in a float32 result."""
        if self.width is not None:
            return values.reshape(self.capacity, self.width).sum(1)
        return values.new_zeros(self.capacity).index_add(0, self._ids, values)

    def for_each_token(self, by_sequence: Tensor) -> Tensor:
        return by_sequence[self._ids] if self.width is None else by_sequence.repeat_interleave(self.width, 0)


class FixedLayout(Layout):
    """`live` marks the rows that are not masked, and `bad` those that a bad value touches."""

    sequences: FixedSequences

    def __init__(
        self,
        token_ids: Tensor,
        naming: TokenIds = TOKEN_IDS,
        *,
        mask: Tensor | None,
        cu_seqlens: Boundaries | None,
        segment_ids: Tensor | None,
    ) -> None:
        super().__init__(token_ids, cu_seqlens, segment_ids)
        ids = token_ids.flatten().long()
        self.live = ids != naming.ignored
        self.bad = torch.zeros_like(self.live)
        if mask is not None:
            mask = self.check_per_token("mask", mask).flatten()
            self.live = self.live & mask.bool()
            self.bad = self.bad if mask.dtype == torch.bool else mask != 1
        # With the empty sequences. Under `segment_ids` it is on the device.
        self._sequence_count: Any
        if segment_ids is not None:
            self._read_segments(segment_ids.flatten().long())
        elif cu_seqlens is not None:
            self._read_bounds(cu_seqlens)
        else:
            self._sequence_count, width = self.batch_size, self.shape[-1]
            self.sequences = FixedSequences(self._positions() // width, self.live, self.batch_size, width)
        self.ids = self.select(ids)

    def select(self, flat: Tensor, masked: int = 0) -> Tensor:
        return flat.masked_fill(~self.live[(..., *[None] * (flat.dim() - 1))], masked)

    def unflatten(self, values: Tensor, masked: int = 0) -> Tensor:
        return self.select(values, masked).reshape(*self.shape, *values.shape[1:])

    def refuse(self, rows: Tensor, message: str = "") -> None:
        self.bad = self.bad | rows

    def check_ids(self, vocabulary: int) -> None:
        inside = self.ids.clamp(0, vocabulary - 1)
        self.refuse(inside != self.ids)
        self.ids = inside

    def checked(self, values: Tensor) -> Tensor:
        """A result with 0 where it is masked and NaN where it is bad. A product makes the gradient NaN too."""
        factors = torch.where(self.bad & self.live, torch.nan, 1.0)
        return self.select(values * (factors if values.dim() == 1 else factors[:, None]))

    def _has_sequence_count(self, column: Tensor) -> bool:
        if isinstance(self._sequence_count, Tensor):
            return not self._is_batch_shape(column.shape[:1])
        return self.has_sequences and column.shape[0] == self._sequence_count

    def _fits_sequences(self, entries: int) -> bool:
        if not self.is_packed:
            return entries == self._sequence_count
        if entries > self.sequences.capacity:
            return False
        if not self._has_every_sequence(entries):
            real = self._real_sequences()
            padding_is_last = (real[1:] <= real[:-1]).all()
            fits = (real.sum() == entries) | (padding_is_last & (real.sum() < entries))
            self.refuse(~((self._sequence_count == entries) | (fits & (self._sequence_count > entries))))
        return True

    def _refuse_two_readings(self, name: str, entries: int) -> None:
        if isinstance(self._sequence_count, Tensor) or self._sequence_count == entries:
            out_of_order = (self.live & (self.sequences.ids != self._positions())).any()
            self.refuse(out_of_order & (self._sequence_count == entries))

    def _spread(self, by_sequence: Tensor) -> Tensor:
        count, entries = by_sequence.shape[0], self.sequences.ids
        if count == 0:
            return by_sequence.new_zeros(entries.shape)
        if self._has_every_sequence(count):
            return self.select(self.sequences.for_each_token(by_sequence))
        if self.is_packed and self.batch_size > 1:
            without_padding = self._real_sequences().cumsum(0)[entries] - 1
            entries = torch.where(self._sequence_count == count, entries, without_padding)
        return self.select(by_sequence[entries.clamp(0, count - 1)])

    def _by_sequence_advice(self) -> str:
        count = "S" if isinstance(self._sequence_count, Tensor) else int(self._sequence_count)
        return f"({count},) for each sequence"

    def _has_every_sequence(self, entries: int) -> bool:
        """Whether that is known without the device."""
        return not isinstance(self._sequence_count, Tensor) and entries == self._sequence_count

    def _real_sequences(self) -> Tensor:
        """1 for all but the padding: the sequences that come after their row's last live token."""
        if self.batch_size == 1:
            return _up_to_the_last(self.sequences.lengths)
        inside = _up_to_the_last(self.live.view(self.shape)).flatten() * self._numbered
        return self.sequences.sums(inside).sign()

    def _positions(self) -> Tensor:
        return torch.arange(self.live.shape[0], device=self.device)

    def _read_segments(self, segment_ids: Tensor) -> None:
        size, self._numbered = segment_ids.shape[0], segment_ids >= 0
        self.sequences = FixedSequences(segment_ids.clamp(0, size - 1), self.live, size)
        self._sequence_count = segment_ids.amax().clamp(min=-1) + 1
        has_gap = self.sequences.sums(self._numbered.long()).sign().sum() != self._sequence_count
        self.refuse(has_gap | (self.live & ~self._numbered).any())

    def _read_bounds(self, cu_seqlens: Boundaries) -> None:
        if not torch.compiler.is_dynamo_compiling():
            # A copy from the CPU would be captured with the numbers of this call.
            check_tensor("In a CUDA graph, cu_seqlens", cu_seqlens, self.device)
        bounds = torch.as_tensor(cu_seqlens, device=self.device)
        check_integers("cu_seqlens", bounds)
        if bounds.dim() != 1 or bounds.shape[0] < 2:
            raise ValueError("cu_seqlens must be a vector that rises from 0 to the number of positions in token_ids.")
        self.refuse((bounds[0] != 0) | (bounds[-1] != self.live.shape[0]) | (bounds[1:] < bounds[:-1]).any())
        self._sequence_count = count = bounds.shape[0] - 1
        ids = torch.bucketize(self._positions(), bounds.long(), right=True) - 1
        width = ids.shape[0] if count == 1 else None
        self.sequences = FixedSequences(ids.clamp(0, count - 1), self.live, count, width)


def _up_to_the_last(values: Tensor) -> Tensor:
    """1 as far as each row's last value that is not 0, and then 0."""
    return (values.flip(-1).cumsum(-1).flip(-1) > 0).long()
