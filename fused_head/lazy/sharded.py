"""The lazy logits of a tensor-parallel head: a DTensor whose local part is lazy.

DTensor's own conversions would gather those parts at once, and some releases would fill an absent gradient with zeros.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_map_only

from .deferred import Snapshot
from .logits import LazyLogits, has_recorded_gradient, intercept, lazy_logits, noted, record_of
from .reads import answer
from .record import Record


def sharded_logits(record: Record, dtype: torch.dtype, mesh: Any) -> Tensor:
    local = lazy_logits(replace(record, is_slice=True), dtype)
    with torch._C.DisableTorchFunctionSubclass():
        shape = (*local.shape[:-1], record.vocabulary)
        return noted(_distributed(local, mesh, Shard(local.dim() - 1), shape), record, has_gradient=True)


class ShardedLogits(DTensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return intercept(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def plain(logits: DTensor) -> DTensor:
            return DTensor(logits._local_tensor, logits._spec, requires_grad=False)

        args, kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            if (record := record_of(self)) is None or grad_placements not in (None, self.placements):
                return super().to_local(grad_placements=grad_placements)
            local = _Convert.apply(self, lambda whole: whole._local_tensor.detach(), _like(self))
            return self._followed_by(local, replace(record, is_slice=self.placements != (Replicate(),)))

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            record, mesh, shape = record_of(self), self.device_mesh, self.shape
            is_usual = record is not None and device_mesh in (None, mesh) and options.keys() <= {"async_op"}
            wanted = [Shard(len(shape) - 1) if placement == Shard(-1) else placement for placement in placements or ()]
            if is_usual and wanted == list(self.placements):
                return self
            if not (is_usual and wanted == [Replicate()]):
                return super().redistribute(device_mesh, placements, **options)
            gathered = _Convert.apply(self, _gathered, lambda grad: DTensor.from_local(grad, mesh, wanted))
            return self._followed_by(_distributed(gathered, mesh, Replicate(), shape), record)

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        return self.redistribute(placements=[Replicate()], async_op=False).to_local(grad_placements=grad_placements)

    def _followed_by(self, result: Tensor, record: Any) -> Tensor:
        return noted(result, record, has_recorded_gradient(self))

    def _answer(self, name: str, record: Record, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(DTensor, DTensor.full_tensor, (args, kwargs))
        replicated = partial(DTensor.from_local, device_mesh=self.device_mesh, placements=[Replicate()])
        return tree_map_only(Tensor, replicated, answer(name, record, self, args, kwargs))


def _like(logits: DTensor) -> Callable[[Tensor], DTensor]:
    """From a local part to a DTensor that is laid out as `logits` are."""
    return _from_local(logits.device_mesh, logits.placements[0], logits.shape)


def _from_local(mesh: Any, placement: Any, shape: Any) -> Callable[[Tensor], DTensor]:
    shape, stride = torch.Size(shape), torch.empty(shape, device="meta").stride()
    return lambda local: DTensor.from_local(local.contiguous(), mesh, [placement], shape=shape, stride=stride)


def _distributed(local: Tensor, mesh: Any, placement: Any, shape: Any) -> Tensor:
    wrap = _from_local(mesh, placement, shape)
    return _Convert.apply(
        local, lambda part: wrap(part.detach()), lambda grad: grad.redistribute(mesh, [placement]).to_local()
    )


def _gathered(logits: Any) -> Tensor:
    snapshot, wrap = Snapshot(logits._local_tensor), _like(logits)
    layout = torch.empty(logits.shape, dtype=logits.dtype, device="meta")
    return LazyLogits.of(lambda: wrap(snapshot.read()).full_tensor().clone(), layout, logits.device)


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, convert: Callable[[Tensor], Tensor], convert_grad: Any) -> Tensor:
        ctx.convert_grad = convert_grad
        ctx.set_materialize_grads(False)
        return convert(tensor)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad_output is None else ctx.convert_grad(grad_output), None, None
