"""Numeric options that follow a schedule in a compiled graph."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from fused_head import DistillationLoss, PolicyLoss, linear_cross_entropy, objective, token_stats

from .cases import DEVICE
from .test_compile import (
    CALLS,
    compiled,
    distilled,
    fixed_shapes,
    policy,
    run,
    tensors,
)


@objective("capped for a graph")
def capped(tokens, cap=2.0, power=1):
    return -tokens.advantages * tokens.ratio.clamp(max=cap) ** power


PENALTIES = dict(beta=0.1, entropy_coef=0.1, z_loss_coef=0.1, temperature=0.8, off_policy_mask_threshold=0.01)
BOUNDS = dict(truncated_importance_sampling_ratio=1.1, truncated_importance_sampling_ratio_min=0.5)
# A call, its loss, and the options that follow a schedule. Together they are every numeric option but the engine's.
SCHEDULES = {
    "dr_grpo": (
        CALLS["grpo"][0],
        partial(PolicyLoss, "dr_grpo", max_completion_length=5, rollout_correction="token_mask"),
        dict(epsilon_low=0.1, epsilon_high=0.1, delta=1.1, max_completion_length=9, **PENALTIES, **BOUNDS),
    ),
    "a user's own": (CALLS["grpo"][0], partial(PolicyLoss, capped), dict(cap=1.01)),
    "a teacher's head": (partial(distilled, whole=True), DistillationLoss, dict(temperature=2.0)),
    "a teacher's top K": (
        partial(distilled, whole=False),
        partial(DistillationLoss, "jsd"),
        dict(temperature=2.0, cross_entropy_coef=0.1, jsd_beta=0.3),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_an_option_follows_a_schedule_in_one_graph(name):
    function, make, options = SCHEDULES[name]
    loss_fn, t = make(chunk_size=8), tensors(0)
    traced, _ = compiled(call := partial(function, loss_fn))
    for step in range(3):
        for option, value in options.items():
            setattr(loss_fn, option, value + (step if isinstance(value, int) else step / 16))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = run(traced, t)
        torch.testing.assert_close(found, run(call, t))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gspo_token", dict(epsilon_low=0.01)),
        ("cispo", dict(epsilon_high=1.1)),
        ("sapo", dict(sapo_temperature_pos=2.0)),
        ("vespo", dict(vespo_k_pos=1.0, vespo_lambda_pos=2.0, vespo_k_neg=2.5, vespo_lambda_neg=0.0)),
        ("gmpo", dict(epsilon_low=0.1, epsilon_high=math.inf)),
        ("dppo_tv", dict(epsilon_high=0.01, delta=1.1)),
        ("dppo_kl", dict(epsilon_low=0.001)),
        ("dro", dict(dro_beta=0.3)),
        ("score_centering", dict(score_centering_min=0.9)),
        ("score_centering", dict(score_centering_max=1.1)),
    ],
    ids=str,
)
def test_every_formula_takes_its_options_as_tensors(kind, options):
    loss_fn, t = PolicyLoss(kind, **options), tensors(0, dtype=torch.float64)
    call = partial(CALLS["score_centering" if kind == "score_centering" else "grpo"][0], loss_fn)
    expected = run(call, t)
    numbers = {name: torch.tensor(value, dtype=torch.float64, device=DEVICE) for name, value in options.items()}
    loss_fn._config = loss_fn._config.with_tensors(numbers)
    with fixed_shapes():
        found = run(call, t)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("entry", ["PolicyLoss", "token_stats", "linear_cross_entropy"])
def test_a_new_number_in_each_call_does_not_recompile(entry):
    loss_fn, t = PolicyLoss(metrics="none", chunk_size=8), tensors(0)

    def call(t):
        if entry == "PolicyLoss":
            return policy(loss_fn, t, temperature=t["number"])
        tensors = t["hidden"], t["weight"], t["ids"]
        if entry == "token_stats":
            return dict(loss=token_stats(*tensors, mask=t["mask"], temperature=t["number"]).logps.sum())
        options = dict(label_smoothing=t["number"], z_loss_coef=t["number"] / 9, chunk_size=8)
        return dict(loss=linear_cross_entropy(*tensors, mask=t["mask"], **options))

    traced, _ = compiled(call)
    for step in range(4):
        t["number"] = 0.5 + step / 9
        # The first graph holds it as a constant.
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            found = run(traced, t)
        torch.testing.assert_close(found, run(call, t))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_loss_is_built_and_changed_outside_a_whole_graph(fullgraph):
    loss_fn, t = PolicyLoss(), tensors(0)
    for call in (lambda t: policy(PolicyLoss(), t), lambda t: loss_fn.update(epsilon_low=0.1) or policy(loss_fn, t)):
        with pytest.raises(Exception, match="outside the compiled function") if fullgraph else nullcontext():
            torch.testing.assert_close(run(compiled(call, "eager", fullgraph=fullgraph)[0], t), run(call, t))
    call = partial(policy, loss_fn)
    torch.testing.assert_close(run(compiled(call, "eager")[0], t), run(call, t))


def test_a_schedule_may_start_late_and_end_at_0():
    loss_fn, t = PolicyLoss(beta=0.1, metrics="none"), tensors(0)
    traced, counter = compiled(call := lambda t: policy(loss_fn, t, "ref_logps"), "eager")
    for beta in (None, 0.2, 0.3, 0.4, 0.0, 0.5):
        if beta is not None:
            with torch.inference_mode():
                loss_fn.beta = beta
        torch.testing.assert_close(run(traced, t), run(call, t))
    assert counter.frame_count == 3


@pytest.mark.gpu
def test_a_schedule_reaches_a_cuda_graph():
    torch.compiler.reset()
    loss_fn, t = PolicyLoss(), tensors(0)
    call = partial(CALLS["grpo"][0], loss_fn)
    traced = torch.compile(lambda t: call(t), fullgraph=True, mode="reduce-overhead")
    for step in range(1, 12):
        loss_fn.update(beta=step / 10, epsilon_low=step / 50)
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(run(traced, t), run(call, t))
