"""`linear_cross_entropy` and `PolicyLoss("cross_entropy")`, held to `F.cross_entropy` on full logits."""

from functools import partial

import pytest
import torch
from numpy import int64
from torch.nn.functional import cross_entropy

from fused_head import Head, PolicyLoss, linear_cross_entropy

from .cases import DEVICE, DTYPES, VIEWS, assert_matches, assert_same_bits, make_case, relative_error, results
from .test_work import least_workspace, matmuls  # noqa: F401

ENGINE = ("chunk_size", "backend", "grad_samples", "max_workspace")
CAP = dict(softcap=9.0, logit_scale=1.5)


def small(dtype=torch.float32, **options):
    return make_case(dtype, **dict(shape=(2, 6), width=24, vocabulary=301, bias=True) | options)


def class_weights(case):
    return case.noise(7, (len(case.weight),)).abs() + 0.1


def probed(case, loss, leaves):
    probe = 0.7 * loss if loss.dim() == 0 else (loss * case.noise(3)).sum()
    return results(probe, leaves, value=loss)


def ours(case, ignore_index=-100, function=linear_cross_entropy, **options):
    hidden, weight, bias = leaves = case.leaves()
    head, target = Head(weight, **case.transform), case.ids.masked_fill(~case.mask, ignore_index)
    return probed(case, function(hidden, head, target, linear_bias=bias, ignore_index=ignore_index, **options), leaves)


def oracle(case, dtype, ignore_index=-100, z_loss_coef=0.0, weight=None, **options):
    options = {name: value for name, value in options.items() if name not in (*ENGINE, "function")}
    logits = case.logits(leaves := case.leaves(dtype))
    target, weight = case.ids.masked_fill(~case.mask, ignore_index), None if weight is None else weight.to(logits.dtype)
    loss = cross_entropy(logits.movedim(-1, 1), target, weight, ignore_index=ignore_index, **options)
    live = target != ignore_index
    z_loss = z_loss_coef * logits.logsumexp(-1).square() * live
    z_loss = {"none": z_loss, "sum": z_loss.sum(), "mean": z_loss.sum() / live.sum()}[options.get("reduction", "mean")]
    return probed(case, loss + z_loss, leaves)


def check(case, **options):
    assert_matches(ours(case, **options), partial(oracle, case, **options), case.hidden.dtype)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "options", [{}, dict(label_smoothing=0.2), dict(label_smoothing=1.0, z_loss_coef=0.01)], ids=str
)
def test_pytorch_s_arguments(reduction, weighted, options):
    case = small(torch.float64)
    options = options | dict(weight=class_weights(case).double() if weighted else None, chunk_size=4)
    check(case, reduction=reduction, ignore_index=int(case.ids[0, 0]), **options)


@pytest.mark.every_tile(slow=True)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("transform", [{}, CAP], ids=str)
def test_every_option_at_once(backend, dtype, transform):
    case = small(dtype, **transform)
    check(case, weight=class_weights(case), label_smoothing=0.2, z_loss_coef=0.01, chunk_size=4, backend=backend)


@pytest.mark.parametrize("transform", [{}, CAP], ids=str)
@pytest.mark.parametrize("way", ["one chunk", "budget", "every entry sampled", "float32 head"])
def test_smoothing_in_the_other_schedules(backend, transform, way):
    case = small(torch.bfloat16, vocabulary=600 if way == "budget" else 60, **transform)
    case = case.but(weight=case.weight.float() * 1.001) if way == "float32 head" else case
    options = dict(weight=class_weights(case), label_smoothing=0.3, reduction="none", backend=backend)
    options |= dict(grad_samples=64) if way == "every entry sampled" else {}
    if way == "budget":
        options["max_workspace"] = least_workspace(partial(ours, case, chunk_size=4, **options))
        options["chunk_size"] = 4
    check(case, **options)


def test_sampled_smoothing_under_a_cap_is_unbiased():
    case, options = small(vocabulary=50, **CAP), dict(label_smoothing=0.9)
    torch.manual_seed(0)
    runs, exact = [ours(case, grad_samples=8, **options) for _ in range(100)], oracle(case, torch.float64, **options)
    for name in ("d_hidden", "d_weight", "d_bias"):
        one, mean = (
            relative_error(each, exact[name]) for each in (runs[0][name], sum(run[name] for run in runs) / 100)
        )
        assert mean < 0.2 * one


@pytest.mark.parametrize("transform", [{}, CAP], ids=str)
@pytest.mark.parametrize(
    ("options", "count"), [({}, 3), (dict(reduction="sum"), 3), (dict(grad_samples=16), 1)], ids=str
)
def test_matmuls(backend, matmuls, transform, options, count):  # noqa: F811
    case = small(vocabulary=50, bias=False, **transform)
    options = options | dict(weight=class_weights(case), label_smoothing=0.1, z_loss_coef=1e-3)
    ours(case, chunk_size=4, backend=backend, **options)
    assert sum(matmuls) == count * case.mask.sum() * case.weight.numel()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled(fullgraph):
    case, function = small(**CAP), torch.compile(linear_cross_entropy, fullgraph=fullgraph, backend="aot_eager")
    check(case, function=function, weight=class_weights(case), label_smoothing=0.2, z_loss_coef=0.01, ignore_index=3)


