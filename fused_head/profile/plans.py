"""The plan that the engine makes for a call, watched while the call runs or found without running it."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..engine import EngineOptions, GradPrediction, Plan
from ..engine.devices import tiling_for
from ..engine.plan import check_limits, plan_call
from ..engine.problem import Spec, copy_bytes
from ..inputs.arguments import MAX_TOKENS
from ..policy_loss import PolicyLoss
from ..utils.checks import by_name
from .steps import Batch, Shape

logger = logging.getLogger("fused_head")
# Other cards' tiles only pad a chunk's rows differently.
HOPPER = (9, 0)


@contextmanager
def watching_plans(see: Callable[[Plan, GradPrediction], None]) -> Iterator[None]:
    """The engine logs each plan before it allocates, so `see` can stop the call by raising."""

    def keep(record: logging.LogRecord) -> bool:
        see(vars(record)["plan"], vars(record)["prediction"])
        return False

    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
        logger.setLevel(level)


def estimated_plan(shape: Shape, loss_type: str, options: Mapping[str, Any]) -> Plan:
    """The plan on a GPU. The loss checks a call on the CPU, and is stopped as soon as the engine has it."""
    engine_options = by_name(EngineOptions, options)
    if (tokens := shape.sequences * shape.length) > MAX_TOKENS:
        raise ValueError(f"--tokens is {tokens:,}, and the limit for one call is {MAX_TOKENS:,}")
    if shape.teacher_top_k and options.get("cross_entropy_coef") and options.get("temperature", 1) != 1:
        raise ValueError(
            "--estimate covers one pass over the vocabulary, and a teacher's top K with both cross_entropy_coef and a "
            "temperature takes two; measure it without --estimate"
        )

    def stop(plan: Plan, prediction: GradPrediction) -> None:
        raise _Planned(plan.spec, prediction)

    step = _Unallocated(replace(shape, device="cpu")).fused(
        loss_type, {**options, "max_workspace": None, "backend": "torch"}
    )
    try:
        with watching_plans(stop):
            step()
    except _Planned as planned:
        spec, prediction = planned.args
    check_limits(spec := _on_gpu(spec, engine_options))
    return plan_call(spec, prediction)


class _Planned(Exception):
    pass


class _Unallocated(Batch):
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
