"""Teaching a causal language model's forward the keyword `head_fn`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...engine import Head
from ...engine.checks import check_tensor
from ...layout import IGNORED_ID
from ..hosts import TESTED
from .interception import has_own_forward, run_in_head
from .probing import Transform, probe

Model = TypeVar("Model", bound=nn.Module)
ATTRIBUTE = "_fused_head"
# Takes the model and a call's arguments, among which is the keyword that it is registered for.
Route = Callable[..., Any]


@dataclass
class Attachment:
    """It lives on the model, and not in a closure, so that `deepcopy` binds it to the copy."""

    transform: Transform
    forward: Callable[..., Any]
    wrapper: Callable[..., Any]
    routes: dict[str, Route]


def attach(model: Model) -> Model:
    """Let `model(..., labels=labels, head_fn=fn)` return `fn(hidden, head, token_ids, mask=mask)` and the other output.

    The head carries the model's own logit scale and soft cap, which a short forward pass finds. Without `head_fn` the
    model is as it was. Call this in place, before DDP, `fully_shard` or `parallelize_module`.
    """
    base = _causal_model(model)
    attachment = vars(base).get(ATTRIBUTE)
    try:
        transform = probe(base)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"attach cannot reproduce the logits of {type(base).__name__}: {str(error).rstrip('.')}."
        ) from error
    if attachment is not None:
        attachment.transform = transform
        return model

    # `generate` checks its arguments against the signature.
    @wraps(type(base).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _route(self, *args, **kwargs)

    setattr(base, ATTRIBUTE, Attachment(transform, base.forward, forward, {"head_fn": call_with_head_fn}))
    base.forward = MethodType(forward, base)
    return model


def detach(model: Model) -> Model:
    """Undo `attach`."""
    base = _causal_model(model)
    attachment = attachment_of(base)
    if getattr(base.forward, "__func__", None) is not attachment.wrapper:
        raise ValueError("The model's forward was wrapped again after attach; remove that wrapper before detach.")
    delattr(base, ATTRIBUTE)
    if getattr(attachment.forward, "__func__", None) is type(base).forward:
        del base.forward
    else:
        base.forward = attachment.forward
    return model


def attachment_of(model: nn.Module) -> Attachment:
    attachment = vars(_causal_model(model)).get(ATTRIBUTE)
    if attachment is None:
        raise ValueError("model is not attached; call attach(model) first.")
    return attachment


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _causal_model(model: Any) -> Any:
    base = without_peft(model)
    if not all(hasattr(base, name) for name in ("get_output_embeddings", "can_generate", "config")):
        raise TypeError(
            f"model is a {type(model).__name__}; pass a causal language model of {TESTED['transformers']}, or a peft "
            "model of one, before DDP or torch.compile wraps it."
        )
    if base.get_output_embeddings() is None or not base.can_generate() or base.config.is_encoder_decoder:
        raise TypeError(f"{type(base).__name__} is no causal language model; load it with AutoModelForCausalLM.")
    return base


def _route(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    attachment = vars(model)[ATTRIBUTE]
    for keyword, route in attachment.routes.items():
        if kwargs.get(keyword) not in (None, False):
            return route(model, *args, **kwargs)
        kwargs.pop(keyword, None)
    return attachment.forward(*args, **kwargs)


def call_with_head_fn(
    model: Any,
    /,
    *args: Any,
    head_fn: Callable[..., Any],
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, Any]:
    attachment, module = vars(model)[ATTRIBUTE], model.get_output_embeddings()
    if has_own_forward(module) and not attachment.transform.own_forward:
        raise ValueError("The head's forward was replaced after attach, and would be bypassed; call attach again.")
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

    result, rest = run_in_head(module, lambda: attachment.forward(*args, **kwargs), work)
    if isinstance(rest, Mapping):
        return result, type(rest)(**{name: value for name, value in rest.items() if name != "logits"})
    return result, tuple(each for each in rest if not isinstance(each, Tensor) or each.numel())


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
