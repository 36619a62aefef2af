"""`accelerate_model` against the model's own loss, in single calls and through transformers' `Trainer`."""

import copy
import pickle
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
import transformers

from fused_head import accelerate_model, attach, detach, token_stats

from .models import SIZES, batch, gradient_error, gradients, sharpened, tiny
from .trainer_runs import SEVERAL_CHUNKS, examples, losses_of, record_positions, trainer_of


def accelerated(model, **options):
    return accelerate_model(copy.deepcopy(model), engine_options=SEVERAL_CHUNKS, **options)


def assert_same(ours, found, stock, expected):
    torch.testing.assert_close(found, expected.float())
    assert gradient_error(gradients(ours, found), gradients(stock, expected)) < 5e-6


def assert_same_call(ours, stock, **inputs):
    found, expected = ours(**inputs), stock(**inputs)
    assert type(found) is type(expected) and found.logits is None
    assert list(found) == [name for name in expected if name != "logits"]
    assert_same(ours, found.loss, stock, expected.loss)


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "phi", "mixtral"])
@pytest.mark.parametrize("count", [None, torch.tensor(40)], ids=["mean", "num_items_in_batch"])
def test_it_gives_the_models_own_loss(family, count):
    stock = tiny(family, router_aux_loss_coef=0.3).train()
    assert_same_call(accelerated(stock), stock, **batch(), num_items_in_batch=count)


def test_the_keywords_of_the_models_own_loss():
    stock, inputs = tiny("mixtral", output_router_logits=False).train(), batch()
    ours = accelerated(stock)
    assert_same_call(ours, stock, **inputs, shift_labels=inputs["labels"].flip(1), num_items_in_batch=7)
    assert_same_call(ours, stock, **inputs | dict(labels=inputs["labels"].clamp(min=5)), ignore_index=5)
    ours.router_aux_loss_coef = stock.router_aux_loss_coef = 0.5
    assert_same_call(ours, stock, **inputs, output_router_logits=True)
    loss, *rest = ours(inputs["input_ids"], labels=inputs["labels"], return_dict=False, use_cache=False)
    assert not rest
    assert_same(ours, loss, stock, stock(inputs["input_ids"], labels=inputs["labels"]).loss)
    with pytest.raises(ValueError, match="leave out logits_to_keep"):
        ours(**inputs, logits_to_keep=4)


@pytest.mark.parametrize("training", [False, True])
def test_a_replica_of_data_parallel_is_refused(training):
    # `nn.DataParallel` makes its replicas so, but only with several GPUs.
    replica = accelerated(tiny().train(training))._replicate_for_data_parallel()
    with pytest.raises(RuntimeError, match=r"nn\.DataParallel.*torchrun"):
        replica(**batch())


def test_packed_sequences_are_scored_apart():
    stock, ids, lengths = tiny().train(), batch(count=1)["input_ids"], [4, 2, 3]
    ours, positions = accelerated(stock), torch.cat(list(map(torch.arange, lengths)))[None]
    expected = sum(stock(piece, labels=piece, num_items_in_batch=6).loss for piece in ids.split(lengths, 1))
    assert_same(ours, ours(ids, labels=ids, position_ids=positions).loss, stock, expected)


@pytest.mark.parametrize("count", [None, 40])
def test_label_smoothing_and_the_z_loss(count):
    stock, inputs = tiny("gemma2").train(), batch()
    ours = accelerated(stock, label_smoothing=0.2, z_loss_coef=0.01)
    live = inputs["labels"][:, 1:] != -100
    logits, target = stock(**inputs).logits[:, :-1][live].double(), inputs["labels"][:, 1:][live]
    total = F.cross_entropy(logits, target, label_smoothing=0.2, reduction="sum")
    total = total + 0.01 * logits.logsumexp(1).square().sum()
    assert_same(ours, ours(**inputs, num_items_in_batch=count).loss, stock, total / (count or len(target)))


@pytest.mark.parametrize("count", [None, 0, 5])
def test_a_batch_without_a_label_gives_every_weight_a_gradient_of_zero(count):
    model, inputs = accelerated(tiny().train()), batch()
    loss = model(**inputs | dict(labels=torch.full_like(inputs["labels"], -100)), num_items_in_batch=count).loss
    assert loss.isnan() if count is None else loss == 0
    found = gradients(model, loss)
    assert len(found) == len(list(model.parameters())) and not any(grad.any() for grad in found.values())


def test_any_other_call_is_as_it_was():
    stock, inputs = tiny(), batch()
    ours, expected = accelerated(stock), stock(**inputs)
    assert torch.equal(ours(**inputs).logits, expected.logits)
    assert torch.equal(*(model.generate(inputs["input_ids"][:1], max_new_tokens=3) for model in (ours, stock)))
    skipped = ours(**inputs, skip_logits=True)
    assert skipped.logits is None
    torch.testing.assert_close(skipped.loss, expected.loss)
    with pytest.raises(ValueError, match="pass labels="):
        ours(inputs["input_ids"], skip_logits=True)
    ours.train()
    assert torch.equal(ours(**inputs, skip_logits=False).logits, expected.logits)
    assert ours(inputs["input_ids"]).logits is not None
    assert ours(**inputs, head_fn=token_stats)[0].logps.shape == (3, 8)


