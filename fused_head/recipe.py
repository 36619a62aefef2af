"""The loss as plain PyTorch over per-token statistics: an objective, with everything that the options put round it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import objectives  # noqa: F401  (registers the built-in ones)
from .batch import Batch
from .corrections import Correction
from .engine import Stats
from .engine.checks import check_choice
from .normalizers import Normalizer
from .penalties import Penalties
from .registry import Formula, Objective, find
from .selection import Selection
from .tokens import Tokens, ratio_of

Part = TypeVar("Part")


def take(part: Callable[..., Part], options: dict[str, Any]) -> Part:
    """Build the dataclass `part` from its own options, and remove those from `options`."""
    names = [each.name for each in fields(part)]  # type: ignore[arg-type]
    return part(**{name: options.pop(name) for name in names if name in options})


@dataclass(frozen=True)
class Evaluation:
    """The loss, and what was found on the way that the metrics report."""

    loss: Tensor
    tokens: Tokens
    policy: Tensor
    old_logps: Tensor
    full_logps: Tensor
    correction: Tensor | None
    kl: Tensor | None


@dataclass(frozen=True)
class Recipe:
    objective: Objective
    formula: Formula
    level: str
    normalizer: Normalizer
    penalties: Penalties
    selection: Selection
    correction: Correction

    @classmethod
    def from_options(cls, loss_type: str | Callable[..., Any], options: Mapping[str, Any]) -> "Recipe":
        objective = find(loss_type)
        rest = {"normalizer": objective.normalizer, **options}
        level = rest.pop("importance_sampling_level", objective.levels[0])
        check_choice("importance_sampling_level", level, ("token", "sequence"))
        if level not in objective.levels:
            raise ValueError(f'loss_type="{objective.name}" has no importance_sampling_level="{level}"; leave it out.')
        parts = take(Normalizer, rest), take(Penalties, rest), take(Selection, rest), take(Correction, rest)
        for name in rest.keys() - objective.options.keys():
            own = f"its own are {', '.join(objective.options)}" if objective.options else "it has none of its own"
            raise ValueError(f'loss_type="{objective.name}" has no option "{name}"; {own}.')
        if parts[2].by_drift and not objective.takes_advantages:
            raise ValueError(
                f'off_policy_mask_threshold drops tokens by their advantages, which loss_type="{objective.name}" does '
                "not take; leave it out."
            )
        return cls(objective, objective.configured(rest), level, *parts)

    @property
    def needs(self) -> str:
        """What must be known to find one token's slope."""
        if self.objective.needs == "batch" or self.selection.by_entropy:
            return "batch"
        return "sequence" if self.sums_sequences else "token"

    @property
    def sums_sequences(self) -> bool:
        own = self.objective.needs == "sequence" or self.level == "sequence"
        return own or self.selection.by_drift or self.correction.by_sequence

    @property
    def entropy_gradient(self) -> bool:
        return self.objective.entropy_gradient or self.penalties.entropy_coef != 0

    @property
    def follows_advantages(self) -> bool:
        """Whether a sequence without any advantage has no gradient."""
        plain = self.objective.built_in and self.objective.takes_advantages and self.needs != "batch"
        return plain and not self.penalties.beta and not self.entropy_gradient

    def evaluate(self, batch: Batch, stats: Stats) -> Evaluation:
        """`stats` has a row for each loop of each token of `batch`. All but the objective sees only the last loop."""
        logps, entropy, full_logps = last_loop(stats, batch.loops)
        assert entropy is not None
        full_logps = logps if full_logps is None else full_logps
        old_logps = logps.detach() if batch.old_logps is None else batch.old_logps
        log_ratio = logps - old_logps
        ratio = ratio_of(batch.sequences.mean(log_ratio) if self.level == "sequence" and batch.sequences else log_ratio)

        correction = None
        factors = {} if batch.rollout_weights is None else {"weights": batch.rollout_weights}
        if self.correction.mode and batch.gen_logps is not None:
            correction = self.correction.weights(old_logps, batch.gen_logps, batch.sequences)
            factors["weights"] = correction * factors["weights"] if factors else correction
        selected = self.selection.high_entropy(entropy) if self.selection.by_entropy else None
        if selected is not None:
            factors["selected"] = selected

        extras = {**batch.constants, **batch.extras}
        extras |= {name: factors.pop(name) for name in self.objective.applies if name in factors}
        if self.objective.takes_loops:
            extras["loop_logps"] = stats.logps.view(-1, batch.loops)
        tokens = Tokens(logps, entropy, log_ratio, ratio, extras, batch.advantages, batch.sequences)
        if self.selection.by_drift:
            factors["near"] = self.selection.near_policy(
                tokens, old_logps if batch.gen_logps is None else batch.gen_logps
            )
        policy = self.formula(tokens) if self.objective.built_in else self._guarded(tokens)
        for factor in factors.values():
            policy = policy * factor

        each, kl = policy, None
        if self.penalties.beta and batch.ref_logps is not None:
            kl = self.kl(tokens, full_logps, batch.ref_logps)
            each = each.add(kl, alpha=self.penalties.beta)
        loss = (batch.shares * each).sum()
        if self.penalties.entropy_coef:
            loss = loss - self.penalties.entropy_coef / batch.counts.tokens * _entropy_sum(entropy, selected)
        return Evaluation(loss, tokens, policy, old_logps, full_logps, correction, kl)

    def kl(self, tokens: Tokens, full_logps: Tensor, ref_logps: Tensor) -> Tensor:
        """The factor is each token's own ratio, at either importance sampling level."""
        return self.penalties.kl(
            full_logps, ref_logps, tokens.ratio if self.level == "token" else ratio_of(tokens.log_ratio)
        )

    def _guarded(self, tokens: Tokens) -> Tensor:
        """A user's formula runs more than once, so it gets copies, which it may edit in place."""
        result, logps = self.formula(tokens._copy()), tokens.logps
        if not isinstance(result, Tensor) or result.shape != logps.shape:
            found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise ValueError(
                f'The objective "{self.objective.name}" returned {found}; return each token\'s loss, in the shape of '
                "tokens.logps, and leave the sum to the normalizer."
            )
        # A constant, such as zeros for tokens without an advantage, still has a gradient.
        return result if result.requires_grad else result + 0 * logps


def last_loop(stats: Stats, loops: int) -> Stats:
    return stats if loops == 1 else stats.at(slice(loops - 1, None, loops))


def _entropy_sum(entropy: Tensor, selected: Tensor | None) -> Tensor:
    """The number of tokens times the mean entropy of the selected ones."""
    if selected is None:
        return entropy.sum()
    return torch.sum(entropy * selected) * len(entropy) / selected.sum().clamp(min=1)
