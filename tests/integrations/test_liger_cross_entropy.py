"""The cross-entropy drop-in against Liger itself, whose kernel runs in Triton's interpreter on the CPU."""

import inspect
import pickle

import pytest
import torch

from fused_head.integrations.liger import LigerFusedLinearCrossEntropyLoss as Ours

from ..cases import DEVICE, make_case, relative_error, results

tl = pytest.importorskip("triton.language")
Theirs = pytest.importorskip("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss
CASE = make_case(shape=(9,), width=16, vocabulary=40, bias=True)
# Some targets are the likeliest id.
CASE = CASE.but(mask=torch.arange(9).to(CASE.ids) % 4 != 1)
CASE = CASE.but(ids=torch.where(CASE.noise(1) > 0, CASE.logits(CASE.leaves()).argmax(-1), CASE.ids))
RETURNS = dict(return_z_loss=True, return_token_accuracy=True, return_predicted_tokens=True)
TERMS = dict(ce_weight=CASE.noise(7, (40,)).abs().float() + 0.1, lse_square_scale=0.01, label_smoothing=0.2)
OPTIONS = {
    "defaults": {},
    "terms": TERMS | dict(ignore_index=3, accum_dtype=torch.float32),
    "returns": RETURNS,
    "scaling": dict(use_token_scaling=True, return_token_accuracy=True),
    "all": TERMS | RETURNS | dict(use_token_scaling=True, softcap=4.0),
}


def build(**options):
    return Ours(**options, engine_options=dict(chunk_size=3))


def run(loss_fn, case=CASE):
    hidden, weight, bias = leaves = case.leaves()
    found = loss_fn(weight, hidden, case.ids.masked_fill(~case.mask, loss_fn.ignore_index), bias)
    values = dict(bare=found) if isinstance(found, torch.Tensor) else vars(found)
    loss = next(iter(values.values()))
    probe = (loss * case.noise(3)).sum() if loss.dim() else loss / 3
    return results(probe, leaves, **{name: value for name, value in values.items() if value is not None})


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name].shape, found[name].dtype) == (value.shape, value.dtype), name
        if value.is_floating_point() and value.nan_to_num().any():
            assert relative_error(found[name], value.double()) < 1e-5, name
        else:
            torch.testing.assert_close(found[name], value, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", OPTIONS)
def test_it_gives_ligers_results(monkeypatch, name, reduction):
    if DEVICE == "cpu":
        # The interpreter has no libdevice.
        monkeypatch.setattr("liger_kernel.ops.cross_entropy.tanh", lambda x: 2 / (1 + tl.exp(-2 * x)) - 1)
    options = OPTIONS[name] | dict(reduction=reduction)
    assert_same(run(build(**options)), run(Theirs(**options)))


def test_a_batch_without_a_label():
    case, options = CASE.but(mask=torch.zeros_like(CASE.mask)), TERMS | RETURNS
    assert_same(run(build(**options), case), run(Theirs(**options), case))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", OPTIONS)
def test_three_matmuls(torch_matmuls, name, reduction):
    loss_fn = Ours(**OPTIONS[name], reduction=reduction, engine_options=dict(chunk_size=3, backend="torch"))
    run(loss_fn, CASE.but(bias=None))
    live = CASE.mask & (CASE.ids != OPTIONS[name].get("ignore_index", -100))
    assert sum(torch_matmuls) == 3 * live.sum() * CASE.weight.numel()


def test_the_signatures_are_ligers():
    for method in ("__init__", "forward"):
        ours, theirs = (inspect.signature(getattr(kind, method)).parameters.values() for kind in (Ours, Theirs))
        shared = [(argument.name, argument.default) for argument in ours if argument.name != "engine_options"]
        assert shared == [(argument.name, argument.default) for argument in theirs]


def test_options_are_attributes():
    loss_fn = pickle.loads(pickle.dumps(build()))
    vars(loss_fn).update(OPTIONS["all"])
    assert_same(run(loss_fn), run(build(**OPTIONS["all"])))


@pytest.mark.parametrize(
    "option",
    [dict(label_smoothing=2), dict(reduction="max"), dict(softcap=0), dict(lse_square_scale=-1), dict(return_z_loss=1)],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Ours(**option)
