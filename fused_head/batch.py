"""A loss call's tensors besides the hidden states, as flat vectors over its live tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .layout import Layout, check_tensor
from .normalizers import Counts
from .sequences import Sequences


@dataclass(frozen=True)
class Batch:
    """`shares` weigh each token's loss. `sequences` is None where the objective may not see whole ones."""

    shares: Tensor
    advantages: Tensor | None
    old_logps: Tensor | None
    ref_logps: Tensor | None
    gen_logps: Tensor | None
    rollout_weights: Tensor | None
    sequences: Sequences | None
    counts: Counts
    loops: int
    # The objective's own values: those with an entry for each token, and the rest.
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)

    def around(self, tokens: slice) -> tuple[slice, "Batch"]:
        """The least part of the batch on which the loss of `tokens` can be found, and its span."""
        span, sequences = (tokens, None) if self.sequences is None else self.sequences.around(tokens)
        vectors: dict[str, Any] = {name: each[span] for name, each in vars(self).items() if isinstance(each, Tensor)}
        extras = {name: each[span] for name, each in self.extras.items()}
        return span, replace(self, **vectors, sequences=sequences, extras=extras)


def sort_extras(layout: Layout, extras: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The live entries of the tensors for each token or sequence, and whatever else there is. Gradients still flow."""
    if not isinstance(extras, Mapping):
        raise TypeError(f"extras must be a dict of names to values, but is a {type(extras).__name__}.")
    vectors, constants = {}, {}
    for name, value in extras.items():
        if not isinstance(value, Tensor) or value.dim() == 0:
            constants[name] = value
        elif value.dim() > 2 and value.shape[: len(layout.shape)] == layout.shape:
            check_tensor(f'extras["{name}"]', value, layout.device)
            vectors[name] = layout.take(value)
        else:
            vectors[name] = layout.spread(f'extras["{name}"]', value)
    return vectors, constants


def flat_loop_weights(layout: Layout, loop_weights: Tensor, loops: int, dtype: torch.dtype) -> Tensor:
    check_tensor("loop_weights", loop_weights, layout.device)
    if loop_weights.shape == (loops,):
        return loop_weights.to(dtype).expand(layout.count, loops)
    if loop_weights.shape == (*layout.shape, loops):
        return layout.take(loop_weights).to(dtype)
    raise ValueError(
        f"loop_weights has shape {tuple(loop_weights.shape)}, but hidden has {loops} loops; pass ({loops},), or "
        f"{(*layout.shape, loops)} for each token."
    )
