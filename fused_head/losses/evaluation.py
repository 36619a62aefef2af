"""The loss on a batch, and its gradient one chunk at a time, which lets the engine do with three matmuls."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine import GradPrediction, Stats, WarnOnce
from ..inputs import Batch, Sequences
from ..utils.tuples import map_tensors
from .config import LossConfig
from .terms import Denominators
from .tokens import Tokens, add_scaled, ratio_of
from .user_objectives import TokenLosses, call_objective


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """What a loss reads besides the engine's statistics, as flat vectors over the live tokens."""

    token_weights: Tensor  # each token's weight in the loss, from the normaliser
    advantages: Tensor | None
    old_logps: Tensor | None
    ref_logps: Tensor | None
    gen_logps: Tensor | None
    rollout_weights: Tensor | None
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


class Evaluation(NamedTuple):
    """The loss, and the values on the way to it that the metrics report."""

    loss: Tensor
    tokens: Tokens
    old_logps: Tensor
    full_logps: Tensor
    correction: Tensor | None
    kl: Tensor | None
    own_metrics: dict[str, Tensor]  # by token, from a user's objective


class BatchLoss:
    """A loss on one checked batch. `token_count` divides a token mean, which under `bnpo` is not the step's count."""

    def __init__(self, config: LossConfig, batch: Batch, denominators: Denominators, token_count: Any) -> None:
        self.config, self.batch = config, batch
        self._denominators, self._token_count = denominators, token_count
        # With fixed shapes, gathering may still mark bad rows, so it comes before the engine runs.
        self._inputs = self._gather() if batch.fixed else None
        self._policy_gradient: Tensor | None = None

    @property
    def inputs(self) -> LossInputs:
        """They are gathered when first asked for, while the first matmul runs."""
        if self._inputs is None:
            self._inputs = self._gather()
        return self._inputs

    def prediction(self, warning: WarnOnce) -> GradPrediction:
        config, batch = self.config, self.batch
        sequences, loops = batch.layout.sequences, batch.loops
        if batch.fixed or config.needs_batch or (config.sums_sequences and sequences.group is not None):
            return GradPrediction(other_grads=self._other_grads(logsumexp=config.has_z_loss or config.has_smoothing))
        self._predicted = self._other_grads(logsumexp=config.reads_logsumexp)
        # When the policy term's gradient is known beforehand, a chunk need not hold, or visit, whole sequences.
        is_known = config.sums_sequences and config.has_constant_policy_gradient(batch.arguments)
        by_sequence = config.sums_sequences and not is_known
        cuts = [cut * loops for cut in sequences.cuts] if by_sequence else range(0, batch.problem.spec.rows + 1, loops)
        return GradPrediction(
            predict=self._predict_on_policy if is_known else self._predict,
            cuts=cuts,
            other_grads=self._predicted,
            zero_grad_rows=batch.layout.zero_grad_tokens * loops,
            warning=warning,
        )

    def _gather(self) -> LossInputs:
        config, batch, arguments = self.config, self.batch, self.batch.arguments
        dtype, sequences = config.dtype(batch), batch.layout.sequences
        sees_sequences = config.sums_sequences or (config.objective.needs == "batch" and batch.layout.has_sequences)
        denominators = Denominators(self._token_count, self._denominators.sequences)
        return LossInputs(
            token_weights=config.normalizer.token_weights(sequences, denominators, dtype),
            advantages=batch.flat(arguments.advantages, dtype),
            old_logps=batch.flat_logps(arguments.old_logps, dtype),
            ref_logps=batch.flat_logps(arguments.ref_logps, dtype),
            gen_logps=batch.flat_logps(arguments.gen_logps, dtype),
            rollout_weights=batch.flat(arguments.rollout_weights, dtype),
            fractional_mask=sequences.weights,
            live=sequences.live,
            sequences=sequences if sees_sequences else None,
            denominators=self._denominators,
            loops=batch.loops,
            extras=batch.extras,
            constants=batch.constants,
        )

    def _other_grads(self, logsumexp: bool) -> frozenset[str]:
        expected = dict(
            entropy=self.config.entropy_gradient,
            full_logps=self.batch.truncated and self.config.has_kl,
            score_logps=self.batch.arguments.score_ids is not None,
            logsumexp=logsumexp,
            mean_logits=self.config.has_smoothing,
        )
        return frozenset(name for name, has_gradient in expected.items() if has_gradient)

    def _tokens_of(self, chunk: slice) -> slice:
        return slice(chunk.start // self.batch.loops, chunk.stop // self.batch.loops)

    def _predict(self, chunk: slice, stats: Stats) -> Stats:
        return _gradient(self.config, self.inputs.part(self._tokens_of(chunk)), stats, self._predicted)

    def _predict_on_policy(self, chunk: slice, stats: Stats) -> Stats:
        if self._policy_gradient is None:
            zeros = self.batch.problem.inputs.logit_multiplier * 0
            stand_in = Stats(zeros, zeros)
            self._policy_gradient = _gradient(self.config, self.inputs, stand_in, frozenset(), penalties=False).logps
        inputs = replace(self.inputs, sequences=None).part(self._tokens_of(chunk))
        gradient = _gradient(self.config, inputs, stats, self._predicted, policy_term=False)
        return gradient._replace(logps=gradient.logps + self._policy_gradient[chunk])


def evaluate(
    config: LossConfig, inputs: LossInputs, stats: Stats, policy_term: bool = True, penalties: bool = True
) -> Evaluation:
    """`stats` has a row for each loop of each token. All but the objective sees only the last loop."""
    last = stats if inputs.loops == 1 else stats.at(slice(inputs.loops - 1, None, inputs.loops))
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
    on_request = last.score_logps, last.logsumexp, last.mean_logits
    tokens = Tokens(logps, entropy, log_ratio, ratio, extras, inputs.advantages, inputs.sequences, *on_request)

    correction = selected = kl = None
    if policy_term:
        if config.correction.mode and inputs.gen_logps is not None:
            correction = config.correction_weights(old_logps, inputs.gen_logps, inputs.sequences)
        selected = config.selection.high_entropy(entropy) if config.selects_by_entropy else None
        losses, own_metrics = _policy_term(config, inputs, tokens, old_logps, correction, selected)
        if config.is_cross_entropy and last.is_top1 is not None:
            own_metrics = {"loss": losses, "accuracy": last.is_top1.to(losses.dtype)}
    else:
        losses, own_metrics = 0 * logps, {}
    if penalties and config.has_kl and inputs.ref_logps is not None:
        kl = config.penalties.kl(full_logps, inputs.ref_logps, config.kl_ratio(tokens))
        losses = add_scaled(losses, kl, config.penalties.beta)
    if inputs.live is not None:
        losses = losses.where(inputs.live, 0)
    loss = (inputs.token_weights * losses).sum()

    token_count = 1 if config.normalizer.normalizer == "sum" else inputs.denominators.tokens
    if penalties and config.has_entropy_bonus:
        weighted = entropy if inputs.fractional_mask is None else entropy * inputs.fractional_mask
        bonus = config.penalties.entropy_coef / token_count * _entropy_sum(weighted, selected)
        loss = loss - bonus.to(loss.dtype)
    if penalties and config.has_z_loss:
        z_loss = config.penalties.z_loss_coef / token_count * tokens.logsumexp.square().sum()
        loss = loss + z_loss.to(loss.dtype)
    return Evaluation(loss, tokens, old_logps, full_logps, correction, kl, own_metrics)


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


def _gradient(config: LossConfig, inputs: LossInputs, stats: Stats, others: frozenset[str], **terms: bool) -> Stats:
    """With respect to the log-probs and `others`. `terms` go to `evaluate`."""
    names = ["logps", *others & stats.others]
    # The hooks keep this small graph out of any activation checkpoint that surrounds the call.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.enable_grad(), hooks, torch.autograd.set_multithreading_enabled(False):
        leaves = map_tensors(lambda values: values.detach().requires_grad_(), stats)
        widened = map_tensors(lambda values: values.to(inputs.token_weights.dtype), leaves)
        loss = evaluate(config, inputs, widened, **terms).loss
        logps, *rest = torch.autograd.grad(loss, [getattr(leaves, name) for name in names], allow_unused=True)
    return Stats(torch.zeros_like(stats.logps) if logps is None else logps, **dict(zip(names[1:], rest, strict=True)))
