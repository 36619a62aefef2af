"""`PolicyLoss`: a head and a policy loss in one call."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import migration
from .engine import WarnOnce
from .inputs import Arguments, Batch, Boundaries, HeadLike
from .losses.config import Conventions, LossConfig
from .losses.evaluation import evaluate
from .losses.loss_inputs import LossInputs
from .losses.metrics import metrics_of
from .losses.prediction import prediction_for
from .losses.registry import BUILT_IN, Objective, built_in_options, find
from .output import LossOutput
from .step import LogicalStep, counts_for
from .utils.once import once
from .utils.tracing import has_fixed_shapes, untraceable

ADVICE = (
    "This happens when out.logps or out.entropy is differentiated beside out.loss, or when an objective needs more "
    "than it declares. Put the whole loss in an @objective with the right needs and entropy_gradient."
)


class PolicyLoss(nn.Module):
    """Replaces `lm_head` and the loss call. `loss_type` is a name or an `@objective`; docs/api.md has the options.

    Each option is also an attribute, and may be assigned between calls. A bare `lm_head` carries no soft cap or logit
    scale: pass a `Head` for such models.
    """

    def __init__(self, loss_type: str | Callable[..., Any] = "grpo", **options: Any) -> None:
        super().__init__()
        self._config, self._warning = LossConfig.of(find(loss_type), options, Conventions()), WarnOnce(ADVICE)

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
        score_ids: Tensor | None = None,
        gen_score_logps: Tensor | None = None,
        loop_weights: Tensor | None = None,
        step: LogicalStep | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> LossOutput:
        """The loss of `token_ids`, which `hidden[..., t, :]` predicts, with their log-probs, entropy and metrics."""
        arguments = Arguments(
            hidden=hidden, head=head, token_ids=token_ids, advantages=advantages, mask=mask, old_logps=old_logps,
            ref_logps=ref_logps, gen_logps=gen_logps, rollout_weights=rollout_weights, cu_seqlens=cu_seqlens,
            segment_ids=segment_ids, sequence_group=sequence_group, support_ids=support_ids, score_ids=score_ids,
            gen_score_logps=gen_score_logps, loop_weights=loop_weights, extras=extras or None,
            temperature=self._config.general.temperature if temperature is None else temperature,
        )  # fmt: skip
        compute = compute_loss if has_fixed_shapes(hidden) else _outside_the_graph
        return compute(self._config, arguments, step, self._warning)

    def extra_repr(self) -> str:
        options = {"loss_type": self._config.objective.name, **self._config.options}
        return ", ".join(f"{name}={value!r}" for name, value in options.items())

    def __getattr__(self, name: str) -> Any:
        value = self._config.value_of(name) if "_config" in vars(self) else MISSING
        return super().__getattr__(name) if value is MISSING else value

    def __setattr__(self, name: str, value: Any) -> None:
        config = vars(self).get("_config")
        if config is None or (config.value_of(name) is MISSING and name not in built_in_options()):
            super().__setattr__(name, value)
        elif name == "loss_type":
            self._config = LossConfig.of(find(value), config.options, config.conventions)
        else:
            self._config = LossConfig.of(config.objective, {**config.options, name: value}, config.conventions)

    def __getstate__(self) -> dict[str, Any]:
        """What `nn.Module` keeps, and the constructor's arguments. A user's objective goes as those of `@objective`."""
        state = {name: each for name, each in super().__getstate__().items() if name not in ("_config", "_warning")}
        objective = self._config.objective
        loss_type = objective.name if objective.built_in else objective.declaration()
        return state | {"_arguments": {"loss_type": loss_type, **self._config.options}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migration.policy_loss_state(state)
        options = dict(state.pop("_arguments"))
        loss_type = options.pop("loss_type")
        objective = BUILT_IN[loss_type] if isinstance(loss_type, str) else Objective(**loss_type)
        super().__setstate__(state)
        self._config, self._warning = LossConfig.of(objective, options, Conventions()), WarnOnce(ADVICE)


def compute_loss(config: LossConfig, arguments: Arguments, step: LogicalStep | None, warning: WarnOnce) -> LossOutput:
    batch, inputs = check_call(config, arguments, step)
    with_kl = config.penalties.beta != 0
    stats = batch.run(
        batch.problem,
        prediction_for(config, batch, inputs, warning),
        full_logps=arguments.ref_logps is not None and (with_kl or config.basic_metrics),
        full_logps_grad=with_kl,
    ).stats
    found = evaluate(config, inputs(), stats)
    metrics = metrics_of(config, inputs(), batch.layout.sequences, found)
    with_entropy = config.basic_metrics or config.entropy_gradient or config.selection.by_entropy
    entropy = batch.layout.unflatten(found.tokens.entropy) if with_entropy else None
    return LossOutput(found.loss, batch.layout.unflatten(found.tokens.logps), entropy, metrics)


_outside_the_graph = torch.compiler.disable(compute_loss)


def check_call(
    config: LossConfig, arguments: Arguments, step: LogicalStep | None
) -> tuple[Batch, Callable[[], LossInputs]]:
    """The batch, and the loss's inputs. Those are gathered when first asked for, while the first matmul runs."""
    config.check_arguments(arguments)
    batch = Batch(
        arguments,
        config.engine,
        looped=config.objective.takes_loops,
        skip_zero_advantages=config.skips_zero_advantages,
        fractional_mask=config.conventions.fractional_mask,
        logsumexp=config.reads_logsumexp,
    )
    needs_sequences = config.sums_sequences or config.normalizer.needs_sequences
    if needs_sequences and not batch.layout.has_sequences:
        raise ValueError(
            f'loss_type="{config.objective.name}", with these options, depends on where sequences end, but hidden '
            "is a packed (N, H); pass cu_seqlens or segment_ids."
        )
    counts = counts_for(batch.layout, step, needs_sequences)
    if not batch.fixed:
        return batch, once(partial(LossInputs.of, config, batch, counts))
    if config.needs_batch:
        raise untraceable(
            "top_entropy_quantile"
            if config.selection.by_entropy
            else f'"{config.objective.name}", a rule over the whole batch,'
        )
    inputs = LossInputs.of(config, batch, counts)
    return batch, lambda: inputs
