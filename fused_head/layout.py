"""From a padded or packed batch to a flat vector of its live tokens, in order of sequence, and back.

Masked slots are left behind here, so nothing that they hold can reach a result.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .sequences import Sequences

IGNORED_ID = -100
Boundaries = Tensor | Sequence[int]


class Layout:
    """Where the live tokens of a batch are. Building one is a call's only wait for the device, on plain input."""

    def __init__(
        self,
        token_ids: Tensor,
        vocabulary: int,
        mask: Tensor | None = None,
        cu_seqlens: Boundaries | None = None,
        segment_ids: Tensor | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.shape, self.device = token_ids.shape, token_ids.device
        self.packed = cu_seqlens is not None or segment_ids is not None
        self.has_sequences = self.packed or len(self.shape) == 2
        check_integers("token_ids", token_ids)
        live = (token_ids != IGNORED_ID).flatten()
        bad_mask = live.new_zeros(())
        if mask is not None:
            mask = self._check_per_token("mask", mask).flatten()
            if mask.dtype != torch.bool:
                bad_mask = (mask != mask.bool()).any()
            live = live & mask.bool()
        ids = token_ids.flatten().long()
        bad_ids = live & (ids != ids.clamp(0, vocabulary - 1))

        order, lengths = self._lengths(live, cu_seqlens, segment_ids, group)
        is_bad_mask, is_bad_id, *counts = torch.cat([bad_mask[None], bad_ids.any()[None], lengths]).tolist()
        if is_bad_mask:
            raise ValueError("mask holds values other than 0 and 1; pass weights as rollout_weights or advantages.")
        if is_bad_id:
            raise ValueError(
                f"token_ids holds {int(ids[bad_ids][0])} at a live position, but the vocabulary has ids 0 to "
                f"{vocabulary - 1}; mask that position, or set it to {IGNORED_ID}."
            )
        self.count = sum(counts)
        self.sequences = Sequences(counts, lengths, group)
        self.index = order
        if self.count < len(live):
            places = torch.nonzero_static(live if order is None else live[order], size=self.count)[:, 0]
            self.index = places if order is None else order[places]
        self.ids = self.take(token_ids).long()

    def take(self, values: Tensor) -> Tensor:
        """The live entries of a tensor whose shape starts with the batch's."""
        flat = values.flatten(0, len(self.shape) - 1)
        return flat if self.index is None else flat.index_select(0, self.index)

    def per_token(self, name: str, values: Tensor) -> Tensor:
        return self.take(self._check_per_token(name, values))

    def spread(self, name: str, values: Tensor) -> Tensor:
        """A value for each live token, from one for each token or for each sequence."""
        check_tensor(name, values, self.device)
        if self._is_per_token(values):
            return self.per_token(name, values)
        count = len(self.sequences.counts)
        if self.has_sequences and values.shape in ((count,), (count, 1)):
            return values.flatten()[self.sequences.ids]
        other = f"({count},) for each sequence" if self.has_sequences else "cu_seqlens or segment_ids to mark sequences"
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}; pass {tuple(self.shape)} for each token, or {other}."
        )

    def restore(self, values: Tensor) -> Tensor:
        """`values` in the batch's shape, with 0 where it is masked."""
        if self.index is not None:
            values = values.new_zeros(self.shape.numel()).index_copy(0, self.index, values)
        return values.reshape(self.shape)

    def _is_per_token(self, values: Tensor) -> bool:
        """Packed tensors are (N,) or (1, N), and need not all agree on which."""
        flat = self.shape.numel()
        single_row = len(self.shape) == 1 or self.shape[0] == 1
        return values.shape == self.shape or (single_row and values.shape in ((flat,), (1, flat)))

    def _check_per_token(self, name: str, values: Tensor) -> Tensor:
        check_tensor(name, values, self.device)
        if not self._is_per_token(values):
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}, but token_ids has {tuple(self.shape)}; give one value for "
                "each token, shifted as token_ids is."
            )
        return values.reshape(self.shape)

    def _lengths(
        self, live: Tensor, cu_seqlens: Boundaries | None, segment_ids: Tensor | None, group: dist.ProcessGroup | None
    ) -> tuple[Tensor | None, Tensor]:
        """The order that brings each sequence's tokens together, if they are not, and its count of live ones."""
        if not self.packed:
            return None, torch.atleast_2d(live.view(self.shape)).sum(1)
        if cu_seqlens is not None and segment_ids is not None:
            raise ValueError("cu_seqlens and segment_ids both mark the sequences; pass only one of them.")
        if len(self.shape) == 2 and self.shape[0] != 1:
            raise ValueError(
                f"{'segment_ids' if cu_seqlens is None else 'cu_seqlens'} is for a packed batch, (N,) or (1, N), but "
                f"token_ids has shape {tuple(self.shape)}; flatten it, or leave that out if each row is a sequence."
            )
        order = None
        if segment_ids is not None:
            order, bounds = _segment_bounds(self._check_per_token("segment_ids", segment_ids).flatten(), live, group)
        else:
            bounds = _checked_bounds(torch.as_tensor(cu_seqlens), len(live)).to(self.device)
        before = torch.nn.functional.pad((live if order is None else live[order]).cumsum(0), (1, 0))
        return order, before[bounds].diff()


def check_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}; convert it with torch.as_tensor.")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the rest of the batch is on {device}; move it there.")


def check_integers(name: str, value: Tensor) -> None:
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, but is {value.dtype}; convert it with .long().")


def _checked_bounds(cu_seqlens: Tensor, size: int) -> Tensor:
    check_integers("cu_seqlens", cu_seqlens)
    bounds = cu_seqlens.tolist() if cu_seqlens.dim() == 1 else []
    if not bounds or bounds[0] != 0 or bounds[-1] != size or bounds != sorted(bounds):
        raise ValueError(
            f"cu_seqlens must be a vector that rises from 0 to {size}, the number of positions in token_ids, but is "
            f"{cu_seqlens}. If the tokens were shifted by one, shift it too."
        )
    return cu_seqlens.long()


def _segment_bounds(segment_ids: Tensor, live: Tensor, group: dist.ProcessGroup | None) -> tuple[Tensor | None, Tensor]:
    check_integers("segment_ids", segment_ids)
    ranked, order = segment_ids.long().sort(stable=True)
    present = set(ranked.unique_consecutive().tolist())
    if group is not None:
        everywhere: list[set[int]] = [set()] * dist.get_world_size(group)
        dist.all_gather_object(everywhere, present, group=group)
        present = set().union(*everywhere)
    named = {each for each in present if each >= 0}
    # A gap would count as an empty sequence, and silently change the normaliser.
    if max(named, default=-1) >= len(named) or (live & (segment_ids < 0)).any():
        raise ValueError(
            "segment_ids must number the sequences 0, 1, 2, ... with no gap, and may be negative only where masked, "
            f"but holds {len(present)} values from {min(present)} to {max(present)}. Renumber them, or pass cu_seqlens."
        )
    bounds = torch.searchsorted(ranked, torch.arange(len(named) + 1, device=ranked.device))
    return None if torch.equal(ranked, segment_ids.long()) else order, bounds
