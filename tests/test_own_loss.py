"""A loss of ours takes three matmuls with no check of its gradient: uncompiled, in a whole graph and in a capture."""

from contextlib import nullcontext
from copy import copy
from functools import partial

import pytest
import torch

from fused_head import DistillationLoss, PolicyLoss, linear_cross_entropy
from fused_head.losses.registry import BUILT_IN

from . import dense, test_cross_entropy
from .cases import DEVICE, DTYPES, assert_matches, dense_loss, make_case, results
from .test_compile import BAD, call_of, captured, compiled, fixed_shapes, policy, run, tensors
from .test_work import count_matmuls

CASE = make_case(shape=(3, 7), width=16, vocabulary=40)
SIZE = CASE.ids.numel() * CASE.weight.numel()
OPTIONS = dict(
    dr_grpo=dict(max_completion_length=9), dro=dict(dro_beta=0.5), luspo=dict(importance_sampling_level="token")
)
BY_TOKEN = [
    name for name, each in BUILT_IN.items() if each.needs == "token" and "token" in each.levels and name != "rltt"
]


@pytest.fixture
def matmuls(monkeypatch):
    return count_matmuls("triton" if DEVICE == "cuda" else "torch", monkeypatch)


def whole_graph(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def check(call, case=CASE, kind="grpo", inputs=None, scale=0.3, **options):
    """`call` takes the hidden states and the weight, and returns the loss."""
    leaves = case.leaves()[:2]
    found = results(scale * (loss := call(*leaves)), leaves, loss=loss)
    oracle = partial(dense_loss, case, kind=kind, inputs=inputs, scale=scale, **options)
    assert_matches(found, oracle, case.hidden.dtype)


@pytest.mark.parametrize(
    "kind",
    [kind if kind in ("grpo", "score_centering") else pytest.param(kind, marks=pytest.mark.slow) for kind in BY_TOKEN],
)
def test_each_objective_of_single_tokens(matmuls, kind):
    options = OPTIONS.get(kind, {})
    inputs = CASE.rollout() | CASE.sampler() if kind == "score_centering" else CASE.rollout("old")
    inputs = {} if kind == "cross_entropy" else inputs
    loss_fn = PolicyLoss(kind, chunk_size=8, metrics="none", **options)
    call = whole_graph(lambda *leaves: loss_fn(*leaves, CASE.ids, mask=CASE.mask, **inputs).loss, "eager")
    check(call, kind=kind, inputs=inputs, **options)
    assert sum(matmuls) == 3 * SIZE


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", ["uncompiled", "whole graph", "capture"])
@pytest.mark.slow_on_triton
def test_every_term_under_a_loss_scale(backend, dtype, mode):
    case, options = (
        make_case(dtype, shape=(2, 5), width=16, vocabulary=40),
        dict(beta=0.1, entropy_coef=0.1, z_loss_coef=0.01),
    )
    inputs, loss_fn = case.rollout("old", "ref"), PolicyLoss(chunk_size=4, backend=backend, metrics="none", **options)
    inputs["advantages"] = inputs["advantages"] * 1e-3

    def call(*leaves):
        return loss_fn(*leaves, case.ids, mask=case.mask, **inputs).loss

    with fixed_shapes(may_read=True) if mode == "capture" else nullcontext():
        check(whole_graph(call, "eager") if mode == "whole graph" else call, case, inputs=inputs, scale=-3e3, **options)


def test_inductor_serves_every_length_in_three_matmuls(matmuls):
    """The graph returns the log-probs and the entropy too, and so sends them zeros."""
    loss_fn = whole_graph(PolicyLoss("dapo", chunk_size=16, metrics="none", entropy_coef=0.1), "inductor", dynamic=True)
    for length in (7, 4, 11):
        case = make_case(shape=(3, length), width=16, vocabulary=40)
        inputs = case.rollout("old")
        matmuls.clear()
        with torch.compiler.set_stance("default" if length == 7 else "fail_on_recompile"):
            call = lambda *leaves: loss_fn(*leaves, case.ids, mask=case.mask, **inputs).loss  # noqa: B023, E731
            check(call, case, "dapo", inputs, entropy_coef=0.1)
        assert sum(matmuls) == 3 * case.ids.numel() * case.weight.numel()


@pytest.mark.parametrize(
    ("rows", "packing"),
    [(2, {}), pytest.param(1, dict(cu_seqlens=torch.tensor([0, 64], device=DEVICE)), marks=pytest.mark.slow)],
    ids=["padded", "one packed sequence"],
)
def test_inductor_sums_long_sequences_on_several_threads(rows, packing):
    """A sequence fills whole vectors of the CPU, and the advantages have a gradient."""
    case, wide = make_case(shape=(rows, 64), width=16, vocabulary=40), dict(epsilon_low=0.9, epsilon_high=9.0)
    inputs = case.rollout("old")
    learned = inputs | dict(advantages=inputs["advantages"].clone().requires_grad_())
    loss_fn = whole_graph(PolicyLoss("gspo", metrics="none", **wide), "inductor", options={"cpp.threads": 2})
    check(
        lambda *leaves: loss_fn(*leaves, case.ids, mask=case.mask, **learned, **packing).loss,
        case,
        "gspo",
        inputs,
        **wide,
    )


@pytest.mark.parametrize("mode", ["inside the graph", "outside the graph", "capture"])
@pytest.mark.parametrize(("chunk_size", "counts"), [(None, [3, 3]), (8, [6, 4])], ids=["one chunk", "three"])
def test_a_term_beside_the_loss_is_right_and_soon_expected(matmuls, mode, chunk_size, counts):
    """Its gradients add up to 0."""
    inputs, signs = CASE.rollout("old"), CASE.mask * 0.0
    signs[tuple(CASE.mask.nonzero()[[0, -1]].T)] = torch.tensor([1.0, -1.0], device=DEVICE)
    loss_fn = PolicyLoss(chunk_size=chunk_size, metrics="none")
    inner = whole_graph(loss_fn) if mode == "outside the graph" else loss_fn

    def call(*leaves):
        out = inner(*leaves, CASE.ids, mask=CASE.mask, **inputs)
        return out.loss + (out.logps * signs).sum()

    def oracle(dtype):
        stats = dense.stats(CASE.logits(leaves := CASE.leaves(dtype)), CASE.ids, CASE.mask)
        return results(dense.loss("grpo", {}, *stats, CASE.mask, **inputs) + (stats[0] * signs).sum(), leaves)

    step = whole_graph(call) if mode == "inside the graph" else call
    for count in counts:
        matmuls.clear()
        leaves, warns = CASE.leaves()[:2], mode == "capture" and count == 6
        with (
            fixed_shapes() if mode == "capture" else nullcontext(),
            pytest.warns(match="recomputing") if warns else nullcontext(),
        ):
            found = results(step(*leaves), leaves)
        assert_matches(found, oracle, torch.float32)
        assert (count - 1) * SIZE < sum(matmuls) <= count * SIZE


@pytest.mark.parametrize("mode", ["whole graph", "capture"])
@pytest.mark.parametrize("with_options", [False, True])
def test_linear_cross_entropy(matmuls, mode, with_options):
    case = make_case(shape=(3, 7), width=16, vocabulary=40)
    options = dict(weight=test_cross_entropy.class_weights(case), label_smoothing=0.2, z_loss_coef=0.01)
    function = whole_graph(linear_cross_entropy) if mode == "whole graph" else linear_cross_entropy
    with fixed_shapes(may_read=True) if mode == "capture" else nullcontext():
        test_cross_entropy.check(case, function=function, chunk_size=8, **options if with_options else {})
        assert sum(matmuls) == 3 * SIZE
        found = test_cross_entropy.ours(case.but(mask=case.mask & False), function=function, chunk_size=8)
    assert found.pop("value").isnan() and not any(each.any() for each in found.values())


@pytest.mark.parametrize("trained", [0, 1], ids=["a frozen head", "frozen hidden states"])
def test_one_gradient_takes_two_matmuls(matmuls, trained):
    leaves = [each.requires_grad_(place == trained) for place, each in enumerate(CASE.leaves()[:2])]
    call = partial(linear_cross_entropy, target=CASE.ids, chunk_size=8)
    found = torch.autograd.grad(3 * whole_graph(call)(*leaves), leaves[trained])
    assert sum(matmuls) == 2 * SIZE
    torch.testing.assert_close(found, torch.autograd.grad(3 * call(*leaves), leaves[trained]))


@pytest.mark.parametrize("name", ["grpo", "a teacher's head", "a teacher's top K"])
def test_several_chunks_give_what_one_does(name):
    """Masked slots hold NaN. The second backward pass finds what the first left."""
    options = dict(rollout_correction="token_truncate") if name == "grpo" else {}
    traced, t = compiled(call_of(name, chunk_size=8, **options), "eager")[0], tensors(0)

    def twice(t):
        found = traced(t)
        torch.autograd.grad(5 * found["loss"], t["weight"], retain_graph=True)
        return found

    torch.testing.assert_close(run(twice, t), run(call_of(name, **options), t))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [dict(top_k=9, beta=0.1), dict(distillation="reverse_kl", vocab_size=60), dict(distillation="lk_lambda")],
    ids=str,
)
def test_a_truncated_softmax_and_a_teacher_beside_a_policy_loss(options):
    loss_fn, t = PolicyLoss(chunk_size=8, entropy_coef=0.1, **options), tensors(0)
    teacher = dict(teacher_hidden=t["teacher_hidden"], teacher_head=t["teacher_weight"])
    call = lambda t: policy(loss_fn, t, "old_logps", "ref_logps", **teacher if "distillation" in options else {})  # noqa: E731
    t["ids"] %= 60
    torch.testing.assert_close(run(compiled(call)[0], t), run(call, t))


