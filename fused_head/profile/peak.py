"""The peak of the memory that tensors take."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Result = TypeVar("Result")


def with_peak(work: Callable[[], Result], device: str) -> tuple[Result, int]:
    """The result of `work`, and the most bytes that it held at once."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return work(), torch.cuda.max_memory_allocated() - before
    with _Allocations() as allocations:
        return work(), allocations.peak


class _Allocations(TorchDispatchMode):
    """The CPU's allocator keeps no count, so this follows every storage that an operator returns."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: dict[int, int] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Lazy logits have no storage. What they compute comes by here in its turn.
        if any(each not in (Tensor, torch.nn.Parameter) for each in types):
            return NotImplemented
        result = operator(*args, **kwargs or {})
        known = _storages((args, kwargs)).keys() | self._live.keys()
        for address, storage in _storages(result).items():
            if address not in known:
                self._live[address] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, address, None)
        self.peak = max(self.peak, sum(self._live.values()))
        return result


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = (each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor))
    return {each.data_ptr(): each for each in storages}
