"""Whatever is hooked, wrapped or patched, `head_fn` runs on the model's own logits or the call raises."""

import copy
import io
from types import MethodType

import pytest
import torch
from torch import nn

from fused_head import Head, attach, detach, token_stats

from .models import batch, dense_logps, tiny
from .test_attach import after_head, check


def used(family="granite"):
    model = attach(tiny(family))
    model(**batch(), head_fn=token_stats)
    return model


def zero_bias(model):
    model.extra = nn.Parameter(torch.zeros(101))
    after_head(lambda logits: logits + model.extra)(model)


def zero_adapter(model):
    model.extra = nn.Parameter(torch.zeros(101, 32))
    model.lm_head.forward = lambda hidden: hidden @ (model.lm_head.weight + model.extra).T


def nearly_linear(model):
    model.lm_head.forward = lambda hidden: 1.001 * hidden @ model.lm_head.weight.T


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.register_forward_hook(lambda *_: None),
        lambda model: model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].tanh()),
        lambda model: setattr(model.lm_head, "forward", lambda hidden: hidden @ model.lm_head.weight.T),
        lambda model: model.set_output_embeddings(nn.Linear(32, 120)),
        lambda model: setattr(model, "lm_head", nn.Sequential(nn.Tanh(), model.lm_head)),
        after_head(lambda logits: logits * 2),
        after_head(lambda logits: logits.mul_(2)),
        lambda model: setattr(model.config, "logits_scaling", 5.0),
        after_head(lambda logits: logits[..., :90]),
        after_head(lambda logits: logits + torch.eye(101)[7]),
        zero_bias,
        zero_adapter,
        nearly_linear,
    ],
    ids=lambda _: "",
)
def test_a_later_change_is_honoured(change):
    model = used()
    change(model)
    check(model)


def test_a_hook_sees_the_batch_s_logits():
    model, seen = used(), []
    model.lm_head.register_forward_hook(lambda *arguments: seen.append(arguments[-1].amax(-1).detach()))
    check(model)
    assert seen[0].shape == (3, 9) and torch.equal(*seen)


def test_a_backward_hook_on_the_head_is_refused():
    model = used()
    model.lm_head.register_full_backward_pre_hook(lambda *_: None)
    with pytest.raises(ValueError, match="backward hook"):
        model(**batch(), head_fn=token_stats)


@pytest.mark.parametrize(
    "forward",
    [
        lambda head, hidden: 30 * (hidden @ head.weight.T / 30).tanh(),
        lambda head, hidden: hidden @ head.weight.detach().T,
        lambda head, hidden: hidden.detach() @ head.weight.T,
        lambda head, hidden: nn.functional.linear(hidden, nn.functional.normalize(head.weight)),
    ],
    ids=["a cap", "a detached weight", "a detached input", "unit rows"],
)
def test_a_subclass_runs_its_own_forward(forward):
    model = used()
    model.lm_head = type("Subclass", (nn.Linear,), {"forward": forward})(32, 101, bias=False)
    check(model)


def score_bare(model, head=None):
    inputs = batch()
    hidden = model.get_decoder()(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state
    return token_stats(hidden[:, :-1], head or model.get_output_embeddings(), inputs["labels"][:, 1:]).logps


@pytest.mark.parametrize("hook", ["register_full_backward_hook", "register_full_backward_pre_hook"])
@pytest.mark.parametrize("where", ["lm_head", "lm_head.base_layer", "lm_head.lora_B.default", "saved copy"])
def test_a_backward_hook_on_a_bare_head_is_refused(hook, where):
    model = tiny()
    if where != "lm_head":
        peft = pytest.importorskip("peft")
        on_head = dict(modules_to_save=["lm_head"]) if where == "saved copy" else dict(target_modules=["lm_head"])
        peft.get_peft_model(model, peft.LoraConfig(**dict(target_modules=["q_proj"]) | on_head))
    module = model.get_submodule(where.replace("saved copy", "lm_head.modules_to_save.default"))
    getattr(module, hook)(lambda *_: None)
    with pytest.raises(ValueError, match="hook"):
        score_bare(model)
    with pytest.raises(ValueError, match="hook"):
        attach(model)(**batch(), head_fn=token_stats)
    with torch.no_grad():
        torch.testing.assert_close(score_bare(model), dense_logps(model, **batch())[0].float())


def with_lora(model):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))
    return model


def resized(model):
    model.set_output_embeddings(nn.Linear(32, 120))
    return model


@pytest.mark.parametrize("then", [lambda model: model, copy.deepcopy, with_lora, resized])
@pytest.mark.parametrize("called", [True, False])
@pytest.mark.parametrize(("family", "setting"), [("granite", "logits?_scal"), ("gemma2", "softcap")])
def test_the_bare_head_of_a_model_with_a_scale_or_a_cap_is_refused(family, setting, called, then):
    model = then(used(family) if called else attach(tiny(family)))
    with pytest.raises(
        ValueError, match=rf"changes its logits after the head \(.*{setting}.*Call the model with head_fn"
    ):
        score_bare(model)
    assert score_bare(detach(model)).isfinite().all()


