"""A tensor whose entries are computed when they are first read.

This works below autograd. So autograd builds the graph that it would build for a plain tensor, and views, edits in
place, hooks and autograd functions need nothing from us but the right entries.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
# The operators that `deferring` puts off. A view is always put off, since it reads nothing.
COPIES = {aten._to_copy, aten.clone, aten.index, aten.index_select, aten._log_softmax}
ARITHMETIC = {aten.mul, aten.div, aten.add, aten.neg, aten.tanh}
EDITS = {aten.mul_, aten.div_, aten.add_, aten.neg_, aten.tanh_}

_thread = threading.local()


@contextmanager
def deferring() -> Iterator[None]:
    """No work is done in here, so a mode that counts operators or memory is shown none."""
    _thread.defers = True
    try:
        with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
            yield
    finally:
        _thread.defers = False


class Entries:
    """What a block of memory holds at one time. `compute` gives it, laid out as the meta tensor `layout` is."""

    def __init__(self, compute: Callable[[], Tensor] | None, layout: Tensor, storage: Any = None) -> None:
        self._compute, self.layout, self._storage = compute, layout, storage
        self.snapshots: WeakSet[Snapshot] = WeakSet()

    def storage(self) -> torch.UntypedStorage:
        if self._compute is not None:
            with torch.no_grad(), torch._C._DisableAutocast():
                values = self._compute()
                if (values.stride(), values.storage_offset()) != (self.layout.stride(), 0):
                    values = values.new_empty_strided(values.shape, self.layout.stride()).copy_(values)
            self._compute, self._storage = None, values.untyped_storage()
        return self._storage


class Memory:
    """What a tensor shares with its views. An edit gives it other `entries`."""

    def __init__(self, entries: Entries) -> None:
        self.entries, self.has_views = entries, False


class Snapshot:
    """A deferred tensor as it is now, whatever edits follow."""

    def __init__(self, tensor: "Deferred") -> None:
        self.entries, self.layout = tensor._memory.entries, tensor._layout
        self.entries.snapshots.add(self)

    def read(self) -> Tensor:
        return _over(self.entries.storage(), self.layout)


class Deferred(Tensor):
    _memory: Memory
    _layout: Tensor  # on the meta device

    @staticmethod
    def __new__(cls: Any, memory: Memory, layout: Tensor, device: torch.device) -> Any:
        tensor = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
        )
        # An extension's kernel would be handed a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        tensor._memory, tensor._layout = memory, layout
        return tensor

    @classmethod
    def of(cls, compute: Callable[[], Tensor], layout: Tensor, device: torch.device) -> Self:
        return cls(Memory(Entries(compute, layout)), layout, device)

    def _read(self) -> Tensor:
        return _over(self._memory.entries.storage(), self._layout)

    def _read_to_edit(self) -> Tensor:
        entries = self._memory.entries
        storage = entries.storage().clone() if entries.snapshots else entries.storage()
        self._memory.entries = Entries(None, entries.layout, storage)
        return self._read()

    def _share_memory_of(self, other: Tensor) -> None:
        """For `self.data = other`, which runs no operator. Earlier views keep what they had."""
        if isinstance(other, Deferred):
            self._memory, self._layout = other._memory, other._layout
            return
        storage = other.untyped_storage()
        whole = torch.empty(storage.nbytes() // other.itemsize, dtype=other.dtype, device="meta")
        self._memory = Memory(Entries(None, whole, storage))
        self._layout = whole.as_strided(other.shape, other.stride(), other.storage_offset())

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, func.overloadpacket
        with torch._C.DisableTorchFunctionSubclass():
            # In inference mode, an operator that is made of others arrives whole.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if isinstance(args[0], Deferred):
                if func.is_view or operator is aten._unsafe_view:
                    args[0]._memory.has_views |= operator is not aten.detach
                    return tree_map(args[0]._view, func(args[0]._layout, *args[1:], **kwargs))
                if torch.Tag.inplace_view in func.tags:
                    return args[0]._change_layout(func, args[1:], kwargs)
                if getattr(_thread, "defers", False) and operator in EDITS:
                    return args[0]._defer_edit(func, args[1:], kwargs)
            if getattr(_thread, "defers", False) and (operator in COPIES or operator in ARITHMETIC):
                return _defer(func, args, kwargs)
            return _run(func, args, kwargs)

    def _view(self, layout: Tensor) -> Self:
        with torch.inference_mode(self.is_inference()):
            return type(self)(self._memory, layout, self.device)

    def _change_layout(self, func: Any, args: Any, kwargs: Any) -> Self:
        # Autograd would repeat the operators of their views on a tensor of another shape.
        misleads_autograd = self._memory.has_views and self.requires_grad
        if misleads_autograd or func.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
            raise RuntimeError(
                f"These lazy logits cannot change their shape in place, by {func.overloadpacket.__name__}; change it "
                "out of place, or call the model with skip_logits=False."
            )
        self._layout = func(aten.alias(self._layout), *args, **kwargs)
        self._memory.entries = self._edited(lambda _: None)
        with no_dispatch():
            return func(self, *args, **kwargs)

    def _defer_edit(self, func: Any, args: Any, kwargs: Any) -> Self:
        func(self._layout, *tree_map_only(Tensor, _layout_of, args), **kwargs)
        kept, layout = tree_map_only(Tensor, _kept, args), self._layout
        self._memory.entries = self._edited(lambda storage: _call(func, (_over(storage, layout), *kept), kwargs))
        return self

    def _edited(self, edit: Callable[[torch.UntypedStorage], Any]) -> Entries:
        before = Snapshot(self)

        def compute() -> Tensor:
            edit(storage := before.entries.storage().clone())
            return _over(storage, before.entries.layout)

        return Entries(compute, before.entries.layout)


def _over(storage: torch.UntypedStorage, layout: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=layout.dtype, device=storage.device)
    return empty.set_(storage, layout.storage_offset(), layout.shape, layout.stride())


def _layout_of(tensor: Tensor) -> Tensor:
    return tensor._layout if isinstance(tensor, Deferred) else tensor.to("meta")


def _kept(tensor: Tensor) -> Snapshot | Tensor:
    """An operand that later edits cannot reach."""
    return Snapshot(tensor) if isinstance(tensor, Deferred) else tensor.clone()


def _call(func: Any, kept: Any, kwargs: Any) -> Tensor:
    return func(*tree_map_only(Snapshot, Snapshot.read, kept), **kwargs)


def _defer(func: Any, args: Any, kwargs: Any) -> Deferred:
    source = next(operand for operand in tree_leaves(args) if isinstance(operand, Deferred))
    if func.overloadpacket is aten.index:
        # The shape of a mask's result depends on its values.
        args = args[0], [axis for index in args[1] for axis in _as_integers(index)]
    on_meta = kwargs | {"device": torch.device("meta")} if "device" in kwargs else kwargs
    on_layouts = _log_softmax_layout if func.overloadpacket is aten._log_softmax else func
    layout = on_layouts(*tree_map_only(Tensor, _layout_of, args), **on_meta)
    device = source.device if kwargs.get("device") is None else torch.empty(0, device=kwargs["device"]).device
    return source.of(partial(_call, func, tree_map_only(Tensor, _kept, args), kwargs), layout, device)


def _log_softmax_layout(layout: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """On the meta device, PyTorch's own takes as long as a short call's matmuls."""
    layout.size(dim)  # raises for a bad `dim`
    return layout.new_empty(layout.shape, dtype=torch.float32 if half_to_float else None)


def _as_integers(index: Tensor | None) -> tuple[Tensor | None, ...]:
    is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
    return index.nonzero(as_tuple=True) if index is not None and is_mask else (index,)


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    """On the real entries. An operand that is edited in place is returned as itself."""
    schema = func._schema.arguments
    by_name = {parameter.name: value for parameter, value in zip(schema, args, strict=False)} | kwargs
    written = [by_name.get(parameter.name) for parameter in schema if parameter.is_write]
    edited = {
        id(tensor): (tensor, tensor._read_to_edit()) for tensor in tree_leaves(written) if isinstance(tensor, Deferred)
    }
    args, kwargs = tree_map_only(
        Deferred, lambda tensor: edited[id(tensor)][1] if id(tensor) in edited else tensor._read(), (args, kwargs)
    )
    result = func(*args, **kwargs)
    owners = {id(real): tensor for tensor, real in edited.values()}
    return tree_map_only(Tensor, lambda real: owners.get(id(real), real), result) if edited else result
