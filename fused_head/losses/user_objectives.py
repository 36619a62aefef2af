"""Calling a user's objective, and checking what it returns."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inputs import Batch
from ..inputs.fixed_layout import FixedSequences
from .config import LossConfig
from .tokens import Tokens

# Every metric of ours, whatever the options, but for those of a maximum or a minimum.
METRIC_NAMES = (
    *("new_logprobs", "old_logprobs", "entropy", "advantage", "ratio_new_old", "kl_new_old", "clipped_ratio_fraction"),
    *("clip_ratio", "kl", "gen_kl_error", "policy_kl_error", "js_divergence_error", "token_mult_prob_error"),
    *("sampling_importance_ratio", "ratio_new_old_sum", "ratio_new_old_squared_sum", "num_tokens", "num_segments"),
)
# The live rows of a made-up batch, and all its rows. Under 16 rows, a CPU draws the same random numbers for both.
PROBE_TOKENS, PROBE_ROWS = 6, 11
# For each of a call's extras by token: its name, the shape of one token's entry, and its dtype.
ExtraShapes = tuple[tuple[str, tuple[int, ...], torch.dtype], ...]


class TokenLosses(NamedTuple):
    """Each tensor has an entry for each token."""

    losses: Tensor
    metrics: dict[str, Tensor]


def call_objective(config: LossConfig, tokens: Tokens, live: Tensor | None) -> TokenLosses:
    """`live` is None, unless masked tokens have a place too."""
    result = _checked_call(config, tokens)
    if live is None:
        return result
    # An objective that reads other tokens only on some data gets past `counts_masked_rows`, but not past this.
    with torch.no_grad():
        probe = _checked_call(config, _with_nan_where_masked(tokens, live))

    def guarded(values: Tensor, probed: Tensor) -> Tensor:
        return values * torch.where(probed.isnan() & live, torch.nan, 1.0)

    metrics = {name: guarded(values, probe.metrics[name]).where(live, 0) for name, values in result.metrics.items()}
    return TokenLosses(guarded(result.losses, probe.losses), metrics)


def describe_extras(batch: Batch) -> ExtraShapes:
    """In constants, which are all that Dynamo hands to a function that it runs while it traces."""
    return tuple((name, tuple(int(size) for size in v.shape[1:]), v.dtype) for name, v in batch.extras.items())


def counts_masked_rows(
    config: LossConfig,
    extras: ExtraShapes,
    constants: Mapping[str, Any],
    score_size: int,
    like: Tensor,
    before_each_run: Callable[[], object] = lambda: None,
) -> Tensor:
    """Whether masked rows change the objective's result on a small made-up batch, as when it divides by a length."""
    results = []
    for rows in (PROBE_TOKENS, PROBE_ROWS):
        tokens = _made_up_tokens(config, rows, extras, constants, score_size, like)
        before_each_run()
        with torch.no_grad():
            losses, metrics = _checked_call(config, tokens)
        results.append(torch.stack([losses.to(like.dtype), *metrics.values()])[:, :PROBE_TOKENS])
    return ~torch.isclose(results[0], results[1], rtol=1e-4, atol=0, equal_nan=True).all()


def _made_up_tokens(
    config: LossConfig, rows: int, extras: ExtraShapes, constants: Mapping[str, Any], score_size: int, like: Tensor
) -> Tokens:
    """Two sequences off policy, with advantages of both signs, and then masked rows as `FixedLayout` leaves them."""
    positions = torch.arange(rows, device=like.device)
    live = positions < PROBE_TOKENS

    def values(phase: int, shape: tuple[int, ...] = (), dtype: torch.dtype = like.dtype) -> Tensor:
        """Between 0 and 1, and the same at the live rows whatever `rows` is."""
        index = torch.arange(rows * math.prod(shape), device=like.device).view(rows, *shape)
        numbers = (index * 7 + phase) % 11 / 12 + 1 / 12 if dtype.is_floating_point else index % 2
        return numbers.to(dtype).masked_fill(~live.view(rows, *[1] * len(shape)), 0)

    sequences = FixedSequences((positions >= 2).long(), live, 2) if config.sums_sequences else None
    log_ratio, advantages = (values(1) - values(5)) / 2, values(2) - values(7) / 2 - 0.3 * live
    own = {**constants, **{name: values(3, shape, dtype) for name, shape, dtype in extras}}
    score_logps = -3 * values(4, (score_size,)) if score_size else None
    on_request = score_logps, values(8), values(9) if config.teacher.distillation else None
    return Tokens(-values(0), values(6), log_ratio, log_ratio.exp(), own, advantages, sequences, *on_request)


def _with_nan_where_masked(tokens: Tokens, live: Tensor) -> Tokens:
    def marked(values: Any) -> Any:
        is_vector = isinstance(values, Tensor) and values.dim() > 0 and values.is_floating_point()
        return values.where(live[(..., *[None] * (values.dim() - 1))], torch.nan) if is_vector else values

    values = {field.name: marked(getattr(tokens, field.name)) for field in fields(tokens)}
    values["extras"] = {name: marked(value) for name, value in tokens.extras.items()}
    return Tokens(**values)


def _checked_call(config: LossConfig, tokens: Tokens) -> TokenLosses:
    """The formula runs more than once, so it gets copies, which it may edit in place."""

    def copies(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value.clone() for name, value in values.items() if isinstance(value, Tensor) and value.dim()}

    tensors = copies({field.name: getattr(tokens, field.name) for field in fields(tokens)})
    result = config.formula(replace(tokens, **tensors, extras={**tokens.extras, **copies(tokens.extras)}))
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    losses, metrics = result if has_metrics else (result, {})
    returned = f'The objective "{config.objective.name}" returned'
    if mismatch := _mismatch(losses, tokens):
        raise ValueError(
            f"{returned} {mismatch}; return each token's loss, in the shape of tokens.logps, and leave the sum to the "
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
        if mismatch := _mismatch(values, tokens):
            raise ValueError(
                f'{returned} {mismatch} as the metric "{name}"; return a value for each token, in the shape of '
                "tokens.logps, and leave the mean to PolicyLoss."
            )
    # A constant, such as zeros for tokens without an advantage, still has a gradient.
    losses = losses if losses.requires_grad else losses + 0 * tokens.logps
    return TokenLosses(losses, {name: values.detach().to(tokens.logps.dtype) for name, values in metrics.items()})


def _mismatch(values: object, tokens: Tokens) -> str | None:
    if not isinstance(values, Tensor):
        return f"a {type(values).__name__}"
    return None if values.shape == tokens.logps.shape else f"shape {tuple(values.shape)}"
