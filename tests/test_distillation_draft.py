"""The losses of draft models, which train the acceptance rate."""

from functools import partial

import pytest
import torch

from fused_head import DistillationLoss, PolicyLoss

from . import dense
from . import test_teacher_in_policy_loss as with_policy
from .cases import DEVICE, DTYPES, assert_matches, relative_error, results
from .test_distillation import check, oracle, ours, pair, top, whole
from .test_distillation_weights import compiled, never_agreeing
from .test_work import least_workspace, matmuls  # noqa: F401

KINDS = pytest.mark.parametrize("kind", ["total_variation", "lk_alpha", "lk_lambda"])


@KINDS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients(backend, dtype, kind):
    """The acceptance lies on both sides of a half. In float32 a row takes the kernel several steps."""
    case, teacher = pair(dtype, gap=1.5, vocabulary=4200 if dtype == torch.float32 and kind == "lk_alpha" else 100)
    check(case, whole(teacher), kind, chunk_size=None if dtype == torch.float32 else 4, backend=backend)


@KINDS
def test_in_float64(kind):
    case, teacher = pair(torch.float64)
    check(case, whole(teacher), kind, chunk_size=4)


@KINDS
@pytest.mark.slow_on_triton
def test_caps_biases_a_temperature_and_the_cross_entropy(backend, kind):
    case, teacher = pair(torch.bfloat16, bias=True, softcap=9.0, logit_scale=1.5)
    teacher = teacher.but(transform=dict(softcap=12.0), bias=teacher.bias.flip(0))
    options = dict(temperature=2.0, cross_entropy_coef=0.3, **dict(lk_eta=0.7) if kind == "lk_lambda" else {})
    check(case, whole(teacher), kind, chunk_size=4, backend=backend, **options)


@KINDS
def test_a_student_that_equals_its_teacher(backend, kind):
    case, _ = pair(torch.bfloat16, vocabulary=100, bias=True)
    found = ours(case, whole(case), kind, backend=backend)
    assert not any(found[name].any() for name in found if name != "logps")


@KINDS
@pytest.mark.slow_on_triton
def test_a_loss_near_0_is_not_lost_in_the_rounding_of_1(backend, kind):
    case, _ = pair(torch.bfloat16, spread=1.0, bias=True)
    case = case.but(bias=case.bias + 25 * (torch.arange(300, device=DEVICE) == 5), ids=case.ids * 0 + 5)
    given = whole(case.but(hidden=case.hidden / 2))
    found, exact = ours(case, given, kind, backend=backend), oracle(case, given, kind, torch.float64)
    assert exact["loss"] < 1e-8
    assert all(relative_error(found[name], exact[name]) < 2**-7 for name in ("d_hidden", "d_weight"))
    assert kind == "lk_lambda" or relative_error(found["divergence"], exact["divergence"]) < 1e-4


@pytest.mark.parametrize(
    ("kind", "lead", "dtype"),
    [
        ("total_variation", 30, torch.bfloat16),
        ("total_variation", 12, torch.float16),
        ("lk_lambda", 200, torch.bfloat16),
        ("lk_alpha", 30, torch.float32),
        ("lk_alpha", 200, torch.float16),
        ("lk_alpha", 1000, torch.bfloat16),
    ],
    ids=str,
)
def test_models_that_barely_overlap(backend, kind, lead, dtype):
    """Each prefers its own half of the ids by `lead` nats. At 1,000 the acceptance underflows even float64."""
    case, teacher = pair(dtype, vocabulary=100, bias=True)
    case.bias[50:] -= lead
    teacher.bias[:50] -= lead
    scale = 2.0**16 if (kind, dtype) == ("total_variation", torch.float16) else 1.0
    assert check(case, whole(teacher), kind, scale=scale, backend=backend)["d_hidden"].any()


@pytest.mark.parametrize(("kind", "loss"), [("total_variation", 1), ("lk_alpha", torch.inf), ("lk_lambda", torch.inf)])
def test_models_that_never_overlap(backend, kind, loss):
    case, teacher = never_agreeing(torch.bfloat16)
    found = ours(case, whole(teacher), kind, backend=backend)
    assert found["loss"].item() == pytest.approx(loss) and found["d_weight"].isfinite().all()
    assert found["d_weight"].any() == (kind == "lk_lambda")