def test_a_head_that_is_the_whole_map_may_be_passed():
    plain, scaled = used("llama"), used("granite")
    torch.testing.assert_close(score_bare(plain), dense_logps(plain, **batch())[0].float())
    head = Head(scaled.lm_head.weight, logit_scale=1 / 3)
    torch.testing.assert_close(score_bare(scaled, head), dense_logps(scaled, **batch())[0].float())


def test_a_patch_of_the_class_takes_effect(monkeypatch):
    model = used()
    monkeypatch.setattr(nn.Linear, "forward", lambda self, hidden: (hidden @ self.weight.T).tanh())
    check(model)


@pytest.mark.parametrize("attach_first", [True, False])
def test_accelerate_wraps_and_unwraps(attach_first):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        model = accelerator.prepare(used()) if attach_first else attach(accelerator.prepare(tiny("granite")))
        assert model(**batch(), head_fn=lambda *_, **__: torch.is_autocast_enabled("cpu"))[0]
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    check(model)
    check(attach(model))
    assert vars(detach(model)).keys() == vars(tiny("granite")).keys() | {"_is_accelerate_prepared"}


@pytest.mark.parametrize("keywords", ["passed on", "dropped"])
@pytest.mark.parametrize("lora", [False, True])
def test_a_replaced_forward(keywords, lora):
    def forward(self, input_ids, attention_mask=None, **others):
        return type(self).forward(self, input_ids, attention_mask, **others if keywords == "passed on" else {})

    model = base = used()
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
        model = attach(model) if keywords == "dropped" else model
    base.forward = MethodType(forward, base)
    with pytest.raises(RuntimeError, match=r"replaced after attach; call attach\(model\) again"):
        model(**batch(), head_fn=token_stats)
    check(attach(model))
    detach(model)
    assert base.forward.__func__ is forward and not base._forward_hooks and not model._forward_hooks


def test_a_wrapped_forward():
    model = used()
    inner, loss = model.forward, model(**batch()).loss
    model.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    check(model)
    check(attach(model))
    assert detach(model)(**batch()).loss == loss
    with pytest.raises(ValueError, match="not attached"):
        detach(model)
    check(attach(model))


def test_pickling_names_detach():
    model = copy.deepcopy(used())
    with pytest.raises(TypeError, match=r"state_dict, or call detach\(model\)"):
        torch.save(model, io.BytesIO())
    torch.save(detach(model), io.BytesIO())


def test_an_ia3_head_is_named():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny(), peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[]))
    with pytest.raises(ValueError, match=r"other than plain LoRA \(peft.tuners.ia3.*out of target_modules"):
        attach(model)(**batch(), head_fn=token_stats)


def test_a_hook_inside_a_lora_head_is_refused():
    peft = pytest.importorskip("peft")
    model = attach(peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["lm_head"])))
    model.get_output_embeddings().base_layer.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"layers are hooked.*modules_to_save"):
        model(**batch(), head_fn=token_stats)


def test_an_int8_head_is_named():
    class Int8(nn.Linear):
        def forward(self, hidden):
            return torch.einsum("bth,vh->btv", hidden, self.weight.float())

    model = tiny()
    model.lm_head = Int8(32, 101)
    model.lm_head.weight = nn.Parameter(torch.ones(101, 32, dtype=torch.int8), requires_grad=False)
    with pytest.raises(ValueError, match=r"quantised.*leave the head out"):
        attach(model)(**batch(), head_fn=token_stats)


def test_a_torchao_head_is_named():
    quantization, model = pytest.importorskip("torchao.quantization"), tiny()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), filter_fn=lambda _, name: name == "lm_head")
    with pytest.raises(ValueError, match=r"quantised \(torchao.*filter_fn"):
        attach(model)(**batch(), head_fn=token_stats)
    for head in (model.lm_head, model.lm_head.weight, Head(model.lm_head.weight)):
        with pytest.raises(TypeError, match=r"quantised \(torchao.*filter_fn"):
            token_stats(torch.randn(2, 32), head, torch.tensor([1, 2]))


@pytest.mark.parametrize("head", [{}, dict(target_modules=["lm_head"]), dict(modules_to_save=["lm_head"])], ids=str)
def test_adapter_names(head):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **{"target_modules": ["q_proj"]} | head)
    model = attach(peft.get_peft_model(tiny(), config)).eval()
    inputs = batch() | dict(adapter_names=["default", "__base__", "default"])
    if head:
        with pytest.raises(ValueError, match=r"adapter_names gives each row a head.*set_adapter"):
            model(**inputs, head_fn=token_stats)
    else:
        check(model, inputs)
