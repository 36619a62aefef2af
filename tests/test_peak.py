"""A call takes no more memory than a longer one."""

from itertools import accumulate

import pytest
import torch

from fused_head import PolicyLoss
from fused_head.engine.memory import gradient_bytes
from fused_head.engine.plan import Schedule
from fused_head.profile.peak import with_peak
from fused_head.profile.plans import estimated_plan
from fused_head.profile.steps import HeadShape, Shape

from .cases import check_loss, make_case

HEADS = [HeadShape(2048, 151_936), HeadShape(896, 151_936), HeadShape(4096, 128_256), HeadShape(2304, 256_000)]
OPTIONS = [{}, dict(entropy_coef=0.1), dict(top_p=0.9), dict(top_k=151_000)]
HALVES = [torch.bfloat16, torch.float16]
# A rule over the whole batch makes a call of several chunks recompute, as `token_stats` does.
RECOMPUTING = dict(top_entropy_quantile=1 - 1e-9)


def plan_on_a_gpu(tokens, head=HEADS[0], dtype=torch.bfloat16, **options):
    return estimated_plan(Shape(1, tokens, head, dtype, "cuda"), "grpo", options)


def measured_peak(tokens, weight, **options):
    hidden = torch.randn(1, tokens, weight.shape[1]).to(weight).requires_grad_()
    ids, loss_fn = (hidden[0] @ weight.T).argmax(1)[None], PolicyLoss(**options)
    advantages, weight.grad = torch.ones(1, device=weight.device), None
    return with_peak(lambda: loss_fn(hidden, weight, ids, advantages=advantages).loss.backward(), weight.device.type)[1]


@pytest.mark.parametrize("head", HEADS, ids=lambda head: f"H={head.width}")
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("options", [*OPTIONS, dict(top_k=50), dict(grad_samples=256)], ids=str)
def test_the_planned_peak_grows_with_the_tokens(head, dtype, options):
    # A chunk's default size is a multiple of 1,024, so one more token changes the schedule.
    counts = [1024 * count + more for count in (1, 2, 3, 4, 8, 16, 32, 64) for more in (0, 1)]
    plans = [plan_on_a_gpu(count, head, dtype, **options) for count in counts]
    peaks = [plan.workspace + gradient_bytes(plan.spec) for plan in plans]
    assert peaks == sorted(peaks)


def assert_only_the_tiles_sums_are_saved(peaks):
    """A recomputed chunk needs none, and they take 12 bytes beside a narrow tile's 256."""
    assert all(peak >= most * 256 / 268 for peak, most in zip(peaks, accumulate(peaks, max), strict=True))


@pytest.mark.parametrize("head", [*HEADS, HeadShape(576, 49_152)], ids=lambda head: f"H={head.width}")
@pytest.mark.parametrize("options", OPTIONS[:3], ids=str)
def test_a_call_that_recomputes_plans_for_as_much_as_one_that_keeps_its_chunk(head, options):
    counts = [2**power + more for power in range(10, 17) for more in (0, 1, 900)]
    plans = [plan_on_a_gpu(count, head, **options, **RECOMPUTING) for count in counts]
    assert plans[0].schedule is Schedule.DENSE and plans[-1].schedule is Schedule.RECOMPUTE
    assert_only_the_tiles_sums_are_saved([plan.workspace + gradient_bytes(plan.spec) for plan in plans])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [896, 2048])
@pytest.mark.xdist_group("tens of GiB")
def test_a_call_that_recomputes_takes_as_much_as_one_that_keeps_its_chunk(width):
    weight = torch.randn(151_936, width, device="cuda", dtype=torch.bfloat16).div_(45).requires_grad_()
    measured_peak(128, weight, **RECOMPUTING)
    counts = 1024, 2048, 2049, 4096, 16_384
    assert_only_the_tiles_sums_are_saved([measured_peak(count, weight, **RECOMPUTING) for count in counts])


def test_the_measured_peak_grows_with_the_tokens_on_the_cpu(monkeypatch):
    weight = torch.randn(32_768, 256).div_(16).bfloat16().requires_grad_()
    monkeypatch.setattr("fused_head.engine.chunk_sizes.FLOAT32_CHUNK_LOGITS", 256 * len(weight))
    peaks = [measured_peak(count, weight) for count in (128, 256, 257, 512)]
    assert peaks == sorted(peaks)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.xdist_group("tens of GiB")
def test_the_measured_peak_grows_with_the_tokens_on_a_gpu(dtype, options):
    weight = torch.randn(151_936, 2048, device="cuda", dtype=dtype).div_(45).requires_grad_()
    # cuBLAS takes a workspace of its own on its first use in a thread.
    measured_peak(128, weight, **options)
    peaks = [measured_peak(count, weight, **options) for count in (1024, 2048, 2049, 5632, 16_384)]
    assert peaks == sorted(peaks)


@pytest.mark.parametrize(
    ("tokens", "options", "size", "sum_dtype"),
    [
        (2048, {}, 2048, None),
        (20_480, {}, 2048, torch.bfloat16),
        (20_481, {}, 4096, torch.bfloat16),
        (40_961, {}, 4096, torch.float32),
        (16_384, dict(chunk_size=1000), 1000, torch.float32),
        (16_384, dict(max_workspace=384 * 2**20), 1024, torch.bfloat16),
        (16_384, dict(dtype=torch.float16), 4096, torch.float32),
    ],
    ids=str,
)
def test_chunks_are_added_in_place_while_they_are_few(tokens, options, size, sum_dtype):
    plan = plan_on_a_gpu(tokens, **options)
    assert (plan.schedule, plan.size, plan.weight_sum_dtype) == (Schedule.DENSE, size, sum_dtype)


@pytest.mark.parametrize("head", [*HEADS, HeadShape(768, 50_257)], ids=lambda head: f"H={head.width}")
def test_a_chunk_grows_to_hold_a_sequence_that_the_loss_needs_whole(head):
    length = 16_384 if head.width == 768 else 4096
    plan = estimated_plan(Shape(4, length, head, torch.bfloat16, "cuda", off_policy=True), "gspo", dict(beta=0.1))
    assert (plan.schedule, plan.size) == (Schedule.DENSE, length)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_weight_s_gradient_is_right_when_it_is_rounded_in_parts(backend, monkeypatch, dtype):
    monkeypatch.setattr("fused_head.engine.memory.ROUNDED_ROWS", 16)
    case = make_case(dtype, vocabulary=101, bias=True)
    check_loss(case, "sapo", case.rollout("old"), scale=1024.0, backend=backend)
