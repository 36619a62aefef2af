"""Wrapping a model's forward, for `head_fn` and for lazy logits, and undoing that."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...lazy import HeadSettings, LazyOptions, restore
from ...options import checked_engine_options
from ...utils.checks import check_number
from ...utils.tracing import has_fixed_shapes
from .acceleration import call_lazily, check_head_ran
from .attachment import (
    ATTRIBUTE,
    Attachment,
    attachment_of,
    head_of,
    innermost,
    is_causal,
    label,
    logit_settings,
    prepare_head,
)
from .calling import Watched, call_with_head_fn

Model = TypeVar("Model", bound=nn.Module)
BYPASSED = "head_fn was ignored, since the model's forward was replaced after attach; call attach(model) again."


def accelerate_model(
    model: Model,
    *,
    head: nn.Module | None = None,
    label_smoothing: float = 0.0,
    z_loss_coef: float = 0.0,
    engine_options: Mapping[str, Any] | None = None,
) -> Model:
    """Make the model's head return logits that are computed only if something needs their entries.

    The model's own loss runs, or the trainer's, and gives the result that it gave before. Cross-entropy, log-probs and
    `argmax` take no full logits. `head` is the linear layer, if `get_output_embeddings()` does not give it.

    `label_smoothing` and `z_loss_coef` join the cross-entropy that reads the logits, in training mode. It works in
    place, and `detach` undoes it.
    """
    check_number("label_smoothing", label_smoothing, least=0, most=1)
    check_number("z_loss_coef", z_loss_coef, least=0)
    options = LazyOptions(label_smoothing, z_loss_coef, checked_engine_options(engine_options))
    _wrap(model, _name_of_head(model, head)).settings.options = options
    return model


def attach(model: Model) -> Model:
    """Let `model(..., labels=labels, head_fn=fn)` return `fn(hidden, head, token_ids, mask=mask)` and the other output.

    The head carries whatever scale, soft cap or bias the model applies to its logits. Without `head_fn` the model is
    as it was. It works in place, also on a model that cannot run yet.
    """
    base = innermost(model)
    if not hasattr(base, "can_generate") or base.config.is_encoder_decoder:
        kind = "an encoder-decoder model" if hasattr(base, "can_generate") else f"a {type(model).__name__}"
        raise TypeError(
            f"model is {kind}, and attach takes a causal language model of transformers, or a peft model of one, "
            "before DDP or torch.compile wraps it. For any other, use accelerate_model, and take the loss from its "
            "logits."
        )
    if not is_causal(base) or base.get_output_embeddings() is None:
        raise TypeError(f"{type(base).__name__} is no causal language model; load it with AutoModelForCausalLM.")
    _wrap(model, getattr(vars(base).get(ATTRIBUTE), "head_name", None))
    return model


def detach(model: Model) -> Model:
    """Undo `attach` and `accelerate_model`."""
    base, attachment = innermost(model), attachment_of(model)
    _remove_hooks(attachment)
    restore(base)
    label(base, "")
    # A wrapper of ours that another library has wrapped stays, and passes every call on.
    attachment.routes.clear()
    attachment.settings.options, attachment.settings = None, HeadSettings()
    while (function := getattr(base.forward, "__func__", None)) in attachment.wrapped:
        base.forward = attachment.wrapped[function]
    if function is type(base).forward:
        vars(base).pop("forward", None)
    if function is type(base).forward or base.forward == next(iter(attachment.wrapped.values())):
        delattr(base, ATTRIBUTE)
    return model


def _name_of_head(model: Any, head: Any) -> str | None:
    """None if `get_output_embeddings()` gives it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is a {type(model).__name__}.")
    base, name = innermost(model), None
    if head is not None:
        name = next((name for name, module in base.named_modules() if module is head and name), None)
        if name is None:
            raise ValueError(
                f"head is a {type(head).__name__} that is no layer of model; pass one, as head=model.output."
            )
    elif hasattr(base, "get_output_embeddings") and (head := base.get_output_embeddings()) is None:
        # Some models leave that to the language model inside them.
        heads = {
            module.get_output_embeddings() for module in base.modules() if hasattr(module, "get_output_embeddings")
        }
        if len(heads := heads - {None}) == 1:
            return _name_of_head(model, *heads)
    if head is None:
        raise TypeError(
            f"{type(model).__name__} has no get_output_embeddings() that gives its head; pass the linear layer that "
            "makes the logits as head=, and do so before DDP or torch.compile wraps the model."
        )
    if not isinstance(head, nn.Module) or not any(isinstance(module, nn.Linear) for module in head.modules()):
        raise TypeError(
            f"The head is a {type(head).__name__}, with no nn.Linear; pass the layer that makes the logits as head=."
        )
    return name


