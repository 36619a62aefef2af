"""From a model's labels and packed sequences to the arguments of `head_fn`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import Head
from ...inputs import IGNORED_ID
from ...inputs.model_inputs import segments_of, shifted
from ...utils.checks import check_tensor
from .packing import Inputs


class Targets:
    """The tokens to score. `starts` flags the first token of each sequence, if the batch is packed."""

    def __init__(self, labels: Tensor, needs_shift: bool, head_fn: Callable[..., Any]) -> None:
        self.labels, self.needs_shift = labels, needs_shift
        self.starts: Tensor | None = None
        # What the caller has bound, and our own keywords would override.
        self.bound = head_fn.keywords if isinstance(head_fn, partial) else {}

    def input_bounds(self) -> Inputs:
        """The caller's `cu_seqlens`, if it counts the model's input tokens, as a collator's does."""
        if self.bound.get("cu_seqlens") is None:
            return {}
        bounds = torch.as_tensor(self.bound["cu_seqlens"])
        return {"cu_seqlens": bounds} if bounds.flatten()[-1:].tolist() == [self.labels.numel()] else {}

    def score(self, head_fn: Callable[..., Any], hidden: Tensor, head: Head) -> Any:
        if hidden.shape[:-1] != self.labels.shape:
            raise ValueError(
                f"labels has shape {tuple(self.labels.shape)}, but the head gets {tuple(hidden.shape[:-1])} positions; "
                "give a label for each of input_ids, and leave out logits_to_keep: masked positions cost nothing."
            )
        token_ids, starts = shifted(self.labels.to(hidden.device), self.starts, self.needs_shift)
        hidden = hidden[:, :-1] if self.needs_shift else hidden
        return head_fn(hidden, head, token_ids, mask=self._mask(token_ids), **self._boundaries(starts, hidden.device))

    def _mask(self, token_ids: Tensor) -> Tensor:
        live, own = token_ids != IGNORED_ID, self.bound.get("mask")
        if own is None:
            return live
        check_tensor("mask", own, live.device)
        if own.shape != live.shape and (1, *own.shape) != live.shape:
            raise ValueError(
                f"head_fn's mask has shape {tuple(own.shape)}, but the model scores {tuple(live.shape)} tokens; shift "
                "it as the labels are shifted, with mask[:, 1:]."
            )
        return own * live

    def _boundaries(self, starts: Tensor | None, device: torch.device) -> Inputs:
        ours = {} if starts is None else {"segment_ids": segments_of(starts).to(device)}
        if self.needs_shift and self.input_bounds():
            return {"cu_seqlens": None} | ours
        return ours if self.bound.get("cu_seqlens") is None and self.bound.get("segment_ids") is None else {}
