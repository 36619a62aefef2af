"""Whether a call may wait for the device."""

import torch


def has_fixed_shapes(like: object) -> bool:
    """True under `torch.compile(fullgraph=True)` and while a CUDA graph is captured, where no value can be read.

    Any other compiled program breaks its graph round the call, which then skips masked tokens and predicts as usual.
    """
    if torch.compiler.is_dynamo_compiling():
        return forbids_graph_breaks()
    return isinstance(like, torch.Tensor) and like.is_cuda and torch.cuda.is_current_stream_capturing()


@torch.compiler.assume_constant_result
def forbids_graph_breaks() -> bool:
    """Only while Dynamo traces. It has no public way to ask this."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


def untraceable(what: str, remedy: str = "Compile without fullgraph, or run it outside the graph") -> ValueError:
    return ValueError(f"fused_head cannot run {what} under fullgraph=True or in a CUDA graph. {remedy}.")
