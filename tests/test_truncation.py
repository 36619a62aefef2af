"""Top-k, top-p and the sampler's own kept sets."""

import pytest
import torch

from fused_head import PolicyLoss, token_stats

from . import dense
from .cases import DEVICE, DTYPES, assert_same_bits, check_loss, check_stats, make_case, our_stats

ALL = ("logps", "entropy", "full_logps")
RULES = pytest.mark.parametrize("rule", [dict(top_k=5), dict(top_p=0.9), dict(top_k=40, top_p=0.7)], ids=str)


def small(dtype=torch.float32, **options):
    return make_case(dtype, shape=(2, 6 if DEVICE == "cuda" else 3), **{"vocabulary": 1100} | options)


def support_of(case, size=6):
    """The best tokens in any order, with the sampled one, a repeat and some padding."""
    best = case.logits().topk(size).indices
    return torch.cat([best.flip(-1), torch.full_like(best[..., :2], -1), case.ids[..., None], best[..., :1]], -1)


@RULES
@pytest.mark.parametrize(("dtype", "chunk_size"), [(DTYPES[0], None), (DTYPES[1], 4), (DTYPES[2], 4)], ids=str)
@pytest.mark.every_tile(slow=True)
def test_token_stats(backend, rule, dtype, chunk_size):
    case = small(dtype, bias=True, softcap=9.0)
    check_stats(case.but(temperature=0.6 + case.noise(2).abs()), ALL, backend=backend, chunk_size=chunk_size, **rule)


@pytest.mark.parametrize(
    "rule", [dict(top_k=1), dict(top_k=2), dict(top_k=1099), dict(top_p=1e-6), dict(top_p=0.999)], ids=str
)
def test_extreme_rules(backend, rule):
    case = small()
    case.ids[:, 0] = case.logits()[:, 0].argmin(-1)
    check_stats(case, backend=backend, **rule)


def test_forbidden_tokens_and_a_far_target(backend):
    case = small(bias=True)
    case.bias[20:], case.bias[0], case.ids[:] = -torch.inf, -60, 3
    case.ids[0] = 0
    check_stats(case, ALL, backend=backend, top_k=30, top_p=0.99)


def test_top_k_keeps_ties(backend):
    case = small()
    case.weight[:] = case.weight[:11].repeat(100, 1)
    check_stats(case, backend=backend, top_k=150)


def test_a_flat_softmax_is_kept_whole(backend):
    case = small()
    found = our_stats(case.but(hidden=case.hidden * 0), backend=backend, top_k=3, top_p=0.5)
    torch.testing.assert_close(found["logps"], found["full_logps"])


@pytest.mark.parametrize("off", [dict(top_k=0), dict(top_k=-1), dict(top_k=1100), dict(top_p=1.0)], ids=str)
def test_a_sampler_s_spellings_of_no_truncation(off):
    assert_same_bits(our_stats(small(), **off), our_stats(small()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_support_ids(backend, dtype):
    case = small(dtype, vocabulary=60, bias=True, logit_scale=0.8, softcap=9.0).but(temperature=0.7)
    check_stats(case, ALL, backend=backend, support_ids=support_of(case))


@pytest.mark.parametrize("beta", [0, 0.2])
@pytest.mark.parametrize("rule", ["top_k", "support_ids"])
def test_the_kl_term_takes_untruncated_log_probs(backend, rule, beta):
    case = small(vocabulary=60)
    inputs, options = case.rollout("old", "ref"), dict(beta=beta, entropy_coef=0.1, backend=backend, chunk_size=4)
    if rule == "top_k":
        check_loss(case, "sapo", inputs, top_k=7, **options)
    else:
        check_loss(case, "sapo", inputs | dict(support_ids=support_of(case)), **options)


def test_identical_policies_have_a_ratio_of_one_under_top_2(backend):
    case = small()
    assert not dense.kept_set(case.logits(), case.logits().argmax(-1), top_k=2).gather(-1, case.ids[..., None]).all()
    old = token_stats(case.hidden, case.weight, case.ids, top_k=2, backend=backend).logps
    out = PolicyLoss(top_k=2, backend=backend)(case.hidden, case.weight, case.ids, old_logps=old, **case.rollout())
    assert old.isfinite().all() and out.metrics["kl_new_old"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda support, ids: support.masked_fill(support == ids[..., None], -1),
            "support_ids lacks the sampled token",
        ),
        (lambda support, ids: support.masked_fill(support == -1, 1100), "support_ids must hold ids from 0 to 1099"),
        (lambda support, ids: support[:, 1:], "support_ids has shape"),
        (lambda support, ids: support.float(), "support_ids must hold integers"),
    ],
)
def test_bad_support_ids(change, message):
    case = small()
    with pytest.raises((ValueError, TypeError), match=message):
        our_stats(case, support_ids=change(support_of(case), case.ids))


def test_support_ids_and_top_k_exclude_each_other():
    with pytest.raises(ValueError, match="leave out top_k"):
        our_stats(small(), support_ids=support_of(small()), top_k=3)


def test_masked_positions_need_no_support(backend):
    case = small(vocabulary=60)
    support = support_of(case)
    junk = torch.where(case.mask[..., None], support, torch.tensor(10**6, device=DEVICE))
    assert_same_bits(
        our_stats(case, backend=backend, support_ids=junk), our_stats(case, backend=backend, support_ids=support)
    )
