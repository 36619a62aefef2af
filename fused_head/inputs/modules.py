"""What users pass as `head`, read as a `Head`. A module's forward is never called, so it must be one that we know."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..engine import Head, LowRankHead

HeadLike = Tensor | nn.Module | Head


def as_head(head: HeadLike) -> Head:
    if isinstance(head, Head):
        return head
    if isinstance(head, Tensor):
        return Head(head)
    found = read_module(head)
    if _is_hooked(head):
        raise ValueError(
            "head has forward hooks or a replaced forward, which would be bypassed. Use attach(model), which runs "
            "inside them; or, if they do not change the logits, pass Head(head.weight, bias=head.bias)."
        )
    return found


def read_module(module: Any) -> Head:
    """The head that the forward of `module`'s class computes, whatever hooks it has."""
    kind = _kind(module)
    if kind == "peft.tuners.lora.layer.Linear":
        return _lora(module)
    if (copy := saved_copy(module)) is not None:
        return as_head(copy)
    if _is_quantised(module):
        raise TypeError(
            f"head is quantised ({kind}), and the kernels need a weight of 16 bits or more; leave the head out when "
            'you quantise the model, as with llm_int8_skip_modules=["lm_head"] or modules_to_not_convert.'
        )
    if kind.startswith("peft.tuners."):
        raise TypeError(
            f"head has a peft adapter other than plain LoRA ({kind}), which would be bypassed; leave the head out of "
            "target_modules, list it in modules_to_save, or merge the adapter."
        )
    if not isinstance(module, nn.Linear) or type(module).forward is not nn.Linear.forward:
        raise TypeError(
            f"head is a {type(module).__name__}, whose forward would be bypassed; it must be a weight, an nn.Linear "
            "(with or without peft's LoRA) or a Head."
        )
    return Head(module.weight, bias=module.bias)


def saved_copy(module: Any) -> nn.Module | None:
    """The module that runs, if `module` is peft's wrapper for `modules_to_save`."""
    if _kind(module) != "peft.utils.other.ModulesToSaveWrapper":
        return None
    copies = [name for name in module.active_adapters if name in module.modules_to_save]
    return module.modules_to_save[copies[0]] if copies and not module.disable_adapters else module.original_module


def _kind(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _is_quantised(module: Any) -> bool:
    weight = getattr(module, "weight", None)
    narrow = isinstance(weight, Tensor) and (not weight.is_floating_point() or weight.element_size() < 2)
    return (
        narrow or hasattr(module, "qweight") or any(each in _kind(module) for each in ("bitsandbytes", ".quantized."))
    )


def _lora_part(module: nn.Module) -> Head:
    if _is_hooked(module) or hasattr(module, "_fsdp_wrapped_module"):
        raise ValueError(
            "head has a LoRA adapter whose layers are hooked or sharded one by one, as under ZeRO-3, and those hooks "
            "would be bypassed; remove them, or move the head from target_modules to modules_to_save."
        )
    return read_module(module)


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _lora(module: Any) -> Head:
    base = _lora_part(module.base_layer)
    if module.merged and module.disable_adapters:
        raise ValueError("head has a LoRA adapter that is disabled but still merged into its weight; unmerge it.")
    names = [name for name in module.active_adapters if name in module.lora_A]
    if module.merged or module.disable_adapters or not names:
        return base
    if any(name in module.lora_variant or module.lora_B[name].bias is not None for name in names):
        raise ValueError(
            "head has a LoRA variant, such as DoRA or lora_bias, that is no plain low-rank product; leave the head "
            "out of target_modules, or use plain LoRA."
        )
    ups = [_lora_part(module.lora_B[name]).weight for name in names]
    return LowRankHead(base.weight, bias=base.bias, down=partial(_down, module, names), up=torch.cat(ups, dim=1))


def _down(module: Any, names: list[str], hidden: Tensor) -> Tensor:
    def each(name: str) -> Tensor:
        down = module.lora_A[name]
        return down(module.lora_dropout[name](hidden.to(down.weight.dtype))) * module.scaling[name]

    return torch.cat([each(name) for name in names], dim=1)
