"""From a loss call's arguments to its `Batch`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .batch import Batch
from .engine.checks import check_tensor
from .layout import Layout
from .recipe import Recipe
from .scoring import Scorer
from .step import LogicalStep, counts_for

BY_SEQUENCE_TOO = ("advantages", "rollout_weights")


class Batcher:
    """Checks the arguments at once, and gathers them when `batch` is first read, behind the first matmul."""

    def __init__(
        self,
        recipe: Recipe,
        scorer: Scorer,
        given: Mapping[str, Tensor | None],
        loop_weights: Tensor | None,
        step: LogicalStep | None,
        extras: Mapping[str, Any],
    ) -> None:
        layout = scorer.layout
        self.layout, self.given, self.loops = layout, given, scorer.loops
        self._normalizer, self._dtype = recipe.normalizer, scorer.dtype
        needs_sequences = recipe.sums_sequences or recipe.normalizer.needs_sequences
        if needs_sequences and not layout.has_sequences:
            raise ValueError(
                f'loss_type="{recipe.objective.name}", with these options, depends on where sequences end, but hidden '
                "is a packed (N, H); pass cu_seqlens or segment_ids."
            )
        for name, values in given.items():
            if values is not None:
                (layout.check_spread if name in BY_SEQUENCE_TOO else layout.check_per_token)(name, values)
        self._counts = self._own_counts = counts_for(layout, step, needs_sequences)
        if recipe.objective.local:
            self._own_counts = counts_for(layout, step, needs_sequences, local=True)
        # These may have gradients, so they cannot wait to be read from inside the engine.
        self._extras, self._constants = _sort_extras(layout, extras)
        if loop_weights is not None:
            self._extras["loop_weights"] = _flat_loop_weights(layout, loop_weights, scorer.loops, scorer.dtype)
        whole = recipe.sums_sequences or (recipe.objective.needs == "batch" and layout.has_sequences)
        self.sequences = layout.sequences if whole else None

    @cached_property
    def batch(self) -> Batch:
        vectors = {
            name: None if values is None else self.layout.spread(name, values.detach()).to(self._dtype)
            for name, values in self.given.items()
        }
        return Batch(
            shares=self._normalizer.shares(self.layout.sequences, self._own_counts, self._dtype),
            **vectors,
            sequences=self.sequences,
            counts=self._counts,
            loops=self.loops,
            extras=self._extras,
            constants=self._constants,
        )


def _sort_extras(layout: Layout, extras: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The live entries of the tensors for each token or sequence, and whatever else there is. Gradients still flow."""
    if not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict of names to values, but is a {type(extras).__name__}.")
    vectors, constants = {}, {}
    for name, value in extras.items():
        if not isinstance(value, Tensor) or value.dim() == 0:
            constants[name] = value
        elif not layout.is_scalar_each(value) and (shaped := layout.with_trailing_axes(value)) is not None:
            check_tensor(f'extras["{name}"]', value, layout.device)
            vectors[name] = layout.take(shaped)
        else:
            vectors[name] = layout.spread(f'extras["{name}"]', value)
    return vectors, constants


def _flat_loop_weights(layout: Layout, loop_weights: Tensor, loops: int, dtype: torch.dtype) -> Tensor:
    check_tensor("loop_weights", loop_weights, layout.device)
    if loop_weights.shape == (loops,):
        return loop_weights.to(dtype).expand(layout.count, loops)
    if (shaped := layout.with_trailing_axes(loop_weights)) is not None and shaped.shape == (*layout.shape, loops):
        return layout.take(shaped).to(dtype)
    raise ValueError(
        f"loop_weights has shape {tuple(loop_weights.shape)}, but hidden has {loops} loops; pass ({loops},), or "
        f"{(*layout.shape, loops)} for each token."
    )
