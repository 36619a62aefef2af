"""Calls with fixed shapes: under `torch.compile(fullgraph=True)`, and in a CUDA graph."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from fused_head import DistillationLoss, Head, LogicalStep, PolicyLoss, objective, token_stats

from . import test_distillation
from .cases import DEVICE, make_case


@objective("drifting", normalizer="sequence_mean", needs="sequence")
def drifting(tokens):
    length = tokens.sequence_sum(torch.ones_like(tokens.logps))
    drift = tokens.sequence_mean(tokens.log_ratio) * tokens.extras["confidence"]
    return -tokens.advantages * drift.tanh() / length + 0.1 * tokens.logsumexp.square(), {"drift": drift}


@objective("centred")
def centred(tokens):
    return -(tokens.advantages - tokens.advantages.mean()) * tokens.logps


def tensors(seed, length=7, dtype=torch.float32):
    """Masked slots hold rubbish."""
    case, teacher = test_distillation.pair(dtype, shape=(3, length), vocabulary=70, bias=True, seed=seed)
    found = case.rollout("old", "ref", "gen") | dict(mask=case.mask, confidence=case.noise(9))
    found |= test_distillation.top(teacher) | dict(teacher_hidden=teacher.hidden, teacher_weight=teacher.weight)
    found |= dict(hidden=case.hidden, weight=case.weight, bias=case.bias, ids=case.ids)
    found["advantages"] = found["advantages"] * (1 + seed)
    for name in ("hidden", "teacher_hidden", "teacher_logps", "old_logps", "confidence", "ids"):
        found[name][~case.mask] = 999 if name == "ids" else torch.nan
    bounds = torch.tensor([0, 2 + seed, 2 * length, 3 * length], device=DEVICE)
    segments = torch.repeat_interleave(bounds.diff()).flip(0)
    return found | dict(cu_seqlens=bounds, segment_ids=segments)


def policy(loss_fn, t, *names, step=None, packing=None, **more):
    arguments = dict(hidden=t["hidden"], token_ids=t["ids"], **{name: t[name] for name in ("mask", *names)})
    if packing:
        arguments = {name: each.flatten(0, 1) for name, each in arguments.items()} | {packing: t[packing]}
    head = Head(t["weight"], bias=t["bias"], softcap=9.0)
    out = loss_fn(head=head, advantages=t["advantages"], step=step, **arguments, **more)
    return dict(out.metrics, loss=out.loss, logps=out.logps, token_entropy=out.entropy)


def with_step(loss_fn, t):
    return policy(loss_fn, t, "old_logps", step=LogicalStep.from_masks([t["mask"], t["mask"][1:]]))


def stats(t, **options):
    found = token_stats(t["hidden"], t["weight"], t["ids"], mask=t["mask"], score_ids=t["teacher_ids"], **options)
    loss = found.logps.sum() + found.entropy.square().sum() + found.score_logps.exp().sum()
    return dict(loss=loss if found.top_logps is None else loss + found.top_logps.sum(), top_ids=found.top_ids)


def distilled(loss_fn, t, whole):
    teacher = dict(teacher_ids=t["teacher_ids"], teacher_logps=t["teacher_logps"])
    teacher = dict(teacher_hidden=t["teacher_hidden"], teacher_head=t["teacher_weight"]) if whole else teacher
    out = loss_fn(t["hidden"], t["weight"], t["ids"], mask=t["mask"], **teacher)
    return dict(out.metrics, loss=out.loss, by_token=out.divergence)


RECIPE = dict(beta=0.1, entropy_coef=0.1, rollout_correction="sequence_truncate")
ALL = ("old_logps", "ref_logps", "gen_logps")
CALLS = {
    "grpo": (lambda fn, t: policy(fn, t, *ALL), partial(PolicyLoss, **RECIPE)),
    "gspo, cu_seqlens": (partial(policy, packing="cu_seqlens"), partial(PolicyLoss, "gspo", chunk_size=4)),
    "vespo, segment_ids": (
        lambda fn, t: policy(fn, t, "old_logps", packing="segment_ids"),
        partial(PolicyLoss, "vespo", top_k=9),
    ),
    "a user's own": (
        lambda fn, t: policy(fn, t, "old_logps", extras=dict(confidence=t["confidence"])),
        partial(PolicyLoss, "drifting"),
    ),
    "score_centering": (
        lambda fn, t: policy(fn, t, "gen_logps", score_ids=t["teacher_ids"], gen_score_logps=t["teacher_logps"]),
        partial(PolicyLoss, "score_centering", z_loss_coef=0.1),
    ),
    "a step, grad_samples": (with_step, partial(PolicyLoss, "bnpo", grad_samples=70)),
    "token_stats": (lambda options, t: stats(t, top_logps=3, temperature=0.8, **options), dict),
    "a teacher's head": (
        partial(distilled, whole=True),
        partial(DistillationLoss, "jsd", cross_entropy_coef=0.1, temperature=2.0),
    ),
    "a teacher's top K": (partial(distilled, whole=False), DistillationLoss),
}


def call_of(name, **options):
    function, make = CALLS[name]
    return partial(function, make(**options))


def run(call, t):
    leaves = {name: t[name].detach().requires_grad_() for name in ("hidden", "weight", "bias")}
    found = call(t | leaves)
    gradients = torch.autograd.grad(found["loss"], list(leaves.values()), materialize_grads=True)
    return tree_map(lambda x: x if x is None else x.detach(), found) | {
        f"d_{name}": each for name, each in zip(leaves, gradients, strict=True)
    }


def compiled(call, backend="aot_eager", **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return torch.compile(lambda t: call(t), backend=counter, **{"fullgraph": True} | options), counter


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_mask_and_length(name):
    traced, _ = compiled(call := call_of(name), dynamic=True)
    for seed, length in enumerate((7, 11, 5)):
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            found = run(traced, t := tensors(seed, length))
        torch.testing.assert_close(found, run(call, t))


def test_a_step_that_was_counted_outside_does_not_recompile():
    loss_fn = PolicyLoss("dapo")
    traced, counter = compiled(call := lambda t: policy(loss_fn, t, step=t["step"]))
    for seed in range(3):
        t = tensors(seed)
        t["step"] = LogicalStep.from_masks([t["mask"]] * (2 + seed))
        torch.testing.assert_close(run(traced, t), run(call, t))
    assert counter.frame_count == 1


def test_without_fullgraph_the_call_stays_outside_and_keeps_its_errors():
    traced, _ = compiled(call_of("grpo"), fullgraph=False)
    t = tensors(0)
    with pytest.raises(ValueError, match="token_ids holds 999"):
        traced(t | dict(mask=t["mask"] | True))


BAD = {
    "an id past the vocabulary": ("grpo", lambda t: dict(ids=t["ids"] + 70)),
    "a negative id": ("grpo", lambda t: dict(ids=t["ids"] * 0 - 1)),
    "a mask of weights": ("grpo", lambda t: dict(mask=t["mask"] / 2)),
    "cu_seqlens that end early": ("gspo, cu_seqlens", lambda t: dict(cu_seqlens=t["cu_seqlens"].clamp(max=19))),
    "cu_seqlens that fall": ("gspo, cu_seqlens", lambda t: dict(cu_seqlens=t["cu_seqlens"][[0, 2, 1, 3]])),
    "a gap in segment_ids": ("vespo, segment_ids", lambda t: dict(segment_ids=t["segment_ids"] // 2 * 2)),
    "fewer sequences than advantages": ("vespo, segment_ids", lambda t: dict(segment_ids=t["segment_ids"] // 2)),
    "a score id past the vocabulary": ("token_stats", lambda t: dict(teacher_ids=t["teacher_ids"] + 70)),
    "a repeated teacher's id": ("a teacher's top K", lambda t: dict(teacher_ids=t["teacher_ids"] * 0)),
    "a teacher's logits": ("a teacher's top K", lambda t: dict(teacher_logps=t["teacher_logps"] + 5)),
}


@contextmanager
def fixed_shapes(may_read=False):
    """The path of a CUDA graph's capture, on any device. Reading a value fails, unless the test itself must."""

    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output} & set(operator.tags) and "nonzero.d" not in str(operator)
            return operator(*args, **kwargs or {})

    with pytest.MonkeyPatch.context() as patch, nullcontext() if may_read else NoReads():
        for module in ("inputs.batch", "step"):
            patch.setattr(f"fused_head.{module}.has_fixed_shapes", lambda _: True)
        yield


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_value_gives_nan(fault):
    name, spoil = BAD[fault]
    t = tensors(0)
    t |= spoil(t)
    with pytest.raises(ValueError):
        run(call_of(name), t)
    with fixed_shapes():
        found = run(call_of(name), t)
    assert all(found[each].isnan().any() for each in ("loss", "d_hidden", "d_weight"))


