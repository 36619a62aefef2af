"""Teaching a causal language model's forward the keyword `head_fn`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import wraps
from types import MethodType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...engine import Head
from ...engine.checks import check_tensor
from ...layout import IGNORED_ID
from .hooks import Watched, add_hooks
from .interception import HeadCall
from .logits import Transform, Unreproducible
from .probing import check_early, find_transform

Model = TypeVar("Model", bound=nn.Module)
ATTRIBUTE = "_fused_head"
# Takes the model and a call's arguments, among which is the keyword that it is registered for.
Route = Callable[..., Any]


@dataclass
class Attachment:
    """It lives on the model, and not in a closure, so that `deepcopy` binds it to the copy."""

    # The forward under our wrapper, and that under each wrapper which other libraries may still hold.
    forward: Callable[..., Any]
    wrapped: dict[Callable[..., Any], Callable[..., Any]] = field(default_factory=dict)
    routes: dict[str, Route] = field(default_factory=dict)
    hooks: list[RemovableHandle] = field(default_factory=list)
    # Found by the first call.
    transform: Transform | None = None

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
        check_early(base)
    attachment = vars(base).setdefault(ATTRIBUTE, Attachment(base.forward))
    if getattr(base.forward, "__func__", None) not in attachment.wrapped:
        attachment.forward = base.forward
        wrapper = _wrapper(base, base.forward)
        # accelerate's unwrap_model drops its autocast by following `__wrapped__` to the end.
        wrapper.__wrapped__ = _wrapper(base, vars(base).get("_original_forward", base.forward))
        base.forward = MethodType(wrapper, base)
    _remove_hooks(attachment)
    attachment.hooks = add_hooks(model, base)
    attachment.routes["head_fn"] = call_with_head_fn
    attachment.transform = None
    return model


def detach(model: Model) -> Model:
    """Undo `attach`."""
    base = _causal_model(model)
    attachment = attachment_of(base)
    _remove_hooks(attachment)
    # A wrapper of ours that another library has wrapped stays, and passes every call on.
    attachment.routes.clear()
    while (function := getattr(base.forward, "__func__", None)) in attachment.wrapped:
        base.forward = attachment.wrapped[function]
    if function is type(base).forward:
        vars(base).pop("forward", None)
    if base.forward == next(iter(attachment.wrapped.values())):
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
    if base.get_output_embeddings() is None or not base.can_generate() or base.config.is_encoder_decoder:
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
        return attachment.wrapped[forward](*args, **kwargs)

    # `generate` checks its arguments against the signature.
    vars(forward)["__signature__"] = inspect.signature(vars(forward).pop("__wrapped__"))
    vars(model)[ATTRIBUTE].wrapped[forward] = inner
    return forward


@contextmanager
def _naming(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except Unreproducible as error:
        raise ValueError(f"attach cannot reproduce the logits of {type(model).__name__}: {error}.") from error


def call_with_head_fn(
    model: Any,
    /,
    *args: Any,
    head_fn: Callable[..., Any],
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, Any]:
    attachment = vars(model)[ATTRIBUTE]
    targets = labels if shift_labels is None else shift_labels
    if targets is None:
        raise ValueError("head_fn needs the tokens to score; pass labels= too, with -100 where they are masked.")
    check_tensor("labels", targets)

    def work(hidden: Tensor, head: Head) -> Any:
        if hidden.shape[:-1] != targets.shape:
            raise ValueError(
                f"labels has shape {tuple(targets.shape)}, but the head gets {tuple(hidden.shape[:-1])} positions; "
                "give a label for each of input_ids, and leave out logits_to_keep: masked positions cost nothing."
            )
        token_ids, segments = targets.to(hidden.device), _segments(kwargs, hidden.device)
        if shift_labels is None:
            hidden, token_ids = hidden[:, :-1], token_ids[:, 1:]
        mask = token_ids != IGNORED_ID
        if segments is not None and shift_labels is None:
            # No sequence's last token predicts the next one's first.
            mask, segments = mask & (segments.diff() == 0), segments[:, 1:]
        packed = {} if segments is None else {"segment_ids": segments}
        return head_fn(hidden, attachment.transform.onto(head), token_ids, mask=mask, **packed)

    with _naming(model):
        if attachment.transform is None:
            inputs = next(
                each for each in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if each is not None
            )
            attachment.transform = torch.compiler.disable(find_transform)(
                model, attachment.forward, len(inputs), inputs.device
            )
        call = HeadCall(model, work).run(attachment.forward, *args, **kwargs)
        if not attachment.transform.explains(call.given, call.logits):
            Transform.fit(call.given, call.logits)
            raise Unreproducible("its logit scale or soft cap has changed since its first call; call attach again")
    if isinstance(head_fn, Watched):
        head_fn.result = call.result
    rest = {name: value for name, value in call.output.items() if name != "logits"}
    as_dict = model.config.return_dict if kwargs.get("return_dict") is None else kwargs["return_dict"]
    return call.result, type(call.output)(**rest) if as_dict else tuple(rest.values())


def _segments(arguments: Mapping[str, Any], device: torch.device) -> Tensor | None:
    """For a padding-free batch, each position's sequence. Context parallelism's jumps forwards start none."""
    positions = arguments.get("position_ids")
    if positions is None or arguments.get("attention_mask") is not None:
        return None
    if positions.dim() == 3:
        # Of a vision-language model's several axes, only a fourth, in front, counts the text.
        if len(positions) != 4:
            return None
        positions = positions[0]
    starts = positions.diff(prepend=positions[:, :1] - 1) < 1
    return starts.cumsum(1).to(device) if starts.any() else None
