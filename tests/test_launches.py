"""How many kernels and copies a call launches, and how often it reads from the device. Nothing here is timed.

Without a GPU the count is of the operators and the Triton kernels that would be launched on one. With a GPU it is
also held to what the profiler sees.
"""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fused_head import PolicyLoss, linear_cross_entropy
from fused_head.engine.schedules import gradients
from fused_head.inputs import layout, sequences

from .cases import DEVICE, make_case

pytestmark = pytest.mark.triton_only
CASE = make_case(torch.bfloat16, shape=(4, 10), width=16, vocabulary=64)
CASE.mask[:] = torch.arange(10) < 8
INPUTS = CASE.rollout("old") | dict(mask=CASE.mask)
LABELS = CASE.ids.masked_fill(~CASE.mask, -100)


class Work(TorchDispatchMode):
    """The names of what is launched, and of what is read."""

    def __init__(self, monkeypatch):
        from fused_head.engine.backends import triton

        super().__init__()
        self.launches, self.reads = [], []
        self.count_as(monkeypatch, triton, "launch", lambda kernel, *_, **__: [kernel.__name__])
        self.count_as(monkeypatch, gradients, "matmul", lambda *_, **__: ["matmul"])
        for module in (layout, sequences):
            self.count_as(monkeypatch, module, "on_device", lambda *_, **__: ["copy to the device"])
        self.count_as(monkeypatch, layout, "on_host", self.joined_read)
        for name in ("tolist", "numpy", "cpu"):
            self.count_as(monkeypatch, torch.Tensor, name, lambda *_, name=name, **__: self.read(name))
        # The tests fill each new buffer with NaN.
        for owner, name in ((torch, "empty_like"), (torch.Tensor, "new_empty")):
            monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
        self.is_inside = False

    def count_as(self, monkeypatch, owner, name, launches):
        function = getattr(owner, name)

        def counted(*arguments, **keywords):
            if self.is_inside:
                return function(*arguments, **keywords)
            self.launches += launches(*arguments, **keywords)
            self.is_inside = True
            try:
                with _disable_current_modes():
                    return function(*arguments, **keywords)
            finally:
                self.is_inside = False

        monkeypatch.setattr(owner, name, counted)

    def read(self, name):
        self.reads.append(name)
        return ["copy to the host"]

    def joined_read(self, *tensors):
        return ["cat"] * (sum(each is not None for each in tensors) > 1) + self.read("on_host")

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, result = operator.overloadpacket.__name__, operator(*args, **kwargs or {})
        if {torch.Tag.data_dependent_output} & set(operator.tags) or name == "nonzero":
            self.launches += self.read(name)
        elif not (
            operator.is_view
            or "empty" in name
            or name in ("_unsafe_view", "promote_types")
            or getattr(result, "shape", 0) == (0,)
        ):
            self.launches.append(name)
        return result


def grpo(hidden, weight, **options):
    inputs = INPUTS | options.pop("inputs", {})
    return PolicyLoss("grpo", backend="triton", **options)(hidden, weight, CASE.ids, **inputs).loss


def cross_entropy(hidden, weight, target=CASE.ids, **options):
    return linear_cross_entropy(hidden, weight, target, backend="triton", **options)


def advantages(*values):
    return dict(inputs=dict(advantages=torch.tensor(values, device=DEVICE)))


# A call, and the most launches that it may take with its backward pass.
CALLS = {
    "cross-entropy": (cross_entropy, 16),
    "cross-entropy, ignored labels": (partial(cross_entropy, target=LABELS), 19),
    "cross-entropy, 8 chunks": (partial(cross_entropy, chunk_size=5), 69),
    "grpo": (grpo, 40),
    "grpo, 8 chunks": (partial(grpo, chunk_size=4), 180),
    "grpo, a sequence without an advantage": (partial(grpo, **advantages(1.0, 0, -1, 2)), 49),
    "grpo, no advantage at all": (partial(grpo, **advantages(0.0, 0, 0, 0)), 41),
}


@pytest.mark.parametrize("name", CALLS)
def test_launches_and_reads(backend, monkeypatch, name):
    (call, most), leaves = CALLS[name], CASE.leaves()[:2]
    with Work(monkeypatch) as work:
        loss = call(*leaves)
        assert work.reads == ["on_host"]
        torch.autograd.grad(loss, leaves)
    assert work.reads == ["on_host"]
    assert len(work.launches) <= most, Counter(work.launches)
    assert work.launches.count("logit_tiles") == (8 if "8 chunks" in name else 1 + ("without" in name))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_the_profiler_sees_no_more(backend, monkeypatch, name):
    (call, most), leaves = CALLS[name], CASE.leaves()[:2]
    for owner, allocate in ((torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, allocate, getattr(owner, allocate).__wrapped__)
    torch.autograd.grad(call(*leaves), leaves)
    with profile(activities=[ProfilerActivity.CUDA]) as seen:
        torch.autograd.grad(call(*leaves), leaves)
        torch.cuda.synchronize()
    names = [event.name for event in seen.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    # cuBLAS may add a memset or a reduction to a matmul.
    names = [each for each in names if not each.startswith("Memset") and "splitK" not in each]
    assert sum("DtoH" in each for each in names) == 1 and len(names) <= most, Counter(each[:60] for each in names)
