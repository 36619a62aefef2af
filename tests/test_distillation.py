"""`DistillationLoss`, from a teacher's head and from its top K."""

import copy
from functools import partial

import pytest
import torch

from fused_head import DistillationLoss, Head, LogicalStep, token_stats
from fused_head.engine import LowRankHead
from fused_head.profile.peak import with_peak

from . import dense
from .cases import DEVICE, DTYPES, assert_matches, assert_same_bits, make_case, relative_error, results
from .test_work import VECTORS, least_workspace, matmuls, real_backend  # noqa: F401

KINDS = ("forward_kl", "reverse_kl", "jsd")
TAILS = [*((kind, tail) for kind in KINDS for tail in ("bucket", "renormalize")), ("forward_kl", "drop")]


def pair(dtype=torch.float32, gap=0.5, **options):
    """A student, and a wider teacher whose logits are the student's plus noise of that deviation."""
    case = make_case(dtype, **dict(shape=(2, 4), width=24) | options)
    more_hidden, more_weight = case.noise(3, (*case.ids.shape, 16)), gap / 4 * case.noise(4, (len(case.weight), 16))
    hidden, weight = (
        torch.cat([case.hidden, more_hidden.to(dtype)], -1),
        torch.cat([case.weight, more_weight.to(dtype)], -1),
    )
    return case, case.but(hidden=hidden, weight=weight, bias=copy.deepcopy(case.bias))


def whole(teacher):
    return dict(
        teacher_hidden=teacher.hidden, teacher_head=Head(teacher.weight, bias=teacher.bias, **teacher.transform)
    )


def top(teacher, size=6, temperature=1.0):
    """With padding in the first row."""
    logps, ids = teacher.but(temperature=temperature).logits().detach().log_softmax(-1).topk(size)
    ids[0, :, -2:] = -1
    return dict(teacher_ids=ids, teacher_logps=logps.float())


def ours(case, given, kind, weights=None, scale=0.7, **options):
    hidden, weight, bias = leaves = case.leaves()
    out = DistillationLoss(kind, **options)(
        hidden, Head(weight, bias=bias, **case.transform), case.ids, mask=case.mask, **given
    )
    loss = scale * out.loss if weights is None else (weights * (out.divergence + out.logps)).sum()
    return results(loss, leaves, loss=out.loss, divergence=out.divergence, logps=out.logps)


def dense_divergence(logits, given, kind, dtype, temperature=1.0, tail="bucket", vocab_size=None, **options):
    logq = logits[..., :vocab_size].log_softmax(-1)
    if "teacher_ids" in given:
        ids = given["teacher_ids"].masked_fill(given["teacher_logps"].isneginf(), -1)
        logq, logp = dense.top_k_outcomes(logq, ids, given["teacher_logps"].to(logq.dtype), tail)
    else:
        head = given["teacher_head"]
        tensors = (
            None if each is None else each.to(dtype) for each in (given["teacher_hidden"], head.weight, head.bias)
        )
        logp = dense.logits_of(*tensors, head.logit_scale, head.softcap, temperature)[..., :vocab_size].log_softmax(-1)
    return dense.divergence(kind, logq, logp, **options)


def oracle(case, given, kind, dtype, weights=None, scale=0.7, temperature=1.0, **options):
    leaves = case.leaves(dtype)
    logits = case.but(temperature=temperature).logits(leaves)[..., : options.get("vocab_size")]
    own = {name: options[name] for name in ("jsd_beta", "lk_eta", "tail", "vocab_size") if name in options}
    divergence = dense_divergence(logits, given, kind, dtype, temperature, **own) * case.mask
    logps = dense.stats(logits, case.ids, case.mask)[0]
    each = divergence - options.get("cross_entropy_coef", 0) * dense.stats(logits * temperature, case.ids, case.mask)[0]
    if (token_weights := given.get("token_weights")) is not None:
        each = each * token_weights.detach().to(each.dtype).reshape(len(each), -1)
    by_sequence = options.get("normalizer") == "sequence_mean"
    loss = (each.sum(1) / case.mask.sum(1)).mean() if by_sequence else each.sum() / case.mask.sum()
    probe = scale * loss if weights is None else (weights * (divergence + logps)).sum()
    return results(probe, leaves, loss=loss, divergence=divergence, logps=logps)


