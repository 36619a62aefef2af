"""`accelerate_model` against the stock model, in single calls and through transformers' `Trainer`.

The chunks are so small that any full logits would warn, and a warning of ours fails a test.
"""

import copy
import pickle
from contextlib import nullcontext
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
import transformers

from fused_head import accelerate_model, attach, detach, token_stats

from .models import SIZES, batch, gradient_error, gradients, sharpened, tiny
from .trainer_runs import SEVERAL_CHUNKS, examples, losses_of, trainer_of


def accelerated(model, **options):
    return accelerate_model(copy.deepcopy(model), engine_options=SEVERAL_CHUNKS, **options)


def assert_same(ours, found, stock, expected):
    torch.testing.assert_close(found, expected.float())
    assert gradient_error(gradients(ours, found), gradients(stock, expected)) < 5e-6


def assert_same_call(ours, stock, **inputs):
    found, expected = (torch.manual_seed(0) and model(**inputs) for model in (ours, stock))
    assert type(found) is type(expected) and list(found) == list(expected)
    assert (found.logits.shape, found.logits.dtype) == (expected.logits.shape, expected.logits.dtype)
    assert_same(ours, found.loss, stock, expected.loss)


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "phi", "mixtral", "ergo", "inkling_text"])
@pytest.mark.parametrize("count", [None, torch.tensor(40)], ids=["mean", "num_items_in_batch"])
def test_it_gives_the_models_own_loss(family, count):
    stock = tiny(family, router_aux_loss_coef=0.3).train(count is None)
    assert_same_call(accelerated(stock), stock, **batch(), num_items_in_batch=count)


def test_the_keywords_of_the_models_own_loss():
    stock, inputs = tiny("mixtral", output_router_logits=False).train(), batch()
    ours = accelerated(stock)
    assert_same_call(ours, stock, **inputs, shift_labels=inputs["labels"].flip(1), num_items_in_batch=7)
    assert_same_call(ours, stock, **inputs | dict(labels=inputs["labels"].clamp(min=5)), ignore_index=5)
    assert_same_call(ours, stock, **inputs | dict(labels=inputs["labels"][:, -4:]), logits_to_keep=4)
    loss, _ = ours(inputs["input_ids"], labels=inputs["labels"], return_dict=False, use_cache=False)
    assert_same(ours, loss, stock, stock(inputs["input_ids"], labels=inputs["labels"]).loss)


class WithOwnTerms(transformers.LlamaForCausalLM):
    """Weights by token and by id, a z-loss, and a classifier's loss."""

    def __init__(self, config):
        super().__init__(config)
        self.classifier = torch.nn.Linear(config.hidden_size, 2)

    def forward(self, labels, token_weights, **inputs):
        output = super().forward(**inputs, output_hidden_states=True)
        logits, by_id = output.logits[:, :-1], torch.ones(self.config.vocab_size).index_fill(0, labels[0, -1], 9)
        losses = F.cross_entropy(logits.transpose(1, 2), labels[:, 1:], by_id, reduction="none")
        other = self.classifier(output.hidden_states[-1]).square().mean() + 1e-2 * logits.logsumexp(-1).square().mean()
        return type(output)(loss=(losses * token_weights).mean() + other, logits=output.logits)


def test_a_subclass_keeps_its_own_loss():
    stock = sharpened(WithOwnTerms(tiny().config)).train()
    assert_same_call(accelerated(stock), stock, **batch(), token_weights=torch.rand(3, 8))


def test_a_loss_function_of_the_users_own():
    stock = tiny().train()
    stock.loss_function = lambda logits, labels, **_: logits.log_softmax(-1).gather(-1, labels.abs()[..., None]).mean()
    assert_same_call(accelerated(stock), stock, **batch())


@pytest.mark.parametrize("training", [False, True])
def test_a_replica_of_data_parallel_is_refused(training):
    # `nn.DataParallel` makes its replicas so, but only with several GPUs.
    replica = accelerated(tiny().train(training))._replicate_for_data_parallel()
    with pytest.raises(RuntimeError, match=r"nn\.DataParallel.*torchrun"):
        replica(**batch())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kept", [9, 4], ids=["whole", "logits_to_keep"])
def test_packed_sequences_stay_apart_and_the_labels_say_what_is_scored(training, kept):
    stock, ids, lengths = tiny().train(training), batch(count=1)["input_ids"], [4, 2, 3]
    ours, positions = accelerated(stock), torch.cat(list(map(torch.arange, lengths)))[None]
    logits = torch.cat([stock(piece).logits for piece in ids.split(lengths, 1)], 1)[0, -kept:]
    found = ours(ids, labels=ids[:, -kept:], position_ids=positions, logits_to_keep=kept).loss
    assert_same(ours, found, stock, F.cross_entropy(logits[:-1], ids[0, 1 - kept :]))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mask", [[1, 1, 1, 1, 1, 1], [1, 1, 1, 2, 2, 0]], ids=["ones", "numbered"])
