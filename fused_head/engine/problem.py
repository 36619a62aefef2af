"""What the engine is asked: a call's live rows and its head, as tensors and their `Spec`.

The engine works on *scores* z: the matmul's result plus the bias, or, under a soft cap, the tanh of that. A row's
logits are `logit_multiplier * z`, so the logit scale, the cap's height and the temperature cost nothing per element.
"""

import warnings
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.tuples import map_tensors
from .head import Head, LowRankHead
from .options import EngineOptions
from .shards import Shard
from .spec import GradDtypes, Spec, Teacher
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
    _warn_of_reduced_precision(dtype, device)
    height, sum_dtype = head.softcap or head.logit_scale, torch.promote_types(dtype, torch.float32)
    if isinstance(temperature, Tensor):
        multiplier = height / temperature.to(sum_dtype)
    else:
        multiplier = ids.new_full(ids.shape, height / temperature, dtype=sum_dtype)

    weight, frozen = head.weight, None
    if isinstance(head, LowRankHead):
        hidden, frozen, weight = head.widened(hidden)
        copied_bytes += 2 * hidden.nbytes + 3 * weight.nbytes
    (rows, width), tracked = hidden.shape, torch.is_grad_enabled()
    copied_rows = rows * needs_copy(hidden, dtype) + shard.widest * (frozen is not None or needs_copy(weight, dtype))
    leaves = hidden, weight, head.bias
    grads = GradDtypes(*(x.dtype if tracked and x is not None and x.requires_grad else None for x in leaves))
    triton = options.backend == "triton" or (options.backend == "auto" and hidden.is_cuda and dtype != torch.float64)
    spec = Spec(
        rows=rows,
        width=width,
        trained_width=weight.shape[1],
        shard=shard,
        has_bias=head.bias is not None,
        softcap_scale=head.softcap and head.logit_scale / height,
        support_size=0 if support_ids is None else support_ids.shape[1],
        dtype=dtype,
        hidden_dtype=hidden.dtype,
        # The ranks' parts of dX cancel, so they are added before they are rounded.
        grads=grads._replace(hidden=sum_dtype) if grads.hidden and shard.group is not None else grads,
        on_gpu=hidden.is_cuda,
        tiling=tiling_on(device, dtype, width) if triton else None,
        options=options,
        held_bytes=copied_bytes + copied_rows * (width + -width % 8) * dtype.itemsize,
        logsumexp=logsumexp,
        score_size=0 if score_ids is None else score_ids.shape[1],
        top_size=top_size,
    )
    ids = shard.local(ids).contiguous()
    return Problem(Inputs(hidden, weight, head.bias, frozen, ids, multiplier, support_ids, score_ids), spec)


def with_teacher(
    student: Problem, teacher: Problem, divergence: str, jsd_beta: float, temperature: float | None
) -> Problem:
    """Both have the same rows, back end and shard, and the teacher's was prepared without gradients."""
    spec = replace(student.spec, teacher=Teacher(teacher.spec, divergence, jsd_beta, temperature))
    inputs = student.inputs._replace(teacher=map_tensors(Tensor.detach, teacher.inputs))
    return Problem(inputs, spec.beside(teacher.spec.held_bytes))


def needs_copy(matrix: Tensor, dtype: torch.dtype) -> bool:
    """Tensor descriptors and fast matmuls need contiguous rows that start on 16 bytes."""
    width = matrix.shape[1]
    return (matrix.dtype, matrix.stride(), width % 8, matrix.data_ptr() % 16) != (dtype, (width, 1), 0, 0)


def _warn_of_reduced_precision(dtype: torch.dtype, device: torch.device) -> None:
    """PyTorch's float32 matmuls follow a global setting, which is the user's to change and not ours."""
    precision = (torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn).matmul.fp32_precision
    if (precision, dtype) in (("tf32", torch.float32), ("bf16", torch.float32), ("bf16", torch.float16)):
        warnings.warn(
            f"fused_head may be only as accurate as {precision} on {dtype} inputs, because PyTorch's float32 matmuls "
            'are set to that precision. torch.set_float32_matmul_precision("highest") restores the accuracy.',
            stacklevel=1,
        )
