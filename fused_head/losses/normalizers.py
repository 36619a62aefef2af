"""Each token's weight in the loss."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inputs import Sequences
from ..utils.checks import check_choice, check_count

NORMALIZERS = ("token_mean", "sequence_mean", "constant_length", "sequence_sum", "sum")


class Counts(NamedTuple):
    """The denominators: live tokens, and sequences with the empty ones. None is below 1.

    Each is a number, or a 0-d tensor where the mask cannot be read.
    """

    tokens: Any
    sequences: Any
    local_tokens: Any  # this micro-batch's tokens, times the number of the step's micro-batches


@dataclass(frozen=True)
class Normalizer:
    normalizer: str
    max_completion_length: int | None = None

    def __post_init__(self) -> None:
        check_choice("normalizer", self.normalizer, NORMALIZERS)
        if self.normalizer != "constant_length":
            if self.max_completion_length is not None:
                raise ValueError(
                    f'max_completion_length has no effect under normalizer="{self.normalizer}"; leave it out, or '
                    'pass normalizer="constant_length".'
                )
        elif self.max_completion_length is None:
            raise ValueError('normalizer="constant_length", which dr_grpo uses, needs max_completion_length; pass it.')
        else:
            check_count("max_completion_length", self.max_completion_length)

    @property
    def needs_sequences(self) -> bool:
        return self.normalizer not in ("token_mean", "sum")

    def token_weights(self, sequences: Sequences, counts: Counts, dtype: torch.dtype) -> Tensor:
        if self.normalizer == "sequence_mean":
            return sequences.mean_weights(counts.sequences, dtype)
        denominator = {
            "token_mean": counts.tokens,
            "constant_length": counts.sequences * (self.max_completion_length or 1),
            "sequence_sum": counts.sequences,
            "sum": 1,
        }[self.normalizer]
        return sequences.filled(1 / denominator, dtype)
