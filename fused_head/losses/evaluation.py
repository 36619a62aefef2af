"""A loss as a function of the engine's outputs, for a batch or for a part of it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine import Stats
from ..inputs import Sequences
from ..utils.tuples import map_tensors
from .config import LossConfig
from .distillation import with_other_rows
from .terms import Denominators
from .tokens import Tokens, add_scaled, ratio_of
from .user_objectives import TokenLosses, call_objective


@dataclass(kw_only=True)
class LossInputs:
    """What a loss reads besides the engine's statistics, as flat vectors over the live tokens."""

    token_weights: Tensor  # each token's weight in the loss, from the normaliser and the call's own
    advantages: Tensor | None
    old_logps: Tensor | None
    ref_logps: Tensor | None
    gen_logps: Tensor | None
    rollout_weights: Tensor | None
    # The fields of a teacher's `TopK`.
    teacher_logps: Tensor | None
    in_teacher_tail: Tensor | None
    # Of the softmax over the head's rows past `vocab_size`.
    other_logsumexp: Tensor | None
    other_entropy: Tensor | None
    fractional_mask: Tensor | None
    live: Tensor | None  # None, unless masked tokens have a place too
    sequences: Sequences | None  # None where the objective may not see whole ones
    denominators: Denominators
    loops: int
    # The objective's own values: those with an entry for each token, and the rest.
    extras: Mapping[str, Tensor]
    constants: Mapping[str, Any]

    def part(self, span: slice) -> "LossInputs":
        """The tokens of `span`, which must be whole sequences if the objective sees those."""
        vectors: dict[str, Any] = {name: value[span] for name, value in vars(self).items() if isinstance(value, Tensor)}
        extras = {name: value[span] for name, value in self.extras.items()}
        return replace(self, **vectors, sequences=self.sequences and self.sequences.part(span), extras=extras)

    def tensors(self) -> list[Tensor | None]:
        """All that a built-in objective reads of these with fixed shapes, if it works token by token."""
        return [
            self.denominators.tokens,
            self.extras.get("gen_score_logps"),
            *(getattr(self, name) for name in VECTORS),
        ]

    @classmethod
    def from_tensors(cls, token_count: Tensor, gen_score_logps: Tensor | None, *vectors: Any) -> "LossInputs":
        extras = {} if gen_score_logps is None else {"gen_score_logps": gen_score_logps}
        rest: dict[str, Any] = dict(sequences=None, denominators=Denominators(token_count, None), loops=1, constants={})
        return cls(**dict(zip(VECTORS, vectors, strict=True)), **rest, extras=extras)


VECTORS = tuple(field.name for field in fields(LossInputs) if field.type in (Tensor, Tensor | None))


class Evaluation(NamedTuple):
    """The loss, and the values on the way to it that the metrics report."""

    losses: Tensor  # by token
    token_weights: Tensor
    penalty: Tensor | None  # the terms that have a normaliser of their own
    tokens: Tokens
    old_logps: Tensor
    full_logps: Tensor
    correction: Tensor | None
    kl: Tensor | None
    own_metrics: dict[str, Tensor]  # by token, from a user's objective
    acceptance: Tensor | None
    has_divergence_term: bool

    def loss(self) -> Tensor:
        losses = self.losses
        if self.has_divergence_term:
            # A token without weight may have an infinite divergence.
            losses = losses.masked_fill(losses.isinf() & (self.token_weights == 0), 0)
        loss = (self.token_weights * losses).sum()
        return loss if self.penalty is None else loss + self.penalty.to(loss.dtype)


def evaluate(
    config: LossConfig, inputs: LossInputs, stats: Stats, policy_term: bool = True, penalties: bool = True
) -> Evaluation:
    """`stats` has a row for each loop of each token. All but the objective sees only the last loop."""
    last = stats if inputs.loops == 1 else stats.at(slice(inputs.loops - 1, None, inputs.loops))
    divergence = _divergence(config, inputs, last) if penalties else None
    if (logsumexp := inputs.other_logsumexp) is not None and inputs.other_entropy is not None:
        # A masked token's outputs must stay 0.
        logsumexp = logsumexp if inputs.live is None else logsumexp.where(inputs.live, -torch.inf)
        last = with_other_rows(last, logsumexp, inputs.other_entropy)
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
    if last.untempered_logps is not None:
        extras["untempered_logps"] = last.untempered_logps
    on_request = _own_score_logps(inputs, last), last.logsumexp, divergence, last.mean_logits
    tokens = Tokens(logps, entropy, log_ratio, ratio, extras, inputs.advantages, inputs.sequences, *on_request)

    correction = selected = kl = None
    if policy_term and config.has_policy_term:
        if config.correction.mode and inputs.gen_logps is not None:
            correction = config.correction_weights(old_logps, inputs.gen_logps, inputs.sequences)
        selected = config.selection.high_entropy(entropy) if config.selects_by_entropy else None
        losses, own_metrics = _policy_term(config, inputs, tokens, old_logps, correction, selected)
        if config.is_cross_entropy and last.is_top1 is not None:
            own_metrics = {"loss": losses, "accuracy": last.is_top1.to(losses.dtype)}
    else:
        losses, own_metrics = torch.zeros_like(logps) if config.has_divergence_term else 0 * logps, {}
    if config.has_divergence_term and divergence is not None:
        losses = add_scaled(losses, divergence, config.teacher.distillation_coef)
    if penalties and config.has_kl and inputs.ref_logps is not None:
        kl = config.penalties.kl(full_logps, inputs.ref_logps, config.kl_ratio(tokens))
        losses = add_scaled(losses, kl, config.penalties.beta)
    if inputs.live is not None:
        losses = losses.where(inputs.live, 0)

    penalty, token_count = None, 1 if config.normalizer.normalizer == "sum" else inputs.denominators.tokens
    if penalties and config.has_entropy_bonus:
        weighted = entropy if inputs.fractional_mask is None else entropy * inputs.fractional_mask
        penalty = -config.penalties.entropy_coef / token_count * _entropy_sum(weighted, selected)
    if penalties and config.has_z_loss:
        z_loss = config.penalties.z_loss_coef / token_count * tokens.logsumexp.square().sum()
        penalty = z_loss if penalty is None else penalty + z_loss
    return Evaluation(
        losses,
        inputs.token_weights,
        penalty,
        tokens,
        old_logps,
        full_logps,
        correction,
        kl,
        own_metrics,
        last.acceptance,
        config.has_divergence_term,
    )


