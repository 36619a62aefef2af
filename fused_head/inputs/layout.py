"""From a padded or packed batch to a flat vector of its live tokens, in order of sequence, and back.

What a masked position holds is left behind here, so that it cannot reach a result.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..utils.checks import check_integers, check_tensor
from ..utils.ranks import from_every_rank
from .sequences import Sequences
from .transfers import on_device, on_host

IGNORED_ID = -100
Boundaries = Tensor | Sequence[int]


class TokenIds(NamedTuple):
    """The argument that holds the ids, and the id that masks a position."""

    name: str = "token_ids"
    ignored: int = IGNORED_ID


TOKEN_IDS = TokenIds()


class Layout(ABC):
    """A batch's shape and sequences, and the checks of tensors against them."""

    ids: Tensor  # of the rows
    sequences: Sequences
    zero_grad_tokens = 0  # how many rows, at the end, belong to sequences without an advantage

    def __init__(self, token_ids: Tensor, cu_seqlens: Boundaries | None, segment_ids: Tensor | None) -> None:
        self.shape, self.device = token_ids.shape, token_ids.device
        self.is_packed = cu_seqlens is not None or segment_ids is not None
        self.has_sequences = self.is_packed or len(self.shape) == 2
        self.batch_size = self.shape[0] if len(self.shape) == 2 else 1
        check_integers("token_ids", token_ids)
        if cu_seqlens is not None and segment_ids is not None:
            raise ValueError("cu_seqlens and segment_ids both mark the sequences; pass only one of them.")
        if segment_ids is not None:
            check_integers("segment_ids", self.check_per_token("segment_ids", segment_ids))
        if cu_seqlens is not None and self.batch_size != 1:
            raise ValueError(
                f"cu_seqlens is for a packed batch, (N,) or (1, N), but token_ids has shape {tuple(self.shape)}; "
                "flatten it, or leave that out if each row is a sequence."
            )

    @abstractmethod
    def select(self, flat: Tensor) -> Tensor:
        """The rows' entries, from an entry for each position."""

    @abstractmethod
    def unflatten(self, values: Tensor, masked: int = 0) -> Tensor:
        """A copy of `values` in the batch's shape, and then any further axes of theirs. The user may edit it."""

    @abstractmethod
    def refuse(self, rows: Tensor, message: str) -> None:
        """`rows` flags the rows that have a bad value."""

    @abstractmethod
    def check_ids(self, vocabulary: int) -> None: ...

    @abstractmethod
    def _has_sequence_count(self, column: Tensor) -> bool:
        """Whether an (n, 1) tensor is to be read by sequence, where it could be a vector of one for each token."""

    @abstractmethod
    def _fits_sequences(self, entries: int) -> bool:
        """Whether that many values are one for each sequence, with or without a packed row's trailing padding."""

    @abstractmethod
    def _refuse_two_readings(self, name: str, entries: int) -> None:
        """For values that fit the tokens and could fit the sequences, unless both readings agree."""

    @abstractmethod
    def _spread(self, by_sequence: Tensor) -> Tensor:
        """Each sequence's value at each of its rows."""

    @abstractmethod
    def _by_sequence_advice(self) -> str: ...

    def flatten(self, name: str, values: Tensor) -> Tensor:
        """A value for each row, from one for each token or for each sequence."""
        return self.select(values.flatten()) if self.is_per_token(name, values) else self._spread(values.flatten())

    def flatten_vectors(self, name: str, values: Tensor) -> Tensor | None:
        """The rows' entries of a tensor with the batch's shape and then more axes, or None if it is no such tensor."""
        check_tensor(name, values, self.device)
        for axes in (2, 1):
            if values.dim() > axes and self._is_batch_shape(values.shape[:axes]):
                return self.select(values.flatten(0, axes - 1))
        return None

    def check_per_token(self, name: str, values: Tensor) -> Tensor:
        check_tensor(name, values, self.device)
        if not self._is_batch_shape(values.shape):
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, but token_ids has {tuple(self.shape)}; give one value for "
                "each token, shifted as token_ids is."
            )
        return values

    def is_per_token(self, name: str, values: Tensor) -> bool:
        """True if `values` has an entry for each token, and False if for each sequence. Otherwise it raises."""
        check_tensor(name, values, self.device)
        is_column = self.has_sequences and values.dim() > 0 and values.shape[1:] in ((), (1,))
        if self._is_batch_shape(values.shape):
            if is_column and self.is_packed:
                self._refuse_two_readings(name, values.shape[0])
            return True
        if is_column and self._fits_sequences(values.shape[0]):
            return False
        advice = self._by_sequence_advice() if self.has_sequences else "cu_seqlens or segment_ids to mark sequences"
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; pass {tuple(self.shape)} for each token, or {advice}."
        )

    def has_one_number_each(self, values: Tensor) -> bool:
        """Whether `values` has one number for each token, or is a column of one for each sequence."""
        return self._is_batch_shape(values.shape) or (values.shape[1:] == (1,) and self._has_sequence_count(values))

    def _is_batch_shape(self, shape: tuple[int, ...]) -> bool:
        """Packed tensors are (N,) or (1, N), and need not all agree on which."""
        batch_size = shape[0] if len(shape) == 2 else 1
        return len(shape) in (1, 2) and shape[-1] == self.shape[-1] and batch_size == self.batch_size


