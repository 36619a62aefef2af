"""What users pass as `head`, read as a `Head`. A module's forward is never called, so it must be one that we know."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..engine import Head, LowRankHead

HeadLike = Tensor | nn.Module | Head
# `attach` sets this attribute on the head of a model that changes its logits afterwards. It says how, in words.
LOGIT_CHANGE = "_fused_head_logit_change"
LORA, TRAINABLE_TOKENS = "peft.tuners.lora.layer.Linear", "peft.tuners.trainable_tokens.layer.TrainableTokensLayer"


def as_head(head: HeadLike) -> Head:
    if isinstance(head, Head | Tensor):
        head = head if isinstance(head, Head) else Head(head)
        _check_unquantised(head.weight)
        return head
    linear_map = read_module(head)
    _check_unhooked(head)
    for module in head.modules():
        if change := getattr(module, LOGIT_CHANGE, None):
            raise ValueError(
                f"head belongs to an attached model that changes its logits after the head ({change}), which would be "
                "left out. Call the model with head_fn, or pass Head(head.weight, bias=head.bias, logit_scale=..., "
                "softcap=...)."
            )
    return linear_map


def read_module(module: Any) -> Head:
    """The head that the forward of `module`'s class computes, whatever hooks it has."""
    kind = _kind(module)
    if kind == LORA:
        return _lora(module)
    if kind == TRAINABLE_TOKENS:
        return _trainable_tokens(module)
    if (inner := _inside_peft_wrapper(module)) is not None:
        _check_unhooked(inner)
        return read_module(inner)
    check_fusable(module)
    if not isinstance(module, nn.Linear) or type(module).forward is not nn.Linear.forward:
        raise TypeError(
            f"head is a {type(module).__name__}, whose forward would be bypassed; it must be a weight, an nn.Linear "
            "(with or without peft's LoRA) or a Head."
        )
    return Head(module.weight, bias=module.bias)


def check_fusable(module: Any) -> None:
    """Refuse a head that is quantised, or has an adapter that the engine cannot take."""
    kind = _kind(module)
    if hasattr(module, "qweight") or "bitsandbytes" in kind or ".quantized." in kind:
        raise _quantised(kind)
    _check_unquantised(getattr(module, "weight", None))
    if kind.startswith("peft.tuners.") and kind not in (LORA, TRAINABLE_TOKENS):
        raise TypeError(
            f"head has a peft adapter other than plain LoRA ({kind}), which would be bypassed; leave the head out of "
            "target_modules, list it in modules_to_save, or merge the adapter."
        )


def is_lora(module: Any) -> bool:
    """Whether it is peft's LoRA layer, with no forward of its own."""
    return _kind(module) == LORA and not _has_own_forward(module)


def _inside_peft_wrapper(module: Any) -> nn.Module | None:
    """The module that runs, if `module` is peft's wrapper for `modules_to_save` or `trainable_token_indices`."""
    if _kind(module) == "peft.utils.other.TrainableTokensWrapper":
        return module.token_adapter
    if _kind(module) != "peft.utils.other.ModulesToSaveWrapper":
        return None
    copies = [name for name in module.active_adapters if name in module.modules_to_save]
    return module.modules_to_save[copies[0]] if copies and not module.disable_adapters else module.original_module


def has_backward_hooks(module: nn.Module) -> bool:
    """Whether a gradient may be taken that a hook on `module` expects to see."""
    return torch.is_grad_enabled() and bool(module._backward_hooks or module._backward_pre_hooks)


