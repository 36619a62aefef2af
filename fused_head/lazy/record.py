"""What lazy logits are in terms of their head, and how each recorded operation changes that."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..engine import Head, LowRankHead, autocast_dtype, through_one_node
from ..engine.chunk_sizes import CHUNK_BYTES, FLOAT32_CHUNK_LOGITS
from ..utils.tracing import has_fixed_shapes

# These read no entry, and change nothing.
METADATA = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "stride", "is_contiguous", "layout"),
    *("dtype", "element_size", "itemsize", "is_floating_point", "is_complex", "device", "get_device", "is_cuda"),
    *("is_cpu", "is_meta", "is_sparse", "is_nested", "requires_grad", "grad_fn", "is_leaf", "base", "hash"),
}


@dataclass(frozen=True)
class LazyOptions:
    label_smoothing: float = 0.0
    z_loss_coef: float = 0.0
    engine_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def changes_loss(self) -> bool:
        return bool(self.label_smoothing or self.z_loss_coef)


class HeadCall:
    """What the logits of one call of a head share. The autograd graph keeps it, so it holds no tensor."""

    def __init__(self, options: LazyOptions, warned: list[str]) -> None:
        self.options, self._warned = options, warned
        self.autocast_dtype: torch.dtype | None = None
        self.is_lazy = self.is_read = self.has_cross_entropy = False
        # Whether someone waits for the gradient of these logits, as a hook does.
        self.is_watched = False
        # The last operation on them that was neither recorded nor answered.
        self.operation = "an autograd function"

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        """Autocast as it was during the call."""
        if autocast_dtype(device) == self.autocast_dtype:
            return nullcontext()
        return torch.autocast(device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None)

    def check_options(self) -> None:
        if self.options.changes_loss and not self.has_cross_entropy:
            raise RuntimeError(
                "The label_smoothing and z_loss_coef of accelerate_model join the cross_entropy or nll_loss that reads "
                "the head's logits, and these logits are trained without reaching one, so the options would have no "
                "effect. Leave them out, and put those terms in the loss itself."
            )

    def warn_of_full_logits(self, shape: torch.Size, device: torch.device) -> None:
        in_chunk = FLOAT32_CHUNK_LOGITS if device.type == "cpu" else CHUNK_BYTES // 2
        if chunk_size := self.options.engine_options.get("chunk_size"):
            in_chunk = chunk_size * shape[-1]
        if math.prod(shape) > in_chunk and self.operation not in self._warned:
            self._warned.append(self.operation)
            warnings.warn(
                f"fused_head formed the full logits, of shape {tuple(shape)}, because of {self.operation}. The result "
                "is right, but takes their memory. docs/transformers.md lists the operations that need none.",
                stacklevel=1,
            )


@dataclass(frozen=True, eq=False)
class Record:
    """The logits are `scale * head(hidden)`, or `cap` times the tanh of that, or a multiple of their log-softmax."""

    call: HeadCall
    hidden: Tensor  # in the logits' shape, but with H last in place of the vocabulary's axis
    head: Head
    low_rank: Tensor | None = None  # under LoRA, `head.down(hidden)` with the call's own dropout
    weight_guard: Any = None  # a `WeightGuard`, unless the weight cannot change before they are read
    scale: float = 1.0
    cap: float | None = None
    logp_factor: float | None = None
    other_changes: tuple[tuple[str, Any], ...] = ()  # to `head` itself, for messages
    axis: int = -1  # the vocabulary's, counted from the end
    vocabulary: int | None = None  # of all the ranks of a sharded head
    is_slice: bool = False  # whether they are only this rank's columns of a sharded head

    @property
    def up(self) -> Tensor | None:
        return self.head.up if isinstance(self.head, LowRankHead) else None

    def with_one_meeting_node(self) -> "Record":
        """Whatever reads these logits, the head's gradients then meet the rows' at one node, as a pipeline needs."""
        rows, parameters = (self.hidden, self.low_rank), (self.head.weight, self.head.bias, self.up)
        hidden, low_rank, weight, bias, up = through_one_node(rows, parameters)
        if hidden is self.hidden and low_rank is self.low_rank:
            return self
        head = replace(self.head, weight=weight, bias=bias, **{} if up is None else {"up": up})
        return replace(self, hidden=hidden, low_rank=low_rank, head=head)

    def scaled_head(self) -> Head:
        return replace(self.head, logit_scale=self.scale * (self.cap or 1), softcap=self.cap)

    def changes(self) -> dict[str, Any]:
        """What has been done to the head's own output."""
        head = self.scaled_head()
        changes = dict(logit_scale=head.logit_scale if head.logit_scale != 1 else None, softcap=head.softcap)
        return {name: value for name, value in (changes | dict(self.other_changes)).items() if value is not None}

    def is_vocabulary(self, dim: Any) -> bool:
        return isinstance(dim, int) and dim in (self.axis, self.axis + self.hidden.dim())

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> "Record":
        low_rank = None if self.low_rank is None else change(self.low_rank)
        return replace(self, hidden=change(self.hidden), low_rank=low_rank)