class CompactLayout(Layout):
    """Only the live tokens are rows. Building one waits for the device.

    The device idles until this is done, so it is done in NumPy, whose small steps are quicker than any launch.

    With `advantages`, the sequences that have only zeros go last.
    """

    def __init__(
        self,
        token_ids: Tensor,
        naming: TokenIds = TOKEN_IDS,
        *,
        mask: Tensor | None = None,
        cu_seqlens: Boundaries | None = None,
        segment_ids: Tensor | None = None,
        group: dist.ProcessGroup | None = None,
        advantages: Tensor | None = None,
        fractional_mask: bool = False,
    ) -> None:
        super().__init__(token_ids, cu_seqlens, segment_ids)
        if mask is not None:
            self.check_per_token("mask", mask)
        if advantages is not None:
            check_tensor("advantages", advantages, self.device)
        if cu_seqlens is not None:
            cu_seqlens = cu_seqlens if isinstance(cu_seqlens, Tensor) else torch.as_tensor(cu_seqlens, device="cpu")
            check_integers("cu_seqlens", cu_seqlens)
        token_ids = token_ids.long()
        ids, given, segments, bounds, host_advantages = on_host(token_ids, mask, segment_ids, cu_seqlens, advantages)
        self._naming, self._ids = naming, ids
        live, has_weights = ids != naming.ignored, False
        if given is not None:
            unmasked = given.astype(bool, copy=False)
            live, has_weights = live & unmasked, given is not unmasked and (given != unmasked).any()
        if has_weights and not fractional_mask:
            raise ValueError("mask holds values other than 0 and 1; pass weights as rollout_weights or advantages.")
        self._live = live

        self._order, self._bounds = None, [row * self.shape[-1] for row in range(self.batch_size + 1)]
        if segments is not None:
            self._order, self._bounds = _segment_bounds(segments, live, group, self.device)
        elif cu_seqlens is not None:
            self._bounds = _checked_bounds(bounds.reshape(cu_seqlens.shape), len(live))
        self._counts = self._totals = counts = self._count_by_sequence(live)
        self.count = sum(counts)
        places = self._order
        if self.count < len(live):
            places = live.nonzero()[0] if places is None else places[live[places]]
        self._places = places
        self._sequence_order: list[int] | None = None
        if advantages is not None:
            counts = self._put_zeros_last(advantages, host_advantages)

        self.index: Tensor | None = None
        if self._places is None:
            self._live_ids, self.ids = ids, saveable(token_ids.flatten())
        else:
            self._live_ids = ids[self._places]
            owners = np.array(self._sequence_order or range(len(counts))).repeat(counts)
            table = on_device(np.array([self._places, self._live_ids, owners]), self.device, is_idle=True)
            self.index, self.ids, self._owners = table.unbind()
        weights = self.select(mask.detach().flatten()) if has_weights and mask is not None else None
        self.sequences = Sequences(counts, self.device, group, weights)
        if group is not None:
            self._totals = self.sequences.totals

    def select(self, flat: Tensor) -> Tensor:
        return saveable(flat) if self.index is None else flat.index_select(0, self.index)

    def unflatten(self, values: Tensor, masked: int = 0) -> Tensor:
        shape = self.shape + values.shape[1:]
        if self.index is None:
            return values.reshape(shape).clone()
        return (
            values.new_full((len(self._live), *values.shape[1:]), masked).index_copy_(0, self.index, values).view(shape)
        )

    def refuse(self, rows: Tensor, message: str) -> None:
        if rows.any():
            raise ValueError(message)

    def check_ids(self, vocabulary: int) -> None:
        # Without its sign, a negative id is a very large one.
        if len(outside := self._live_ids[self._live_ids.view(np.uint64) >= vocabulary]):
            raise ValueError(
                f"{self._naming.name} holds {outside[0]} at a live position, but the vocabulary has ids 0 to "
                f"{vocabulary - 1}; to leave that position out, set it to {self._naming.ignored}."
            )

    @property
    def has_ignored_ids(self) -> bool:
        return bool((self._ids == self._naming.ignored).any())

    def checksum(self) -> int:
        """Of the live tokens, their places and their sequences."""
        places = () if self._places is None else self._places
        counts = [*self.sequences.counts, self.zero_grad_tokens]
        return zlib.crc32(np.concatenate([self._live_ids, places, counts]).astype(np.int64).tobytes())

    def _has_sequence_count(self, column: Tensor) -> bool:
        return self.has_sequences and len(column) == len(self._counts)

    def _fits_sequences(self, entries: int) -> bool:
        if entries == len(self._counts):
            return True
        if not self.is_packed or entries > len(self._counts):
            return False
        real = self._real_sequences
        padding_is_last = real[: real.sum()].all()
        return bool(entries == real.sum() or (padding_is_last and entries > real.sum()))

    def _refuse_two_readings(self, name: str, entries: int) -> None:
        if entries == len(self._counts):
            owners = np.repeat(np.arange(entries), self._counts)
            positions = np.arange(entries) if self._order is None else self._order
            if not np.array_equal(owners, positions[self._live[positions]]):
                raise ValueError(
                    f"{name} has {entries} entries, and the batch has as many tokens and as many sequences; pass "
                    f"({entries}, 1) for each sequence, or (1, {entries}) for each token."
                )

    def _spread(self, by_sequence: Tensor) -> Tensor:
        if len(by_sequence) == len(self._counts):
            return by_sequence[self._owners]
        entries = self._entries(len(by_sequence))
        return by_sequence[self.sequences.by_token(entries[self._sequence_order or slice(None)])]

    def _by_sequence_advice(self) -> str:
        real = self._real_sequences.sum() if self.is_packed else len(self._counts)
        without_padding = f", or ({real},) without those after a row's last live token" * int(real < len(self._counts))
        return f"({len(self._counts)},) for each sequence{without_padding}"

    @cached_property
    def _real_sequences(self) -> np.ndarray:
        """Flags all but the padding: the sequences that come after their row's last live token."""
        if self.batch_size == 1 or self._totals is not self._counts:
            return _up_to_the_last(np.array(self._totals) > 0)
        inside = _up_to_the_last(self._live.reshape(self.shape)).ravel()
        return np.array(self._count_by_sequence(inside)) > 0

    def _entries(self, count: int) -> np.ndarray:
        """The place of each sequence's value among `count` of them. That of padding means nothing."""
        return np.arange(count) if count == len(self._counts) else self._real_sequences.cumsum() - 1

    @cached_property
    def _owners(self) -> Tensor:
        """Each live token's sequence, as the caller numbers them."""
        return self.sequences.ids

    def _count_by_sequence(self, flags: np.ndarray) -> list[int]:
        ordered = flags if self._order is None else flags[self._order]
        return [int(np.count_nonzero(ordered[start:stop])) for start, stop in pairwise(self._bounds)]

    def _put_zeros_last(self, advantages: Tensor, values: np.ndarray) -> list[int]:
        """Reorder `_places`, and return the sequences' lengths in their new order."""
        counts = self._counts
        if self.is_per_token("advantages", advantages):
            nonzero = self._count_by_sequence(self._live & (values != 0))
        else:
            nonzero = values.tolist()
            if len(nonzero) < len(counts):
                entries = self._entries(len(nonzero))
                nonzero = [count and nonzero[entry] for count, entry in zip(counts, entries, strict=True)]
        self.zero_grad_tokens = sum(count for count, value in zip(counts, nonzero, strict=True) if value == 0)
        if not self.zero_grad_tokens:
            return counts
        self._sequence_order = order = sorted(range(len(counts)), key=lambda index: nonzero[index] == 0)
        places = np.arange(self.count) if self._places is None else self._places
        cuts = [0, *accumulate(counts)]
        self._places = np.concatenate([places[cuts[index] : cuts[index + 1]] for index in order])
        return [counts[index] for index in order]


