"""`grad_samples`: the same values, and gradients that are right on average."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fused_head import Head, PolicyLoss, token_stats
from fused_head.engine import LowRankHead

from . import dense
from .cases import (
    DEVICE,
    DTYPES,
    GRADIENTS,
    assert_same_bits,
    check_loss,
    check_stats,
    make_case,
    our_loss,
    our_stats,
    relative_error,
)

OUTPUTS = ("logps", "entropy", "full_logps")
VOCABULARY, SAMPLES = 600, 16
COLUMNS = torch.arange(VOCABULARY)
NOISE = torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0))
ZIPF = -1.3 * (1.0 + NOISE.argsort()).log()
# Logits and a target.
ROWS = {
    "peaked": (ZIPF, int(ZIPF.topk(3).indices[-1])),
    "flat": (0.1 * NOISE, 7),
    "nearly certain": (NOISE + 18 * (COLUMNS == 599), 599),
    "target far below the rest": (2 * NOISE - 60 * (COLUMNS == 300), 300),
    "one tile has it all": (NOISE - 9 * (COLUMNS // 128 != 2), 0),
    "just too many equal entries": (-5.0 * (COLUMNS % 37 != 0), 1),
    "banned tokens": (NOISE.masked_fill(COLUMNS % 400 < 300, -torch.inf), 350),
}


def small(dtype=torch.float32, **options):
    return make_case(dtype, **dict(shape=(2, 3), width=24, vocabulary=40) | options)


def estimates(backend, row, output, autocast=False, **options):
    """Independent estimates of one row's gradient in logit space, and the oracle's gradient.

    The head is the identity, so the hidden states' gradient is that of the logits.
    """
    count = 24 if (backend, DEVICE) == ("triton", "cpu") else 1024
    logits, target = ROWS[row]
    logits, ids = logits.to(DEVICE), torch.full((count,), target, device=DEVICE)
    hidden = torch.zeros(count, VOCABULARY, device=DEVICE, requires_grad=True)
    head = Head(torch.eye(VOCABULARY, device=DEVICE), bias=logits)
    torch.manual_seed(0)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        stats = token_stats(hidden, head, ids, full_logps=True, grad_samples=SAMPLES, backend=backend, **options)
    getattr(stats, output).sum().backward()
    leaf = logits.double().requires_grad_()
    dense.stats(leaf[None], ids[:1], ids[:1] >= 0, **options)[OUTPUTS.index(output)].backward()
    return hidden.grad.double(), leaf.grad


def assert_unbiased(found, exact):
    """Sum the entries in eight groups by size. Each sum's mean must be within five standard errors of the truth."""
    groups = exact.abs().argsort().view(8, -1)
    errors = (found - exact)[:, groups].sum(2)
    # A group may be so light that no estimate drew from it. Then its error is under that of a few draws.
    draw = exact.abs().sum() / SAMPLES
    limit = 5 * errors.std(0) / len(found) ** 0.5 + 3 * draw / len(found)
    assert (errors.mean(0).abs() <= limit).all(), "biased"
    # Without a bias, the squared error of a mean of n estimates is 1 / n of one estimate's.
    single = (found - exact).square().sum(1).mean()
    assert (found.mean(0) - exact).square().sum() <= 4 * single / len(found) + 1e-10 * exact.square().sum(), "biased"


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bf16"])
def test_a_log_probs_gradient_is_unbiased_and_within_its_bound(backend, row, autocast):
    if (backend, DEVICE) == ("triton", "cpu") and row != ("peaked" if autocast else "target far below the rest"):
        pytest.skip("the interpreter is slow")
    found, exact = estimates(backend, row, "logps", autocast)
    assert_unbiased(found, exact)
    rest = exact[ROWS[row][1]]
    # One slot is the target's, and the target's own value has an error too.
    assert (found - exact).square().sum(1).mean() <= 1.1 * rest**2 / SAMPLES
    assert found.sum(1).abs().max() <= 1e-5 * rest and found.count_nonzero(1).max() <= SAMPLES


@pytest.mark.parametrize("row", ["peaked", "flat", "banned tokens"])
@pytest.mark.parametrize(
    ("output", "options"),
    [("entropy", {}), ("logps", dict(top_p=0.9)), ("entropy", dict(top_k=60)), ("full_logps", dict(top_k=5))],
    ids=str,
)
def test_every_outputs_gradient_is_unbiased(backend, row, output, options):
    if (backend, DEVICE) == ("triton", "cpu") and (row, output) != ("flat", "logps"):
        pytest.skip("the interpreter is slow")
    found, exact = estimates(backend, row, output, **options)
    assert_unbiased(found, exact)
    if output != "entropy":
        assert (found - exact).square().sum(1).mean() <= 1.1 * exact[ROWS[row][1]] ** 2 / SAMPLES


@pytest.mark.parametrize("row", ["peaked", "flat", "just too many equal entries"])
def test_an_estimator_that_drops_the_tail_is_found_biased(monkeypatch, row):
    def largest(scores, terms, total, starts, out):
        terms, ids = terms.topk(SAMPLES - 1)
        for place, values in zip(out, (ids, scores.gather(1, ids), terms), strict=False):
            place[:, 0], place[:, 1:] = 0, values

    monkeypatch.setattr("fused_head.engine.backends.torch.draw_entries", largest)
    with pytest.raises(AssertionError, match="biased"):
        assert_unbiased(*estimates("torch", row, "logps"))


