"""Which schedule a call gets, and what is particular to the dense one."""

import pickle
import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fused_head import DistillationLoss, PolicyLoss, token_stats
from fused_head.engine.plan import Schedule

from . import dense, test_distillation
from .cases import DEVICE, assert_matches, check_loss, dense_loss, make_case, our_loss, relative_error, results
from .test_work import matmuls  # noqa: F401

BOTH = ("hidden", "weight")
TABLE = [
    ("grpo", {}, (), Schedule.FORWARD_ONLY, "nothing needs"),
    ("grpo", dict(grad_samples=4), (), Schedule.FORWARD_ONLY, "nothing needs"),
    ("grpo", dict(support=True), BOTH, Schedule.SUPPORT, "support_ids"),
    ("kl_cov", dict(chunk_size=None), BOTH, Schedule.DENSE, "one chunk"),
    ("grpo", dict(chunk_size=None, entropy_coef=0.1), BOTH, Schedule.DENSE, "one chunk"),
    ("kl_cov", {}, ("hidden",), Schedule.DENSE, "frozen"),
    ("grpo", {}, ("weight",), Schedule.DENSE, "each chunk"),
    ("grpo", dict(entropy_coef=0.1), ("hidden",), Schedule.DENSE, "each chunk"),
    ("kl_cov", dict(grad_samples=4), ("weight",), Schedule.SPARSE, "grad_samples"),
    ("gspo", dict(chunk_size=3, entropy_coef=0.1), ("weight",), Schedule.RECOMPUTE, "whole sequences"),
    ("kl_cov", {}, ("weight",), Schedule.RECOMPUTE, "not known"),
    ("kl_cov", dict(entropy_coef=0.1), ("hidden",), Schedule.RECOMPUTE, "not known"),
]


@pytest.mark.parametrize(("kind", "options", "trained", "schedule", "reason"), TABLE, ids=str)
def test_a_call_logs_its_schedule(caplog, kind, options, trained, schedule, reason):
    case, options = make_case(torch.bfloat16, shape=(2, 6), vocabulary=50), {"chunk_size": 6} | options
    tensors = (getattr(case, name).requires_grad_(name in trained) for name in BOTH)
    inputs = case.rollout("old") | (dict(support_ids=case.ids[..., None]) if options.pop("support", False) else {})
    with caplog.at_level("DEBUG", "fused_head"):
        PolicyLoss(kind, **options)(*tensors, case.ids, **inputs)
    ((name, _, logged_reason),) = (message.partition(", because ") for message in caplog.messages)
    assert name == schedule.name and reason in logged_reason


def test_the_table_has_every_schedule():
    assert {row[3] for row in TABLE} == set(Schedule)


