"""Whole training steps of Qwen3-0.6B with random weights, through each head.

Each step's loss and gradients are compared with the stock step's before it is timed.
"""

import gc
from copy import deepcopy
from functools import partial
from statistics import median

import pytest
import torch
import transformers

import fused_head
from fused_head.profile.peak import with_peak

from . import earlier, measure
from .workloads import DEVICE

QWEN3 = dict(num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True, use_cache=False)
if DEVICE == "cuda":
    QWEN3 |= dict(vocab_size=151_936, hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, head_dim=128)
    SEQUENCES, BLOCK, ROUNDS = 8, 2048, 7
else:
    QWEN3 |= dict(vocab_size=2048, hidden_size=32, intermediate_size=64, num_hidden_layers=2, head_dim=8)
    SEQUENCES, BLOCK, ROUNDS = 2, 16, 1
SAMPLES = 256
# The stock step is itself rounded to bf16 in every layer. Random weights have the flat softmax on which
# `grad_samples` comes near its bound.
LOSS_BOUND, GRADIENT_BOUND, SAMPLED_BOUND = 1e-2, 5e-2, 2 / SAMPLES**0.5


def in_blocks(module, query, key, value, attention_mask, scaling, **_):
    """Causal attention within blocks. It takes the memory of flash attention over the whole, in linear time."""
    blocks = (
        each.transpose(1, 2).unflatten(1, (-1, min(BLOCK, each.shape[2]))).flatten(0, 1).transpose(1, 2)
        for each in (query, key, value)
    )
    mixed = torch.nn.functional.scaled_dot_product_attention(*blocks, is_causal=True, scale=scaling, enable_gqa=True)
    return mixed.transpose(1, 2).reshape(len(query), -1, *query.shape[1::2]), None


class Training:
    """One set of parameters and one AdamW, under as many models as there are heads."""

    def __init__(self):
        torch.manual_seed(0)
        transformers.AttentionInterface.register("in_blocks", in_blocks)
        with torch.device(DEVICE):
            config = transformers.Qwen3Config(**QWEN3)
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        self.model.set_attn_implementation("in_blocks")
        self.parameters = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, lr=1e-6, fused=True)

    def new_model(self):
        model = deepcopy(self.model, {id(each): each for each in self.parameters})
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def step(self, backward, batch):
        try:
            backward(*batch)
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()

    def outcome(self, backward, batch):
        """The losses, the head's gradient, and the rest of the model's."""
        self.optimizer.zero_grad()
        losses, head = backward(*batch), self.model.lm_head.weight
        rest = torch.cat([each.grad.flatten() for each in self.parameters if each is not head])
        return losses.detach().float(), head.grad.float(), rest.float()

    def errors(self, backwards, batch):
        """Against the first of `backwards`, before any of them has changed the parameters."""
        (stock, *others), found = backwards, {}
        losses, *gradients = self.outcome(backwards[stock], batch)
        for name in others:
            own_losses, *own = self.outcome(backwards[name], batch)
            gaps = torch.stack([(ours - each).norm() / each.norm() for ours, each in zip(own, gradients, strict=True)])
            found[name] = {"loss": (own_losses - losses).abs().max().item(), "gradient": gaps.max().item()}
        return found


@pytest.fixture
def training():
    return Training()


def batch_of(sequences, length):
    """Token ids and advantages."""
    return torch.randint(QWEN3["vocab_size"], (sequences, length), device=DEVICE), torch.randn(sequences, device=DEVICE)


def compare(training, table, backwards, new_record):
    """Each of `backwards` takes a batch, leaves its gradients in the parameters, and returns its losses."""
    batch = batch_of(SEQUENCES, BLOCK)
    errors = training.errors(backwards, batch)
    steps = {name: partial(training.step, backward, batch) for name, backward in backwards.items()}
    # The first step makes the optimiser's state.
    training.optimizer.step()
    training.optimizer.zero_grad()
    # The last test's model must not count towards this one's memory.
    gc.collect()
    held = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
    peaks = {name: (held + with_peak(step, DEVICE)[1]) / 2**30 for name, step in steps.items()}
    # Such long steps need no untimed ones.
    times = measure.in_turns(steps, ROUNDS, dict.fromkeys(steps, torch.inf))
    rows = {name: new_record() for name in steps if name != "earlier"}
    for name, row in rows.items():
        row.update(table=table, name=name, peak_gib=peaks[name], errors=errors.get(name, {}))
        row.update(ms=1e3 * median(times[name]), tokens_per_second=SEQUENCES * BLOCK / median(times[name]))
        row.update(ratio=measure.median_ratio(times[name], next(iter(times.values()))))
    if "earlier" in steps:
        ratio = measure.median_ratio(times["fused_head"], times["earlier"])
        rows["fused_head"].update(earlier_ratio=ratio, earlier_peak_gib=peaks["earlier"])
    for name in rows.keys() & errors.keys():
        bound = SAMPLED_BOUND if "grad_samples" in name else GRADIENT_BOUND
        if not (errors[name]["loss"] <= LOSS_BOUND and errors[name]["gradient"] <= bound):
            rows[name]["missed"] = True
    assert not any("missed" in row for row in rows.values()), errors