@pytest.mark.parametrize("fault", ["a mask of weights", "a teacher's logits"])
@pytest.mark.parametrize("mode", ["whole graph", "capture"])
def test_a_bad_value_in_a_prepared_chunk_gives_nan(fault, mode):
    (name, spoil), t = BAD[fault], tensors(0)
    t["mask"] = t["mask"].float()
    for key, values in spoil(t).items():
        t[key][0] = values[0]
    call = call_of(name, chunk_size=8, **dict(rollout_correction=None) if name == "grpo" else {})
    with fixed_shapes() if mode == "capture" else nullcontext():
        found = run(compiled(call, "eager")[0] if mode == "whole graph" else call, t)
    assert all(found[each].isnan().any() for each in ("loss", "d_hidden", "d_weight"))


@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("others", [0.0, 1.0])
def test_a_nan_in_a_sequence_without_an_advantage_reaches_the_gradient(chunk_size, others):
    (hidden, weight, _), inputs = CASE.but(hidden=CASE.hidden.clone()).leaves(), CASE.rollout("old")
    inputs["advantages"] = torch.tensor([others, 0, others], device=DEVICE)
    hidden.data[1, 0] = torch.nan
    loss = PolicyLoss(chunk_size=chunk_size)(hidden, weight, CASE.ids, **inputs).loss
    assert loss.isnan() and all(each.isnan().any() for each in torch.autograd.grad(loss, [hidden, weight]))


