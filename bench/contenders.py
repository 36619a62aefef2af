"""Each contender makes a step: a function that runs a job forward and backward, and returns log-probs, dX and dW.

Ours take the package as well, which may be an earlier release.
"""

from functools import partial
from unittest.mock import patch

import torch

import fused_head
from fused_head.engine import devices
from fused_head.engine import problem as engine_problem

from .jobs import inputs_for
from .workloads import DEVICE, data_for


def floors(workload, with_teacher):
    """The bare matmuls into ready outputs, in chunks of 4,096 rows and, where that fits, whole."""
    data = data_for(workload)
    # Many CPUs only emulate bf16.
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    hidden = (data.hidden[data.mask] if workload.lengths else data.hidden.flatten(0, 1)).to(dtype)
    weight = torch.nn.functional.pad(data.weight.to(dtype), (0, 0, 0, -len(data.weight) % 128))
    sizes = {min(size, len(hidden)) for size in (4096, len(hidden)) if size * len(weight) < 2**33}
    logits, d_hidden, d_weight = hidden.new_empty(max(sizes), len(weight)), torch.empty_like(hidden), weight.clone()

    teacher = [each.flatten(0, -2).to(dtype) for each in data.teacher] if with_teacher else None

    def floor(size):
        for index, (rows, d_rows) in enumerate(zip(hidden.split(size), d_hidden.split(size), strict=True)):
            if teacher:
                scored = logits[: len(rows), : len(teacher[1])]
                torch.mm(teacher[0][index * size :][:size], teacher[1].T, out=scored)
            chunk = torch.mm(rows, weight.T, out=logits[: len(rows)])
            torch.mm(chunk, weight, out=d_rows)
            torch.mm(chunk.T, rows, out=d_weight)

    return [lambda size=size: floor(size) for size in sizes]


def step_of(job, forward):
    """`forward` takes the hidden states and the weight, and returns the loss and the log-probs."""
    data = data_for(job.workload)
    hidden = data.hidden.repeat(job.loops, 1, 1, 1) if job.loops else data.hidden
    hidden = hidden.detach().requires_grad_(job.mode != "score")
    weight = data.weight.detach().requires_grad_(job.mode == "train")

    def step():
        loss, logps = forward(hidden, weight)
        if job.mode != "score":
            (loss if job.loss_scale == 1 else loss * job.loss_scale).backward()
        gradients, hidden.grad, weight.grad = (hidden.grad, weight.grad), None, None
        return None if logps is None else logps.detach(), *gradients

    return step


def under_own_loss(job, logps_of):
    """A step for a kernel that gives log-probs, with off-policy GRPO in plain PyTorch on top."""
    data, inputs = data_for(job.workload), inputs_for(job)
    weights = data.mask / data.mask.sum(1, keepdim=True) / len(data.mask)
    advantages = inputs["advantages"][:, None]

    def forward(hidden, weight):
        logps = logps_of(hidden.flatten(0, 1), weight, data.ids.flatten()).view_as(data.ids).float()
        ratio = (logps - inputs["old_logps"]).exp()
        return -(torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) * weights).sum(), logps

    return step_of(job, forward)


def policy_loss(job, package=fused_head, wrap=lambda forward: forward):
    data, inputs = data_for(job.workload), inputs_for(job)
    loss_fn = package.PolicyLoss(job.loss_type, **dict(job.options))

    def forward(hidden, weight):
        out = loss_fn(hidden, package.Head(weight, softcap=data.softcap), data.ids, mask=data.mask, **inputs)
        return out.loss, out.logps

    return step_of(job, wrap(forward))


def mean_cross_entropy(job, loss_of):
    """A step for a function from flat hidden states, the weight and flat ids to the mean loss."""
    ids = data_for(job.workload).ids.flatten()
    return step_of(job, lambda hidden, weight: (loss_of(hidden.flatten(0, 1), weight, ids), None))


def linear_cross_entropy(job, package=fused_head):
    return mean_cross_entropy(job, partial(package.linear_cross_entropy, **dict(job.options)))


def whole_graph(function, package):
    if package is fused_head:
        # Dynamo refuses a function once it has compiled it eight times.
        torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def compiled_policy_loss(job, package=fused_head):
    """The graph returns the log-probs beside the loss."""
    return policy_loss(job, package, partial(whole_graph, package=package))


def compiled_cross_entropy(job, package=fused_head):
    return mean_cross_entropy(job, whole_graph(package.linear_cross_entropy, package))


def before_hopper(job, package=fused_head):
    """The first matmul as an A100 or an L40 runs it: their tile, and loads through pointers."""
    if package is not fused_head:
        raise NotImplementedError("needs the engine's private names")
    step, tile = policy_loss(job), devices.tiling_for((8, 0), job.workload.dtype, job.workload.width)
    return patch.object(engine_problem, "tiling_on", lambda *_: tile)(step)


def captured(job, package=fused_head):
    """The whole step in a CUDA graph."""
    step = (linear_cross_entropy if job.loss_type == "cross_entropy" else policy_loss)(job, package)
    if DEVICE != "cuda":
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    # The step owns the tensors that the graph reads.
    return lambda _=step: graph.replay() or results


def token_stats(job, package=fused_head):
    return under_own_loss(job, lambda *arguments: package.token_stats(*arguments, **dict(job.options)).logps)


def distillation_loss(job, package=fused_head):
    data, inputs = data_for(job.workload), inputs_for(job)
    loss_fn = package.DistillationLoss(job.loss_type, **dict(job.options))

    def forward(hidden, weight):
        out = loss_fn(hidden, weight, data.ids, mask=data.mask, **inputs)
        return out.loss, out.logps

    return step_of(job, forward)