# The flat logsumexp that an earlier read has found, so that reads of the same rows share a pass.
LOGSUMEXP: WeakKeyDictionary[Record, Tensor] = WeakKeyDictionary()


@torch.compiler.assume_constant_result
def name_of(func: Any) -> str:
    """Of a function, a method or a property. `mul_` and `__imul__` keep a trailing underscore."""
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    if name in ("__imul__", "__itruediv__", "__idiv__", "__iadd__"):
        return f"{name[3:-2]}_"
    if name in ("__float__", "__int__", "__bool__"):
        return "item"
    return name[2:-2] if name.startswith("__") else name.lstrip("_")


def recorded(name: str, record: Record, result: Any, args: Any, kwargs: Any) -> Any:
    """The record of `result`, or a list for several. None if the operation has turned out to be of another kind."""
    rule = RULES[name.rstrip("_")]
    return None if record.axis != -1 and rule in NEED_VOCABULARY_LAST else rule(record, result, *args, **kwargs)


def _same(record: Record, result: Tensor, *_: Any, **__: Any) -> Record | None:
    """A copy, a cast or a move to another GPU."""
    is_float = result.is_floating_point() and result.element_size() > 1
    return record if is_float and result.device.type == record.hidden.device.type else None


def _reshaped(record: Record, result: Tensor, *args: Any, **kwargs: Any) -> Record | None:
    reads_other_bits = "dtype" in kwargs or (len(args) == 1 and isinstance(args[0], torch.dtype))
    if reads_other_bits or result.dim() == 0 or result.shape[:-1].numel() != record.hidden.shape[:-1].numel():
        return None
    return record.with_rows(lambda rows: rows.reshape(*result.shape[:-1], rows.shape[-1])) if result.numel() else None


def _indexed(record: Record, result: Tensor, index: Any) -> Record | None:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or any(_axes_of(part) is None for part in parts):
        return None
    reaches_vocabulary = sum(_axes_of(part) or 0 for part in parts) == record.hidden.dim()
    if reaches_vocabulary or any(part is Ellipsis for part in parts[:-1]):
        columns = parts[-1]
        if not isinstance(columns, slice) or columns.start not in (None, 0) or columns.step not in (None, 1):
            return None
        parts = (*parts[:-1], slice(None))
        if columns.stop is not None and (record := _first_columns(record, result.shape[-1])) is None:  # type: ignore[assignment]
            return None
    return record.with_rows(lambda rows: rows[parts])


def _axes_of(part: Any) -> int | None:
    """How many axes that part of an index takes, or None for a kind that is not recorded."""
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, Tensor):
        return part.dim() if part.dtype in (torch.bool, torch.uint8) else 1
    if isinstance(part, list):
        return 1 if all(isinstance(entry, int) for entry in part) else None
    return 1 if isinstance(part, (int, slice)) and not isinstance(part, bool) else None


def _first_columns(record: Record, count: int) -> Record | None:
    if record.head.group is not None or not count:
        return None
    if count == record.head.weight.shape[0]:
        return record
    if record.logp_factor is not None:
        return None
    return replace(
        record, head=record.head.split(count)[0], other_changes=(*record.other_changes, ("vocab_size", count))
    )


def _along(method: str, place: int, record: Record, result: Any, *args: Any, **kwargs: Any) -> Any:
    """For a method that takes parts of one axis, whose number is its argument at `place`."""
    dim = args[place] if len(args) > place else kwargs.get("dim", 0)
    if not isinstance(dim, int) or record.is_vocabulary(dim):
        return None
    if isinstance(result, Tensor):
        return record.with_rows(lambda rows: getattr(rows, method)(*args, **kwargs))
    hidden = getattr(record.hidden, method)(*args, **kwargs)
    low_rank = [None] * len(hidden) if record.low_rank is None else getattr(record.low_rank, method)(*args, **kwargs)
    parts = [replace(record, hidden=rows, low_rank=low) for rows, low in zip(hidden, low_rank, strict=True)]
    # TRL gathers from a batch's logits, and then takes the logsumexp of each sequence.
    if not torch.compiler.is_dynamo_compiling() and record in LOGSUMEXP:
        logsumexp = getattr(LOGSUMEXP[record].reshape(*record.hidden.shape[:-1], 1), method)(*args, **kwargs)
        LOGSUMEXP.update(zip(parts, map(torch.flatten, logsumexp), strict=True))
    return parts


