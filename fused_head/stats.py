"""Per-token log-probs and entropy, for old and reference policies and for a loss that the caller writes."""

import torch
from torch import Tensor

from . import engine
from .engine import EngineOptions, GradPrediction
from .inputs import Arguments, Batch, Boundaries, HeadLike
from .output import TokenStats
from .utils.checks import by_name, check_flag


@torch.compiler.disable
def token_stats(
    hidden: Tensor,
    head: HeadLike,
    token_ids: Tensor,
    *,
    mask: Tensor | None = None,
    cu_seqlens: Boundaries | None = None,
    segment_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    entropy: bool = True,
    full_logps: bool = False,
    temperature: float | Tensor = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    chunk_size: int | None = None,
    max_workspace: int | None = None,
    backend: str = "auto",
) -> TokenStats:
    """The log-prob of each of `token_ids`, which `hidden[..., t, :]` predicts, and the entropy there.

    Under `top_k`, `top_p` or `support_ids` both are those of the truncated softmax, and `full_logps=True` adds the
    untruncated log-probs. A bare `lm_head` carries no soft cap or logit scale: pass a `Head` for such models.
    """
    check_flag("entropy", entropy)
    check_flag("full_logps", full_logps)
    batch = Batch(by_name(Arguments, locals()), by_name(EngineOptions, locals()))
    stats, unflatten = engine.run(batch.problem, GradPrediction(), full_logps).stats, batch.layout.unflatten
    return TokenStats(
        logps=unflatten(stats.logps),
        entropy=unflatten(stats.entropy) if entropy and stats.entropy is not None else None,
        full_logps=unflatten(stats.logps if stats.full_logps is None else stats.full_logps) if full_logps else None,
    )
