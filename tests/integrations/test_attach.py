"""`attach` against each model's own logits."""

import copy
import inspect
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from packaging.version import Version
from torch import nn

from fused_head import PolicyLoss, attach, detach, token_stats

from ..cases import DEVICE
from .models import FAMILIES, SIZES, batch, dense_logps, gradient_error, gradients, sharpened, tiny


def check(model, inputs=None, head_fn=token_stats):
    inputs = inputs or batch()
    grad_outputs = torch.randn(inputs["labels"][:, 1:].shape, generator=torch.Generator().manual_seed(1))
    expected, output = dense_logps(model, **inputs)
    exact = gradients(model, (expected * grad_outputs).sum() + output.get("aux_loss", 0))
    stats, rest = model(**inputs, head_fn=head_fn)
    assert rest.logits is None and rest.keys() == output.keys() - {"logits"}
    torch.testing.assert_close(stats.logps, expected.float(), rtol=0, atol=2e-5)
    assert gradient_error(gradients(model, (stats.logps * grad_outputs).sum() + rest.get("aux_loss", 0)), exact) < 5e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family):
    model = tiny(family)
    before = model(**batch()).loss
    check(attach(model))
    assert model(**batch()).loss == before


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "granite", "phi"], ids=["tied", "capped", "scaled", "biased"])
def test_a_loss_on_each_back_end_and_device(backend, family):
    inputs = {name: each.to(DEVICE) for name, each in batch().items()}
    advantages = torch.tensor([1.0, 0.0, -0.5], device=DEVICE)

    def dense(dtype):
        model = tiny(family).to(DEVICE, dtype)
        return gradients(model, -(advantages[:, None] * dense_logps(model, **inputs)[0]).sum())

    model = attach(tiny(family).to(DEVICE))
    loss_fn = PolicyLoss("reinforce", normalizer="sum", backend=backend, chunk_size=4)
    found = gradients(model, model(**inputs, head_fn=partial(loss_fn, advantages=advantages))[0].loss)
    exact = dense(torch.float64)
    own = max(gradient_error(dense(torch.float32), exact), 4 * torch.finfo(torch.float32).eps)
    assert gradient_error(found, exact) < 4 * own


def test_a_vision_language_model():
    vision = dict(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision),
        text_config=transformers.LlamaConfig(**SIZES),
        image_token_index=100,
    )
    inputs = batch() | dict(pixel_values=torch.randn(3, 3, 8, 8))
    inputs["input_ids"][:, :4], inputs["labels"][:, :4] = 100, -100
    check(attach(sharpened(transformers.LlavaForConditionalGeneration(config))), inputs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = attach(tiny("gemma2").train())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert model.training
    check(model, batch() | dict(use_cache=False))


@pytest.mark.parametrize("order", ["attach first", "peft first"])
@pytest.mark.parametrize(
    "head", [dict(target_modules=["q_proj", "lm_head"]), dict(modules_to_save=["lm_head"])], ids=str
)
def test_peft(order, head):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **{"target_modules": ["q_proj"]} | head)
    base = tiny("granite")
    model = (
        peft.get_peft_model(attach(base), config)
        if order == "attach first"
        else attach(peft.get_peft_model(base, config))
    )
    check(model)
    assert any("lm_head" in name for name in gradients(model))
    with model.disable_adapter(), torch.no_grad():
        found, expected = model(**batch(), head_fn=token_stats)[0].logps, dense_logps(tiny("granite"), **batch())[0]
    torch.testing.assert_close(found, expected.float())


@pytest.mark.parametrize(
    ("tied", "kind", "options"),
    [
        (True, "LoraConfig", dict(target_modules=["q_proj"], trainable_token_indices=[5, 60])),
        (False, "LoraConfig", dict(target_modules=["q_proj"], trainable_token_indices={"lm_head": [5, 60]})),
        (True, "TrainableTokensConfig", dict(token_indices=[5, 60])),
    ],
    ids=["tied", "on the head", "alone"],
)
def test_trainable_tokens(tied, kind, options):
    peft = pytest.importorskip("peft")
    # Earlier releases leave out the head's bias, and `attach` then refuses the model.
    family = "phi" if Version(peft.__version__) >= Version("0.22") else "llama"
    model = peft.get_peft_model(tiny(family, tie_word_embeddings=tied), getattr(peft, kind)(**options))
    for name, rows in model.named_parameters():
        if "trainable_tokens_delta" in name:
            nn.init.normal_(rows)
    check(attach(model))
    assert any("trainable_tokens_delta" in name for name in gradients(model))
    with model.disable_adapter(), torch.no_grad():
        found, expected = model(**batch(), head_fn=token_stats)[0].logps, dense_logps(model, **batch())[0]
    torch.testing.assert_close(found, expected.float())


