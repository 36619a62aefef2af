"""What the compiler is doing, and whether a call may wait for the device."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._dynamo.comptime import ComptimeContext, comptime

Value = TypeVar("Value")
_tracing = threading.local()


def has_fixed_shapes(like: object) -> bool:
    """True under `torch.compile(fullgraph=True)` and while a CUDA graph is captured, where no value can be read.

    Any other compiled program breaks its graph round the call, which then skips masked tokens and predicts as usual.
    """
    if torch.compiler.is_dynamo_compiling():
        comptime(_note_graph_breaks)
        return _forbids_graph_breaks()
    return isinstance(like, torch.Tensor) and like.is_cuda and torch.cuda.is_current_stream_capturing()


def is_entering_graph() -> bool:
    """Whether the compiler is looking at a tensor, and not the program."""
    if torch.compiler.is_dynamo_compiling():
        return has_fixed_shapes(None)
    return torch._guards.TracingContext.try_get() is not None


def tracer_of(context: ComptimeContext) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _note_graph_breaks(context: ComptimeContext) -> None:
    """Dynamo has no public way to ask this, and drops what a `comptime` function returns."""
    tracer = tracer_of(context)
    _tracing.forbids_graph_breaks = bool(tracer.output.root_tx.one_graph or tracer.error_on_graph_break)


@torch.compiler.assume_constant_result
def _forbids_graph_breaks() -> bool:
    return _tracing.forbids_graph_breaks


def once_for_graph(function: Callable[[Any], Value], module: Any) -> Value:
    """`function(module)`. Dynamo runs it once, on the real module, and takes the result for a constant."""
    if not torch.compiler.is_dynamo_compiling():
        return function(module)
    comptime(_note_result)
    return _noted_result()


def _note_result(context: ComptimeContext) -> None:
    """Before torch 2.13, `assume_constant_result` takes no module."""
    variables = tracer_of(context).symbolic_locals
    _tracing.result = variables["function"].get_function()(variables["module"].realize().value)


@torch.compiler.assume_constant_result
def _noted_result() -> Any:
    return _tracing.result


def untraceable(what: str, remedy: str = "Compile without fullgraph, or run it outside the graph") -> ValueError:
    return ValueError(f"fused_head cannot run {what} under fullgraph=True or in a CUDA graph. {remedy}.")
