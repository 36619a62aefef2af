"""Lazy logits under `torch.compile(fullgraph=True)`.

The graph computes the real logits, and the compiler drops that work unless something reads them. So the record only has
to let the engine answer, and to keep logits that it has answered for out of the graph's outputs.
"""

from dataclasses import replace
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime
from torch.utils._pytree import tree_leaves, tree_map_only

from ..utils.tracing import is_entering_graph, tracer_of
from .guard import WeightGuard
from .reads import READS, answer
from .record import COMMUTATIVE, IN_PLACE, METADATA, RULES, HeadCall, LazyOptions, Record, name_of, recorded

_RETURNED = HeadCall(LazyOptions(), warned=[])
_RETURNED.operation = "fullgraph=True, where the graph returns them and takes no loss from them"


class TracedLogits(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if _binds_method(func):
            return lambda *others, **keywords: _intercept(name, name, (*args, *others), keywords)
        if name in METADATA:
            return on_real(func, args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            return _intercept(func, name, args, kwargs)
        if args and isinstance(args[0], cls):
            _RETURNED.warn_of_full_logits(args[0].shape, args[0].device)
        return on_real(func, args, kwargs)


def _intercept(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    is_swapped = name in COMMUTATIVE and len(args) == 2 and not isinstance(args[0], TracedLogits) and not kwargs
    operands: Any = args[::-1] if is_swapped else args or (None,)
    logits, others = operands[0], operands[1:]
    record = traced_record(logits) if isinstance(logits, TracedLogits) and "out" not in kwargs else None
    if record is not None and name in READS:
        with torch.set_grad_enabled(torch.is_grad_enabled() and logits.requires_grad):
            result = answer(name, record, logits, others, kwargs)
        if result is not None:
            return result
    lazy_operands = [operand for operand in tree_leaves((args, kwargs)) if isinstance(operand, TracedLogits)]
    result, records = on_real(func, args, kwargs), None
    if record is not None and (name in RULES or name in IN_PLACE):
        records = recorded(name, record, result, others, kwargs)
    if records is None or name in IN_PLACE:
        # It may have edited them, or given out a view.
        for operand in lazy_operands:
            _forget_relatives(operand)
    if records is None:
        if record is not None:
            record.call.operation = name
        return result
    if isinstance(records, list):
        return tuple(traced_logits(part, its_record) for part, its_record in zip(result, records, strict=True))
    return _noted(logits, records) if name in IN_PLACE or result is logits else traced_logits(result, records)


def on_real(func: Any, args: Any, kwargs: Any) -> Any:
    """As on plain tensors. `func` may be the name of a method."""
    if isinstance(func, str):
        with torch._C.DisableTorchFunctionSubclass():
            return getattr(args[0], func)(*args[1:], **kwargs)
    if torch.compiler.is_dynamo_compiling() and _binds_method(func):
        return lambda *others, **keywords: on_real(name_of(func), (*args, *others), keywords)
    with torch._C.DisableTorchFunctionSubclass():
        if torch.compiler.is_dynamo_compiling() and _is_operator_in_python(func):
            args = tree_map_only(Tensor, lambda operand: operand.view_as(operand), args)
        return func(*args, **kwargs)


@torch.compiler.assume_constant_result
def _binds_method(func: Any) -> bool:
    """Dynamo hands us the lookup of a method that is written in Python, and not its call."""
    return func.__name__ == "__get__" and isfunction(func.__self__)


@torch.compiler.assume_constant_result
def _is_operator_in_python(func: Any) -> bool:
    """Such as `**`, which Dynamo cannot follow on a subclass."""
    return isfunction(func) and func.__qualname__.startswith(("Tensor.__", "TensorBase."))


def traced_logits(real: Tensor, record: Record) -> Tensor:
    return _noted(real.as_subclass(TracedLogits), record)


# The records are kept beside the trace, by node of the graph. As attributes they would leave with the logits through
# someone's autograd function, and Dynamo would then drop the gradient of the head's weight. The functions below read
# their own local variables while Dynamo traces them.


def _noted(logits: Tensor, record: Record) -> Tensor:
    note, call = (record, torch.is_grad_enabled()), record.call  # noqa: F841
    comptime(_keep_note)
    return logits


def traced_record(logits: Tensor) -> Record | None:
    note: Any = (None, False)
    comptime(_find_note)
    record, has_gradient = note
    return record if has_gradient or not torch.is_grad_enabled() else None


def _forget_relatives(logits: Tensor) -> None:
    comptime(_drop_notes)


def _is_in_subgraph() -> bool:
    """As in an autograd function or a checkpoint."""
    yes, answer = True, False  # noqa: F841
    comptime(_find_subgraph)
    return answer


def _notes(context: ComptimeContext) -> tuple[dict[Any, Any], Any, dict[str, Any]]:
    """Those of the trace, the node of the variable `logits`, and all the local variables."""
    tracer = tracer_of(context)
    notes = vars(tracer.output).setdefault("fused_head_notes", {})
    return notes, tracer.symbolic_locals["logits"].as_proxy().node, tracer.symbolic_locals


def _edits(node: Any) -> int:
    """It grows with each edit, and with each `.data`. On torch 2.16, some never reach `__torch_function__`."""
    logits, get_data = node.meta["example_value"], torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
    aliases = [alias.meta["example_value"] for alias in node.graph.find_nodes(op="call_function", target=get_data)]
    return logits._version + sum(alias.untyped_storage() is logits.untyped_storage() for alias in aliases)


def _keep_note(context: ComptimeContext) -> None:
    notes, node, variables = _notes(context)
    notes[node] = variables["note"], variables["call"], _edits(node)


def _find_note(context: ComptimeContext) -> None:
    notes, node, variables = _notes(context)
    if node in notes and node.graph is tracer_of(context).output.graph and notes[node][2] == _edits(node):
        variables["note"] = notes[node][0]


def _drop_notes(context: ComptimeContext) -> None:
    notes, node, _ = _notes(context)
    for relative in [noted for noted in notes if node in notes and notes[noted][1] is notes[node][1]]:
        del notes[relative]


def _find_subgraph(context: ComptimeContext) -> None:
    tracer = tracer_of(context)
    if not tracer.output.is_root_tracer():
        tracer.symbolic_locals["answer"] = tracer.symbolic_locals["yes"]


def without_formed_logits(output: Any) -> Any:
    """A model's output, with stand-ins for the logits that the engine has read."""
    return tree_map_only(TracedLogits, _stand_in, output) if torch.compiler.is_dynamo_compiling() else output


def _stand_in(logits: TracedLogits) -> Tensor:
    record = traced_record(logits)
    if record is not None and not record.call.has_cross_entropy and record.call.options.changes_loss:
        raise ValueError(
            "Under fullgraph=True, the label_smoothing and z_loss_coef of accelerate_model need the cross-entropy "
            "inside the model's forward; pass labels, or compile without fullgraph."
        )
    if record is None or not record.call.is_read or record.axis != -1 or record.logp_factor is not None:
        return logits
    stand_in: Any = torch.zeros((), dtype=logits.dtype, device=logits.device).expand(logits.shape)
    stand_in = stand_in.as_subclass(UnformedLogits)
    stand_in.record = replace(record, weight_guard=WeightGuard(record.head.weight, None))
    stand_in.has_gradient, stand_in.logits = logits.requires_grad, None
    return stand_in


class UnformedLogits(Tensor):
    """It has the logits' shape and no memory, and makes lazy logits of its record when it is first used."""

    record: Record
    has_gradient: bool
    logits: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in METADATA and name_of(func) not in ("requires_grad", "grad_fn", "stride", "is_contiguous"):
            return on_real(func, args, kwargs or {})
        args, kwargs = tree_map_only(UnformedLogits, _lazy_again, (args, kwargs or {}))
        return func(*args, **kwargs)


def _lazy_again(stand_in: UnformedLogits) -> Tensor:
    from .logits import lazy_logits

    record = stand_in.record
    if not torch.compiler.is_dynamo_compiling() and is_entering_graph():
        raise RuntimeError(
            "A compiled function cannot take the logits that a whole graph returns beside its loss, since they have no "
            "memory. Pass it logits.clone(), or call the model with skip_logits=False."
        )
    if stand_in.has_gradient and _is_in_autograd_function():
        raise RuntimeError(
            "An autograd function cannot take the logits that a whole graph returns beside its loss, since they would "
            "get no gradient. Call the model with skip_logits=False, or compile it without fullgraph."
        )
    if stand_in.logits is None:
        with torch.set_grad_enabled(stand_in.has_gradient):
            logits = lazy_logits(replace(record, scale=1.0, cap=None), stand_in.dtype)
            logits = logits if record.scale == 1 else logits * record.scale
            stand_in.logits = logits if record.cap is None else logits.tanh() * record.cap
    return stand_in.logits


def _is_in_autograd_function() -> bool:
    """Its forward turns off forward-mode gradients too, which `no_grad` does not."""
    if torch.compiler.is_dynamo_compiling():
        return _is_in_subgraph()
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
