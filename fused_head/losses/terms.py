"""What the options put round an objective: the normaliser, penalties, selection rules and rollout corrections."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inputs import Sequences
from ..utils.checks import check_bound, check_choice, check_count, check_flag, check_number
from .tokens import Tokens, clamp, limited, ratio_of

NORMALIZERS = ("token_mean", "sequence_mean", "constant_length", "sequence_sum", "sum")
CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


class Denominators(NamedTuple):
    """The live tokens, and the sequences that have one. None is below 1.

    Each is a number, or a 0-d tensor where the mask cannot be read.
    """

    tokens: Any
    sequences: Any


@dataclass(frozen=True)
class Normalizer:
    """Each token's weight in the loss."""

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

    def token_weights(self, sequences: Sequences, denominators: Denominators, dtype: torch.dtype) -> Tensor:
        if self.normalizer == "sequence_mean":
            return sequences.mean_weights(denominators.sequences, dtype)
        if self.normalizer == "token_mean":
            return sequences.filled(1 / denominators.tokens, dtype)
        if self.normalizer == "sum":
            return sequences.filled(1.0, dtype)
        length = 1 if self.max_completion_length is None else self.max_completion_length
        return sequences.filled(1 / (denominators.sequences * length), dtype)


def k3(x: Tensor) -> Tensor:
    x = limited(x)
    return _K3.apply(x) if x.requires_grad else x.expm1() - x


class _K3(torch.autograd.Function):
    """exp(x) - 1 - x. Autograd would form its derivative as exp(x) - 1, which near 0 is mostly rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(derivative := x.expm1())
        return derivative - x

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return grad_output * ctx.saved_tensors[0]


# Estimates of KL(p || q) from x = log q - log p at a sample of p.
ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {"k1": torch.neg, "k2": lambda x: x.square() / 2, "k3": k3}


@dataclass(frozen=True)
class Penalties:
    """The KL penalty, the entropy bonus and the z-loss."""

    beta: float = 0.0
    kl_estimator: str = "k3"
    use_bias_correction_kl: bool = True
    entropy_coef: float = 0.0
    z_loss_coef: float = 0.0

    def __post_init__(self) -> None:
        check_number("beta", self.beta)
        check_choice("kl_estimator", self.kl_estimator, ESTIMATORS)
        check_flag("use_bias_correction_kl", self.use_bias_correction_kl)
        check_number("entropy_coef", self.entropy_coef)
        check_number("z_loss_coef", self.z_loss_coef, least=0)

    def kl(self, logps: Tensor, ref_logps: Tensor, ratio: Tensor) -> Tensor:
        estimate = ESTIMATORS[self.kl_estimator](ref_logps - logps)
        return estimate * ratio if self.use_bias_correction_kl else estimate


@dataclass(frozen=True)
class Selection:
    """Rules that drop some tokens from the policy term, but not from the KL term or the denominators."""

    top_entropy_quantile: float = 1.0
    off_policy_mask_threshold: float | None = None

    def __post_init__(self) -> None:
        check_number("top_entropy_quantile", self.top_entropy_quantile, least=0, most=1)
        if self.off_policy_mask_threshold is not None:
            check_number("off_policy_mask_threshold", self.off_policy_mask_threshold)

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


def sampler_gap(logps: Tensor, gen_logps: Tensor) -> Tensor:
    """`logps - gen_logps`, and 0 for a token that the sampler did not score."""
    return (logps - gen_logps).masked_fill(gen_logps.isnan(), 0)


@dataclass(frozen=True)
class Correction:
    """Weights that correct for a sampler whose log-probs differ from the trainer's."""

    rollout_correction: str | None = None
    force_on_policy_tis: bool = False
    truncated_importance_sampling_ratio: float | None = None
    truncated_importance_sampling_ratio_min: float | None = None

    def __post_init__(self) -> None:
        if self.rollout_correction is not None:
            check_choice("rollout_correction", self.rollout_correction, CORRECTIONS)
        check_flag("force_on_policy_tis", self.force_on_policy_tis)
        if self.force_on_policy_tis and self.rollout_correction not in (None, "token_truncate"):
            raise ValueError(
                f'force_on_policy_tis is "token_truncate" on the current log-probs, so it conflicts with '
                f'rollout_correction="{self.rollout_correction}"; pass only one of them.'
            )
        for name, check in (
            ("truncated_importance_sampling_ratio", check_bound),
            ("truncated_importance_sampling_ratio_min", check_number),
        ):
            if (bound := getattr(self, name)) is not None:
                check(name, bound, least=0)
                if self.mode is None:
                    raise ValueError(f"{name} bounds a correction; pass rollout_correction or force_on_policy_tis too.")
        low, high = self.bounds
        if low > high:
            raise ValueError(
                f"truncated_importance_sampling_ratio_min={low} is above truncated_importance_sampling_ratio={high}; "
                "swap them."
            )

    @property
    def mode(self) -> str | None:
        return "token_truncate" if self.force_on_policy_tis else self.rollout_correction

    @property
    def by_sequence(self) -> bool:
        return self.mode in ("sequence_truncate", "sequence_mask")

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = self.truncated_importance_sampling_ratio_min, self.truncated_importance_sampling_ratio
        return 0.0 if low is None else low, math.inf if high is None else high

    def weights(self, old_logps: Tensor, gen_logps: Tensor, sequences: Sequences | None) -> Tensor:
        gap = sampler_gap(old_logps, gen_logps)
        if self.by_sequence:
            assert sequences is not None
            gap = sequences.sum(gap)
        raw = ratio_of(gap)
        truncated = clamp(raw, *self.bounds)
        return raw * (raw == truncated) if self.mode in ("token_mask", "sequence_mask") else truncated