def test_a_bad_temperature_gives_nan():
    with fixed_shapes():
        found = run(lambda t: policy(PolicyLoss(), t, temperature=torch.tensor([1.0, 0, 1], device=DEVICE)), tensors(0))
    assert found["loss"].isnan() and found["d_hidden"].isnan().any()


@objective("any formula")
def any_formula(tokens, formula):
    return formula(tokens)


READ_THE_BATCH = {
    "a mean": centred,
    "a length": lambda tokens: -tokens.advantages * tokens.log_ratio / len(tokens.logps),
    "a share": lambda tokens: -tokens.advantages * tokens.logps / (tokens.advantages > 0).float().mean(),
    "an extra's share": lambda tokens: tokens.logps * (tokens.extras["confidence"] != 0).float().mean(),
}


@pytest.mark.parametrize("name", READ_THE_BATCH)
def test_an_objective_that_would_count_masked_rows_is_refused(name):
    loss_fn = PolicyLoss("any formula", formula=READ_THE_BATCH[name])

    def call(t):
        return policy(loss_fn, t, extras=dict(confidence=t["confidence"], scale=0.3, bias=t["bias"][0]))

    with pytest.raises(Exception, match="depends on other tokens than it declares or on their number"):
        compiled(call, "eager")[0](tensors(0))
    with fixed_shapes(), pytest.raises(ValueError, match="depends on other tokens"):
        call(tensors(0))