@KINDS
@pytest.mark.slow_on_triton
def test_zero_probabilities(backend, kind):
    case, teacher = pair(bias=True)
    case.bias[250 if kind == "lk_lambda" else 200 :] = teacher.bias[250:] = teacher.bias[20:120] = -torch.inf
    check(case.but(ids=case.ids % 50), whole(teacher), kind, backend=backend)


@KINDS
@pytest.mark.slow_on_triton
def test_a_teachers_nan_reaches_the_loss_and_the_gradients(backend, kind):
    case, teacher = pair(torch.bfloat16)
    teacher.weight[-1, -1] = torch.nan
    found = ours(case, whole(teacher), kind, backend=backend)
    assert all(found[name].isnan().any() for name in found if name != "logps")


@pytest.mark.slow_on_triton
def test_in_chunks_of_the_vocabulary(backend):
    case, teacher = pair(torch.bfloat16, shape=(2, 12), width=72, vocabulary=1300, bias=True)
    run = partial(check, case, whole(teacher), "lk_lambda", cross_entropy_coef=0.1, backend=backend)
    run(max_workspace=least_workspace(run))


@KINDS
@pytest.mark.slow_on_triton
def test_beside_a_policy_loss_in_four_matmuls(backend, matmuls, kind):  # noqa: F811
    case, teacher = pair(torch.bfloat16, vocabulary=100)
    more = {"lk_alpha": dict(entropy_coef=0.1), "lk_lambda": dict(z_loss_coef=0.01, lk_eta=1.0)}.get(kind, {})
    options = dict(distillation=kind, temperature=0.8, chunk_size=4, backend=backend, **more)
    with_policy.check(case, whole(teacher), "grpo", case.rollout("old"), **options)
    assert sum(matmuls) == case.mask.sum() * (3 * case.weight.numel() + teacher.weight.numel())


def test_beside_a_policy_loss_under_fullgraph():
    case, teacher = pair()
    torch.compiler.reset()
    with_policy.check(case, whole(teacher), "grpo", case.rollout("old"), distillation="total_variation", compiled=True)


def test_lk_eta_may_follow_a_schedule_under_fullgraph():
    (case, teacher), loss_fn = pair(), DistillationLoss("lk_lambda", temperature=2.0, cross_entropy_coef=0.1)
    call, options = compiled(loss_fn), dict(temperature=2.0, cross_entropy_coef=0.1)
    for loss_fn.lk_eta, stance in ((1.0, "default"), (5.0, "fail_on_recompile")):
        hidden, weight, _ = leaves = case.leaves()
        with torch.compiler.set_stance(stance):
            out = call(hidden, weight, case.ids, mask=case.mask, **whole(teacher))
        expected = partial(oracle, case, whole(teacher), "lk_lambda", lk_eta=loss_fn.lk_eta, **options)
        assert_matches(results(0.7 * out.loss, leaves, loss=out.loss), expected, torch.float32)


@KINDS
def test_the_acceptance(kind):
    case, teacher = pair(gap=1.5)
    expected = dense.log_acceptance(*(each.logits().log_softmax(-1) for each in (case, teacher))).exp()[case.mask]
    assert expected.min() < 0.5 < expected.max()
    for loss_fn in (DistillationLoss(kind, chunk_size=4), PolicyLoss("cross_entropy", distillation=kind)):
        out = loss_fn(case.hidden, case.weight, case.ids, mask=case.mask, **whole(teacher))
        torch.testing.assert_close(out.metrics["acceptance"], expected.mean().float())
        out = loss_fn(case.hidden, case.weight, case.ids, mask=case.mask & False, **whole(teacher))
        assert out.loss == out.metrics["acceptance"] == 0


@KINDS
def test_a_teachers_top_k_is_refused(kind):
    case, teacher = pair()
    for loss_fn in (DistillationLoss(kind), PolicyLoss("cross_entropy", distillation=kind)):
        with pytest.raises(ValueError, match="every id, which a teacher's top K does not give"):
            loss_fn(case.hidden, case.weight, case.ids, **top(teacher))
