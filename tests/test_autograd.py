"""Whatever a caller does with the outputs, the gradient is right."""

from itertools import permutations

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fused_head import DistillationLoss, Head, PolicyLoss, token_stats

from . import dense
from .cases import assert_matches, assert_same_bits, check_stats, dense_loss, make_case, our_loss, results

CASE = make_case(shape=(2, 8), vocabulary=50)
INPUTS = CASE.rollout("old")
CHUNKS = pytest.mark.parametrize("chunk_size", [None, 8])


def call(leaves, **options):
    return PolicyLoss("sapo", **options)(*leaves[:2], CASE.ids, mask=CASE.mask, **INPUTS)


def check(found, scale=1.0):
    assert_matches(found, lambda dtype: dense_loss(CASE, dtype, "sapo", INPUTS, scale), torch.float32)


@CHUNKS
@pytest.mark.parametrize("upstream", ["0 and 1", "stride 0", "stride 2"])
def test_any_upstream_gradient(backend, chunk_size, upstream):
    noise = CASE.noise(1, (2, 16))
    grad_outputs = {
        "0 and 1": (noise[:, :8] > 0).float(),
        "stride 0": noise[0, 0].expand(2, 8),
        "stride 2": noise[:, ::2],
    }

    def run(dtype=None):
        leaves = CASE.leaves(dtype)[:2]
        if dtype is None:
            logps = token_stats(*leaves, CASE.ids, backend=backend, chunk_size=chunk_size).logps
        else:
            logps = dense.stats(CASE.logits(leaves), CASE.ids, CASE.mask | True)[0]
        return dict(
            zip(("d_hidden", "d_weight"), torch.autograd.grad(logps, leaves, grad_outputs[upstream]), strict=True)
        )

    assert_matches(run(), run, torch.float32)


@CHUNKS
def test_backward_twice_with_different_scales(backend, chunk_size):
    leaves = CASE.leaves()[:2]
    loss = call(leaves, backend=backend, chunk_size=chunk_size).loss
    first = dict(zip(("d_hidden", "d_weight"), torch.autograd.grad(2 * loss, leaves, retain_graph=True), strict=True))
    kept = {name: each.clone() for name, each in first.items()}
    check(results(3 * loss, leaves), 3)
    assert_same_bits(first, kept)
    check(first, 2)


@CHUNKS
@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_an_activation_checkpoint(backend, chunk_size, reentrant):
    hidden, weight, _ = CASE.leaves()

    def region(*leaves):
        return call(leaves, backend=backend, chunk_size=chunk_size).loss

    checkpoint(region, hidden, weight, use_reentrant=reentrant).backward()
    check({"d_hidden": hidden.grad, "d_weight": weight.grad})


@CHUNKS
def test_a_loss_of_the_entropy_alone(backend, chunk_size):
    check_stats(CASE, ("entropy",), backend=backend, chunk_size=chunk_size)


@pytest.mark.parametrize("output", ["logps", "entropy"])
@pytest.mark.parametrize("weight", [1e-4, 1.0])
def test_a_term_beside_the_loss_warns_and_is_right(backend, output, weight):
    def oracle(dtype):
        leaves = CASE.leaves(dtype)
        stats = dense.stats(CASE.logits(leaves), CASE.ids, CASE.mask)
        return results(
            dense.loss("sapo", {}, *stats, CASE.mask, **INPUTS) + weight * stats[output != "logps"][0].sum(), leaves
        )

    leaves = CASE.leaves()
    out = call(leaves, backend=backend, chunk_size=8)
    with pytest.warns(UserWarning, match="recomputing"):
        found = results(out.loss + weight * getattr(out, output)[0].sum(), leaves)
    assert_matches(found, oracle, torch.float32)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 2.0**-80), (torch.float64, 2.0**-800)], ids=str)
def test_a_prediction_holds_for_gradients_whose_squares_underflow(dtype, scale):
    case = make_case(dtype, shape=(2, 8), vocabulary=50)
    advantages = INPUTS["advantages"].to(dtype)
    small, plain = (our_loss(case, "grpo", dict(advantages=advantages * each), chunk_size=8) for each in (scale, 1))
    torch.testing.assert_close(small["d_weight"] / scale, plain["d_weight"])


def test_a_term_with_no_weight_costs_nothing(backend):
    leaves = CASE.leaves()
    out = call(leaves, backend=backend, chunk_size=8)
    check(results(out.loss + 0 * out.entropy.sum(), leaves))


@pytest.mark.parametrize("order", list(permutations(range(3)))[::2], ids=str)
def test_several_live_calls_run_backward_in_any_order(backend, order):
    leaves = [CASE.leaves() for _ in order]
    calls = [call(each, backend=backend, chunk_size=size) for each, size in zip(leaves, (None, 8, None), strict=True)]
    for index in order:
        check(results(calls[index].loss * (index + 1), leaves[index]), index + 1)


