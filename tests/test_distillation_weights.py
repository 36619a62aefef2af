"""`token_weights`, a call without `token_ids`, and an infinite divergence that has no weight."""

from functools import partial

import pytest
import torch

from fused_head import DistillationLoss, Head, PolicyLoss, token_stats

from . import test_teacher_in_policy_loss as with_policy
from .cases import DEVICE, assert_matches, assert_same_bits, dense_loss, results
from .test_distillation import check, oracle, ours, pair, top, whole
from .test_work import least_workspace, matmuls  # noqa: F401


def compiled(loss_fn):
    torch.compiler.reset()
    return torch.compile(loss_fn, fullgraph=True, backend="aot_eager")


def without_ids(case, given, loss_fn):
    hidden, weight, bias = leaves = case.leaves()
    out = loss_fn(hidden, Head(weight, bias=bias, **case.transform), mask=case.mask, **given)
    assert out.logps is None
    return results(0.7 * out.loss, leaves, loss=out.loss, divergence=out.divergence)


@pytest.mark.parametrize(("form", "kind"), [(whole, "forward_kl"), (whole, "lk_alpha"), (top, "jsd")])
def test_token_weights_cost_no_matmul(backend, matmuls, form, kind):  # noqa: F811
    case, teacher = pair(torch.bfloat16, vocabulary=100)
    weights = (case.noise(5) * (case.noise(6) > -0.5)).requires_grad_()
    check(
        case, form(teacher) | dict(token_weights=weights), kind, cross_entropy_coef=0.3, chunk_size=4, backend=backend
    )
    assert sum(matmuls) == case.mask.sum() * (3 * case.weight.numel() + (form is whole) * teacher.weight.numel())


def test_token_weights_reach_the_second_pass_of_a_top_k():
    case, teacher = pair()
    given = top(teacher, temperature=2.0) | dict(token_weights=case.noise(5))
    check(case, given, "jsd", cross_entropy_coef=0.3, temperature=2.0, normalizer="sequence_mean", chunk_size=4)


def test_token_weights_as_users_hold_them():
    case, teacher = pair(shape=(4, 4))
    decay = 0.5 ** torch.arange(4, device=DEVICE)[:, None]
    clean = check(case, whole(teacher) | dict(token_weights=decay.repeat(1, 4)), "jsd")
    for weights in (decay, decay.half().expand(4, 4), decay.where(case.mask, torch.nan)):
        assert_same_bits(ours(case, whole(teacher) | dict(token_weights=weights), "jsd"), clean)
    with pytest.raises(ValueError, match="for each sequence or for each position"):
        ours(case, whole(teacher) | dict(token_weights=decay[:, 0]), "jsd")


def test_token_weights_change_no_metric_and_get_no_gradient():
    case, teacher = pair()
    call = partial(DistillationLoss("lk_alpha"), case.hidden, case.weight, case.ids, **whole(teacher))
    out = call(token_weights=case.noise(5).requires_grad_())
    assert_same_bits(out.metrics, call().metrics)
    assert not out.loss.requires_grad


@pytest.mark.parametrize(("form", "kind"), [(whole, "forward_kl"), (whole, "lk_lambda"), (top, "reverse_kl")])
@pytest.mark.parametrize("first_is_banned", [False, True])
def test_without_token_ids(backend, form, kind, first_is_banned):
    case, teacher = pair(vocabulary=100, bias=True)
    if first_is_banned:
        case.bias[0] = teacher.bias[0] = -torch.inf
    found = without_ids(case, form(teacher), DistillationLoss(kind, chunk_size=4, backend=backend))
    assert_matches(found, partial(oracle, case.but(ids=case.ids.clamp(min=1)), form(teacher), kind), torch.float32)


def test_weights_and_no_ids_under_fullgraph():
    case, teacher = pair()
    given = whole(teacher) | dict(token_weights=case.noise(5).where(case.mask, torch.nan))
    found, clean = without_ids(case, given, compiled(DistillationLoss("lk_alpha"))), dict(token_weights=case.noise(5))
    assert_matches(found, partial(oracle, case, given | clean, "lk_alpha"), torch.float32)


def test_the_cross_entropy_needs_token_ids():
    case, teacher = pair()
    with pytest.raises(ValueError, match="cross_entropy_coef needs token_ids"):
        without_ids(case, whole(teacher), DistillationLoss(cross_entropy_coef=0.1))


def never_agreeing(dtype):
    """The models have no id in common, so the KLs and `lk_alpha` are infinite. The targets are the student's."""
    case, teacher = pair(dtype, vocabulary=100, bias=True)
    case.bias[50:], teacher.bias[:50] = -torch.inf, -torch.inf
    return case.but(ids=case.ids % 50), teacher


@pytest.mark.parametrize(("kind", "dtype"), [("reverse_kl", torch.float16), ("lk_alpha", torch.bfloat16)], ids=str)
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_an_infinite_divergence_with_a_coefficient_of_0(backend, kind, dtype, chunk_size):
    case, teacher = never_agreeing(dtype)
    inputs, options = case.rollout("old"), dict(distillation=kind, distillation_coef=0, chunk_size=chunk_size)
    found = with_policy.ours(case, whole(teacher), "grpo", inputs, backend=backend, **options)
    assert (found.pop("kl")[case.mask] == torch.inf).all()
    assert_matches(found, partial(dense_loss, case, kind="grpo", inputs=inputs, scale=0.7), dtype)


@pytest.mark.parametrize("way", ["chunks", "budget", "fullgraph"])
def test_an_infinite_divergence_at_a_token_without_weight(backend, way):
    """The teacher rules out id 9, and the student has a chance of it only in the first sequence, or where masked."""
    case, teacher = pair(bias=True, vocabulary=600 if way == "budget" else 100)
    case.weight[:, 0], case.hidden[0, :, 0], case.hidden[1, :, 0] = 0, 0, 1
    case.weight[9, 0], teacher.bias[9] = -1e4, -torch.inf
    given = whole(teacher) | dict(token_weights=torch.arange(2.0, device=DEVICE)[:, None])

    def run(**options):
        loss_fn = DistillationLoss("reverse_kl", backend=backend, **options)
        return without_ids(case, given, compiled(loss_fn) if way == "fullgraph" else loss_fn)

    found = run(max_workspace=least_workspace(run)) if way == "budget" else run(chunk_size=4)
    assert (found.pop("divergence")[0, case.mask[0]] == torch.inf).all()
    teacher.bias[9] = -1e4
    assert_matches(found, partial(oracle, case, given, "reverse_kl"), torch.float32)


def test_only_the_log_probs_beside_an_infinite_divergence(backend):
    case, teacher = never_agreeing(torch.float32)
    hidden, weight, bias = leaves = case.leaves()
    head, call = Head(weight, bias=bias), dict(token_ids=case.ids, mask=case.mask)
    out = DistillationLoss("reverse_kl", backend=backend)(hidden, head, **call, **whole(teacher))
    expected = results(token_stats(hidden, head, **call, backend=backend).logps.sum(), leaves)
    torch.testing.assert_close(results(out.logps.sum(), leaves), expected)


def test_every_result_has_a_device():
    case, teacher = pair()
    call = case.hidden, case.weight, case.ids
    outputs = PolicyLoss("cross_entropy")(*call), token_stats(*call), DistillationLoss()(*call[:2], **whole(teacher))
    assert all(out.device == case.hidden.device for out in outputs)