def saveable(values: Tensor) -> Tensor:
    """Autograd cannot save a tensor that was made under `inference_mode`, but it can save a copy."""
    return values.clone() if values.is_inference() and not torch.is_inference_mode_enabled() else values


def _checked_bounds(cu_seqlens: np.ndarray, size: int) -> list[int]:
    bounds = cu_seqlens.tolist() if cu_seqlens.ndim == 1 else []
    if not bounds or bounds[0] != 0 or bounds[-1] != size or bounds != sorted(bounds):
        raise ValueError(
            f"cu_seqlens must be a vector that rises from 0 to {size}, the number of positions in token_ids, but is "
            f"{cu_seqlens}. If the tokens were shifted by one, shift it too."
        )
    return bounds


def _segment_bounds(
    segment_ids: np.ndarray, live: np.ndarray, group: dist.ProcessGroup | None, device: torch.device
) -> tuple[np.ndarray | None, list[int]]:
    """The order that sorts the flat `segment_ids`, unless they are sorted, and where each sequence then starts."""
    order = segment_ids.argsort(kind="stable") if (segment_ids[1:] < segment_ids[:-1]).any() else None
    ranked = segment_ids if order is None else segment_ids[order]
    own = ranked[:1].tolist() + ranked[1:][ranked[1:] != ranked[:-1]].tolist()
    present = {segment for rank in from_every_rank(own, group, device) for segment in rank}
    named = {segment for segment in present if segment >= 0}
    # After a gap it would be unclear which of the values by sequence is whose.
    if max(named, default=-1) >= len(named) or (live & (segment_ids < 0)).any():
        raise ValueError(
            "segment_ids must number the sequences 0, 1, 2, ... with no gap, and may be negative only where masked, "
            f"but holds {len(present)} values from {min(present)} to {max(present)}. Renumber them, or pass cu_seqlens."
        )
    return order, ranked.searchsorted(np.arange(len(named) + 1)).tolist()


def _up_to_the_last(flags: np.ndarray) -> np.ndarray:
    """True as far as each row's last flag."""
    return np.logical_or.accumulate(flags[..., ::-1], -1)[..., ::-1]
