"""The peak of the memory that tensors take."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Result = TypeVar("Result")


def with_peak(function: Callable[[], Result], device: str) -> tuple[Result, int]:
    """The result of `function`, and the most bytes that it held at once."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return function(), torch.cuda.max_memory_allocated() - before
    with _Allocations() as allocations:
        return function(), allocations.peak


class _Allocations(TorchDispatchMode):
    """The CPU's allocator keeps no count, so this follows every storage that an operator returns."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: dict[int, int] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Lazy logits have no storage. What they compute comes by here in its turn.
        if any(tensor_type not in (Tensor, torch.nn.Parameter) for tensor_type in types):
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
    storages = (leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return {storage.data_ptr(): storage for storage in storages}
