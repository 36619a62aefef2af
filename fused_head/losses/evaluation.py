"""The loss: an objective's term for each token, with everything that the options put round it."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine import Stats
from .config import LossConfig
from .loss_inputs import LossInputs
from .tokens import Tokens, ratio_of
from .user_objectives import Terms, call_objective


class Evaluation(NamedTuple):
    """The loss, and what was found on the way that the metrics report."""

    loss: Tensor
    tokens: Tokens
    old_logps: Tensor
    full_logps: Tensor
    correction: Tensor | None
    kl: Tensor | None
    own_metrics: dict[str, Tensor]  # by token, from a user's objective


def evaluate(config: LossConfig, inputs: LossInputs, stats: Stats, with_policy_term: bool = True) -> Evaluation:
    """`stats` has a row for each loop of each token. All but the objective sees only the last loop."""
    last = _last_loop(stats, inputs.loops)
    logps, entropy = last.logps, last.entropy
    assert entropy is not None
    full_logps = logps if last.full_logps is None else last.full_logps
    old_logps = logps.detach() if inputs.old_logps is None else inputs.old_logps
    log_ratio = logps - old_logps
    ratio = ratio_of(inputs.sequences.mean(log_ratio) if config.level == "sequence" and inputs.sequences else log_ratio)
    extras = {**inputs.constants, **inputs.extras}
    if config.objective.takes_loops:
        extras["loop_logps"] = stats.logps.view(-1, inputs.loops)
    if config.objective.takes_sampler:
        extras["gen_logps"] = inputs.gen_logps
    tokens = Tokens(
        logps, entropy, log_ratio, ratio, extras, inputs.advantages, inputs.sequences, last.score_logps, last.logsumexp
    )

    correction = selected = kl = None
    if with_policy_term:
        if config.correction.mode and inputs.gen_logps is not None:
            zero = config.conventions.unscored_weight_is_zero
            correction = config.correction.weights(old_logps, inputs.gen_logps, inputs.sequences, unscored_is_zero=zero)
        selected = config.selection.high_entropy(entropy) if config.selection.by_entropy else None
        each, own_metrics = _policy_term(config, inputs, tokens, old_logps, correction, selected)
    else:
        each, own_metrics = 0 * logps, {}
    if config.penalties.beta and inputs.ref_logps is not None:
        kl = kl_term(config, tokens, full_logps, inputs.ref_logps)
        each = each.add(kl, alpha=config.penalties.beta)
    if inputs.live is not None:
        each = each.where(inputs.live, 0)
    loss = (inputs.token_weights * each).sum()
    if config.penalties.entropy_coef:
        weighted = entropy if inputs.fractional_mask is None else entropy * inputs.fractional_mask
        bonus = config.penalties.entropy_coef / inputs.counts.tokens * _entropy_sum(weighted, selected)
        loss = loss - bonus.to(loss.dtype)
    if config.penalties.z_loss_coef:
        z_loss = config.penalties.z_loss_coef / inputs.counts.tokens * tokens.logsumexp.square().sum()
        loss = loss + z_loss.to(loss.dtype)
    return Evaluation(loss, tokens, old_logps, full_logps, correction, kl, own_metrics)


def kl_term(config: LossConfig, tokens: Tokens, full_logps: Tensor, ref_logps: Tensor) -> Tensor:
    """The factor is each token's own ratio, at either importance sampling level."""
    as_it_is = config.level == "token" or config.conventions.sequence_ratio_in_kl
    return config.penalties.kl(full_logps, ref_logps, tokens.ratio if as_it_is else ratio_of(tokens.log_ratio))


def _last_loop(stats: Stats, loops: int) -> Stats:
    return stats if loops == 1 else stats.at(slice(loops - 1, None, loops))


def _policy_term(
    config: LossConfig,
    inputs: LossInputs,
    tokens: Tokens,
    old_logps: Tensor,
    correction: Tensor | None,
    selected: Tensor | None,
) -> Terms:
    weights = inputs.rollout_weights
    if correction is not None:
        weights = correction if weights is None else correction * weights
    if weights is not None and config.conventions.least_vespo_weight and config.objective.name == "vespo":
        weights = weights.clamp(min=config.conventions.least_vespo_weight)
    factors = {name: each for name, each in dict(weights=weights, selected=selected).items() if each is not None}
    if config.selection.by_drift:
        factors["near"] = config.selection.near_policy(
            tokens, old_logps if inputs.gen_logps is None else inputs.gen_logps
        )
    if applied := {name: factors.pop(name) for name in config.objective.applies if name in factors}:
        tokens = replace(tokens, extras={**tokens.extras, **applied})
    built_in = config.objective.built_in
    term, own_metrics = Terms(config.formula(tokens), {}) if built_in else call_objective(config, tokens, inputs.live)
    for factor in factors.values():
        term = term * factor
    return Terms(term, own_metrics)


def _entropy_sum(entropy: Tensor, selected: Tensor | None) -> Tensor:
    """The number of tokens times the mean entropy of the selected ones."""
    if selected is None:
        return entropy.sum()
    return torch.sum(entropy * selected) * len(entropy) / selected.sum().clamp(min=1)