def test_lora_on_the_head_under_device_map():
    accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("granite"), config)
    head = model.get_output_embeddings()
    for layer in (head.base_layer, head.lora_A["default"], head.lora_B["default"]):
        accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.AlignDevicesHook("cpu"))
    check(attach(model))
    head.base_layer._old_forward = lambda hidden: 2 * hidden @ head.base_layer.weight.T
    with pytest.raises(ValueError, match="layers are hooked"):
        model(**batch(), head_fn=token_stats)
    offloaded = accelerate.cpu_offload(peft.get_peft_model(tiny(), config), torch.device("cpu"))
    with pytest.raises(ValueError, match="device_map offloads its weight; map the head to a GPU"):
        attach(offloaded)(**batch(), head_fn=token_stats)


def test_a_padded_head_with_a_bias_and_lora():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny("phi"), peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    model.get_output_embeddings().register_forward_hook(lambda *arguments: arguments[-1][..., :90])
    check(attach(model.requires_grad_()))


def test_a_bf16_head_with_a_float32_output():
    model = attach(tiny("ergo").bfloat16())
    expected = dense_logps(model, **batch())[0]
    exact = gradients(model, expected.sum())
    stats, _ = model(**batch(), head_fn=token_stats)
    torch.testing.assert_close(stats.logps, expected.float())
    assert gradient_error(gradients(model, stats.logps.sum()), exact) < 2 * torch.finfo(torch.bfloat16).eps


def test_the_manual_s_aux_loss_gives_the_model_s_own_loss():
    model = attach(tiny("mixtral", router_aux_loss_coef=0.3))
    exact = gradients(model, model(**batch()).loss)
    out, rest = model(**batch(), head_fn=PolicyLoss("cross_entropy"))
    loss = out.loss + model.config.router_aux_loss_coef * rest.aux_loss
    assert gradient_error(gradients(model, loss), exact) < 5e-6


def test_an_encoder_decoder_model_is_named():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    with pytest.raises(TypeError, match=r"is an encoder-decoder model.*use accelerate_model"):
        attach(transformers.T5ForConditionalGeneration(config))


def test_a_copy_scores_with_its_own_weights():
    model = attach(tiny("cohere"))
    reference = copy.deepcopy(model)
    nn.init.zeros_(model.lm_head.weight)
    check(reference)
    assert "forward" not in vars(detach(reference)) and "forward" in vars(model)


def test_a_mask_given_to_head_fn_holds_beside_the_labels():
    model, inputs, own = attach(tiny()), batch(), torch.arange(8).expand(3, 8) % 3 > 0
    expected = dense_logps(model, **inputs)[0] * own
    exact = gradients(model, expected.sum())
    stats, _ = model(**inputs, head_fn=partial(token_stats, mask=own.long()))
    torch.testing.assert_close(stats.logps, expected.float())
    assert gradient_error(gradients(model, stats.logps.sum()), exact) < 5e-6
    with pytest.raises(ValueError, match=r"mask\[:, 1:\]"):
        model(**inputs, head_fn=partial(token_stats, mask=inputs["attention_mask"]))
    with pytest.raises(ValueError, match="other than 0 and 1"):
        model(**inputs, head_fn=partial(token_stats, mask=own / 2))


def test_a_model_on_the_meta_device():
    loaded = tiny("gptj")
    model = attach(copy.deepcopy(loaded).to("meta"))
    model.to_empty(device="cpu").load_state_dict(loaded.state_dict())
    for ours, theirs in zip(model.buffers(), loaded.buffers(), strict=True):
        ours.copy_(theirs)
    check(model)


@pytest.mark.parametrize("masked", [False, True])
def test_a_model_that_cannot_run_yet_is_verified_by_its_first_call(masked):
    def flash_attention(*_):
        raise RuntimeError("FlashAttention only supports fp16 and bf16")

    model = tiny("gemma2")
    if masked:
        after_head(lambda logits: logits.index_fill(-1, torch.tensor([7]), -1e30))(model)
    with model.model.layers[0].register_forward_pre_hook(flash_attention):
        attach(model)
    with pytest.raises(ValueError, match="it applies index_fill") if masked else nullcontext():
        check(model)


def test_a_first_call_under_autocast_reaches_every_weight():
    model = attach(tiny())
    with torch.autocast("cpu", torch.bfloat16):
        stats, _ = model(**batch(), head_fn=token_stats)
    assert gradients(model, stats.logps.sum()).keys() == dict(model.named_parameters()).keys()


