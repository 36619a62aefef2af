"""Per-token log-probs and entropy, for old and reference policies and for a loss that the caller writes."""

from typing import Any, Literal

from torch import Tensor

from .engine import EngineOptions, GradPrediction
from .inputs import Arguments, Batch, Boundaries, HeadLike, enter
from .output import TokenStats
from .utils.checks import check_flag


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
    is_top1: bool = False,
    log_sum_sq_probs: bool = False,
    temperature: float | Tensor = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    chunk_size: int | None = None,
    max_workspace: int | None = None,
    backend: Literal["auto", "triton", "torch"] = "auto",
    grad_samples: int | None = None,
) -> TokenStats:
    """The log-prob of each of `token_ids`, which `hidden[..., t, :]` predicts, and the entropy there.

    Under `top_k`, `top_p` or `support_ids` both are those of the truncated softmax, and `full_logps=True` adds the
    untruncated log-probs. `score_ids` adds the log-probs at any ids, `top_logps` those of the likeliest, and
    `logsumexp` that of the logits. `is_top1` adds whether each token is the likeliest, and `log_sum_sq_probs` the
    logarithm of the sum of the squared probabilities.

    `grad_samples` estimates the gradients from that many entries of each row. `chunk_size` is in tokens, and
    `max_workspace` is a memory budget in bytes. A bare `lm_head` carries no soft cap or logit scale: pass a `Head` for
    such models.
    """
    arguments = Arguments(
        hidden=hidden, head=head, token_ids=token_ids, mask=mask, cu_seqlens=cu_seqlens, segment_ids=segment_ids,
        support_ids=support_ids, score_ids=score_ids, temperature=temperature,
    )  # fmt: skip
    options = dict(
        top_k=top_k, top_p=top_p, chunk_size=chunk_size, max_workspace=max_workspace, backend=backend,
        grad_samples=grad_samples,
    )  # fmt: skip
    wanted = dict(
        entropy=entropy, full_logps=full_logps, logsumexp=logsumexp, is_top1=is_top1, log_sum_sq_probs=log_sum_sq_probs
    )
    return enter(_compute, hidden, arguments, options, wanted, top_logps)


def _compute(
    arguments: Arguments, options: dict[str, Any], wanted: dict[str, bool], top_logps: int | None
) -> TokenStats:
    for name, flag in wanted.items():
        check_flag(name, flag)
    on_request = [name for name in wanted if wanted[name] and name not in ("entropy", "full_logps")]
    batch = Batch(arguments, EngineOptions(**options), top_logps=top_logps, outputs=on_request)
    if arguments.support_ids is not None and options["grad_samples"] and not wanted["full_logps"]:
        raise ValueError(
            "grad_samples has no effect under support_ids without full_logps, since the exact gradient then reads only "
            "the kept ids; leave it out."
        )
    if wanted["is_top1"] and arguments.support_ids is not None:
        raise ValueError("is_top1 ranks the whole vocabulary; leave out support_ids.")

    score_size, unflatten = batch.problem.spec.score_size, batch.layout.unflatten
    has_gradient = dict(
        full_logps=wanted["full_logps"] and batch.truncated,
        logsumexp=wanted["logsumexp"],
        score_logps=score_size or top_logps,
    )
    prediction = GradPrediction(other_grads=frozenset(name for name in has_gradient if has_gradient[name]))
    stats = batch.run(batch.problem, prediction, wanted["full_logps"])

    out = TokenStats(unflatten(stats.logps), None, None)
    if wanted["entropy"] and stats.entropy is not None:
        out.entropy = unflatten(stats.entropy)
    if wanted["full_logps"]:
        out.full_logps = unflatten(stats.logps if stats.full_logps is None else stats.full_logps)
    for name in on_request:
        setattr(out, name, unflatten(getattr(stats, name)))
    if stats.score_logps is not None and score_size:
        out.score_logps = unflatten(stats.score_logps[:, :score_size])
    if stats.score_logps is not None and stats.picked_ids is not None and top_logps:
        out.top_logps = unflatten(stats.score_logps[:, score_size:])
        out.top_ids = unflatten(stats.picked_ids[:, score_size:], masked=-1)
    return out
