"""`accelerate_model`: lazy logits from the output layer, and a loss that reads them without forming them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ... import Head, token_stats
from ...lazy import HeadCall, LazyOptions, run_on_logits, vocabulary_slice
from ...options import checked_engine_options
from ...utils.tracing import has_fixed_shapes
from ..frameworks import find_hook
from .layers import check_own_loss, gathered, head_of, without_ours

Model = TypeVar("Model", bound=nn.Module)


def accelerate_model(model: Model, *, engine_options: Mapping[str, Any] | None = None) -> Model:
    """Make the model's own loss, and that of each depth of its multi-token prediction, form no full logits.

    It works in place, before DDP wraps the model, and leaves a pipeline stage without an output layer as it is.
    """
    options = LazyOptions(engine_options=checked_engine_options(engine_options))
    modules = model.modules() if isinstance(model, nn.Module) else ()
    language_model: Any = next((module for module in modules if hasattr(module, "compute_language_model_loss")), None)
    if language_model is None:
        raise TypeError(f"model is a {type(model).__name__}; pass a GPTModel or a HybridModel, or each of its chunks.")
    if (layer := getattr(language_model, "output_layer", None)) is None:
        return model
    if type(layer).forward is not find_hook("megatron.core.tensor_parallel", "ColumnParallelLinear").forward:
        raise TypeError(
            f"The output layer is a {type(layer).__name__}, and must be a ColumnParallelLinear; keep LoRA and "
            "fp8_output_proj off it."
        )
    vars(layer)["_forward_impl"] = LazyMatmul(without_ours(layer._forward_impl), layer, options, [])
    own_loss = without_ours(language_model.compute_language_model_loss)
    language_model.compute_language_model_loss = FusedLoss(own_loss, options)
    return model


@dataclass
class LazyMatmul:
    """The output layer's own forward and hooks run round this."""

    replaced: Callable[..., Tensor]
    layer: Any
    options: LazyOptions
    warned: list[str]

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None, **keywords: Any) -> Tensor:
        stock = partial(self.replaced, input=input, weight=weight, bias=bias, **keywords)
        # Generation reads a few rows' entries at once.
        if torch.is_inference_mode_enabled():
            return stock()
        call = HeadCall(self.options, self.warned)
        try:
            head = self._head(weight, bias)
        except (TypeError, ValueError) as error:
            logits, call.operation = stock(), f"this: {str(error).rstrip('.')}"
            call.warn_of_full_logits(logits.shape, logits.device)
            return logits
        return vocabulary_slice(call, gathered(self.layer, input), head, keywords.get("output_dtype"))

    def _head(self, weight: Tensor, bias: Tensor | None) -> Head:
        layer, stock = self.layer, find_hook("megatron.core.tensor_parallel", "ColumnParallelLinear")._forward_impl
        if getattr(self.replaced, "__func__", None) is not stock:
            raise ValueError("The output layer has a _forward_impl of its own; remove it.")
        return head_of(layer, weight, bias, layer.config)


@dataclass
class FusedLoss:
    replaced: Callable[..., Any]
    options: LazyOptions

    def __call__(self, labels: Tensor, logits: Tensor, return_argmax: bool = False) -> Any:
        """Each token's loss, (B, T), from logits of (T, B, V), and on request each one's likeliest id, (T, B)."""
        try:
            check_own_loss(self.replaced)
        except ValueError:
            result = None
        else:
            result, _ = run_on_logits(logits, partial(self._losses, labels.T, return_argmax))
        if result is not None:
            return result
        if return_argmax and "return_argmax" in inspect.signature(self.replaced).parameters:
            return self.replaced(labels, logits, return_argmax=True)
        return (self.replaced(labels, logits), None) if return_argmax else self.replaced(labels, logits)

    def _losses(self, labels: Tensor, return_argmax: bool, hidden: Tensor, head: Head) -> Any:
        ranks = 1 if head.group is None else head.group.size()
        is_outside = (labels < 0) | (labels >= ranks * len(head.weight))
        any_outside = has_fixed_shapes(labels) or bool(is_outside.any())
        stats: Any = token_stats(
            hidden,
            head,
            labels.masked_fill(is_outside, 0),
            entropy=False,
            top_logps=1 if return_argmax or any_outside else None,
            logsumexp=any_outside,
            **self.options.engine_options,
        )
        losses = -stats.logps
        if any_outside:
            # Megatron takes any label, and gives it the row's largest logit as a constant.
            outside = stats.logsumexp - stats.logsumexp.detach() - stats.top_logps[..., 0].detach()
            losses = torch.where(is_outside, outside, losses)
        losses = losses.T.float().contiguous()
        return (losses, stats.top_ids[..., 0]) if return_argmax else losses
