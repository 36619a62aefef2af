"""Our head in place of the output layer of Megatron-core's `GPTModel` and `HybridModel`."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .. import Head, linear_cross_entropy, token_stats
from ..engine import WarnOnce
from ..inputs import IGNORED_ID
from ..options import checked_engine_options
from ..utils.checks import check_tensor
from .frameworks import missing_hook
from .losses import ExpectedLoss

__all__ = ["output_processor"]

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
    _check_config(config)
    _check_output_layer(output_layer)
    if head_fn is None:
        _check_own_loss(compute_language_model_loss)
        head_fn, keywords = _cross_entropy, {"loss_mask": loss_mask, **options}
    else:
        keywords = _keywords(head_fn, labels, loss_mask, packed_seq_params, config)
    head = _head(output_layer, output_weight, _logit_scale(scale_logits))
    # Under overlap_param_gather this is the work of the layer's forward pre-hook, which does not run.
    if ensure_params_ready := getattr(import_module("megatron.core.utils"), "ensure_params_ready", None):
        ensure_params_ready([head.weight, *output_layer.parameters()])
    else:
        # Before megatron-core 0.20, which verl 0.9.1 cannot import.
        for hook in output_layer._forward_pre_hooks.values():
            hook(output_layer)
    if output_layer.sequence_parallel:
        # Every rank gets the whole dX from our head, so the backward pass has only to split it.
        gather = _megatron("tensor_parallel", "gather_from_sequence_parallel_region")
        hidden_states = gather(hidden_states, tensor_parallel_output_grad=False, group=output_layer.tp_group)
    return head_fn(hidden_states.transpose(0, 1), head, labels, **keywords)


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


def _head(layer: Any, tied_weight: Tensor | None, logit_scale: float) -> Head:
    weight: Any = layer.weight if tied_weight is None else tied_weight
    if hasattr(weight, "__fsdp_param__") or hasattr(weight, "device_mesh"):
        raise ValueError(
            "The output layer's weight is sharded by FSDP, and whole only inside that layer; use Megatron's DDP with "
            "the distributed optimizer, or leave out output_processor."
        )
    ranks = 1 if layer.tp_group is None else layer.tp_group.size()
    bias = None if layer.skip_bias_add else layer.bias
    head = Head(weight, bias=bias, logit_scale=logit_scale, group=layer.tp_group if ranks > 1 else None)
    if layer.gradient_accumulation_fusion and hasattr(weight, "main_grad"):
        if not hasattr(weight, "grad_added_to_main_grad"):
            raise ValueError(
                "gradient_accumulation_fusion is on, and the output layer's main_grad is not that of Megatron's DDP, "
                "so no gradient would reach it; wrap the model in that DDP, or turn the fusion off."
            )
        # Once a fused layer, such as MTP's, has added to main_grad, DDP drops `.grad` unless this is set.
        weight.zero_out_wgrad = True
    return head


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


def _check_config(config: Any) -> None:
    if config.defer_embedding_wgrad_compute:
        raise ValueError(
            "defer_embedding_wgrad_compute keeps the gradient of the logits, and none is formed; turn it off."
        )
    if config.batch_invariant_mode:
        raise ValueError(
            "batch_invariant_mode needs Megatron's own kernels in the head; turn it off, or leave out output_processor."
        )


def _check_output_layer(layer: Any) -> None:
    """The layer is never called, so it must do nothing but multiply by its weight and add its bias."""
    if type(layer) is not _megatron("tensor_parallel", "ColumnParallelLinear"):
        raise TypeError(
            f"The output layer is a {type(layer).__name__}, whose forward would be bypassed; it must be a plain "
            "ColumnParallelLinear. Keep LoRA, fp8_output_proj and FSDP off it, or leave out output_processor."
        )
    hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
    if torch.is_grad_enabled():
        hooks += [*layer._backward_pre_hooks.values(), *layer._backward_hooks.values()]
    replaced = vars(layer).keys() & {"forward", "_forward_impl"}
    if replaced or any(getattr(hook, "__module__", None) != DDP_MODULE for hook in hooks):
        raise ValueError(
            "The output layer has a replaced forward, or hooks other than those of Megatron's DDP, as under FSDP. They "
            "would be bypassed; remove them, or leave out output_processor."
        )
    if getattr(layer, "gtp_remat_size", 1) > 1:
        raise ValueError(
            "gtp_weight_remat_size shards the output layer's weight, which is whole only inside that layer; set it to "
            "1, or leave out output_processor."
        )
    if layer.disable_grad_reduce:
        raise ValueError(
            "The output layer has disable_grad_reduce, but every rank would get the whole gradient of the hidden "
            "states; turn it off, or leave out output_processor."
        )


def _check_own_loss(compute_loss: Any) -> None:
    base = _megatron("models.common.language_module.language_module", "LanguageModule")
    if getattr(compute_loss, "__func__", None) is base.compute_language_model_loss:
        kernel = compute_loss.__self__.vocab_parallel_cross_entropy
        if getattr(kernel, "func", kernel).__module__.startswith("megatron."):
            return
    raise ValueError(
        "The model has a compute_language_model_loss or a vocab_parallel_cross_entropy of its own, which would be "
        "bypassed; write that loss as a head_fn, or leave out output_processor."
    )


def _megatron(module: str, name: str) -> Any:
    try:
        return getattr(import_module(f"megatron.core.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise missing_hook("megatron-core", f"megatron.core.{module}.{name}") from error