def grpo_backward(loss, logps):
    """On policy the loss is only the mean advantage, so the mean log-prob is compared as well."""
    loss.backward()
    return torch.stack([loss.detach(), logps.detach().sum() / logps.count_nonzero()])


def under_grpo(logps, advantages):
    return grpo_backward(-((logps - logps.detach()).exp() * advantages[:, None]).mean(), logps)


def full_logits(model):
    def logps(ids):
        return model(ids).logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]

    return lambda ids, advantages: under_grpo(logps(ids), advantages)


def trl_head(model):
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    return lambda ids, advantages: under_grpo(model(ids, labels=ids, fused_lm_head=True).log_probs, advantages)


def our_head(model, package=fused_head, **options):
    model, loss_fn = package.attach(model), package.PolicyLoss(**options)

    def backward(ids, advantages):
        out = model(ids, labels=ids, head_fn=partial(loss_fn, advantages=advantages))[0]
        return grpo_backward(out.loss, out.logps)

    return backward


HEADS = {"full logits": full_logits, "TRL": trl_head, "fused_head": our_head}


def test_grpo_step(training, new_record):
    heads = HEADS | {f"fused_head, grad_samples={SAMPLES}": partial(our_head, grad_samples=SAMPLES)}
    if package := earlier.package():
        heads["earlier"] = partial(our_head, package=package)
    compare(training, "models", {name: head(training.new_model()) for name, head in heads.items()}, new_record)


def arguments(folder):
    return dict(output_dir=folder, report_to="none", bf16=False, use_cpu=DEVICE == "cpu")


def test_trl_step_with_a_float32_head(training, new_record, tmp_path):
    """`GRPOTrainer`'s loss on given completions."""
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from tokenizers import Tokenizer, models

    from fused_head.integrations.trl import GRPOTrainer

    words = Tokenizer(models.WordLevel({"end": 0}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")

    def through(trainer_class):
        # TRL widens the parameter in place, and must find it in bf16.
        training.model.lm_head.bfloat16()
        sizes = dict(per_device_train_batch_size=SEQUENCES, num_generations=SEQUENCES)
        config = trl.GRPOConfig(**arguments(tmp_path), **sizes, cast_lm_head_to_fp32=True)
        prompts = Dataset.from_dict({"prompt": ["end"]})
        trainer = trainer_class(training.new_model(), lambda **_: 0, config, prompts, processing_class=tokenizer)
        trainer.current_gradient_accumulation_steps = 1

        def backward(ids, advantages):
            mask = torch.ones_like(ids)
            inputs = dict(prompt_ids=ids[:, :1], prompt_mask=mask[:, :1], advantages=advantages)
            inputs |= dict(completion_ids=ids[:, 1:], completion_mask=mask[:, 1:], num_items_in_batch=mask[:, 1:].sum())
            loss = trainer.compute_loss(trainer.model, inputs)
            loss.backward()
            # On policy the loss is only the mean advantage, so the entropy is compared as well.
            return torch.tensor([loss.item(), trainer._metrics["train"]["entropy"][-1]])

        return backward

    compare(training, "float32_head", {"TRL": through(trl.GRPOTrainer), "fused_head": through(GRPOTrainer)}, new_record)


def liger_head(model):
    patch = pytest.importorskip("liger_kernel.transformers").apply_liger_kernel_to_qwen3
    patch(rope=False, rms_norm=False, swiglu=False, model=model)
    return model


def test_trainer_step(training, new_record, tmp_path):
    """Cross-entropy through `Trainer.training_step`."""

    def through(model):
        trainer = transformers.Trainer(model, transformers.TrainingArguments(**arguments(tmp_path)))
        trainer.current_gradient_accumulation_steps = 1
        return lambda ids, _: trainer.training_step(model, dict(input_ids=ids, labels=ids), ids[:, 1:].numel())

    heads = {"stock": lambda model: model} | ({"Liger's head": liger_head} if DEVICE == "cuda" else {})
    for name, options in (("fused_head", None), (f"fused_head, grad_samples={SAMPLES}", {"grad_samples": SAMPLES})):
        heads[name] = partial(fused_head.accelerate_model, engine_options=options)
    compare(
        training, "trainer", {name: through(head(training.new_model())) for name, head in heads.items()}, new_record
    )