def check(case, given, kind, **options):
    found = ours(case, given, kind, **options)
    assert_matches(found, partial(oracle, case, given, kind, **options), case.hidden.dtype)
    return found


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients(backend, dtype, kind):
    case, teacher = pair(dtype)
    chunk_size = None if dtype == torch.float32 else 4
    check(
        case,
        whole(teacher),
        kind,
        chunk_size=chunk_size,
        backend=backend,
        **dict(jsd_beta=0.2) if kind == "jsd" else {},
    )


@pytest.mark.parametrize(
    ("kind", "temperature"), [("forward_kl", 1.0), ("forward_kl", 2.0), ("reverse_kl", 0.7), ("jsd", 2.0)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, *[torch.float16, torch.float32] * (DEVICE == "cuda")], ids=str)
def test_caps_biases_a_temperature_and_the_cross_entropy(backend, dtype, kind, temperature):
    case, teacher = pair(dtype, bias=True, softcap=9.0, logit_scale=1.5)
    teacher = teacher.but(transform=dict(softcap=12.0), bias=teacher.bias.flip(0))
    options = dict(temperature=temperature, cross_entropy_coef=0.3, normalizer="sequence_mean", chunk_size=4)
    check(case, whole(teacher), kind, backend=backend, **options)


@pytest.mark.parametrize(("kind", "tail"), TAILS)
def test_a_teachers_top_k(backend, kind, tail):
    case, teacher = pair(torch.bfloat16, bias=True)
    check(case, top(teacher), kind, tail=tail, chunk_size=4 if tail == "bucket" else None, backend=backend)


@pytest.mark.parametrize("options", [{}, dict(temperature=2.0), dict(grad_samples=300)], ids=str)
def test_a_top_k_with_the_cross_entropy(options):
    case, teacher = pair()
    given = top(teacher, temperature=options.get("temperature", 1.0))
    check(case, given, "jsd", cross_entropy_coef=0.3, chunk_size=4, **options)


@pytest.mark.parametrize("lead", [10, 20, 30])
def test_the_jsd_of_two_models_that_are_sure_of_the_target(backend, lead):
    """It is far below float32's step at 1, and must not drown in the rounding of the target's own term."""
    case = make_case(torch.bfloat16, (2, 4), spread=1.0, bias=True)
    case = case.but(bias=case.bias + lead * (torch.arange(300, device=DEVICE) == 5), ids=case.ids * 0 + 5)
    given = whole(case.but(hidden=case.hidden / 2))
    found, exact = (
        ours(case, given, "jsd", jsd_beta=0.3, backend=backend),
        oracle(case, given, "jsd", torch.float64, jsd_beta=0.3),
    )
    assert relative_error(found["divergence"], exact["divergence"]) < 1e-4


def test_a_student_that_is_far_surer_than_its_teacher(backend):
    case, teacher = pair(torch.bfloat16, spread=1.0, bias=True)
    case = case.but(bias=case.bias + 15 * (torch.arange(300, device=DEVICE) == 5), ids=case.ids * 0)
    teacher = teacher.but(bias=(case.bias + teacher.bias) / 2)
    found, exact = (
        ours(case, top(teacher), "forward_kl", backend=backend),
        oracle(case, top(teacher), "forward_kl", torch.float64),
    )
    assert all(relative_error(found[name], exact[name]) < 2**-7 for name in found)


