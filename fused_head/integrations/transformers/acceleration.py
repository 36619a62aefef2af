"""Giving a causal language model's ordinary call with `labels` a fused loss."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import Head, linear_cross_entropy
from ...inputs import IGNORED_ID
from ...inputs.model_inputs import read_tokens
from ...options import checked_engine_options
from ...utils.checks import check_number
from ...utils.ranks import is_distributed
from ...utils.tracing import has_fixed_shapes
from ..frameworks import find_hook
from .attachment import ATTRIBUTE, Model, attach, attachment_of, call_with_head_fn, without_peft
from .calling import by_name, returns_dict
from .interception import probing
from .packing import Inputs, under_ulysses

BYPASSED = (
    "The loss of accelerate_model was bypassed, since another library has replaced the model's forward. With Liger's "
    "kernels, set fused_linear_cross_entropy=False, and with TRL's trainers use accelerate_trainer instead. Otherwise "
    "call accelerate_model after that library."
)


def accelerate_model(
    model: Model,
    *,
    label_smoothing: float = 0.0,
    z_loss_coef: float = 0.0,
    engine_options: Mapping[str, Any] | None = None,
) -> Model:
    """Make a call with `labels`, in training mode or under `skip_logits=True`, return a fused `.loss` and no logits.

    Any other call is as it was. It attaches the model in place, and `detach` undoes it.
    """
    check_number("label_smoothing", label_smoothing, least=0, most=1)
    check_number("z_loss_coef", z_loss_coef, least=0)
    options = dict(label_smoothing=label_smoothing, z_loss_coef=z_loss_coef, **checked_engine_options(engine_options))
    attachment_of(attach(model)).set_loss(ModelLoss(model, options))
    return model


class ModelLoss:
    """`options` go to `linear_cross_entropy`."""

    def __init__(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        self.options, self.ran, self.running = options, False, False
        self.hook = model.register_forward_hook(self._check_ran, with_kwargs=True)

    def takes(self, model: Any, args: tuple[Any, ...], kwargs: Inputs) -> bool:
        inputs = by_name(model, args, kwargs)
        if model.training and inputs.get("labels") is None and "num_items_in_batch" in inputs:
            _warn_of_full_logits()
        # Another library's wrapper may lie between two of ours.
        return not self.running and _skips_logits(model, inputs)

    def __call__(self, model: Any, /, *args: Any, skip_logits: Any = None, **kwargs: Any) -> Any:
        self.ran = self.running = True
        try:
            return self._output(model, by_name(model, args, kwargs))
        finally:
            self.running = False

    def _output(self, model: Any, inputs: Inputs) -> Any:
        count, ignore_index = inputs.pop("num_items_in_batch", None), inputs.pop("ignore_index", IGNORED_ID)
        for name in ("labels", "shift_labels"):
            if ignore_index != IGNORED_ID and inputs.get(name) is not None:
                inputs[name] = inputs[name].masked_fill(inputs[name] == ignore_index, IGNORED_ID)
        tokens, router = read_tokens(inputs), inputs.get("output_router_logits")
        if has_fixed_shapes(tokens):
            _check_when_traced(model, router)
        else:
            _check_own_loss(model, router, len(tokens), tokens.shape[1] if under_ulysses(model.config) else 4)
        head_fn = partial(self._cross_entropy, count)
        loss, rest = call_with_head_fn(model, **inputs | {"head_fn": head_fn, "return_dict": True})
        # A term that the model computes without labels is in `rest` already.
        loss = _with_router_loss(model, loss + rest["loss"] if "loss" in rest else loss, rest)
        output = type(rest)(**{**rest, "loss": loss})
        return output if returns_dict(model, inputs) else output.to_tuple()

    def _cross_entropy(self, count: Any, hidden: Tensor, head: Head, token_ids: Tensor, **_: Any) -> Tensor:
        if count is None:
            return linear_cross_entropy(hidden, head, token_ids, **self.options)
        total = linear_cross_entropy(hidden, head, token_ids, reduction="sum", **self.options)
        count = torch.as_tensor(count, device=total.device)
        # In a step without a label, a gradient of 1 / 0 would make the head's zeros NaN.
        return total / torch.where(count == 0, 1, count)

    def _check_ran(self, model: nn.Module, _args: Any, kwargs: Inputs, _output: Any) -> None:
        ran, self.ran = self.ran, False
        if not ran and kwargs.get("head_fn") is None and _skips_logits(without_peft(model), kwargs):
            raise RuntimeError(BYPASSED)


def _skips_logits(model: nn.Module, inputs: Inputs) -> bool:
    skip = inputs.get("skip_logits")
    return model.training and inputs.get("labels") is not None if skip is None else bool(skip)


@torch.compiler.disable
def _warn_of_full_logits() -> None:
    warnings.warn(
        "fused_head: the model got num_items_in_batch but no labels, so it computes full logits, and the options of "
        "accelerate_model have no effect. Trainer holds the labels back under compute_loss_func and "
        "label_smoothing_factor; in place of the latter, pass label_smoothing to accelerate_model.",
        stacklevel=1,
    )


def _with_router_loss(model: Any, loss: Tensor, output: Any) -> Tensor:
    if not isinstance(aux_loss := output.get("aux_loss"), Tensor):
        return loss
    # Most families copy the coefficient from the config when they are built, and read only that copy.
    coefficient = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
    coefficient = getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", coefficient))
    return loss + coefficient * aux_loss.to(loss.device)


@torch.compiler.disable
def _check_own_loss(model: Any, router: bool | None, rows: int, length: int) -> None:
    """Refuse a model whose own loss is not the one that replaces it. `router` is the call's `output_router_logits`."""
    attachment, name = vars(model)[ATTRIBUTE], type(model).__name__
    remedy = "Use attach with a head_fn that computes that loss, or call detach(model) and train on full logits."
    # A few tokens would not show a loss that treats some ids apart.
    if model.loss_function is not find_hook("transformers.loss.loss_utils", "ForCausalLMLoss"):
        raise ValueError(f"{name} has a loss_function of its own, which accelerate_model would bypass. {remedy}")
    if (router, model.training) in attachment.probes.losses:
        return
    ids = torch.arange(length, device=model.get_input_embeddings().weight.device).repeat(rows, 1) % 4 + 3
    inputs = dict(input_ids=ids, labels=ids, use_cache=False, return_dict=True)
    inputs |= {} if router is None else {"output_router_logits": router}
    training = model.training
    with probing(model):
        # The model may add a term only when it trains. Its layers stay as in evaluation.
        model.training = training
        output = attachment.forward(**inputs)
    if output.get("logits") is None:
        raise RuntimeError(BYPASSED)
    logits = output["logits"].full_tensor() if is_distributed(output["logits"]) else output["logits"]
    loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten().to(logits.device))
    ours, theirs = float(_with_router_loss(model, loss, output)), float(output["loss"])
    if abs(ours - theirs) > (4 * torch.finfo(output["loss"].dtype).eps + 2e-6) * abs(ours):
        raise ValueError(
            f"The loss of {name} is not the cross-entropy of the next token plus its router's loss: on a few tokens it "
            f"is {theirs:.7g}, and not {ours:.7g}. If it adds a z-loss, turn that off and pass z_loss_coef. {remedy}"
        )
    attachment.probes.losses.add((router, training))


@torch.compiler.assume_constant_result
def _check_when_traced(model: Any, router: bool | None) -> None:
    """Dynamo runs this once, on the real model."""
    _check_own_loss(model, router, 1, 4)
