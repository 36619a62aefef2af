"""A drop-in for Liger's fused distillation loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import DistillationLoss, Head
from ...inputs import IGNORED_ID
from ...options import checked_engine_options
from ...utils.checks import check_count, check_number, check_tensor
from ..losses import FrameworkLoss, divergence_loss, number


class LigerFusedLinearJSDLoss(nn.Module):
    """Liger 0.8.7's constructor, call and result. `compiled` and `chunk_size` tune Liger's speed, and we need neither.

    `engine_options` is a dict of the engine's options, such as `{"max_workspace": 2**30}`.
    """

    def __init__(
        self,
        weight_hard_loss: float | Tensor = 0.5,
        weight_soft_loss: float | Tensor = 0.5,
        beta: float | Tensor = 0.5,
        ignore_index: int = -100,
        temperature: float | Tensor = 1.0,
        compiled: bool = True,
        chunk_size: int = 1024,
        return_soft_hard_loss: bool = False,
        *,
        engine_options: Mapping[str, Any] | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        # As in Liger, these are attributes, which a schedule may change between calls.
        vars(self).update(options)
        check_count("chunk_size", chunk_size)
        self._loss()

    @torch.compiler.disable
    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        """The loss, or `(loss, soft_loss, hard_loss)`. The last two have no weight and no gradient."""
        options, (loss_fn, weight_soft, weight_hard) = vars(self), self._loss()
        head, teacher_head = Head(student_weight, bias=student_bias), Head(teacher_weight, bias=teacher_bias)
        if (size := len(student_weight)) < len(teacher_weight):
            raise ValueError(
                f"student_weight has a vocabulary of {size:,}, and teacher_weight of {len(teacher_weight):,}. Liger "
                "gives the student a logit of 0 at each id that it lacks, which we do not; if those ids are only "
                f"padding, pass teacher_weight[:{size}], and cut teacher_bias alike."
            )
        check_tensor("true_labels", true_labels)
        mask = true_labels != options["ignore_index"]
        if not weight_hard and not options["return_soft_hard_loss"]:
            # Only the hard loss reads the labels as ids, so here they may be anything.
            true_labels = torch.zeros_like(true_labels, dtype=torch.long)
        elif options["ignore_index"] != IGNORED_ID and (true_labels == IGNORED_ID).any():
            raise ValueError(
                f"true_labels holds {IGNORED_ID}, but ignore_index is {options['ignore_index']}; mark every ignored "
                "token with ignore_index."
            )
        batch = dict(hidden=student_input, head=head, token_ids=true_labels, mask=mask)

        def distilled() -> Any:
            return loss_fn(**batch, teacher_hidden=teacher_input, teacher_head=teacher_head)

        def cross_entropy() -> Tensor:
            engine_options = checked_engine_options(options["engine_options"])
            return FrameworkLoss("cross_entropy", metrics="none", **engine_options)(**batch).loss

        out = distilled() if weight_soft else None
        unweighted = cross_entropy() if out is None else out.loss
        loss = (weight_soft or weight_hard) * unweighted
        if not options["return_soft_hard_loss"]:
            return loss
        with torch.no_grad():
            if out is None:
                return loss, distilled().loss, unweighted.detach()
            if weight_hard:
                hard_loss = out.metrics["cross_entropy"]
            elif loss_fn.temperature == 1:
                hard_loss = -out.logps.sum() / out.metrics["num_tokens"].clamp(min=1)
            else:
                hard_loss = cross_entropy()
        return loss, out.metrics["divergence"], hard_loss

    def _loss(self) -> tuple[DistillationLoss, float, float]:
        """Liger's loss divided by the soft loss's weight, then that weight and the hard loss's."""
        given = {name: number(value) for name, value in vars(self).items()}
        for name in ("weight_soft_loss", "weight_hard_loss"):
            check_number(name, given[name], least=0)
        soft, hard = given["weight_soft_loss"], given["weight_hard_loss"]
        options = dict(temperature=given["temperature"], cross_entropy_coef=hard / soft if soft else 0.0)
        return divergence_loss(given["beta"], checked_engine_options(given["engine_options"]), **options), soft, hard