@pytest.mark.parametrize("lead", [15, 22, 60])
@pytest.mark.parametrize("options", [{}, dict(chunk_size=3), dict(grad_samples=300)], ids=str)
def test_an_overconfident_student_gets_the_gradient_of_its_tail(backend, lead, options):
    """It has next to no mass outside the teacher's top K, and one target lies there."""
    case, teacher = pair(torch.bfloat16, spread=1.0, bias=True)
    favourite = torch.arange(300, device=DEVICE) == 5
    case, teacher = case.but(bias=case.bias + lead * favourite), teacher.but(bias=teacher.bias + 8 * favourite)
    case = case.but(ids=torch.tensor([[77, 5, 5, 5]] * 2, device=DEVICE), mask=case.mask | True)
    found = ours(case, top(teacher), "forward_kl", backend=backend, **options)
    exact = oracle(case, top(teacher), "forward_kl", torch.float64)
    outside = exact["d_bias"].masked_fill(favourite, 0)
    assert all(relative_error(found[name], exact[name]) < 2**-7 for name in found) and outside.sum() < -0.05


@pytest.mark.parametrize("kind", KINDS)
def test_a_top_k_that_is_the_whole_vocabulary(backend, kind):
    case, teacher = pair(vocabulary=20)
    logps, ids = teacher.logits().detach().float().log_softmax(-1).sort()
    found = ours(case, dict(teacher_ids=ids, teacher_logps=logps), kind, backend=backend)
    assert_matches(found, partial(oracle, case, whole(teacher), kind), torch.float32)


@pytest.mark.parametrize("jsd_beta", [1e-8, 1 - 1e-8])
@pytest.mark.parametrize("form", [whole, top])
def test_a_jsd_beta_near_0_or_1(backend, form, jsd_beta):
    case, teacher = pair(torch.bfloat16, gap=4)
    found = ours(case, form(teacher), "jsd", jsd_beta=jsd_beta, backend=backend)
    exact = oracle(case, form(teacher), "jsd", torch.float64, jsd_beta=jsd_beta)
    assert all(relative_error(found[name], exact[name]) < (2**-7 if "d_" in name else 1e-4) for name in found)


def test_vocab_size_cuts_both_heads_with_their_biases_scales_and_caps(backend):
    case, teacher = pair(torch.bfloat16, bias=True, logit_scale=1.5)
    case = case.but(ids=case.ids % 280, weight=case.weight[:290], bias=case.bias[:290])
    teacher = teacher.but(transform=dict(logit_scale=0.125, softcap=5.0))
    check(case, whole(teacher), "reverse_kl", vocab_size=280, cross_entropy_coef=0.1, chunk_size=4, backend=backend)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", [whole, top])
def test_gradients_stay_accurate_at_a_gap_of_a_thousandth(backend, kind, form):
    """Dense bf16 has only noise here, so the bound is that of rounding the result."""
    case, teacher = pair(torch.bfloat16, gap=1e-3)
    found, exact = ours(case, form(teacher), kind, backend=backend), oracle(case, form(teacher), kind, torch.float64)
    assert all(relative_error(found[name], exact[name]) < 2**-7 for name in ("d_hidden", "d_weight"))
    assert (found["divergence"] - exact["divergence"]).abs().max() < 2e-7


@pytest.mark.parametrize("kind", KINDS)
def test_a_student_that_equals_its_teacher_has_no_gradient(backend, kind):
    case, _ = pair(torch.bfloat16, bias=True)
    options = dict(chunk_size=4, backend=backend)
    found = ours(case, whole(case), kind, **options)
    assert not any(found[name].any() for name in found if name != "logps")
    cached = token_stats(case.hidden, whole(case)["teacher_head"], case.ids, mask=case.mask, top_logps=5, **options)
    found = ours(case, dict(teacher_ids=cached.top_ids, teacher_logps=cached.top_logps), kind, **options)
    assert all(found[name].abs().max() < 1e-6 for name in found if name != "logps")


