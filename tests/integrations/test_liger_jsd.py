"""The distillation drop-in against Liger itself."""

import inspect
import pickle

import pytest
import torch

from fused_head.integrations.liger import LigerFusedLinearJSDLoss

from ..cases import relative_error, results
from ..test_distillation import pair

Theirs = pytest.importorskip("liger_kernel.chunked_loss").LigerFusedLinearJSDLoss
CASE, TEACHER = pair(shape=(19,), vocabulary=70, bias=True)
CASE = CASE.but(mask=CASE.noise(2) > -0.5)
WEIGHTS = [(0.5, 0.5), (0.2, 3.0), (0.0, 0.7), (0.7, 0.0), (0.0, 0.0)]


def build(kind, **options):
    ours = dict(engine_options=dict(chunk_size=4)) if kind is LigerFusedLinearJSDLoss else {}
    return kind(compiled=False, **ours | options)


def run(loss_fn, case=CASE, teacher=TEACHER):
    hidden, weight, bias = leaves = case.leaves()
    labels = case.ids.masked_fill(~case.mask, loss_fn.ignore_index)
    teacher_bias = None if teacher.bias is None else teacher.bias.flip(0)
    found = loss_fn(hidden, weight, teacher.hidden, teacher.weight, labels, bias, teacher_bias)
    values = dict(zip(("loss", "soft", "hard"), found, strict=True)) if isinstance(found, tuple) else dict(loss=found)
    return results(values["loss"] / 3, leaves, **values)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        assert (found[name].shape, found[name].dtype) == (each.shape, each.dtype), name
        assert relative_error(found[name], each.double()) < 1e-5, name


def check(case=CASE, teacher=TEACHER, **options):
    assert_same(*(run(build(kind, **options), case, teacher) for kind in (LigerFusedLinearJSDLoss, Theirs)))


@pytest.mark.parametrize("beta", [0, 0.3, 1.0])
@pytest.mark.parametrize("temperature", [1.0, 2.0])
@pytest.mark.parametrize("weights", WEIGHTS, ids=str)
def test_liger_s_result(beta, temperature, weights):
    options = dict(weight_hard_loss=weights[0], weight_soft_loss=weights[1], beta=beta, temperature=temperature)
    check(**options, return_soft_hard_loss=True)


@pytest.mark.parametrize(
    "options",
    [{}, dict(ignore_index=-1), dict(ignore_index=int(CASE.ids[CASE.mask][0])), dict(weight_soft_loss=0, chunk_size=5)],
    ids=str,
)
@pytest.mark.parametrize("biases", ["neither", "student", "teacher"])
def test_biases_and_ignored_tokens(options, biases):
    sides = {"student": CASE, "teacher": TEACHER}
    check(*(each if name == biases else each.but(bias=None) for name, each in sides.items()), **options)


@pytest.mark.parametrize(("label", "ignore_index"), [(70, -100), (-1, -100), (-100, -1)])
def test_without_a_hard_loss_the_labels_only_mask(label, ignore_index):
    case = CASE.but(ids=CASE.ids * 0 + label)
    check(case, weight_hard_loss=0, ignore_index=ignore_index)
    for options in (dict(weight_hard_loss=0.1), dict(weight_hard_loss=0, return_soft_hard_loss=True)):
        with pytest.raises(ValueError, match=f"holds {label}"):
            run(build(LigerFusedLinearJSDLoss, ignore_index=ignore_index, **options), case)


@pytest.mark.parametrize("weights", WEIGHTS[1:4], ids=str)
def test_no_live_token(weights):
    options = dict(weight_hard_loss=weights[0], weight_soft_loss=weights[1], return_soft_hard_loss=True)
    check(CASE.but(mask=CASE.mask & False), **options)


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_liger_s_signature(method):
    ours, theirs = (
        inspect.signature(getattr(kind, method)).parameters.values() for kind in (LigerFusedLinearJSDLoss, Theirs)
    )
    positional = [(each.name, each.default) for each in ours if each.kind != each.KEYWORD_ONLY]
    assert positional == [(each.name, each.default) for each in theirs]


def test_options_can_be_assigned_and_pickled():
    loss_fn, options = build(LigerFusedLinearJSDLoss), dict(beta=1, temperature=torch.tensor(1.5), weight_hard_loss=0.1)
    for name, value in options.items():
        setattr(loss_fn, name, value)
    assert_same(run(pickle.loads(pickle.dumps(loss_fn))), run(build(Theirs, **options)))


@pytest.mark.parametrize(
    ("options", "student", "teacher"),
    [
        (dict(temperature=2.0, return_soft_hard_loss=True), 3, 1),
        (dict(weight_hard_loss=0, return_soft_hard_loss=True), 3, 1),
        (dict(weight_hard_loss=0, temperature=2.0), 3, 1),
        (dict(weight_hard_loss=0, temperature=2.0, return_soft_hard_loss=True), 4, 1),
        (dict(weight_soft_loss=0), 3, 0),
        (dict(weight_soft_loss=0, return_soft_hard_loss=True), 4, 1),
    ],
    ids=str,
)
def test_matmuls(torch_matmuls, options, student, teacher):
    run(
        build(LigerFusedLinearJSDLoss, engine_options=dict(chunk_size=4, backend="torch"), **options),
        CASE.but(bias=None),
    )
    assert sum(torch_matmuls) == CASE.mask.sum() * (student * CASE.weight.numel() + teacher * TEACHER.weight.numel())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(beta=1.5), "beta must be finite and at least 0 and at most 1"),
        (dict(temperature=0), "temperature must be"),
        (dict(weight_hard_loss=-1), "weight_hard_loss must be"),
        (dict(engine_options=dict(top_k=5)), "engine_options has top_k"),
        (dict(engine_options=dict(grad_samples=8)), "engine_options has grad_samples"),
        (dict(engine_options=dict(beta=1)), "engine_options has no option 'beta'"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LigerFusedLinearJSDLoss(**options)


def test_bad_calls_are_refused():
    for weight in (0.5, 0):
        with pytest.raises(ValueError, match="the least that works"):
            run(LigerFusedLinearJSDLoss(weight_soft_loss=weight, engine_options=dict(max_workspace=1)))
    with pytest.raises(ValueError, match=r"vocabulary of 69, and teacher_weight of 70.*teacher_weight\[:69\]"):
        run(LigerFusedLinearJSDLoss(), CASE.but(weight=CASE.weight[:-1], bias=None))
    with pytest.raises(ValueError, match="holds -100, but ignore_index is 0"):
        run(LigerFusedLinearJSDLoss(ignore_index=0), CASE.but(ids=CASE.ids * 0 - 100))