def test_an_objective_that_cannot_be_tried_beforehand_is_tried_in_the_graph():
    def result(formula):
        loss_fn = PolicyLoss("any formula", formula=lambda tokens: formula(tokens) * tokens.extras["table"]["scale"])
        call = partial(policy, loss_fn, extras=dict(table=dict(scale=2.0)))
        return run(compiled(call, "eager")[0], tensors(0)), run(call, tensors(0))

    torch.testing.assert_close(*result(lambda tokens: -tokens.advantages * tokens.ratio))
    assert result(READ_THE_BATCH["a length"])[0]["d_weight"].isnan().any()


def test_an_objective_that_reads_the_batch_only_on_some_data_gives_nan():
    def rare(tokens):
        return torch.where(tokens.logps < -1.5, tokens.logps - tokens.logps.mean(), tokens.logps)

    t = tensors(0)
    with fixed_shapes():
        found = run(partial(policy, PolicyLoss("any formula", formula=rare)), t)
    assert found["loss"].isnan()


def test_an_objective_may_draw_random_numbers():
    loss_fn = PolicyLoss("any formula", formula=lambda tokens: tokens.logps * torch.rand_like(tokens.logps))
    t = tensors(0)
    with fixed_shapes():
        found = run(partial(policy, loss_fn), t)
    assert found["loss"] < 0


@pytest.mark.parametrize("shape", [(7,), (7, 1), (4, 2), (0,)], ids=str)
@pytest.mark.parametrize("name", ["advantages", "rollout_weights", "temperature"])
def test_one_token_a_row_keeps_the_errors_of_shapes(name, shape):
    case = make_case(shape=(4, 1))
    arguments = case.rollout() | {name: case.noise(1, shape).abs()}
    with fixed_shapes(), pytest.raises(ValueError, match=rf"{name} has shape .* or \(4,\) for each sequence"):
        PolicyLoss()(case.hidden, case.weight, case.ids, **arguments)


