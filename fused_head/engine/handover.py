"""How our gradients reach the hidden states and the head: through a node for each, joined by one of autograd's own.

A zero-bubble pipeline schedule runs one backward pass for the inputs. For the weights it starts another, at the node
where the two meet. On torch 2.10 and 2.11, that node must have a single output and may not be a Python function. Here
it is a sum of two empty tensors, and the head's gradients wait behind it for whichever pass wants them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .problem import Inputs


class Handover(NamedTuple):
    hidden: list[Tensor | None]
    head: list[Tensor | None]
    empty: Tensor

    def send(self, d_hidden: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None) -> Tensor:
        """Returns the gradient of the link."""
        self.hidden[:], self.head[:] = [d_hidden], [d_weight, d_bias]
        return self.empty


def link_to(inputs: Inputs) -> tuple[Tensor, Handover]:
    """An autograd function takes the first in place of the leaves, and sends their gradients through the second."""
    handover = Handover([], [], inputs.logit_multiplier.new_empty(0))
    hidden = _Receiver.apply(handover.hidden, (handover.empty,), inputs.hidden)
    return hidden + _Receiver.apply(handover.head, (handover.empty,), inputs.weight, inputs.bias), handover


class _Receiver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], empty: tuple[Tensor], *leaves: Tensor | None) -> Tensor:
        ctx.gradients = gradients
        return empty[0].detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = None, None, *ctx.gradients
        ctx.gradients.clear()
        return gradients
