"""The plan that the engine makes for a step, found without running it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..engine import EngineOptions, Plan
from ..engine.budget import check_limits
from ..engine.devices import tiling_for
from ..engine.plan import plan_call
from ..engine.problem import Spec, copy_bytes
from ..inputs import Arguments
from ..inputs.arguments import MAX_TOKENS
from ..policy_loss import PolicyLoss
from ..utils.checks import by_name
from .steps import RandomBatch, Shape

# Other cards' tiles only pad a chunk's rows differently.
HOPPER = (9, 0)


def plan_of(
    batch: RandomBatch, loss_type: str, options: Mapping[str, Any], on_gpu: EngineOptions | None = None
) -> Plan:
    """On the batch's device, or else `on_gpu` with those options."""
    loss_fn, arguments = batch.call(loss_type, options)
    loss = loss_fn._prepare(loss_fn._config, Arguments(**arguments), step=None)
    spec = loss.problem.spec if on_gpu is None else _on_gpu(loss.problem.spec, on_gpu)
    check_limits(spec)
    return plan_call(spec, loss.prediction())


def estimated_plan(shape: Shape, loss_type: str, options: Mapping[str, Any]) -> Plan:
    """The plan on a GPU, from a batch on the CPU that takes no memory."""
    if (tokens := shape.sequences * shape.length) > MAX_TOKENS:
        raise ValueError(f"--tokens is {tokens:,}, and the limit for one call is {MAX_TOKENS:,}")
    if shape.teacher_top_k and options.get("cross_entropy_coef") and options.get("temperature", 1) != 1:
        raise ValueError(
            "--estimate covers one pass over the vocabulary, and a teacher's top K with both cross_entropy_coef and a "
            "temperature takes two; measure it without --estimate"
        )
    batch, on_cpu = _Unallocated(replace(shape, device="cpu")), {**options, "max_workspace": None, "backend": "torch"}
    return plan_of(batch, loss_type, on_cpu, on_gpu=by_name(EngineOptions, options))


class _Unallocated(RandomBatch):
    """Each matrix is a view of one number."""

    def _normal(self, size: tuple[int, ...], deviation: float) -> Tensor:
        return torch.zeros((), dtype=self.shape.dtype).expand(size)

    def _logps(self, loss_fn: PolicyLoss) -> Tensor:
        return torch.zeros(self.positions)


def _on_gpu(spec: Spec, options: EngineOptions) -> Spec:
    """With contiguous inputs, which are copied only to pad their width."""
    tiling = None if options.backend == "torch" else tiling_for(HOPPER, spec.dtype, spec.width)
    copies = copy_bytes(spec, spec.rows + spec.shard.widest) if spec.width % 8 else 0
    teacher = spec.teacher and _on_gpu(spec.teacher, options)
    held = copies + (teacher.held_bytes if teacher else 0)
    spec = replace(spec, tiling=tiling, matrix_dtype=spec.dtype)
    return replace(spec, on_gpu=True, options=options, held_bytes=held, teacher=teacher)
