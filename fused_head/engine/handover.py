"""How our gradients reach the hidden states and the head: through a node for each, joined by one of autograd's own.

A zero-bubble pipeline schedule runs one backward pass for the inputs. For the weights it starts another, at the node
where the two meet. On torch 2.10 and 2.11, that node must have a single output and may not be a Python function. Here
it is a sum of two empty tensors, and the head's gradients wait behind it for whichever pass wants them.
"""

import sys
from collections.abc import Sequence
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
    return _link([inputs.hidden], [inputs.weight, inputs.bias], inputs.logit_multiplier.new_empty(0))


def _link(rows: Sequence[Tensor | None], parameters: Sequence[Tensor | None], empty: Tensor) -> tuple[Tensor, Handover]:
    handover = Handover([], [], empty)
    of_rows = _Receiver.apply(handover.hidden, (empty,), *rows)
    return of_rows + _Receiver.apply(handover.head, (empty,), *parameters), handover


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


def through_one_node(rows: Sequence[Tensor | None], parameters: Sequence[Tensor | None]) -> list[Any]:
    """The same tensors, which meet at that one node however they are used afterwards.

    A schedule counts a gradient twice if two parameters meet the rows at some of the same nodes, and not at others.
    """
    tensors = [*rows, *parameters]
    # Only PyTorch's schedules need this, and a short call would feel its time.
    if torch.compiler.is_dynamo_compiling() or "torch.distributed.pipelining" not in sys.modules:
        return tensors
    sides = [[tensor for tensor in side if tensor is not None and tensor.requires_grad] for side in (rows, parameters)]
    if not (all(sides) and torch.is_grad_enabled()):
        return tensors
    link, handover = _link(sides[0], sides[1], sides[0][0].new_empty(0))
    linked = iter(_Sender.apply(link, handover, sides))
    return [next(linked) if tensor is not None and tensor.requires_grad else tensor for tensor in tensors]


class _Sender(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, handover: Handover, sides: list[list[Tensor]]) -> tuple[Tensor, ...]:
        ctx.handover, ctx.row_count = handover, len(sides[0])
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for side in sides for tensor in side)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.handover.hidden[:], ctx.handover.head[:] = gradients[: ctx.row_count], gradients[ctx.row_count :]
        return ctx.handover.empty, None, None
