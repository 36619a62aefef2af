"""Options that are assigned, or that share a name, take effect or raise."""

import copy
import pickle
import re
from typing import get_args

import pytest
import torch

from fused_head import DistillationLoss, PolicyLoss, objective, token_stats
from fused_head.distillation_loss import DistillationKeywords
from fused_head.integrations.liger import LigerFusedLinearGRPOLoss
from fused_head.losses import registry
from fused_head.losses.config import PART_OF
from fused_head.policy_loss import LossType, PolicyKeywords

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


def test_an_objective_s_own_option_wins_over_ours():
    assigned = PolicyLoss(clashing)
    assert (assigned.beta, assigned.top_k, assigned.normalizer) == (2.0, 3, None)
    assigned.beta = 0.5
    given = PolicyLoss("clashing", beta=0.5, temperature=2.0, top_k=2, normalizer="sum")
    for loss_fn in (assigned, given):
        torch.testing.assert_close(2 * run(loss_fn)["d_weight"], run(PolicyLoss("reinforce"))["d_weight"])


@pytest.mark.parametrize("name", ["grpo", "dppo_tv"])
def test_a_user_s_objective_wins_over_a_built_in_one(name, monkeypatch):
    monkeypatch.setattr(registry, "_OBJECTIVES", dict(registry._OBJECTIVES))
    built_in, liger = PolicyLoss(name), LigerFusedLinearGRPOLoss(loss_type="grpo", beta=0.0, use_ref_model=False)
    stored = pickle.dumps(built_in)

    @objective(name)
    def own(tokens, z_loss_coef=1.0, grad_samples=1):
        return -z_loss_coef * grad_samples * tokens.advantages * tokens.logps

    loss_fn = PolicyLoss(name, z_loss_coef=2.0, grad_samples=3)
    torch.testing.assert_close(run(loss_fn)["d_weight"], 6 * run(PolicyLoss("reinforce"))["d_weight"])
    # What was built, stored or asked for by an adapter is still ours.
    built_in.epsilon_low = 0.2
    assert_same_bits(run(pickle.loads(stored)), run(built_in))
    loss, _ = liger(CASE.hidden, CASE.weight, CASE.ids, CASE.mask, INPUTS["advantages"])
    torch.testing.assert_close(loss, -INPUTS["advantages"].double().mean())


@pytest.mark.parametrize(
    ("loss_fn", "name", "value", "nearest"),
    [
        (PolicyLoss(), "epsilon", 0.5, "epsilon_low"),
        (PolicyLoss(), "entropy_coeff", 0, "entropy_coef"),
        (PolicyLoss(), "normaliser", "sum", "normalizer"),
        (PolicyLoss(), "lr", 0.1, r"\w+"),
        (DistillationLoss("jsd"), "beta", 0.3, "jsd_beta"),
        (DistillationLoss(), "temp", torch.tensor(2.0), "temperature"),
    ],
)
def test_assigning_what_is_no_option_names_the_nearest(loss_fn, name, value, nearest):
    with pytest.raises(ValueError, match=f'has no option "{name}"; the nearest is {nearest}'):
        setattr(loss_fn, name, value)
    assert not hasattr(loss_fn, name)


def test_a_subclass_and_a_framework_keep_their_own_attributes():
    class Counting(PolicyLoss):
        def __init__(self):
            super().__init__()
            self.epsilon = 1e-8

    own, plain = Counting(), PolicyLoss()
    own.epsilon_low, plain.ds_grads_remaining, plain._scale = 0.3, 0, 0.5
    assert (own.epsilon, own._config.formula.epsilon_low, plain.ds_grads_remaining, plain._scale) == (1e-8, 0.3, 0, 0.5)


def test_update_changes_options_that_depend_on_each_other():
    loss_fn = PolicyLoss(epsilon_low=0.1, beta=0.1)
    for changes, expected in [
        (dict(loss_type="dr_grpo", max_completion_length=9), dict(epsilon_low=0.1, max_completion_length=9)),
        (dict(loss_type="grpo", max_completion_length=None), dict(epsilon_low=0.1)),
        (dict(loss_type="sapo", epsilon_low=None), {}),
    ]:
        loss_fn.update(**changes)
        assert_same_bits(run(loss_fn), run(PolicyLoss(changes["loss_type"], beta=0.1, **expected)))
    for bad in (dict(loss_type="dr_grpo", beta=0.5), dict(beta=0.5, epsilon=None)):
        with pytest.raises(ValueError, match=r"needs max_completion_length|has no option"):
            loss_fn.update(**bad)
    assert repr(loss_fn) == "PolicyLoss(loss_type='sapo', beta=0.1)"
    distillation = DistillationLoss("jsd", jsd_beta=0.2)
    distillation.update(loss_type="reverse_kl", jsd_beta=None)
    assert repr(distillation) == "DistillationLoss(loss_type='reverse_kl')"


SUPPORT = dict(support_ids=torch.stack([CASE.ids, CASE.ids // 2], -1))


@pytest.mark.parametrize(
    ("options", "given", "more"),
    [
        (dict(kl_estimator="k2"), (), {}),
        (dict(kl_estimator="k2", metrics="none"), ("ref", "gen"), {}),
        (dict(use_bias_correction_kl=False), ("gen",), {}),
        (dict(grad_samples=8), (), SUPPORT),
        (dict(grad_samples=8), ("ref",), SUPPORT),
    ],
    ids=lambda value: " ".join(value),
)
def test_an_option_that_a_call_would_ignore_is_refused(options, given, more):
    with pytest.raises(ValueError, match=f"{next(iter(options))}.* has no effect"):
        our_loss(CASE, "grpo", CASE.rollout(*given) | more, **options)
    # A schedule may bring the KL's weight to 0.
    our_loss(CASE, "grpo", INPUTS | more, beta=0.0, **options)


def test_token_stats_refuses_what_support_ids_would_ignore():
    for option in (dict(grad_samples=8), dict(is_top1=True)):
        with pytest.raises(ValueError, match=f"{next(iter(option))} .*support_ids"):
            token_stats(CASE.hidden, CASE.weight, CASE.ids, **SUPPORT, **option)


def test_every_option_is_typed_and_explained():
    policy = {*PART_OF, *registry.built_in_options()}
    distillation = DistillationLoss()._config.values().keys() - {"loss_type"}
    for kind, keywords, options in (
        (PolicyLoss, PolicyKeywords, policy),
        (DistillationLoss, DistillationKeywords, distillation),
    ):
        assert keywords.__optional_keys__ == options <= set(re.findall(r"\w+", kind.__doc__))
    assert set(get_args(LossType)) == registry.BUILT_IN.keys() <= set(re.findall(r"\w+", PolicyLoss.__doc__))
    assert {"epsilon_low", "beta", "forward"} <= set(dir(PolicyLoss()))


@pytest.mark.parametrize("loss_type", ["dapo", "clashing", clashing], ids=["built in", "by name", "itself"])
def test_a_pickled_loss_holds_only_its_arguments(loss_type):
    loss_fn = PolicyLoss(loss_type, entropy_coef=0.1).eval()
    loss_fn.chunk_size, loss_fn.note = 10, "kept"
    stored = pickle.dumps(loss_fn)
    assert re.findall(rb"fused_head[a-z_.]*", stored) == [b"fused_head.policy_loss"]
    opened = pickle.loads(stored)
    assert (repr(opened), opened.training, opened.note) == (repr(loss_fn), False, "kept")
    assert_same_bits(run(opened), run(loss_fn))
