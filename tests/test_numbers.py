"""Values and gradients against float64, in every dtype and schedule, and where the arithmetic is hard."""

import pytest
import torch

from fused_head import Head, PolicyLoss, token_stats

from .cases import (
    DEVICE,
    DTYPES,
    assert_matches,
    assert_same_bits,
    check_loss,
    check_stats,
    dense_loss,
    dense_stats,
    make_case,
    our_loss,
    our_stats,
    relative_error,
)

BOTH = ("logps", "entropy")
# One chunk is kept until the backward pass; several are recomputed.
CHUNKS = pytest.mark.parametrize("chunk_size", [None, 16])
OUTPUTS = pytest.mark.parametrize("outputs", [("logps",), BOTH], ids="+".join)
EACH_DTYPE = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@EACH_DTYPE
@CHUNKS
@OUTPUTS
@pytest.mark.parametrize("head", [{}, dict(bias=True, logit_scale=1.5, softcap=6.0)], ids=["bare", "full"])
@pytest.mark.every_tile
def test_token_stats(backend, dtype, chunk_size, outputs, head):
    case = make_case(dtype, **head)
    case = case.but(temperature=0.7 + case.noise(5).abs() if head else 1.0)
    check_stats(case, outputs, backend=backend, chunk_size=chunk_size)


@EACH_DTYPE
@pytest.mark.parametrize("entropy_coef", [0, 0.3])
@pytest.mark.parametrize("head", [{}, dict(bias=True, logit_scale=1.5, softcap=6.0)], ids=["bare", "full"])
@pytest.mark.every_tile
def test_a_predicted_gradient(backend, dtype, entropy_coef, head):
    case = make_case(dtype, **head).but(temperature=0.8)
    inputs = case.rollout("old", "ref")
    check_loss(case, "sapo", inputs, scale=1 / 3, beta=0.1, entropy_coef=entropy_coef, backend=backend, chunk_size=11)


@CHUNKS
def test_float64(chunk_size):
    case = make_case(torch.float64, bias=True, softcap=9.0).but(temperature=0.7)
    assert check_stats(case, BOTH, chunk_size=chunk_size)["logps"].dtype == torch.float64


