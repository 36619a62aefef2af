"""What the engine is asked: a call's tensors, and the constants that go with them.

The engine works on *scores* z: the matmul's result plus the bias, or, under a soft cap, the tanh of that.
A row's logits are `gain * z`, so the logit scale, the cap's height and the temperature cost nothing per element.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .head import Head, LowRankHead
from .settings import Settings, Truncation
from .shards import Shard


class Inputs(NamedTuple):
    """The matmul's weight is `frozen` and then `weight`, side by side. `ids` count from this rank's first row of it."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    frozen: Tensor | None
    ids: Tensor
    gain: Tensor


class Setup(NamedTuple):
    dtype: torch.dtype  # what the matmuls' inputs are rounded to
    steepness: float | None  # under a soft cap, the factor inside the tanh
    settings: Settings
    truncation: Truncation | None
    shard: Shard
    copied: int  # the bytes of the copies that were made for this call, which count as workspace
    least: int = 0  # the workspace that the call's other pass needs


def pose(
    hidden: Tensor, head: Head, ids: Tensor, temperature: float | Tensor, settings: Settings, shard: Shard, copied: int
) -> tuple[Inputs, Setup]:
    """The problem of (n, H) rows that are all live, with valid `ids` and positive temperatures."""
    dtype = torch.promote_types(hidden.dtype, head.weight.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
    _warn_of_reduced_precision(dtype, hidden.device)
    truncation = settings.truncation(shard.vocabulary)
    if truncation and shard.group is not None:
        raise ValueError(
            "top_k and top_p rank a whole row of logits, which no rank of a sharded head has; pass the sampler's "
            "kept set as support_ids."
        )
    height, sum_dtype = head.softcap or head.logit_scale, torch.promote_types(dtype, torch.float32)
    if isinstance(temperature, Tensor):
        gain = height / temperature.to(sum_dtype)
    else:
        gain = ids.new_full(ids.shape, height / temperature, dtype=sum_dtype)
    weight, frozen = head.weight, None
    if isinstance(head, LowRankHead):
        hidden, frozen, weight = head.widened(hidden)
        copied += 2 * hidden.nbytes + 3 * weight.nbytes
    inputs = Inputs(hidden, weight, head.bias, frozen, shard.local(ids).contiguous(), gain)
    return inputs, Setup(dtype, head.softcap and head.logit_scale / height, settings, truncation, shard, copied)


def _warn_of_reduced_precision(dtype: torch.dtype, device: torch.device) -> None:
    """PyTorch's float32 matmuls follow a global setting, which is the user's to change and not ours."""
    precision = (torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn).matmul.fp32_precision
    if (precision, dtype) in (("tf32", torch.float32), ("bf16", torch.float32), ("bf16", torch.float16)):
        warnings.warn(
            f"fused_head may be only as accurate as {precision} on {dtype} inputs, because PyTorch's float32 matmuls "
            'are set to that precision. torch.set_float32_matmul_precision("highest") restores the accuracy.',
            stacklevel=1,
        )
