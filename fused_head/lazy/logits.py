"""Lazy logits outside a whole graph: each operation is recorded, or answered by the engine, or gets real entries.

The tensor is a `Deferred` one, which is right by itself under any operation. Its `Record` only lets the engine take a
short cut, and is dropped as soon as anything casts doubt on it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..engine import Head
from ..utils.tracing import is_entering_graph
from .deferred import Deferred, Entries, Snapshot, deferring
from .graph_input import GraphInput, as_plain_tensor
from .guard import STALE
from .reads import READS, answer, cross_entropy_with
from .record import COMMUTATIVE, IN_PLACE, METADATA, RULES, HeadCall, Record, name_of, recorded
from .traced import TracedLogits, traced_logits, traced_record

# After one of these, someone may wait for the logits' own gradient.
WATCHES = ("register_hook", "retain_grad", "grad")
# These read the memory without an operator, as `item` does inside `torch.tensor`. The second kind hands it out.
DIRECT_READS = ("repr", "format", "tolist", "reduce_ex", "item")
HANDOUTS = (
    "numpy",
    "array",
    "data_ptr",
    "untyped_storage",
    "storage",
    "typed_storage",
    "dlpack",
    "apply_",
    "cuda_array_interface",
    "share_memory_",
)
SET_DATA = vars(torch._C.TensorBase)["data"].__set__
# The hooks and autograd functions with which FSDP, DeepSpeed and DDP learn that the backward pass has come this far.
# They hand the gradient on as it is, and take None for one.
SHARDING_HOOKS = ("torch.distributed.fsdp.", "deepspeed.runtime.utils")
SHARDING_NODES = ("_DDPSinkBackward", "PreBackwardFunctionForModuleBackward")


class Note(NamedTuple):
    """`record` gives a tensor's values while it has these `entries`.

    If `has_gradient`, it gives the gradient too, while the tensor's `grad_fn` is `node`.
    """

    record: Record
    entries: Entries
    node: Any
    has_gradient: bool


def _in_python(method: str) -> Any:
    return lambda self, other: getattr(self, method)(other)


class LazyLogits(GraphInput):
    # On PyTorch's own, Dynamo in torch 2.13 recurses without end where it should break its graph.
    __iadd__, __isub__, __imul__ = _in_python("add_"), _in_python("sub_"), _in_python("mul_")
    __itruediv__, __ifloordiv__, __imod__ = _in_python("div_"), _in_python("floor_divide_"), _in_python("remainder_")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_entering_graph():
            return intercept(func, args, kwargs or {})
        return as_plain_tensor(func, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._read().clone().requires_grad_(self.requires_grad)


def lazy_logits(record: Record, dtype: torch.dtype) -> Tensor:
    """The output of `record`'s head, in `dtype`."""
    record = record.with_one_meeting_node()
    operands: Any = record.hidden, record.head.weight, record.head.bias, record.low_rank, record.up
    if torch.compiler.is_dynamo_compiling():
        return traced_logits(_linear(dtype, *operands), record)
    with deferring():
        logits = _Linear.apply(record, dtype, *operands)
    with torch._C.DisableTorchFunctionSubclass():
        if record.weight_guard is not None:
            record.weight_guard.expire_at_next_step(record.call, logits._memory.entries)
        return noted(logits, record, has_gradient=True)


def _linear(dtype: torch.dtype, *operands: Tensor | None) -> Tensor:
    hidden, weight, bias, low_rank, up = (None if operand is None else operand.to(dtype) for operand in operands)
    assert hidden is not None and weight is not None
    logits = functional.linear(hidden, weight, bias)
    return logits if low_rank is None or up is None else logits + functional.linear(low_rank, up)