@pytest.mark.parametrize("packing", ["cu_seqlens", "segment_ids"])
@pytest.mark.parametrize("masked", [True, False])
def test_a_packed_row_without_advantages_must_be_wholly_masked(packing, masked):
    t = tensors(0)
    t |= dict(advantages=t["advantages"][:0], mask=t["mask"] & (not masked))
    call = partial(policy, PolicyLoss(), packing=packing)
    with nullcontext() if masked else fixed_shapes():
        found = run(compiled(call, "eager")[0] if masked else call, t)
    assert not any(found[name].any() for name in ("loss", "d_weight")) if masked else found["loss"].isnan()


def test_counts_that_were_given_do_not_recompile_each_time():
    loss_fn, t = PolicyLoss(metrics="none"), tensors(0)
    traced, counter = compiled(call := lambda t: policy(loss_fn, t, step=t["step"]), "eager")
    for more in range(4):
        t["step"] = LogicalStep(30 + more, 4 + more)
        torch.testing.assert_close(run(traced, t), run(call, t))
    assert counter.frame_count <= 2


def test_a_step_from_other_masks_gives_nan():
    t = tensors(0)
    with fixed_shapes():
        step = LogicalStep.from_masks([t["mask"] | True] * 2)
        found = run(lambda t: policy(PolicyLoss(), t, step=step), t)
    assert found["loss"].isnan() and found["d_weight"].isnan().any()


@pytest.mark.parametrize(
    ("options", "more", "name"),
    [
        (dict(loss_type="kl_cov"), {}, "kl_cov"),
        (dict(top_entropy_quantile=0.5), {}, "top_entropy_quantile"),
        ({}, dict(support_ids=torch.zeros(3, 7, 1, dtype=torch.long, device=DEVICE)), "support_ids"),
    ],
)
def test_what_cannot_be_traced_is_named(options, more, name):
    loss_fn = PolicyLoss(**options)
    with pytest.raises(Exception, match=f"fused_head cannot run .?{name}"):
        compiled(lambda t: policy(loss_fn, t, **more), "eager")[0](tensors(0))


@pytest.mark.parametrize("name", ["grpo", "a step, grad_samples", "token_stats", "a teacher's head"])
@pytest.mark.slow_on_triton
def test_opcheck(backend, name):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "fused_head":
                calls.append((operator, tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, args)))
            return operator(*args, **kwargs or {})

    def recording(graph, _):
        def forward(*arguments):
            with Recorder():
                return graph(*arguments)

        return forward

    torch.compiler.reset()
    t, call = tensors(0), call_of(name, backend=backend)
    leaves = {each: t[each].requires_grad_() for each in ("hidden", "weight")}
    loss = torch.compile(lambda t: call(t), backend=recording, fullgraph=True)(t | leaves)["loss"]
    with Recorder():
        loss.backward()
    (forward, arguments), (backward, saved) = calls
    torch.library.opcheck(forward, (*(each.requires_grad_() for each in arguments[:2]), *arguments[2:]))
    torch.library.opcheck(backward, saved)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("mode", ["captured", "reduce-overhead"])
def test_a_cuda_graph_replays_with_new_values(name, mode):
    call, given = call_of(name), tensors(0)
    if mode == "captured":
        replay = captured(partial(run, call), given)
    else:
        torch.compiler.reset()
        replay = partial(run, torch.compile(lambda t: call(t), fullgraph=True, mode=mode))
    for seed in (1, 2, 3, 4):
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(replay(t := tensors(seed)), run(call, t))


@pytest.mark.gpu
def test_grad_samples_draws_afresh_on_each_replay():
    loss_fn, t = PolicyLoss(grad_samples=4), tensors(0)
    replay = captured(partial(run, partial(policy, loss_fn)), t)
    first, second = (replay(t)["d_weight"].clone() for _ in range(2))
    assert first.isfinite().all() and not torch.equal(first, second)


def captured(function, given):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function(given)
    with torch.cuda.graph(graph, stream=stream):
        results = function(given)

    def replay(t):
        for name, each in given.items():
            each.copy_(t[name])
        graph.replay()
        return results

    return replay
