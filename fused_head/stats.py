"""Per-token log-probs and entropy, for old and reference policies and for a loss that the caller writes."""

import torch
from torch import Tensor

from .boundaries import Boundaries
from .engine import Forecast, Settings, Stats
from .engine.checks import check_flag
from .heads import HeadLike
from .layout import Layout
from .output import TokenStats
from .scoring import Scorer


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
    scorer = Scorer(
        hidden,
        head,
        token_ids,
        mask=mask,
        cu_seqlens=cu_seqlens,
        segment_ids=segment_ids,
        temperature=temperature,
        support_ids=support_ids,
        settings=Settings(top_k, top_p, chunk_size, max_workspace, backend),
    )
    return restored(scorer.layout, scorer.stats(Forecast(), full_logps), entropy, full_logps)


def restored(layout: Layout, stats: Stats, entropy: bool, full_logps: bool = False) -> TokenStats:
    full = stats.logps if stats.full_logps is None else stats.full_logps
    return TokenStats(
        layout.restore(stats.logps),
        layout.restore(stats.entropy) if entropy and stats.entropy is not None else None,
        layout.restore(full) if full_logps else None,
    )
