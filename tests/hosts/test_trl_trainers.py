"""TRL's real trainers, stock against ours: the same logs, and the same gradient at each optimiser step."""

import copy
from functools import partial

import pytest
import torch
import transformers

from ..cases import DEVICE
from .models import gradient_error, gradients, tiny

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
from fused_head.integrations.trl import GRPOTrainer, accelerate_trainer  # noqa: E402

PRETRAINED = "distilbert/distilgpt2"
PROMPTS = ["The movie was", "I thought that the food was", "It is", "The book about the sea is"] * 2
CLOCKS = ("time", "second", "flos", "mfu")
DEFAULTS = dict(max_steps=2, per_device_train_batch_size=4, gradient_accumulation_steps=2, optim="sgd")
DEFAULTS |= dict(learning_rate=1e-2, max_grad_norm=1.0, use_cpu=DEVICE == "cpu", bf16=False)
DEFAULTS |= dict(logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    """A call of one chunk would need no forecast."""
    kind = "triton_backend.TritonBackend" if DEVICE == "cuda" else "torch_backend.TorchBackend"
    monkeypatch.setattr(f"fused_head.engine.{kind}.chunk_rows", 8)


@pytest.fixture(scope="module")
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<s>", "</s>", *sorted({word for prompt in PROMPTS for word in prompt.split()})]
    words += [f"w{index}" for index in range(101 - len(words))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def reward(completion_ids, **_):
    return [float(sum(ids) % 3) for ids in completion_ids]


def train(
    make,
    config,
    model,
    tokenizer,
    folder,
    data=None,
    after=lambda trainer: trainer,
    keywords=None,
    follow=None,
    **options,
):
    """Each step's gradients, and the logs. It steps by the gradients in `follow`, and so keeps that run's weights."""
    found = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.append(gradients(model))
            for name, each in follow[len(found) - 1].items() if follow else ():
                model.get_parameter(name).grad.copy_(each)

    args = config(folder, **DEFAULTS | options)
    dataset = datasets.Dataset.from_dict(data or {"prompt": PROMPTS})
    transformers.set_seed(0)
    common = dict(args=args, train_dataset=dataset, processing_class=tokenizer, callbacks=[Recorder()])
    trainer = after(make(model if isinstance(model, str) else copy.deepcopy(model), **common, **keywords or {}))
    trainer.train()
    assert trainer.model.device.type == DEVICE
    logs = [
        {name: each for name, each in log.items() if not any(map(name.__contains__, CLOCKS))}
        for log in trainer.state.log_history
    ]
    return found, logs


def whole_error(found, expected):
    return gradient_error(*({"all": torch.cat([each.flatten() for each in run.values()])} for run in (found, expected)))


def compare(ours, stock, error=gradient_error):
    """Run both and return our logs. Ours keeps the stock run's weights, since one rounding in those grows each step."""
    stock_gradients, stock_logs = stock()
    our_gradients, our_logs = ours(follow=stock_gradients)
    assert len(our_gradients) == len(stock_gradients) > 1
    for found, expected in zip(our_gradients, stock_gradients, strict=True):
        assert error(found, expected) < 1e-5
    for found, expected in zip(our_logs, stock_logs, strict=True):
        assert found == pytest.approx(expected, rel=1e-4, abs=2e-5)
    return our_logs


def saved(model, folder):
    """TRL loads a reference model from where the policy came from."""
    model.save_pretrained(folder / "model")
    return str(folder / "model")


def rollouts(model, tokenizer, folder, **options):
    options = dict(num_generations=4, max_completion_length=6, temperature=0.9, num_iterations=2) | options
    keywords = dict(reward_funcs=reward) | options.pop("keywords", {})
    return dict(model=model, tokenizer=tokenizer, folder=folder, keywords=keywords, **options)


def test_three_steps_on_a_pretrained_model(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED, pad_token="<|endoftext|>")
    options = dict(max_steps=3, max_completion_length=4, learning_rate=2e-3, beta=0.05, disable_dropout=True)
    run = partial(train, config=trl.GRPOConfig, **rollouts(PRETRAINED, tokenizer, tmp_path, **options))
    compare(partial(run, GRPOTrainer), partial(run, trl.GRPOTrainer), whole_error)


@pytest.mark.parametrize(
    "options",
    [dict(loss_type=kind) for kind in ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")]
    + [
        dict(beta=0.1, entropy_coef=0.05, importance_sampling_level="sequence", loss_type="grpo"),
        dict(entropy_coef=0.05, use_adaptive_entropy=True, num_iterations=1),
        dict(cast_lm_head_to_fp32=True, beta=0.1),
        dict(epsilon_high=float("inf"), pad_to_multiple_of=16),
    ],
    ids=str,
)
def test_the_forecast_hits(tokenizer, tmp_path, options):
    model = saved(tiny("gemma2", tie_word_embeddings=False), tmp_path)
    run = partial(train, config=trl.GRPOConfig, **rollouts(model, tokenizer, tmp_path, **options))
    compare(partial(run, GRPOTrainer), partial(run, trl.GRPOTrainer))


def test_the_forecast_hits_under_mixed_precision(tokenizer, tmp_path):
    options = rollouts(saved(tiny("granite"), tmp_path), tokenizer, tmp_path, beta=0.1)
    run = partial(train, config=trl.GRPOConfig, bf16=True, **options)
    # The stock head rounds its logits to bf16, and ours does not.
    assert whole_error(run(GRPOTrainer)[0][0], run(trl.GRPOTrainer)[0][0]) < 4 * torch.finfo(torch.bfloat16).eps


def with_inputs(kind, add):
    class Trainer(kind):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | add(batch["completion_ids"])

    return Trainer


@pytest.mark.parametrize(
    "add",
    [
        lambda ids: {"tool_mask": (ids % 3 > 0).long()},
        lambda ids: {"sampling_mask": torch.stack([ids, ids * 0 + 5, ids * 0 - 1], -1)},
    ],
    ids=["tool_mask", "sampling_mask"],
)
def test_masks_from_the_sampler(tokenizer, tmp_path, add):
    run = partial(train, config=trl.GRPOConfig, **rollouts(tiny(), tokenizer, tmp_path, entropy_coef=0.05))
    compare(partial(run, with_inputs(GRPOTrainer, add)), partial(run, with_inputs(trl.GRPOTrainer, add)))


def squared(kind):
    class Trainer(kind):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            logps, *others = super()._get_per_token_logps_and_entropies(*args, **kwargs)
            return -logps.square() / 4, *others

    return Trainer


def without_ties(kind):
    """Completions that start alike have equal entropies there, and rounding picks their side of the quantile."""

    class Trainer(kind):
        def get_high_entropy_mask(self, entropies, mask, threshold):
            rows = torch.arange(len(entropies), device=entropies.device)[:, None]
            return super().get_high_entropy_mask(entropies + 1e-3 * rows, mask, threshold)

    return Trainer


@pytest.mark.parametrize(
    ("change", "options"),
    [(without_ties, dict(top_entropy_quantile=0.5)), (lambda kind: kind, dict(beta=-0.1)), (squared, {})],
    ids=["quantile", "negative beta", "subclass"],
)
def test_a_miss_is_right_and_told_once(tokenizer, tmp_path, change, options):
    run = partial(train, config=trl.GRPOConfig, **rollouts(saved(tiny(), tmp_path), tokenizer, tmp_path, **options))
    with pytest.warns(UserWarning, match="fused_head") as warned:
        compare(partial(run, change(GRPOTrainer)), partial(run, change(trl.GRPOTrainer)))
    assert sum("top_entropy_quantile" in str(each.message) for each in warned) == 1


def test_grpo_with_lora_and_experts(tokenizer, tmp_path):
    config = pytest.importorskip("peft").LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    options = dict(beta=0.1, keywords=dict(peft_config=config))
    run = partial(
        train,
        trl.GRPOTrainer,
        trl.GRPOConfig,
        **rollouts(tiny("mixtral", output_router_logits=False), tokenizer, tmp_path, **options),
    )
    compare(partial(run, after=accelerate_trainer), run)


def test_rloo(tokenizer, tmp_path):
    model = saved(tiny("granite"), tmp_path)
    run = partial(train, trl.RLOOTrainer, trl.RLOOConfig, **rollouts(model, tokenizer, tmp_path, learning_rate=1e-4))
    compare(partial(run, after=accelerate_trainer), run)


@pytest.mark.parametrize("family", ["phi", "gemma2"])
def test_dpo(tokenizer, tmp_path, family):
    data = dict(prompt=PROMPTS, chosen=[" w1 w2 w3", " w4"] * 4, rejected=[" w5", " w6 w7"] * 4)
    model, options = tiny(family), dict(use_weighting=family == "phi", keywords=dict(ref_model=tiny(family, seed=1)))
    run = partial(train, trl.DPOTrainer, trl.DPOConfig, model, tokenizer, tmp_path, data, **options)
    compare(partial(run, after=accelerate_trainer), run)


@pytest.mark.parametrize("options", [{}, dict(loss_type="dft")], ids=str)
def test_sft(tokenizer, tmp_path, options):
    data = dict(text=[f"{prompt} was was was" for prompt in PROMPTS])
    run = partial(train, trl.SFTTrainer, trl.SFTConfig, tiny("cohere"), tokenizer, tmp_path, data, **options)
    logs = compare(partial(run, after=accelerate_trainer), run)
    assert logs[0]["mean_token_accuracy"] > 0


def test_a_trainer_without_the_seam_names_the_range(tmp_path):
    trainer = transformers.Trainer(tiny(), transformers.TrainingArguments(tmp_path, use_cpu=True))
    with pytest.raises(ImportError, match=r"trl>=1\.20,<1\.21"):
        accelerate_trainer(trainer)
