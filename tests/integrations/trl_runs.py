"""Short runs of TRL's real trainers, and the comparison of ours with the stock one."""

import copy
from functools import partial

import pytest
import torch
import transformers

from ..cases import DEVICE
from .models import gradient_error, gradients

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
from fused_head.integrations.trl import GRPOTrainer, accelerate_trainer  # noqa: E402

PROMPTS = ["The movie was", "I thought that the food was", "It is", "The book about the sea is"] * 2
CLOCKS = ("time", "second", "flos", "mfu")
DEFAULTS = dict(max_steps=2, per_device_train_batch_size=4, gradient_accumulation_steps=2, optim="sgd")
DEFAULTS |= dict(learning_rate=1e-2, max_grad_norm=1.0, use_cpu=DEVICE == "cpu", bf16=False)
DEFAULTS |= dict(logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True)
PAIRS = dict(prompt=PROMPTS, chosen=[" w1 w2 w3", " w4"] * 4, rejected=[" w5", " w6 w7"] * 4)
LABELLED = dict(prompt=PAIRS["prompt"], completion=PAIRS["chosen"], label=[True, False, False, True] * 2)
TEXTS = dict(text=[f"{prompt} was was was" for prompt in PROMPTS])
# A call of one chunk would need no prediction.
SEVERAL_CHUNKS = {"chunk_size": 8}
accelerated = partial(accelerate_trainer, engine_options=SEVERAL_CHUNKS)


class ChunkedGRPOTrainer(GRPOTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, engine_options=SEVERAL_CHUNKS, **kwargs)


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<s>", "</s>", *sorted({word for prompt in PROMPTS for word in prompt.split()})]
    words += [f"w{index}" for index in range(101 - len(words))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def reward(completion_ids, **_):
    return [float(sum(ids) % 3) for ids in completion_ids]


def build(make, config, model, folder, data=None, keywords=None, **options):
    """A trainer. `options` go to its config, and `keywords` to its constructor."""
    keywords = dict(processing_class=word_tokenizer()) | (keywords or {})
    args, dataset = config(folder, **DEFAULTS | options), datasets.Dataset.from_dict(data or {"prompt": PROMPTS})
    transformers.set_seed(0)
    return make(model if isinstance(model, str) else copy.deepcopy(model), args=args, train_dataset=dataset, **keywords)


def train(*args, after=lambda trainer: trainer, follow=None, **options):
    """Each step's gradients, and the logs. It steps by the gradients in `follow`, and so keeps that run's weights."""
    found = []

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.append(gradients(model))
            for name, each in follow[len(found) - 1].items() if follow else ():
                model.get_parameter(name).grad.copy_(each)

    trainer = after(build(*args, **options))
    trainer.add_callback(Recorder())
    trainer.train()
    assert trainer.model.device.type == DEVICE
    return found, logs_of(trainer)


def logs_of(trainer):
    return [
        {name: each for name, each in log.items() if not any(map(name.__contains__, CLOCKS))}
        for log in trainer.state.log_history
    ]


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


def rollouts(model, folder, **options):
    options = dict(num_generations=4, max_completion_length=6, temperature=0.9, num_iterations=2) | options
    keywords = dict(reward_funcs=reward) | options.pop("keywords", {})
    return dict(model=model, folder=folder, keywords=keywords, **options)


def with_inputs(kind, add):
    class Trainer(kind):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | add(batch["completion_ids"])

    return Trainer