def test_copies_and_detach():
    stock = tiny().train()
    ours = accelerate_model(accelerated(stock, label_smoothing=0.5))
    twin = copy.deepcopy(attach(ours))
    with pytest.raises(TypeError, match=r"detach\(model\)"):
        pickle.dumps(ours)
    assert pickle.loads(pickle.dumps(detach(ours)))(**batch()).logits is not None
    assert vars(ours).keys() == vars(stock).keys() and not ours._forward_hooks
    assert_same_call(twin, stock, **batch())
    assert not gradients(ours)


def test_a_wrapped_forward_still_runs_and_a_replaced_one_is_named():
    stock, calls = tiny().train(), []
    ours = accelerated(stock)
    inner = ours.forward
    ours.forward = lambda **inputs: calls.append(1) or inner(**inputs)
    assert_same_call(ours, stock, **batch())
    assert_same_call(accelerate_model(ours), stock, **batch())
    calls.clear()
    assert_same_call(ours, stock, **batch())
    assert calls == [1]
    ours.forward = MethodType(type(ours).forward, ours)
    with pytest.raises(RuntimeError, match="accelerate_model was bypassed"):
        ours(**batch())
    ours.forward = lambda **inputs: type(ours).forward(ours, **inputs) if "labels" not in inputs else dict(loss=0.0)
    with pytest.raises(RuntimeError, match="set fused_linear_cross_entropy=False"):
        accelerate_model(ours)(**batch())


def test_another_loss_is_refused():
    class Penalised(transformers.LlamaForCausalLM):
        def forward(self, labels=None, **inputs):
            output = super().forward(labels=labels, **inputs)
            if self.training and labels is not None:
                output.loss = output.loss + 1e-5 * output.logits.logsumexp(-1).square().mean()
            return output

    unshifted = transformers.BartForCausalLM(transformers.BartConfig(decoder_layers=1, decoder_ffn_dim=8, **SIZES))
    for model in (Penalised(tiny().config), unshifted):
        with pytest.raises(ValueError, match="is not the cross-entropy of the next token"):
            accelerate_model(sharpened(model)).train()(**batch())
    model = accelerated(tiny().train())
    model(**batch())
    model.loss_function = lambda logits, **_: logits.sum()
    with pytest.raises(ValueError, match="has a loss_function of its own"):
        model(**batch())


@pytest.mark.parametrize("option", [dict(label_smoothing=2), dict(z_loss_coef=-1), dict(engine_options={"chunk": 1})])
def test_a_bad_option_changes_nothing(option):
    model = tiny()
    with pytest.raises(ValueError, match=next(iter(option))):
        accelerate_model(model, **option)
    assert "forward" not in vars(model)


def train(model, folder, resume=None, **options):
    """The trainer, and how far it has moved each trained weight."""
    trainer = trainer_of(model, folder, **options)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}
    trainer.train(resume)
    return trainer, {name: model.get_parameter(name).detach() - weight for name, weight in before.items()}


def assert_same_run(found, expected):
    assert losses_of(found[0]) == pytest.approx(losses_of(expected[0]), rel=1e-5)
    # A step is read as a difference of float32 weights, which is coarser than a gradient.
    assert gradient_error(found[1], expected[1]) < 1e-4


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    torch.manual_seed(0)
    return peft.get_peft_model(model, config)


def test_the_mode_is_that_of_the_model_inside_peft():
    model = accelerated(with_lora(tiny()))
    assert model.training and model(**batch()).logits is not None
    assert model.train()(**batch()).logits is None


@pytest.mark.parametrize("kind", ["plain", "experts", "lora first", "lora last", "no loss kwargs", "unlabelled"])
def test_trainer_with_accumulation(tmp_path, kind):
    stock, options = tiny("mixtral" if kind == "experts" else "llama", router_aux_loss_coef=0.3), {}
    if kind == "no loss kwargs":
        stock.accepts_loss_kwargs = False
    if kind == "unlabelled":
        options = dict(data=examples(4, unlabelled=[1]), per_device_train_batch_size=1, gradient_checkpointing=True)
    ours = with_lora(accelerated(stock)) if kind == "lora last" else None
    stock = with_lora(stock) if "lora" in kind else stock
    ours = ours or accelerated(stock)
    positions = record_positions(ours)
    assert_same_run(train(ours, tmp_path, **options), train(stock, tmp_path, **options))
    assert positions == [4] * 4


def test_trainer_evaluates_saves_and_resumes(tmp_path):
    def metrics(prediction):
        return {"top": float(prediction.predictions.max(-1).mean())}

    model, options = tiny(), dict(keywords=dict(compute_metrics=metrics), eval_strategy="steps", eval_steps=1)
    train(accelerated(model), tmp_path, save_strategy="steps", save_steps=1, **options)
    found = train(accelerated(model), tmp_path, resume=str(tmp_path / "checkpoint-1"), **options)
    expected = train(model, tmp_path, **options)
    assert_same_run(found, expected)
    ours, stock = (trainer.evaluate() for trainer, _ in (found, expected))
    for name in ("eval_loss", "eval_top"):
        assert ours[name] == pytest.approx(stock[name], rel=1e-5)


def test_trainers_label_smoothing(tmp_path):
    model, options = tiny(), dict(gradient_accumulation_steps=1)
    with pytest.warns(match="pass label_smoothing to accelerate_model"):
        on_full_logits = train(accelerated(model), tmp_path, label_smoothing_factor=0.2, **options)
    fused = train(accelerated(model, label_smoothing=0.2), tmp_path, **options)
    expected = train(model, tmp_path, label_smoothing_factor=0.2, **options)
    assert_same_run(on_full_logits, expected)
    assert_same_run(fused, expected)