def test_a_hook_or_an_edit_of_the_loss_changes_the_factor(matmuls):
    inputs = CASE.rollout("old")

    def call(*leaves):
        loss = PolicyLoss(chunk_size=8)(*leaves, CASE.ids, mask=CASE.mask, **inputs).loss
        loss.register_hook(lambda grad: 4 * grad)
        loss /= 4
        return loss + 3 * loss.detach()

    check(call, inputs=inputs)
    assert sum(matmuls) == 3 * CASE.mask.sum() * CASE.weight.numel()


def test_metrics_are_those_of_the_call_whenever_they_are_read():
    inputs = CASE.rollout("old", "ref", "gen") | dict(advantages=CASE.noise(1))
    leaves, loss_fn = CASE.leaves()[:2], PolicyLoss(beta=0.1)
    expected, out = loss_fn(*leaves, CASE.ids, **inputs).metrics, loss_fn(*leaves, CASE.ids, **inputs)
    out.loss.backward()
    loss_fn.epsilon_low = 0.01
    for values in (*inputs.values(), out.logps, out.entropy):
        values.detach().mul_(2)
    torch.testing.assert_close(out.metrics, expected, rtol=0, atol=0)
    torch.testing.assert_close(copy(loss_fn(*leaves, CASE.ids, **inputs)).metrics["num_tokens"].item(), 21.0)
    assert type(out.metrics) is dict and out.metrics is out.metrics


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["captured", "reduce-overhead", "reduce-overhead, all outputs"])
def test_a_cuda_graph_of_several_chunks(mode):
    loss_fn, given = DistillationLoss(cross_entropy_coef=0.5, chunk_size=8), tensors(0)

    def call(t):
        teacher = dict(teacher_hidden=t["teacher_hidden"], teacher_head=t["teacher_weight"])
        out = loss_fn(t["hidden"], t["weight"], t["ids"], mask=t["mask"], **teacher)
        return dict(loss=out.loss * 0.3, **dict(logps=out.logps) if "all" in mode else {})

    if mode == "captured":
        replay = captured(partial(run, call), given)
    else:
        replay = partial(run, whole_graph(call, "inductor", mode="reduce-overhead"))
    for seed in (1, 2, 3, 4):
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(replay(t := tensors(seed)), run(call, t))