def test_any_leading_axes_and_a_layer():
    case = small()
    layer = torch.nn.Linear(24, 301, device=DEVICE)
    for shape in ((), (12,), (2, 3, 2)):
        hidden, target = case.hidden.flatten(0, 1)[: torch.Size(shape).numel()], case.ids.flatten()
        found = linear_cross_entropy(
            hidden.view(*shape, 24), layer, target[: len(hidden)].view(shape), reduction="none"
        )
        torch.testing.assert_close(
            found, cross_entropy(layer(hidden), target[: len(hidden)], reduction="none").view(shape)
        )


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(view):
    case = small()
    found = ours(case.but(hidden=view(case.hidden), ids=view(case.ids).int()), label_smoothing=0.1)
    assert_same_bits(found, ours(case, label_smoothing=0.1))


def test_the_mean_of_no_token_is_nan_and_has_no_gradient():
    found = ours(small().but(mask=small().mask & False), label_smoothing=0.1)
    assert found.pop("value").isnan() and not any(each.any() for each in found.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda case: dict(target=case.ids * 0 + 301), "target holds 301"),
        (lambda case: dict(target=case.ids * 0 - 100, ignore_index=0), "target holds -100.*set it to 0"),
        (lambda case: dict(target=case.logits().softmax(-1)), "pass class indices"),
        (lambda case: dict(target=case.mask), "target must hold integers"),
        (lambda case: dict(target=case.ids[:, 1:]), "Nothing is shifted"),
        (lambda case: dict(input=case.hidden[..., 1:]), "input has shape.*linear_weight"),
        (lambda case: dict(weight=class_weights(case)[1:]), r"weight has shape \(300,\)"),
        (lambda case: dict(weight=class_weights(case).requires_grad_()), "weight requires a gradient"),
        (lambda case: dict(linear_weight=Head(case.weight, bias=case.bias), linear_bias=case.bias), "linear_bias"),
        (lambda _: dict(reduction="batchmean"), "reduction="),
        (lambda _: dict(label_smoothing=1.5), "label_smoothing must be"),
        (lambda _: dict(label_smoothing=0.1, top_k=5), "label_smoothing spreads"),
        (lambda _: dict(z_loss_coef=-1), "z_loss_coef must be"),
        (lambda _: dict(ignore_index=1.5), "ignore_index must be"),
        (lambda case: dict(linear_weight=case.weight[:, None]), "one call for each"),
        (lambda _: dict(chunk=5), "no option 'chunk'"),
    ],
)
def test_bad_input_is_refused(change, message):
    case = small()
    with pytest.raises((ValueError, TypeError), match=message):
        linear_cross_entropy(**dict(input=case.hidden, linear_weight=case.weight, target=case.ids) | change(case))


@pytest.mark.parametrize("transform", [{}, CAP], ids=str)
def test_policy_loss_with_smoothing_and_its_metrics(backend, matmuls, transform):  # noqa: F811
    case, options = (
        small(torch.bfloat16, vocabulary=50, bias=False, **transform),
        dict(label_smoothing=0.2, z_loss_coef=0.01),
    )
    hidden, weight, bias = leaves = case.leaves()
    loss_fn = PolicyLoss("cross_entropy", chunk_size=4, backend=backend, **options)
    out = loss_fn(hidden, Head(weight, bias=bias, **transform), case.ids, mask=case.mask)
    assert_matches(probed(case, out.loss, leaves), partial(oracle, case, **options), torch.bfloat16)
    assert sum(matmuls) == 3 * case.mask.sum() * weight.numel()
    assert out.metrics.keys() == {"loss", "accuracy", "entropy", "new_logprobs", "num_tokens"}
    expected = dict(
        loss=oracle(case, torch.float64, label_smoothing=0.2)["value"].float(),
        accuracy=(case.logits().argmax(-1) == case.ids)[case.mask].float().mean(),
    )
    torch.testing.assert_close({name: out.metrics[name] for name in expected}, expected)


def test_class_weights_of_0_give_no_gradient(backend):
    case = small(torch.float16, **CAP)
    found = ours(case, weight=0 * class_weights(case), label_smoothing=0.2, reduction="sum", backend=backend)
    assert not any(each.any() for each in found.values())


@pytest.mark.parametrize("options", [{}, dict(chunk_size=200), dict(chunk_size=200, reduction="none")], ids=str)
@pytest.mark.parametrize(("label_smoothing", "spread"), [(0.9, 0.7), (1.0, 0.05)])
@pytest.mark.every_tile(slow=True)
def test_smoothing_cancels_what_the_weight_s_rows_share(backend, options, label_smoothing, spread):
    """The shared column's error is one rounding a token, in dense PyTorch too, so a few tokens would compare noise."""
    case = small(torch.bfloat16, spread=spread, bias=False, shape=(8, 64))
    case.hidden[..., 0], case.weight[:, 0] = 0, 8
    check(case, label_smoothing=label_smoothing, backend=backend, **options)


def test_what_a_head_fn_is_given_and_a_numpy_ignore_index():
    case = small()
    segment_ids = torch.arange(12, device=DEVICE).view(2, 6).flip(1) // 3
    for boundaries in ({}, dict(segment_ids=segment_ids)):
        found = linear_cross_entropy(case.hidden, case.weight, case.ids, mask=case.mask, **boundaries)
        target = case.ids.masked_fill(~case.mask, -7)
        torch.testing.assert_close(
            found, linear_cross_entropy(case.hidden, case.weight, target, ignore_index=int64(-7))
        )
