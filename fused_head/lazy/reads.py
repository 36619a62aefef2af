"""The operations on lazy logits that the engine answers.

Each function takes the logits' record, their dtype, and the operation's arguments after the logits. It returns None
for a form that needs real logits.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..cross_entropy import linear_cross_entropy
from ..engine import Head, autocast_dtype
from ..output import TokenStats
from ..stats import token_stats
from .record import LOGSUMEXP, LazyOptions, Record


def answer(name: str, record: Record, logits: Tensor, args: Any, kwargs: Any) -> Any:
    if record.is_slice and name == "max":
        # Megatron finds the likeliest id so, in each rank's own columns.
        record = replace(record, head=replace(record.head, group=None), is_slice=False, vocabulary=None)
    if record.is_slice or not logits.numel() or "out" in kwargs or "axis" in kwargs:
        return None
    result = READS[name](record, logits.dtype, *args, **kwargs)
    if result is None:
        return None
    record.call.is_read = True
    return result.to(logits.device) if isinstance(result, Tensor) else result


def _cross_entropy(
    record: Record,
    dtype: torch.dtype,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    hidden, options = record.hidden, record.call.options
    has_indices = target.dtype == torch.long and target.shape == hidden.shape[:-1]
    is_usual = size_average is None and reduce is None and (weight is None or not weight.requires_grad)
    if not (has_indices and is_usual and record.is_vocabulary(min(hidden.dim() - 1, 1))):
        return None
    if record.logp_factor not in (None, 1):
        return None
    if label_smoothing and options.label_smoothing:
        raise ValueError("Both accelerate_model and the cross_entropy have a label_smoothing; leave out one of them.")
    dtype = dtype if dtype == torch.float64 or autocast_dtype(hidden.device) is None else torch.float32
    target = target.to(hidden.device)
    with record.call.autocast(hidden.device):
        loss = linear_cross_entropy(
            hidden,
            _head(record, lambda: target != ignore_index),
            target,
            weight=None if weight is None else weight.to(hidden.device),
            reduction=reduction,  # type: ignore[arg-type]
            ignore_index=ignore_index,
            label_smoothing=label_smoothing or options.label_smoothing,
            z_loss_coef=options.z_loss_coef,
            **options.engine_options,
        )
    record.call.has_cross_entropy = True
    return loss.to(dtype)


def _nll_loss(record: Record, *args: Any, **kwargs: Any) -> Tensor | None:
    return _cross_entropy(record, *args, **kwargs) if record.logp_factor == 1 else None


def cross_entropy_with(options: LazyOptions, logits: Tensor, target: Tensor, **keywords: Any) -> Tensor:
    """What `_cross_entropy` computes, from real logits."""
    smoothing = keywords.pop("label_smoothing", 0.0) or options.label_smoothing
    loss = functional.cross_entropy(logits, target, label_smoothing=smoothing, **keywords)
    live = target != keywords["ignore_index"]
    z_loss = options.z_loss_coef * logits.logsumexp(min(logits.dim() - 1, 1)).square() * live
    if keywords["reduction"] == "none":
        return loss + z_loss
    return loss + z_loss.sum() / (live.sum().clamp(min=1) if keywords["reduction"] == "mean" else 1)


def _gather(record: Record, dtype: torch.dtype, dim: Any, index: Tensor, *, sparse_grad: bool = False) -> Tensor | None:
    if not record.is_vocabulary(dim) or index.dim() != record.hidden.dim() or index.dtype != torch.long:
        return None
    ids = index.movedim(dim, -1)
    if ids.shape != (*record.hidden.shape[:-1], 1):
        return None
    # The engine would take -100 for a masked position.
    stats = _stats(record, ids.clamp(min=-1).to(record.hidden.device))
    values = stats.logps + stats.logsumexp if record.logp_factor is None else stats.logps * record.logp_factor
    return _shaped(record, values, keepdim=True).to(dtype)


def _take_along_dim(record: Record, dtype: torch.dtype, indices: Tensor, dim: Any = None) -> Tensor | None:
    return _gather(record, dtype, dim, torch.where(indices < 0, indices + _vocabulary(record), indices))


def _logsumexp(record: Record, dtype: torch.dtype, dim: Any, keepdim: bool = False) -> Tensor | None:
    if not record.is_vocabulary(_only(dim)) or record.logp_factor is not None:
        return None
    return _shaped(record, _shared_logsumexp(record), keepdim).to(_reduced_dtype(torch.logsumexp, record, dtype))


def _argmax(record: Record, dtype: torch.dtype, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    if not record.is_vocabulary(dim) or (record.logp_factor or 1) < 0:
        return None
    with torch.no_grad():
        return _shaped(record, _stats(record, None, top_logps=1).top_ids, keepdim)


def _max(record: Record, dtype: torch.dtype, dim: Any = None, keepdim: bool = False, **others: Any) -> Any:
    if torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling() or others or not isinstance(dim, int):
        return None
    if not record.is_vocabulary(dim) or record.logp_factor is not None:
        return None
    stats = _stats(record, None, top_logps=1)
    largest = (stats.top_logps[:, 0] + stats.logsumexp).to(dtype)
    return torch.return_types.max((_shaped(record, largest, keepdim), _shaped(record, stats.top_ids, keepdim)))


def _sum(
    record: Record, own_dtype: torch.dtype, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor | None:
    if not record.is_vocabulary(_only(dim)):
        return None
    sums = _row_means(record) * _vocabulary(record)
    return _shaped(record, sums, keepdim).to(dtype or _reduced_dtype(torch.sum, record, own_dtype))


def _mean(
    record: Record, own_dtype: torch.dtype, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor | None:
    if dim is None and not keepdim:
        return _row_means(record).mean().to(dtype or own_dtype)
    if not record.is_vocabulary(_only(dim)):
        return None
    return _shaped(record, _row_means(record), keepdim).to(dtype or own_dtype)


def _row_means(record: Record) -> Tensor:
    head, rows, factor = record.head, record.hidden.reshape(-1, record.hidden.shape[-1]), record.logp_factor
    if record.cap is not None or record.low_rank is not None or head.group is not None:
        ids, options = rows.new_zeros(rows.shape[0], dtype=torch.long), record.call.options.engine_options
        with record.call.autocast(rows.device):
            logps = -linear_cross_entropy(rows, _head(record), ids, reduction="none", label_smoothing=1.0, **options)
        return logps + _shared_logsumexp(record) if factor is None else logps * factor
    # The mean logit is that of the weight's mean row, so this takes no pass of its own.
    dtype = torch.promote_types(head.weight.dtype, torch.float32)
    sums = (rows * head.weight.sum(0, dtype=dtype)).sum(1)
    sums = sums if head.bias is None else sums + head.bias.sum(dtype=dtype)
    means = sums * (record.scale / head.weight.shape[0])
    return means if factor is None else (means - _shared_logsumexp(record)) * factor


def _stats(record: Record, ids: Tensor | None, **outputs: Any) -> Any:
    """The `TokenStats` of the flat rows, with their logsumexp."""
    rows = record.hidden.reshape(-1, record.hidden.shape[-1])
    ids = rows.new_zeros(rows.shape[0], dtype=torch.long) if ids is None else ids.flatten()
    with record.call.autocast(rows.device):
        stats: TokenStats = token_stats(
            rows, _head(record), ids, entropy=False, logsumexp=True, **outputs, **record.call.options.engine_options
        )
    if _may_share() and stats.logsumexp is not None:
        LOGSUMEXP[record] = stats.logsumexp
    return stats


def _shared_logsumexp(record: Record) -> Tensor:
    earlier = LOGSUMEXP.get(record) if _may_share() else None
    if earlier is None or (torch.is_grad_enabled() and not earlier.requires_grad):
        return _stats(record, None).logsumexp.clone()
    return earlier.clone()


def _may_share() -> bool:
    """A checkpoint must save the same tensors when it runs again."""
    return not torch.compiler.is_dynamo_compiling() and not torch._C._autograd._top_saved_tensors_default_hooks(False)


def _head(record: Record, live: Callable[[], Tensor] | None = None) -> Head:
    """Under LoRA, the engine's rows get the call's own low-rank columns. It keeps the `live` rows in their order."""
    if record.low_rank is None:
        return record.scaled_head()
    low_rank = record.low_rank.reshape(-1, record.low_rank.shape[-1])

    def down(rows: Tensor) -> Tensor:
        return low_rank if live is None or rows.shape[0] == low_rank.shape[0] else low_rank[live().flatten()]

    return replace(record.scaled_head(), down=down)  # type: ignore[call-arg]


def _vocabulary(record: Record) -> int:
    return record.vocabulary or record.head.weight.shape[0]


def _only(dim: Any) -> Any:
    return dim[0] if isinstance(dim, (tuple, list)) and len(dim) == 1 else dim


def _shaped(record: Record, values: Tensor, keepdim: bool) -> Tensor:
    values = values.reshape(record.hidden.shape[:-1])
    return values.unsqueeze(record.axis) if keepdim else values


def _reduced_dtype(reduce: Callable[..., Tensor], record: Record, dtype: torch.dtype) -> torch.dtype:
    """Autocast widens some reductions, on some devices."""
    return reduce(record.hidden.new_empty(0, 1, dtype=dtype), 1).dtype


READS: dict[str, Callable[..., Any]] = {
    "cross_entropy": _cross_entropy,
    "nll_loss": _nll_loss,
    "gather": _gather,
    "take_along_dim": _take_along_dim,
    "logsumexp": _logsumexp,
    "argmax": _argmax,
    "max": _max,
    "sum": _sum,
    "mean": _mean,
}
