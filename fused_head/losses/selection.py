"""Rules that drop some tokens from the policy term, but not from the KL term or the denominators."""

from dataclasses import dataclass

from torch import Tensor

from ..utils.checks import check_number
from .corrections import sampler_gap
from .tokens import Tokens


@dataclass(frozen=True)
class Selection:
    top_entropy_quantile: float = 1.0
    off_policy_mask_threshold: float | None = None

    def __post_init__(self) -> None:
        check_number("top_entropy_quantile", self.top_entropy_quantile, least=0, most=1)
        if self.off_policy_mask_threshold is not None:
            check_number("off_policy_mask_threshold", self.off_policy_mask_threshold)

    @property
    def by_entropy(self) -> bool:
        return self.top_entropy_quantile < 1

    @property
    def by_drift(self) -> bool:
        return self.off_policy_mask_threshold is not None

    def high_entropy(self, entropy: Tensor) -> Tensor:
        entropy = entropy.detach()
        return entropy >= (entropy.quantile(1 - self.top_entropy_quantile) if len(entropy) else 0)

    def near_policy(self, tokens: Tokens, sampled_logps: Tensor) -> Tensor:
        """All but the tokens with a negative advantage in a sequence that has drifted from its sampler."""
        assert self.off_policy_mask_threshold is not None
        drift = -tokens.sequence_mean(sampler_gap(tokens.logps.detach(), sampled_logps))
        return (tokens.advantages >= 0) | (drift <= self.off_policy_mask_threshold)
