"""What only a GPU shows: huge indices, streams, leaks, running out of memory, and waiting for the device."""

import contextlib
import gc
import warnings

import pytest
import torch

from fused_head import LogicalStep, PolicyLoss, token_stats

from . import test_distillation, test_score_ids
from .cases import assert_same_bits, check_loss, check_stats, make_case, our_loss, our_stats, relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{}, dict(entropy_coef=0.1), dict(top_entropy_quantile=1 - 1e-9)], ids=str)
def test_many_tiles(dtype, options):
    case = make_case(dtype, shape=(5, 477), width=1100, vocabulary=50_257)
    check_loss(case, "sapo", case.rollout("old"), scale=1024.0, chunk_size=1000, **options)


@pytest.mark.parametrize("chunk_size", [None, 1024])
def test_vocab_chunks_in_the_memory_of_the_weight_s_gradient(chunk_size):
    check_stats(
        make_case(torch.bfloat16, (4, 600), width=512, vocabulary=40_001), chunk_size=chunk_size, max_workspace=2**25
    )


@pytest.mark.parametrize(
    ("count", "width", "vocabulary", "chunk_size"),
    [
        (16_384, 64, 151_936, 16_384),
        (300, 2304, 2**20, 128),
        (300, 16_384, 4000, 128),
        (70_000, 64, 5000, None),
        (2**20, 64, 1000, None),
    ],
    ids=["chunk x V past 2^31", "V x H past 2^31", "H of 16,384", "one long sequence", "a million tokens"],
)
@pytest.mark.parametrize("kind", ["dapo", "kl_cov"])
@pytest.mark.xdist_group("tens of GiB")
def test_the_last_rows_are_right(backend, kind, count, width, vocabulary, chunk_size):
    torch.manual_seed(0)
    hidden = (2 * torch.randn(1, count, width, device="cuda", dtype=torch.bfloat16)).requires_grad_()
    weight = torch.randn(vocabulary, width, device="cuda", dtype=torch.bfloat16).div_(width**0.5).requires_grad_()
    ids, last = torch.randint(vocabulary - 100, vocabulary, (1, count), device="cuda"), slice(-64, None)
    # The earlier tokens are worked on like any others, but leave no trace in the gradient.
    advantages = torch.full((1, count), 1e-20, device="cuda")
    advantages[:, last] = count
    out = PolicyLoss(kind, backend=backend, chunk_size=chunk_size)(hidden, weight, ids, advantages=advantages)
    out.loss.backward()

    rows = hidden[0, last].detach().double()
    logits = torch.cat([rows @ part.double().T for part in weight.detach().split(2**15)], 1).requires_grad_()
    exact = logits.log_softmax(1).gather(1, ids[0, last, None])[:, 0]
    exact.sum().neg().backward()
    d_rows = sum(a @ b.double() for a, b in zip(logits.grad.split(2**15, 1), weight.detach().split(2**15), strict=True))
    assert (out.logps[0, last] - exact).abs().max() < 2e-4
    assert relative_error(hidden.grad[0, last], d_rows) < 3.5e-3
    assert relative_error(weight.grad[-1000:], logits.grad[:, -1000:].T @ rows) < 3.5e-3
    del hidden, weight, out, logits
    torch.cuda.empty_cache()


