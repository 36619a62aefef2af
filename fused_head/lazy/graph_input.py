"""Lazy logits as the input of a function that is compiled with `fullgraph=True`, which gets their real entries.

Any other compiled function breaks its graph at them, so that they stay lazy.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch._dynamo import symbolic_convert
from torch.utils._python_dispatch import _disable_current_modes

from .deferred import Deferred
from .record import name_of
from .traced import on_real


class _UnlessGraphsMayBreak:
    """A method that a trace finds only under `fullgraph=True`."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, instance: Any, owner: Any) -> Any:
        tracer = getattr(symbolic_convert.tls, "current_tx", None)
        if tracer is not None and not tracer.one_graph:
            raise AttributeError(self.method.__name__)
        return self.method.__get__(instance, owner)


class GraphInput(Deferred):
    """Dynamo traces the plain tensor `_real` in its place, and its guards read that before every call."""

    _has_storage = False

    @_UnlessGraphsMayBreak
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_real"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> Tensor:
        return tensors["_real"]

    @property
    def _real(self) -> Tensor:
        with _disable_current_modes(), torch._C.DisableTorchFunctionSubclass():
            if (note := getattr(self, "_note", None)) is not None:
                note.record.call.operation = "a function that is compiled with fullgraph=True"
            return self._with_storage(self._read_to_edit())

    def _with_storage(self, real: Tensor) -> Tensor:
        """The compiled code is handed this tensor itself, and reads its memory."""
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            self.set_(real)  # type: ignore[call-overload]
        self._has_storage = True
        return real

    def _view(self, layout: Tensor) -> Self:
        view = super()._view(layout)
        if self._has_storage:
            view._with_storage(view._read())
        return view


def as_plain_tensor(func: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling() and name_of(func) in ("is_view", "base"):
        # The compiler would build the view again from its base.
        return None if name_of(func) == "base" else False
    return on_real(func, args, kwargs)
