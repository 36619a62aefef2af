"""Finding the module that holds a head's weight, and making sure that its forward is that weight's linear map."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ... import Head
from ...hooks import LowRankHead, read_module, saved_copy
from ...utils.ranks import is_distributed
from .logits import Unreproducible, trained_inputs


def innermost(module: nn.Module) -> nn.Module:
    """The head inside FSDP1's wrapper and peft's `modules_to_save`."""
    inner = module._modules.get("_fsdp_wrapped_module") or saved_copy(module)
    return module if inner is None else innermost(inner)


def local_problem(module: Any, hidden: Any) -> tuple[Tensor, Head]:
    """Plain tensors from a head's input and parameters. Inside its forward, only tensor parallelism leaves DTensors."""
    weight: Any = getattr(module, "weight", None)
    if type(module).forward is not nn.Linear.forward or not is_distributed(weight):
        try:
            return hidden, read_module(module)
        except (TypeError, ValueError) as error:
            raise Unreproducible(str(error).rstrip(".")) from error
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


def is_patched(forward: Any) -> bool:
    """Whether a head's forward was replaced, on the module or on its class."""
    homes = {getattr(each, "__globals__", {}).get("__name__") for each in (forward, nn.Linear.forward)}
    return not homes <= {"torch.nn.modules.linear", "peft.tuners.lora.layer"}


def check_forward(module: nn.Module, forward: Any, hidden: Tensor, head: Head) -> None:
    """Refuse a `forward` that does not compute `head`, or that trains other parameters."""
    if head.group is not None:
        raise Unreproducible("the forward of its tensor-parallel head was replaced; restore it")
    noise = torch.randn(1, 4, hidden.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu").to(hidden)
    with evaluating(module):
        theirs, ours = forward(noise), nn.functional.linear(noise.to(head.weight.dtype), head.weight, head.bias)
        if isinstance(head, LowRankHead):
            ours = ours + head.down(noise[0]) @ head.up.T
    rounding = 2 * max(torch.finfo(each.dtype).eps for each in (theirs, ours)) + 1e-5
    if (
        theirs.shape != ours.shape
        or (theirs - ours).abs().max() > rounding * ours.abs().max()
        or trained_inputs(theirs) != trained_inputs(ours)
    ):
        raise Unreproducible(
            "the forward of its head is not the linear map of that head's weight; undo what has patched it"
        )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
