"""A loss's keyword options, sorted once into the parts that use them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self
from weakref import WeakSet

import torch
from torch import Tensor

from ..engine import EngineOptions
from ..inputs import Arguments, Batch, Sequences
from ..utils.checks import check_choice, check_count, check_number, replaced_unchecked
from .distillation import Distillation
from .objectives import MUCH_SMOOTHING, CrossEntropy
from .registry import Formula, Objective
from .terms import Correction, Normalizer, Penalties, Selection
from .tokens import Tokens, ratio_of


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


PARTS: dict[str, Any] = dict(
    general=General,
    engine=EngineOptions,
    normalizer=Normalizer,
    penalties=Penalties,
    selection=Selection,
    correction=Correction,
    teacher=Distillation,
)
# The part that takes each option, unless the objective has an option of that name.
PART_OF = {field.name: name for name, part in PARTS.items() for field in fields(part)}


class LossConfig:
    """It does not change once it is built. An adapter's subclass overrides the methods where its framework differs."""

    fractional_mask: ClassVar[bool] = False  # whether the mask may weigh tokens
    scores_whole_head: ClassVar[bool] = True  # whether the objective's softmax has the rows past `vocab_size`
    takes_loss: ClassVar[bool] = True  # False where a framework takes the loss, which this one only predicts
    tensors: Mapping[str, Tensor] = {}  # those of `with_tensors`
    key = ""
    has_policy_term = True
    has_two_softmaxes = False  # whether the objective reads the log-probs without the temperature

    def __init__(self, objective: Objective, options: Mapping[str, Any]) -> None:
        self.objective, self.options = objective, options
        self.loss_type: Objective | str = objective  # in a form that builds this again
        own: dict[str, Any] = {}
        by_part: dict[str, dict[str, Any]] = {part: {} for part in PARTS}
        by_part["normalizer"]["normalizer"] = objective.normalizer
        by_part["general"]["importance_sampling_level"] = objective.levels[0]
        for option, value in options.items():
            if option in objective.options:
                own[option] = value
            elif option in PART_OF:
                by_part[PART_OF[option]][option] = value
            else:
                known = f"its own are {', '.join(objective.options)}" if objective.options else "it has none of its own"
                raise ValueError(f'{self.name} has no option "{option}"; {known}.')
        self.general = General(**by_part["general"])
        self.engine = EngineOptions(**by_part["engine"])
        self.normalizer = Normalizer(**by_part["normalizer"])
        self.penalties = Penalties(**by_part["penalties"])
        self.selection = Selection(**by_part["selection"])
        self.correction = Correction(**by_part["correction"])
        self.teacher = Distillation(**by_part["teacher"])
        self.formula: Formula = objective.configured(own)

        # Whatever decides a branch is settled here, since `with_tensors` makes the numbers unreadable.
        self.level = self.general.importance_sampling_level
        metrics = self.general.metrics
        self.basic_metrics = metrics == "basic" or (metrics == "auto" and self.general.pipeline_parallel == 1)
        self.has_kl = bool(self.penalties.beta)
        self.has_beta = "beta" in by_part["penalties"]  # it may be 0 at this point of a schedule
        self.has_entropy_bonus = bool(self.penalties.entropy_coef)
        self.has_z_loss = bool(self.penalties.z_loss_coef)
        self.has_divergence_term = bool(self.teacher.distillation and self.teacher.distillation_coef)
        self.is_cross_entropy = isinstance(self.formula, CrossEntropy)
        self.has_smoothing = self.is_cross_entropy and bool(own.get("label_smoothing"))
        self.has_much_smoothing = self.has_smoothing and bool(own["label_smoothing"] > MUCH_SMOOTHING)
        self.selects_by_entropy = bool(self.selection.top_entropy_quantile < 1)
        self._check_combination()
        self.check_bounds()

    @property
    def name(self) -> str:
        """For messages."""
        return f'loss_type="{self.objective.name}"'

    def values(self) -> dict[str, Any]:
        """Every option that this loss has, and `loss_type`, each with its value or default."""
        shared = {option: getattr(getattr(self, part), option) for option, part in PART_OF.items()}
        own = {option: self.options.get(option, given.default) for option, given in self.objective.options.items()}
        return {"loss_type": self.objective.name, **shared, **own}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        """With these 0-d tensors in place of the numeric options of their names, wherever a tensor can stand."""
        own = {option: value for option, value in self.options.items() if option in self.objective.options}
        shared = {option: tensor for option, tensor in tensors.items() if option not in (*own, "vocab_size")}
        # The engine's options are constants of its operator.
        parts = {part: replaced_unchecked(getattr(self, part), shared) for part in PARTS if part != "engine"}
        if self.objective.built_in:
            formula = replaced_unchecked(self.formula, {name: tensors[name] for name in own if name in tensors})
        else:
            # A user's whole number may be a size or an index.
            floats = {name: tensors[name] for name in own if name in tensors and isinstance(own[name], float)}
            formula = self.objective.configured(own | floats)
        config = replaced_unchecked(self, {**parts, "formula": formula})
        config.tensors = tensors
        return config

    def named(self) -> Self:
        """Set a built-in objective's `key`. It is equal only for the same function of a call and of `tensors`."""
        if self.objective.built_in:
            options = {name: "tensor" if name in self.tensors else value for name, value in self.options.items()}
            flags = [name for name, value in vars(self).items() if value is True]
            self.key = f"{type(self).__name__} {self.objective.name} {options} {flags}"
            _CONFIGS.add(self)
        return self

    def check_bounds(self) -> None:
        """Refuse values that work, but are almost surely mistakes."""
        check_number("beta", self.penalties.beta, least=0)
        if self.objective.built_in and hasattr(self.formula, "check_bounds"):
            self.formula.check_bounds()

    def dtype(self, batch: Batch) -> torch.dtype:
        """Of the loss's own arithmetic."""
        return batch.problem.spec.sum_dtype

    def kl_ratio(self, tokens: Tokens) -> Tensor:
        """The KL's factor, which is each token's own ratio at either importance sampling level."""
        return tokens.ratio if self.level == "token" else ratio_of(tokens.log_ratio)

    def correction_weights(self, old_logps: Tensor, gen_logps: Tensor, sequences: Sequences | None) -> Tensor:
        return self.correction.weights(old_logps, gen_logps, sequences)

    def has_constant_policy_gradient(self, arguments: Arguments) -> bool:
        """On policy every ratio is 1, and a built-in objective's gradient depends on log-probs only through ratios."""
        reads_sampler = self.correction.mode or (self.selection.by_drift and arguments.gen_logps is not None)
        return self.objective.built_in and arguments.old_logps is None and not (reads_sampler or self.has_smoothing)

    def has_one_factor(self, batch: Batch) -> bool:
        """Whether the rest of a token's sequence changes its gradient only by a factor that all its tokens share."""
        advantages = batch.arguments.advantages
        signs_may_differ = advantages is not None and batch.layout.is_per_token("advantages", advantages)
        if signs_may_differ and (self.objective.factor_by_sign or self.selection.by_drift):
            return False
        return self.objective.built_in and not self.has_kl and batch.loops == 1

    def check_arguments(self, arguments: Arguments) -> None:
        """Refuse a call that lacks what the options need, or brings what they would ignore."""
        objective, name = self.objective, self.name
        if objective.takes_advantages and objective.built_in:
            _require(name, advantages=arguments.advantages)
        if self.has_kl:
            _require("A beta other than 0", ref_logps=arguments.ref_logps)
        if objective.takes_sampler:
            _require(name, gen_logps=arguments.gen_logps, score_ids=arguments.score_ids)
            _require(name, gen_score_logps=arguments.gen_score_logps)
        if self.correction.mode:
            _require("A rollout correction", gen_logps=arguments.gen_logps)

        if not objective.takes_advantages:
            _refuse(name, advantages=arguments.advantages)
        if self.correction.force_on_policy_tis:
            _refuse("force_on_policy_tis=True", old_logps=arguments.old_logps)
        if not objective.takes_loops:
            _refuse(name, loop_weights=arguments.loop_weights)
        if objective.built_in:
            _refuse(name, extras=arguments.extras, score_ids=None if objective.takes_sampler else arguments.score_ids)
        if not objective.takes_sampler:
            _refuse(name, gen_score_logps=arguments.gen_score_logps)
        if self.needs_batch:
            _refuse("A rule over the whole batch", sequence_group=arguments.sequence_group)
        self.teacher.check_arguments(arguments, self.engine.grad_samples)
        self._refuse_idle_options(arguments)

    def _refuse_idle_options(self, arguments: Arguments) -> None:
        penalises_kl = arguments.ref_logps is not None and self.has_beta
        uses_kl = penalises_kl or (arguments.ref_logps is not None and self.basic_metrics)
        uses_estimator = uses_kl or (arguments.gen_logps is not None and self.basic_metrics)
        if self.penalties.kl_estimator != "k3" and not uses_estimator:
            raise ValueError(
                f'kl_estimator="{self.penalties.kl_estimator}" has no effect on this call, which has no KL as a '
                "penalty or as a metric; pass beta and ref_logps, or leave it out."
            )
        if not self.penalties.use_bias_correction_kl and not uses_kl:
            raise ValueError(
                "use_bias_correction_kl=False has no effect on this call, which has no KL as a penalty or as a metric; "
                "pass beta and ref_logps, or leave it out."
            )
        if self.engine.grad_samples and arguments.support_ids is not None and not penalises_kl:
            raise ValueError(
                "grad_samples has no effect under support_ids without a KL penalty, since the exact gradient then "
                "reads only the kept ids; leave it out."
            )

    def _check_combination(self) -> None:
        objective, name = self.objective, self.name
        if self.level not in objective.levels:
            raise ValueError(f'{name} has no importance_sampling_level="{self.level}"; leave it out.')
        if self.selection.by_drift and not objective.takes_advantages:
            raise ValueError(
                f"off_policy_mask_threshold drops tokens by their advantages, which {name} does not take; leave it out."
            )
        if self.correction.mode and objective.takes_sampler:
            raise ValueError(
                f"{name} has its own ratio against the sampler, which a rollout correction would apply twice; leave "
                "out rollout_correction and force_on_policy_tis."
            )

    @property
    def needs_batch(self) -> bool:
        """Whether one token's gradient depends on all the others."""
        return self.objective.needs == "batch" or self.selects_by_entropy

    @property
    def sums_sequences(self) -> bool:
        own = self.objective.needs == "sequence" or self.level == "sequence"
        return own or self.selection.by_drift or self.correction.by_sequence

    @property
    def entropy_gradient(self) -> bool:
        return self.objective.entropy_gradient or self.has_entropy_bonus

    @property
    def reads_logsumexp(self) -> bool:
        """A user's objective does not say whether it does."""
        return not self.objective.built_in or self.has_z_loss or self.has_smoothing

    @property
    def outputs(self) -> list[str]:
        """Those that the engine computes only on request."""
        needed = dict(
            logsumexp=self.reads_logsumexp,
            mean_logits=self.has_smoothing,
            dense_mean=self.has_much_smoothing,
            is_top1=self.is_cross_entropy and self.basic_metrics,
        )
        return [name for name in needed if needed[name]]

    @property
    def skips_zero_advantages(self) -> bool:
        """Whether a sequence without any advantage has no gradient."""
        plain = self.objective.built_in and self.objective.needs_advantage and not self.needs_batch
        return plain and not (self.has_kl or self.entropy_gradient or self.has_z_loss or self.teacher.distillation)


# Dynamo hands only constants to a function that it runs while it traces, so such a function finds its config here.
_CONFIGS: WeakSet[LossConfig] = WeakSet()


def config_by_key(key: str) -> LossConfig:
    return next(config for config in _CONFIGS if config.key == key)


def _require(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is None:
            raise ValueError(f"{reason} needs {name}; pass {name}= to the call.")


def _refuse(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{reason} takes no {name}; leave it out of the call.")