@pytest.mark.parametrize(("kind", "never"), [("forward_kl", "teacher"), ("reverse_kl", "student"), ("jsd", "each")])
@pytest.mark.parametrize("form", [whole, top])
def test_zero_probabilities(backend, kind, never, form):
    case, teacher = pair(bias=True)
    case, teacher = case.but(ids=case.ids % 50, bias=case.bias.clone()), teacher.but(bias=teacher.bias.clone())
    case.bias[250:], teacher.bias[250:] = -torch.inf, -torch.inf
    if never != "student":
        teacher.bias[20:120] = -torch.inf
    if never != "teacher":
        case.bias[100:200] = -torch.inf
    check(
        case, top(teacher, 200 if never == "teacher" else 20) if form is top else whole(teacher), kind, backend=backend
    )


@pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl"])
def test_an_infinite_divergence_is_infinite(backend, kind):
    case, teacher = pair(bias=True)
    banned = (case if kind == "forward_kl" else teacher).bias.index_fill(
        0, torch.tensor(299, device=DEVICE), -torch.inf
    )
    case, teacher = (case.but(bias=banned), teacher) if kind == "forward_kl" else (case, teacher.but(bias=banned))
    assert ours(case, whole(teacher), kind, backend=backend)["loss"] == torch.inf


@pytest.mark.parametrize(("form", "kind"), [(whole, "forward_kl"), (whole, "jsd"), (top, "reverse_kl")])
def test_the_caller_may_weigh_the_outputs(backend, form, kind):
    case, teacher = pair(torch.bfloat16, softcap=9.0)
    weights = case.noise(5) * (case.noise(6) > -0.5)
    check(case, form(teacher), kind, weights=weights, backend=backend)
    with pytest.warns(match="out.divergence is weighted"):
        check(case, form(teacher), kind, weights=weights, chunk_size=4, backend=backend)


@pytest.mark.parametrize(("frozen", "student"), [(False, 3), (True, 2)])
def test_the_teacher_takes_one_matmul_and_no_gradient(backend, matmuls, frozen, student):  # noqa: F811
    case, teacher = pair()
    hidden, weight, _ = case.leaves()
    given = whole(teacher.but(hidden=teacher.hidden.requires_grad_(), weight=teacher.weight.requires_grad_()))
    loss_fn = DistillationLoss("jsd", temperature=2.0, cross_entropy_coef=0.1, chunk_size=4, backend=backend)
    (loss_fn(hidden, weight.requires_grad_(not frozen), case.ids, mask=case.mask, **given).loss / 3).backward()
    assert sum(matmuls) == case.mask.sum() * (student * weight.numel() + teacher.weight.numel())
    assert teacher.hidden.grad is teacher.weight.grad is None


def test_lora_on_both_heads():
    case, teacher = pair()
    down, up = case.noise(1, (24, 3)).requires_grad_(), (case.noise(2, (300, 3)) / 9).requires_grad_()
    head, teacher_head = (LowRankHead(each.weight, down=lambda x: x[:, :24] @ down, up=up) for each in (case, teacher))
    loss = DistillationLoss(chunk_size=4)(
        case.hidden, head, case.ids, teacher_hidden=teacher.hidden, teacher_head=teacher_head
    ).loss
    added = (case.hidden @ down @ up.T).double()
    exact = dense.kl(
        (teacher.logits() + added).detach().log_softmax(-1), (case.logits() + added).log_softmax(-1)
    ).mean()
    torch.testing.assert_close(*(torch.autograd.grad(each, [down, up]) for each in (loss, exact)))


@pytest.mark.parametrize("form", [whole, top])
def test_packed_micro_batches_add_up_to_the_batch(form):
    case, teacher = pair(shape=(4, 5))
    hidden, weight, _ = leaves = case.leaves()
    loss_fn, given = DistillationLoss(normalizer="sequence_mean", cross_entropy_coef=0.2), form(teacher)
    expected = loss_fn(hidden, weight, case.ids, mask=case.mask, **given)
    step, outs = LogicalStep.from_masks(case.mask.split([1, 3])), []
    for rows in (slice(0, 1), slice(1, 4)):
        tensors = dict(hidden=hidden, token_ids=case.ids, mask=case.mask, **given)
        packed = {name: x if name == "teacher_head" else x[rows].flatten(0, 1) for name, x in tensors.items()}
        outs.append(loss_fn(head=weight, cu_seqlens=range(0, len(packed["mask"]) + 1, 5), step=step, **packed))
    found = results(sum(map(step.scaled_loss, outs)), leaves) | step.merge_metrics([out.metrics for out in outs])
    torch.testing.assert_close(found, results(expected.loss, leaves) | expected.metrics)


