"""What the engine is asked: a call's live rows and its head, as tensors and their `Spec`.

The engine works on *scores* z: the matmul's result plus the bias, or, under a soft cap, the tanh of that. A row's
logits are `logit_multiplier * z`, so the logit scale, the cap's height and the temperature cost nothing per element.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.tuples import map_tensors
from .head import Head, LowRankHead
from .options import EngineOptions
from .shards import Shard
from .spec import GradDtypes, Spec, Teacher, sum_dtype_of
from .tiling import tiling_on


class Inputs(NamedTuple):
    """The matmul's weight is `frozen_weight` and then `weight`, side by side. `ids` count from this rank's slice."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    frozen_weight: Tensor | None
    ids: Tensor
    logit_multiplier: Tensor
    support_ids: Tensor | None = None
    score_ids: Tensor | None = None
    seed: Tensor | None = None  # of `grad_samples`
    teacher: "Inputs | None" = None

    def flat(self) -> tuple[Tensor | None, ...]:
        return self[:-1] if self.teacher is None else self[:-1] + self.teacher[:-1]

    @classmethod
    def from_flat(cls, tensors: Sequence[Any]) -> "Inputs":
        size = len(cls._fields) - 1
        return cls._make([*tensors[:size], cls(*tensors[size:]) if tensors[size:] else None])

    def at(self, rows: Tensor) -> "Inputs":
        """Some rows, for a backward pass."""
        own = {name: getattr(self, name)[rows] for name in ("hidden", "ids", "logit_multiplier")}
        return self._replace(**own, score_ids=None, teacher=self.teacher and self.teacher.at(rows))


class Problem(NamedTuple):
    inputs: Inputs
    spec: Spec


def prepare_problem(
    hidden: Tensor,
    head: Head,
    ids: Tensor,
    *,
    temperature: float | Tensor,
    options: EngineOptions,
    shard: Shard,
    copied_bytes: int,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    top_size: int = 0,
    logsumexp: bool = False,
) -> Problem:
    """From (n, H) rows that are all live, with valid ids and positive temperatures."""
    dtype, device = torch.promote_types(hidden.dtype, head.weight.dtype), hidden.device
    if dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    if not (traced := torch.compiler.is_dynamo_compiling()):
        warn_of_reduced_precision(dtype, device)
    height, sum_dtype = head.softcap or head.logit_scale, sum_dtype_of(dtype)
    if isinstance(temperature, Tensor):
        multiplier = height / temperature.to(sum_dtype)
    else:
        multiplier = ids.new_full(ids.shape, height / temperature, dtype=sum_dtype)

    weight, frozen = head.weight, None
    if isinstance(head, LowRankHead):
        hidden, frozen, weight = head.widened(hidden)
        copied_bytes += 2 * hidden.numel() * hidden.element_size() + 3 * weight.numel() * weight.element_size()
    ids, tracked = shard.local(ids).contiguous(), torch.is_grad_enabled()
    inputs = Inputs(hidden, weight, head.bias, frozen, ids, multiplier, support_ids, score_ids)
    needed = [tracked and each is not None and each.requires_grad for each in (hidden, weight, head.bias)]
    if not traced:
        copied_bytes += operand_copies(inputs, dtype, shard)
    more = dict(held_bytes=copied_bytes, logsumexp=logsumexp, top_size=top_size)
    return Problem(
        inputs, spec_of(inputs, dtype, head.softcap and head.logit_scale / height, needed, options, shard, **more)
    )


def spec_of(
    inputs: Inputs,
    dtype: torch.dtype,
    softcap_scale: float | None,
    needed: Sequence[bool],
    options: EngineOptions,
    shard: Shard,
    **more: Any,
) -> Spec:
    """`needed` says which of the hidden states, the weight and the bias need a gradient."""
    hidden, leaves = inputs.hidden, (inputs.hidden, inputs.weight, inputs.bias)
    grads = GradDtypes(*(x.dtype if need and x is not None else None for x, need in zip(leaves, needed, strict=True)))
    if grads.hidden and shard.group is not None:
        # The ranks' parts of dX cancel, so they are added before they are rounded.
        grads = grads._replace(hidden=inputs.logit_multiplier.dtype)
    # A trace plans nothing: its operator makes a spec of its own when it runs.
    triton = options.uses_triton(hidden.is_cuda, dtype) and not torch.compiler.is_dynamo_compiling()
    return Spec(
        rows=hidden.shape[0],
        width=hidden.shape[1],
        trained_width=inputs.weight.shape[1],
        shard=shard,
        has_bias=inputs.bias is not None,
        softcap_scale=softcap_scale,
        support_size=0 if inputs.support_ids is None else inputs.support_ids.shape[1],
        score_size=0 if inputs.score_ids is None else inputs.score_ids.shape[1],
        dtype=dtype,
        hidden_dtype=hidden.dtype,
        grads=grads,
        on_gpu=hidden.is_cuda,
        tiling=tiling_on(hidden.device, dtype, int(hidden.shape[1])) if triton else None,
        options=options,
        **more,
    )


def operand_copies(inputs: Inputs, dtype: torch.dtype, shard: Shard) -> int:
    """The bytes of the copies that a back end makes of the hidden states and the weight."""
    (count, width), weight = inputs.hidden.shape, inputs.frozen_weight is not None or needs_copy(inputs.weight, dtype)
    return copy_bytes(count * needs_copy(inputs.hidden, dtype) + shard.widest * weight, width, dtype)


def copy_bytes(rows: int, width: int, dtype: torch.dtype) -> int:
    return rows * (width + -width % 8) * dtype.itemsize


def with_teacher(
    student: Problem, teacher: Problem, divergence: str, jsd_beta: float, temperature: float | None
) -> Problem:
    """Both have the same rows, back end and shard, and the teacher's was prepared without gradients."""
    spec = replace(student.spec, teacher=Teacher(teacher.spec, divergence, jsd_beta, temperature))
    inputs = student.inputs._replace(teacher=map_tensors(lambda each: each.detach(), teacher.inputs))
    return Problem(inputs, spec.beside(teacher.spec.held_bytes))


def needs_copy(matrix: Tensor, dtype: torch.dtype) -> bool:
    """Tensor descriptors and fast matmuls need contiguous rows that start on 16 bytes."""
    width = matrix.shape[1]
    return (matrix.dtype, matrix.stride(), width % 8, matrix.data_ptr() % 16) != (dtype, (width, 1), 0, 0)


def warn_of_reduced_precision(dtype: torch.dtype, device: torch.device) -> None:
    """PyTorch's float32 matmuls follow a global setting, which is the user's to change and not ours."""
    if dtype == torch.bfloat16:
        return
    precision = (torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn).matmul.fp32_precision
    if (precision, dtype) in (("tf32", torch.float32), ("bf16", torch.float32), ("bf16", torch.float16)):
        warnings.warn(
            f"fused_head may be only as accurate as {precision} on {dtype} inputs, because PyTorch's float32 matmuls "
            'are set to that precision. torch.set_float32_matmul_precision("highest") restores the accuracy.',
            stacklevel=1,
        )
