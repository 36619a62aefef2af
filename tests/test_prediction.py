"""A predicted gradient is used only if it is the one that arrived, and in the usual cases it is."""

import warnings
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fused_head import PolicyLoss, objective
from fused_head.profile.peak import with_peak

from . import dense
from .cases import DEVICE, assert_matches, assert_same_bits, check_loss, make_case, our_loss, results
from .test_properties import KINDS as ALL_KINDS
from .test_properties import quick

KINDS = [each for each in ALL_KINDS if each != "kl_cov"]  # It needs the whole batch, and so predicts nothing.
SCALE = 1 / 3


@objective("with_a_constant")
def with_a_constant(tokens, constant):
    return constant - tokens.advantages * tokens.logps


def check_with_term(case, kind, inputs, term, **options):
    """`SCALE * out.loss + term(logps, entropy)`, which may or may not be recomputed."""

    def oracle(dtype, case=case):
        leaves = case.leaves(dtype)
        stats = dense.stats(case.logits(leaves), case.ids, case.mask)
        loss = dense.loss("reinforce" if "constant" in options else kind, options, *stats, case.mask, **inputs)
        return results(SCALE * loss + term(*stats[:2]), leaves)

    leaves = case.leaves()
    out = PolicyLoss(kind, **options)(*leaves[:2], case.ids, mask=case.mask, **inputs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fused_head is recomputing")
        found = results(SCALE * out.loss + term(out.logps, out.entropy), leaves)
    twins = [partial(oracle, case=case.but(skew=each)) for each in (1.1, 1.3, 1.7)]
    assert_matches(found, oracle, case.hidden.dtype, twins)


def own_logps(case):
    """As a reference model that equals the policy gives them: alike but for rounding."""
    return dense.stats(case.logits(case.leaves(torch.float32)), case.ids, case.mask)[0].detach()


@quick(300)
@given(
    seed=st.integers(0, 99),
    kind=st.sampled_from([*KINDS, "with_a_constant", "with_a_constant"]),
    constant=st.sampled_from([0.0, 1e3, 1e6, -1e12]),
    advantage=st.sampled_from([0.0, 1e-9, 1e-4, 1.0, 1e5]),
    ref_gap=st.sampled_from([0.0, 1e-6, 1e-3, 0.3, 17.0, -1e4]),
    old_gap=st.sampled_from([None, 0.0, 0.1, 2.0]),
    options=st.fixed_dictionaries(
        dict(beta=st.sampled_from([0, 1e-3, 0.04]), chunk_size=st.sampled_from([5, 16, 40])),
        optional=dict(kl_estimator=st.sampled_from(["k1", "k2"]), entropy_coef=st.sampled_from([1e-6, 0.1])),
    ),
    output=st.sampled_from([0, 0, 1]),
    share=st.sampled_from(["all", "one sequence", "one token"]),
    weight=st.sampled_from([0.0, 1e-9, 1e-7, 1e-5, 1e-3, -0.1, 10.0]),
)
def test_any_term_beside_any_loss(seed, kind, constant, advantage, ref_gap, old_gap, options, output, share, weight):
    case = make_case(shape=(4, 16), vocabulary=100, seed=seed)
    case.mask[1, 3] = True
    own = own_logps(case)
    inputs = dict(advantages=advantage * case.noise(4, (4,)), ref_logps=own + ref_gap)
    if old_gap is not None:
        inputs["old_logps"] = own + old_gap * case.noise(5)
    options = options | (dict(constant=constant) if kind == "with_a_constant" else {})
    at = {"all": ..., "one sequence": 1, "one token": (1, 3)}[share]
    check_with_term(case, kind, inputs, lambda *stats: weight * stats[output][at].mean(), **options)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("kind", "advantage", "ref_gap", "options"),
    [
        ("with_a_constant", 1, 0, dict(constant=1e6)),
        ("grpo", 0, 0, dict(beta=0.04)),
        ("gspo", 1, 0, dict(beta=1e-3)),
        ("grpo", 1, 17, dict(beta=0.04, kl_estimator="k1")),
        ("grpo", 1, -1e4, dict(beta=0.04)),
    ],
    ids=["a constant", "no advantage", "all clipped", "k1 far above", "k3 far below"],
)
def test_no_large_value_hides_a_term(seed, kind, advantage, ref_gap, options):
    case = make_case(shape=(4, 16), vocabulary=500, seed=seed)
    advantages = advantage * case.rollout()["advantages"]
    inputs = dict(advantages=advantages, ref_logps=own_logps(case) + ref_gap)
    inputs["old_logps"] = own_logps(case) - (kind == "gspo") * advantages.sign()[:, None]
    check_with_term(case, kind, inputs, lambda logps, _: -0.1 * logps.mean(), chunk_size=16, **options)


