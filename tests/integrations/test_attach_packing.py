"""Packed batches under `attach`, against each sequence alone."""

from functools import partial
from itertools import accumulate

import pytest
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

from fused_head import PolicyLoss, attach, token_stats
from fused_head.inputs.model_inputs import find_starts, scored_tokens

from .models import SIZES, batch, dense_logps, gradient_error, gradients, sharpened, tiny

ONE_ROW, TWO_ROWS = [[4, 2, 3]], [[4, 5], [1, 6, 2]]


def marks(rows):
    """Each way of marking sequences of these lengths."""
    lengths = [length for row in rows for length in row]
    positions = torch.cat([torch.arange(length) for length in lengths]).view(len(rows), -1)
    indices = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).view(len(rows), -1)
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    visible = (indices[:, None, :, None] == indices[:, None, None, :]).tril()
    varlen = dict(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=max(lengths), max_length_k=max(lengths))
    return {
        "positions": dict(position_ids=positions),
        "positions and a mask of ones": dict(position_ids=positions, attention_mask=torch.ones_like(positions)),
        "cu_seq_lens": varlen,
        "seq_idx": dict(seq_idx=indices.int()),
        "the flattening collator's": dict(position_ids=positions, seq_idx=indices.int(), **varlen),
        "boolean blocks": dict(position_ids=positions, attention_mask=visible),
        "additive blocks": dict(position_ids=positions, attention_mask=torch.where(visible, 0, torch.finfo().min)),
        "blocks alone": dict(attention_mask=visible),
    }


def check(model, rows, inputs, alone=lambda _: {}, **options):
    """Every sequence has an advantage of its own and weighs the same, so a missed boundary shows."""
    ids, lengths = batch(count=len(rows), length=sum(rows[0]))["input_ids"], [each for row in rows for each in row]
    advantages = torch.linspace(-1, 2, len(lengths))
    pieces = [piece[None] for piece in ids.flatten().split(lengths)]
    logps = [dense_logps(model, each, input_ids=each, **alone(place))[0] for place, each in enumerate(pieces)]
    loss = -torch.stack([each.mean() * a for each, a in zip(logps, advantages, strict=True) if each.numel()]).mean()
    exact = gradients(model, loss)
    head_fn = partial(PolicyLoss("reinforce", normalizer="sequence_mean"), advantages=advantages[:, None], **options)
    out, _ = attach(model)(ids, labels=ids, **inputs, head_fn=head_fn)
    torch.testing.assert_close(out.logps[out.logps != 0], torch.cat(logps, 1)[0].float(), rtol=0, atol=2e-5)
    assert gradient_error(gradients(model, out.loss), exact) < 5e-6


@pytest.mark.parametrize("rows", [ONE_ROW, [[1, 1, 4, 1, 2, 1]], TWO_ROWS], ids=str)
@pytest.mark.parametrize("form", marks(ONE_ROW))
def test_each_form_gives_each_sequence_alone(form, rows):
    check(tiny(), rows, marks(rows)[form])


@pytest.mark.parametrize("labels", ["labels", "shift_labels"])
@pytest.mark.parametrize("form", [None, *marks(ONE_ROW)])
def test_scored_tokens_are_those_that_head_fn_gets(form, labels):
    given = batch(count=2)
    inputs = {"input_ids": given["input_ids"], labels: given["labels"], **marks(TWO_ROWS).get(form, {})}
    named, _ = attach(tiny())(**inputs, head_fn=lambda *_, **named: named)
    mask, segment_ids = scored_tokens(inputs)
    assert torch.equal(mask, named["mask"]) and (segment_ids is None) == (form is None)
    assert form is None or torch.equal(segment_ids, named["segment_ids"])


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        (torch.ones(2, 3), "dict of the model's arguments"),
        (dict(input_ids=torch.ones(2, 3)), "pass labels="),
        (dict(labels=[[1, 2]]), "labels must be a tensor"),
        (dict(shift_labels=torch.ones(3)), r"shift_labels has shape \(3,\)"),
        (dict(input_ids=torch.ones(1, 9), labels=torch.ones(1, 8), **marks(ONE_ROW)["positions"]), "a label for each"),
    ],
)
def test_scored_tokens_names_what_is_wrong(inputs, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        scored_tokens(inputs)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "qwen3_moe"])
def test_other_families(family):
    check(tiny(family), ONE_ROW, marks(ONE_ROW)["positions"])


