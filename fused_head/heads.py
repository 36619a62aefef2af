"""What users pass as `head`, read as a `Head`. A module's forward is never called, so it must be one that we know."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .engine import Head, LowRankHead

HeadLike = Tensor | nn.Module | Head


def as_head(head: HeadLike) -> Head:
    if isinstance(head, Head):
        return head
    if isinstance(head, Tensor):
        return Head(head)
    found = read_module(head)
    if head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head):
        raise ValueError(
            "head has forward hooks or a replaced forward, which would be bypassed. Use attach(model), which runs "
            "inside them; or, if they do not change the logits, pass Head(head.weight, bias=head.bias)."
        )
    return found


def read_module(module: Any) -> Head:
    """The head that the forward of `module`'s class computes, whatever hooks it has."""
    kind = f"{type(module).__module__}.{type(module).__name__}"
    if kind == "peft.tuners.lora.layer.Linear":
        return _lora(module)
    if kind == "peft.utils.other.ModulesToSaveWrapper":
        copies = [name for name in module.active_adapters if name in module.modules_to_save]
        return as_head(
            module.modules_to_save[copies[0]] if copies and not module.disable_adapters else module.original_module
        )
    if not isinstance(module, nn.Linear) or type(module).forward is not nn.Linear.forward:
        raise TypeError(
            f"head is a {type(module).__name__}, whose forward would be bypassed; pass a weight, an nn.Linear (with "
            "or without peft's LoRA) or a Head."
        )
    return Head(module.weight, bias=module.bias)


def _lora(module: Any) -> Head:
    base = as_head(module.base_layer)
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
    ups = [as_head(module.lora_B[name]).weight for name in names]
    return LowRankHead(base.weight, bias=base.bias, down=partial(_down, module, names), up=torch.cat(ups, dim=1))


def _down(module: Any, names: list[str], hidden: Tensor) -> Tensor:
    def each(name: str) -> Tensor:
        down = module.lora_A[name]
        return down(module.lora_dropout[name](hidden.to(down.weight.dtype))) * module.scaling[name]

    return torch.cat([each(name) for name in names], dim=1)
