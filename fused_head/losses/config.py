"""A loss's keyword options, sorted once into the parts that use them."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

from ..engine import EngineOptions
from ..inputs import Arguments
from ..utils.checks import check_choice, check_count, check_number
from .corrections import Correction
from .normalizers import Normalizer
from .penalties import Penalties
from .registry import Formula, Objective
from .selection import Selection


@dataclass(frozen=True)
class General:
    """The options that belong to no other part."""

    importance_sampling_level: str
    temperature: float = 1.0
    metrics: str = "auto"
    pipeline_parallel: int = 1

    def __post_init__(self) -> None:
        check_choice("importance_sampling_level", self.importance_sampling_level, ("token", "sequence"))
        check_number("temperature", self.temperature, above=0)
        check_choice("metrics", self.metrics, ("auto", "basic", "none"))
        check_count("pipeline_parallel", self.pipeline_parallel)


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Where another framework's loss differs from ours. Only integrations set these."""

    any_bounds: bool = False  # a negative `beta`, and a CISPO cap below 1, are taken
    fractional_mask: bool = False  # the mask weighs tokens
    sequence_ratio_in_kl: bool = False  # at the sequence level, the KL's factor is the sequence's ratio
    unscored_weight_is_zero: bool = False  # a rollout correction that is not finite is 0
    least_vespo_weight: float = 0.0  # so that a rollout weight of 0 drops no token
    float64: bool = False  # the loss is computed in float64


PARTS: dict[str, Any] = dict(
    general=General,
    engine=EngineOptions,
    normalizer=Normalizer,
    penalties=Penalties,
    selection=Selection,
    correction=Correction,
)
# The part that takes each option.
PART_OF = {each.name: name for name, part in PARTS.items() for each in fields(part)}
# Options that came after release 0.1.0. A user's objective may have had such a name first, and keeps it.
NEWER = ("grad_samples", "z_loss_coef")


def part_of(option: str, objective: Objective) -> str | None:
    """None for an option of the objective's."""
    return None if option in NEWER and option in objective.options else PART_OF.get(option)


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    objective: Objective
    options: Mapping[str, Any]  # as they were given
    conventions: Conventions
    formula: Formula
    general: General
    engine: EngineOptions
    normalizer: Normalizer
    penalties: Penalties
    selection: Selection
    correction: Correction

    @classmethod
    def of(cls, objective: Objective, options: Mapping[str, Any], conventions: Conventions) -> "LossConfig":
        name = f'loss_type="{objective.name}"'
        for option in options:
            if part_of(option, objective) and option in objective.options:
                raise ValueError(
                    f'"{option}" is an option of the objective "{objective.name}", and also one of PolicyLoss itself; '
                    "rename the objective's."
                )
            if option not in PART_OF and option not in objective.options:
                own = f"its own are {', '.join(objective.options)}" if objective.options else "it has none of its own"
                raise ValueError(f'{name} has no option "{option}"; {own}.')
        given = {"normalizer": objective.normalizer, "importance_sampling_level": objective.levels[0], **options}

        def options_of(part: str | None) -> dict[str, Any]:
            return {option: value for option, value in given.items() if part_of(option, objective) == part}

        parts = {part: make(**options_of(part)) for part, make in PARTS.items()}
        formula = objective.configured(options_of(None))
        config = cls(objective=objective, options=options, conventions=conventions, formula=formula, **parts)
        if config.level not in objective.levels:
            raise ValueError(f'{name} has no importance_sampling_level="{config.level}"; leave it out.')
        if config.selection.by_drift and not objective.takes_advantages:
            raise ValueError(
                f"off_policy_mask_threshold drops tokens by their advantages, which {name} does not take; leave it out."
            )
        if config.correction.mode and objective.takes_sampler:
            raise ValueError(
                f"{name} has its own ratio against the sampler, which a rollout correction would apply twice; leave "
                "out rollout_correction and force_on_policy_tis."
            )
        if not conventions.any_bounds:
            check_number("beta", config.penalties.beta, least=0)
            if objective.built_in and hasattr(formula, "check_bounds"):
                formula.check_bounds()
        return config

    def value_of(self, option: str) -> Any:
        """An option's value or default, or MISSING if this loss has no such option."""
        if part := part_of(option, self.objective):
            return getattr(getattr(self, part), option)
        if option in self.objective.options:
            return self.options.get(option, self.objective.options[option].default)
        return self.objective.name if option == "loss_type" else MISSING

    def check_arguments(self, arguments: Arguments) -> None:
        """Refuse a call that lacks what the options need, or brings what they would ignore."""
        objective, name = self.objective, f'loss_type="{self.objective.name}"'
        needed = {
            "advantages": objective.takes_advantages and objective.built_in and name,
            "ref_logps": self.penalties.beta != 0 and "A beta other than 0",
            "gen_logps": (objective.takes_sampler and name) or (self.correction.mode and "A rollout correction"),
            "score_ids": objective.takes_sampler and name,
            "gen_score_logps": objective.takes_sampler and name,
        }
        unused = {
            "advantages": not objective.takes_advantages and name,
            "old_logps": self.correction.force_on_policy_tis and "force_on_policy_tis=True",
            "loop_weights": not objective.takes_loops and name,
            "extras": objective.built_in and name,
            "score_ids": objective.built_in and not objective.takes_sampler and name,
            "gen_score_logps": not objective.takes_sampler and name,
            "sequence_group": self.needs_batch and "A rule over the whole batch",
        }
        for argument, reason in needed.items():
            if reason and getattr(arguments, argument) is None:
                raise ValueError(f"{reason} needs {argument}; pass {argument}= to the call.")
        for argument, reason in unused.items():
            if reason and getattr(arguments, argument) is not None:
                raise ValueError(f"{reason} takes no {argument}; leave it out of the call.")

    @property
    def level(self) -> str:
        return self.general.importance_sampling_level

    @property
    def basic_metrics(self) -> bool:
        return self.general.metrics == "basic" or (self.general.metrics, self.general.pipeline_parallel) == ("auto", 1)

    @property
    def needs_batch(self) -> bool:
        """Whether one token's gradient depends on all the others."""
        return self.objective.needs == "batch" or self.selection.by_entropy

    @property
    def sums_sequences(self) -> bool:
        own = self.objective.needs == "sequence" or self.level == "sequence"
        return own or self.selection.by_drift or self.correction.by_sequence

    @property
    def entropy_gradient(self) -> bool:
        return self.objective.entropy_gradient or self.penalties.entropy_coef != 0

    @property
    def reads_logsumexp(self) -> bool:
        """A user's objective does not say whether it does."""
        return not self.objective.built_in or self.penalties.z_loss_coef != 0

    @property
    def skips_zero_advantages(self) -> bool:
        """Whether a sequence without any advantage has no gradient."""
        plain = self.objective.built_in and self.objective.needs_advantage and not self.needs_batch
        return plain and not (self.penalties.beta or self.entropy_gradient or self.penalties.z_loss_coef)
