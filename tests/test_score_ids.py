"""`score_ids`, `top_logps` and `logsumexp`: more from one softmax."""

from functools import partial

import pytest
import torch

from fused_head import Head, PolicyLoss, objective, token_stats

from . import dense
from .cases import DEVICE, DTYPES, TRUNCATION, assert_matches, make_case, relative_error, results
from .test_work import least_workspace, matmuls  # noqa: F401

NEW = ("score_logps", "top_logps", "logsumexp")


def score_ids_of(case):
    """Each row has the target, a repeat, padding, the likeliest id and the vocabulary's last."""
    best, last = case.logits().argmax(-1), len(case.weight) - 1
    columns = [case.ids, (case.ids + 7) % last, case.ids * 0 - 1, (case.ids + 7) % last, best, case.ids * 0 + last]
    return torch.stack(columns, -1)


def probed(case, leaves, stats, outputs):
    """What truncation drops is -inf, and is compared as -1."""
    stats = {name: each.nan_to_num(torch.nan, neginf=-1) for name, each in stats.items()}
    loss = sum((stats[name] * case.noise(len(name), stats[name].shape)).sum() for name in outputs)
    return results(loss, leaves, **stats)


def ours(case, outputs, score_ids, top=None, **options):
    hidden, weight, bias = leaves = case.leaves()
    options |= dict(score_ids=score_ids, top_logps=top, logsumexp=True, full_logps=True, temperature=case.temperature)
    found = token_stats(hidden, Head(weight, bias=bias, **case.transform), case.ids, mask=case.mask, **options)
    names = {"logps", "score_logps", "logsumexp", *outputs, *["top_logps"] * bool(top)}
    return probed(case, leaves, {name: getattr(found, name) for name in names}, outputs)


def oracle(case, dtype, outputs, score_ids, top=None, **options):
    leaves, truncation = case.leaves(dtype), {name: options.get(name) for name in TRUNCATION}
    batch = case.logits(leaves), case.ids, case.mask
    values = *dense.stats(*batch, **truncation), *dense.more_stats(*batch, score_ids, top or 1, **truncation)
    return probed(case, leaves, dict(zip(("logps", "entropy", "full_logps", *NEW), values, strict=True)), outputs)


def check(case, outputs, top=None, score_ids=None, **options):
    options |= dict(outputs=outputs, top=top, score_ids=score_ids_of(case) if score_ids is None else score_ids)
    assert_matches(ours(case, **options), partial(oracle, case, **options), case.hidden.dtype)


