"""Weights that correct for a sampler whose log-probs differ from the trainer's."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..inputs import Sequences
from ..utils.checks import check_bound, check_choice, check_flag, check_number
from .tokens import ratio_of

MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


def sampler_gap(logps: Tensor, gen_logps: Tensor) -> Tensor:
    """`logps - gen_logps`, and 0 for a token that the sampler did not score."""
    return (logps - gen_logps).masked_fill(gen_logps.isnan(), 0)


@dataclass(frozen=True)
class Correction:
    rollout_correction: str | None = None
    force_on_policy_tis: bool = False
    truncated_importance_sampling_ratio: float | None = None
    truncated_importance_sampling_ratio_min: float | None = None

    def __post_init__(self) -> None:
        if self.rollout_correction is not None:
            check_choice("rollout_correction", self.rollout_correction, MODES)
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
        high = self.truncated_importance_sampling_ratio
        return self.truncated_importance_sampling_ratio_min or 0.0, math.inf if high is None else high

    def weights(
        self, old_logps: Tensor, gen_logps: Tensor, sequences: Sequences | None, unscored_is_zero: bool
    ) -> Tensor:
        if unscored_is_zero:
            return (old_logps - gen_logps).exp().nan_to_num(0, 0, 0).clamp(*self.bounds)
        gap = sampler_gap(old_logps, gen_logps)
        if self.by_sequence:
            assert sequences is not None
            gap = sequences.sum(gap)
        raw = ratio_of(gap)
        truncated = raw.clamp(*self.bounds)
        return raw * (raw == truncated) if self.mode in ("token_mask", "sequence_mask") else truncated
