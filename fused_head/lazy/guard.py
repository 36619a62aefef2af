"""Seeing that a head's weight is still that of the call whose logits are being read."""

from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..utils.tracing import has_fixed_shapes
from .deferred import Entries
from .record import HeadCall

STALE = (
    "These logits were not formed when the model was called, and the head's weight has changed since. Read them before "
    "the optimiser's step, or call the model with skip_logits=False."
)


class WeightGuard:
    """The version counter misses a write through `.data`. So does a step's hook, unless an optimiser makes it.

    Once the model's call has returned, one column of the weight is therefore compared too.
    """

    def __init__(self, weight: Tensor, model_call: Any) -> None:
        self._weight, self._model_call, self.has_expired = weight, model_call, False
        self._column = weight.detach()[:, 0].clone()
        is_counted = not (torch.compiler.is_dynamo_compiling() or weight.is_inference())
        self._version = weight._version if is_counted else None

    def holds(self) -> bool:
        weight, column = self._weight, self._column
        if self.has_expired or (self._version is not None and self._version != weight._version):
            return False
        if (self._model_call is not None and not self._model_call.has_returned) or has_fixed_shapes(weight):
            return True
        is_same_tensor = (weight.shape[:1], weight.dtype, weight.device) == (column.shape, column.dtype, column.device)
        if not (is_same_tensor and weight.untyped_storage().nbytes()):
            return False
        return torch.equal(weight.detach()[:, 0].contiguous().view(torch.uint8), column.view(torch.uint8))

    def expire_at_next_step(self, call: HeadCall, entries: Entries) -> None:
        if self._weight.requires_grad:
            _TRAINED[self] = call, ref(entries)


_TRAINED: WeakKeyDictionary[WeightGuard, tuple[HeadCall, ref[Entries]]] = WeakKeyDictionary()


@torch.compiler.disable
def _expire_all() -> None:
    """Logits that nothing has read were kept for later, as a PPO loop keeps its old ones, so they are formed now."""
    while _TRAINED:
        guard, (call, reference) = _TRAINED.popitem()
        if not call.is_read and (entries := reference()) is not None and guard.holds():
            call.operation = "an optimiser's step, before which nothing had read them"
            entries.storage()
        guard.has_expired = True


def _before_step(*_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _expire_all()


register_optimizer_step_pre_hook(_before_step)
