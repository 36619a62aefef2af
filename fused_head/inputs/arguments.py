"""A call's arguments as the user gave them, and the checks of their shapes and combinations."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..engine import EngineOptions, Shard
from ..utils.checks import check_count, check_tensor
from .layout import Boundaries
from .modules import HeadLike

MAX_TOKENS, MAX_VOCABULARY, MAX_WIDTH, MAX_TOP_LOGPS = 2**24, 2**22, 2**16, 1024


@dataclass(kw_only=True)
class Arguments:
    """docs/api.md describes each. Those from `advantages` on belong to a loss."""

    hidden: Tensor
    head: HeadLike
    token_ids: Tensor
    temperature: float | Tensor | None = None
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
    token_weights: Tensor | None = None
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


def check_truncation(options: EngineOptions, shard: Shard, support_ids: Tensor | None, ids: Tensor) -> bool:
    """Whether the softmax is truncated."""
    if options.truncation(shard.vocabulary):
        if support_ids is not None:
            raise ValueError("support_ids already is the kept set; leave out top_k and top_p, or support_ids.")
        if shard.group is not None:
            raise ValueError(
                "top_k and top_p rank a whole row of logits, which no rank of a sharded head has; pass the sampler's "
                "kept set as support_ids."
            )
        return True
    if support_ids is None:
        return False
    outside, missing = (support_ids < -1) | (support_ids >= shard.vocabulary), (support_ids != ids[:, None]).all(1)
    any_outside, any_missing = torch.stack([outside.any(), missing.any()]).tolist()
    if any_outside:
        raise ValueError(f"support_ids must hold ids from 0 to {shard.vocabulary - 1}, padded with -1.")
    if any_missing:
        raise ValueError(
            f"support_ids lacks the sampled token at {int(missing.sum())} live positions, such as token "
            f"{int(ids[missing][0])}; shift it as token_ids is, or mask the tokens that were not sampled."
        )
    return True


def check_smoothing(shard: Shard, class_weights: Tensor | None, device: torch.device, is_truncated: bool) -> None:
    if is_truncated:
        raise ValueError("label_smoothing spreads over the whole vocabulary; leave out top_k, top_p and support_ids.")
    if class_weights is None:
        return
    check_tensor("weight", class_weights, device)
    if class_weights.shape != (shard.vocabulary,):
        raise ValueError(
            f"weight has shape {tuple(class_weights.shape)}; pass one for each class of the whole vocabulary, "
            f"({shard.vocabulary},). The head's own weight is linear_weight."
        )
    if class_weights.requires_grad and torch.is_grad_enabled():
        raise ValueError("weight requires a gradient, which it would not get; pass weight.detach().")


def check_top_logps(shard: Shard, top_logps: int | None, truncated: bool) -> None:
    if top_logps is None:
        return
    check_count("top_logps", top_logps)
    if top_logps > min(shard.vocabulary, MAX_TOP_LOGPS):
        raise ValueError(
            f"top_logps={top_logps}, but the vocabulary has {shard.vocabulary:,} ids and the limit is "
            f"{MAX_TOP_LOGPS:,}; ask for fewer."
        )
    if truncated:
        raise ValueError("top_logps ranks the whole vocabulary; leave out top_k, top_p and support_ids.")