def _permuted(record: Record, result: Tensor, *order: Any, dims: Any = None) -> Record:
    order = dims or (order if isinstance(order[0], int) else order[0])
    count = result.dim()
    axis = [dim % count for dim in order].index(record.axis + count) - count
    return replace(
        record.with_rows(lambda rows: rows.movedim(-1, record.axis).permute(order).movedim(axis, -1)), axis=axis
    )


def _transposed(record: Record, result: Tensor, dim0: int, dim1: int) -> Record:
    order = list(range(result.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permuted(record, result, order)


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        # Neither a gradient nor, in a graph, a read is to be had.
        is_constant = value.dim() == 0 and type(value) is Tensor and not value.requires_grad
        value = value.item() if is_constant and not has_fixed_shapes(value) else None
    return value if isinstance(value, (int, float)) and -math.inf < value < math.inf else None


def _times(record: Record, result: Tensor, other: Any) -> Record | None:
    if not (factor := _number(other)):
        return None
    if record.logp_factor is not None:
        return replace(record, logp_factor=record.logp_factor * factor)
    if factor < 0:
        return None
    return (
        replace(record, scale=record.scale * factor) if record.cap is None else replace(record, cap=record.cap * factor)
    )


def _divided(record: Record, result: Tensor, other: Any, *, rounding_mode: Any = None) -> Record | None:
    divisor = _number(other)
    return _times(record, result, 1 / divisor) if divisor and rounding_mode is None else None


def _negated(record: Record, result: Tensor) -> Record | None:
    return _times(record, result, -1)


def _capped(record: Record, result: Tensor) -> Record | None:
    return replace(record, cap=1.0) if record.cap is None and record.logp_factor is None else None


def _with_bias(record: Record, result: Tensor, other: Any, *_: Any, alpha: Any = 1) -> Record | None:
    head, is_linear = record.head, record.cap is None and record.logp_factor is None
    if not is_linear or head.group is not None or type(other) not in (Tensor, torch.nn.Parameter):
        return None
    is_vector = other.shape[-1:] == head.weight.shape[:1] and other.numel() == other.shape[-1]
    if not is_vector or result.dim() != record.hidden.dim() or other.is_complex():
        return None
    dtype = torch.promote_types(head.weight.dtype, torch.float32)
    _, other = through_one_node([record.hidden], [other])
    bias = other.flatten().to(head.weight.device, dtype) * (alpha / record.scale)
    head = replace(head, bias=bias if head.bias is None else head.bias + bias)
    return replace(record, head=head, other_changes=(*record.other_changes, ("bias", "added")))


def _log_softmax(record: Record, result: Tensor, dim: Any = None, *_: Any, **__: Any) -> Record | None:
    fits = record.is_vocabulary(dim) and record.logp_factor in (None, 1) and not record.is_slice
    return replace(record, logp_factor=1.0) if fits else None


CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone", "detach", "data")
RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
# For each method that takes parts of one axis, the place of its `dim`.
DIM_PLACES = dict(narrow=0, select=0, index_select=0, unbind=0, chunk=1, split=1, tensor_split=1)
PARTS = {method: partial(_along, method, place) for method, place in DIM_PLACES.items()}
# Each takes the record, the operation's result, and its arguments after the logits.
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(CASTS, _same),
    **dict.fromkeys(RESHAPES, _reshaped),
    **dict.fromkeys(("mul", "rmul", "multiply"), _times),
    **dict.fromkeys(("div", "truediv", "divide", "true_divide"), _divided),
    **dict.fromkeys(("add", "radd"), _with_bias),
    **PARTS,
    "getitem": _indexed,
    "permute": _permuted,
    "transpose": _transposed,
    "neg": _negated,
    "tanh": _capped,
    "log_softmax": _log_softmax,
}
NEED_VOCABULARY_LAST = [_reshaped, _indexed, _with_bias, *PARTS.values()]
IN_PLACE = ("mul_", "div_", "truediv_", "add_", "neg_", "tanh_")
COMMUTATIVE = ("mul", "add")
