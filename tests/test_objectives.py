"""Every objective and option against the oracle. They sit above the engine, so most run in float64."""

import math
import pickle
from dataclasses import dataclass

import pytest
import torch

from fused_head import PolicyLoss, objective

from . import dense
from .cases import DEVICE, assert_matches, check_loss, dense_loss, make_case, our_loss, results

NEEDED = {"dr_grpo": dict(max_completion_length=12), "clip_cov": dict(clip_cov_ratio=1.0, clip_cov_lb=0.3)}
NEEDED["dro"] = dict(dro_beta=0.7)
KINDS = ["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "gspo", "gspo_token", "luspo", "vespo", "gmpo"]
KINDS += ["reinforce", "clip_cov", "kl_cov", "dppo_tv", "dppo_kl", "dro"]
TIS = dict(truncated_importance_sampling_ratio=1.3, truncated_importance_sampling_ratio_min=0.7)
CASE = make_case(torch.float64, shape=(6, 9), vocabulary=50)
SINGLE = make_case(torch.float32, shape=(6, 9), vocabulary=50)
# A loss type, the options that it starts from, and a change to them that must move its result.
OPTIONS = [
    ("grpo", {}, dict(epsilon_low=0.05)),
    ("grpo", {}, dict(epsilon_high=0.4)),
    ("grpo", {}, dict(delta=1.3)),
    ("grpo", {}, dict(importance_sampling_level="sequence")),
    ("cispo", {}, dict(importance_sampling_level="sequence")),
    ("luspo", {}, dict(importance_sampling_level="token")),
    ("cispo", {}, dict(epsilon_high=1.1)),
    ("gspo", {}, dict(epsilon_low=0.5, epsilon_high=0.5)),
    ("gmpo", {}, dict(epsilon_low=0.1)),
    ("gmpo", {}, dict(top_entropy_quantile=0.5)),
    *(("sapo", {}, {f"sapo_temperature_{sign}": 3.0}) for sign in ("pos", "neg")),
    *(("vespo", {}, {f"vespo_{name}_{sign}": 1.5}) for name in ("k", "lambda") for sign in ("pos", "neg")),
    ("vespo", {}, dict(rollout_correction="token_mask", **TIS)),
    ("vespo", {}, dict(rollout_correction="sequence_truncate", **TIS)),
    ("clip_cov", NEEDED["clip_cov"], dict(clip_cov_lb=-1.0)),
    ("clip_cov", NEEDED["clip_cov"], dict(clip_cov_ub=0.6)),
    *(
        (kind, {}, change)
        for kind in ("dppo_tv", "dppo_kl")
        for change in (dict(epsilon_low=0.002, epsilon_high=0.2), dict(epsilon_high=0.002), dict(delta=1.1))
    ),
    ("dro", NEEDED["dro"], dict(dro_beta=2.0)),
    ("grpo", {}, dict(z_loss_coef=0.1)),
    ("gspo", dict(top_k=9), dict(z_loss_coef=0.1)),
    ("kl_cov", {}, dict(kl_cov_ratio=0.3)),
    ("kl_cov", {}, dict(ppo_kl_coef=2.0)),
    *(("grpo", {}, dict(normalizer=name)) for name in ("token_mean", "sequence_sum", "sum")),
    ("dapo", {}, dict(normalizer="sequence_mean")),
    ("dapo", {}, dict(normalizer="constant_length", max_completion_length=20)),
    ("grpo", {}, dict(beta=0.3)),
    *(("gspo", dict(beta=0.3), dict(kl_estimator=name)) for name in ("k1", "k2")),
    ("gspo", dict(beta=0.3), dict(use_bias_correction_kl=False)),
    ("grpo", {}, dict(entropy_coef=0.2)),
    ("grpo", dict(entropy_coef=0.2, beta=0.1), dict(top_entropy_quantile=0.4)),
    ("grpo", dict(beta=0.1), dict(off_policy_mask_threshold=-0.05)),
    *(
        ("dapo", dict(beta=0.1), dict(rollout_correction=f"{level}_{rule}", **TIS))
        for level in ("token", "sequence")
        for rule in ("truncate", "mask")
    ),
    *(("dapo", dict(rollout_correction="token_truncate"), {name: bound}) for name, bound in TIS.items()),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("given", [("ref",), ("ref", "old")], ids=["on-policy", "off-policy"])
@pytest.mark.parametrize("chunk_size", [None, 4, 20], ids=["whole", "inside sequences", "between sequences"])
def test_objective(kind, given, chunk_size):
    check_loss(CASE, kind, CASE.rollout(*given), beta=0.1, chunk_size=chunk_size, **NEEDED.get(kind, {}))


@pytest.mark.parametrize("kind", ["grpo", "cispo", "sapo", "gspo"])
@pytest.mark.parametrize("chunk_size", [6, 20])
def test_objective_in_bf16(backend, kind, chunk_size):
    case = make_case(torch.bfloat16, shape=(3, 9), vocabulary=50)
    wide = dict(epsilon_low=0.5, epsilon_high=0.5) if kind == "gspo" else {}
    check_loss(case, kind, case.rollout("old"), backend=backend, chunk_size=chunk_size, **wide)


@pytest.mark.parametrize(("kind", "base", "change"), OPTIONS, ids=str)
def test_each_option_takes_effect(kind, base, change):
    inputs = CASE.rollout("old", "ref", "gen")
    changed = check_loss(CASE, kind, inputs, chunk_size=20, **base | change)
    assert not torch.allclose(changed["d_weight"], our_loss(CASE, kind, inputs, **base)["d_weight"], atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "base", "name"),
    [
        *((kind, {}, name) for kind in ("grpo", "gmpo") for name in ("epsilon_low", "epsilon_high")),
        ("grpo", {}, "delta"),
        ("cispo", {}, "epsilon_high"),
        ("clip_cov", NEEDED["clip_cov"], "clip_cov_ub"),
        ("dapo", dict(rollout_correction="token_mask"), "truncated_importance_sampling_ratio"),
    ],
    ids=str,
)
def test_a_bound_of_infinity_clips_nothing(kind, base, name):
    inputs = CASE.rollout("old", "gen")
    found = check_loss(CASE, kind, inputs, chunk_size=20, **base, **{name: math.inf})
    torch.testing.assert_close(found, our_loss(CASE, kind, inputs, **base, **{name: 1e9}))


def test_cross_entropy_is_torch_s():
    ids = CASE.ids.masked_fill(~CASE.mask, -100)
    found = check_loss(CASE.but(ids=ids), "cross_entropy", {}, chunk_size=7)
    torch.testing.assert_close(found["loss"], torch.nn.functional.cross_entropy(CASE.logits().mT, ids).detach())


@pytest.mark.parametrize("kind", ["grpo", "cispo", "sapo", "gspo", "gspo_token", "reinforce"])
def test_advantages_for_each_token(kind):
    advantages = CASE.noise(3) * (torch.arange(6, device=DEVICE) % 3 > 0)[:, None]
    check_loss(CASE, kind, CASE.rollout("old") | dict(advantages=advantages), chunk_size=10)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, NEEDED.get(kind, {})) for kind in ("grpo", "gspo", "vespo", "gmpo", "dro")),
        ("gspo", dict(z_loss_coef=1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("zeros", [[0, 3], range(6)], ids=["some", "all"])
@pytest.mark.parametrize("chunk_size", [None, 4, 18])
def test_sequences_without_an_advantage(kind, options, zeros, chunk_size):
    inputs = CASE.rollout("old")
    inputs["advantages"][list(zeros)] = 0
    check_loss(CASE, kind, inputs, chunk_size=chunk_size, **options)


@pytest.mark.parametrize(
    "options",
    [dict(score_centering_min=0.9), dict(score_centering_max=1.2), dict(top_k=4), dict(beta=0.1, z_loss_coef=0.1)],
    ids=str,
)
@pytest.mark.parametrize("chunk_size", [None, 7])
def test_score_centering(options, chunk_size):
    inputs = CASE.rollout("ref") | CASE.sampler()
    inputs["advantages"][2] = 0
    plain, changed = (check_loss(CASE, "score_centering", inputs, chunk_size=chunk_size, **o) for o in ({}, options))
    assert not torch.allclose(changed["d_weight"], plain["d_weight"], atol=1e-9)


@pytest.mark.parametrize("grad_samples", [None, 64])
def test_score_centering_and_the_z_loss_in_bf16(backend, grad_samples):
    case = make_case(torch.bfloat16, shape=(3, 9), vocabulary=50)
    options = dict(z_loss_coef=0.01, backend=backend, chunk_size=12, grad_samples=grad_samples)
    check_loss(case, "score_centering", case.rollout() | case.sampler(), **options)


@pytest.mark.parametrize("unscored", [-math.inf, math.nan])
def test_an_id_without_a_sampler_s_probability_is_like_padding(unscored):
    inputs = CASE.rollout() | CASE.sampler()
    padding = inputs["score_ids"] < 0
    given = dict(score_ids=inputs["score_ids"].clamp(min=0))
    given["gen_score_logps"] = inputs["gen_score_logps"].masked_fill(padding, unscored)
    torch.testing.assert_close(*(our_loss(CASE, "score_centering", inputs | each) for each in (given, {})))


@pytest.mark.parametrize(
    ("kind", "options", "change", "message"),
    [
        *(("score_centering", {}, {name: None}, f"needs {name}") for name in CASE.sampler()),
        ("score_centering", {}, dict(gen_score_logps=CASE.noise(0, (6, 9, 2))), "a float for each of score_ids"),
        ("score_centering", dict(rollout_correction="token_mask"), {}, "would apply twice"),
        ("score_centering", dict(score_centering_max=0.4), {}, "score_centering_max must be finite and at least 0.5"),
        ("grpo", {}, dict(score_ids=None), "takes no gen_score_logps"),
        ("dro", {}, {}, "needs the option dro_beta"),
        ("dro", dict(dro_beta=0), {}, "dro_beta must be finite and above 0"),
        ("grpo", dict(z_loss_coef=-1), {}, "z_loss_coef must be finite and at least 0"),
    ],
)
def test_what_an_objective_lacks_or_cannot_use_is_refused(kind, options, change, message):
    with pytest.raises(ValueError, match=message):
        our_loss(CASE, kind, CASE.rollout() | CASE.sampler() | change, **options)


@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 9)], ids=str)
def test_rollout_weights_scale_the_policy_term_and_not_the_kl(backend, shape):
    # Triton has no float64.
    case = CASE if backend == "torch" else SINGLE
    inputs = case.rollout("old", "ref") | dict(rollout_weights=0.01 * (1 + case.noise(4, shape).abs()))
    check_loss(case, "grpo", inputs, beta=0.5, backend=backend, chunk_size=10)


