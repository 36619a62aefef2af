"""Where the sequences of a packed batch start, from `cu_seqlens` or `segment_ids`."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..utils.checks import check_integers
from ..utils.ranks import from_every_rank

Boundaries = Tensor | Sequence[int]


def checked_bounds(cu_seqlens: Tensor, size: int) -> list[int]:
    check_integers("cu_seqlens", cu_seqlens)
    bounds = cu_seqlens.tolist() if cu_seqlens.dim() == 1 else []
    if not bounds or bounds[0] != 0 or bounds[-1] != size or bounds != sorted(bounds):
        raise ValueError(
            f"cu_seqlens must be a vector that rises from 0 to {size}, the number of positions in token_ids, but is "
            f"{cu_seqlens}. If the tokens were shifted by one, shift it too."
        )
    return bounds


def segment_bounds(
    segment_ids: np.ndarray, live: np.ndarray, group: dist.ProcessGroup | None, device: torch.device
) -> tuple[np.ndarray | None, list[int]]:
    """The order that sorts the flat `segment_ids`, unless they are sorted, and where each sequence then starts."""
    order = segment_ids.argsort(kind="stable") if (segment_ids[1:] < segment_ids[:-1]).any() else None
    ranked = segment_ids if order is None else segment_ids[order]
    own = ranked[:1].tolist() + ranked[1:][ranked[1:] != ranked[:-1]].tolist()
    present = {each for rank in from_every_rank(own, group, device) for each in rank}
    named = {each for each in present if each >= 0}
    # A gap would count as an empty sequence, and silently change the normaliser.
    if max(named, default=-1) >= len(named) or (live & (segment_ids < 0)).any():
        raise ValueError(
            "segment_ids must number the sequences 0, 1, 2, ... with no gap, and may be negative only where masked, "
            f"but holds {len(present)} values from {min(present)} to {max(present)}. Renumber them, or pass cu_seqlens."
        )
    return order, ranked.searchsorted(np.arange(len(named) + 1)).tolist()
