"""A loss's own gradient, taken one chunk at a time, which lets the engine do with three matmuls."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..engine import GradPrediction, Stats, WarnOnce
from ..inputs import Batch
from .config import LossConfig
from .evaluation import evaluate
from .loss_inputs import LossInputs
from .penalties import Penalties


def prediction_for(
    config: LossConfig, batch: Batch, inputs: Callable[[], LossInputs], warning: WarnOnce
) -> GradPrediction:
    other_grads = config.entropy_gradient or (batch.truncated and config.penalties.beta != 0)
    sequences, loops = batch.layout.sequences, batch.loops
    if config.needs_batch or (config.sums_sequences and sequences.group is not None):
        return GradPrediction(other_grads=other_grads)

    def tokens_of(chunk: slice) -> slice:
        return slice(chunk.start // loops, chunk.stop // loops)

    def from_chunk(chunk: slice, stats: Stats) -> Stats:
        return _gradient(config, inputs().part(tokens_of(chunk)), stats)

    @cache
    def policy_gradient() -> Tensor:
        zeros = batch.problem.inputs.logit_multiplier * 0
        return _gradient(replace(config, penalties=Penalties()), inputs(), Stats(zeros, zeros)).logps

    def from_penalties(chunk: slice, stats: Stats) -> Stats:
        found = _gradient(
            config, replace(inputs(), sequences=None).part(tokens_of(chunk)), stats, with_policy_term=False
        )
        return found._replace(logps=found.logps + policy_gradient()[chunk])

    # When the policy term's gradient is known beforehand, a chunk need not hold, or visit, whole sequences.
    known = config.sums_sequences and _policy_gradient_is_constant(config, batch)
    whole_sequences = config.sums_sequences and not known
    return GradPrediction(
        predict=from_penalties if known else from_chunk,
        cuts=[cut * loops for cut in sequences.cuts]
        if whole_sequences
        else range(0, batch.problem.spec.rows + 1, loops),
        other_grads=other_grads,
        zero_grad_rows=batch.layout.zero_grad_tokens * loops,
        warning=warning,
    )


def _policy_gradient_is_constant(config: LossConfig, batch: Batch) -> bool:
    """On policy every ratio is 1, and a built-in objective's gradient depends on the log-probs only through ratios."""
    arguments, penalties = batch.arguments, config.penalties
    if config.correction.mode or (config.selection.by_drift and arguments.gen_logps is not None):
        return False
    kl_sums_sequences = config.conventions.sequence_ratio_in_kl and penalties.beta and penalties.use_bias_correction_kl
    return arguments.old_logps is None and config.objective.built_in and not kl_sums_sequences


def _gradient(config: LossConfig, inputs: LossInputs, stats: Stats, with_policy_term: bool = True) -> Stats:
    # The hooks keep this small graph out of any activation checkpoint that surrounds the call.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.enable_grad(), hooks, torch.autograd.set_multithreading_enabled(False):
        leaves = [each.detach().requires_grad_() for each in stats if each is not None]
        widened = Stats(*(each.to(inputs.token_weights.dtype) for each in leaves))
        loss = evaluate(config, inputs, widened, with_policy_term).loss
        logps, entropy, *full_logps = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return Stats(
        logps,
        entropy if config.entropy_gradient else None,
        full_logps[0] if full_logps and config.penalties.beta else None,
    )
