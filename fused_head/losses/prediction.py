"""A loss's own gradient, taken one chunk at a time, which lets the engine do with three matmuls."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..engine import GradPrediction, Stats, WarnOnce
from ..inputs import Batch
from ..utils.once import once
from ..utils.tuples import map_tensors
from .config import LossConfig
from .evaluation import evaluate
from .loss_inputs import LossInputs
from .penalties import Penalties


def prediction_for(
    config: LossConfig, batch: Batch, inputs: Callable[[], LossInputs], warning: WarnOnce
) -> GradPrediction:
    expected = dict(
        entropy=config.entropy_gradient,
        full_logps=batch.truncated and config.penalties.beta != 0,
        score_logps=batch.arguments.score_ids is not None,
        logsumexp=config.penalties.z_loss_coef != 0,
    )
    other_grads = frozenset(name for name, each in expected.items() if each)
    sequences, loops = batch.layout.sequences, batch.loops
    if batch.fixed or config.needs_batch or (config.sums_sequences and sequences.group is not None):
        return GradPrediction(other_grads=other_grads)
    if config.reads_logsumexp:
        other_grads |= {"logsumexp"}

    def tokens_of(chunk: slice) -> slice:
        return slice(chunk.start // loops, chunk.stop // loops)

    def from_chunk(chunk: slice, stats: Stats) -> Stats:
        return _gradient(config, inputs().part(tokens_of(chunk)), stats, other_grads)

    @once
    def policy_gradient() -> Tensor:
        zeros = batch.problem.inputs.logit_multiplier * 0
        return _gradient(replace(config, penalties=Penalties()), inputs(), Stats(zeros, zeros), frozenset()).logps

    def from_penalties(chunk: slice, stats: Stats) -> Stats:
        found = _gradient(
            config, replace(inputs(), sequences=None).part(tokens_of(chunk)), stats, other_grads, with_policy_term=False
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


def _gradient(
    config: LossConfig, inputs: LossInputs, stats: Stats, others: frozenset[str], with_policy_term: bool = True
) -> Stats:
    """With respect to the log-probs and `others`."""
    # The hooks keep this small graph out of any activation checkpoint that surrounds the call.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.enable_grad(), hooks, torch.autograd.set_multithreading_enabled(False):
        stats = map_tensors(lambda each: each.detach().requires_grad_(), stats)
        widened = map_tensors(lambda each: each.to(inputs.token_weights.dtype), stats)
        loss, names = evaluate(config, inputs, widened, with_policy_term).loss, ["logps", *others & stats.others]
        logps, *found = torch.autograd.grad(loss, [getattr(stats, name) for name in names], allow_unused=True)
    return Stats(torch.zeros_like(stats.logps) if logps is None else logps, **dict(zip(names[1:], found, strict=True)))
