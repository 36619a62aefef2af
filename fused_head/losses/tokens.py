"""What an objective sees, and the small steps that the formulas share.

In a compiled graph, a numeric option that follows a schedule is a 0-d tensor. Every formula must take either.
"""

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


def clamp(values: Tensor, low: Any, high: Any) -> Tensor:
    """`values.clamp`, for bounds of which only one may be a tensor."""
    if isinstance(low, Tensor) == isinstance(high, Tensor):
        return values.clamp(low, high)
    return values.clamp(min=low).clamp(max=high)


def add_scaled(values: Tensor, addend: Tensor, factor: float | Tensor) -> Tensor:
    """`values + factor * other`, in one launch if `factor` is a number."""
    return values + factor * addend if isinstance(factor, Tensor) else values.add(addend, alpha=factor)


@dataclass(frozen=True, eq=False)
class Tokens:
    """Some live tokens of a batch, flat and in order of sequence. Every tensor has one entry for each.

    logps, entropy: the current policy's; differentiable.
    score_logps, logsumexp: its (n, K) log-probs at the call's `score_ids`, and its logits' logsumexp; differentiable.
    divergence: its divergence from the call's teacher; differentiable.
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
    _divergence: Tensor | None = field(default=None, repr=False)
    _mean_logits: Tensor | None = field(default=None, repr=False)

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

    @property
    def divergence(self) -> Tensor:
        if self._divergence is None:
            raise ValueError("This loss reads divergence; pass distillation= to PolicyLoss, and a teacher to the call.")
        return self._divergence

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
