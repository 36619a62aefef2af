"""All that a backward pass reads goes through autograd's saved tensors, so that it is checked, offloaded and freed."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor

from ..utils.tuples import map_tensors


def tensors_of(*trees: Any) -> list[Tensor]:
    """In order. Each tree is a tensor, None, or a named tuple of trees."""
    tensors: list[Tensor] = []
    for tree in trees:
        map_tensors(tensors.append, tree)
    return tensors


def with_tensors(tensors: Iterable[Tensor], *trees: Any) -> list[Any]:
    """`trees` with their leaves replaced, in order."""
    remaining = iter(tensors)
    return [map_tensors(lambda _: next(remaining), tree) for tree in trees]


def save(ctx: Any, *trees: Any) -> None:
    tensors: list[Tensor] = []

    def taken(tensor: Tensor) -> bool:
        # Autograd could not tell if a tensor that was made in inference mode changed later.
        tensors.append(tensor.clone() if tensor.is_inference() else tensor)
        return True

    ctx.trees = [map_tensors(taken, tree) for tree in trees]
    ctx.save_for_backward(*tensors)


def load(ctx: Any) -> list[Any]:
    """What `save` was given. Unless the graph is retained, the caller then holds the only references."""
    trees = with_tensors(ctx.saved_tensors, *ctx.trees)
    ctx.maybe_clear_saved_tensors()
    return trees


def unversioned(tensor: Tensor) -> Tensor:
    """The same memory, whose changes autograd does not see."""
    return tensor.data


def watch(tree: Any) -> Callable[[], bool]:
    """A way to ask if any tensor of `tree` has been changed in place since. It keeps none of their memory alive."""
    counters = [tensor.detach() for tensor in tensors_of(tree) if not tensor.is_inference()]
    for counter in counters:
        counter.data = counter.new_empty(0)
    versions = [counter._version for counter in counters]
    return lambda: versions != [counter._version for counter in counters]


def check_backward(*grad_outputs: Tensor | None) -> None:
    # `once_differentiable` would let a gradient penalty pass as a constant, so refuse to build the graph at all.
    if torch.is_grad_enabled():
        raise RuntimeError("fused_head has no second derivative; call backward or grad without create_graph=True.")
    if any(grad is not None and (is_legacy_batchedtensor(grad) or is_batchedtensor(grad)) for grad in grad_outputs):
        raise RuntimeError(
            "fused_head takes no batch of gradients, as is_grads_batched=True, vectorize=True and vmap send; call "
            "torch.autograd.grad once for each, with retain_graph=True."
        )