def test_with_a_mask_positions_split_nothing(training, mask):
    stock, ids = tiny().train(training), batch(count=1, length=6)["input_ids"]
    marks = dict(position_ids=torch.tensor([[0, 1, 2, 2, 2, 3]]), attention_mask=torch.tensor([mask]))
    assert_same_call(accelerated(stock), stock, input_ids=ids, labels=ids, **marks)


def test_a_model_that_mixes_packed_sequences_is_refused():
    ids, positions = batch(count=1)["input_ids"], torch.arange(9)[None] % 5
    with pytest.raises(ValueError, match="cannot keep these packed sequences apart"):
        accelerated(tiny("mpt"))(ids, labels=ids, position_ids=positions)


def test_big_bird_keeps_its_attention():
    sizes = SIZES | dict(block_size=2, num_random_blocks=1, attention_type="block_sparse")
    stock = transformers.BigBirdForCausalLM(transformers.BigBirdConfig(**sizes)).eval()
    ours, ids = accelerated(stock), batch(count=1, length=32)["input_ids"]
    assert_same_call(ours, stock, input_ids=ids, labels=ids, position_ids=torch.arange(32)[None])
    assert detach(ours).bert.attention_type == "block_sparse"


@pytest.mark.parametrize("count", [None, 40])
def test_label_smoothing_and_the_z_loss_act_in_training_only(count):
    stock, inputs = tiny("gemma2").train(), batch()
    ours = accelerated(stock, label_smoothing=0.2, z_loss_coef=0.01)
    live = inputs["labels"][:, 1:] != -100
    logits, target = stock(**inputs).logits[:, :-1][live].double(), inputs["labels"][:, 1:][live]
    total = F.cross_entropy(logits, target, label_smoothing=0.2, reduction="sum")
    total = total + 0.01 * logits.logsumexp(1).square().sum()
    assert_same(ours, ours(**inputs, num_items_in_batch=count).loss, stock, total / (count or len(target)))
    torch.testing.assert_close(ours.eval()(**inputs, skip_logits=True).loss, stock.eval()(**inputs).loss)


@pytest.mark.parametrize("count", [None, 0, 5])
def test_a_batch_without_a_label_gives_every_weight_a_gradient_of_zero(count):
    model, inputs = accelerated(tiny().train()), batch()
    loss = model(**inputs | dict(labels=torch.full_like(inputs["labels"], -100)), num_items_in_batch=count).loss
    assert loss == 0 if count else loss.isnan()
    found = gradients(model, loss)
    assert len(found) == len(list(model.parameters())) and not any(grad.any() for grad in found.values())


def test_the_model_is_otherwise_as_it_was(tmp_path):
    def observed(model, folder):
        model.save_pretrained(tmp_path / folder)
        files = {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}
        generated = model.generate(inputs["input_ids"][:1], max_new_tokens=3, num_beams=2)
        return files, generated.tolist(), list(model.state_dict())

    stock, inputs = tiny(), batch()
    ours, expected = accelerated(stock), stock(**inputs).logits
    assert observed(ours, "ours") == observed(stock, "stock")
    assert torch.equal(ours(**inputs, skip_logits=False).logits, expected)
    with pytest.warns(match="because of equal"):
        assert torch.equal(ours(**inputs).logits, expected)
    assert ours(**inputs, head_fn=token_stats)[0].logps.shape == (3, 8)


def test_copies_and_detach():
    stock = tiny().train()
    ours = accelerate_model(accelerated(stock, label_smoothing=0.5), engine_options=SEVERAL_CHUNKS)
    twin = copy.deepcopy(attach(ours))
    with pytest.raises(TypeError, match=r"detach\(model\)"):
        pickle.dumps(ours)
    assert type(pickle.loads(pickle.dumps(detach(ours)))(**batch()).logits) is torch.Tensor
    assert vars(ours).keys() == vars(stock).keys() and not ours._forward_hooks
    assert_same_call(twin, stock, **batch())
    assert not gradients(ours)


def test_a_wrapped_or_replaced_forward_still_runs():
    stock, calls = tiny().train(), []
    ours = accelerated(stock)
    inner = ours.forward
    ours.forward = lambda **inputs: calls.append(1) or inner(**inputs)
    assert_same_call(accelerate_model(ours, engine_options=SEVERAL_CHUNKS), stock, **batch())
    assert calls == [1] and type(ours(**batch(), skip_logits=False).logits) is torch.Tensor
    ours.forward = MethodType(type(ours).forward, ours)
    assert_same_call(ours, stock, **batch())
    assert type(ours(**batch()).logits) is not torch.Tensor


