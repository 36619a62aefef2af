"""A verl plug-in that puts `token_stats` behind verl's two fused heads. It does nothing unless FUSED_HEAD_VERL=1."""

import logging
import os
from importlib import import_module

import torch.distributed as dist
from torch import Tensor

from ..engine import Head
from ..engine.checks import check_choice
from ..stats import token_stats
from .hosts import seam

__all__ = ["enable"]

TORCH_SEAM, TRITON_SEAM = "verl.utils.experimental.torch_functional", "verl.utils.kernel.linear_cross_entropy"


def enable() -> None:
    """Replace both heads in this process. Call it before verl's Megatron workers are imported."""
    module = seam(TORCH_SEAM, "FusedLinearForPPO")
    seam(TRITON_SEAM, "linear_cross_entropy")
    module.forward = _forward
    vars(import_module(TRITON_SEAM))["linear_cross_entropy"] = _linear_cross_entropy


def _forward(
    self: object, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    stats = token_stats(hidden_states, vocab_weights, input_ids, temperature=temperature)
    return stats.logps, stats.entropy


def _linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    check_choice("reduction", reduction.lower(), ("none", "sum", "mean"))
    # Always a new view, so that the hook below stays off the caller's own tensor.
    rows = hidden.flatten(0, -2).view(-1, hidden.shape[-1])
    if dist_process_group is not None and rows.requires_grad:
        # verl's kernel leaves each rank with a part of dX, and its callers add the parts. Ours is whole on each.
        rows.register_hook(lambda whole: whole / dist.get_world_size(dist_process_group))
    stats = token_stats(rows, Head(weight, group=dist_process_group), labels.flatten(), temperature=temperature)
    return stats.logps if reduction.lower() == "none" else getattr(stats.logps, reduction.lower())(), stats.entropy


if os.environ.get("FUSED_HEAD_VERL") == "1":
    try:
        enable()
    except ImportError:
        # verl swallows a plug-in's errors, and would train on without it.
        logging.getLogger(__name__).exception("FUSED_HEAD_VERL=1, but verl keeps its own head.")
        raise