def test_a_mask_for_each_type_of_layer():
    inputs = marks(ONE_ROW)["boolean blocks"]
    check(tiny("qwen3"), ONE_ROW, inputs | dict(attention_mask={"full_attention": inputs["attention_mask"]}))


def test_a_block_mask_of_flex_attention():
    visible = marks(TWO_ROWS)["blocks alone"]["attention_mask"]
    mask = create_block_mask(lambda row, head, query, key: visible[row, head, query, key], 2, 1, 9, 9, device="cpu")
    starts = find_starts(dict(attention_mask=mask, labels=torch.zeros(2, 9)))
    assert torch.equal(starts, marks(TWO_ROWS)["positions"]["position_ids"] == 0)


def test_several_rows_keep_their_shape():
    ids = batch(count=2)["input_ids"]
    stats, _ = attach(tiny())(ids, labels=ids, **marks(TWO_ROWS)["positions"], head_fn=token_stats)
    assert stats.logps.shape == (2, 8)


def test_attention_that_reads_only_cu_seq_lens():
    def attention(module, query, key, value, _mask, cu_seq_lens_q=None, **_):
        rows, _, length, _ = query.shape
        bounds = torch.arange(rows + 1) * length if cu_seq_lens_q is None else cu_seq_lens_q
        parts = (each.transpose(0, 1).flatten(1, 2).split(bounds.diff().tolist(), 1) for each in (query, key, value))
        found = [
            scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in zip(*parts, strict=True)
        ]
        return torch.cat(found, 1).transpose(0, 1).unflatten(0, (rows, length)), None

    transformers.AttentionInterface.register("like_flash", attention)
    model = tiny()
    model.config._attn_implementation = "like_flash"
    check(model, TWO_ROWS, marks(TWO_ROWS)["positions"])


@pytest.mark.parametrize("axes", [3, 4])
def test_qwen3_vl_with_an_image(axes):
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1], mrope_interleaved=True)
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, patch_size=2, out_hidden_size=32)
    config = transformers.Qwen3VLConfig(
        text_config=SIZES | dict(head_dim=8, rope_parameters=rope),
        vision_config=vision | dict(deepstack_visual_indexes=[], num_position_embeddings=16),
    )
    model = sharpened(transformers.Qwen3VLForConditionalGeneration(config))
    # A token, the positions of a 2 x 2 image, and a token; then plain text.
    image = torch.tensor([[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]])[:, None]
    own = [image, torch.arange(3).expand(3, 1, 3)]
    positions = torch.cat([marks([[6, 3]])["positions"]["position_ids"][None], torch.cat(own, -1)])[-axes:]
    check(model, [[6, 3]], dict(position_ids=positions), lambda place: dict(position_ids=own[place]))


@pytest.mark.parametrize(
    ("options", "form"),
    [
        (dict(cu_seqlens=[0, 4, 6, 9]), None),
        (dict(cu_seqlens=[0, 4, 6, 9]), "positions"),
        (dict(cu_seqlens=torch.tensor([0, 3, 5, 8])), "positions"),
        (dict(segment_ids=torch.tensor([[0, 0, 0, 0, 1, 1, 2, 2]])), "positions"),
    ],
    ids=["of the input", "of the input, with positions", "shifted", "segment_ids"],
)
def test_boundaries_given_to_head_fn(options, form):
    check(tiny(), ONE_ROW, marks(ONE_ROW).get(form, {}), **options)


@pytest.mark.parametrize("mask", ["2-D", "4-D", "4-D, attending to itself"])
def test_padding_starts_no_sequence(mask):
    ids, live = batch(count=2)["input_ids"], torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0, 0]])
    positions = (live.cumsum(1) - 1).masked_fill(live == 0, 0)
    given = live if mask == "2-D" else (live[:, None, None] * torch.ones(9, 9)).tril().bool()
    given = given | torch.eye(9, dtype=torch.bool) if "itself" in mask else given
    inputs = dict(attention_mask=given, position_ids=positions, labels=ids.masked_fill(positions == 0, -100))
    assert attach(tiny())(ids, **inputs, head_fn=lambda *_, **named: set(named))[0] == {"mask"}