def small(dtype=torch.float32, **options):
    return make_case(dtype, **dict(shape=(2, 4), width=24) | options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_every_output_at_once(backend, dtype, chunk_size):
    case = small(dtype, bias=True, softcap=9.0, logit_scale=1.5)
    case = case.but(temperature=1 + case.noise(2).abs())
    check(case, ("logps", "entropy", *NEW), top=3, chunk_size=chunk_size, backend=backend)


@pytest.mark.parametrize("output", ["score_logps", "logsumexp"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_one_output_alone(backend, dtype, output):
    check(small(dtype, spread=0.3), (output,), chunk_size=4 if output == "logsumexp" else None, backend=backend)


@pytest.mark.every_tile
@pytest.mark.parametrize(("vocabulary", "top"), [(1100, 2), (300, 70), (21, 21)])
def test_top_ids_are_the_likeliest_in_order(backend, vocabulary, top):
    case = small(torch.bfloat16, vocabulary=vocabulary, bias=True)
    case.bias[-3:] += 4
    found = token_stats(
        case.hidden, Head(case.weight, bias=case.bias), case.ids, mask=case.mask, top_logps=top, backend=backend
    )
    assert torch.equal(found.top_ids, case.logits().topk(top).indices.masked_fill(~case.mask[..., None], -1))
    assert found.score_logps is None and not found.top_logps[~case.mask].any()


@pytest.mark.parametrize(("length", "size"), [(1, 1), (33, 33), (594, 64), (1025, 64), (3000, 1024)])
def test_the_kernel_that_picks_top_ids_agrees_with_a_stable_sort(length, size):
    pytest.importorskip("triton")
    from fused_head.engine.backends.triton import highest_places

    noise = torch.randn(length, generator=torch.Generator().manual_seed(0))
    rows = [noise, -noise.abs(), 1 + noise * 1e-6, noise.round() + 0.5, noise * 0 + 1, noise * 1e37]
    rows += [noise.masked_fill(noise > -1.5, odd) for odd in (-torch.inf, torch.inf, torch.nan, -torch.nan)]
    expected = torch.stack(rows).sort(descending=True, stable=True).indices[:, :size].sort().values
    assert torch.equal(highest_places(torch.stack(rows).to(DEVICE), size).cpu(), expected)


def test_banned_tokens_come_last_and_have_no_probability(backend):
    case = small(vocabulary=140, bias=True)
    case.bias[2:] = -torch.inf
    head, ids = Head(case.weight, bias=case.bias), case.ids % 2
    found = token_stats(case.hidden, head, ids, top_logps=140, score_ids=ids[..., None] + 9, backend=backend)
    assert torch.equal(found.top_ids.sort().values, torch.arange(140, device=DEVICE).expand(2, 4, -1))
    assert found.top_logps[..., 2:].isneginf().all() and found.score_logps.isneginf().all()


def test_gradients_that_cancel_leave_no_dense_part(backend):
    case = small(torch.bfloat16)
    hidden, weight, _ = case.leaves()
    pair = torch.tensor([3, 290], device=DEVICE).expand(2, 4, 2)
    logps = token_stats(hidden, weight, case.ids, score_ids=pair, backend=backend).score_logps
    (logps[..., 0] - logps[..., 1]).sum().backward()
    assert relative_error(hidden.grad, (case.weight[3].double() - case.weight[290]).expand_as(hidden)) < 2**-7
    assert weight.grad[4:290].abs().max() < 1e-6 * weight.grad.abs().max()


def test_a_nearly_certain_id_that_is_not_the_target(backend):
    case = small(torch.bfloat16, shape=(2, 32), spread=1.0, bias=True)
    case.bias[5] += 14
    check(case.but(ids=case.ids * 0), ("score_logps",), score_ids=(case.ids * 0 + 5)[..., None], backend=backend)


@pytest.mark.parametrize("options", [dict(top_k=9), dict(top_p=0.8, chunk_size=4), dict(support_ids=...)], ids=str)
def test_under_truncation_they_are_those_of_the_kept_set(backend, options):
    case = small()
    if "support_ids" in options:
        options = dict(support_ids=torch.cat([case.logits().topk(5).indices, case.ids[..., None]], -1))
    check(case, ("logps", "entropy", "full_logps", "score_logps", "logsumexp"), backend=backend, **options)


def test_they_are_exact_under_grad_samples_that_hold_the_row(backend):
    case = small(torch.bfloat16, vocabulary=40, bias=True, softcap=9.0)
    check(case, ("entropy", *NEW), top=3, grad_samples=40, chunk_size=4, backend=backend)


@pytest.mark.parametrize("output", NEW)
def test_their_sampled_gradients_are_unbiased(output):
    case = small(vocabulary=100, bias=True)
    run = partial(ours, case, (output,), score_ids_of(case), 3, backend="torch")
    torch.manual_seed(0)
    exact, runs = run()["d_weight"], [run(grad_samples=8)["d_weight"] for _ in range(64)]
    single = sum(relative_error(each, exact) for each in runs) / 64
    assert 0 < relative_error(sum(runs) / 64, exact) < 1.5 * single / 8


def test_the_least_workspace_is_right_too(backend):
    run = partial(check, small(torch.bfloat16, shape=(2, 70), vocabulary=600), NEW, top=2, backend=backend)
    run(max_workspace=least_workspace(run))


def formula(advantages, logps, score_logps, logsumexp):
    return -advantages * (logps - (score_logps.exp() * score_logps).sum(-1)) + 0.1 * logsumexp.square()


@objective("reads_more")
def reads_more(tokens):
    return formula(tokens.advantages, tokens.logps, tokens.score_logps, tokens.logsumexp)


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_an_objective_reads_them_in_three_matmuls(backend, matmuls, chunk_size):  # noqa: F811
    case = small(torch.bfloat16)
    inputs = case.rollout() | dict(mask=case.mask, score_ids=score_ids_of(case))
    hidden, weight, _ = leaves = case.leaves()
    loss = PolicyLoss("reads_more", chunk_size=chunk_size, backend=backend)(hidden, weight, case.ids, **inputs).loss

    def exact(dtype):
        batch = case.logits(leaves := case.leaves(dtype)), case.ids, case.mask
        scored, _, logsumexp = dense.more_stats(*batch, inputs["score_ids"], 1)
        each = formula(inputs["advantages"][:, None], dense.stats(*batch)[0], scored, logsumexp)
        return results(0.3 * each[case.mask].mean(), leaves)

    assert_matches(results(0.3 * loss, leaves), exact, torch.bfloat16)
    assert sum(matmuls) == 3 * case.mask.sum() * weight.numel()


def test_a_call_with_no_live_token(backend):
    case = small()
    found = ours(case.but(mask=case.mask & False), NEW, score_ids_of(case), 3, backend=backend)
    assert found["top_logps"].shape == (2, 4, 3) and not any(each.any() for each in found.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda ids: dict(score_ids=ids + 300), "score_ids must hold ids from 0 to"),
        (lambda ids: dict(score_ids=ids * 0 - 100), "padded with -1"),
        (lambda ids: dict(score_ids=ids[:, 1:]), "score_ids has shape"),
        (lambda ids: dict(score_ids=ids.float()), "score_ids must hold integers"),
        (lambda _: dict(top_logps=301), "ask for fewer"),
        (lambda _: dict(top_logps=True), "top_logps must be a whole number"),
        (lambda _: dict(top_logps=2, top_p=0.9), "leave out top_k, top_p"),
        (lambda _: dict(logsumexp=1), "logsumexp must be True or False"),
    ],
)
def test_bad_input_is_refused(options, message):
    case = small()
    with pytest.raises((ValueError, TypeError), match=message):
        token_stats(case.hidden, case.weight, case.ids, **options(score_ids_of(case)))


@pytest.mark.parametrize(("kind", "given", "message"), [("grpo", True, "takes no"), ("reads_more", False, "pass")])
def test_score_ids_must_go_with_an_objective_that_can_read_them(kind, given, message):
    case = small()
    with pytest.raises(ValueError, match=f"{message} score_ids"):
        PolicyLoss(kind)(
            case.hidden, case.weight, case.ids, score_ids=score_ids_of(case) if given else None, **case.rollout()
        )


@pytest.mark.every_tile(slow=True)
@pytest.mark.parametrize("options", [{}, dict(chunk_size=3), dict(top_p=0.8), dict(support=True)], ids=str)
def test_log_sum_sq_probs(backend, options):
    """The targets are random, so that some rows take their base from another logit."""
    case, options = small(torch.bfloat16, spread=8.0, bias=True), dict(options)
    case = case.but(ids=(case.ids * torch.tensor([1, 7, 1, 11], device=DEVICE)) % len(case.weight))
    truncation = dict(support_ids=score_ids_of(case)) if options.pop("support", False) else {}
    hidden, weight, bias = case.leaves()
    found = token_stats(
        hidden, Head(weight, bias=bias), case.ids, mask=case.mask, log_sum_sq_probs=True, backend=backend,
        **options, **truncation,
    ).log_sum_sq_probs  # fmt: skip

    def squares(dtype):
        logits = case.logits(case.leaves(dtype)).detach()
        kept = dense.kept_set(logits, case.ids, top_p=options.get("top_p"), **truncation)
        return {"squares": logits.masked_fill(~kept, -torch.inf).softmax(-1).square().sum(-1).log() * case.mask}

    assert not found.requires_grad
    assert_matches({"squares": found}, squares, torch.bfloat16)
