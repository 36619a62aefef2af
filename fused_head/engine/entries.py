"""A few weighted entries of each softmax row, which stand for the whole row in the backward pass.

Leave the target out, and lay the other entries end to end on a line, each with the length `min(1, density * p)`.
Put points on the line, 1 apart from a random start, and keep the entries that they fall on. An entry's chance of being
kept is its length, so dividing by that makes any sum over the row right in expectation. Entries with
`p >= 1 / density` are always kept, and are exact.

The density starts at `slots / (1 - p_target)`, which always fits the slots and bounds a log-prob's expected squared
error by `(1 - p_target)**2 / slots`. It then rises to use the slots that large entries leave free. A row with no more
entries than slots is kept whole.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Near this many slots the sparse products take as long as dense matmuls.
MAX_SLOTS = 1024
# The share of the slots that the line aims to fill. The margin absorbs rounding.
FILL = 0.995
# How often the density may rise. On a trained model's rows the first rise cuts the error by 60%, and a second by 11%.
RISES = 1
# The density rises to this many times the slots at most. Past that, confident rows would fill their slots with
# entries too small to matter: on a trained model's rows this saves over a third of the work and adds 1% to the error.
DENSEST = 16
# A common token has a term in most rows. Its sum is cut at multiples of this, and the pieces run side by side.
PIECE = 512


class Entries(NamedTuple):
    """(n, slots) tensors. Slot 0 is left for the target; it and every unused slot hold zeros."""

    ids: Tensor  # int32
    logits: Tensor
    terms: Tensor  # exp(u), divided by the entry's chance of being kept
    whole: Tensor  # (n,): whether the slots hold every entry of the row, so that nothing is estimated

    @classmethod
    def empty(cls, like: Tensor, slots: int) -> "Entries":
        """Room for a row of entries for each element of `like`, in its dtype."""
        count = like.shape[0]
        return cls(
            like.new_empty(count, slots, dtype=torch.int32),
            like.new_empty(count, slots),
            like.new_empty(count, slots),
            like.new_empty(count, dtype=torch.bool),
        )

    def at(self, rows: slice) -> "Entries":
        return Entries(*(field[rows] for field in self))


class Seed(NamedTuple):
    """A chunk's source of randomness. Each row of a call has its own stream, however the call is cut into chunks."""

    value: Tensor  # one int64, on the device
    first_row: int
