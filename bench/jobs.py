"""What is asked of a contender on a workload, and the answer in float64."""

from dataclasses import dataclass, field, fields, replace
from functools import lru_cache

import torch

from tests import dense

from .workloads import DEVICE, Workload, data_for

ROWS, SAMPLERS_TOP = 1024, 8
DIVERGENCES = ("forward_kl", "reverse_kl", "jsd", "total_variation", "lk_alpha", "lk_lambda")
# They change how the answer is found, and not the answer.
ENGINE_OPTIONS = ("backend", "chunk_size", "max_workspace", "grad_samples", "metrics", "top_logps")


@dataclass(frozen=True)
class Job:
    """`given` names the log-probs that the call gets. `mode` is "train", "frozen" (the head) or "score".

    `loss_type` may be a divergence, and `top` then says that only the teacher's top K is given.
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

    @property
    def question(self):
        """What all jobs with the same inputs and the same answer have in common."""
        options = tuple(each for each in self.options if each[0] not in ENGINE_OPTIONS)
        return replace(self, options=options, mode="train")

    @property
    def whole_teacher(self):
        return bool(self.workload.teacher_width) and not self.top


def job(loss_type="grpo", *, on=None, **options):
    own = {each.name: options.pop(each.name) for each in fields(Job) if each.name in options}
    return Job(on or Workload(), loss_type, tuple(options.items()), **own)


def inputs_for(job):
    """The loss call's keywords."""
    return _inputs(job.question)


def exact_for(job):
    """The log-probs, dX and dW."""
    question, options = job.question, dict(job.question.options)
    if job.loss_type == "cross_entropy":
        return _cross_entropy(question)
    if job.loss_type in DIVERGENCES:
        return _divergence(question)
    if job.loss_type == "score_centering":
        return _score_centering(question)
    if kind := options.pop("distillation", None):
        logps, *policy = _policy_loss(replace(question, options=tuple(options.items())))
        return logps, *map(torch.add, policy, _divergence(Job(job.workload, kind))[1:])
    return _policy_loss(question)


def _chunks(data):
    return [slice(start, start + ROWS) for start in range(0, data.ids.numel(), ROWS)]


def _truncation(job):
    return dict(job.options).get("top_k"), dict(job.options).get("top_p"), job.support


@lru_cache(maxsize=1)
def _support(workload, size):
    """The sampler's kept sets: the best tokens and the sampled one."""
    data = data_for(workload)
    hidden, ids = data.hidden.flatten(0, 1), data.ids.view(-1, 1)
    best = ((hidden[at] @ data.weight.T).scatter(1, ids[at], torch.inf) for at in _chunks(data))
    return torch.cat([logits.topk(size).indices for logits in best])


def _logits(hidden, weight):
    """Never rounded to 16 bits."""
    if hidden.element_size() > 2:
        return hidden @ weight.T
    if DEVICE == "cuda":
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return hidden.float() @ weight.float().T


def _stats(workload, hidden, weight, at, top_k, top_p, support):
    data = data_for(workload)
    logits = _logits(hidden, weight)
    if data.softcap:
        logits = data.softcap * (logits / data.softcap).tanh()
    if support:
        kept = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, _support(workload, support)[at], True)
        logits = logits.masked_fill(~kept, -torch.inf)
    return dense.stats(logits, data.ids.flatten()[at], data.mask.flatten()[at], top_k=top_k, top_p=top_p)


@lru_cache(maxsize=4)
def _scored(workload, dtype, *truncation):
    """The statistics of every token, from a matmul in `dtype`."""
    data = data_for(workload)
    hidden, weight = data.hidden.flatten(0, 1).to(dtype), data.weight.to(dtype)
    parts = [_stats(workload, hidden[at], weight, at, *truncation) for at in _chunks(data)]
    return [torch.cat(each).view_as(data.ids) for each in zip(*parts, strict=True)]


@lru_cache(maxsize=2)
def _inputs(job):
    data, inputs = data_for(job.workload), {}
    if job.top:
        hidden, weight = data.teacher[0].flatten(0, 1), data.teacher[1]
        tops = [_logits(hidden[at], weight).log_softmax(1).topk(job.top) for at in _chunks(data)]
        logps, ids = (torch.cat(each).view(*data.ids.shape, -1) for each in zip(*tops, strict=True))
        inputs |= dict(teacher_ids=ids, teacher_logps=logps)
    elif job.whole_teacher:
        inputs |= dict(teacher_hidden=data.teacher[0], teacher_head=data.teacher[1])
    if job.loss_type in (*DIVERGENCES, "cross_entropy"):
        return inputs
    generator = torch.Generator(DEVICE).manual_seed(1)
    for name in job.given:
        logps = _scored(job.workload, job.workload.dtype, *_truncation(job))[2 if name == "ref" else 0]
        # A ratio within rounding of a clip would have a gradient in one precision and none in the other.
        noise = 0.05 * torch.randn(data.ids.shape, generator=generator, device=DEVICE).clamp(-3, 3)
        inputs[f"{name}_logps"] = logps + noise
    if job.loss_type == "score_centering":
        ids, hidden = _support(job.workload, SAMPLERS_TOP), data.hidden.flatten(0, 1)
        logps = torch.cat([_logits(hidden[at], data.weight).log_softmax(1).gather(1, ids[at]) for at in _chunks(data)])
        # Every other ratio lies out of bounds, and so has a gradient.
        logps[:, 1::2] -= 2
        inputs |= dict(score_ids=ids.view(*data.ids.shape, -1), gen_score_logps=logps.view(*data.ids.shape, -1))
    if job.support:
        inputs["support_ids"] = _support(job.workload, job.support).view(*data.ids.shape, -1)
    return inputs | {"advantages": data.advantages}


