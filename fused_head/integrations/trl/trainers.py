"""Putting our head under a trainer that TRL has built."""

import inspect
from functools import partial
from typing import Any, TypeVar

import torch

from ...engine import Forecast, Notice, Settings, Stats
from ...scoring import Scorer
from ..hosts import lacking, seam
from ..transformers.attachment import ATTRIBUTE, attach, attachment_of, without_peft
from .scoring import Expectation, FusedCall

Trainer = TypeVar("Trainer")
KEYWORD = "fused_lm_head"


def accelerate_trainer(trainer: Trainer, *, max_workspace: int | None = None, backend: str = "auto") -> Trainer:
    """Score `trainer.model` and `trainer.ref_model` with our head, in place. The trainer's own loss code still runs."""
    settings = Settings(max_workspace=max_workspace, backend=backend)
    models = _models(trainer)
    calls = [FusedCall(*_head_options(model), settings) for model in models]
    if getattr(type(trainer), "compute_loss", None) is seam("trl", "SFTTrainer").compute_loss:
        loss_type = trainer.args.loss_type  # type: ignore[attr-defined]
        notice = Notice(f'SFTTrainer\'s loss_type="{loss_type}" is no sum of log-probs.')
        calls[0].expectation = Expectation(partial(_supervised, loss_type == "dft", notice))
    for model, call in zip(map(attach, models), calls, strict=True):
        attachment_of(model).routes[KEYWORD] = call
    return trainer


def policy_call(trainer: Any) -> FusedCall:
    call = attachment_of(_models(trainer)[0]).routes[KEYWORD]
    assert isinstance(call, FusedCall)
    return call


def _models(trainer: Any) -> list[Any]:
    if not hasattr(trainer, "accelerator"):
        raise TypeError(f"trainer is a {type(trainer).__name__}; pass one of TRL's trainers, once it is built.")
    wrapped = (getattr(trainer, name, None) for name in ("model", "ref_model"))
    models = (trainer.accelerator.unwrap_model(each, keep_torch_compile=False) for each in wrapped if each is not None)
    return list(map(without_peft, models))


def _head_options(model: Any) -> tuple[float, bool, tuple[str, ...]]:
    """What the trainer asked of TRL's own head. Each trainer names these differently, but all leave them here."""
    attachment = vars(model).get(ATTRIBUTE)
    for forward in (model.forward, vars(model).get("_original_forward"), attachment and attachment.forward):
        function = getattr(forward, "__func__", None)
        if inspect.isfunction(function) and function.__code__.co_name == "_fused_forward":
            options = inspect.getclosurevars(function).nonlocals
            if {"temperature", "cast_lm_head_to_fp32", "outputs"} <= options.keys():
                return options["temperature"], options["cast_lm_head_to_fp32"], options["outputs"]
    raise lacking("trl", "a trainer that scores its model through add_fused_lm_head, as GRPO, RLOO, DPO and SFT do")


def _supervised(weighted: bool, notice: Notice, _: Scorer) -> Forecast:
    def slopes(chunk: slice, stats: Stats) -> Stats:
        logps = stats.logps[chunk]
        return Stats(logps.exp() if weighted else torch.ones_like(logps))

    return Forecast(slopes, notice=notice)
