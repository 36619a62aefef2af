"""A recipe's forecast: its own gradient, taken one chunk at a time, which lets the engine do with three matmuls."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from .batching import Batcher
from .engine import Forecast, Notice, Stats
from .recipe import Recipe


def forecast_of(recipe: Recipe, batcher: Batcher, truncated: bool, notice: Notice) -> Forecast:
    logps_only = not recipe.entropy_gradient and not (truncated and recipe.penalties.beta)
    layout, sequences, loops = batcher.layout, batcher.sequences, batcher.loops
    if recipe.needs == "batch" or (sequences is not None and sequences.group is not None):
        return Forecast(logps_only=logps_only)
    cuts: Sequence[int] = range(0, layout.count * loops + 1, loops)
    if sequences is not None and not _known_in_advance(recipe, batcher.given):
        cuts = [cut * loops for cut in sequences.cuts]
    slopes, terms = partial(_slopes, recipe, batcher), partial(_terms, recipe, batcher)
    return Forecast(slopes, cuts, logps_only, layout.idle * loops, terms, notice)


def _known_in_advance(recipe: Recipe, given: Mapping[str, Tensor | None]) -> bool:
    """Whether a token's slope is the same whatever the log-probs of the rest of its sequence turn out to be."""
    compares_with_sampler = recipe.correction.mode or (recipe.selection.by_drift and given["gen_logps"] is not None)
    return given["old_logps"] is None and recipe.objective.through_ratios and not compares_with_sampler


def _slopes(recipe: Recipe, batcher: Batcher, chunk: slice, stats: Stats) -> Stats:
    batch, loops = batcher.batch, batcher.loops
    span, part = batch.around(slice(chunk.start // loops, chunk.stop // loops))
    first = span.start * loops
    # The hooks keep this small graph out of any activation checkpoint that surrounds the call.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.enable_grad(), hooks, torch.autograd.set_multithreading_enabled(False):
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


def _terms(recipe: Recipe, batcher: Batcher, stats: Stats) -> Tensor:
    batch = batcher.batch
    found = recipe.evaluate(batch, stats)
    terms = found.policy.abs()
    if found.kl is not None and batch.ref_logps is not None:
        terms = terms + recipe.penalties.kl_slope_terms(found.full_logps, batch.ref_logps, found.tokens.log_ratio)
    return (batch.shares * terms).repeat_interleave(batch.loops)