def _wrap(model: nn.Module, head_name: str | None) -> Attachment:
    base = innermost(model)
    attachment = vars(base).setdefault(ATTRIBUTE, Attachment(base.forward))
    if getattr(base.forward, "__func__", None) not in attachment.wrapped:
        attachment.forward = base.forward
        wrapper = _wrapper(base, base.forward)
        # accelerate's unwrap_model drops its autocast by following `__wrapped__` to the end.
        wrapper.__wrapped__ = _wrapper(base, vars(base).get("_original_forward", base.forward))
        base.forward = MethodType(wrapper, base)
    _remove_hooks(attachment)
    attachment.hooks = _add_hooks(model, base)
    if is_causal(base):
        attachment.routes["head_fn"] = call_with_head_fn
        attachment.logit_change = logit_settings(base.config)
    attachment.head_name, attachment.leaks = head_name, {}
    restore(base)
    prepare_head(base)
    return attachment


def _remove_hooks(attachment: Attachment) -> None:
    while attachment.hooks:
        attachment.hooks.pop().remove()


def _wrapper(model: nn.Module, inner: Callable[..., Any]) -> Any:
    @wraps(type(model).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        attachment = vars(self)[ATTRIBUTE]
        for keyword, route in attachment.routes.items():
            if kwargs.get(keyword) not in (None, False):
                attachment.forward = attachment.wrapped[forward]
                return route(self, *args, **kwargs)
            kwargs.pop(keyword, None)
        if attachment.settings.options is None:
            return attachment.wrapped[forward](*args, **kwargs)
        return call_lazily(self, attachment.wrapped[forward], args, kwargs)

    # `generate` checks its arguments against the signature.
    vars(forward)["__signature__"] = inspect.signature(vars(forward).pop("__wrapped__"))
    vars(model)[ATTRIBUTE].wrapped[forward] = inner
    return forward


def _add_hooks(model: nn.Module, base: Any) -> list[Any]:
    """Hooks stay when a library replaces the forward, and see that ours has run. `model` is `base` or peft's."""
    handles = []
    for module in {model, base}:
        handles.append(module.register_forward_pre_hook(_before, with_kwargs=True))
        handles.append(module.register_forward_hook(_after, with_kwargs=True))
    if is_causal(base) and base.base_model is not base:
        # A wrapper that calls `base.forward` skips the hooks of `base`, but an unused keyword ends up in the backbone.
        handles.append(base.base_model.register_forward_pre_hook(partial(_in_backbone, base), with_kwargs=True))
    return handles


def _before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if getattr(module, "_is_replica", False):
        raise RuntimeError(
            "An attached model cannot run under nn.DataParallel, whose replicas would all call the first one's "
            "forward. Start a process for each GPU, as torchrun does, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    if not has_fixed_shapes(None):
        _start_call(module)
    head_fn = kwargs.get("head_fn")
    if head_fn is None or isinstance(head_fn, Watched):
        return None
    return args, kwargs | {"head_fn": Watched(head_fn)}


@torch.compiler.disable
def _start_call(module: nn.Module) -> None:
    vars(innermost(module))[ATTRIBUTE].settings.has_run = False
    hooks: Any = module._forward_hooks
    hooks.move_to_end(next(key for key, hook in hooks.items() if hook is _after))


def _in_backbone(model: nn.Module, _backbone: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("head_fn") is not None:
        raise RuntimeError(BYPASSED)
    if not torch.compiler.is_dynamo_compiling() and ATTRIBUTE in vars(model) and head_of(model) is not None:
        label(head_of(model), vars(model)[ATTRIBUTE].logit_change)


def _after(module: nn.Module, _args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    head_fn = kwargs.get("head_fn")
    if isinstance(head_fn, Watched) and not head_fn.ran:
        raise RuntimeError(BYPASSED)
    if has_fixed_shapes(None):
        return None
    if not isinstance(head_fn, Watched):
        return check_head_ran(innermost(module))
    return (_unrounded(output[0], head_fn.result), *output[1:]) if type(output) is tuple else None


@torch.compiler.disable
def _unrounded(returned: Any, exact: Any) -> Any:
    """Undo FSDP2's `output_dtype`, which it applies after its hooks: in bf16, a log-prob near -10 is 0.03 off."""

    def restored(new: Any, old: Any) -> Any:
        cast = isinstance(new, Tensor) and isinstance(old, Tensor) and new.itemsize < old.itemsize
        return old if cast and torch.equal(new, old.to(new)) else new

    (leaves, structure), (originals, original_structure) = tree_flatten(returned), tree_flatten(exact)
    if structure != original_structure:
        return returned
    return tree_unflatten(map(restored, leaves, originals), structure)