def test_a_padding_free_batch_is_its_sequences():
    model, inputs, advantages = attach(tiny()), batch(), torch.tensor([1.0, -2.0, 0.5])
    head_fn, live = partial(PolicyLoss("gspo"), advantages=advantages), inputs["attention_mask"].bool()
    inputs["labels"] = inputs["input_ids"].masked_fill(~live, -100)
    padded = gradients(model, model(**inputs, head_fn=head_fn)[0].loss)
    flat = {name: inputs[name][live][None] for name in ("input_ids", "labels")}
    out, _ = model(**flat, position_ids=torch.arange(9).expand(3, 9)[live][None], use_cache=False, head_fn=head_fn)
    assert out.metrics["num_segments"] == 3 and gradient_error(gradients(model, out.loss), padded) < 5e-6


def test_shifted_labels_and_tuple_outputs():
    model, inputs = attach(tiny()), batch()
    expected = model(**inputs, head_fn=token_stats)[0].logps
    inputs["shift_labels"] = nn.functional.pad(inputs.pop("labels")[:, 1:], (0, 1), value=-100)
    stats, rest = model(**inputs, head_fn=token_stats, return_dict=False, use_cache=False)
    assert torch.equal(stats.logps[:, :-1], expected) and rest == ()


def test_the_model_is_otherwise_as_it_was(tmp_path):
    def observed(model, folder):
        model.save_pretrained(tmp_path / folder)
        files = {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}
        generated = model.generate(batch()["input_ids"], attention_mask=torch.ones(3, 9), max_new_tokens=4)
        return files, generated.tolist(), list(model.state_dict()), inspect.signature(model.forward)

    model = tiny("qwen2")
    before, names, random = observed(model, "before"), set(vars(model)), torch.get_rng_state()
    assert torch.equal(attach(attach(model)) and torch.get_rng_state(), random)
    assert observed(model, "after") == before
    assert set(vars(detach(model))) == names


def test_an_offloaded_head():
    accelerate = pytest.importorskip("accelerate")
    model = attach(accelerate.cpu_offload(tiny("granite"), torch.device("cpu")))
    with torch.no_grad():
        found, expected = model(**batch(), head_fn=token_stats)[0].logps, dense_logps(model, **batch())[0]
    torch.testing.assert_close(found, expected.float())


def test_a_compiled_model():
    check(torch.compile(attach(tiny("granite")), backend="aot_eager"))


def after_head(change):
    def spoil(model):
        model.lm_head.register_forward_hook(lambda *arguments: change(arguments[-1]))

    return spoil


def squashed_forward(model):
    model.lm_head.forward = lambda hidden: (hidden @ model.lm_head.weight.T).sigmoid()


def einsum_forward(model):
    model.lm_head.forward = lambda hidden: torch.einsum("bth,vh->btv", hidden, model.lm_head.weight)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (after_head(lambda logits: logits[..., 11:]), "it applies getitem"),
        (after_head(lambda logits: logits.repeat(1, 1, 2)), "it applies repeat"),
        (after_head(lambda logits: logits.index_fill(-1, torch.tensor([7]), -1e30)), "it applies index_fill"),
        (after_head(lambda logits: logits.clamp(-30, 30)), "it applies clamp"),
        (after_head(lambda logits: logits.__setitem__((0, 5), 0.0) or logits), "it applies setitem"),
        (after_head(lambda logits: logits.register_hook(lambda grad: 2 * grad) and logits), "a backward hook"),
        (squashed_forward, "it applies sigmoid"),
        (einsum_forward, "no linear map"),
    ],
    ids=["sliced in front", "widened", "masked", "clamped", "some positions", "a hook", "another forward", "einsum"],
)
def test_what_cannot_be_reproduced_is_refused(spoil, reason):
    model = tiny().train()
    spoil(model)
    with pytest.raises(ValueError, match=f"cannot reproduce the logits of LlamaForCausalLM: .*{reason}"):
        attach(model)(**batch(), head_fn=token_stats)


def test_bad_calls_leave_the_model_whole():
    model, inputs = attach(tiny()), batch()
    with pytest.raises(TypeError, match="no causal language model"):
        attach(model.model)
    with pytest.raises(ValueError, match="pass labels="):
        model(inputs["input_ids"], head_fn=token_stats)
    with pytest.raises(ValueError, match="leave out logits_to_keep"):
        model(**inputs, logits_to_keep=3, head_fn=token_stats)
    check(model)
