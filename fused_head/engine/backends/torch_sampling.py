"""The draw of `entries.py` in plain PyTorch."""

import torch
from torch import Tensor

from ...utils.tracing import has_fixed_shapes, untraceable
from ..entries import DENSEST, FILL, RISES, Entries, Seed


def random_starts(seed: Seed, count: int) -> Tensor:
    """Where each row's first point lies, from 0 to 1."""
    device = seed.value.device
    if has_fixed_shapes(seed.value):
        raise untraceable('grad_samples with backend="torch"', "Use the Triton back end")
    generator = torch.Generator(device).manual_seed(int(seed.value))
    return torch.rand(seed.first_row + count, generator=generator, dtype=torch.float64, device=device)[-count:]


def draw(scores: Tensor, terms: Tensor, total: Tensor, starts: Tensor, out: Entries) -> None:
    """Fill `out` from `terms`: exp(u), with 0 at the target and wherever else there is no gradient."""
    slots = out.ids.shape[1] - 1
    whole = terms.count_nonzero(1) <= slots
    lengths = (terms * _density(terms, total[:, None], slots)).clamp_(max=1)
    lengths = torch.where(whole[:, None], terms > 0, lengths)
    ends = lengths.cumsum(1, dtype=torch.float64)
    # In a whole row the lengths are 0 or 1, and points in their middles are safe from rounding.
    points = starts.masked_fill(whole, 0.5)[:, None] + torch.arange(slots, device=terms.device)
    unused = ~(points < ends[:, -1:])
    ids = torch.searchsorted(ends, points, right=True).masked_fill_(unused, 0)
    found = (ids, scores.gather(1, ids), terms.gather(1, ids) / lengths.gather(1, ids))
    for place, values in zip(out[:3], found, strict=True):
        place[:, 0], place[:, 1:] = 0, values.masked_fill_(unused, 0)
    out.whole.copy_(whole)


def _density(terms: Tensor, total: Tensor, slots: int) -> Tensor:
    """Newton's method on the line's length, which is concave in the density, so that no step overshoots."""
    room = FILL * slots
    density = (room / terms.sum(1, keepdim=True)).clamp(max=torch.finfo(terms.dtype).max / 4)
    densest = torch.maximum(density, DENSEST * slots / total)
    for _ in range(RISES):
        certain = terms >= 1 / density
        tail = terms.masked_fill(certain, 0).sum(1, keepdim=True)
        density = ((room - certain.count_nonzero(1)[:, None]) / tail).clamp(density, densest)
    return density