def padded(rows, zero_positions):
    """In each row's string, a digit is a sequence of that length, m a wholly masked one, and p padding."""
    lengths = [[int(part) if part.isdigit() else 3 for part in row] for row in rows]
    kinds = [
        part
        for row, sizes in zip(rows, lengths, strict=True)
        for part, size in zip(row, sizes, strict=True)
        for _ in range(size)
    ]
    is_pad, is_masked = (torch.tensor([kind == code for kind in kinds]).view(len(rows), -1) for code in "pm")
    ids = batch(count=len(rows), length=sum(lengths[0]))["input_ids"].masked_fill(is_pad, 0)
    positions = marks(lengths)["positions"]["position_ids"].masked_fill(is_pad & zero_positions, 0)
    inputs = dict(input_ids=ids, labels=ids.masked_fill(is_pad | is_masked, -100), position_ids=positions)
    pieces = ids.flatten().split([size for sizes in lengths for size in sizes])
    return inputs, list(zip("".join(rows), pieces, strict=True))


@pytest.mark.parametrize("shift", [False, True], ids=["labels", "shift_labels"])
@pytest.mark.parametrize("zero_positions", [False, True])
@pytest.mark.parametrize("rows", [["42p"], ["p4m"], ["m42p"], ["4mp", "25p"], ["4p2", "ppp", "54"]], ids=str)
def test_padding_needs_no_advantage(rows, zero_positions, shift):
    model, (inputs, pieces) = attach(tiny()), padded(rows, zero_positions)
    real = [(kind, ids[None]) for kind, ids in pieces if kind != "p"]
    advantages = torch.linspace(-1, 2, len(real))
    sums = [dense_logps(model, ids, input_ids=ids)[0].sum() * (kind != "m") for kind, ids in real]
    exact = gradients(model, -torch.stack(sums) @ advantages.double())
    if shift:
        labels = inputs.pop("labels").masked_fill(inputs["position_ids"] == 0, -100)
        inputs["shift_labels"] = labels.roll(-1, 1)
    out, _ = model(**inputs, head_fn=partial(PolicyLoss("reinforce", normalizer="sum"), advantages=advantages))
    assert gradient_error(gradients(model, out.loss), exact) < 5e-6


def test_padding_may_have_advantages():
    model, (inputs, _) = attach(tiny()), padded(["4p", "25"], False)
    loss_fn = PolicyLoss("reinforce", normalizer="sum")
    without, given = (
        gradients(model, model(**inputs, head_fn=partial(loss_fn, advantages=torch.tensor(values)))[0].loss)
        for values in ([1.0, -2, 3], [1.0, 9, -2, 3])
    )
    assert gradient_error(given, without) < 5e-6


@pytest.mark.parametrize(("rows", "count"), [(["42p"], 1), (["4p", "4p"], 3), (["m4m"], 2)], ids=str)
def test_too_few_advantages_are_refused_where_the_padding_is_unclear(rows, count):
    with pytest.raises(ValueError, match=f"advantages has {count} entries.*Give one for each sequence"):
        attach(tiny())(**padded(rows, False)[0], head_fn=partial(PolicyLoss(), advantages=torch.ones(count)))


def test_trl_s_collator_with_pad_to_multiple_of():
    collator = pytest.importorskip("trl.trainer.sft_trainer").DataCollatorForLanguageModeling
    model, pieces = attach(tiny()), batch(count=1)["input_ids"][0].split([4, 2, 3])
    inputs = collator(0, padding_free=True, pad_to_multiple_of=16)([{"input_ids": ids.tolist()} for ids in pieces])
    advantages = torch.tensor([1.0, -2, 3])
    means = [dense_logps(model, ids[None], input_ids=ids[None])[0].mean() for ids in pieces]
    exact = gradients(model, -torch.stack(means) @ advantages.double() / 3)
    out, _ = model(**inputs, head_fn=partial(PolicyLoss("grpo"), advantages=advantages))
    assert inputs["input_ids"].shape == (1, 16) and gradient_error(gradients(model, out.loss), exact) < 5e-6