@CHUNKS
def test_inputs_keep_their_bits(backend, chunk_size):
    case = make_case(torch.bfloat16, shape=(2, 8), vocabulary=50, bias=True)
    case, inputs = case.but(mask=case.mask | True), case.rollout("old", "ref")
    tensors = inputs | {name: each for name, each in vars(case).items() if torch.is_tensor(each)}
    before = {name: each.clone() for name, each in tensors.items()}
    our_loss(case, "grpo", inputs, beta=0.1, backend=backend, chunk_size=chunk_size)
    assert_same_bits(tensors, before)


@CHUNKS
def test_a_weight_changed_before_the_backward_pass_is_an_error(chunk_size):
    leaves = CASE.leaves()
    leaves[1] = leaves[1].clone()
    loss = call(leaves, chunk_size=chunk_size).loss
    leaves[1].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_no_gradient_gives_the_same_value(backend, mode):
    expected = call(CASE.leaves(), backend=backend, chunk_size=8).loss
    leaves = (CASE.hidden, CASE.weight) if mode is torch.enable_grad else CASE.leaves()
    with mode():
        found = call(leaves, backend=backend, chunk_size=8).loss
    assert found == expected and not found.requires_grad


@CHUNKS
@pytest.mark.parametrize("trained", ["d_hidden", "d_weight"])
def test_only_one_input_trains(backend, chunk_size, trained):
    hidden, weight, _ = CASE.leaves()
    leaves = (hidden, weight.detach()) if trained == "d_hidden" else (hidden.detach(), weight)
    call(leaves, backend=backend, chunk_size=chunk_size).loss.backward()
    check({trained: (hidden if trained == "d_hidden" else weight).grad})


@pytest.mark.parametrize("options", [{}, dict(support_ids=CASE.ids[..., None])], ids=["whole", "kept set"])
def test_a_second_derivative_is_refused(backend, options):
    hidden, weight, _ = CASE.leaves()
    logps = token_stats(hidden, weight, CASE.ids, backend=backend, **options).logps
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(logps.sum(), hidden, create_graph=True)


@pytest.mark.parametrize("options", [{}, dict(chunk_size=2), dict(top_k=3, chunk_size=2)], ids=str)
def test_gradcheck(options):
    case = make_case(torch.float64, shape=(2, 3), width=4, vocabulary=6, bias=True)

    def stats(hidden, weight, bias):
        head = Head(weight, bias=bias, softcap=4.0, logit_scale=0.7)
        more = dict(full_logps=True, logsumexp=True, score_ids=case.ids[..., None].expand(-1, -1, 2))
        found = token_stats(hidden, head, case.ids, mask=case.mask, **more, **options)
        return tuple(each for each in vars(found).values() if each is not None)

    # A second backward pass recomputes, so it sums in another order.
    assert torch.autograd.gradcheck(stats, case.leaves(), nondet_tol=1e-13)


@pytest.mark.parametrize("entry", ["PolicyLoss", "token_stats"])
def test_inside_a_compiled_step(backend, entry):
    loss_fn = PolicyLoss("cross_entropy", backend=backend, chunk_size=8)

    def step(hidden, weight, ids):
        if entry == "PolicyLoss":
            out = loss_fn(hidden.tanh(), weight, ids)
            return 2 * out.loss * out.metrics["num_tokens"] / ids.numel()
        return -2 * token_stats(hidden.tanh(), weight, ids, backend=backend).logps.mean()

    compiled = torch.compile(step, backend="inductor" if CASE.ids.is_cuda else "aot_eager")
    for length in (8, 5):
        (hidden, weight, _), ids = CASE.leaves(), CASE.ids[:, :length]
        exact = 2 * torch.nn.functional.cross_entropy((hidden[:, :length].tanh().double() @ weight.double().T).mT, ids)
        found = results(compiled(hidden[:, :length], weight, ids), [hidden, weight])
        torch.testing.assert_close(found, results(exact, [hidden, weight]))


@pytest.mark.parametrize("options", [{}, dict(support_ids=CASE.ids[..., None])], ids=["whole", "kept set"])
def test_a_batch_of_gradients_is_refused(options):
    hidden, weight, _ = CASE.leaves()
    logps = token_stats(hidden, weight, CASE.ids, **options).logps
    with pytest.raises(RuntimeError, match=r"is_grads_batched.*once for each"):
        torch.autograd.grad(logps, hidden, CASE.noise(1, (3, 2, 8)), is_grads_batched=True)


@CHUNKS
def test_a_teacher_may_be_updated_unless_its_logits_are_computed_again(backend, chunk_size):
    def run(update):
        leaves, teacher = CASE.leaves()[:2], dict(teacher_hidden=CASE.hidden / 2, teacher_head=CASE.weight.clone())
        loss = DistillationLoss(backend=backend, chunk_size=chunk_size)(*leaves, CASE.ids, **teacher).loss
        if update:
            teacher["teacher_head"].mul_(2)
        return torch.autograd.grad(loss, leaves, retain_graph=True), loss

    (found, loss), (expected, _) = run(update=True), run(update=False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"teacher_head or teacher_hidden was changed.*after backward"):
        loss.backward()
