"""A recipe's forecast: its own gradient, taken one chunk at a time, which lets the engine do with three matmuls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .batch import Batch
from .batching import Batcher
from .engine import Forecast, Notice, Stats
from .penalties import Penalties
from .recipe import Recipe
from .selection import Selection


def forecast_of(recipe: Recipe, batcher: Batcher, truncated: bool, notice: Notice) -> Forecast:
    logps_only = not recipe.entropy_gradient and not (truncated and recipe.penalties.beta)
    layout, sequences, loops = batcher.layout, batcher.sequences, batcher.loops
    if recipe.needs == "batch" or (sequences is not None and sequences.group is not None):
        return Forecast(logps_only=logps_only)
    cuts: Sequence[int] = range(0, layout.count * loops + 1, loops)
    slopes = partial(_around, recipe, batcher)
    if sequences is not None and _known_in_advance(recipe, batcher.given):
        slopes = _on_policy(recipe, batcher)
    elif sequences is not None:
        cuts = [cut * loops for cut in sequences.cuts]
    return Forecast(slopes, cuts, logps_only, layout.idle * loops, notice)


def _known_in_advance(recipe: Recipe, given: Mapping[str, Tensor | None]) -> bool:
    """Whether a token's slope is the same whatever the log-probs of the rest of its sequence turn out to be."""
    compares_with_sampler = recipe.correction.mode or (recipe.selection.by_drift and given["gen_logps"] is not None)
    return given["old_logps"] is None and recipe.objective.through_ratios and not compares_with_sampler


def _around(recipe: Recipe, batcher: Batcher, chunk: slice, stats: Stats) -> Stats:
    batch, loops = batcher.batch, batcher.loops
    return _slopes(recipe, batch.part(slice(chunk.start // loops, chunk.stop // loops)), stats.at(chunk))


def _on_policy(recipe: Recipe, batcher: Batcher) -> Callable[[slice, Stats], Stats]:
    """The policy term's gradient is found once for the whole batch, so that no chunk has to visit its sequence."""
    policy: list[Tensor] = []
    penalties = replace(recipe, formula=lambda tokens: tokens.logps * 0, level="token", selection=Selection())

    def slopes(chunk: slice, stats: Stats) -> Stats:
        batch, loops = batcher.batch, batcher.loops
        if not policy:
            policy.append(_slopes(replace(recipe, penalties=Penalties()), batch, stats).logps)
        part = replace(batch, sequences=None).part(slice(chunk.start // loops, chunk.stop // loops))
        found = _slopes(penalties, part, stats.at(chunk))
        return found._replace(logps=found.logps + policy[0][chunk])

    return slopes


def _slopes(recipe: Recipe, batch: Batch, stats: Stats) -> Stats:
    # The hooks keep this small graph out of any activation checkpoint that surrounds the call.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.enable_grad(), hooks, torch.autograd.set_multithreading_enabled(False):
        leaves = [each.detach().requires_grad_() for each in stats if each is not None]
        loss = recipe.evaluate(batch, Stats(*leaves)).loss
        logps, entropy, *full_logps = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return Stats(
        logps,
        entropy if recipe.entropy_gradient else None,
        full_logps[0] if full_logps and recipe.penalties.beta else None,
    )
