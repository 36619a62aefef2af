"""What is asked of a contender on a workload, and the answer in float64."""

from dataclasses import dataclass, field, fields, replace
from functools import lru_cache

import torch

from tests import dense

from .workloads import DEVICE, Workload, data_for

ROWS = 1024


@dataclass(frozen=True)
class Job:
    """`given` names the log-probs that the call gets. `mode` is "train", "frozen" (the head) or "score".

    On a workload with a teacher, `loss_type` is a divergence, and `top` says that only the teacher's top K is given.
    """

    workload: Workload = field(default_factory=Workload)
    loss_type: str = "grpo"
    options: tuple = ()
    given: tuple = ("old",)
    mode: str = "train"
    loss_scale: float = 1.0
    support: int | None = None
    loops: int | None = None
    top: int | None = None


def job(loss_type="grpo", *, on=None, **options):
    own = {each.name: options.pop(each.name) for each in fields(Job) if each.name in options}
    return Job(on or Workload(), loss_type, tuple(options.items()), **own)


@dataclass(frozen=True)
class Problem:
    """A job's tensors. `inputs` are the loss call's keywords, and `exact` the log-probs, dX and dW."""

    hidden: torch.Tensor
    inputs: dict
    exact: tuple


def _stats(data, hidden, weight, rows, top_k, top_p, support):
    logits = dense.logits_of(hidden, weight, softcap=data.softcap)
    ids, mask = data.ids.flatten()[rows], data.mask.flatten()[rows]
    if support is not None:
        kept = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, support[rows], True)
        logits = logits.masked_fill(~kept, -torch.inf)
    return dense.stats(logits, ids, mask, top_k=top_k, top_p=top_p)


def _chunks(data):
    return [slice(start, start + ROWS) for start in range(0, data.ids.numel(), ROWS)]


@lru_cache(maxsize=1)
def _scored(workload, top_k, top_p, picks):
    """The float64 statistics, and the sampler's kept sets: the best tokens and the sampled one."""
    data, support = data_for(workload), None
    hidden, weight = data.hidden.flatten(0, 1), data.weight.double()
    if picks:
        best = ((hidden[at] @ data.weight.T).scatter(1, data.ids.view(-1, 1)[at], torch.inf) for at in _chunks(data))
        support = torch.cat([logits.topk(picks).indices for logits in best])
    parts = [_stats(data, hidden[at].double(), weight, at, top_k, top_p, support) for at in _chunks(data)]
    return [torch.cat(each).view_as(data.ids) for each in zip(*parts, strict=True)], support


def problem_for(job):
    return _distillation(replace(job, options=())) if job.workload.teacher_width else _policy_loss(job)


@lru_cache(maxsize=1)
def _distillation(job):
    data, d_hidden, logps, cached = data_for(job.workload), [], [], []
    weight, teacher_weight = data.weight.double().requires_grad_(), data.teacher[1].double()
    for at in _chunks(data):
        rows = data.hidden.flatten(0, 1)[at].double().requires_grad_()
        logq = (rows @ weight.T).log_softmax(1)
        logp = (data.teacher[0].flatten(0, 1)[at].double() @ teacher_weight.T).log_softmax(1)
        logps.append(logq.detach().gather(1, data.ids.view(-1, 1)[at]))
        if job.top:
            logp, ids = logp.float().topk(job.top)
            cached.append((ids, logp))
            logq, logp = (dense.top_k_outcomes(each, "bucket") for each in (logq.gather(1, ids), logp.double()))
        (dense.divergence(job.loss_type, logq, logp).sum() / data.ids.numel()).backward()
        d_hidden.append(rows.grad)
    names = ("teacher_ids", "teacher_logps") if job.top else ("teacher_hidden", "teacher_head")
    given = [torch.cat(each).view(*data.ids.shape, -1) for each in zip(*cached, strict=True)] or data.teacher
    exact = torch.cat(logps).view_as(data.ids), torch.cat(d_hidden), weight.grad
    return Problem(data.hidden, dict(zip(names, given, strict=True)), exact)


@lru_cache(maxsize=1)
def _policy_loss(job):
    data, options = data_for(job.workload), dict(job.options)
    truncation = options.get("top_k"), options.get("top_p")
    stats, support = _scored(job.workload, *truncation, job.support)
    generator = torch.Generator(DEVICE).manual_seed(1)
    inputs = {} if job.loss_type == "cross_entropy" else {"advantages": data.advantages}
    for name in job.given:
        noise = 0.05 * torch.randn(data.ids.shape, generator=generator, device=DEVICE)
        inputs[f"{name}_logps"] = stats[2 if name == "ref" else 0].float() + noise

    leaves = [each.clone().requires_grad_() for each in stats]
    more = {}
    if job.loops:
        # Every loop has the same hidden states, so the last one's log-probs stand for the others' too.
        leaves.append(stats[0].clone().requires_grad_())
        more["policy"] = -data.advantages[:, None] * (leaves[0] + (job.loops - 1) * leaves[3]) / job.loops
    loss = job.loss_scale * dense.loss(job.loss_type, options, *leaves[:3], data.mask, **inputs, **more)
    grad_outputs = [each.flatten() for each in torch.autograd.grad(loss, leaves, materialize_grads=True)]
    if job.loops:
        grad_outputs[0] = grad_outputs[0] + grad_outputs.pop()

    hidden, weight = (each.double().requires_grad_() for each in (data.hidden.flatten(0, 1), data.weight))
    d_hidden = []
    for at in _chunks(data) if job.mode != "score" else []:
        rows = hidden[at].detach().requires_grad_()
        found = _stats(data, rows, weight, at, *truncation, support)
        sum(
            (each * grad_output[at]).sum()
            for each, grad_output in zip(found, grad_outputs, strict=True)
            if grad_output.any()
        ).backward()
        d_hidden.append(rows.grad)
    if support is not None:
        inputs["support_ids"] = support.view(*data.ids.shape, -1)
    stacked = data.hidden.repeat(job.loops, 1, 1, 1) if job.loops else data.hidden
    return Problem(stacked, inputs, (stats[0], torch.cat(d_hidden) if d_hidden else None, weight.grad))