def test_a_side_stream(backend):
    case = make_case(torch.bfloat16, shape=(4, 300), vocabulary=5000)
    inputs = case.rollout("old")
    expected, stream = our_loss(case, "grpo", inputs, backend=backend, chunk_size=256), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        found = our_loss(case, "grpo", inputs, backend=backend, chunk_size=256)
    stream.synchronize()
    assert_same_bits(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(backend):
    case = make_case(torch.bfloat16)
    with torch.cuda.device(1):
        case = case.but(**{name: each.to("cuda:0") for name, each in vars(case).items() if torch.is_tensor(each)})
        hidden, weight, _ = case.leaves()
        found = torch.autograd.grad(token_stats(hidden, weight, case.ids, backend=backend).logps.sum(), weight)
    assert torch.equal(
        found[0], torch.autograd.grad(token_stats(hidden, weight, case.ids, backend=backend).logps.sum(), weight)[0]
    )


def test_tensors_on_two_devices():
    case = make_case()
    with pytest.raises(ValueError, match="head is on cpu, but the rest of the batch is on cuda:0"):
        token_stats(case.hidden, case.weight.cpu(), case.ids)


def test_a_thousand_calls_leak_nothing():
    case, loss_fn = (
        make_case(torch.bfloat16, shape=(2, 600), vocabulary=1000),
        PolicyLoss("cross_entropy", chunk_size=512),
    )
    hidden, weight, _ = case.leaves()

    def call(length):
        loss = loss_fn(hidden[:, :length], weight, case.ids[:, :length]).loss
        # Some graphs are dropped unused.
        if length % 7:
            loss.backward()

    call(600)
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        for index in range(1000):
            call(1 + index * 37 % 600)
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


def test_the_call_after_running_out_of_memory_works():
    case = make_case(torch.bfloat16)
    before = our_loss(case, "grpo", case.rollout())
    hidden = torch.zeros(2**20, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(torch.OutOfMemoryError):
        token_stats(hidden, hidden.detach(), hidden[:, 0].long(), chunk_size=2**20)
    assert_same_bits(our_loss(case, "grpo", case.rollout()), before)


@pytest.mark.parametrize("chunk_size", [None, 9])
@pytest.mark.parametrize("kind", ["grpo", "gspo"])
def test_a_call_waits_once_for_the_device(kind, chunk_size):
    case = make_case(torch.bfloat16)
    (hidden, weight, _), inputs = case.leaves(), case.rollout("old", "ref", "gen")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            out = PolicyLoss(kind, beta=0.1, chunk_size=chunk_size)(hidden, weight, case.ids, mask=case.mask, **inputs)
            out.loss.backward()
            assert "kl" in out.metrics
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def test_objects_are_gathered_on_the_tensors_gpu(monkeypatch):
    """With one GPU the current device is always right, so this watches which one is asked for."""
    asked = []
    monkeypatch.setattr(torch.cuda, "device", lambda device: asked.append(device) or contextlib.nullcontext())
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 1)
    monkeypatch.setattr(torch.distributed, "all_gather_object", lambda *_, **__: None)
    ones, group = torch.ones(2, device="cuda:0"), object()
    LogicalStep.from_masks([ones], group=group)
    LogicalStep.group_advantages(ones, [0, 0], group=group)
    assert asked == [ones.device] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_picked_ids_and_a_teacher_on_many_tiles(dtype):
    case, teacher = test_distillation.pair(dtype, shape=(3, 177), width=1100, vocabulary=50_257)
    test_score_ids.check(case, ("logps", "score_logps", "logsumexp"), chunk_size=200)
    for kind in test_distillation.KINDS:
        for given in (test_distillation.whole(teacher), test_distillation.top(teacher, 70)):
            test_distillation.check(case, given, kind, scale=1024.0, chunk_size=200)


def test_the_most_top_ids_and_grad_samples():
    case = make_case(torch.bfloat16, shape=(2, 100), vocabulary=50_257)
    found = token_stats(case.hidden, case.weight, case.ids, top_logps=1024)
    exact = case.logits().detach().log_softmax(-1)
    for logps in (exact.topk(1024).values, exact.gather(-1, found.top_ids)):
        assert (found.top_logps - logps).abs().max() < 2e-5
    assert relative_error(our_stats(case, grad_samples=1024)["d_weight"], our_stats(case)["d_weight"].double()) < 1 / 32


def test_float16_under_allow_fp16_accumulation(backend, monkeypatch):
    case = make_case(torch.float16)
    expected = our_loss(case, "grpo", case.rollout(), backend=backend, chunk_size=8)
    inputs = case.rollout()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert_same_bits(our_loss(case, "grpo", inputs, backend=backend, chunk_size=8), expected)
    assert torch.backends.cuda.matmul.allow_fp16_accumulation
