"""What we keep on a model: its head's settings, the forwards that we have wrapped, and what its calls have shown."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ...inputs.modules import LOGIT_CHANGE
from ...lazy import HeadSettings, ModelCall, make_lazy
from ...utils.tracing import has_fixed_shapes, once_for_graph

Inputs = dict[str, Any]
ATTRIBUTE = "_fused_head"
SCALE_SETTINGS = (
    "logit_scale",
    "logits_scaling",
    "lm_head_multiplier",
    "output_multiplier",
    "logits_mup_width_multiplier",
)
CAP_SETTINGS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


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
    settings: HeadSettings = field(default_factory=HeadSettings)
    # Where the user has named the head. The module itself may be replaced, as peft does.
    head_name: str | None = None
    # What the model does to its head's output, in words.
    logit_change: str = ""
    # For each way of marking packed sequences that has been tried, why the model cannot keep them apart.
    leaks: dict[tuple[Any, ...], str | None] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        return Attachment(**deepcopy(vars(self), memo))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A model cannot be pickled after attach or accelerate_model, which wrap its forward; save its state_dict, "
            "or call detach(model) first."
        )


def attachment_of(model: nn.Module) -> Attachment:
    attachment = vars(innermost(model)).get(ATTRIBUTE)
    if attachment is None or not attachment.hooks:
        raise ValueError("model is not attached; call attach(model) first.")
    return attachment


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def innermost(model: Any) -> Any:
    base = without_peft(model)
    return getattr(base, "_fsdp_wrapped_module", base)


def is_causal(model: Any) -> bool:
    """Whether it is a causal language model of transformers."""
    is_of_transformers = all(hasattr(model, name) for name in ("get_output_embeddings", "can_generate", "config"))
    return is_of_transformers and not model.config.is_encoder_decoder and model.can_generate()


def head_of(model: Any) -> Any:
    """None on a pipeline's stage that has no head."""
    if (name := vars(model)[ATTRIBUTE].head_name) is None:
        return model.get_output_embeddings()
    parent, _, last = name.rpartition(".")
    return getattr(model.get_submodule(parent), last, None)


def prepare_head(model: Any) -> None:
    """The head may be a new one, as after resize_token_embeddings. Its label keeps a loss from taking it bare."""
    attachment, head = vars(model)[ATTRIBUTE], head_of(model)
    if head is not None:
        make_lazy(head, attachment.settings)
        label(head, attachment.logit_change)


def label(head: nn.Module, logit_change: str) -> None:
    for module in head.modules():
        vars(module).pop(LOGIT_CHANGE, None)
    if logit_change:
        vars(head)[LOGIT_CHANGE] = logit_change


def logit_settings(config: Any) -> str:
    """The settings by which transformers' own families change their logits, until a call shows what this one does."""
    config = config.get_text_config()
    neutral = dict.fromkeys(SCALE_SETTINGS, 1) | dict.fromkeys(CAP_SETTINGS, 0)
    neutral["unpadded_vocab_size"] = getattr(config, "vocab_size", 0)
    values = {name: getattr(config, name, None) for name in neutral}
    changes = {name: value for name, value in values.items() if isinstance(value, Real) and value != neutral[name]}
    return ", ".join(f"{name}={value}" for name, value in changes.items())


@contextmanager
def calling(model: Any, call: ModelCall) -> Iterator[None]:
    """Round one call of the model's own forward."""
    settings = vars(model)[ATTRIBUTE].settings
    if has_fixed_shapes(None):
        once_for_graph(prepare_head, model)
    else:
        _prepare_outside_the_graph(model)
    settings.model_call = call
    try:
        yield
    finally:
        settings.model_call, call.has_returned = None, True


_prepare_outside_the_graph = torch.compiler.disable(prepare_head)


def by_name(model: Any, args: tuple[Any, ...], kwargs: Inputs) -> Inputs:
    names = once_for_graph(positional_names, model) if args else ()
    if len(args) > len(names):
        raise TypeError(f"The forward of {type(model).__name__} does not name its arguments; pass them as keywords.")
    return dict(**dict(zip(names, args, strict=False)), **kwargs)


def positional_names(model: Any) -> tuple[str, ...]:
    parameters = inspect.signature(type(model).forward).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)[1:]
