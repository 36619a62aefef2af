"""Which schedule a call gets."""

import pytest
import torch

from fused_head import PolicyLoss
from fused_head.engine.choice import Facts, Schedule, choose_schedule

from .cases import make_case

TABLE = [
    (Facts(support=True, gradient=False), Schedule.SUPPORT, "support_ids"),
    (Facts(gradient=False, one_chunk=True), Schedule.FORWARD_ONLY, "nothing needs"),
    (Facts(sampled=True, gradient=False), Schedule.FORWARD_ONLY, "nothing needs"),
    (Facts(sampled=True, few_kept=True, one_chunk=True), Schedule.SAMPLED, "grad_samples"),
    (Facts(few_kept=True, one_chunk=True, predictable=True), Schedule.SPARSE_TOP_K, "top k"),
    (Facts(one_chunk=True), Schedule.ONE_CHUNK, "one chunk"),
    (Facts(one_chunk=True, frozen_head=True, room_for_sums=False), Schedule.ONE_CHUNK, "one chunk"),
    (Facts(one_chunk=True, predictable=True, other_grads=True), Schedule.ONE_CHUNK, "one chunk"),
    (Facts(one_chunk=True, predictable=True), Schedule.EARLY_HIDDEN_GRAD, "one chunk"),
    (Facts(frozen_head=True, sequences_fit=False), Schedule.EARLY_HIDDEN_GRAD, "frozen"),
    (Facts(frozen_head=True, other_grads=True, predictable=True), Schedule.PREDICTED, "each chunk"),
    (Facts(predictable=True), Schedule.PREDICTED, "each chunk"),
    (Facts(), Schedule.RECOMPUTE_BY_VOCAB, "not known"),
    (Facts(frozen_head=True, other_grads=True), Schedule.RECOMPUTE_BY_VOCAB, "not known"),
    (Facts(predictable=True, frozen_head=True, room_for_sums=False), Schedule.RECOMPUTE_BY_VOCAB, "max_workspace"),
    (Facts(predictable=True, sequences_fit=False), Schedule.RECOMPUTE_BY_VOCAB, "longer than a chunk"),
    (Facts(vocab_chunks=False), Schedule.RECOMPUTE_BY_TOKENS, "not known"),
]


@pytest.mark.parametrize(("facts", "schedule", "reason"), TABLE)
def test_the_choice(facts, schedule, reason):
    found, why = choose_schedule(facts)
    assert found is schedule and reason in why


def test_the_table_has_every_schedule():
    assert {schedule for _, schedule, _ in TABLE} == set(Schedule)


@pytest.mark.triton_only
@pytest.mark.parametrize(
    ("kind", "options", "trained", "schedule"),
    [
        ("grpo", {}, (), Schedule.FORWARD_ONLY),
        ("grpo", dict(chunk_size=None), ("hidden", "weight"), Schedule.EARLY_HIDDEN_GRAD),
        ("grpo", dict(chunk_size=None, entropy_coef=0.1), ("hidden", "weight"), Schedule.ONE_CHUNK),
        ("kl_cov", {}, ("hidden",), Schedule.EARLY_HIDDEN_GRAD),
        ("grpo", {}, ("weight",), Schedule.PREDICTED),
        ("kl_cov", dict(grad_samples=4), ("weight",), Schedule.SAMPLED),
        ("gspo", dict(chunk_size=3), ("weight",), Schedule.RECOMPUTE_BY_VOCAB),
        ("kl_cov", dict(top_p=0.9), ("weight",), Schedule.RECOMPUTE_BY_TOKENS),
    ],
    ids=str,
)
def test_a_call_logs_its_schedule(backend, caplog, kind, options, trained, schedule):
    case = make_case(torch.bfloat16, shape=(2, 6), vocabulary=50)
    tensors = (getattr(case, name).requires_grad_(name in trained) for name in ("hidden", "weight"))
    with caplog.at_level("DEBUG", "fused_head"):
        PolicyLoss(kind, backend=backend, **{"chunk_size": 6} | options)(*tensors, case.ids, **case.rollout("old"))
    assert [message.partition(", because ")[0] for message in caplog.messages] == [schedule.name]
