"""How many matmuls a call does, and how much memory it takes. Nothing here is timed."""

import re
from functools import partial

import pytest
import torch

from fused_head import DistillationLoss, Head, PolicyLoss, linear_cross_entropy, token_stats
from fused_head.engine.backends.torch import TorchBackend
from fused_head.engine.schedules import gradients, recompute
from fused_head.profile.peak import with_peak

from .cases import DEVICE, assert_matches, check_loss, check_stats, dense_loss, make_case, our_loss

# Vectors of length N are not workspace. This many float32 ones cover the loss, its graph and its metrics.
VECTORS = 100


@pytest.fixture
def matmuls(backend, monkeypatch):
    return count_matmuls(backend, monkeypatch)


def count_matmuls(backend, monkeypatch):
    """The sizes of the products that the back end forms."""
    if backend == "triton":
        from fused_head.engine.backends.triton import TritonBackend
    kind = TritonBackend if backend == "triton" else TorchBackend
    sizes, logits, matmul = [], kind._logits, gradients.matmul

    def counted_logits(self, rows, columns, *others, **keywords):
        sizes.append(len(getattr(rows, "hidden", rows)) * self.weight[columns].numel())
        return logits(self, rows, columns, *others, **keywords)

    def counted_matmul(a, b, out, **keywords):
        sizes.append(a.numel() * b.shape[1])
        matmul(a, b, out, **keywords)

    monkeypatch.setattr(kind, "_logits", counted_logits)
    for module in (gradients, recompute):
        monkeypatch.setattr(module, "matmul", counted_matmul)
    return sizes


@pytest.mark.parametrize(
    ("kind", "given", "options", "count"),
    [
        ("grpo", ("old",), {}, 3),
        ("sapo", ("old", "ref"), dict(beta=0.1, entropy_coef=0.1), 3),
        ("gspo", ("old",), dict(epsilon_low=9, epsilon_high=9), 3),
        ("gspo", (), dict(chunk_size=5), 3),
        ("gspo", ("old",), dict(chunk_size=5, epsilon_low=9, epsilon_high=9), 3),
        ("gspo", ("old", "ref"), dict(chunk_size=5, beta=0.1), 4),
        *((kind, ("old",), dict(epsilon_low=0.01), 3) for kind in ("dppo_tv", "dppo_kl")),
        ("dro", ("old",), dict(dro_beta=0.5), 3),
        ("score_centering", (), {}, 3),
        ("grpo", ("old",), dict(z_loss_coef=0.1), 3),
        ("kl_cov", ("old",), {}, 4),
        ("kl_cov", ("old",), dict(chunk_size=None), 3),
        ("kl_cov", ("old",), dict(frozen="weight"), 2),
        ("grpo", (), dict(frozen="hidden"), 2),
        ("grpo", (), dict(frozen="both"), 1),
        ("grpo", (), dict(zeros=True), 2),
    ],
    ids=str,
)
def test_matmuls_for_each_live_token(backend, matmuls, kind, given, options, count):
    case, options = make_case(shape=(4, 12), vocabulary=50), {"chunk_size": 8} | options
    mask, frozen = torch.arange(12, device=DEVICE).expand(4, 12) % 3 > 0, options.pop("frozen", None)
    hidden = case.hidden.requires_grad_(frozen in (None, "weight"))
    weight = case.weight.requires_grad_(frozen in (None, "hidden"))
    inputs = case.but(mask=mask).rollout(*given) | (case.sampler() if kind == "score_centering" else {})
    if options.pop("zeros", False):
        inputs["advantages"][::2] = 0
    loss = PolicyLoss(kind, backend=backend, **options)(hidden, weight, case.ids, mask=mask, **inputs).loss
    if frozen != "both":
        loss.backward()
    assert sum(matmuls) == count * mask.sum() * weight.numel()


def workspace(case, kind="grpo", frozen=False, support=False, **options):
    hidden, weight, bias = case.leaves()
    inputs = case.rollout("old", *["ref"] * ("beta" in options)) | (
        {"support_ids": case.ids[..., None].expand(-1, -1, 4)} if support else {}
    )
    head, loss_fn = Head(weight.requires_grad_(not frozen), bias=bias), PolicyLoss(kind, **options)
    _, peak = with_peak(lambda: loss_fn(hidden, head, case.ids, mask=case.mask, **inputs).loss.backward(), DEVICE)
    gradients = sum(each.grad.nbytes for each in (hidden, weight, bias) if each is not None and each.grad is not None)
    return peak - gradients - VECTORS * 4 * case.ids.numel()


def least_workspace(call):
    """The budget that the refusal of a tiny one names."""
    with pytest.raises(ValueError, match="the least that works") as refusal:
        call(max_workspace=1)
    return int(re.search(r"is (\d+) bytes", str(refusal.value))[1])