@pytest.mark.parametrize(
    ("shape", "width", "vocabulary"),
    [((1, 1), 1, 2), ((1, 3), 7, 129), ((2, 70), 100, 257), ((1, 5), 136, 1031), ((1, 5), 1030, 600)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.every_tile
@pytest.mark.slow_on_triton
def test_any_size(backend, dtype, shape, width, vocabulary):
    case = make_case(dtype, shape, width, vocabulary, spread=1.0)
    check_stats(case.but(mask=torch.ones_like(case.mask)), backend=backend)


def test_a_vocabulary_of_one_is_certain(backend):
    found = our_stats(make_case(vocabulary=1), BOTH, backend=backend)
    assert all(not value.any() for value in found.values())


@pytest.mark.parametrize("vocabulary", [129, 50_257])
@pytest.mark.slow_on_triton
def test_logits_all_near_minus_100(backend, vocabulary):
    case = make_case(shape=(1, 24), width=100, vocabulary=vocabulary)
    case.hidden[..., 0], case.weight[:, 0] = 10, -10
    assert (check_stats(case, backend=backend)["logps"] <= 0).all()


@EACH_DTYPE
@CHUNKS
@OUTPUTS
@pytest.mark.parametrize("temperature", [1.0, 0.05])
def test_targets_far_under_the_best_logit(backend, dtype, chunk_size, outputs, temperature):
    case = make_case(dtype, vocabulary=600, bias=True).but(temperature=temperature)
    depths = torch.tensor([15.0, 30, 80, 200], dtype=dtype, device=DEVICE)
    case.bias[100:104] -= depths
    case.ids[:, :4] = torch.arange(100, 104)
    assert check_stats(case, outputs, backend=backend, chunk_size=chunk_size)["logps"].min() < -190


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@OUTPUTS
def test_a_nearly_certain_target_keeps_its_digits(backend, dtype, outputs):
    case = make_case(dtype, spread=0.5, bias=True)
    case.bias[7], case.ids[:] = 22.5, 7
    found, exact = our_stats(case, outputs, backend=backend), dense_stats(case, torch.float64, outputs)
    assert -1e-6 < exact["logps"].min() < 0
    # Dense float32 has no correct digit here, so the bound is that of an ordinary row.
    for name, value in found.items():
        assert relative_error(value, exact[name]) < max(1e-5, 2 * torch.finfo(value.dtype).eps), name


@EACH_DTYPE
@CHUNKS
@pytest.mark.every_tile
@pytest.mark.slow_on_triton
def test_a_bias_of_minus_infinity(backend, dtype, chunk_size):
    case = make_case(dtype, vocabulary=600, bias=True)
    case.bias[256:520] = case.bias[3] = -torch.inf
    case.ids[case.bias[case.ids] == -torch.inf] = 0
    check_stats(case, BOTH, backend=backend, chunk_size=chunk_size)


@pytest.mark.every_tile
def test_a_forbidden_target_has_no_probability(backend):
    case = make_case(bias=True)
    case.bias[5], case.ids[:, 0], case.mask[:, 0] = -torch.inf, 5, True
    found, exact = our_stats(case, ("entropy",), backend=backend), dense_stats(case, torch.float64, ("entropy",))
    assert (found["logps"][:, 0] == -torch.inf).all()
    assert relative_error(found["entropy"], exact["entropy"]) < 1e-6
    assert relative_error(found["d_hidden"], exact["d_hidden"]) < 1e-5


@OUTPUTS
def test_scale_then_cap_then_temperature(backend, outputs):
    case = make_case(spread=40, bias=True, logit_scale=0.125, softcap=30.0).but(temperature=0.7)
    case.bias[11] = 120 / 0.125
    check_stats(case, outputs, backend=backend)


@pytest.mark.parametrize("outputs", [("logps",), ("entropy",)], ids="+".join)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.slow_on_triton
def test_near_uniform_rows_keep_every_small_term(backend, dtype, outputs):
    case = make_case(dtype, shape=(1, 24), width=32, vocabulary=32_768, spread=0.02)
    leaves = case.leaves()
    stats = token_stats(*leaves[:2], case.ids, mask=case.mask, backend=backend)
    # Scaled, so that float16 can hold the result.
    (2.0**14 * getattr(stats, outputs[0]) * case.noise(len(outputs[0]))).sum().backward()
    unsampled = torch.ones(32_768, dtype=torch.bool, device=DEVICE).index_fill(0, case.ids[0], False)
    exact = dense_stats(case, torch.float64, outputs)["d_weight"][unsampled]
    found = leaves[1].grad[unsampled].double() / 2.0**14
    assert relative_error(found, exact) < 2 * torch.finfo(dtype).eps
    assert abs((found * exact).sum() / exact.square().sum() - 1) < torch.finfo(dtype).eps / 4


def test_the_error_does_not_grow_with_the_number_of_chunks(backend):
    rows = 1024 if backend == "torch" or DEVICE == "cuda" else 96
    case = make_case(torch.bfloat16, shape=(2, rows // 2), width=16, vocabulary=32)
    case, inputs = case.but(mask=torch.ones_like(case.mask)), case.rollout()
    exact = dense_loss(case, torch.float64, "dapo", inputs)["d_weight"]
    one, many = (our_loss(case, "dapo", inputs, backend=backend, chunk_size=size)["d_weight"] for size in (rows, 1))
    assert relative_error(many, exact) < 1.05 * relative_error(one, exact)


@pytest.mark.parametrize("options", [{}, dict(top_entropy_quantile=0.9)], ids=["predicted", "recompute"])
def test_float16_under_a_loss_scale(backend, options):
    # The interpreter gets fewer tokens, with the gradients that 16,384 would have.
    length = 2048 if backend == "torch" or DEVICE == "cuda" else 16
    case = make_case(torch.float16, shape=(8, length), width=16, vocabulary=64)
    inputs = case.rollout()
    inputs["advantages"] *= torch.logspace(-3, 0, 8, device=DEVICE) * length / 2048
    check_loss(case, "grpo", inputs, scale=65_536.0, backend=backend, chunk_size=2 * length, **options)


@CHUNKS
def test_autocast_rounds_the_inputs_and_keeps_their_dtypes(backend, chunk_size):
    rounded = make_case(torch.bfloat16)
    case = rounded.but(hidden=rounded.hidden.float() * (1 + 1e-4), weight=rounded.weight.float() * (1 - 1e-4))
    inputs = rounded.rollout("old")
    with torch.autocast(DEVICE, torch.bfloat16):
        found = our_loss(case, "cispo", inputs, backend=backend, chunk_size=chunk_size)
    assert {value.dtype for value in found.values()} == {torch.float32}
    assert_matches(found, lambda dtype: dense_loss(rounded, dtype, "cispo", inputs), torch.bfloat16)


@pytest.mark.parametrize("where", ["hidden", "weight", "bias"])
@pytest.mark.parametrize("options", [{}, dict(top_k=5), dict(top_p=0.9)], ids=str)
@pytest.mark.slow_on_triton
def test_nan_in_a_live_input_reaches_the_loss(backend, where, options):
    case = make_case(torch.bfloat16, bias=True)
    inputs = case.rollout("old")
    case.mask[0, 0] = True
    getattr(case, where).view(-1)[0] = torch.nan
    assert our_loss(case, "grpo", inputs, backend=backend, chunk_size=16, **options)["loss"].isnan()


@EACH_DTYPE
@pytest.mark.parametrize("head", [{}, dict(bias=True, softcap=6.0)], ids=["bare", "full"])
@pytest.mark.every_tile(slow=True)
@pytest.mark.triton_only
def test_a_log_prob_has_the_same_bits_in_any_batch_chunk_or_mode(backend, dtype, head):
    case = make_case(dtype, shape=(3, 50 if DEVICE == "cuda" else 20), width=72, vocabulary=600, **head)
    case.ids[0, :3] = case.logits()[0, :3].argmin(-1)
    case = case.but(temperature=0.5)
    inputs = case.rollout()
    expected = our_stats(case, backend=backend)["logps"]
    for options in (dict(chunk_size=32), dict(chunk_size=25, entropy_coef=0.1), dict(top_entropy_quantile=0.5)):
        assert torch.equal(our_loss(case, "grpo", inputs, backend=backend, **options)["logps"], expected)
    alone = case.but(hidden=case.hidden[1:2, 7:20], ids=case.ids[1:2, 7:20], mask=case.mask[1:2, 7:20])
    assert torch.equal(our_stats(alone, backend=backend)["logps"], expected[1:2, 7:20])
    assert torch.equal(our_stats(alone, backend=backend, top_k=5)["full_logps"], expected[1:2, 7:20])
    with torch.no_grad():
        head = Head(case.weight, bias=case.bias, **case.transform)
        scored = token_stats(case.hidden, head, case.ids, temperature=0.5, backend=backend).logps
    assert torch.equal(scored * case.mask, expected)


@pytest.mark.triton_only
def test_old_log_probs_from_token_stats_give_a_ratio_of_exactly_one(backend):
    case = make_case(torch.bfloat16)
    hidden, weight, _ = case.leaves()
    with torch.no_grad():
        old = token_stats(hidden, weight, case.ids, backend=backend).logps
    loss_fn = PolicyLoss("gspo", backend=backend, chunk_size=10)
    out = loss_fn(hidden, weight, case.ids, mask=case.mask, old_logps=old, **case.rollout())
    assert torch.equal(out.logps, old * case.mask) and out.metrics["kl_new_old"] == 0


@pytest.mark.parametrize("kind", ["grpo", "gspo"])
def test_gradients_have_the_same_bits_from_run_to_run(backend, kind):
    case = make_case(torch.bfloat16, bias=True)
    first, second = (our_loss(case, kind, case.rollout("old"), backend=backend, chunk_size=16) for _ in range(2))
    assert_same_bits(first, second)