class _Linear(torch.autograd.Function):
    """Its backward pass has work only for a gradient that real logits got, or that the logits' own watchers saw."""

    @staticmethod
    def forward(ctx: Any, record: Record, dtype: torch.dtype, *operands: Any) -> Tensor:
        hidden, weight = operands[:2]
        layout = torch.empty(*hidden.shape[:-1], weight.shape[0], dtype=dtype, device="meta")

        def compute() -> Tensor:
            if record.weight_guard is not None and not record.weight_guard.holds():
                raise RuntimeError(STALE)
            record.call.is_read = True
            record.call.warn_of_full_logits(layout.shape, hidden.device)
            return _linear(dtype, *operands)

        ctx.call, ctx.group = record.call, record.head.group
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, *operands[3:])
        return LazyLogits.of(compute, layout, hidden.device)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.check_options()
        if grad_output is None:
            return (None,) * 7
        hidden, weight, low_rank, up = ctx.saved_tensors
        flat, needed = grad_output.reshape(-1, grad_output.shape[-1]), ctx.needs_input_grad[2:]

        def of_rows(matrix: Tensor) -> Tensor:
            return grad_output @ matrix.to(flat.dtype)

        def of_matrix(rows: Tensor) -> Tensor:
            return flat.T @ rows.reshape(-1, rows.shape[-1]).to(flat.dtype)

        d_hidden = of_rows(weight) if needed[0] else None
        if d_hidden is not None and ctx.group is not None:
            dist.all_reduce(d_hidden, group=ctx.group)
        d_weight, d_bias = of_matrix(hidden) if needed[1] else None, flat.sum(0) if needed[2] else None
        d_low_rank, d_up = of_rows(up) if needed[3] else None, of_matrix(low_rank) if needed[4] else None
        return None, None, d_hidden, d_weight, d_bias, d_low_rank, d_up