def is_zero3(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id")


def is_freed_after_forward(module: nn.Module) -> bool:
    """Whether FSDP, of either version, or ZeRO-3 holds its parameters."""
    return hasattr(module, "_is_fsdp_managed_module") or any(is_zero3(weight) for weight in module.parameters())


def _kind(value: Any) -> str:
    """The name of its class, or of the class from which `fully_shard` has derived one."""
    is_derived = isinstance(value, nn.Module) and hasattr(type(value), "unshard")
    kind = type(value).__bases__[-1] if is_derived else type(value)
    return f"{kind.__module__}.{kind.__name__}"


def _check_unquantised(weight: Any) -> None:
    weight = getattr(weight, "_local_tensor", weight)
    if not isinstance(weight, Tensor):
        return
    if not weight.is_floating_point() or weight.element_size() < 2:
        raise _quantised(str(weight.dtype))
    # torchao's and quanto's weights report the dtype that they stand for.
    if _kind(weight).startswith(("torchao.", "optimum.quanto.")):
        raise _quantised(_kind(weight))


def _quantised(kind: str) -> TypeError:
    return TypeError(
        f"head is quantised ({kind}), and the kernels need a weight of 16 bits or more; leave the head out when you "
        'quantise the model, as with llm_int8_skip_modules=["lm_head"], modules_to_not_convert or torchao\'s filter_fn.'
    )


def _check_unhooked(module: nn.Module) -> None:
    if _has_forward_hooks(module):
        raise ValueError(
            "head has forward hooks or a replaced forward, which would be bypassed. Use attach(model), which runs "
            "inside them; or, if they do not change the logits, pass Head(head.weight, bias=head.bias)."
        )
    if has_backward_hooks(module):
        raise ValueError(
            "head has a backward hook, which would not run, since no gradient of the logits is formed. Register it on "
            "the weight or on the hidden states; or, if it need not run, pass Head(head.weight, bias=head.bias)."
        )


def _has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or _has_own_forward(module)


def _has_own_forward(module: Any) -> bool:
    """Neither ours counts, nor that of `device_map` for a weight that stays on its device."""
    if (forward := _without_ours(module.__dict__.get("forward"))) is None:
        return False
    if _kind(getattr(module, "_hf_hook", None)) != "accelerate.hooks.AlignDevicesHook" or module._hf_hook.offload:
        return True
    is_accelerates = getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks"
    inner = _without_ours(module._old_forward)
    return not (is_accelerates and (inner is None or getattr(inner, "__func__", None) is type(module).forward))


def _without_ours(forward: Any) -> Any:
    return forward.replaced if _kind(forward) == "fused_head.lazy.heads.LazyForward" else forward


def _adapter_layer(module: nn.Module) -> Head:
    """A layer inside a head that peft has adapted."""
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        raise ValueError(
            "head has a peft adapter, and device_map offloads its weight; map the head to a GPU, or merge the adapter."
        )
    if _has_only_zero3_hooks(module):
        return _gathered(module)
    if _has_forward_hooks(module) or has_backward_hooks(module) or hasattr(module, "_fsdp_wrapped_module"):
        raise ValueError(
            "head has a peft adapter whose layers are hooked, or are FSDP units of their own, and those hooks would be "
            "bypassed; remove them, or list the head in modules_to_save and give it no adapter."
        )
    return read_module(module)


def _has_only_zero3_hooks(module: nn.Module) -> bool:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    homes = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
    plain = type(module) is nn.Linear and "forward" not in vars(module) and not has_backward_hooks(module)
    return plain and is_zero3(module.weight) and homes == {"deepspeed"}


def _gathered(layer: nn.Module) -> Head:
    """ZeRO-3 gathers a layer for its forward and backward passes, so here that forward returns its parameters."""
    vars(layer)["forward"] = lambda _: [parameter.view_as(parameter) for parameter in layer.parameters()]
    try:
        weight, *bias = layer(None)
    finally:
        del vars(layer)["forward"]
    return Head(weight, bias=bias[0] if bias else None)


def _active_adapters(module: Any, adapters: Any) -> list[str]:
    """Those of `adapters` that the module's forward applies to its base layer."""
    if module.merged and module.disable_adapters:
        raise ValueError("head has a peft adapter that is disabled but still merged into its weight; unmerge it.")
    if module.merged or module.disable_adapters:
        return []
    return [name for name in module.active_adapters if name in adapters]


def _trainable_tokens(module: Any) -> Head:
    base = _adapter_layer(module.base_layer)
    return Head(module.get_merged_weights(_active_adapters(module, module.trainable_tokens_delta)), bias=base.bias)


def _lora(module: Any) -> Head:
    base = _adapter_layer(module.base_layer)
    names = _active_adapters(module, module.lora_A)
    if not names:
        return base
    if any(name in module.lora_variant or module.lora_B[name].bias is not None for name in names):
        raise ValueError(
            "head has a LoRA variant, such as DoRA or lora_bias, that is no plain low-rank product; leave the head "
            "out of target_modules, or use plain LoRA."
        )
    ups = [_up(module.lora_B[name], base.weight) for name in names]
    return LowRankHead(base.weight, bias=base.bias, down=partial(_down, module, names), up=torch.cat(ups, dim=1))


def _up(layer: Any, like: Tensor) -> Tensor:
    if not hasattr(layer, "_fsdp_wrapped_module"):
        return _adapter_layer(layer).weight
    # Only a call gathers the weight of a unit of FSDP1.
    return layer(torch.eye(layer.in_features, dtype=like.dtype, device=like.device)).T


def _down(module: Any, names: list[str], hidden: Tensor) -> Tensor:
    parts = []
    for name in names:
        down, dropout = module.lora_A[name], module.lora_dropout[name]
        parts.append(down(dropout(hidden.to(down.weight.dtype))) * module.scaling[name])
    return torch.cat(parts, dim=-1)


def fixed_down(module: Any) -> Callable[[Tensor], Tensor]:
    """The `down` of a LoRA layer's head, on copies of its parameters, which FSDP may then free."""
    parts = []
    for name in _active_adapters(module, module.lora_A):
        layer = module.lora_A[name]
        identity = torch.eye(layer.in_features, dtype=layer.weight.dtype, device=layer.weight.device)
        parts.append((module.lora_dropout[name], layer(identity) * module.scaling[name]))
    return lambda hidden: torch.cat([dropout(hidden.to(matrix.dtype)) @ matrix for dropout, matrix in parts], dim=-1)
