"""The first call in a new process, and then calls at new lengths. Prints JSON."""

import json
import os
from functools import partial
from pathlib import Path

import torch

from fused_head import PolicyLoss

from .measure import seconds
from .workloads import Workload, data_for


def step(data, length):
    hidden, weight = data.hidden[:, :length].detach().requires_grad_(), data.weight.detach().requires_grad_()
    PolicyLoss()(hidden, weight, data.ids[:, :length], advantages=data.advantages).loss.backward()


def kernels():
    return len(list(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.cubin")))


if __name__ == "__main__":
    data = data_for(Workload())
    torch.cuda.synchronize()
    found = {"first_s": seconds(partial(step, data, 2048)), "first_kernels": kernels()}
    found["later_s"] = max(seconds(partial(step, data, length)) for length in (1777, 1024, 37))
    print(json.dumps(found | {"later_kernels": kernels() - found["first_kernels"]}))
