"""Input as users hold it: views, masks of any kind, rubbish in masked slots, padded or packed."""

import pytest
import torch
from torch import nn

from fused_head import Head, PolicyLoss, objective, token_stats

from .cases import DEVICE, VIEWS, assert_same_bits, check_loss, make_case, our_loss, our_stats

CASE = make_case(torch.bfloat16, shape=(4, 4), vocabulary=50)
EXACT = make_case(torch.float64, shape=(5, 8), vocabulary=50)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("masked", [False, True], ids=["all live", "masked"])
def test_views_are_as_good_as_copies(backend, view, masked):
    case = CASE if masked else CASE.but(mask=torch.ones_like(CASE.mask))
    inputs = case.rollout("old")
    viewed = case.but(**{name: view(getattr(case, name)) for name in ("hidden", "weight", "ids", "mask")})
    found = our_loss(viewed, "grpo", inputs | dict(old_logps=view(inputs["old_logps"])), backend=backend, chunk_size=8)
    assert_same_bits(found, our_loss(case, "grpo", inputs, backend=backend, chunk_size=8))


def test_expanded_views(backend):
    case = CASE.but(hidden=CASE.hidden[:1].expand(4, -1, -1), bias=CASE.weight[:1, 0].expand(50))
    copied = case.but(hidden=case.hidden.contiguous(), bias=case.bias.contiguous())
    assert_same_bits(our_stats(case, backend=backend), our_stats(copied, backend=backend))


@pytest.mark.parametrize("rubbish", [torch.nan, torch.inf, -1e10])
def test_masked_values_never_reach_the_result(backend, rubbish):
    inputs = CASE.rollout("old", "ref", "gen") | dict(advantages=CASE.noise(2), rollout_weights=CASE.noise(3).abs())
    inputs["temperature"] = 1 + CASE.noise(4).abs()
    dirty = CASE.but(
        hidden=CASE.hidden.masked_fill(~CASE.mask[..., None], rubbish), ids=CASE.ids.masked_fill(~CASE.mask, 10**9)
    )
    dirty_inputs = {name: each.masked_fill(~CASE.mask, rubbish) for name, each in inputs.items()}
    options = dict(beta=0.1, rollout_correction="sequence_truncate", backend=backend, chunk_size=8)
    assert_same_bits(our_loss(dirty, "gspo", dirty_inputs, **options), our_loss(CASE, "gspo", inputs, **options))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32], ids=str)
def test_any_mask_dtype_and_int32_ids(backend, dtype):
    found = our_stats(CASE.but(mask=CASE.mask.to(dtype), ids=CASE.ids.int()), backend=backend)
    assert_same_bits(found, our_stats(CASE, backend=backend))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64], ids=str)
def test_any_dtype_of_segment_ids(dtype):
    packed = CASE.but(hidden=CASE.hidden.flatten(0, 1), ids=CASE.ids.flatten(), mask=CASE.mask.flatten())
    segments, inputs = torch.arange(16, device=DEVICE) % 4, CASE.rollout()
    found = our_loss(packed, "gspo", inputs | dict(segment_ids=segments.to(dtype)))
    assert_same_bits(found, our_loss(packed, "gspo", inputs | dict(segment_ids=segments.int())))


def test_a_mask_and_advantages_that_came_out_of_a_graph():
    advantages = CASE.noise(1).bfloat16() * (torch.arange(4, device=DEVICE) > 0)[:, None]
    tracked = dict(advantages=advantages.clone().requires_grad_(), mask=CASE.mask.float().requires_grad_())
    assert_same_bits(our_loss(CASE, "grpo", tracked), our_loss(CASE, "grpo", dict(advantages=advantages.float())))


def test_an_id_of_minus_100_is_masked(backend):
    found = our_stats(CASE.but(ids=CASE.ids.masked_fill(~CASE.mask, -100)), mask=None, backend=backend)
    assert_same_bits(found, our_stats(CASE, backend=backend))


@pytest.mark.parametrize("name", ["advantages", "temperature"])
def test_values_by_sequence_in_any_shape_when_b_equals_t(name):
    values = 1 + CASE.noise(1, (4,)).abs()
    shaped = (values, values[:, None], values[:, None].repeat(1, 4))
    first, *others = (our_loss(CASE, "grpo", CASE.rollout() | {name: each}) for each in shaped)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("kind", ["grpo", "dapo", "gspo", "vespo", "kl_cov"])
@pytest.mark.parametrize("shape", [(4, 4), (4, 0), (0, 4)], ids=["all masked", "no positions", "no sequences"])
def test_nothing_live_gives_a_differentiable_zero(backend, kind, shape):
    cut = CASE.ids[: shape[0], : shape[1]]
    hidden, weight, _ = CASE.but(hidden=CASE.hidden[: shape[0], : shape[1]]).leaves()
    inputs = dict(advantages=torch.ones(shape[0], device=DEVICE), mask=cut * 0, ref_logps=cut * 0.0)
    out = PolicyLoss(kind, beta=0.1, entropy_coef=0.1, backend=backend)(hidden, weight, cut, **inputs)
    out.loss.backward()
    assert out.loss == 0 and not hidden.grad.any() and not weight.grad.any()
    assert all(value.isfinite() for name, value in out.metrics.items() if not name.startswith(("max_", "min_")))


@pytest.mark.parametrize("kind", ["grpo", "gspo", "gmpo", "luspo"])
def test_an_empty_sequence_still_counts(kind):
    case = EXACT.but(mask=EXACT.mask * (torch.arange(5, device=DEVICE) % 2 > 0)[:, None])
    check_loss(case, kind, case.rollout("old"), chunk_size=8)


