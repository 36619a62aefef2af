"""Per-token log-probs and entropy, for old and reference policies and for a loss that the caller writes."""

from typing import Any

import torch
from torch import Tensor

from .engine import EngineOptions, GradPrediction
from .inputs import Arguments, Batch, Boundaries, HeadLike
from .output import TokenStats
from .utils.checks import check_flag
from .utils.tracing import has_fixed_shapes


def token_stats(
    hidden: Tensor,
    head: HeadLike,
    token_ids: Tensor,
    *,
    mask: Tensor | None = None,
    cu_seqlens: Boundaries | None = None,
    segment_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    entropy: bool = True,
    full_logps: bool = False,
    top_logps: int | None = None,
    logsumexp: bool = False,
    temperature: float | Tensor = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    chunk_size: int | None = None,
    max_workspace: int | None = None,
    backend: str = "auto",
    grad_samples: int | None = None,
) -> TokenStats:
    """The log-prob of each of `token_ids`, which `hidden[..., t, :]` predicts, and the entropy there.

    Under `top_k`, `top_p` or `support_ids` both are those of the truncated softmax, and `full_logps=True` adds the
    untruncated log-probs. `score_ids` adds the log-probs at any ids, `top_logps` those of the likeliest, and
    `logsumexp` that of the logits. A bare `lm_head` carries no soft cap or logit scale: pass a `Head` for such models.
    """
    arguments = Arguments(
        hidden=hidden, head=head, token_ids=token_ids, mask=mask, cu_seqlens=cu_seqlens, segment_ids=segment_ids,
        support_ids=support_ids, score_ids=score_ids, temperature=temperature,
    )  # fmt: skip
    options = dict(top_k=top_k, top_p=top_p, chunk_size=chunk_size, max_workspace=max_workspace, backend=backend)
    compute = _compute if has_fixed_shapes(hidden) else _outside_the_graph
    return compute(arguments, options | dict(grad_samples=grad_samples), entropy, full_logps, top_logps, logsumexp)


def _compute(
    arguments: Arguments,
    options: dict[str, Any],
    entropy: bool,
    full_logps: bool,
    top_logps: int | None,
    logsumexp: bool,
) -> TokenStats:
    for name, flag in dict(entropy=entropy, full_logps=full_logps, logsumexp=logsumexp).items():
        check_flag(name, flag)
    batch = Batch(arguments, EngineOptions(**options), top_logps=top_logps, logsumexp=logsumexp)
    spec, unflatten = batch.problem.spec, batch.layout.unflatten
    asked = dict(
        full_logps=full_logps and batch.truncated, logsumexp=logsumexp, score_logps=spec.score_size or top_logps
    )
    prediction = GradPrediction(other_grads=frozenset(name for name, each in asked.items() if each))
    stats = (result := batch.run(batch.problem, prediction, full_logps)).stats
    found = TokenStats(
        logps=unflatten(stats.logps),
        entropy=unflatten(stats.entropy) if entropy and stats.entropy is not None else None,
        full_logps=unflatten(stats.logps if stats.full_logps is None else stats.full_logps) if full_logps else None,
        logsumexp=None if stats.logsumexp is None else unflatten(stats.logsumexp),
    )
    if stats.score_logps is not None and spec.score_size:
        found.score_logps = unflatten(stats.score_logps[:, : spec.score_size])
    if stats.score_logps is not None and result.picked_ids is not None and top_logps:
        found.top_logps = unflatten(stats.score_logps[:, spec.score_size :])
        found.top_ids = unflatten(result.picked_ids[:, spec.score_size :].clone(), masked=-1)
    return found


_outside_the_graph = torch.compiler.disable(_compute)
