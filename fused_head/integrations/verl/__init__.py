"""A verl plug-in for its FSDP and Megatron engines. It does nothing unless FUSED_HEAD_VERL=1."""

import json
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ... import Head, token_stats
from ...options import checked_engine_options
from ...utils.checks import check_choice
from ..frameworks import find_hook, gathered_dtensor, patch_on_import
from .engines import PATCHES
from .scoring import ENGINE_OPTIONS

__all__ = ["enable"]

TORCH_MODULE, TRITON_MODULE = "verl.utils.experimental.torch_functional", "verl.utils.kernel.linear_cross_entropy"
OPTIONS_VARIABLE = "FUSED_HEAD_VERL_ENGINE_OPTIONS"


def enable(*, engine_options: Mapping[str, Any] | None = None) -> None:
    """Use our head in the engines that this process goes on to build, and behind verl's two fused heads.

    `engine_options` defaults to the JSON in FUSED_HEAD_VERL_ENGINE_OPTIONS.
    """
    options = _options_from_environment() if engine_options is None else checked_engine_options(engine_options)
    torch_head = find_hook(TORCH_MODULE, "FusedLinearForPPO")
    find_hook(TRITON_MODULE, "linear_cross_entropy")
    # verl's engines fix their device as they are imported, which must wait for the user and for other plug-ins.
    patch_on_import(PATCHES)
    ENGINE_OPTIONS.clear()
    ENGINE_OPTIONS.update(options)
    torch_head.forward = _forward
    vars(sys.modules[TRITON_MODULE])["linear_cross_entropy"] = _linear_cross_entropy


def _options_from_environment() -> dict[str, Any]:
    text = os.environ.get(OPTIONS_VARIABLE) or "{}"
    try:
        return checked_engine_options(json.loads(text))
    except json.JSONDecodeError as error:
        raise ValueError(f'{OPTIONS_VARIABLE}={text} is not JSON; write it as {{"backend": "torch"}}.') from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{OPTIONS_VARIABLE}={text} is refused. {error}") from None


def _forward(
    self: object, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    return _score(hidden_states, vocab_weights, input_ids, temperature)


def _linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    check_choice("reduction", reduction.lower(), ("none", "sum", "mean"))
    ranks = 1 if dist_process_group is None else dist.get_world_size(dist_process_group)
    # Always a new view, so that the hook below stays off the caller's own tensor.
    rows = hidden.flatten(0, -2).view(-1, hidden.shape[-1])
    if ranks > 1 and rows.requires_grad:
        # We give every rank the whole dX, and the callers of verl's kernel add up the ranks'.
        rows.register_hook(lambda whole: whole / ranks)
    logps, entropy = _score(rows, weight, labels.flatten(), temperature, dist_process_group)
    return logps if reduction.lower() == "none" else getattr(logps, reduction.lower())(), entropy


def _score(
    hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Any]:
    head = Head(gathered_dtensor(weight), group=group)
    stats = token_stats(hidden, head, labels, temperature=temperature, **ENGINE_OPTIONS)
    return stats.logps, stats.entropy


if os.environ.get("FUSED_HEAD_VERL") == "1":
    # verl swallows a plug-in's exceptions, and trains on without it.
    try:
        enable()
    except ImportError:
        logging.getLogger(__name__).exception("FUSED_HEAD_VERL=1, but verl keeps its own head.")
        raise
    except ValueError as error:
        raise SystemExit(f"fused_head: {error}") from error
