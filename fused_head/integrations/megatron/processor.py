"""`output_processor`: a function of the user's in place of the model's output layer and loss."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import Head, linear_cross_entropy, token_stats
from ...engine import WarnOnce
from ...inputs import IGNORED_ID
from ...options import checked_engine_options
from ...utils.checks import check_tensor
from ..frameworks import find_hook
from ..losses import ExpectedLoss
from .layers import check_own_loss, gathered, head_of, is_ours

DDP_MODULE = "megatron.core.distributed.distributed_data_parallel"
OTHER_LOSS = WarnOnce(
    "The loss is no multiple of the tokens' losses summed under loss_mask, so later calls will take four matmuls. "
    "For three, pass that loss to output_processor as a head_fn."
)


def output_processor(
    head_fn: Callable[..., Any] | None = None, *, engine_options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What to pass to a Megatron model as `output_processor=`, beside `labels`.

    Without `head_fn` the model returns its usual loss for each token, (B, T). With it, the model returns the result of
    `head_fn(hidden, head, token_ids, mask=...)`, where `hidden` is (B, T, H) and `mask` is the model's `loss_mask`.
    A packed row adds `segment_ids`. docs/megatron.md has the rest.
    """
    options = checked_engine_options(engine_options)
    if head_fn is not None and not callable(head_fn):
        raise TypeError("head_fn must be a function, such as token_stats or partial(loss_fn, advantages=advantages).")
    if head_fn is not None and options:
        raise ValueError("engine_options would not reach head_fn; give them to its loss, or bind them to token_stats.")
    return partial(_process, head_fn, options)


def _process(
    head_fn: Callable[..., Any] | None,
    options: dict[str, Any],
    *,
    hidden_states: Tensor,
    output_layer: Any,
    output_weight: Tensor | None,
    labels: Tensor | None,
    loss_mask: Tensor | None,
    packed_seq_params: Any,
    inference_context: Any,
    compute_language_model_loss: Callable[..., Tensor],
    scale_logits: Callable[[Tensor], Tensor],
    config: Any,
    **_: Any,
) -> Any:
    if inference_context is not None:
        raise ValueError("inference_context is given, and generation needs logits; leave out output_processor.")
    if labels is None:
        raise ValueError("labels is None; pass the id that each position predicts, or leave out output_processor.")
    _check_output_layer(output_layer)
    bias = None if output_layer.skip_bias_add else output_layer.bias
    head = head_of(output_layer, output_layer.weight if output_weight is None else output_weight, bias, config)
    if head_fn is None:
        check_own_loss(compute_language_model_loss)
        head_fn, keywords = _cross_entropy, {"loss_mask": loss_mask, **options}
    else:
        keywords = _keywords(head_fn, labels, loss_mask, packed_seq_params, config)
    head = replace(head, logit_scale=_logit_scale(scale_logits))
    # Under overlap_param_gather this is the work of the layer's forward pre-hook, which does not run.
    find_hook("megatron.core.utils", "ensure_params_ready")([head.weight, *output_layer.parameters()])
    return head_fn(gathered(output_layer, hidden_states).transpose(0, 1), head, labels, **keywords)


def _cross_entropy(hidden: Tensor, head: Head, token_ids: Tensor, loss_mask: Tensor | None, **options: Any) -> Tensor:
    """Each token's loss. Megatron's training scripts sum them under `loss_mask`, so that is their expected gradient."""
    if loss_mask is None or loss_mask.numel() != token_ids.numel():
        return -token_stats(hidden, head, token_ids, entropy=False, **options).logps
    weights = loss_mask.detach().reshape(token_ids.shape).to(token_ids.device)
    # Megatron takes any label where the loss will be masked.
    mask = (weights != 0) | (token_ids >= 0)
    if OTHER_LOSS.warned:
        return -token_stats(hidden, head, token_ids, mask=mask, entropy=False, **options).logps
    expected = ExpectedLoss("reinforce", OTHER_LOSS, normalizer="sum", **options)
    return -expected(hidden, head, token_ids, mask=mask, advantages=weights).logps


