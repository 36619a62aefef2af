"""A recipe's forecast: its own gradient, taken one chunk at a time, which lets the engine do with three matmuls."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .batch import Batch
from .engine import Forecast, Stats
from .recipe import Recipe

ADVICE = (
    "This happens when out.logps or out.entropy is differentiated beside out.loss, or when an objective needs more "
    "than it declares. Put the whole loss in an @objective with the right needs and entropy_gradient."
)


def forecast_of(recipe: Recipe, batch: Batch, truncated: bool) -> Forecast:
    logps_only = not recipe.entropy_gradient and not (truncated and recipe.penalties.beta)
    sequences = batch.sequences
    if recipe.needs == "batch" or (sequences is not None and sequences.group is not None):
        return Forecast(logps_only=logps_only)
    cuts: Sequence[int] = range(0, len(batch.shares) * batch.loops + 1, batch.loops)
    if sequences is not None and not _known_in_advance(recipe, batch):
        cuts = [cut * batch.loops for cut in sequences.cuts]
    return Forecast(partial(_slopes, recipe, batch), cuts, logps_only, partial(_terms, recipe, batch), ADVICE)


def _known_in_advance(recipe: Recipe, batch: Batch) -> bool:
    """Whether a token's slope is the same whatever the log-probs of the rest of its sequence turn out to be."""
    compares_with_sampler = recipe.correction.mode or (recipe.selection.by_drift and batch.gen_logps is not None)
    return batch.old_logps is None and recipe.objective.through_ratios and not compares_with_sampler


def _slopes(recipe: Recipe, batch: Batch, chunk: slice, stats: Stats) -> Stats:
    loops = batch.loops
    span, part = batch.around(slice(chunk.start // loops, chunk.stop // loops))
    first = span.start * loops
    # The hooks keep this small graph out of any activation checkpoint that surrounds the call.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        leaves = [
            each.detach().requires_grad_() for each in stats.at(slice(first, span.stop * loops)) if each is not None
        ]
        loss = recipe.evaluate(part, Stats(*leaves)).loss
        logps, entropy, *full_logps = torch.autograd.grad(loss, leaves, materialize_grads=True)
    slopes = Stats(
        logps,
        entropy if recipe.entropy_gradient else None,
        full_logps[0] if full_logps and recipe.penalties.beta else None,
    )
    return slopes.at(slice(chunk.start - first, chunk.stop - first))


def _terms(recipe: Recipe, batch: Batch, stats: Stats) -> Tensor:
    found = recipe.evaluate(batch, stats)
    terms = found.policy.abs()
    if found.kl is not None and batch.ref_logps is not None:
        terms = terms + recipe.penalties.kl_slope_terms(found.full_logps, batch.ref_logps, found.tokens.log_ratio)
    return (batch.shares * terms).repeat_interleave(batch.loops)