def test_a_forward_that_goes_round_the_head_is_named():
    ours = accelerated(tiny().train())
    ours.forward = lambda **_: dict(loss=0.0)
    with pytest.warns(match="saves neither memory nor time.*set fused_linear_cross_entropy=False.*accelerate_trainer"):
        ours(**batch())
    with pytest.raises(RuntimeError, match="would have no effect"):
        accelerate_model(ours, z_loss_coef=0.1)(**batch())


@pytest.mark.parametrize("option", [dict(label_smoothing=2), dict(z_loss_coef=-1), dict(engine_options={"chunk": 1})])
def test_a_bad_option_changes_nothing(option):
    model = tiny()
    with pytest.raises(ValueError, match=next(iter(option))):
        accelerate_model(model, **option)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        (dict(target_modules=["lm_head"], lora_dropout=0.5), True),
        (dict(target_modules=["q_proj"], modules_to_save=["lm_head"]), True),
        (dict(target_modules=["q_proj"], trainable_token_indices={"lm_head": [5, 60]}), True),
        (dict(target_modules=["lm_head"], use_dora=True), False),
    ],
    ids=["dropout", "modules_to_save", "trainable tokens", "dora"],
)
@pytest.mark.parametrize("peft_first", [False, True])
def test_peft_on_the_head(options, fused, peft_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))

    stock = adapted(tiny("granite")).train()
    ours = accelerated(stock) if peft_first else adapted(accelerated(tiny("granite"))).train()
    with nullcontext() if fused else pytest.warns(match="formed the full logits"):
        assert_same_call(ours, stock, **batch())
    with pytest.warns(match="formed the full logits") if fused else nullcontext():
        found, expected = (torch.manual_seed(0) and model(**batch()).logits.sin().mean() for model in (ours, stock))
    assert_same(ours, found, stock, expected)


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
    stock = with_lora(tiny())
    ours = accelerated(stock, label_smoothing=0.5)
    assert ours.training
    assert_same_call(ours, stock, **batch())


@pytest.mark.parametrize("kind", ["plain", "lora", "no loss kwargs", "unlabelled"])
def test_trainer_with_accumulation(tmp_path, kind):
    stock, options = tiny("mixtral" if kind == "plain" else "llama", router_aux_loss_coef=0.3), {}
    if kind == "no loss kwargs":
        stock.accepts_loss_kwargs = False
    if kind == "unlabelled":
        options = dict(data=examples(4, unlabelled=[1]), per_device_train_batch_size=1, gradient_checkpointing=True)
    stock = with_lora(stock) if kind == "lora" else stock
    assert_same_run(train(accelerated(stock), tmp_path, **options), train(stock, tmp_path, **options))


def weighted_loss(outputs, labels, num_items_in_batch):
    losses = F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
    return (losses * (-losses).detach().exp()).sum() / num_items_in_batch


class ReadsLogits(transformers.Trainer):
    """It passes the labels, and then adds a loss of its own."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + weighted_loss(outputs, inputs["labels"], 9)
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize(
    "options",
    [dict(label_smoothing_factor=0.2), dict(keywords=dict(compute_loss_func=weighted_loss)), dict(kind=ReadsLogits)],
    ids=["label_smoothing_factor", "compute_loss_func", "compute_loss"],
)
def test_a_trainers_own_loss(tmp_path, options):
    found, expected = (train(model, tmp_path, **options) for model in (accelerated(tiny()), tiny()))
    assert_same_run(found, expected)
    assert found[0].evaluate()["eval_loss"] == pytest.approx(expected[0].evaluate()["eval_loss"], rel=1e-5)


def test_options_beside_the_trainers_smoothing_raise(tmp_path):
    with pytest.raises(RuntimeError, match="would have no effect"):
        train(accelerated(tiny(), z_loss_coef=0.1), tmp_path, label_smoothing_factor=0.2)


def test_trainer_evaluates_saves_and_resumes(tmp_path):
    keywords = dict(
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        compute_metrics=lambda prediction: {"top": float(prediction.predictions.mean())},
    )
    model, options = tiny(), dict(keywords=keywords, eval_strategy="steps", eval_steps=1)
    train(accelerated(model), tmp_path, save_strategy="steps", save_steps=1, **options)
    found = train(accelerated(model), tmp_path, resume=str(tmp_path / "checkpoint-1"), **options)
    expected = train(model, tmp_path, **options)
    assert_same_run(found, expected)
    ours, stock = (trainer.evaluate() for trainer, _ in (found, expected))
    for name in ("eval_loss", "eval_top"):
        assert ours[name] == pytest.approx(stock[name], rel=1e-5)
    with pytest.warns(match="formed the full logits"):
        for trainer, _ in (found, expected):
            trainer.preprocess_logits_for_metrics = None
        ours, stock = (trainer.predict(examples(4)).predictions for trainer, _ in (found, expected))
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)
