"""Where the gradients of the hidden states and the head meet, as PyTorch's zero-bubble pipeline schedules need it.

Such a schedule runs one backward pass for the inputs. For the weights it starts another, at the nodes where the two
meet. On torch 2.10 and 2.11, such a node must have a single output and may not be a Python function. On any torch, a
gradient counts twice if two parameters share some of those nodes and not others. So here there is just one, a sum of
two empty tensors, and the head's gradients wait behind it for whichever pass wants them.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Waiting = list[Tensor | None]


def through_one_node(rows: Sequence[Tensor | None], parameters: Sequence[Tensor | None]) -> list[Any]:
    """The same tensors. However they are used afterwards, their gradients meet at one node."""
    tensors = [*rows, *parameters]
    if not _may_be_pipelined():
        return tensors
    sides = [[tensor for tensor in side if tensor is not None and tensor.requires_grad] for side in (rows, parameters)]
    if not (all(sides) and torch.is_grad_enabled()):
        return tensors
    waiting: tuple[Waiting, Waiting] = [], []
    link = _Receiver.apply(waiting[0], *sides[0]) + _Receiver.apply(waiting[1], *sides[1])
    linked = iter(_Sender.apply(link, waiting, sides))
    return [next(linked) if tensor is not None and tensor.requires_grad else tensor for tensor in tensors]


def _may_be_pipelined() -> bool:
    """Nothing else needs these nodes, and a short call would feel their time."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return "torch.distributed.pipelining" in sys.modules and dist.is_initialized()


class _Receiver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, waiting: Waiting, *leaves: Tensor) -> Tensor:
        ctx.waiting = waiting
        return leaves[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = None, *ctx.waiting
        ctx.waiting.clear()
        return gradients


class _Sender(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, waiting: tuple[Waiting, Waiting], sides: list[list[Tensor]]
    ) -> tuple[Tensor, ...]:
        ctx.waiting, ctx.row_count, ctx.empty = waiting, len(sides[0]), link.detach()
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for side in sides for tensor in side)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.waiting[0][:], ctx.waiting[1][:] = gradients[: ctx.row_count], gradients[ctx.row_count :]
        return ctx.empty, None, None
