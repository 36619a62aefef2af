"""An ordinary call of a model under `accelerate_model`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from ...inputs.model_inputs import find_starts, packing_form, read_tokens
from ...lazy import ModelCall, without_formed_logits
from ...utils.tracing import has_fixed_shapes, once_for_graph, untraceable
from .attachment import ATTRIBUTE, Inputs, by_name, calling, head_of, positional_names
from .packing import has_cache, mixes_by_positions, with_sequences_apart


def call_lazily(model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Inputs) -> Any:
    attachment, skip_logits = vars(model)[ATTRIBUTE], kwargs.pop("skip_logits", None)
    # Another library's wrapper may lie between two of ours.
    if (outer := attachment.settings.model_call) is not None and (outer.is_for_head_fn or not outer.is_lazy):
        return forward(*args, **kwargs)
    is_lazy = skip_logits is None or bool(skip_logits)
    has_names = len(args) == 0 or len(args) <= len(once_for_graph(positional_names, model))
    if "head_fn" in attachment.routes and has_names and _may_be_packed(inputs := by_name(model, args, kwargs)):
        packed = (_packed_when_traced if has_fixed_shapes(read_tokens(inputs)) else _packed)(model, forward, inputs)
        args, kwargs = (args, kwargs) if packed is inputs else ((), packed)
    attachment.settings.has_run = False
    with calling(model, ModelCall(is_lazy=is_lazy)):
        output = forward(*args, **kwargs)
    if has_fixed_shapes(None):
        return without_formed_logits(output)
    check_head_ran(model)
    return output


def _may_be_packed(inputs: Inputs) -> bool:
    """With a mask, or when it generates, the model does as it always does."""
    is_generating = has_cache(inputs) and inputs.get("labels") is None and inputs.get("shift_labels") is None
    has_tokens = inputs.get("input_ids") is not None or inputs.get("inputs_embeds") is not None
    return inputs.get("attention_mask") is None and bool(packing_form(inputs)) and has_tokens and not is_generating


@torch.compiler.disable
def _packed(model: Any, forward: Callable[..., Any], inputs: Inputs) -> Inputs:
    return with_sequences_apart(model, forward, inputs, inputs, find_starts(inputs))


def _packed_when_traced(model: Any, forward: Callable[..., Any], inputs: Inputs) -> Inputs:
    """Without a cache, transformers finds the sequences from their positions."""
    has_loss = model.training or inputs.get("labels") is not None
    if packing_form(inputs) != ("position_ids",) or has_cache(inputs) or not has_loss:
        return inputs
    if model.training and once_for_graph(mixes_by_positions, model):
        raise untraceable("position_ids on this model, which cannot keep packed sequences apart,")
    return inputs | {"use_cache": False}


@torch.compiler.disable
def check_head_ran(model: Any) -> None:
    settings = vars(model)[ATTRIBUTE].settings
    if settings.options is None or settings.has_run or head_of(model) is None:
        return
    cause = (
        f"the forward of {type(model).__name__} did not call its head. With Liger's kernels, set "
        "fused_linear_cross_entropy=False; with TRL's trainers, use accelerate_trainer instead; and if another layer "
        "makes the logits, pass that as head=."
    )
    if settings.options.changes_loss and model.training:
        raise RuntimeError(
            f"The label_smoothing and z_loss_coef of accelerate_model would have no effect, since {cause}"
        )
    if cause not in settings.warned:
        settings.warned.append(cause)
        warnings.warn(f"fused_head saves neither memory nor time, since {cause}", stacklevel=1)
