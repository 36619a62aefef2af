"""Time and error of one step."""

import time
from statistics import median

import torch

from .workloads import DEVICE


def finished(step):
    """Run `step` to its end on the device, and drop its result."""
    step()
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def seconds(step):
    start = time.perf_counter()
    finished(step)
    return time.perf_counter() - start


def launch_seconds(count=200):
    """How long the host takes for one tiny operation. On a shared machine that varies, and short calls follow it."""
    one = torch.ones(1, device=DEVICE)
    return median(seconds(lambda: [one + one for _ in range(count)]) for _ in range(9)) / count


def errors(result, exact):
    """The log-probs' largest and 99th-percentile error, and the gradients' relative L2 errors."""
    found = {}
    if result[0] is not None:
        gaps = (result[0] - exact[0]).abs()
        found |= {"logp": gaps.max().item(), "logp_p99": gaps.quantile(0.99).item()}
    for name, ours, truth in zip(("d_hidden", "d_weight"), result[1:], exact[1:], strict=True):
        if ours is not None:
            # Loops that share their hidden states add their gradients.
            ours = ours.double().view(-1, *truth.shape).sum(0)
            found[name] = ((ours - truth).norm() / truth.norm()).item()
    return found
