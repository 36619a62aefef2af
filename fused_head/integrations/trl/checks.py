"""Whether a trainer's loss goes through the head at all. Ours can stand only where TRL's own fused head does."""

import warnings
from typing import Any

from ..frameworks import find_hook
from .distillation import DivergenceCall
from .scoring import FusedCall

# The trainers whose loss calls `model(..., fused_lm_head=True)`.
SCORING = ("GRPOTrainer", "RLOOTrainer", "DPOTrainer", "KTOTrainer", "SFTTrainer", "AsyncGRPOTrainer")
DISTILLING = "DistillationTrainer"
SUPPORTED = (*SCORING, DISTILLING)


def check_trainer(trainer: Any) -> None:
    """Refuse TRL's other trainers. Their model may well have a fused head, from a base class or an earlier trainer."""
    if not hasattr(trainer, "accelerator"):
        raise TypeError(f"trainer is a {type(trainer).__name__}; pass one of TRL's trainers, once it is built.")
    if _loss_owner(trainer) not in (None, *SUPPORTED):
        raise unsupported(trainer)


def uses_fused_head(trainer: Any) -> bool:
    return _loss_owner(trainer) in SCORING


def distils(trainer: Any) -> bool:
    return _loss_owner(trainer) == DISTILLING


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
