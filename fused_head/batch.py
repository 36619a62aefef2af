"""A loss call's tensors besides the hidden states, as flat vectors over its live tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from .normalizers import Counts
from .sequences import Sequences


@dataclass(frozen=True)
class Batch:
    """`shares` weigh each token's loss. `sequences` is None where the objective may not see whole ones."""

    shares: Tensor
    advantages: Tensor | None
    old_logps: Tensor | None
    ref_logps: Tensor | None
    gen_logps: Tensor | None
    rollout_weights: Tensor | None
    sequences: Sequences | None
    counts: Counts
    loops: int
    # The objective's own values: those with an entry for each token, and the rest.
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)

    def part(self, span: slice) -> "Batch":
        """The tokens of `span`, which must be whole sequences if the objective sees those."""
        sequences = None if self.sequences is None else self.sequences.part(span)
        vectors: dict[str, Any] = {name: each[span] for name, each in vars(self).items() if isinstance(each, Tensor)}
        extras = {name: each[span] for name, each in self.extras.items()}
        return replace(self, **vectors, sequences=sequences, extras=extras)
