"""Each metric against its formula on padded tensors."""

import math

import pytest
import torch

from fused_head import PolicyLoss

from . import dense
from .cases import make_case

CASE = make_case(torch.float64, shape=(5, 9), vocabulary=50)
CASE.mask[2] = False
INPUTS = CASE.rollout("old", "ref", "gen")


def metrics_of(kind="grpo", **options):
    return PolicyLoss(kind, **options)(CASE.hidden, CASE.weight, CASE.ids, mask=CASE.mask, **INPUTS).metrics


def expected(by_sequence, estimator):
    m, (logps, entropy, _) = CASE.mask.double(), dense.stats(CASE.logits().detach(), CASE.ids, CASE.mask)
    a, old, ref, gen = (INPUTS[name].double() for name in ("advantages", "old_logps", "ref_logps", "gen_logps"))
    a, lengths, present = a[:, None].expand_as(m), m.sum(1, keepdim=True).clamp(min=1), CASE.mask.any(1)
    r = (logps - old).exp()
    q = (((logps - old) * m).sum(1, keepdim=True) / lengths).exp() if by_sequence else r
    ratios = q[present] if by_sequence else r[CASE.mask]
    mix = ((old.exp() + gen.exp()) / 2).log()
    by_document = {
        "new_logprobs": logps,
        "old_logprobs": old,
        "entropy": entropy,
        "advantage": a,
        "ratio_new_old": q,
        "kl_new_old": q - 1 - q.log(),
        "clipped_ratio_fraction": (q < 0.95) | (q > 1.1),
    }
    by_token = {
        "kl": r * dense.estimate(estimator, ref - logps),
        "clip_ratio": ((q < 0.95) & (a < 0)) | ((q > 1.1) & (a > 0)),
        "gen_kl_error": dense.estimate(estimator, old - gen),
        "policy_kl_error": dense.estimate(estimator, gen - old),
        "js_divergence_error": (dense.estimate("k3", old - mix) + dense.estimate("k3", gen - mix)) / 2,
        "token_mult_prob_error": (old - gen).abs().exp(),
        "sampling_importance_ratio": (old - gen).exp().clamp(max=1.2),
    }
    return {
        **{name: (value * m / lengths).sum() / present.sum() for name, value in by_document.items()},
        **{name: (value * m).sum() / m.sum() for name, value in by_token.items()},
        "ratio_new_old_sum": ratios.sum(),
        "ratio_new_old_squared_sum": ratios.square().sum(),
        "max_advantage": a[CASE.mask].max(),
        "min_advantage": a[CASE.mask].min(),
        "num_tokens": m.sum(),
        **({"num_segments": present.double().sum()} if by_sequence else {}),
    }


@pytest.mark.parametrize("kind", ["grpo", "gspo"])
@pytest.mark.parametrize(("beta", "estimator"), [(0, "k3"), (0.1, "k1"), (0.1, "k2")])
def test_formulas(kind, beta, estimator):
    options = dict(epsilon_low=0.05, epsilon_high=0.1, beta=beta, kl_estimator=estimator, chunk_size=7)
    found = metrics_of(kind, rollout_correction="token_truncate", truncated_importance_sampling_ratio=1.2, **options)
    torch.testing.assert_close(found, expected(kind == "gspo", estimator), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize(
    ("options", "basic"),
    [
        ({}, True),
        (dict(metrics="none"), False),
        (dict(pipeline_parallel=2), False),
        (dict(pipeline_parallel=2, metrics="basic"), True),
    ],
    ids=str,
)
def test_which_metrics_are_reported(options, basic):
    out = PolicyLoss(**options)(CASE.hidden, CASE.weight, CASE.ids, **INPUTS)
    assert (out.metrics.keys() != {"new_logprobs"}) == (out.entropy is not None) == basic


def test_an_empty_batch_has_no_extremes():
    found = PolicyLoss()(CASE.hidden, CASE.weight, CASE.ids, mask=CASE.mask * 0, **INPUTS).metrics
    assert (found.pop("max_advantage"), found.pop("min_advantage")) == (-math.inf, math.inf)
    assert not any(found.values())
