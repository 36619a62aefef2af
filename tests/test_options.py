"""Options that are assigned, or that share a name, take effect or raise."""

import copy
import pickle
import re

import pytest
import torch

from fused_head import PolicyLoss, objective
from fused_head.losses import registry

from .cases import assert_same_bits, make_case, our_loss, results

CASE = make_case(torch.float64, vocabulary=50)
INPUTS = CASE.rollout("old", "ref")


def run(loss_fn):
    leaves = CASE.leaves()
    out = loss_fn(*leaves[:2], CASE.ids, mask=CASE.mask, **INPUTS)
    return results(out.loss, leaves, loss=out.loss, **out.metrics)


@pytest.mark.parametrize(
    ("name", "default", "value"),
    [
        ("beta", 0.0, 5.0),
        ("epsilon_low", 0.2, 0.01),
        ("temperature", 1.0, 0.5),
        ("top_k", None, 5),
        ("metrics", "auto", "none"),
        ("normalizer", "sequence_mean", "sum"),
        ("importance_sampling_level", "token", "sequence"),
        ("loss_type", "grpo", "sapo"),
    ],
)
def test_an_assigned_option_holds_from_the_next_call(name, default, value):
    loss_fn = PolicyLoss(chunk_size=10)
    earlier = copy.copy(loss_fn)
    assert getattr(loss_fn, name) == default
    setattr(loss_fn, name, value)
    assert (getattr(loss_fn, name), getattr(earlier, name)) == (value, default)
    assert_same_bits(run(loss_fn), run(PolicyLoss(chunk_size=10, **{name: value})))


def test_an_assignment_does_not_reach_a_call_already_made():
    loss_fn, leaves = PolicyLoss(beta=0.1, chunk_size=10), CASE.leaves()
    loss = loss_fn(*leaves[:2], CASE.ids, mask=CASE.mask, **INPUTS).loss
    loss_fn.beta, loss_fn.temperature = 9.0, 3.0
    assert torch.equal(results(loss, leaves)["d_weight"], run(PolicyLoss(beta=0.1, chunk_size=10))["d_weight"])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("beta", -1, "beta must be"), ("sapo_temperature_pos", 2, "has no option"), ("loss_type", "sapo", '"delta"')],
)
def test_a_bad_assignment_changes_nothing(name, value, message):
    loss_fn = PolicyLoss(delta=1.1)
    with pytest.raises(ValueError, match=message):
        setattr(loss_fn, name, value)
    assert_same_bits(run(loss_fn), run(PolicyLoss(delta=1.1)))


@objective("clashing")
def clashing(tokens, beta=2.0, temperature=1.0, top_k=3, normalizer=None):
    return -beta * tokens.advantages * tokens.logps


@pytest.mark.parametrize("option", [dict(beta=0.5), dict(temperature=2.0), dict(top_k=2), dict(normalizer="sum")])
def test_an_objective_s_option_that_clashes_is_refused(option):
    ((name, value),) = option.items()
    for attempt in (lambda: PolicyLoss("clashing", **option), lambda: setattr(PolicyLoss(clashing), name, value)):
        with pytest.raises(ValueError, match=f'"{name}" is an option of the objective "clashing", and also'):
            attempt()
    torch.testing.assert_close(
        our_loss(CASE, clashing, INPUTS)["loss"], 2 * our_loss(CASE, "reinforce", INPUTS)["loss"]
    )


@pytest.mark.parametrize("name", ["dppo_tv", "dppo_kl", "dro", "score_centering"])
def test_a_user_s_objective_keeps_names_that_release_0_1_0_left_free(name, monkeypatch):
    monkeypatch.setattr(registry, "_OBJECTIVES", dict(registry._OBJECTIVES))
    stored = pickle.dumps(PolicyLoss("dppo_tv"))

    @objective(name)
    def own(tokens, z_loss_coef=1.0, grad_samples=1):
        return -z_loss_coef * grad_samples * tokens.advantages * tokens.logps

    loss_fn = PolicyLoss(name, z_loss_coef=2.0, grad_samples=3)
    torch.testing.assert_close(run(loss_fn)["d_weight"], 6 * run(PolicyLoss("reinforce"))["d_weight"])
    assert (loss_fn.grad_samples, pickle.loads(stored).delta) == (3, 20)


@pytest.mark.parametrize("loss_type", ["dapo", "clashing", clashing], ids=["built in", "by name", "itself"])
def test_a_pickled_loss_holds_only_its_arguments(loss_type):
    loss_fn = PolicyLoss(loss_type, entropy_coef=0.1).eval()
    loss_fn.chunk_size, loss_fn.note = 10, "kept"
    stored = pickle.dumps(loss_fn)
    assert re.findall(rb"fused_head[a-z_.]*", stored) == [b"fused_head.policy_loss"]
    opened = pickle.loads(stored)
    assert (repr(opened), opened.training, opened.note) == (repr(loss_fn), False, "kept")
    assert_same_bits(run(opened), run(loss_fn))
