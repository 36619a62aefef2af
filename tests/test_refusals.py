"""Bad input gets an error that names the argument and the remedy, and changes nothing."""

import pytest
import torch
from torch import nn

from fused_head import Head, LogicalStep, PolicyLoss, objective, token_stats

from .cases import DEVICE, assert_matches, assert_same_bits, dense_stats, make_case, our_loss, our_stats

CASE = make_case(shape=(4, 9), vocabulary=50)
HIDDEN, WEIGHT, IDS, MASK = CASE.hidden, CASE.weight, CASE.ids, torch.ones_like(CASE.mask)
LOGPS = CASE.rollout("old")["old_logps"]
PACKED = dict(hidden=HIDDEN.flatten(0, 1), token_ids=IDS.flatten())
REFUSED = (ValueError, TypeError)


def hooked():
    linear = nn.Linear(40, 50, device=DEVICE)
    linear.register_forward_hook(lambda *arguments: arguments[-1] * 2)
    return linear


def vast(*shape):
    return HIDDEN.new_zeros(()).expand(*shape)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(loss_type="ppo"), "loss_type='ppo' is unknown; choose one of grpo.*cispo"),
        (dict(loss_type=abs), "neither a name nor"),
        (dict(loss_type="sapo", epsilon_high=0.3), 'no option "epsilon_high"; its own are sapo_temperature_pos'),
        (dict(betta=0.1), 'no option "betta"'),
        (dict(loss_type="cispo", epsilon_low=0.1), 'no option "epsilon_low"'),
        (dict(loss_type="cispo", epsilon_high=0.2), "absolute cap.*at least 1"),
        (dict(loss_type="gspo", importance_sampling_level="token"), "no importance_sampling_level"),
        (dict(loss_type="dr_grpo"), "needs max_completion_length"),
        (dict(loss_type="cross_entropy", off_policy_mask_threshold=0.1), "by their advantages.*leave it out"),
        (dict(max_completion_length=9), "max_completion_length has no effect"),
        *((dict(temperature=bad), "temperature must be") for bad in (0, -1.0, float("nan"), "1")),
        (dict(epsilon_low=-0.1), "epsilon_low must be finite and at least 0"),
        (dict(loss_type="sapo", sapo_temperature_neg=0), "sapo_temperature_neg must be finite and above 0"),
        (dict(beta=-1), "beta must be"),
        (dict(kl_estimator="k4"), "kl_estimator='k4' is unknown"),
        (dict(normalizer="mean"), "normalizer='mean' is unknown"),
        (dict(metrics="all"), "metrics='all' is unknown"),
        (dict(backend="cuda"), "backend='cuda' is unknown"),
        (dict(top_p=0), "top_p must be"),
        (dict(top_k=2.5), "top_k must be a whole number"),
        (dict(chunk_size=0), "chunk_size must be"),
        (dict(max_workspace="1GB"), "max_workspace must be a number"),
        (dict(top_entropy_quantile=1.5), "top_entropy_quantile must be"),
        (dict(truncated_importance_sampling_ratio=2), "bounds a correction"),
        (dict(force_on_policy_tis=True, truncated_importance_sampling_ratio_min=float("inf")), "_min must be finite"),
        (dict(force_on_policy_tis=True, rollout_correction="token_mask"), "conflicts"),
        (
            dict(
                force_on_policy_tis=True,
                truncated_importance_sampling_ratio=1,
                truncated_importance_sampling_ratio_min=2,
            ),
            "is above.*swap them",
        ),
    ],
    ids=str,
)
def test_bad_options(options, message):
    with pytest.raises(REFUSED, match=message):
        PolicyLoss(**options)