@pytest.fixture
def real_backend(backend):
    if backend == "triton" and DEVICE != "cuda":
        pytest.skip("the interpreter is too slow for sizes at which memory shows")
    # cuBLAS takes a workspace of its own on its first use in a thread.
    workspace(make_case(torch.bfloat16), backend=backend, chunk_size=8)
    return backend


@pytest.mark.parametrize("kind", ["grpo", "kl_cov"])
def test_memory_has_no_term_of_tokens_times_vocabulary(real_backend, kind):
    cases = (make_case(torch.bfloat16, (count, 128), width=32, vocabulary=4096) for count in (2, 16))
    small, large = (workspace(case, kind, backend=real_backend, chunk_size=64) for case in cases)
    assert large - small < 14 * 128 * 32 * 4 * 3


def test_a_frozen_head_has_no_buffer_of_its_size(real_backend):
    case = make_case(shape=(2, 16), width=512, vocabulary=16_384)
    assert workspace(case, frozen=True, backend=real_backend, chunk_size=8) < case.weight.nbytes / 4


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(entropy_coef=0.1),
        dict(frozen=True),
        dict(top_p=0.9, beta=0.1),
        dict(support=True),
        dict(kind="kl_cov"),
        dict(support=True, beta=0.1),
        dict(grad_samples=256, entropy_coef=0.1),
        dict(grad_samples=64, top_p=0.9, beta=0.1),
        dict(grad_samples=16, support=True, beta=0.1),
        dict(top_k=5),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32] if DEVICE == "cuda" else [torch.bfloat16], ids=str
)
def test_max_workspace_is_never_exceeded(real_backend, dtype, options):
    size = (
        dict(shape=(8, 512), width=512, vocabulary=30_001)
        if DEVICE == "cuda"
        else dict(shape=(4, 128), vocabulary=2049)
    )
    case, options = make_case(dtype, bias=True, **size), options | dict(backend=real_backend)
    least = least_workspace(partial(workspace, case, **options))
    with pytest.raises(ValueError, match="the least that works"):
        workspace(case, max_workspace=least - 1, **options)
    for budget in (least, int(1.5 * least), 3 * least, 8 * least):
        assert workspace(case, max_workspace=budget, **options) <= budget


@pytest.mark.parametrize("way", ["label_smoothing", "vocab_size"])
def test_max_workspace_counts_each_copy_of_a_large_head(real_backend, way):
    # The back end copies a weight of an odd width.
    case = make_case(shape=(1, 4), width=1023 if way == "label_smoothing" else 1024, vocabulary=8192)
    (hidden, weight, _), ids = case.leaves(), case.ids % 8000
    teacher = dict(teacher_ids=ids[..., None], teacher_logps=-case.noise(1).abs()[..., None])

    def step(**options):
        if way == "label_smoothing":
            loss = linear_cross_entropy(hidden, weight, ids, label_smoothing=0.1, backend=real_backend, **options)
        else:
            loss = DistillationLoss(vocab_size=8000, backend=real_backend, **options)(
                hidden, weight, ids, **teacher
            ).loss
        loss.backward()

    least = least_workspace(step)
    assert with_peak(partial(step, max_workspace=least), DEVICE)[1] - weight.nbytes - hidden.nbytes <= least


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("entropy_coef", [0, 0.1])
def test_the_least_workspace_is_right_too(backend, dtype, entropy_coef):
    case = make_case(dtype, shape=(2, 12), width=72, vocabulary=1300, bias=True)
    inputs, options = case.rollout("old"), dict(backend=backend, entropy_coef=entropy_coef)
    check = partial(check_loss, case, "sapo", inputs, **options)
    check(max_workspace=least_workspace(check))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_least_workspace_allows_an_entropy_gradient_that_was_not_declared(backend, dtype):
    case = make_case(dtype, shape=(2, 100), width=24, vocabulary=600)
    check = partial(check_stats, case, ("logps", "entropy"), backend=backend)
    check(max_workspace=least_workspace(check))


@pytest.mark.parametrize("autocast", [False, True], ids=["odd width", "autocast"])
def test_kept_sets_and_a_kl_under_a_budget_with_operands_that_are_copied(backend, autocast):
    case = make_case(torch.bfloat16, width=36, vocabulary=50)
    inputs = case.rollout("ref") | dict(support_ids=torch.stack([case.ids, case.ids // 2], -1))
    given = case.but(hidden=case.hidden.float(), weight=case.weight.float()) if autocast else case
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        found = our_loss(given, "grpo", inputs, beta=0.1, max_workspace=2**26, backend=backend)
    assert_matches(found, lambda dtype: dense_loss(case, dtype, "grpo", inputs, beta=0.1), torch.bfloat16)


def test_kept_sets_read_no_other_row_of_the_weight(backend):
    case = make_case(vocabulary=60)
    case.weight[50:] = torch.nan
    ids = case.ids % 50
    support = torch.stack([ids, (ids + 1) % 50], -1)
    assert token_stats(case.hidden, case.weight, ids, support_ids=support, backend=backend).logps.isfinite().all()