def bamba(dtype):
    sizes = dict(mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8, mamba_chunk_size=16, num_hidden_layers=2)
    sizes |= dict(use_cache=False)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("bamba", **SIZES | sizes, initializer_range=0.2)
    return sharpened(transformers.AutoModelForCausalLM.from_config(config)).to(dtype)


def scan(hidden_states, seq_idx=None, **_):
    """A decaying sum that stops at `seq_idx`. Like Mamba-2's kernels, it adds up the decays over chunks of 16."""
    rows, length, _ = hidden_states.shape
    seq_idx = torch.zeros(rows, length) if seq_idx is None else seq_idx
    same_sequence = (seq_idx[:, :, None] == seq_idx[:, None]).tril()
    decays = torch.nn.functional.softplus(hidden_states[..., 0].float())
    sums = torch.cat([chunk.cumsum(1) for chunk in decays.split(16, 1)], 1)
    weights = (sums[:, None] - sums[:, :, None]).clamp(max=0).exp() * same_sequence
    return (weights @ hidden_states.float()).to(hidden_states.dtype)


def test_a_scan_that_only_rounds_with_its_neighbours_is_accepted():
    model = bamba(torch.float32)
    for layer in model.model.layers:
        layer.mamba.forward = scan
    check(model, ONE_ROW, marks(ONE_ROW)["the flattening collator's"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_scan_that_ignores_seq_idx_is_refused(dtype):
    model, ids = bamba(dtype), batch(count=1)["input_ids"]
    for layer in model.model.layers:
        layer.mamba.forward = lambda hidden_states, **_: scan(hidden_states)
    with pytest.raises(ValueError, match="carries one sequence into the next"):
        attach(model)(ids, labels=ids, **marks(ONE_ROW)["the flattening collator's"], head_fn=token_stats)


def test_a_jump_in_the_positions_masks_nothing():
    ids, positions = batch(count=1)["input_ids"], torch.tensor([[0, 1, 2, 3, 20, 21, 22, 23, 24]])
    head_fn = partial(PolicyLoss("gspo"), advantages=torch.ones(1))
    out, _ = attach(tiny())(ids, shift_labels=ids, position_ids=positions, head_fn=head_fn)
    assert (out.metrics["num_tokens"], out.metrics["num_segments"]) == (9, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["mpt", "recurrent_gemma"])
def test_a_family_that_mixes_sequences_is_refused(family, dtype):
    model, ids = attach(tiny(family).to(dtype)), batch(count=1)["input_ids"]
    with pytest.raises(ValueError, match=r"cannot keep these packed sequences apart: .*padded row"):
        model(ids, labels=ids, **marks(ONE_ROW)["positions"], head_fn=token_stats)
    model(ids, labels=ids, position_ids=torch.arange(9)[None], head_fn=token_stats)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        (dict(use_cache=True), "leave out use_cache"),
        *(({name: transformers.DynamicCache()}, "With a cache") for name in ("cache", "past_key_values", "new_name")),
        (dict(attention_mask=(torch.arange(9) < 8)[None]), "2-D attention_mask"),
        (dict(attention_mask=torch.ones(1, 1, 9, 9).tril().bool()), "attention_mask and position_ids disagree"),
        (dict(cu_seq_lens_q=torch.tensor([0, 5, 9])), "disagree on whether a sequence starts at token 4"),
        (dict(cu_seq_lens_q=torch.tensor([0, 4, 6])), "rise from 0 to the 9 tokens"),
    ],
)
def test_marks_that_would_mix_sequences_are_refused(inputs, reason):
    ids = batch(count=1)["input_ids"]
    with pytest.raises(ValueError, match=reason):
        attach(tiny())(ids, labels=ids, **marks(ONE_ROW)["positions"], **inputs, head_fn=token_stats)
