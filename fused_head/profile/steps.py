"""A random batch of a given shape, and the time and memory of a training step on it."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ..distillation_loss import DistillationLoss
from ..engine import Head
from ..loss_module import LossModule
from ..losses.distillation import DIVERGENCES
from ..losses.registry import find
from ..policy_loss import PolicyLoss
from ..stats import token_stats
from .peak import with_peak

Step = Callable[[], list[Tensor]]
ROUNDS = 5
# Past this many seconds, no further round starts.
PATIENCE = 10
# How many of its likeliest ids the sampler reports to score_centering.
SAMPLER_IDS = 20


@dataclass(frozen=True)
class HeadShape:
    width: int
    vocabulary: int
    softcap: float | None = None


@dataclass(frozen=True)
class Shape:
    sequences: int
    length: int
    head: HeadShape
    dtype: torch.dtype
    device: str
    off_policy: bool = False
    teacher: HeadShape | None = None
    teacher_top_k: int | None = None

    def require(self, workspace: int) -> None:
        """Raise unless the inputs, their gradients and that many bytes can fit. The CPU would swap, or kill."""
        rows = self.sequences * self.length + self.head.vocabulary
        need = rows * (2 * self.head.width + (self.teacher.width if self.teacher else 0)) * self.dtype.itemsize
        if self.device == "cuda":
            room = torch.cuda.mem_get_info()[1]
        else:
            room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if need + workspace > room:
            raise torch.OutOfMemoryError(f"needs at least {(need + workspace) / 2**30:,.1f} GiB of {room / 2**30:,.1f}")


class RandomBatch:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.positions = shape, (shape.sequences, shape.length)
        self.hidden, self.head = self._model(shape.head)
        self.leaves = [self.hidden.requires_grad_(), self.head.weight.requires_grad_()]
        self.teacher = self._model(shape.teacher) if shape.teacher else None
        self.ids = torch.randint(shape.head.vocabulary, self.positions, device=shape.device)
        self.advantages = torch.randn(shape.sequences, device=shape.device)

    def call(self, loss_type: str, options: Mapping[str, Any]) -> tuple[LossModule, dict[str, Any]]:
        """The loss and its arguments."""
        distils = loss_type in DIVERGENCES
        default = "token_mean" if distils else find(loss_type).normalizer
        if options.get("normalizer", default) == "constant_length":
            options = {"max_completion_length": self.shape.length, **options}
        loss_fn = (DistillationLoss if distils else PolicyLoss)(loss_type, **options)
        arguments = dict(hidden=self.hidden, head=self.head, token_ids=self.ids)
        if isinstance(loss_fn, PolicyLoss):
            arguments |= self._rollout(loss_fn)
        if self.teacher:
            arguments["teacher_hidden"], arguments["teacher_head"] = self.teacher
        elif self.shape.teacher_top_k:
            arguments["teacher_ids"], arguments["teacher_logps"] = self._top(self.shape.teacher_top_k)
        return loss_fn, arguments

    def fused(self, loss_type: str, options: Mapping[str, Any]) -> Step:
        loss_fn, arguments = self.call(loss_type, options)
        return lambda: self._gradients(loss_fn(**arguments).loss)

    def full_logits(self) -> Step:
        """The objective costs next to nothing beside the logits, so REINFORCE or the forward KL stands for them all."""
        self.shape.require((16 if self.teacher else 12) * self.ids.numel() * self.shape.head.vocabulary)

        def loss() -> Tensor:
            logps = _all_logps(self.hidden, self.head)
            if self.teacher:
                return -(_all_logps(*self.teacher).exp_() * logps).sum(-1).mean()
            return (logps.gather(-1, self.ids[..., None])[..., 0] * self.advantages[:, None]).mean()

        return lambda: self._gradients(loss())

    def _model(self, head: HeadShape) -> tuple[Tensor, Head]:
        weight = self._normal((head.vocabulary, head.width), 2 / head.width**0.5)
        return self._normal((*self.positions, head.width), 1), Head(weight, softcap=head.softcap)

    def _normal(self, size: tuple[int, ...], deviation: float) -> Tensor:
        self.shape.require(0)
        return torch.empty(size, dtype=self.shape.dtype, device=self.shape.device).normal_(std=deviation)

    @torch.no_grad()
    def _logps(self, loss_fn: PolicyLoss) -> Tensor:
        """The policy's own, so that no token is clipped and loses its gradient."""
        options = {name: getattr(loss_fn, name) for name in ("temperature", "top_k", "top_p", "backend")}
        return token_stats(self.hidden, self.head, self.ids, **options).logps

    def _top(self, count: int) -> tuple[Tensor, Tensor]:
        """Another model's ids and log-probs: the `count` ids from each token on, with half of the probability."""
        if count > (vocabulary := self.shape.head.vocabulary):
            raise ValueError(f"--teacher-top-k is {count:,}, but the vocabulary has {vocabulary:,} ids")
        ids = (self.ids[..., None] + torch.arange(count, device=self.shape.device)) % vocabulary
        return ids, torch.full_like(ids, 0.5 / count, dtype=torch.float32).log_()

    def _rollout(self, loss_fn: PolicyLoss) -> dict[str, Any]:
        """What the options need of the call."""
        objective = find(loss_fn.loss_type)
        needed = dict(
            old_logps=self.shape.off_policy,
            ref_logps=loss_fn.beta,
            gen_logps=objective.takes_sampler or loss_fn.rollout_correction or loss_fn.force_on_policy_tis,
        )
        names = [name for name in needed if needed[name]]
        inputs = dict.fromkeys(names, self._logps(loss_fn)) if names else {}
        if objective.takes_sampler:
            inputs["score_ids"], inputs["gen_score_logps"] = self._top(min(SAMPLER_IDS, self.shape.head.vocabulary))
        if objective.takes_loops:
            inputs["hidden"] = self.hidden[None]
        return inputs | {"advantages": self.advantages if objective.takes_advantages else None}

    def _gradients(self, loss: Tensor) -> list[Tensor]:
        return list(torch.autograd.grad(loss, self.leaves))


def _all_logps(hidden: Tensor, head: Head) -> Tensor:
    logits, cap = (hidden @ head.weight.T).float(), head.softcap
    return (cap * (logits / cap).tanh() if cap else logits).log_softmax(-1)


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
    gradients, peak = with_peak(lambda: sum(gradient.nbytes for gradient in step()), device)
    times: list[float] = []
    while len(times) < ROUNDS and sum(times) < PATIENCE:
        progress(f"round {len(times) + 1}")
        times.append(seconds())
    return median(times), peak, gradients