@torch.compiler.disable
def intercept(func: Any, args: Any, kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return _intercept(func, args, kwargs)


def _intercept(func: Any, args: Any, kwargs: Any) -> Any:
    name = name_of(func)
    if name in METADATA:
        return func(*args, **kwargs)
    if func == SET_DATA and isinstance(args[0], Deferred):
        func(*args)
        vars(args[0]).pop("_note", None)
        return args[0]._share_memory_of(args[1])
    operands = args[::-1] if name in COMMUTATIVE and len(args) == 2 and not hasattr(args[0], "_note") else args
    if not args and "input" in kwargs:
        return _intercept(func, (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"})
    record = record_of(operands[0]) if operands else None
    result = None if record is None or name not in READS else _answered(func, name, record, args[0], args[1:], kwargs)
    if result is not None:
        return result
    is_recordable = (name in RULES or name in IN_PLACE) and "out" not in kwargs
    if record is not None and is_recordable and not (operands is not args and kwargs):
        return _recording(partial(func, *args, **kwargs), name, record, operands[0], operands[1:], kwargs)
    for operand in tree_leaves((args, kwargs)):
        if (note := getattr(operand, "_note", None)) is not None:
            if name not in WATCHES:
                note.record.call.operation = name
            elif not (name == "register_hook" and _is_sharding_hook(args[1])):
                note.record.call.is_watched = True
    if (name in DIRECT_READS or name in HANDOUTS) and isinstance(logits := args[0], Deferred):
        real = logits._read_to_edit() if name in HANDOUTS else logits._read()
        return func(real.requires_grad_(logits.requires_grad), *args[1:], **kwargs)
    return func(*args, **kwargs)


def _recording(run: Callable[[], Any], name: str, record: Record, logits: Tensor, args: Any, kwargs: Any) -> Any:
    # An autograd function's forward has no gradient, but FSDP's and DDP's put the same one on their copy.
    has_gradient = has_recorded_gradient(logits) and (torch.is_grad_enabled() or name in ("clone", "detach"))
    earlier, record.call.operation = record.call.operation, name
    with deferring():
        result = run()
    if (result is logits and name not in IN_PLACE) or not isinstance(result, (Tensor, tuple, list)):
        records = []
    else:
        # The rows' indices are no part of what a checkpoint expects to be saved.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            records = recorded(name, record, result, args, kwargs)
        if records is None:
            if isinstance(result, Deferred) and result.device != logits.device:
                # They are being put away, and must outlast the weight.
                result._read()
            return result
    for tensor, its_record in zip(tree_leaves(result), tree_leaves(records), strict=False):
        noted(tensor, its_record, has_gradient)
    record.call.operation = earlier
    return result


def noted(logits: Any, record: Record, has_gradient: bool) -> Tensor:
    if isinstance(local := _local(logits), Deferred):
        if local is not logits:
            from .sharded import ShardedLogits

            logits.__class__ = ShardedLogits
        logits._note = Note(record, local._memory.entries, logits.grad_fn, has_gradient)
    return logits


def _local(logits: Any) -> Any:
    """A DTensor's part on this rank, or else the tensor itself."""
    return getattr(logits, "_local_tensor", logits)


def record_of(logits: Any) -> Record | None:
    """None unless they are lazy logits, and nothing has edited them."""
    note = getattr(logits, "_note", None)
    return note.record if note is not None and note.entries is _local(logits)._memory.entries else None


def has_recorded_gradient(logits: Any) -> bool:
    note, node = logits._note, logits.grad_fn
    if node is not None and node is not note.node and type(node).__name__ in SHARDING_NODES:
        node.set_materialize_grads(False)
        return note.has_gradient
    return note.has_gradient and node is not None and node is note.node


def _is_sharding_hook(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(SHARDING_HOOKS)


def _answered(func: Any, name: str, record: Record, logits: Any, args: Any, kwargs: Any) -> Any:
    needs_grad = torch.is_grad_enabled() and logits.requires_grad and name != "argmax"
    is_sharded = _local(logits) is not logits
    if needs_grad and (not has_recorded_gradient(logits) or (is_sharded and record.call.is_watched)):
        record.call.operation = "an autograd function"
        return None
    if any(isinstance(operand, Deferred) for operand in (*args, *kwargs.values())):
        return None
    if record.weight_guard is not None and not record.weight_guard.holds():
        return None
    with torch.set_grad_enabled(needs_grad):
        result = (
            logits._answer(name, record, args, kwargs) if is_sharded else answer(name, record, logits, args, kwargs)
        )
    if not (isinstance(result, Tensor) and result.requires_grad):
        return result
    if record.call.options.changes_loss and name in ("cross_entropy", "nll_loss"):
        can_repeat = record.logp_factor is None or not record.call.options.z_loss_coef
        func = partial(cross_entropy_with, record.call.options) if can_repeat else None
    on_real = None if is_sharded or func is None else partial(_gradient_of_real, func, Snapshot(logits), args, kwargs)
    return _TiedToLogits.apply(record.call, on_real, logits, result)[0]


def _gradient_of_real(func: Any, snapshot: Snapshot, args: Any, kwargs: Any, grad_output: Tensor) -> Tensor:
    logits = snapshot.read().requires_grad_()
    # Autocast may have widened the logits for the forward pass.
    dtype = torch.promote_types(logits.dtype, grad_output.dtype)
    with torch.enable_grad():
        return torch.autograd.grad(func(logits.to(dtype), *args, **kwargs), logits, grad_output.to(dtype))[0]


class _TiedToLogits(torch.autograd.Function):
    """Joins the engine's results to the logits' node, so that the backward pass comes by the hooks of FSDP there.

    If someone watches the logits, whether before the read or after it, the gradient goes to them and not to the engine.
    """

    @staticmethod
    def forward(ctx: Any, call: HeadCall, on_real: Any, logits: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.on_real = call, on_real
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("fused_head has no second derivative; call the model with skip_logits=False.")
        on_real = ctx.on_real
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.on_real = None
        if not ctx.call.is_watched or grad_outputs[0] is None:
            return None, None, None, *grad_outputs
        if on_real is None:
            raise RuntimeError(
                "Something waits for the gradient of logits that the loss did not form, and that cannot be formed now; "
                "call the model with skip_logits=False."
            )
        ctx.call.operation = "a hook, retain_grad or torch.autograd.grad on them"
        return None, None, on_real(grad_outputs[0]), None


def run_on_logits(logits: Any, score: Callable[[Tensor, Head], Any]) -> tuple[Any, Record | None]:
    """`score(hidden, head)`, for the hidden states and the head that give `logits`, and their record.

    Both are None if `logits` are not just those of a head.
    """
    if isinstance(logits, TracedLogits):
        record, is_tied = traced_record(logits), False
    else:
        with torch._C.DisableTorchFunctionSubclass():
            record = record_of(logits)
            is_tied = torch.is_grad_enabled() and logits.requires_grad
            if record is not None and is_tied and (record.call.is_watched or not has_recorded_gradient(logits)):
                record.call.operation, record = "a backward hook or an autograd function", None
    if record is None or record.axis != -1 or record.logp_factor is not None:
        return None, None
    if record.weight_guard is not None and not record.weight_guard.holds():
        return None, None
    record.call.is_read = record.call.has_cross_entropy = True
    with (
        record.call.autocast(record.hidden.device),
        torch.set_grad_enabled(torch.is_grad_enabled() and logits.requires_grad),
    ):
        result = score(record.hidden, record.scaled_head())
    if not is_tied:
        return result, record
    leaves, structure = tree_flatten(result)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
    tied = _TiedToLogits.apply(record.call, None, logits, *(leaves[place] for place in places)) if places else ()
    for place, leaf in zip(places, tied, strict=True):
        leaves[place] = leaf
    return tree_unflatten(leaves, structure), record
