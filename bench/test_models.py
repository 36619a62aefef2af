"""A whole training step of a real architecture with random weights, through each head."""

import gc
from functools import lru_cache, partial
from statistics import median

import pytest
import torch

from fused_head import PolicyLoss, attach
from fused_head.profile.peak import with_peak

from . import measure
from .workloads import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
QWEN3 = dict(vocab_size=151_936, num_hidden_layers=28, num_attention_heads=16, num_key_value_heads=8, head_dim=128)
MODELS = {
    "Qwen3-0.6B": dict(hidden_size=1024, intermediate_size=3072),
    "Qwen3-1.7B": dict(hidden_size=2048, intermediate_size=6144),
}
BLOCK, ROUNDS, SHRINK = 2048, 7, 0.94


def full_logits(model, ids, advantages):
    logps = model(ids, use_cache=False).logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    return -((logps - logps.detach()).exp() * advantages[:, None]).mean()


def trl(model, ids, advantages):
    logps = model(ids, labels=ids, fused_lm_head=True).log_probs
    return -((logps - logps.detach()).exp() * advantages[:, None]).mean()


def fused_head(model, ids, advantages, **options):
    head_fn = partial(PolicyLoss(**options), advantages=advantages)
    return model(ids, labels=ids, use_cache=False, head_fn=head_fn)[0].loss


HEADS = {"full logits": full_logits, "TRL": trl, "fused_head": fused_head}
TIMED = HEADS | {"fused_head, grad_samples=256": partial(fused_head, grad_samples=256)}


def in_blocks(module, query, key, value, attention_mask, scaling, **_):
    """Causal attention within blocks. It takes the memory of flash attention over the whole, in linear time."""
    blocks = (
        each.transpose(1, 2).unflatten(1, (-1, min(BLOCK, each.shape[2]))).flatten(0, 1).transpose(1, 2)
        for each in (query, key, value)
    )
    mixed = torch.nn.functional.scaled_dot_product_attention(*blocks, is_causal=True, scale=scaling, enable_gqa=True)
    return mixed.transpose(1, 2).reshape(len(query), -1, *query.shape[1::2]), None


@lru_cache(maxsize=1)
def trainer_for(name):
    """A function from a head and a batch's shape to a step of AdamW."""
    import transformers

    add_fused_lm_head = pytest.importorskip("trl.trainer.utils").add_fused_lm_head
    config = transformers.Qwen3Config(**QWEN3, **MODELS[name], tie_word_embeddings=True)
    with torch.device(DEVICE):
        model = attach(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train())
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    transformers.AttentionInterface.register("in_blocks", in_blocks)
    model.set_attn_implementation("in_blocks")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step(head, sequences, length):
        ids = torch.randint(config.vocab_size, (sequences, length), device=DEVICE)
        try:
            head(model, ids, torch.randn(sequences, device=DEVICE)).backward()
            optimizer.step()
        finally:
            optimizer.zero_grad()

    for head in TIMED.values():
        step(head, 8, BLOCK)
    return step


@pytest.fixture
def step(model):
    found = trainer_for(model)
    # The last model must not count towards this one's memory.
    gc.collect()
    return found


@pytest.mark.parametrize("model", MODELS)
def test_training_step(model, step, new_record):
    steps = {name: partial(step, head, 8, BLOCK) for name, head in TIMED.items()}
    rounds = [{name: measure.seconds(each) for name, each in steps.items()} for _ in range(ROUNDS)]
    for name, each in steps.items():
        peak = torch.cuda.memory_allocated() + with_peak(each, DEVICE)[1]
        speed = 8 * BLOCK / median(times[name] for times in rounds)
        new_record().update(table="models", name=f"{model}: {name}", tokens_per_second=speed, peak_gib=peak / 2**30)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("model", MODELS)
def test_longest_sequence(model, step, record, name):
    """The peak is linear in the length, which gives a first guess. That shrinks until a step really runs."""
    probe = 8 if name == "full logits" else 24
    near, far = (with_peak(partial(step, HEADS[name], 1, count * BLOCK), DEVICE)[1] for count in (probe, 2 * probe))
    torch.cuda.empty_cache()
    blocks = int(SHRINK * (2 * probe + (torch.cuda.mem_get_info()[0] - far) / (far - near) * probe))
    while True:
        try:
            measure.finished(partial(step, HEADS[name], 1, blocks * BLOCK))
            break
        except torch.OutOfMemoryError:
            blocks = int(SHRINK * blocks)
        torch.cuda.empty_cache()
    record.update(table="longest", name=f"{model}: {name}", tokens=blocks * BLOCK)