def test_the_mean_of_many_steps_nears_every_gradient():
    case = make_case(vocabulary=100, bias=True, softcap=6.0)
    case = case.but(temperature=1 + case.noise(2).abs())
    inputs, options = case.rollout("old", "ref"), dict(beta=0.3, entropy_coef=0.2, top_p=0.95, backend="torch")
    exact = check_loss(case, "sapo", inputs, **options)
    torch.manual_seed(0)
    runs = [our_loss(case, "sapo", inputs, grad_samples=8, **options) for _ in range(64)]
    for name in GRADIENTS:
        single = sum(relative_error(run[name], exact[name]) for run in runs) / 64
        assert relative_error(sum(run[name] for run in runs) / 64, exact[name]) < 1.5 * single / 8


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_is_exact_when_the_slots_hold_the_row(backend, dtype):
    case = small(dtype, bias=True, softcap=6.0)
    case = case.but(temperature=1 + case.noise(2).abs())
    options = dict(beta=0.1, entropy_coef=0.1, scale=1024.0, grad_samples=40, chunk_size=3, backend=backend)
    check_loss(case, "sapo", case.rollout("old", "ref"), **options, top_p=0.9 if dtype == torch.bfloat16 else None)


def test_banned_tokens_need_no_slots(backend):
    case = small(vocabulary=600, bias=True)
    case = case.but(ids=case.ids // 100 * 100)
    case.bias[COLUMNS % 100 > 0] = -torch.inf
    check_stats(case, ("logps", "entropy"), grad_samples=6, backend=backend)


def test_a_low_rank_head_is_exact_too(backend):
    case = small()
    leaves = [each.requires_grad_() for each in (case.hidden, case.noise(1, (24, 3)), case.noise(2, (40, 3)) / 9)]
    head = LowRankHead(case.weight, down=lambda hidden: hidden @ leaves[1], up=leaves[2])
    found = token_stats(case.hidden, head, case.ids, grad_samples=64, backend=backend).logps
    logits = case.hidden.double() @ (case.weight + leaves[2] @ leaves[1].T).double().T
    exact = dense.stats(logits, case.ids, case.mask | True)[0]
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), leaves) for each in (found, exact)))


def test_a_common_tokens_sum_is_cut_into_pieces(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("fused_head.engine.backends.triton.PIECE", 4)
    check_stats(small(shape=(2, 7), vocabulary=9, bias=True), grad_samples=9, backend="triton")


def test_values_keep_their_bits(backend):
    case = small(torch.bfloat16, vocabulary=300)

    def values(**options):
        hidden, weight, _ = case.leaves()
        out = PolicyLoss(backend=backend, **options)(hidden, weight, case.ids, mask=case.mask, **case.rollout("old"))
        return dict(out.metrics, loss=out.loss, logps=out.logps, entropy=out.entropy)

    exact, sampled = values(), values(grad_samples=4)
    torch.testing.assert_close(sampled, exact, rtol=0, atol=0)


def test_a_seed_fixes_the_bits_and_each_call_draws_anew(backend):
    run = partial(our_stats, small(), grad_samples=4, backend=backend)
    torch.manual_seed(1)
    first, second = run(), run()
    torch.manual_seed(1)
    assert_same_bits(run(), first)
    assert not torch.equal(first["d_weight"], second["d_weight"])


def test_each_chunk_draws_its_own_entries(backend):
    case = small(shape=(1, 1), spread=0.5)
    hidden = case.hidden[0].repeat(4, 1).requires_grad_()
    torch.manual_seed(0)
    stats = token_stats(hidden, case.weight, case.ids[0].repeat(4), grad_samples=8, chunk_size=2, backend=backend)
    stats.logps.sum().backward()
    assert not torch.equal(*hidden.grad.chunk(2))


def test_a_second_backward_pass_gives_the_same_bits(backend):
    case = small()
    leaves = case.leaves()[:2]
    loss = token_stats(*leaves, case.ids, grad_samples=4, backend=backend).logps.sum()
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit_even_with_dropout_after_the_head(reentrant):
    case = make_case()

    def loss(hidden, weight):
        return torch.dropout(token_stats(hidden, weight, case.ids, grad_samples=8).logps, 0.5, True).sum()

    def run(function):
        hidden, weight, _ = case.leaves()
        torch.manual_seed(0)
        (value := function(hidden, weight)).backward()
        return dict(loss=value, d_hidden=hidden.grad, d_weight=weight.grad)

    assert_same_bits(run(partial(checkpoint, loss, use_reentrant=reentrant)), run(loss))


def test_a_gradient_reaches_rows_with_no_advantage():
    case = small()
    hidden, weight, _ = case.leaves()
    out = PolicyLoss(grad_samples=40)(hidden, weight, case.ids, advantages=torch.zeros(2, device=DEVICE))
    (out.loss + out.entropy.sum()).backward()
    leaves = case.leaves(torch.float64)
    dense.stats(case.logits(leaves), case.ids, case.mask | True)[1].sum().backward()
    assert relative_error(hidden.grad, leaves[0].grad) < 1e-5


@pytest.mark.parametrize("where", ["hidden", "weight", "bias"])
def test_nan_reaches_every_gradient(backend, where):
    case = small(torch.bfloat16, shape=(1, 2), vocabulary=300, bias=True)
    getattr(case, where).view(-1)[-1] = torch.nan
    found = our_stats(case.but(mask=case.mask | True), grad_samples=4, backend=backend)
    assert found["d_hidden"][0, 1].isnan().all() and found["d_weight"].isnan().any() and found["d_bias"].isnan().any()


def test_a_call_with_no_live_token_has_zero_gradients(backend):
    case = small()
    assert not our_stats(case.but(mask=case.mask & False), grad_samples=4, backend=backend)["d_weight"].any()


@pytest.mark.parametrize("samples", [3, 0, -1, 8.0, True, "8", 1025], ids=repr)
def test_a_bad_number_of_samples_is_refused(samples):
    with pytest.raises(ValueError, match="grad_samples must be"):
        PolicyLoss(grad_samples=samples)