def _differentiated(data, share):
    """`share` takes a chunk's hidden states, the weight and its slice. It returns its loss and its log-probs."""
    weight, logps, d_hidden = data.weight.double().requires_grad_(), [], []
    for at in _chunks(data):
        rows = data.hidden.flatten(0, 1)[at].double().requires_grad_()
        loss, found = share(rows, weight, at)
        loss.backward()
        logps.append(found.detach())
        d_hidden.append(rows.grad)
    return torch.cat(logps).view_as(data.ids), torch.cat(d_hidden), weight.grad


@lru_cache(maxsize=1)
def _cross_entropy(job):
    data = data_for(job.workload)

    def share(rows, weight, at):
        logits, ids = rows @ weight.T, data.ids.flatten()[at]
        loss = torch.nn.functional.cross_entropy(logits, ids, reduction="sum", **dict(job.options))
        return loss / data.ids.numel(), -torch.nn.functional.cross_entropy(logits.detach(), ids, reduction="none")

    return _differentiated(data, share)


@lru_cache(maxsize=1)
def _divergence(job):
    data = data_for(job.workload)
    teacher_hidden, teacher_weight = (each.flatten(0, -2).double() for each in data.teacher)

    def share(rows, weight, at):
        logq = full = (rows @ weight.T).log_softmax(1)
        if job.top:
            ids, top = (_inputs(job)[name].flatten(0, 1)[at] for name in ("teacher_ids", "teacher_logps"))
            logq = torch.cat([full.gather(1, ids), full.scatter(1, ids, -torch.inf).logsumexp(1, keepdim=True)], 1)
            logp = torch.cat([top, (1 - top.double().exp().sum(1, keepdim=True)).clamp(min=0).log()], 1)
        else:
            logp = (teacher_hidden[at] @ teacher_weight.T).log_softmax(1)
        loss = dense.divergence(job.loss_type, logq, logp).sum() / data.ids.numel()
        return loss, full.detach().gather(1, data.ids.view(-1, 1)[at])

    return _differentiated(data, share)


@lru_cache(maxsize=1)
def _score_centering(job):
    data, inputs = data_for(job.workload), _inputs(job)
    advantages = data.advantages.repeat_interleave(data.ids.shape[1])
    gen_logps, ids, gen_scores = (inputs[name].flatten(0, 1) for name in ("gen_logps", "score_ids", "gen_score_logps"))

    def share(rows, weight, at):
        full = (rows @ weight.T).log_softmax(1)
        logps, scored = full.gather(1, data.ids.view(-1, 1)[at])[:, 0], full.gather(1, ids[at])
        losses = dense.score_centering({}, logps, scored, advantages[at], gen_logps[at], ids[at], gen_scores[at])
        return losses.sum() / data.ids.numel(), logps

    return _differentiated(data, share)


@lru_cache(maxsize=1)
def _policy_loss(job):
    data, stats = data_for(job.workload), _scored(job.workload, torch.float64, *_truncation(job))
    inputs = {name: each for name, each in _inputs(job).items() if name == "advantages" or name.endswith("_logps")}
    leaves = [each.clone().requires_grad_() for each in stats]
    if job.loops:
        # Every loop has the same hidden states, so the last one's log-probs stand for the others' too.
        leaves.append(stats[0].clone().requires_grad_())
        inputs["policy"] = -data.advantages[:, None] * (leaves[0] + (job.loops - 1) * leaves[3]) / job.loops
    loss = job.loss_scale * dense.loss(job.loss_type, dict(job.options), *leaves[:3], data.mask, **inputs)
    grad_outputs = [each.flatten() for each in torch.autograd.grad(loss, leaves, materialize_grads=True)]
    if job.loops:
        grad_outputs[0] = grad_outputs[0] + grad_outputs.pop()
    used = [index for index, each in enumerate(grad_outputs) if each.any()]

    def share(rows, weight, at):
        found = _stats(job.workload, rows, weight, at, *_truncation(job))
        return sum((found[index] * grad_outputs[index][at]).sum() for index in used), found[0]

    return _differentiated(data, share)
