"""A drop-in for Liger's fused cross-entropy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ... import Head
from ...cross_entropy import CrossEntropy
from ...options import checked_engine_options
from ...utils.checks import check_choice, check_flag, check_number

FLAGS = ("return_z_loss", "use_token_scaling", "return_token_accuracy", "return_predicted_tokens")


@dataclass
class CrossEntropyOutput:
    """Only `loss` has a gradient. What was not asked for is None."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


class LigerFusedLinearCrossEntropyLoss(nn.Module):
    """Liger 0.8.7's constructor, call and result. As there, options are attributes that may change between calls.

    `engine_options` is a dict of the engine's options, such as `{"max_workspace": 2**30}`.
    """

    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        *,
        engine_options: Mapping[str, Any] | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        vars(self).update(options)
        self._options()

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        """The loss, or a `CrossEntropyOutput` if any of the `return_` options is set."""
        given, options = vars(self), self._options()
        head = Head(lin_weight, bias=bias, softcap=given["softcap"])
        loss, z_loss, outputs = options(_input, head, target, None, given["ce_weight"], {})
        live = target.ne(given["ignore_index"])
        # Liger's mean of no tokens is 0.
        output = CrossEntropyOutput(torch.where(live.any(), loss, 0) if options.reduction == "mean" else loss)
        if given["return_z_loss"]:
            output.z_loss = (torch.zeros_like(loss) if z_loss is None else z_loss).to(_input.dtype)
        if "is_top1" in outputs:
            correct = outputs["is_top1"].float()
            output.token_accuracy = correct if options.reduction == "none" else correct.sum() / live.sum()
        if "picked_ids" in outputs:
            output.predicted_tokens = torch.where(live, outputs["picked_ids"][..., 0].long(), -1)
        return output if given["return_z_loss"] or options.outputs else output.loss

    def _options(self) -> CrossEntropy:
        given = vars(self)
        check_number("label_smoothing", given["label_smoothing"], least=0, most=1)
        check_number("lse_square_scale", given["lse_square_scale"], least=0)
        check_choice("reduction", given["reduction"], ("mean", "sum", "none"))
        if given["softcap"] is not None:
            check_number("softcap", given["softcap"], above=0)
        for name in FLAGS:
            check_flag(name, given[name])
        outputs = {"is_top1": given["return_token_accuracy"], "picked_ids": given["return_predicted_tokens"]}
        return CrossEntropy(
            given["reduction"],
            given["ignore_index"],
            given["label_smoothing"],
            given["lse_square_scale"],
            checked_engine_options(given["engine_options"]),
            outputs=[name for name in outputs if outputs[name]],
            token_scaling=given["use_token_scaling"],
        )
