"""Putting our head under a trainer that TRL has built."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor

from ... import Tokens
from ...hooks import Conventions, FrameworkLoss, WarnOnce, checked_engine_options
from ..frameworks import find_hook, missing_hook
from ..transformers.attachment import ATTRIBUTE, attach, attachment_of, without_peft
from .checks import check_trainer, distils, unsupported, uses_fused_head, warn_if_unused
from .distillation import replace_divergence
from .precomputed import precompute_again
from .scoring import Expectation, FusedCall

Trainer = TypeVar("Trainer")
KEYWORD = "fused_lm_head"


def accelerate_trainer(
    trainer: Trainer,
    *,
    max_workspace: int | None = None,
    backend: str = "auto",
    engine_options: Mapping[str, Any] | None = None,
) -> Trainer:
    """Score `trainer.model` and `trainer.ref_model` with our head, in place. The trainer's own loss code still runs.

    A `DistillationTrainer` gets our divergence from its teachers in place of TRL's.
    `engine_options` is a dict of the engine's options. `max_workspace` and `backend` are short for two of them.
    """
    options = _engine_options(engine_options, max_workspace=max_workspace, backend=backend)
    check_trainer(trainer)
    if distils(trainer):
        warn_if_unused(trainer, replace_divergence(trainer, options))
        return trainer
    models = _models(trainer)
    calls = [FusedCall(*_head_options(trainer, model), options) for model in models]
    if getattr(type(trainer), "compute_loss", None) is find_hook("trl", "SFTTrainer").compute_loss:
        loss_type = trainer.args.loss_type  # type: ignore[attr-defined]
        warning = WarnOnce(f'SFTTrainer\'s loss_type="{loss_type}" is no sum of log-probs.')
        loss = FrameworkLoss(_dft if loss_type == "dft" else "cross_entropy", {}, Conventions(), warning)
        calls[0].expectation = Expectation(loss)
    for model in models:
        attach(model)
    for model, call in zip(models, calls, strict=True):
        attachment_of(model).routes[KEYWORD] = call
    warn_if_unused(trainer, calls[0])
    precompute_again(trainer, options)
    return trainer


def policy_call(trainer: Any) -> FusedCall:
    call = attachment_of(_models(trainer)[0]).routes[KEYWORD]
    assert isinstance(call, FusedCall)
    return call


def _engine_options(engine_options: Mapping[str, Any] | None, **keywords: Any) -> dict[str, Any]:
    options = checked_engine_options(engine_options)
    given = {name: value for name, value in keywords.items() if value not in (None, "auto")}
    if twice := sorted(given.keys() & options.keys()):
        raise ValueError(f"{twice[0]} is given both as a keyword and in engine_options; leave out one of the two.")
    return checked_engine_options(options | given)


def _models(trainer: Any) -> list[Any]:
    wrapped = (getattr(trainer, name, None) for name in ("model", "ref_model"))
    models = (trainer.accelerator.unwrap_model(each, keep_torch_compile=False) for each in wrapped if each is not None)
    return list(map(without_peft, models))


def _head_options(trainer: Any, model: Any) -> tuple[float, bool, tuple[str, ...]]:
    """What the trainer asked of TRL's own head. Each trainer names these differently, but all leave them here."""
    # TRL's forward may be under accelerate's autocast, or under an earlier `attach`. The latest one counts.
    attached = vars(model)[ATTRIBUTE].wrapped.values() if ATTRIBUTE in vars(model) else ()
    for forward in (model.forward, vars(model).get("_original_forward"), *reversed(attached)):
        function = getattr(forward, "__func__", None)
        if inspect.isfunction(function) and function.__code__.co_name == "_fused_forward":
            options = inspect.getclosurevars(function).nonlocals
            if {"temperature", "cast_lm_head_to_fp32", "outputs"} <= options.keys():
                return options["temperature"], options["cast_lm_head_to_fp32"], options["outputs"]
    if not uses_fused_head(trainer):
        raise unsupported(trainer)
    raise missing_hook("trl", "the forward that add_fused_lm_head gives a trainer's model")


def _dft(tokens: Tokens) -> Tensor:
    return -tokens.logps.detach().exp() * tokens.logps