CALLS = [
    ({}, dict(hidden=torch.cat([HIDDEN, HIDDEN[:, :1]], 1)), r"\(4, 10, 40\).*\(4, 9\).*hidden\[:, :-1\]"),
    ({}, dict(head=WEIGHT.T), r"\(4, 9, 40\).*\(40, 50\).*transposed"),
    ({}, dict(hidden=IDS[..., None]), "hidden is torch.int64"),
    ({}, dict(token_ids=IDS.float()), "token_ids must hold integers"),
    ({}, dict(token_ids=IDS.tolist()), "token_ids must be a tensor"),
    ({}, dict(token_ids=IDS * 0 + 50), "token_ids holds 50 at a live position.*0 to 49"),
    ({}, dict(token_ids=IDS * 0 - 1), "token_ids holds -1"),
    ({}, dict(token_ids=IDS.to("meta")), "token_ids is on meta, but the rest of the batch is on"),
    *(({}, dict(mask=MASK * bad), "mask holds values other than 0 and 1") for bad in (0.5, 2, torch.nan)),
    ({}, dict(mask=MASK[:, 1:]), r"mask has shape \(4, 8\)"),
    ({}, dict(advantages=None), "needs advantages"),
    ({}, dict(advantages=LOGPS[0]), r"advantages has shape \(9,\)"),
    ({}, dict(old_logps=LOGPS[:, 0]), r"old_logps has shape \(4,\)"),
    ({}, dict(temperature=LOGPS * 0), "temperature must be finite and above 0"),
    ({}, dict(temperature=LOGPS.exp().requires_grad_()), "temperature requires a gradient"),
    ({}, dict(loop_weights=LOGPS[0]), "takes no loop_weights"),
    ({}, dict(extras={"x": 1}), "takes no extras"),
    (dict(beta=0.1), {}, "A beta other than 0 needs ref_logps"),
    (dict(rollout_correction="token_mask"), {}, "needs gen_logps"),
    (dict(force_on_policy_tis=True), dict(gen_logps=LOGPS, old_logps=LOGPS), "takes no old_logps"),
    (dict(loss_type="cross_entropy"), {}, "takes no advantages"),
    (dict(loss_type="rltt"), {}, "K loops stacked in front"),
    (dict(max_workspace=100), {}, "the least that works is"),
    ({}, PACKED | dict(advantages=LOGPS.flatten()), "pass cu_seqlens or segment_ids"),
    ({}, PACKED | dict(cu_seqlens=[0, 9, 37]), "cu_seqlens must be a vector that rises from 0 to 36"),
    ({}, PACKED | dict(segment_ids=IDS.flatten() * 0 + 1), "segment_ids must number the sequences"),
    ({}, PACKED | dict(segment_ids=IDS.flatten(), cu_seqlens=[0, 36]), "only one of them"),
    ({}, dict(cu_seqlens=[0, 36]), "cu_seqlens is for a packed batch"),
    ({}, dict(step=LogicalStep.from_masks([MASK[:2]])), "step counts 18 tokens.*alone has 36"),
    ({}, dict(head=WEIGHT.to("meta")), "meta device; load"),
    ({}, dict(head=WEIGHT[:0, 0]), "ZeRO-3.*attach"),
    ({}, dict(head=WEIGHT.to(torch.int8)), "unquantised"),
    ({}, dict(head=nn.Sequential(nn.Linear(40, 50))), "Sequential, whose forward would be bypassed"),
    ({}, dict(head=hooked()), "hooks.*would be bypassed"),
    ({}, dict(head=vast(2**22 + 1, 40)), "vocabulary of 4,194,305, and the limit"),
    ({}, dict(hidden=vast(4, 9, 2**16 + 1), head=vast(50, 2**16 + 1)), "hidden size of 65,537, and the limit"),
    ({}, dict(hidden=vast(4, 2**23, 40), token_ids=IDS[:, :1].expand(4, 2**23)), "33,554,432 tokens, and the limit"),
]


@pytest.mark.parametrize(("options", "arguments", "message"), CALLS, ids=[each[2] for each in CALLS])
def test_bad_calls(options, arguments, message):
    good = dict(hidden=HIDDEN, head=WEIGHT, token_ids=IDS, **CASE.rollout())
    before = our_loss(CASE, "grpo", CASE.rollout())
    with pytest.raises(REFUSED, match=message):
        PolicyLoss(**options)(**good | arguments)
    assert_same_bits(our_loss(CASE, "grpo", CASE.rollout()), before)


@pytest.mark.parametrize(
    ("fields", "message"),
    [(dict(bias=WEIGHT[0]), "one bias for each row"), (dict(softcap=0), "softcap"), (dict(group=0), "process group")],
    ids=["bias", "softcap", "group"],
)
def test_bad_heads(fields, message):
    with pytest.raises(REFUSED, match=message):
        Head(WEIGHT, **fields)


def test_triton_has_no_float64():
    pytest.importorskip("triton")
    with pytest.raises(ValueError, match='pass backend="torch"'):
        token_stats(HIDDEN.double(), WEIGHT.double(), IDS, backend="triton")


def test_dora_on_the_head():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["head"], use_dora=True)
    model = peft.inject_adapter_in_model(config, nn.ModuleDict({"head": nn.Linear(40, 50)})).to(DEVICE)
    with pytest.raises(ValueError, match="DoRA"):
        token_stats(HIDDEN, model.head, IDS)


@pytest.mark.parametrize(
    ("formula", "message"),
    [(lambda t: t.logps.sum(), "return each token's loss"), (lambda t: t.sequence_sum(t.logps), 'needs="sequence"')],
    ids=["a scalar", "undeclared sums"],
)
def test_bad_objectives(formula, message):
    with pytest.raises(ValueError, match=message):
        PolicyLoss(objective("bad")(formula))(HIDDEN, WEIGHT, IDS)


def test_the_name_of_another_module_s_objective_cannot_be_taken():
    objective("taken")(lambda tokens: tokens.logps)
    with pytest.raises(ValueError, match="is taken"):
        objective("taken")(torch.nn.Identity)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.jacfwd])
def test_torch_func(transform):
    with pytest.raises(RuntimeError, match=r"torch\.func; use backward"):
        transform(lambda hidden: token_stats(hidden, WEIGHT, IDS).logps.sum())(HIDDEN)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_reduced_float32_matmuls_are_warned_of(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        with pytest.warns(UserWarning, match="only as accurate as .*highest"):
            token_stats(HIDDEN, WEIGHT, IDS)
        found = our_stats(case := make_case(torch.bfloat16), backend="torch")
    finally:
        torch.set_float32_matmul_precision("highest")
    # bf16 inputs need no warning.
    assert_matches(found, lambda dtype: dense_stats(case, dtype), torch.bfloat16)