@pytest.mark.parametrize("kind", ["grpo", "dapo", "gspo", "vespo", "gmpo"])
@pytest.mark.parametrize("marks", ["cu_seqlens", "a list", "segment_ids", "shuffled segment_ids"])
@pytest.mark.parametrize("batch_axis", [False, True])
def test_packed_equals_padded(kind, marks, batch_axis):
    lengths = torch.tensor([8, 1, 5, 3, 7], device=DEVICE)
    present = torch.arange(8, device=DEVICE) < lengths[:, None]
    case, by_sequence = EXACT.but(mask=EXACT.mask & present), dict(temperature=0.5 + EXACT.noise(1, (5,)).abs())
    inputs = case.rollout("old")
    by_sequence["advantages"] = inputs["advantages"] * (lengths != 5)
    expected = our_loss(case, kind, inputs | by_sequence, chunk_size=8)

    order = torch.randperm(24, generator=torch.Generator().manual_seed(0)) if "shuffled" in marks else slice(None)

    def pack(padded):
        return padded[present][order][None] if batch_axis else padded[present][order]

    bounds = nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    boundaries = {"cu_seqlens": bounds.tolist() if marks == "a list" else bounds}
    if "segment_ids" in marks:
        boundaries = {"segment_ids": pack(torch.arange(5, device=DEVICE)[:, None].expand(5, 8))}
    packed = case.but(hidden=pack(case.hidden), ids=pack(case.ids), mask=pack(case.mask))
    found = our_loss(packed, kind, dict(old_logps=pack(inputs["old_logps"]), **by_sequence, **boundaries), chunk_size=8)
    expected |= {name: pack(expected[name]) for name in ("logps", "entropy", "d_hidden")}
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-13)


def test_every_kind_of_head_is_the_same():
    linear = nn.Linear(40, 50, device=DEVICE, dtype=torch.float64)
    expected = linear(EXACT.hidden).log_softmax(-1).gather(-1, EXACT.ids[..., None])[..., 0]
    for head in (linear, Head(linear.weight, bias=linear.bias)):
        torch.testing.assert_close(token_stats(EXACT.hidden, head, EXACT.ids).logps, expected)


@pytest.mark.parametrize("base_trains", [False, True], ids=["frozen base", "trained base"])
@pytest.mark.parametrize("chunk_size", [None, 8])
def test_lora_on_the_head_is_used_and_trained(backend, base_trains, chunk_size):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=["head"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, nn.ModuleDict({"head": nn.Linear(40, 50)})).to(DEVICE)
    model.head.base_layer.requires_grad_(base_trains)
    hidden = EXACT.hidden.float().requires_grad_()
    leaves = [hidden, *(each for each in model.parameters() if each.requires_grad)]
    ours = PolicyLoss("cross_entropy", backend=backend, chunk_size=chunk_size)(hidden, model.head, EXACT.ids).loss
    exact = nn.functional.cross_entropy(model.head(hidden).double().mT, EXACT.ids)
    found = torch.autograd.grad(ours, leaves)
    assert all(each.any() for each in found)
    torch.testing.assert_close(found, torch.autograd.grad(exact, leaves))


@objective("reads_extras")
def reads_extras(tokens):
    return -tokens.logps * tokens.extras["values"].reshape(len(tokens.logps), -1).sum(1)


@pytest.mark.parametrize("name", ["advantages", "rollout_weights", "temperature", "extras"])
@pytest.mark.parametrize("marks", [dict(cu_seqlens=[0, 2, 2, 3]), dict(segment_ids=[2, 0, 1])], ids=str)
def test_as_many_sequences_as_tokens(name, marks):
    values = torch.tensor([1.0, 2.0, 4.0], device=DEVICE)

    def call(values, **marks):
        marks = {name: torch.tensor(each, device=DEVICE) for name, each in marks.items()}
        arguments = {"advantages": values.new_ones(3, 1), name: {"values": values} if name == "extras" else values}
        loss_fn = PolicyLoss(reads_extras if name == "extras" else "dapo")
        return loss_fn(EXACT.hidden[0, :3], EXACT.weight, EXACT.ids[0, :3], **arguments, **marks)

    with pytest.raises(ValueError, match=rf"{name}.*\(3, 1\) for each sequence, or \(1, 3\) for each token"):
        call(values, **marks)
    by_sequence, by_token = (
        call(values[:, None], **marks),
        call(values[None, marks.get("segment_ids", [0, 0, 2])], **marks),
    )
    torch.testing.assert_close((by_sequence.loss, by_sequence.logps), (by_token.loss, by_token.logps))
    # Where both readings agree, nothing is refused.
    assert call(values, cu_seqlens=[0, 1, 2, 3]).loss == call(values[None], cu_seqlens=[0, 1, 2, 3]).loss


@pytest.mark.parametrize("ids_shape", [(40,), (1, 40)], ids=str)
@pytest.mark.parametrize("shape", [(40, 3), (1, 40, 3), (40, 1), (40, 2, 2), (40, 40)], ids=str)
def test_packed_extras_with_a_vector_for_each_token(ids_shape, shape):
    case = EXACT.but(hidden=EXACT.hidden.view(*ids_shape, -1), ids=EXACT.ids.view(ids_shape), mask=EXACT.mask.flatten())
    values = case.noise(1, shape).double()
    found = our_loss(case, reads_extras, dict(extras={"values": values}, cu_seqlens=[0, 9, 40]), chunk_size=7)
    torch.testing.assert_close(found, our_loss(case, "reinforce", dict(advantages=values.view(40, -1).sum(1))))
