"""Calling a user's objective, and checking what it returns."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .config import LossConfig
from .tokens import Tokens

# Every metric of ours, whatever the options, but for those of a maximum or a minimum.
METRIC_NAMES = (
    *("new_logprobs", "old_logprobs", "entropy", "advantage", "ratio_new_old", "kl_new_old", "clipped_ratio_fraction"),
    *("clip_ratio", "kl", "gen_kl_error", "policy_kl_error", "js_divergence_error", "token_mult_prob_error"),
    *("sampling_importance_ratio", "ratio_new_old_sum", "ratio_new_old_squared_sum", "num_tokens", "num_segments"),
)


class Terms(NamedTuple):
    """Each tensor has an entry for each token."""

    losses: Tensor
    metrics: dict[str, Tensor]


def call_objective(config: LossConfig, tokens: Tokens, live: Tensor | None) -> Terms:
    """`live` is None, unless masked tokens have a place too."""
    found = _checked_call(config, tokens)
    if live is None:
        return found
    # An objective that takes a mean over the batch, without saying so, would count the masked tokens in.
    with torch.no_grad():
        probe = _checked_call(config, _with_nan_where_masked(tokens, live))

    def guarded(values: Tensor, probed: Tensor) -> Tensor:
        return values * torch.where(probed.isnan() & live, torch.nan, 1.0)

    metrics = {name: guarded(each, probe.metrics[name]).where(live, 0) for name, each in found.metrics.items()}
    return Terms(guarded(found.losses, probe.losses), metrics)


def _with_nan_where_masked(tokens: Tokens, live: Tensor) -> Tokens:
    def marked(values: Any) -> Any:
        is_vector = isinstance(values, Tensor) and values.dim() > 0 and values.is_floating_point()
        return values.where(live[(..., *[None] * (values.dim() - 1))], torch.nan) if is_vector else values

    values = {each.name: marked(getattr(tokens, each.name)) for each in fields(tokens)}
    values["extras"] = {name: marked(each) for name, each in tokens.extras.items()}
    return Tokens(**values)


def _checked_call(config: LossConfig, tokens: Tokens) -> Terms:
    """The formula runs more than once, so it gets copies, which it may edit in place."""

    def copies(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: each.clone() for name, each in values.items() if isinstance(each, Tensor) and each.dim()}

    result = config.formula(
        replace(
            tokens,
            **copies({each.name: getattr(tokens, each.name) for each in fields(tokens)}),
            extras={**tokens.extras, **copies(tokens.extras)},
        )
    )
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    losses, metrics = result if has_metrics else (result, {})
    returned = f'The objective "{config.objective.name}" returned'
    if found := _mismatch(losses, tokens):
        raise ValueError(
            f"{returned} {found}; return each token's loss, in the shape of tokens.logps, and leave the sum to the "
            'normalizer. With metrics, return (losses, {"name": values}).'
        )
    for name, values in metrics.items():
        if not isinstance(name, str):
            raise TypeError(f"{returned} a metric named {name!r}; name it with a string.")
        if name in METRIC_NAMES or name.partition("_")[0] in ("max", "min"):
            raise ValueError(
                f'{returned} a metric "{name}", but PolicyLoss keeps its own metrics\' names, and max_* and min_*, '
                "for itself; rename it."
            )
        if found := _mismatch(values, tokens):
            raise ValueError(
                f'{returned} {found} as the metric "{name}"; return a value for each token, in the shape of '
                "tokens.logps, and leave the mean to PolicyLoss."
            )
    # A constant, such as zeros for tokens without an advantage, still has a gradient.
    losses = losses if losses.requires_grad else losses + 0 * tokens.logps
    return Terms(losses, {name: each.detach().to(tokens.logps.dtype) for name, each in metrics.items()})


def _mismatch(values: object, tokens: Tokens) -> str | None:
    if not isinstance(values, Tensor):
        return f"a {type(values).__name__}"
    return None if values.shape == tokens.logps.shape else f"shape {tuple(values.shape)}"
