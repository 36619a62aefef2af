"""Under `top_k` without a KL, the backward pass is sparse and exact."""

from contextlib import nullcontext

import pytest
import torch

from fused_head.engine import plan
from fused_head.engine.schedules import recompute, sparse

from .cases import check_loss, check_stats, make_case
from .test_sampled import small


@pytest.fixture
def passes(monkeypatch):
    """The backward passes that ran. Even a small vocabulary takes the sparse one."""
    ran = []

    def watch(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: ran.append(label) or original(*arguments))

    monkeypatch.setattr(plan, "SPARSE_COST", 4)
    watch(sparse, "backward", "sparse")
    watch(recompute, "backward", "dense")
    return ran


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_top_k_is_sparse_and_exact_and_draws_no_random_number(backend, passes, dtype):
    case, state = small(dtype, vocabulary=300, bias=True), torch.get_rng_state()
    check_loss(case, "sapo", case.rollout("old"), top_k=5, entropy_coef=0.1, chunk_size=3, backend=backend)
    assert passes == ["sparse"] and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("ties", "expected"), [(12, ["sparse"]), (100, ["sparse", "dense"])])
def test_top_k_is_exact_with_any_number_of_ties(backend, passes, ties, expected):
    case = small(shape=(1, 3), vocabulary=300, bias=True)
    # The tied tokens' weights differ only where the hidden states are 0.
    case.hidden[..., :12], case.weight[:ties, 12:], case.bias[:ties] = 0, 0, 12
    with pytest.warns(match="tie at the cutoff") if "dense" in expected else nullcontext():
        check_stats(case.but(mask=case.mask | True), full_logps=False, top_k=5, backend=backend)
    assert passes == expected


@pytest.mark.parametrize("options", [dict(top_k=100), dict(top_k=5, beta=0.1)], ids=str)
def test_a_large_top_k_or_a_kl_stays_dense(passes, options):
    case = make_case()
    check_loss(case, "sapo", case.rollout("old", "ref"), **options)
    assert "sparse" not in passes