def test_the_metrics():
    case, teacher = pair()
    call = partial(DistillationLoss(cross_entropy_coef=0.5), case.hidden, case.weight, case.ids, mask=case.mask)
    (logps, entropy, _), given = dense.stats(case.logits(), case.ids, case.mask), top(teacher)
    kept = given["teacher_ids"] >= 0
    expected = dict(
        cross_entropy=-logps,
        entropy=entropy,
        teacher_entropy=dense.stats(teacher.logits(), case.ids, case.mask)[1],
        teacher_mass=(given["teacher_logps"].exp() * kept).sum(-1),
        student_mass=(case.logits().softmax(-1).gather(-1, given["teacher_ids"] * kept) * kept).sum(-1),
        divergence=(out := call(**whole(teacher))).divergence,
    )
    expected = {name: each[case.mask].mean().float() for name, each in expected.items()}
    torch.testing.assert_close(call(**given).metrics | out.metrics, expected | dict(num_tokens=case.mask.sum().float()))


@pytest.mark.parametrize("form", [whole, top])
def test_masked_values_never_reach_the_result(form):
    case, teacher = pair()
    given, dead = form(teacher), ~case.mask[..., None]
    poisoned = {
        name: x if name == "teacher_head" else x.masked_fill(dead, torch.nan if x.is_floating_point() else -7)
        for name, x in given.items()
    }
    assert_same_bits(ours(case, poisoned, "jsd"), ours(case, given, "jsd"))
    assert not any(each.any() for each in ours(case.but(mask=case.mask & False), poisoned, "jsd").values())


def test_a_teachers_nan_reaches_the_loss_and_the_gradients(backend):
    case, teacher = pair(torch.bfloat16)
    teacher.weight[-1, -1] = torch.nan
    for kind in KINDS:
        assert all(
            each.isnan().any()
            for name, each in ours(case, whole(teacher), kind, backend=backend).items()
            if name != "logps"
        )


@pytest.mark.parametrize(("form", "kind"), [(whole, "reverse_kl"), (top, "forward_kl")])
def test_the_least_workspace_is_right_too(backend, form, kind):
    case, teacher = pair(torch.bfloat16, shape=(2, 12), width=72, vocabulary=1300, bias=True)
    run = partial(check, case, form(teacher), kind, temperature=2.0, cross_entropy_coef=0.1, backend=backend)
    run(max_workspace=least_workspace(run))


@pytest.mark.parametrize("form", [whole, top])
@pytest.mark.parametrize("options", [{}, dict(temperature=2.0, cross_entropy_coef=0.1)], ids=str)
def test_max_workspace_is_never_exceeded(real_backend, form, options):  # noqa: F811
    size = (
        dict(shape=(8, 512), width=512, vocabulary=30_001)
        if DEVICE == "cuda"
        else dict(shape=(4, 128), vocabulary=2049)
    )
    case, teacher = pair(torch.bfloat16, **size)
    given = form(teacher)

    def workspace(max_workspace):
        hidden, weight, _ = case.leaves()
        loss_fn = DistillationLoss("jsd", max_workspace=max_workspace, backend=real_backend, **options)
        peak = with_peak(lambda: loss_fn(hidden, weight, case.ids, mask=case.mask, **given).loss.backward(), DEVICE)[1]
        return peak - hidden.nbytes - weight.nbytes - VECTORS * 4 * case.ids.numel()

    least = least_workspace(workspace)
    assert all(workspace(budget) <= budget for budget in (least, 2 * least, 6 * least))
