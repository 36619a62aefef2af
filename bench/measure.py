"""Time and error of one step."""

import gc
import time
from statistics import median

import torch

from .workloads import DEVICE

# A card that is limited by its power takes a step or two to settle at the clock that the step's work allows.
WARM_STEPS, WARM_SECONDS = 2, 0.3


def finished(step):
    """Run `step` to its end on the device, and drop its result."""
    step()
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def repeated(step, calls):
    def steps():
        for _ in range(calls):
            step()

    return step if calls == 1 else steps


def seconds(step):
    start = time.perf_counter()
    finished(step)
    return time.perf_counter() - start


def device_seconds(step):
    """By CUDA events. The device is idle at the start, so the time that it waits for the CPU counts."""
    if DEVICE != "cuda":
        return seconds(step)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    step()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1e3


def steady_seconds(step, about=0.0):
    """The time of `step` after untimed ones of its own: fewer of those, if it takes `about` so long."""
    for count in range(1, WARM_STEPS + 1):
        if count * about <= WARM_SECONDS:
            step()
    return device_seconds(step)


def in_turns(steps, rounds, about):
    """Each step's steady times. They take turns, back and forth, since the card's clock drifts."""
    times = {name: [] for name in steps}
    gc.disable()
    try:
        for index in range(rounds):
            for name in reversed(steps) if index % 2 else steps:
                times[name].append(steady_seconds(steps[name], about[name]))
    finally:
        gc.enable()
    return times


def median_ratio(times, beside):
    return median(ours / theirs for ours, theirs in zip(times, beside, strict=True))


def device_works():
    """After an illegal access, every later call of the process fails."""
    try:
        return bool(torch.ones(1, device=DEVICE))
    except RuntimeError:
        return False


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
