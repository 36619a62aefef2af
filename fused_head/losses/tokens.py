"""What an objective sees."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.functional import hardtanh

from ..inputs import Sequences

LOG_RATIO_LIMIT = 20.0


def limited(log_ratio: Tensor) -> Tensor:
    """Every log-ratio is clamped before `exp`, so that no finite input gives NaN."""
    # A clamp, whose derivative takes one launch where that of `clamp` takes five.
    return hardtanh(log_ratio, -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)


def ratio_of(log_ratio: Tensor) -> Tensor:
    return limited(log_ratio).exp()


@dataclass(frozen=True, eq=False)
class Tokens:
    """Some live tokens of a batch, flat and in order of sequence. Every tensor has one entry for each.

    logps, entropy: the current policy's; differentiable.
    score_logps, logsumexp: its (n, K) log-probs at the call's `score_ids`, and its logits' logsumexp; differentiable.
    advantages: constants.
    log_ratio: `logps` less the old log-probs; without old ones it is 0, and still has its gradient.
    ratio: exp of `log_ratio`, or of its sequence's mean under `importance_sampling_level="sequence"`.
    extras: the call's `extras`, with tensors for each token or sequence cut down to these tokens.
    """

    logps: Tensor
    entropy: Tensor
    log_ratio: Tensor
    ratio: Tensor
    extras: Mapping[str, Any]
    _advantages: Tensor | None = field(repr=False)
    _sequences: Sequences | None = field(repr=False)
    _score_logps: Tensor | None = field(default=None, repr=False)
    _logsumexp: Tensor | None = field(default=None, repr=False)

    @property
    def advantages(self) -> Tensor:
        if self._advantages is None:
            raise ValueError("This loss needs advantages; pass advantages= to the call.")
        return self._advantages

    @property
    def score_logps(self) -> Tensor:
        if self._score_logps is None:
            raise ValueError("This loss reads score_logps; pass score_ids= to the call.")
        return self._score_logps

    @property
    def logsumexp(self) -> Tensor:
        assert self._logsumexp is not None
        return self._logsumexp

    def sequence_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over the live tokens of its sequence."""
        return self._whole_sequences().sum(values)

    def sequence_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over the live tokens of its sequence."""
        return self._whole_sequences().mean(values)

    def _whole_sequences(self) -> Sequences:
        if self._sequences is None:
            raise ValueError(
                'This objective sums over sequences: declare it with needs="sequence", and give a packed batch its '
                "cu_seqlens or segment_ids."
            )
        return self._sequences