@pytest.mark.parametrize("scale", [1.0, 1 / 3, -2.0, 0.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("entropy_coef", [0, 0.1])
def test_the_last_chunk_brings_any_factor_to_the_sums(backend, dtype, scale, entropy_coef):
    case = make_case(dtype, shape=(2, 8), vocabulary=50, bias=True)
    check_loss(case, "sapo", case.rollout("old"), scale=scale, entropy_coef=entropy_coef, chunk_size=5, backend=backend)


@pytest.mark.every_tile(slow=True)
def test_the_weight_s_gradient_is_rounded_at_most_16_times(backend):
    case = make_case(torch.bfloat16, shape=(2, 24), width=64, vocabulary=64, spread=1.0)
    case, inputs = case.but(mask=torch.ones_like(case.mask)), case.rollout()
    exact = dense_loss(case, torch.float64, "dapo", inputs, scale=1 / 3)["d_weight"]
    one, sixteen, more = (
        relative_error(our_loss(case, "dapo", inputs, 1 / 3, backend=backend, chunk_size=size)["d_weight"], exact)
        for size in (48, 3, 2)
    )
    # The k-th addition rounds a sum whose squared norm is k / 16 of the whole.
    rounding = relative_error(exact.bfloat16(), exact)
    assert sixteen < 1.1 * (one**2 + 8 * rounding**2) ** 0.5 and more < 1.1 * one


LONG_SEQUENCES = {
    **{kind: (kind, dict(epsilon_low=0.05, epsilon_high=0.05)) for kind in ("gspo", "gspo_token", "luspo", "gmpo")},
    "vespo": ("vespo", {}),
    "a correction": ("dapo", dict(rollout_correction="sequence_truncate", truncated_importance_sampling_ratio=1.5)),
    "a drift mask": ("grpo", dict(off_policy_mask_threshold=0.01)),
}


@pytest.mark.parametrize(("kind", "options"), LONG_SEQUENCES.values(), ids=LONG_SEQUENCES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sequences_that_are_longer_than_a_chunk_take_three_matmuls(backend, matmuls, dtype, kind, options):  # noqa: F811
    if backend == "triton" and DEVICE == "cpu" and kind != "gspo":
        pytest.skip("the interpreter is slow, and the back ends differ in nothing that depends on the loss")
    case = make_case(dtype, shape=(4, 11), vocabulary=50)
    case = case.but(
        mask=case.mask & (torch.arange(11, device=DEVICE) < torch.tensor([[11], [2], [7], [11]], device=DEVICE))
    )
    inputs = case.rollout("old", "gen") | dict(rollout_weights=case.noise(2).abs() / 4 + 0.8)
    check_loss(case, kind, inputs, scale=0.3, chunk_size=4, backend=backend, **options)
    assert sum(matmuls) == 3 * case.mask.sum() * case.weight.numel()


@pytest.mark.parametrize("kind", ["gspo", "gspo_token", "vespo"])
def test_long_sequences_with_advantages_by_token(kind):
    case = make_case(shape=(2, 11), vocabulary=50)
    check_loss(case, kind, case.rollout("old") | dict(advantages=case.noise(3)), chunk_size=4)


def test_a_term_on_the_last_chunk_alone_needs_no_prediction(backend):
    case = make_case(shape=(2, 8), vocabulary=50)
    inputs, leaves, mask = case.rollout("old"), case.leaves(), torch.ones_like(case.mask)
    out = PolicyLoss("sapo", chunk_size=8, backend=backend)(*leaves[:2], case.ids, **inputs)

    def oracle(dtype):
        stats = dense.stats(case.logits(leaves := case.leaves(dtype)), case.ids, mask)
        return results(dense.loss("sapo", {}, *stats, mask, **inputs) + stats[0][1].square().sum(), leaves)

    assert_matches(results(out.loss + out.logps[1].square().sum(), leaves), oracle, torch.float32)


CALLS = {
    "one chunk": {},
    "one chunk, the entropy": dict(entropy_coef=0.1),
    "several chunks": dict(chunk_size=5),
    "several chunks, the entropy": dict(chunk_size=5, entropy_coef=0.1),
    "recomputed": dict(chunk_size=5, top_entropy_quantile=0.9),
    "sampled": dict(grad_samples=64),
}
EVERY_CALL = pytest.mark.parametrize("options", CALLS.values(), ids=CALLS)


@contextmanager
def saving_copies():
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        yield


@EVERY_CALL
@pytest.mark.parametrize("way", ["hooks", "checkpoint"])
@pytest.mark.slow_on_triton
def test_the_backward_pass_reads_only_what_autograd_saved(backend, options, way):
    case = make_case(shape=(2, 8), width=16, vocabulary=50)
    case, inputs, leaves = case.but(mask=torch.ones_like(case.mask)), case.rollout("old"), case.leaves()

    def region(hidden, weight):
        hidden, weight = hidden * 1, weight * 1
        loss = PolicyLoss("sapo", backend=backend, **options)(hidden, weight, case.ids, **inputs).loss
        # A checkpoint stops its second run before these.
        hidden += 1
        weight += 1
        return loss

    if way == "hooks":
        with saving_copies():
            loss = region(*leaves[:2])
    else:
        loss = checkpoint(region, *leaves[:2], use_reentrant=False)
    assert_matches(
        results(loss, leaves), partial(dense_loss, case, kind="sapo", inputs=inputs, **options), torch.float32
    )


@EVERY_CALL
def test_neither_the_loss_nor_the_log_keeps_a_tensor_after_the_backward_pass(caplog, options):
    case, saved = make_case(shape=(2, 8), vocabulary=50), []
    hidden, weight, _ = case.leaves()
    hidden = hidden * 1

    def pack(tensor):
        saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    with caplog.at_level("DEBUG", "fused_head"), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = PolicyLoss("sapo", **options)(hidden, weight, case.ids, **case.rollout("old")).loss
    storage = weakref.ref(hidden.untyped_storage())
    del hidden
    loss.backward()
    weight.grad = None
    alive = [each() for each in saved if each() is not None and each().nbytes() > case.ids.nbytes]
    assert storage() is None and all(each is weight.untyped_storage() for each in alive)
    assert pickle.loads(pickle.dumps(caplog.records[0])).getMessage() == caplog.messages[0]


@EVERY_CALL
@pytest.mark.parametrize("where", ["weight", "hidden"])
@pytest.mark.parametrize("zeros", [0, 1, 2])
@pytest.mark.slow_on_triton
def test_a_nan_loss_has_nan_gradients(backend, options, where, zeros):
    """So a loss scaler skips the step. A sequence without an advantage hides nothing."""
    case = make_case(torch.bfloat16, shape=(2, 8), vocabulary=50)
    inputs, case.mask[0, 0] = case.rollout("old"), True
    inputs["advantages"][:zeros] = 0
    getattr(case, where).view(-1)[0] = torch.nan
    found = our_loss(case, "grpo", inputs, backend=backend, **options)
    assert all(found[name].isnan().any() for name in ("loss", "d_hidden", "d_weight"))


@pytest.mark.parametrize("form", [test_distillation.whole, test_distillation.top])
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_a_teacher_from_inference_mode(form, chunk_size):
    case, teacher = test_distillation.pair(bias=True)
    with torch.inference_mode():
        copies = {name: getattr(teacher, name).clone() for name in ("hidden", "weight", "bias", "ids")}
        given = form(teacher.but(**copies))
    case = case.but(mask=torch.ones_like(case.mask))
    hidden, weight, _ = leaves = case.but(bias=None).leaves()
    loss = DistillationLoss(chunk_size=chunk_size)(hidden, weight, copies["ids"], **given).loss
    oracle = partial(test_distillation.oracle, case.but(bias=None), form(teacher), "forward_kl", scale=1)
    assert_matches(results(loss, leaves), oracle, torch.float32)


@pytest.mark.parametrize("support", [False, True])
def test_hidden_states_from_inference_mode_train_the_head(support):
    case = make_case()
    with torch.inference_mode():
        hidden = case.hidden.clone()
    weight, more = case.leaves()[1], dict(support_ids=torch.stack([case.ids, case.ids // 2], -1)) if support else {}
    found, expected = (
        torch.autograd.grad(token_stats(each, weight, case.ids, **more).logps.sum(), weight)[0]
        for each in (hidden, case.hidden)
    )
    assert torch.equal(found, expected) and found.any()