def _logit_scale(scale_logits: Callable[[Tensor], Tensor]) -> float:
    logits = torch.tensor([1.0, -100.0, 1e6], dtype=torch.float64, device="cpu")
    with torch.enable_grad():
        scaled = scale_logits(logits.clone())
    if scaled.requires_grad or not torch.allclose(scaled.double(), scaled[0].item() * logits):
        raise ValueError(
            "The model's scale_logits does more than multiply by a constant, which would be left out; call the model "
            "without output_processor."
        )
    return scaled[0].item()


def _keywords(
    head_fn: Callable[..., Any], labels: Tensor, loss_mask: Tensor | None, packed: Any, config: Any
) -> dict[str, Tensor]:
    """The mask and the boundaries for `head_fn`. Those that the caller has bound to it stay in force."""
    function, bound = (head_fn.func, head_fn.keywords) if isinstance(head_fn, partial) else (head_fn, {})
    cp_size = getattr(packed, "local_cp_size", None) or config.context_parallel_size
    if cp_size > 1 and function not in (token_stats, linear_cross_entropy) and "sequence_group" not in bound:
        raise ValueError(
            "Under context parallelism a rank has only part of each sequence; pass partial(head_fn, "
            "sequence_group=context_parallel_group), or sequence_group=None if head_fn sums over no sequence."
        )
    keywords = {"mask": labels != IGNORED_ID}
    for name, mask in (("loss_mask", loss_mask), ("head_fn's mask", bound.get("mask"))):
        if mask is None:
            continue
        check_tensor(name, mask, labels.device)
        if labels.shape not in (mask.shape, (1, *mask.shape)):
            raise ValueError(
                f"{name} has shape {tuple(mask.shape)}, but labels has {tuple(labels.shape)}; give one value for each."
            )
        keywords["mask"] = keywords["mask"] * mask
    is_packed = packed is not None and packed.cu_seqlens_q is not None
    if is_packed and bound.get("cu_seqlens") is None and bound.get("segment_ids") is None:
        keywords["segment_ids"] = _segment_ids(labels, packed, cp_size, config)
    return keywords


def _segment_ids(labels: Tensor, packed: Any, cp_size: int, config: Any) -> Tensor:
    """Each position's sequence, and -1 after the last. In a zigzag, every rank has an equal part of each sequence."""
    if cp_size > 1 and (config.attention_cp_layout, config.linear_cp_layout) != ("zigzag", "zigzag"):
        raise ValueError(
            'attention_cp_layout or linear_cp_layout is not "zigzag", so the sequences of this rank\'s part of the '
            "packed row are not known; bind segment_ids to head_fn, numbered alike on all ranks."
        )
    bounds = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
    rows, length = labels.shape
    if rows != 1 or bounds[-1] > cp_size * length or (bounds % cp_size).any():
        raise ValueError(
            f"packed_seq_params has the boundaries {bounds.tolist()}, which do not fit labels of shape {(rows, length)}"
            f" on each of {cp_size} context-parallel ranks; pack one row, or bind segment_ids to head_fn."
        )
    ends = bounds[1:].to(labels.device) // cp_size
    segment_ids = torch.bucketize(torch.arange(length, device=labels.device), ends, right=True)
    return segment_ids.masked_fill(segment_ids == len(ends), -1)[None]


def _check_output_layer(layer: Any) -> None:
    """The layer is never called, so it must do nothing but multiply by its weight and add its bias."""
    if type(layer) is not find_hook("megatron.core.tensor_parallel", "ColumnParallelLinear"):
        raise TypeError(
            f"The output layer is a {type(layer).__name__}, whose forward would be bypassed; it must be a plain "
            "ColumnParallelLinear. Keep LoRA, fp8_output_proj and FSDP off it, or leave out output_processor."
        )
    hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
    if torch.is_grad_enabled():
        hooks += [*layer._backward_pre_hooks.values(), *layer._backward_hooks.values()]
    replaced = [name for name in ("forward", "_forward_impl") if name in vars(layer) and not is_ours(vars(layer)[name])]
    if replaced or any(getattr(hook, "__module__", None) != DDP_MODULE for hook in hooks):
        raise ValueError(
            "The output layer has a replaced forward, or hooks other than those of Megatron's DDP, as under FSDP. They "
            "would be bypassed; remove them, or leave out output_processor."
        )
