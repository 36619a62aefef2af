"""Hooks round a model's forward. They stay when a library replaces that forward, and see that `head_fn` has run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.hooks import RemovableHandle

from ...utils.tracing import has_fixed_shapes
from .interception import tied

BYPASSED = "head_fn was ignored, since the model's forward was replaced after attach; call attach(model) again."


class Watched:
    """The `head_fn` of one call. `result` is what the model's forward returned for it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.ran = function, False
        self.result: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.ran = True
        return self.function(*args, **kwargs)


def add_hooks(model: nn.Module, base: Any) -> list[RemovableHandle]:
    """`model` is `base`, or a peft model of it."""
    handles = []
    for module in {model, base}:
        handles.append(module.register_forward_pre_hook(_before, with_kwargs=True))
        handles.append(module.register_forward_hook(_after, with_kwargs=True))
    if base.base_model is not base:
        # A wrapper that calls `base.forward` skips the hooks of `base`, but an unused keyword ends up in the backbone.
        handles.append(base.base_model.register_forward_pre_hook(_in_backbone, with_kwargs=True))
    return handles


def _before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    head_fn = kwargs.get("head_fn")
    if head_fn is None or isinstance(head_fn, Watched):
        return None
    if not has_fixed_shapes(None):
        _put_last(module._forward_hooks)
    return args, kwargs | {"head_fn": Watched(head_fn)}


@torch.compiler.disable
def _put_last(hooks: Any) -> None:
    hooks.move_to_end(next(key for key, hook in hooks.items() if hook is _after))


def _in_backbone(_module: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("head_fn") is not None:
        raise RuntimeError(BYPASSED)


def _after(_module: nn.Module, _args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    head_fn = kwargs.get("head_fn")
    if not isinstance(head_fn, Watched):
        return None
    if not head_fn.ran:
        raise RuntimeError(BYPASSED)
    if has_fixed_shapes(None):
        return None
    return (_unrounded(output[0], head_fn.result), *output[1:]) if type(output) is tuple else None


@torch.compiler.disable
def _unrounded(returned: Any, exact: Any) -> Any:
    """Undo FSDP2's `output_dtype`: in bf16, a log-prob near -10 is up to 0.03 off."""

    def restored(new: Any, old: Any) -> Any:
        cast = isinstance(new, Tensor) and isinstance(old, Tensor) and new.dtype != old.dtype
        return tied(new, old)[1] if cast and torch.equal(new, old.to(new)) else new

    (leaves, structure), (originals, original_structure) = tree_flatten(returned), tree_flatten(exact)
    if structure != original_structure:
        return returned
    return tree_unflatten(map(restored, leaves, originals), structure)
