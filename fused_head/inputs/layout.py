"""From a padded or packed batch to a flat vector of its live tokens, in order of sequence, and back.

Masked slots are left behind here, so nothing that they hold can reach a result.
"""

import zlib
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..utils.checks import check_integers, check_tensor
from .boundaries import Boundaries, checked_bounds, segment_bounds
from .sequences import Sequences

IGNORED_ID = -100


class Layout:
    """Where the live tokens of a batch are. Building one waits for the device.

    The device idles until this is done, so it is done in NumPy, whose small steps are quicker than any launch.

    With `advantages`, the sequences that have only zeros go last, and `zero_grad_tokens` counts their tokens.
    """

    def __init__(
        self,
        token_ids: Tensor,
        *,
        mask: Tensor | None = None,
        cu_seqlens: Boundaries | None = None,
        segment_ids: Tensor | None = None,
        group: dist.ProcessGroup | None = None,
        advantages: Tensor | None = None,
        fractional_mask: bool = False,
    ) -> None:
        self.shape, self.device = token_ids.shape, token_ids.device
        self.has_sequences = cu_seqlens is not None or segment_ids is not None or len(self.shape) == 2
        check_integers("token_ids", token_ids)
        ids = _numpy(token_ids := token_ids.long())
        given = np.ones(len(ids), bool) if mask is None else _numpy(self.check_per_token("mask", mask))
        unmasked, ignored = given.astype(bool, copy=False), ids == IGNORED_ID
        weighs = given is not unmasked and (given != unmasked).any()
        if weighs and not fractional_mask:
            raise ValueError("mask holds values other than 0 and 1; pass weights as rollout_weights or advantages.")
        live = unmasked & ~ignored
        order, bounds = self._boundaries(live, cu_seqlens, segment_ids, group)

        def per_sequence(flags: np.ndarray) -> list[int]:
            ordered = flags if order is None else flags[order]
            return [int(np.count_nonzero(ordered[start:stop])) for start, stop in pairwise(bounds)]

        counts, places = per_sequence(live), order
        self.count, self.unmasked, self.has_ignored_ids = sum(counts), np.count_nonzero(unmasked), ignored.any()
        if self.count < len(live):
            places = live.nonzero()[0] if order is None else order[live[order]]
        # Whether each live token's position is also the number of its sequence.
        self._one_token_each = len(counts) == len(live) and np.array_equal(
            np.repeat(np.arange(len(counts)), counts), np.arange(len(live)) if places is None else places
        )
        self.zero_grad_tokens, self._sequence_count = 0, len(counts)
        self._sequence_order: list[int] | None = None
        if advantages is not None:
            by_token = self.is_per_token("advantages", advantages)
            nonzero = per_sequence(live & _numpy(advantages.bool())) if by_token else advantages.flatten().tolist()
            counts, places = self._zeros_last(counts, places, nonzero)
        self._places, self._live_ids = places, ids if places is None else ids[places]
        self.index = None if places is None else torch.from_numpy(places).to(self.device, non_blocking=True)
        weights = self.flatten_per_token(mask.detach()) if weighs and mask is not None else None
        self.sequences = Sequences(counts, self.device, group, weights)
        self.ids = self.flatten_per_token(token_ids)

    def flatten(self, name: str, values: Tensor) -> Tensor:
        """A value for each live token, from one for each token or for each sequence."""
        return self.flatten_per_token(values) if self.is_per_token(name, values) else values.flatten()[self._owners]

    def flatten_per_token(self, values: Tensor) -> Tensor:
        return self._live(values.flatten())

    def flatten_vectors(self, name: str, values: Tensor) -> Tensor | None:
        """The live entries of a tensor with the batch's shape and then more axes, or None if it is no such tensor."""
        check_tensor(name, values, self.device)
        for axes in (2, 1):
            if values.dim() > axes and self._is_batch_shape(values.shape[:axes]):
                return self._live(values.flatten(0, axes - 1))
        return None

    def unflatten(self, values: Tensor, masked: int = 0) -> Tensor:
        """`values` in the batch's shape, and then any further axes of theirs."""
        if self.index is not None:
            values = values.new_full((self.shape.numel(), *values.shape[1:]), masked).index_copy(0, self.index, values)
        return values.reshape(self.shape + values.shape[1:])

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
        count, by_token = self._sequence_count, self._is_batch_shape(values.shape)
        by_sequence = (
            self.has_sequences and values.dim() > 0 and values.shape[1:] in ((), (1,)) and values.shape[0] == count
        )
        if by_token and by_sequence and not self._one_token_each:
            raise ValueError(
                f"{name} has {count} entries, and the batch has as many tokens and as many sequences; pass "
                f"({count}, 1) for each sequence, or (1, {count}) for each token."
            )
        if by_token or by_sequence:
            return by_token
        other = f"({count},) for each sequence" if self.has_sequences else "cu_seqlens or segment_ids to mark sequences"
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; pass {tuple(self.shape)} for each token, or {other}."
        )

    def has_one_number_each(self, values: Tensor) -> bool:
        """Whether `values` has one number for each token, or a column of one for each sequence."""
        return self._is_batch_shape(values.shape) or (self.has_sequences and values.shape == (self._sequence_count, 1))

    def refuse(self, rows: Tensor, message: str) -> None:
        """`rows` flags the live tokens that have a bad value."""
        if rows.any():
            raise ValueError(message)

    def check_ids(self, vocabulary: int) -> None:
        for each in (int(self._live_ids.min()), int(self._live_ids.max())) if self.count else ():
            if not 0 <= each < vocabulary:
                raise ValueError(
                    f"token_ids holds {each} at a live position, but the vocabulary has ids 0 to {vocabulary - 1}; "
                    f"mask that position, or set it to {IGNORED_ID}."
                )

    def checksum(self) -> int:
        """Of the live tokens, their places and their sequences."""
        places, counts = () if self._places is None else self._places, [*self.sequences.counts, self.zero_grad_tokens]
        return zlib.crc32(np.concatenate([self._live_ids, places, counts]).astype(np.int64).tobytes())

    def _live(self, flat: Tensor) -> Tensor:
        return flat if self.index is None else flat.index_select(0, self.index)

    def _is_batch_shape(self, shape: tuple[int, ...]) -> bool:
        """Packed tensors are (N,) or (1, N), and need not all agree on which."""
        return (
            len(shape) in (1, 2)
            and shape[-1] == self.shape[-1]
            and (shape[0] if len(shape) == 2 else 1) == (self.shape[0] if len(self.shape) == 2 else 1)
        )

    @cached_property
    def _owners(self) -> Tensor:
        """Each live token's sequence, as the caller numbers them."""
        if self._sequence_order is None:
            return self.sequences.ids
        return self.sequences.by_token(self._sequence_order)

    def _check_boundaries(self, cu_seqlens: Boundaries | None, segment_ids: Tensor | None) -> None:
        if cu_seqlens is not None and segment_ids is not None:
            raise ValueError("cu_seqlens and segment_ids both mark the sequences; pass only one of them.")
        if segment_ids is not None:
            check_integers("segment_ids", self.check_per_token("segment_ids", segment_ids))
        if cu_seqlens is not None and len(self.shape) == 2 and self.shape[0] != 1:
            raise ValueError(
                f"cu_seqlens is for a packed batch, (N,) or (1, N), but token_ids has shape {tuple(self.shape)}; "
                "flatten it, or leave that out if each row is a sequence."
            )

    def _boundaries(
        self,
        live: np.ndarray,
        cu_seqlens: Boundaries | None,
        segment_ids: Tensor | None,
        group: dist.ProcessGroup | None,
    ) -> tuple[np.ndarray | None, list[int]]:
        """The order that brings each sequence together, if it is not, and where each starts."""
        self._check_boundaries(cu_seqlens, segment_ids)
        if segment_ids is not None:
            return segment_bounds(_numpy(segment_ids), live, group, self.device)
        if cu_seqlens is None:
            return None, [row * self.shape[-1] for row in range(self.shape[:-1].numel() + 1)]
        return None, checked_bounds(torch.as_tensor(cu_seqlens, device="cpu"), len(live))

    def _zeros_last(
        self, counts: list[int], places: np.ndarray | None, nonzero: list[int]
    ) -> tuple[list[int], np.ndarray | None]:
        """The sequences' lengths and the tokens' places, in their new order."""
        self.zero_grad_tokens = sum(count for count, each in zip(counts, nonzero, strict=True) if each == 0)
        if not self.zero_grad_tokens:
            return counts, places
        self._sequence_order = order = sorted(range(len(counts)), key=lambda each: nonzero[each] == 0)
        places, cuts = np.arange(self.count) if places is None else places, [0, *accumulate(counts)]
        return [counts[each] for each in order], np.concatenate([places[cuts[each] : cuts[each + 1]] for each in order])


def _numpy(values: Tensor) -> np.ndarray:
    """Flat, and only to be read. NumPy has no bf16 or 8-bit floats."""
    values = values.cpu()
    return (values.detach().double() if values.is_floating_point() else values).numpy().ravel()
