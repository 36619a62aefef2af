"""`PolicyLoss`: a head and a policy loss in one call."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .batching import Batcher
from .boundaries import Boundaries
from .corrections import Correction
from .engine import Notice, Settings
from .engine.checks import check_number
from .forecasting import forecast_of
from .heads import HeadLike
from .metrics import Reporting, measure
from .normalizers import Normalizer
from .output import LossOutput
from .penalties import Penalties
from .recipe import Recipe, last_loop, take
from .registry import built_in_options, find
from .scoring import Scorer
from .selection import Selection
from .stats import restored
from .step import LogicalStep

PARTS = (Settings, Reporting, Normalizer, Penalties, Selection, Correction)
ADVICE = (
    "This happens when out.logps or out.entropy is differentiated beside out.loss, or when an objective needs more "
    "than it declares. Put the whole loss in an @objective with the right needs and entropy_gradient."
)
SHARED_OPTIONS = {
    **{each.name: each.default for part in PARTS for each in fields(part)},
    "importance_sampling_level": None,
    "temperature": 1.0,
}


class PolicyLoss(nn.Module):
    """Replaces `lm_head` and the loss call. `loss_type` is a name or an `@objective`; docs/api.md has the options.

    A bare `lm_head` carries no soft cap or logit scale: pass a `Head` for such models.
    """

    def __init__(self, loss_type: str | Callable[..., Any] = "grpo", **options: Any) -> None:
        super().__init__()
        self._configure(loss_type, options)
        self._notice = Notice(ADVICE)

    def _configure(self, loss_type: str | Callable[..., Any], options: Mapping[str, Any]) -> None:
        for name in options.keys() & find(loss_type).options.keys() & SHARED_OPTIONS.keys():
            raise ValueError(
                f'"{name}" is an option of the objective "{find(loss_type).name}", and also one of PolicyLoss itself; '
                "rename the objective's."
            )
        rest = dict(options)
        temperature = rest.pop("temperature", 1.0)
        check_number("temperature", temperature, above=0)
        parts = take(Settings, rest), take(Reporting, rest), Recipe.from_options(loss_type, rest)
        self._options, self._temperature, (self._settings, self._reporting, self._recipe) = options, temperature, parts

    def _all_options(self) -> dict[str, Any]:
        if "_recipe" not in vars(self):
            return {}
        objective = self._recipe.objective
        own = {name: each.default for name, each in objective.options.items()}
        own |= {"normalizer": objective.normalizer, "importance_sampling_level": objective.levels[0]}
        return {**SHARED_OPTIONS, **own, "loss_type": objective.name, **self._options}

    def __getattr__(self, name: str) -> Any:
        options = self._all_options()
        return options[name] if name in options else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """An option is checked as in the constructor, and holds from the next call."""
        options = {} if name.startswith("_") else self._all_options()
        if options and (name in options or name in built_in_options()):
            changed = {"loss_type": options["loss_type"], **self._options, name: value}
            self._configure(changed.pop("loss_type"), changed)
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        options = {"loss_type": self._recipe.objective.name, **self._options}
        return ", ".join(f"{name}={value!r}" for name, value in options.items())

    @torch.compiler.disable
    def forward(
        self,
        hidden: Tensor,
        head: HeadLike,
        token_ids: Tensor,
        *,
        advantages: Tensor | None = None,
        mask: Tensor | None = None,
        old_logps: Tensor | None = None,
        ref_logps: Tensor | None = None,
        gen_logps: Tensor | None = None,
        rollout_weights: Tensor | None = None,
        cu_seqlens: Boundaries | None = None,
        segment_ids: Tensor | None = None,
        sequence_group: dist.ProcessGroup | None = None,
        temperature: float | Tensor | None = None,
        support_ids: Tensor | None = None,
        loop_weights: Tensor | None = None,
        step: LogicalStep | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> LossOutput:
        """The loss of `token_ids`, which `hidden[..., t, :]` predicts, with their log-probs, entropy and metrics."""
        recipe, objective = self._recipe, self._recipe.objective
        given = dict(
            advantages=advantages,
            old_logps=old_logps,
            ref_logps=ref_logps,
            gen_logps=gen_logps,
            rollout_weights=rollout_weights,
        )
        _check_arguments(
            recipe, given | dict(loop_weights=loop_weights, extras=extras or None, sequence_group=sequence_group)
        )
        scorer = Scorer(
            hidden,
            head,
            token_ids,
            mask=mask,
            cu_seqlens=cu_seqlens,
            segment_ids=segment_ids,
            temperature=self._temperature if temperature is None else temperature,
            support_ids=support_ids,
            settings=self._settings,
            sequence_group=sequence_group,
            stakes=advantages if recipe.follows_advantages and sequence_group is None else None,
            looped=objective.takes_loops,
        )
        layout = scorer.layout
        batcher = Batcher(recipe, scorer, given, loop_weights, step, extras or {})
        full_logps = ref_logps is not None and (recipe.penalties.beta != 0 or self._reporting.basic)
        forecast = forecast_of(recipe, batcher, scorer.truncated, self._notice)
        stats = scorer.stats(forecast, full_logps, recipe.penalties.beta != 0)
        batch = batcher.batch
        found = recipe.evaluate(batch, stats)
        metrics = measure(recipe, batch, layout.sequences, found, self._reporting.basic)
        entropy = self._reporting.basic or recipe.entropy_gradient or recipe.selection.by_entropy
        shaped = restored(layout, last_loop(stats, scorer.loops), entropy)
        return LossOutput(found.loss, shaped.logps, shaped.entropy, metrics)


def _check_arguments(recipe: Recipe, arguments: Mapping[str, object]) -> None:
    """Refuse a call that lacks what the options need, or brings what they would ignore."""
    objective, name = recipe.objective, f'loss_type="{recipe.objective.name}"'
    needed = {
        "advantages": objective.takes_advantages and objective.built_in and name,
        "ref_logps": recipe.penalties.beta and f"beta={recipe.penalties.beta}",
        "gen_logps": recipe.correction.mode and "A rollout correction",
    }
    unused = {
        "advantages": not objective.takes_advantages and name,
        "old_logps": recipe.correction.force_on_policy_tis and "force_on_policy_tis=True",
        "loop_weights": not objective.takes_loops and name,
        "extras": objective.built_in and name,
        "sequence_group": recipe.needs == "batch" and "A rule over the whole batch",
    }
    for argument, reason in needed.items():
        if reason and arguments[argument] is None:
            raise ValueError(f"{reason} needs {argument}; pass {argument}= to the call.")
    for argument, reason in unused.items():
        if reason and arguments[argument] is not None:
            raise ValueError(f"{reason} takes no {argument}; leave it out of the call.")
