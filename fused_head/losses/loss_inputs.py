"""What a loss reads besides the engine's statistics, as flat vectors over the live tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..inputs import Batch, Sequences
from ..inputs.batch import PER_TOKEN, PER_TOKEN_OR_SEQUENCE
from .config import LossConfig
from .normalizers import Counts


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    token_weights: Tensor  # each token's weight in the loss, from the normaliser
    advantages: Tensor | None
    old_logps: Tensor | None
    ref_logps: Tensor | None
    gen_logps: Tensor | None
    rollout_weights: Tensor | None
    fractional_mask: Tensor | None
    live: Tensor | None  # None, unless masked tokens have a place too
    sequences: Sequences | None  # None where the objective may not see whole ones
    counts: Counts
    loops: int
    # The objective's own values: those with an entry for each token, and the rest.
    extras: Mapping[str, Tensor]
    constants: Mapping[str, Any]

    @classmethod
    def of(cls, config: LossConfig, batch: Batch, counts: Counts) -> "LossInputs":
        dtype = torch.float64 if config.conventions.float64 else batch.problem.spec.sum_dtype
        sequences = batch.layout.sequences
        whole = config.sums_sequences or (config.objective.needs == "batch" and batch.layout.has_sequences)
        own_counts = counts._replace(tokens=counts.local_tokens) if config.objective.local else counts
        return cls(
            token_weights=config.normalizer.token_weights(sequences, own_counts, dtype),
            **{name: batch.flat(name, dtype) for name in (*PER_TOKEN, *PER_TOKEN_OR_SEQUENCE)},
            fractional_mask=sequences.weights,
            live=sequences.live,
            sequences=sequences if whole else None,
            counts=counts,
            loops=batch.loops,
            extras=batch.extras,
            constants=batch.constants,
        )

    def part(self, span: slice) -> "LossInputs":
        """The tokens of `span`, which must be whole sequences if the objective sees those."""
        vectors: dict[str, Any] = {name: each[span] for name, each in vars(self).items() if isinstance(each, Tensor)}
        extras = {name: each[span] for name, each in self.extras.items()}
        return replace(self, **vectors, sequences=self.sequences and self.sequences.part(span), extras=extras)
