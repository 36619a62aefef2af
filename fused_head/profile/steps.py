"""A random batch of a given shape, and the time and memory of a training step on it."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from ..engine import Head
from ..losses.registry import find
from ..policy_loss import PolicyLoss
from .peak import with_peak

Step = Callable[[], list[Tensor]]
ROUNDS = 5
# Past this many seconds, no further round starts.
PATIENCE = 10


@dataclass(frozen=True)
class Shape:
    sequences: int
    length: int
    width: int
    vocabulary: int
    softcap: float | None
    dtype: torch.dtype
    device: str

    def require(self, workspace: int) -> None:
        """Raise unless the inputs, their gradients and that many bytes can fit. The CPU would swap, or kill."""
        rows = self.sequences * self.length + self.vocabulary
        need = 2 * rows * self.width * self.dtype.itemsize + workspace
        if self.device == "cuda":
            room = torch.cuda.mem_get_info()[1]
        else:
            room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if need > room:
            raise torch.OutOfMemoryError(f"needs at least {need / 2**30:,.1f} GiB of {room / 2**30:,.1f}")


class Batch:
    def __init__(self, shape: Shape) -> None:
        shape.require(0)
        self.shape, positions = shape, (shape.sequences, shape.length)
        with torch.device(shape.device):
            self.hidden = torch.randn(*positions, shape.width, dtype=shape.dtype).requires_grad_()
            self.weight = torch.empty(shape.vocabulary, shape.width, dtype=shape.dtype)
            self.weight.normal_(std=2 / shape.width**0.5).requires_grad_()
            self.ids, self.advantages = torch.randint(shape.vocabulary, positions), torch.randn(shape.sequences)

    def fused(self, loss_type: str, **options: int | None) -> Step:
        shape, objective = self.shape, find(loss_type)
        options |= {"max_completion_length": shape.length} if objective.normalizer == "constant_length" else {}
        loss_fn = PolicyLoss(loss_type, **options)
        head = Head(self.weight, softcap=shape.softcap)
        advantages = self.advantages if objective.takes_advantages else None

        def step() -> list[Tensor]:
            hidden = self.hidden[None] if objective.takes_loops else self.hidden
            return self._gradients(loss_fn(hidden, head, self.ids, advantages=advantages).loss)

        return step

    def full_logits(self) -> Step:
        """The objective costs next to nothing beside the logits, so REINFORCE stands for them all."""
        cap = self.shape.softcap
        self.shape.require(12 * self.ids.numel() * self.shape.vocabulary)

        def step() -> list[Tensor]:
            logits = (self.hidden @ self.weight.T).float()
            logits = (cap * (logits / cap).tanh() if cap else logits).log_softmax(-1)
            loss = (logits.gather(-1, self.ids[..., None])[..., 0] * self.advantages[:, None]).mean()
            del logits
            return self._gradients(loss)

        return step

    def _gradients(self, loss: Tensor) -> list[Tensor]:
        return list(torch.autograd.grad(loss, [self.hidden, self.weight]))


def measure(step: Step, device: str, progress: Callable[[str], None]) -> tuple[float, int, int]:
    """The median seconds, the peak bytes above the inputs, and the gradients' share of those."""

    def seconds() -> float:
        start = time.perf_counter()
        step()[0].flatten()[0].item()
        return time.perf_counter() - start

    if device == "cuda":
        progress("compiling")
        seconds()
    progress("memory")
    gradients, peak = with_peak(lambda: sum(each.nbytes for each in step()), device)
    times: list[float] = []
    while len(times) < ROUNDS and sum(times) < PATIENCE:
        progress(f"round {len(times) + 1}")
        times.append(seconds())
    return median(times), peak, gradients