@pytest.mark.parametrize("cause", ["certain", "no hidden state"])
def test_a_large_gradient_that_moves_nothing_hides_no_term(cause):
    case = make_case(shape=(4, 16), vocabulary=100)
    case.mask[0, 0], advantages = True, case.noise(1)
    case.hidden[0, 0], advantages[0, 0] = 300 * case.weight[case.ids[0, 0]] * (cause == "certain"), 1e9
    check_with_term(case, "reinforce", dict(advantages=advantages), lambda logps, _: logps[2].mean(), chunk_size=16)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, dict(use_bias_correction_kl=False), dict(entropy_coef=0.01)], ids=str)
@pytest.mark.parametrize("off_policy", [False, True])
def test_the_first_step_of_a_run_is_predicted(kind, options, off_policy):
    """A recomputation would warn, and a warning fails a test."""
    case = make_case(shape=(4, 16), vocabulary=500)
    inputs = dict(advantages=torch.zeros(4, device=DEVICE), ref_logps=own_logps(case))
    inputs |= dict(old_logps=own_logps(case)) if off_policy else {}
    found = our_loss(case, kind, inputs, scale=SCALE, beta=0.04, chunk_size=16, **options)
    assert 0 < found["d_weight"].abs().max() < (1e-7 if "entropy_coef" not in options else 1)


def test_a_token_whose_terms_cancel_is_predicted():
    case = make_case(shape=(4, 16), vocabulary=100)
    inputs = case.rollout("ref") | dict(advantages=case.noise(1))
    inputs["advantages"][0] = -0.1 * (inputs["ref_logps"] - own_logps(case))[0]
    check_loss(case, "dapo", inputs, scale=SCALE, beta=0.1, chunk_size=16)


def test_an_on_policy_sequence_longer_than_a_chunk_takes_linear_work(monkeypatch):
    sums, segment_reduce = [], torch.segment_reduce
    monkeypatch.setattr(torch, "segment_reduce", lambda x, *a, **k: sums.append(len(x)) or segment_reduce(x, *a, **k))

    def cost(length):
        case, sums[:] = make_case(shape=(1, length), width=8, vocabulary=64), []
        inputs = case.rollout("ref")
        peak = with_peak(partial(our_loss, case, "gspo", inputs, beta=0.1, chunk_size=32), DEVICE)[1]
        return torch.tensor([peak, sum(sums)])

    cost(64)
    assert (cost(2048) < 4.2 * cost(512)).all()


@objective("skips_zeros")
def skips_zeros(tokens):
    return -tokens.advantages * tokens.logps if tokens.advantages.any() else torch.zeros_like(tokens.advantages)


@objective("edits_in_place")
def edits_in_place(tokens):
    return -tokens.advantages.mul_(2) * tokens.extras["gate"].add_(0.5) * tokens.logps.add_(1)


@pytest.mark.parametrize("zeros", [0, 2, 4])
@pytest.mark.parametrize("kind", ["skips_zeros", "edits_in_place"])
def test_an_objective_gives_in_chunks_what_it_gives_whole(kind, zeros):
    case = make_case(torch.float64, shape=(4, 8), vocabulary=50)
    case.mask[:] = True
    tensors = dict(advantages=case.noise(1).double(), gate=case.noise(2).double() * 0)
    tensors["advantages"][:zeros] = 0
    before, inputs = {name: each.clone() for name, each in tensors.items()}, dict(advantages=tensors["advantages"])
    expected = our_loss(case, "reinforce", inputs)
    expected["loss"] -= inputs["advantages"].mean() * (kind == "edits_in_place")
    for size in (None, 8):
        found = our_loss(case, kind, inputs | dict(extras={"gate": tensors["gate"]}), chunk_size=size)
        torch.testing.assert_close(found, expected)
        assert_same_bits(tensors, before)


@objective("by_sequence", normalizer="sequence_mean", needs="sequence")
def by_sequence(tokens):
    return -tokens.advantages * tokens.sequence_mean(tokens.log_ratio).exp()


@pytest.mark.parametrize("kind", ["gspo", "by_sequence"])
def test_sums_over_long_sequences_are_predicted_in_float64(kind):
    case = make_case(torch.float64, shape=(3, 1000), width=4, vocabulary=8)
    inputs, options = case.rollout("old"), dict(epsilon_low=9, epsilon_high=9) if kind == "gspo" else {}
    found, whole = (our_loss(case, kind, inputs, SCALE, chunk_size=size, **options) for size in (1000, None))
    torch.testing.assert_close(found, whole, rtol=1e-12, atol=1e-15)
