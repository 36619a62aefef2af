"""A float32 head under bf16 hidden states: float32's log-probs and bf16's gradients, from bf16 matmuls."""

from functools import partial

import pytest
import torch

from fused_head import token_stats
from fused_head.engine import devices

from . import test_distillation
from .cases import DEVICE, assert_matches, dense_loss, dense_stats, make_case, our_loss, our_stats

pytestmark = pytest.mark.every_tile(slow=True)


def with_float32_head(case):
    """Its low bits matter: rounding it to bf16 moves the log-probs by about 1e-2."""
    return case.but(weight=case.weight.float() * (1 + case.noise(9, case.weight.shape) / 300))


def assert_accurate(found, oracle):
    exact = oracle(torch.float64)
    assert (found["d_hidden"].dtype, found["d_weight"].dtype) == (torch.bfloat16, torch.float32)
    assert all((found[name] - exact[name]).abs().max() < 2e-4 for name in found if not name.startswith("d_"))
    assert_matches({name: found[name] for name in found if name.startswith("d_")}, oracle, torch.bfloat16)


@pytest.mark.parametrize("options", [{}, dict(chunk_size=4), dict(chunk_size=4, entropy_coef=0.1)], ids=str)
def test_policy_loss(backend, options):
    case = with_float32_head(make_case(torch.bfloat16, (2, 5), width=21, bias=True))
    inputs = case.rollout("old")
    found = our_loss(case, "sapo", inputs, backend=backend, **options)
    assert_accurate(found, partial(dense_loss, case, kind="sapo", inputs=inputs, **options))


@pytest.mark.parametrize("way", ["recomputed", "sampled", "support_ids"])
def test_token_stats(backend, way):
    case = with_float32_head(make_case(torch.bfloat16, (2, 5), vocabulary=60))
    support = dict(support_ids=torch.stack([case.ids, case.ids // 2, case.ids // 3], -1))
    options = {"recomputed": dict(chunk_size=4), "sampled": dict(grad_samples=64), "support_ids": support}[way]
    assert_accurate(our_stats(case, backend=backend, **options), partial(dense_stats, case, **options))


@pytest.mark.parametrize("form", [test_distillation.whole, test_distillation.top])
def test_both_heads_of_a_distillation(backend, form):
    case, teacher = map(with_float32_head, test_distillation.pair(torch.bfloat16))
    found = test_distillation.ours(case, form(teacher), "reverse_kl", chunk_size=4, backend=backend)
    assert_accurate(found, partial(test_distillation.oracle, case, form(teacher), "reverse_kl"))


def test_inputs_that_are_all_float32_keep_its_accuracy(backend):
    case = with_float32_head(make_case(torch.bfloat16, (2, 5)))
    case = case.but(hidden=case.hidden.float())
    assert_matches(our_stats(case, backend=backend), partial(dense_stats, case), torch.float32)


@pytest.mark.parametrize(
    ("device", "hip", "capability", "kernels", "bf16_matmul"),
    [
        ("cuda", None, (9, 0), True, True),
        ("cuda", None, (7, 5), False, False),
        ("cuda", "7.0", (9, 4), False, True),
        ("xpu", None, None, False, torch.__version__ >= "2.13"),
        ("cpu", None, None, False, False),
    ],
)
def test_what_each_kind_of_device_runs(monkeypatch, device, hip, capability, kernels, bf16_matmul):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert devices.runs_kernels.__wrapped__(torch.device(device)) == kernels
    assert devices.has_16_bit_matmul.__wrapped__(torch.device(device), torch.bfloat16) == bf16_matmul


def test_auto_takes_the_torch_back_end_where_the_kernels_do_not_run(monkeypatch):
    case = make_case(torch.bfloat16)
    monkeypatch.setattr("fused_head.engine.problem.runs_kernels", lambda _: False)
    monkeypatch.setattr("fused_head.engine.problem.tiling_on", None)
    found, expected = (
        token_stats(case.hidden, case.weight, case.ids, backend=each).logps for each in ("auto", "torch")
    )
    assert found.device.type == DEVICE and torch.equal(found, expected)