def gradient_of(config: LossConfig, inputs: LossInputs, stats: Stats, others: frozenset[str], **terms: bool) -> Stats:
    """The loss's, with respect to the log-probs and `others`. `terms` go to `evaluate`."""
    # A built-in loss is linear in these two, which the engine may not have yet.
    if "divergence" in others and stats.divergence is None:
        stats = stats._replace(divergence=stats.logps)
    if config.has_two_softmaxes and stats.untempered_logps is None:
        stats = stats._replace(untempered_logps=stats.logps)
    names, live = ["logps", *others & stats.others], inputs.live

    def as_the_loss_sees(values: Tensor) -> Tensor:
        values = values.to(inputs.token_weights.dtype)
        return values if live is None else values.where(live[:, None] if values.dim() > 1 else live, 0)

    # The hooks keep this small graph out of any activation checkpoint that surrounds the call.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.enable_grad(), hooks, torch.autograd.set_multithreading_enabled(False):
        leaves = map_tensors(lambda values: values.detach().requires_grad_(), stats)
        losses, weights, penalty, *_ = evaluate(config, inputs, map_tensors(as_the_loss_sees, leaves), **terms)
        # Without the weighted sum and its derivative, each chunk takes four launches fewer.
        roots = [
            (root, grad)
            for root, grad in ((losses, weights), (penalty, None))
            if root is not None and root.requires_grad
        ]
        outputs, grad_outputs = zip(*roots, strict=True)
        logps, *rest = torch.autograd.grad(
            outputs, [getattr(leaves, name) for name in names], grad_outputs, allow_unused=True
        )
    return Stats(torch.zeros_like(stats.logps) if logps is None else logps, **dict(zip(names[1:], rest, strict=True)))


def _divergence(config: LossConfig, inputs: LossInputs, stats: Stats) -> Tensor | None:
    if inputs.teacher_logps is None:
        return stats.divergence
    divergence = config.teacher.from_top_k(stats, inputs.teacher_logps, inputs.in_teacher_tail)
    return divergence if inputs.live is None else divergence.where(inputs.live, 0)


def _own_score_logps(inputs: LossInputs, stats: Stats) -> Tensor | None:
    """Without those at a teacher's ids."""
    if inputs.teacher_logps is None or stats.score_logps is None:
        return stats.score_logps
    return None if inputs.in_teacher_tail is None else stats.score_logps[:, : inputs.in_teacher_tail.shape[1]]


def _policy_term(
    config: LossConfig,
    inputs: LossInputs,
    tokens: Tokens,
    old_logps: Tensor,
    correction: Tensor | None,
    selected: Tensor | None,
) -> TokenLosses:
    weights = inputs.rollout_weights
    if correction is not None:
        weights = correction if weights is None else correction * weights
    factors = {name: factor for name, factor in dict(weights=weights, selected=selected).items() if factor is not None}
    if config.selection.by_drift:
        sampled_logps = old_logps if inputs.gen_logps is None else inputs.gen_logps
        factors["near"] = config.selection.near_policy(tokens, sampled_logps)
    if applied := {name: factors.pop(name) for name in config.objective.applies if name in factors}:
        tokens = replace(tokens, extras={**tokens.extras, **applied})
    if config.objective.built_in:
        losses, own_metrics = TokenLosses(config.formula(tokens), {})
    else:
        losses, own_metrics = call_objective(config, tokens, inputs.live)
    for factor in factors.values():
        losses = losses * factor
    return TokenLosses(losses, own_metrics)


def _entropy_sum(entropy: Tensor, selected: Tensor | None) -> Tensor:
    """The number of tokens times the mean entropy of the selected ones."""
    if selected is None:
        return entropy.sum()
    return torch.sum(entropy * selected) * len(entropy) / selected.sum().clamp(min=1)