def test_gspo_s_kl_factor_is_each_token_s_own_ratio(backend):
    check_loss(SINGLE, "gspo", SINGLE.rollout("old", "ref"), beta=0.5, backend=backend, chunk_size=20)


def test_on_policy_tis_leaves_unscored_tokens_uncorrected():
    inputs = CASE.rollout("gen")
    inputs["gen_logps"][:, 2] = torch.nan
    found = check_loss(CASE, "dapo", inputs, force_on_policy_tis=True, chunk_size=7, **TIS)
    assert not torch.allclose(found["d_weight"], our_loss(CASE, "dapo", CASE.rollout())["d_weight"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("far", [-1e4, 1e4])
def test_no_finite_input_gives_nan(kind, far):
    case = make_case()
    inputs = case.rollout() | {f"{name}_logps": far + case.noise(1) for name in ("old", "ref")}
    options = dict(beta=0.1, rollout_correction="sequence_truncate", chunk_size=20, **NEEDED.get(kind, {}))
    found = our_loss(case, kind, inputs | dict(gen_logps=-inputs["old_logps"]), **options)
    assert all(value.isfinite().all() for value in found.values())


def test_clip_cov_drops_its_share_of_tokens_at_random():
    def dropped(seed):
        torch.manual_seed(seed)
        found = our_loss(CASE, "clip_cov", CASE.rollout(), clip_cov_ratio=0.1, clip_cov_lb=-99.0, clip_cov_ub=99.0)
        return ~found["d_hidden"].any(-1) & CASE.mask

    assert dropped(0).sum() == int(0.1 * CASE.mask.sum()) and not torch.equal(dropped(0), dropped(1))


@pytest.mark.parametrize("weights", [0.0, 2.0, (3,), (4, 9, 3)], ids=str)
def test_rltt(backend, weights):
    case = make_case(vocabulary=50)
    inputs, loops = case.rollout("ref"), torch.stack([case.hidden * 0.5, case.hidden.flip(0), case.hidden])
    learned = case.noise(7, weights).softmax(-1) if isinstance(weights, tuple) else None

    def run(dtype=None):
        leaves = [each.detach().to(dtype or each.dtype).requires_grad_() for each in (loops, case.weight)]
        given = None if learned is None else learned.to(leaves[0].dtype).requires_grad_()
        if dtype is None:
            options = dict(loop_weight_exponent=weights) if learned is None else {}
            loss_fn = PolicyLoss("rltt", beta=0.2, backend=backend, chunk_size=32, **options)
            out = loss_fn(*leaves, case.ids, mask=case.mask, loop_weights=given, **inputs)
            return results(out.loss, [*leaves, given], loss=out.loss, logps=out.logps)
        each = [dense.stats(dense.logits_of(hidden, leaves[1]), case.ids, case.mask) for hidden in leaves[0]]
        powers = torch.tensor([1, 2, 3], dtype=dtype, device=DEVICE) ** (weights if learned is None else 0)
        mixed = (
            torch.stack([stats[0] for stats in each], -1) * (powers / powers.sum() if given is None else given)
        ).sum(-1)
        policy = -inputs["advantages"][:, None] * mixed
        loss = dense.loss("rltt", dict(beta=0.2), *each[-1], case.mask, **inputs, policy=policy)
        return results(loss, [*leaves, given], loss=loss, logps=each[-1][0])

    assert_matches(run(), run, torch.float32)


@objective("tilted", normalizer="sequence_mean", needs="sequence", entropy_gradient=True)
def tilted(tokens, tilt=0.5):
    centred = tokens.logps - tokens.sequence_mean(tokens.logps)
    return tilt * centred.square() * tokens.extras["gate"] - tokens.advantages * tokens.entropy


@objective("misdeclared")
@dataclass
class Misdeclared:
    power: int

    def __call__(self, tokens):
        return (tokens.logps - tokens.logps.mean()) ** self.power


@pytest.mark.parametrize("loss_type", ["tilted", tilted], ids=["by name", "itself"])
def test_a_user_s_objective(loss_type):
    inputs, gate = CASE.rollout(), CASE.noise(8).double()

    def oracle(dtype):
        leaves = CASE.leaves(dtype)
        stats = logps, entropy, _ = dense.stats(CASE.logits(leaves), CASE.ids, CASE.mask)
        centred = logps - logps.sum(1, keepdim=True) / CASE.mask.sum(1, keepdim=True)
        policy = 2 * centred.square() * gate - inputs["advantages"][:, None] * entropy
        loss = dense.loss("grpo", {}, *stats, CASE.mask, policy=policy)
        return results(loss, leaves, loss=loss, logps=logps, entropy=entropy)

    found = our_loss(CASE, loss_type, inputs | dict(extras={"gate": gate}), tilt=2, chunk_size=10)
    assert_matches(found, oracle, torch.float64)


def test_a_wrong_declaration_warns_once_and_is_still_right():
    loss_fn, exact = PolicyLoss("misdeclared", power=2, chunk_size=10), CASE.leaves()
    dense.stats(CASE.logits(exact), CASE.ids, CASE.mask)[0][CASE.mask].var(correction=0).backward()
    with pytest.warns(UserWarning, match="recomputing") as warned:
        for _ in range(2):
            hidden, weight, _ = CASE.leaves()
            loss_fn(hidden, weight, CASE.ids, mask=CASE.mask).loss.backward()
            torch.testing.assert_close((hidden.grad, weight.grad), (exact[0].grad, exact[1].grad))
    assert len(warned) == 1


def test_a_loss_survives_pickling():
    loss_fn, inputs = pickle.loads(pickle.dumps(PolicyLoss("dapo", delta=1.3))), CASE.rollout("old")
    out = loss_fn(CASE.hidden, CASE.weight, CASE.ids, mask=CASE.mask, **inputs)
    torch.testing.assert_close(out.loss, dense_loss(CASE, torch.float64, "dapo", inputs, delta=1.3)["loss"])
