"""Putting our head under a trainer that TRL has built. It can stand only where TRL's own fused head does."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import Tokens, objective
from ...engine import WarnOnce
from ...options import checked_engine_options
from ..frameworks import find_hook, missing_hook
from ..losses import ExpectedLoss
from ..transformers import attach
from ..transformers.attachment import ATTRIBUTE, attachment_of, without_peft
from .distillation import DivergenceCall, replace_divergence
from .scoring import Expectation, FusedCall

Trainer = TypeVar("Trainer")
KEYWORD = "fused_lm_head"
# The trainers whose loss calls `model(..., fused_lm_head=True)`.
SCORING = ("GRPOTrainer", "RLOOTrainer", "DPOTrainer", "KTOTrainer", "SFTTrainer", "AsyncGRPOTrainer")
DISTILLING = "DistillationTrainer"
SUPPORTED = (*SCORING, DISTILLING)
PRECOMPUTE_HOOKS = ("_precompute_ref_logps", "_precompute_model_hash")
PRECOMPUTED_COLUMNS = {"ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps"}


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
    if _loss_owner(trainer) == DISTILLING:
        warn_if_unused(trainer, replace_divergence(trainer, options))
        return trainer
    models = _models(trainer)
    calls = [FusedCall(*_head_options(trainer, model), options) for model in models]
    if getattr(type(trainer), "compute_loss", None) is find_hook("trl", "SFTTrainer").compute_loss:
        loss_type = trainer.args.loss_type  # type: ignore[attr-defined]
        warning = WarnOnce(f'SFTTrainer\'s loss_type="{loss_type}" is no sum of log-probs.')
        loss = ExpectedLoss(_dft if loss_type == "dft" else "cross_entropy", warning, **options)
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
    models = (model for model in wrapped if model is not None)
    return [without_peft(trainer.accelerator.unwrap_model(model, keep_torch_compile=False)) for model in models]


def _head_options(trainer: Any, model: Any) -> tuple[float, bool, tuple[str, ...]]:
    """What the trainer asked of TRL's own head. Its config may differ, since a subclass can ask again."""
    # TRL's forward may be under accelerate's autocast, or under an earlier `attach`. The latest one counts.
    attached = vars(model)[ATTRIBUTE].wrapped.values() if ATTRIBUTE in vars(model) else ()
    for forward in (model.forward, vars(model).get("_original_forward"), *reversed(attached)):
        function = getattr(forward, "__func__", None)
        if inspect.isfunction(function) and function.__code__.co_name == "_fused_forward":
            options = inspect.getclosurevars(function).nonlocals
            if {"temperature", "cast_lm_head_to_fp32", "outputs"} <= options.keys():
                return options["temperature"], options["cast_lm_head_to_fp32"], options["outputs"]
    if _loss_owner(trainer) not in SCORING:
        raise unsupported(trainer)
    raise missing_hook("trl", "the forward that add_fused_lm_head gives a trainer's model")


@objective("trl_dft", normalizer="sum")
def _dft(tokens: Tokens) -> Tensor:
    return -tokens.logps.detach().exp() * tokens.logps


def check_trainer(trainer: Any) -> None:
    """Refuse TRL's other trainers. Their model may well have a fused head, from a base class or an earlier trainer."""
    if not hasattr(trainer, "accelerator"):
        raise TypeError(f"trainer is a {type(trainer).__name__}; pass one of TRL's trainers, once it is built.")
    if _loss_owner(trainer) not in (None, *SUPPORTED):
        raise unsupported(trainer)


def unsupported(trainer: Any) -> TypeError:
    return TypeError(
        f"trainer is a {type(trainer).__name__}, whose loss does not use TRL's fused LM head, so ours would never run. "
        f"Train it without accelerate_trainer, which takes {', '.join(SUPPORTED)} and their subclasses."
    )


def _loss_owner(trainer: Any) -> str | None:
    """The name of the nearest class of TRL's that defines the trainer's loss."""
    classes = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl."))
    return next((kind.__name__ for kind in classes if "compute_loss" in vars(kind)), None)


def warn_if_unused(trainer: Any, call: FusedCall | DivergenceCall) -> None:
    """Only a training step can show what a user's own loss calls."""
    trainer.remove_callback(UnusedHeadWarning)
    trainer.add_callback(UnusedHeadWarning(call))


class UnusedHeadWarning(find_hook("transformers", "TrainerCallback")):  # type: ignore[misc]
    def __init__(self, call: FusedCall | DivergenceCall) -> None:
        self.call, self.checked = call, False

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if not self.checked and not self.call.gave_gradient:
            warnings.warn(
                "fused_head had no part in this step's loss, so it saves neither memory nor time. "
                + self.call.advice_if_unused,
                stacklevel=1,
            )
        self.checked = True


def precompute_again(trainer: Any, engine_options: dict[str, Any]) -> None:
    """Score DPO's and KTO's `precompute_ref_log_probs` again, which TRL's head has scored before ours is put in.

    In 16 bits the two heads round differently, so a policy equal to its reference would start with a margin.
    """
    if not getattr(trainer.args, "precompute_ref_log_probs", False):
        return
    if (cause := _why_reference_cannot_be_scored(trainer)) is not None:
        warnings.warn(
            "fused_head cannot score the precomputed reference again, so in 16 bits each margin carries the rounding "
            f"of TRL's head: {cause}.",
            stacklevel=3,
        )
        return
    args = trainer.args
    # TRL caches the log-probs on disk under this hash, and must not mix those of two heads.
    trainer._precompute_model_hash = f"{trainer._precompute_model_hash} fused_head {sorted(engine_options.items())}"

    def scored(dataset: Any, name: str, batch_size: int) -> Any:
        if isinstance(dataset, dict):
            return {key: scored(part, key, batch_size) for key, part in dataset.items()}
        bare = dataset.remove_columns(sorted(PRECOMPUTED_COLUMNS.intersection(dataset.column_names)))
        return trainer._precompute_ref_logps(bare, name, args.precompute_ref_batch_size or batch_size)

    # A data loader draws a seed, which would shift the run's random numbers.
    with torch.random.fork_rng(devices=[]):
        trainer.train_dataset = scored(trainer.train_dataset, "train", args.per_device_train_batch_size)
        if trainer.eval_dataset is not None:
            trainer.eval_dataset = scored(trainer.eval_dataset, "eval", args.per_device_eval_batch_size)


def _why_reference_cannot_be_scored(trainer: Any) -> str | None:
    if missing := [name for name in PRECOMPUTE_HOOKS if not hasattr(trainer, name)]:
        return f"this release of TRL has no {missing[0]}; turn precompute_ref_log_probs off"
    if trainer.ref_model is not None or hasattr(trainer.model, "peft_config"):
        return None
    if trainer.state.global_step > 0:
        return "training has changed that model; call accelerate_trainer before train"
    return "under FSDP TRL has freed that model; give the trainer a ref_model" if trainer.is_fsdp_enabled else None
