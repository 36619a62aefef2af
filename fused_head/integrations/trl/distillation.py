"""The divergence that TRL's `DistillationTrainer` asks of both models' heads, answered by ours."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor

from ... import Head
from ...inputs.modules import is_zero3
from ...utils.ranks import is_distributed
from ..frameworks import find_hook, gathered_dtensor, missing_hook
from ..losses import divergence_loss

MODULE, FUNCTION, METHOD = "trl.trainer.distillation_trainer", "_chunked_divergence_loss", "_compute_loss"


def replace_divergence(trainer: Any, engine_options: Mapping[str, Any]) -> "DivergenceCall":
    """Only this trainer changes. TRL's own method still runs the models, and finds their heads' scales and caps."""
    call, method = DivergenceCall(engine_options), getattr(find_hook(MODULE, "DistillationTrainer"), METHOD, None)
    if method is None or FUNCTION not in method.__code__.co_names:
        raise missing_hook("trl", f"{MODULE}.DistillationTrainer.{METHOD}")
    theirs, ours = (list(inspect.signature(function).parameters) for function in (find_hook(MODULE, FUNCTION), call))
    # TRL 1.21 added the last one.
    if theirs not in (ours, ours[:-1]):
        raise missing_hook("trl", f"{MODULE}.{FUNCTION}({', '.join(ours)})")
    find_hook("trl.trainer.utils", "maybe_gather_lm_head_ctx")
    divergence_loss(trainer.beta, engine_options, temperature=trainer.temperature)
    if not hasattr(trainer, "_fused_divergence"):
        trainer.__class__ = _with_our_divergence(type(trainer))
    trainer._fused_divergence = call
    return call


def _with_our_divergence(trainer_class: type) -> type:
    """Our method comes just before TRL's, so a user's subclass reaches it by `super()`."""

    class FusedDistillationTrainer(find_hook(MODULE, "DistillationTrainer")):  # type: ignore[misc]
        def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
            # TRL's method calls a function of its module, which cannot be overridden. Here that name means ours.
            stock = super()._compute_loss.__func__
            names = stock.__globals__ | {FUNCTION: self._fused_divergence}
            return FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)(
                self, *args, **kwargs
            )

    own_bases = () if issubclass(FusedDistillationTrainer, trainer_class) else (trainer_class,)
    return type(trainer_class.__name__, (*own_bases, FusedDistillationTrainer), {})


@dataclass
class DivergenceCall:
    """Stands in for TRL's function."""

    engine_options: Mapping[str, Any]
    gave_gradient: bool = False
    advice_if_unused: ClassVar[str] = f"The loss must come from DistillationTrainer's own {METHOD}."

    def __call__(
        self,
        student_hidden_states: Tensor,
        teacher_hidden_states: Tensor,
        student_lm_head_weight: Tensor,
        teacher_lm_head_weight: Tensor,
        completion_mask: Tensor,
        beta: float,
        num_items_in_batch: Tensor | float | None = None,
        student_lm_head_bias: Tensor | None = None,
        teacher_lm_head_bias: Tensor | None = None,
        student_logit_scale: float = 1.0,
        teacher_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_final_logit_softcapping: float | None = None,
        temperature: float = 1.0,
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the sum of the student's entropies, and the number of live tokens."""
        self.gave_gradient |= torch.is_grad_enabled()
        weight, bias = _gathered(student_lm_head_weight, student_lm_head_bias, student_hidden_states.dtype)
        head = Head(weight, bias=bias, logit_scale=student_logit_scale, softcap=student_final_logit_softcapping)
        with torch.no_grad():
            weight, bias = _gathered(teacher_lm_head_weight, teacher_lm_head_bias, teacher_hidden_states.dtype)
        teacher = Head(weight, bias=bias, logit_scale=teacher_logit_scale, softcap=teacher_final_logit_softcapping)
        loss_fn = divergence_loss(
            beta, self.engine_options, temperature=temperature, normalizer="sum", vocab_size=vocab_size
        )
        mask = completion_mask != 0
        out = loss_fn(
            student_hidden_states, head, mask=mask, teacher_hidden=teacher_hidden_states, teacher_head=teacher
        )
        count = mask.sum()
        total = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        loss = out.loss / (total.to(count.device) if isinstance(total, Tensor) else total)
        return loss, out.metrics["entropy"] * count, count


def _gathered(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """TRL reads a head's parameters without calling it, so they may still be sharded."""

    def whole(parameter: Tensor) -> Tensor:
        # ZeRO-3 empties its parameters again before the backward pass, which may read them.
        return parameter.clone() if is_zero3(parameter) else gathered_dtensor(parameter)

    with find_hook("trl.trainer.utils", "maybe_gather_lm_head_ctx")(weight, bias):
        # FSDP2's shards are the float32 master copy, whatever precision the model runs in.
        matrix = whole(weight).to(dtype) if is_distributed(weight) else whole(weight)
        return matrix, None if bias is None else whole(bias)
