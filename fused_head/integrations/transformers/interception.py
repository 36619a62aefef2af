"""Running our work in place of a head's forward, and so inside the hooks that gather and shard its weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...engine import Head
from ...engine.ranks import is_distributed
from ...heads import read_module


def _slot(module: nn.Module) -> str:
    # accelerate loads an offloaded weight in a forward of its own, which calls this one.
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def has_own_forward(module: nn.Module) -> bool:
    """Whether something has replaced the forward of `module`'s class."""
    return getattr(getattr(module, _slot(module)), "__func__", None) is not type(module).forward


@contextmanager
def instead_of_forward(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[Callable[..., Any]]:
    """Gives the forward that it hides."""
    slot = _slot(module)
    own, hidden = vars(module).get(slot), getattr(module, slot)
    setattr(module, slot, forward)
    try:
        yield hidden
    finally:
        if own is None:
            delattr(module, slot)
        else:
            setattr(module, slot, own)


def local_problem(module: Any, hidden: Any) -> tuple[Tensor, Head]:
    """Plain tensors from a head's input and parameters. Inside its forward, only tensor parallelism leaves DTensors."""
    weight: Any = getattr(module, "weight", None)
    if type(module).forward is not nn.Linear.forward or not is_distributed(weight):
        return hidden, read_module(module)
    mesh = weight.device_mesh
    if mesh.ndim != 1 or not weight.placements[0].is_shard(0):
        raise ValueError(
            f"The head's weight is placed as {weight.placements}; shard it over the vocabulary alone, as "
            "ColwiseParallel does."
        )
    if is_distributed(hidden):
        # The engine adds the ranks' parts of dX, so its gradient is replicated too.
        hidden = hidden.full_tensor()
    bias = None if module.bias is None else module.bias.to_local()
    return hidden, Head(weight.to_local(), bias=bias, group=mesh.get_group())


def run_in_head(module: Any, forward: Callable[[], Any], work: Callable[[Tensor, Head], Any]) -> tuple[Any, Any]:
    """The result of `work` on the head's input, and that of the model's `forward`, whose logits have no positions."""
    results: list[Any] = []
    widths: list[int] = []

    @torch.compiler.disable
    def inside(hidden: Tensor) -> Tensor:
        result = work(*local_problem(module, hidden))
        logits, result = _tied(_no_logits(module, hidden), result)
        results.append(result)
        widths.append(logits.shape[-1])
        return logits

    @torch.compiler.disable
    def after_hooks(_module: nn.Module, _inputs: Any, logits: Tensor) -> None:
        if logits.shape[-1] > widths[-1]:
            raise ValueError("The head holds a slice of the vocabulary that is no DTensor; pass Head(slice, group=).")
        results[-1] = _tied(logits, results[-1])[1]

    with instead_of_forward(module, inside), module.register_forward_hook(after_hooks):
        rest = forward()
    if len(results) != 1:
        raise RuntimeError(f"The model called its head {len(results)} times; head_fn needs exactly one call.")
    return results[0], rest


def _no_logits(module: Any, hidden: Any) -> Tensor:
    shape = torch.Size((*hidden.shape[:-2], 0, module.weight.shape[0]))
    if not is_distributed(hidden):
        return hidden.new_empty(shape)
    from torch.distributed.tensor import DTensor, Shard

    local = hidden.to_local().new_empty(*shape[:-1], len(module.weight.to_local()))
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, hidden.device_mesh, [Shard(len(shape) - 1)], shape=shape, stride=stride)


def _tied(logits: Tensor, result: Any) -> tuple[Tensor, Any]:
    """Pass the logits and the result through one node of the graph.

    FSDP gathers a weight for the backward pass when the gradient of the module's output arrives. With one such node on
    each side of its hooks, that happens before the result's gradient goes on, and the hooks only ever see logits.
    """
    leaves, structure = tree_flatten(result)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if places:
        logits, *tied = _Tie.apply(logits, *(leaves[place] for place in places))
        for place, leaf in zip(places, tied, strict=True):
            leaves[place] = leaf
    return logits, tree_unflatten(leaves, structure)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.zeros = torch.zeros_like(logits)
        ctx.set_materialize_grads(False)
        return tuple(each.clone() for each in (logits, *tensors))

    @staticmethod
    def backward(ctx: Any, _: Tensor | None, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        return ctx.zeros, *slopes
