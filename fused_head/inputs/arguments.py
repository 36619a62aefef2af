"""A call's arguments as the user gave them, and the checks of their shapes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..utils.checks import check_tensor
from .boundaries import Boundaries
from .modules import HeadLike

MAX_TOKENS, MAX_VOCABULARY, MAX_WIDTH = 2**24, 2**22, 2**16


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """docs/api.md describes each. Those from `advantages` on belong to a loss."""

    hidden: Tensor
    head: HeadLike
    token_ids: Tensor
    temperature: float | Tensor
    mask: Tensor | None = None
    cu_seqlens: Boundaries | None = None
    segment_ids: Tensor | None = None
    sequence_group: dist.ProcessGroup | None = None
    support_ids: Tensor | None = None
    score_ids: Tensor | None = None
    advantages: Tensor | None = None
    old_logps: Tensor | None = None
    ref_logps: Tensor | None = None
    gen_logps: Tensor | None = None
    gen_score_logps: Tensor | None = None
    rollout_weights: Tensor | None = None
    loop_weights: Tensor | None = None
    extras: Mapping[str, Any] | None = None
    teacher_hidden: Tensor | None = None
    teacher_head: HeadLike | None = None
    teacher_ids: Tensor | None = None
    teacher_logps: Tensor | None = None


def check_shapes(hidden: Tensor, weight: Tensor, token_ids: Tensor, looped: bool) -> None:
    check_tensor("hidden", hidden)
    check_tensor("token_ids", token_ids, hidden.device)
    check_tensor("head", weight, hidden.device)
    if not hidden.is_floating_point() or hidden.element_size() < 2:
        raise TypeError(f"hidden is {hidden.dtype}; pass the last hidden states, in 16, 32 or 64-bit floats.")
    positions, tokens = tuple(hidden.shape[looped:-1]), tuple(token_ids.shape)
    if len(positions) not in (1, 2) or len(tokens) not in (1, 2) or (1, *positions)[-2:] != (1, *tokens)[-2:]:
        advice = "Pass hidden as (B, T, H) with token_ids (B, T), or packed as (N, H) with (N,)."
        if looped:
            advice = "This loss takes the hidden states of K loops stacked in front: (K, B, T, H) or (K, N, H)."
        elif positions and tokens and abs(positions[-1] - tokens[-1]) == 1:
            advice = "hidden[..., t, :] must predict token_ids[..., t]: pass hidden[:, :-1] and input_ids[:, 1:]."
        raise ValueError(f"hidden has shape {tuple(hidden.shape)}, but token_ids has {tokens}. {advice}")
    if hidden.shape[-1] != weight.shape[1]:
        transposed = hidden.shape[-1] == weight.shape[0]
        advice = "It looks transposed: pass weight.T." if transposed else "Pass the hidden states that this head takes."
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)}, but the head's weight is {tuple(weight.shape)}. {advice}"
        )
    if looped and len(hidden) == 0:
        raise ValueError("hidden has no loop on its first axis; stack at least one.")
    for what, size, limit in (
        ("hidden has {:,} tokens", math.prod(hidden.shape[:-1]), MAX_TOKENS),
        ("head has a vocabulary of {:,}", weight.shape[0], MAX_VOCABULARY),
        ("head has a hidden size of {:,}", weight.shape[1], MAX_WIDTH),
    ):
        if size > limit:
            raise ValueError(f"{what.format(size)}, and the limit for one call is {limit:,}; split it.")
