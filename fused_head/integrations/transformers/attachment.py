"""Teaching a causal language model's forward the keyword `head_fn`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial, wraps
from types import MethodType
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.hooks import RemovableHandle

from ...utils.tracing import has_fixed_shapes
from .calling import ProbeResults, Watched, label_head, run_head_fn
from .interception import find_transform, tied
from .logits import Transform, Unreproducible

Model = TypeVar("Model", bound=nn.Module)
ATTRIBUTE = "_fused_head"
BYPASSED = "head_fn was ignored, since the model's forward was replaced after attach; call attach(model) again."


@dataclass
class Attachment:
    """It lives on the model, and not in a closure, so that `deepcopy` binds it to the copy."""

    # The model's forward under the wrapper of ours that is in use.
    forward: Callable[..., Any]
    # The forward under each wrapper of ours. There are several once another library has wrapped or replaced one.
    wrapped: dict[Callable[..., Any], Callable[..., Any]] = field(default_factory=dict)
    # Each takes the model and a call's arguments, among which is the keyword that it is registered for.
    routes: dict[str, Callable[..., Any]] = field(default_factory=dict)
    hooks: list[RemovableHandle] = field(default_factory=list)
    probes: ProbeResults = field(default_factory=ProbeResults)
    # The `ModelLoss` of `accelerate_model`.
    loss: Any = None

    def set_loss(self, loss: Any) -> None:
        if self.loss is not None:
            self.loss.hook.remove()
        self.loss = loss

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        return Attachment(**deepcopy(vars(self), memo))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An attached model cannot be pickled, since attach wraps its forward; save its state_dict, or call "
            "detach(model) first and attach it again after loading."
        )


def attach(model: Model) -> Model:
    """Let `model(..., labels=labels, head_fn=fn)` return `fn(hidden, head, token_ids, mask=mask)` and the other output.

    The head carries the model's own logit scale and soft cap, which the first such call finds with a short forward
    pass. Without `head_fn` the model is as it was. It works in place, also on a model that cannot run yet.
    """
    base = _causal_model(model)
    with _naming(base):
        early = _probe_early(base)
    attachment = vars(base).setdefault(ATTRIBUTE, Attachment(base.forward))
    if getattr(base.forward, "__func__", None) not in attachment.wrapped:
        attachment.forward = base.forward
        wrapper = _wrapper(base, base.forward)
        # accelerate's unwrap_model drops its autocast by following `__wrapped__` to the end.
        wrapper.__wrapped__ = _wrapper(base, vars(base).get("_original_forward", base.forward))
        base.forward = MethodType(wrapper, base)
    _remove_hooks(attachment)
    attachment.hooks = _add_hooks(model, base)
    attachment.routes["head_fn"] = call_with_head_fn
    attachment.probes = ProbeResults(early_transform=early)
    label_head(base, attachment.probes)
    return model


def detach(model: Model) -> Model:
    """Undo `attach` and `accelerate_model`."""
    base = _causal_model(model)
    attachment = attachment_of(base)
    _remove_hooks(attachment)
    label_head(base, None)
    # A wrapper of ours that another library has wrapped stays, and passes every call on.
    attachment.routes.clear()
    attachment.set_loss(None)
    while (function := getattr(base.forward, "__func__", None)) in attachment.wrapped:
        base.forward = attachment.wrapped[function]
    if function is type(base).forward:
        vars(base).pop("forward", None)
    if function is type(base).forward or base.forward == next(iter(attachment.wrapped.values())):
        delattr(base, ATTRIBUTE)
    return model


def attachment_of(model: nn.Module) -> Attachment:
    attachment = vars(_causal_model(model)).get(ATTRIBUTE)
    if attachment is None or not attachment.routes:
        raise ValueError("model is not attached; call attach(model) first.")
    return attachment


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _causal_model(model: Any) -> Any:
    base = without_peft(model)
    base = getattr(base, "_fsdp_wrapped_module", base)
    if not all(hasattr(base, name) for name in ("get_output_embeddings", "can_generate", "config")):
        raise TypeError(
            f"model is a {type(model).__name__}; pass a causal language model of transformers, or a peft model of one, "
            "before DDP or torch.compile wraps it."
        )
    if base.config.is_encoder_decoder:
        raise TypeError(
            f"{type(base).__name__} is an encoder-decoder model, and attach takes only causal ones. Call the loss "
            "yourself, with the input of the model's lm_head as hidden and its labels, unshifted, as token_ids."
        )
    if base.get_output_embeddings() is None or not base.can_generate():
        raise TypeError(f"{type(base).__name__} is no causal language model; load it with AutoModelForCausalLM.")
    return base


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
        if attachment.loss is not None:
            if attachment.loss.takes(self, args, kwargs):
                attachment.forward = attachment.wrapped[forward]
                return attachment.loss(self, *args, **kwargs)
            kwargs.pop("skip_logits", None)
        return attachment.wrapped[forward](*args, **kwargs)

    # `generate` checks its arguments against the signature.
    vars(forward)["__signature__"] = inspect.signature(vars(forward).pop("__wrapped__"))
    vars(model)[ATTRIBUTE].wrapped[forward] = inner
    return forward


def call_with_head_fn(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    attachment = vars(model)[ATTRIBUTE]
    with _naming(model):
        return run_head_fn(model, attachment.forward, attachment.probes, *args, **kwargs)


@contextmanager
def _naming(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except Unreproducible as error:
        raise ValueError(f"attach cannot reproduce the logits of {type(model).__name__}: {error}.") from error


def _probe_early(model: Any) -> Transform | None:
    """Refuse now what the first call would refuse, if the model can run already.

    With several ranks it never runs: the model may be sharded, or loaded on some ranks only.
    """
    if (dist.is_available() and dist.is_initialized()) or any(weight.is_meta for weight in model.parameters()):
        return None
    try:
        return find_transform(model, model.forward, 1, model.get_input_embeddings().weight.device)
    except Unreproducible:
        raise
    except Exception:
        # Such as FlashAttention on the CPU or in float32. A real fault shows again in the first call.
        return None


def _add_hooks(model: nn.Module, base: Any) -> list[RemovableHandle]:
    """Hooks stay when a library replaces the forward, and see that `head_fn` has run. `model` is `base` or peft's."""
    handles = []
    for module in {model, base}:
        handles.append(module.register_forward_pre_hook(_before, with_kwargs=True))
        handles.append(module.register_forward_hook(_after, with_kwargs=True))
    if base.base_model is not base:
        # A wrapper that calls `base.forward` skips the hooks of `base`, but an unused keyword ends up in the backbone.
        handles.append(base.base_model.register_forward_pre_hook(partial(_in_backbone, base), with_kwargs=True))
    return handles


def _before(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if getattr(module, "_is_replica", False):
        raise RuntimeError(
            "An attached model cannot run under nn.DataParallel, whose replicas would all call the first one's "
            "forward. Start a process for each GPU, as torchrun does, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    head_fn = kwargs.get("head_fn")
    if head_fn is None or isinstance(head_fn, Watched):
        return None
    if not has_fixed_shapes(None):
        _put_last(module._forward_hooks)
    return args, kwargs | {"head_fn": Watched(head_fn)}


@torch.compiler.disable
def _put_last(hooks: Any) -> None:
    hooks.move_to_end(next(key for key, hook in hooks.items() if hook is _after))


def _in_backbone(model: nn.Module, _backbone: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("head_fn") is not None:
        raise RuntimeError(BYPASSED)
    if not torch.compiler.is_dynamo_compiling() and ATTRIBUTE in vars(model):
        # The head may be a new one, as after resize_token_embeddings.
        label_head(model, vars(model)[ATTRIBUTE].probes)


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
