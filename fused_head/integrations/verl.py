"""A verl plug-in that puts `token_stats` behind verl's two fused heads. It does nothing unless FUSED_HEAD_VERL=1."""

import json
import logging
import os
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any, cast
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial

from .. import Head, token_stats
from ..options import checked_engine_options
from ..utils.checks import check_choice
from .frameworks import find_hook, missing_hook
from .transformers.interception import is_bare_linear, unwrapped
from .transformers.logits import logit_settings

__all__ = ["enable"]

TORCH_MODULE, TRITON_MODULE = "verl.utils.experimental.torch_functional", "verl.utils.kernel.linear_cross_entropy"
OPTIONS_VARIABLE = "FUSED_HEAD_VERL_ENGINE_OPTIONS"

_options: dict[str, Any] = {}


def enable(*, engine_options: Mapping[str, Any] | None = None) -> None:
    """Replace both heads in this process. `engine_options` defaults to the JSON in FUSED_HEAD_VERL_ENGINE_OPTIONS."""
    global _options
    options = _options_from_environment() if engine_options is None else checked_engine_options(engine_options)
    torch_head = find_hook(TORCH_MODULE, "FusedLinearForPPO")
    triton_head = find_hook(TRITON_MODULE, "linear_cross_entropy")
    _options, torch_head.forward = options, _forward
    # verl's Megatron modules import the function by name, and may have done so already.
    for name, module in list(sys.modules.items()):
        if name.startswith("verl.") and getattr(module, "__dict__", {}).get("linear_cross_entropy") is triton_head:
            vars(module)["linear_cross_entropy"] = _linear_cross_entropy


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
    return _score(sys._getframe(1), hidden_states, vocab_weights, input_ids, temperature)


def _linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    check_choice("reduction", reduction.lower(), ("none", "sum", "mean"))
    caller, ranks = sys._getframe(1), 1 if dist_process_group is None else dist.get_world_size(dist_process_group)
    # Always a new view, so that the hook below stays off the caller's own tensor.
    rows = hidden.flatten(0, -2).view(-1, hidden.shape[-1])
    if ranks > 1 and rows.requires_grad and _sums_gradient_over_ranks(caller):
        # The engine gives every rank the whole dX.
        rows.register_hook(lambda whole: whole / ranks)
    logps, entropy = _score(caller, rows, weight, labels.flatten(), temperature, dist_process_group)
    return logps if reduction.lower() == "none" else getattr(logps, reduction.lower())(), entropy


def _score(
    caller: FrameType,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-probs and the entropy, however the weight is sharded."""

    def score(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Any]:
        stats = token_stats(hidden, Head(weight, group=group), labels, temperature=temperature, **_options)
        return stats.logps, stats.entropy

    model = _verl_variables(caller).get("self")
    unit = getattr(model, "lm_head", None)
    if isinstance(unit, nn.Module):
        _check_weight_is_whole_head(model, unit)
    # verl reads `lm_head.weight` without calling the head. If the head is an FSDP unit of its own, as every untied one
    # is under FSDP2, only a call gathers its weight and reduces its gradient.
    if isinstance(unit, FSDPModule | FullyShardedDataParallel):
        head: Any = unit.module if isinstance(unit, FullyShardedDataParallel) else unit
        with patch.object(head, "forward", lambda hidden: score(hidden, head.weight)):
            return cast(nn.Module, unit)(hidden)
    if isinstance(weight, DTensor):
        # Each rank has a batch of its own, and by default the other ranks' gradients would be dropped.
        weight = weight.full_tensor(grad_placements=[Partial("avg")] * weight.device_mesh.ndim)
    return score(hidden, weight)


def _check_weight_is_whole_head(model: Any, lm_head: nn.Module) -> None:
    """verl has replaced the model's forward, so it cannot be probed, and the config has to say what that one did."""
    head: Any = unwrapped(lm_head)[-1]
    left_out = logit_settings(model.config)
    if type(head).forward is not nn.Linear.forward and not is_bare_linear(head):
        left_out.append(f"all else that the head does, which is a {type(head).__module__}.{type(head).__name__}")
    elif head.bias is not None:
        left_out.append("the head's bias")
    if left_out:
        raise ValueError(
            f"verl's fused forward passes on only the weight of {type(model).__name__}'s lm_head, and leaves out "
            f"{' and '.join(left_out)}. Set use_fused_kernels=False for this model, or keep any adapter off the head."
        )


def _sums_gradient_over_ranks(caller: FrameType) -> bool:
    """verl's kernel expects every caller to add up the ranks' dX. Its Megatron code does so only in one mode."""
    if not (variables := _verl_variables(caller)):
        return True
    for config in (variables.get("config"), *(getattr(variables.get(k), "config", None) for k in ("self", "model"))):
        if config is not None and hasattr(config, "sequence_parallel"):
            return bool(config.sequence_parallel)
    raise missing_hook("verl", f"config.sequence_parallel in {caller.f_code.co_name}")


def _verl_variables(caller: FrameType) -> Mapping[str, Any]:
    """The local variables of `caller`, if it is verl's. Its heads' arguments do not say how the model is sharded."""
    return caller.f_locals if caller.f_globals.get("__name__", "").startswith("verl.") else {}


if os.environ.get("FUSED_HEAD_VERL") == "1":
    # verl swallows a plug-in's exceptions, and trains on without it.
    try:
        enable()
    except ImportError:
        logging.getLogger(__name__).exception("FUSED_HEAD_VERL=1, but verl keeps its own head.")
        raise
    except ValueError as error:
        raise SystemExit(f"fused_head: {error}") from error
