"""Does GRPO with `grad_samples` learn as fast as with the exact gradient? A pretrained model, on paired seeds.

The model is rewarded for long words, of which thousands lie in its softmax's tail. A repeated word counts once.
"""

import os
import re
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import cache, partial
from itertools import product
from multiprocessing import get_context
from statistics import fmean, stdev

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fused_head import token_stats

from .workloads import DEVICE

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The movie was", "The city has", "She wanted to", "Scientists have found"]
LONG_WORD = re.compile(r"Ġ[a-z]{8,}")
SAMPLES, NEW_TOKENS, STEPS, LAST, LEARNING_RATE = 8, 8, 40, 4, 4e-5
# Student's t for an interval of 95% from so many seeds.
SEEDS, T = 12, 2.201


def fused(samples, hidden, weight, ids):
    return token_stats(hidden, weight, ids, grad_samples=samples).logps


def without_tail(keep_target, hidden, weight, ids):
    """Stands for the log-probs, with a gradient only at each row's 32 likeliest ids, and perhaps at its target."""
    logits, target = hidden.float() @ weight.float().T, ids[..., None]
    p, top = logits.detach().softmax(-1).topk(32)
    # As under `grad_samples`, the target's entry is minus the sum of the others.
    found = (p * (logits.gather(-1, target) - logits.gather(-1, top))).sum(-1)
    return found if keep_target else found * (top == target).any(-1)


HEADS = {
    "exact": partial(fused, None),
    "K = 256": partial(fused, 256),
    "K = 32": partial(fused, 32),
    "no tail: the top 32 and the target": partial(without_tail, True),
    "no tail: the top 32 alone": partial(without_tail, False),
}


@cache
def pretrained(path):
    """The model with its weights rounded to bf16, the prompts' ids, and which ids are long words."""
    tokenizer = AutoTokenizer.from_pretrained(path)
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).to(DEVICE, torch.float32).eval()
    prompts = torch.tensor(tokenizer(PROMPTS).input_ids).repeat_interleave(SAMPLES, 0)
    words = [bool(LONG_WORD.fullmatch(each)) for each in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
    return model, prompts.to(DEVICE), torch.tensor(words, device=DEVICE)


@torch.no_grad()
def sample(model, prompts, generator):
    """The completions and their mean entropy. The noise does not depend on the policy, which pairs the runs."""
    weight, ids, past, entropy = model.lm_head.weight.bfloat16().float(), [prompts], None, 0
    for _ in range(NEW_TOKENS):
        out = model.base_model(input_ids=ids[-1], past_key_values=past, use_cache=True)
        p, past = (out.last_hidden_state[:, -1].bfloat16().float() @ weight.T).softmax(1), out.past_key_values
        ids.append((p / torch.empty_like(p).exponential_(generator=generator)).argmax(1, keepdim=True))
        entropy += torch.special.entr(p).sum(1).mean() / NEW_TOKENS
    return torch.cat(ids[1:], 1), entropy


def train(path, head, seed):
    """Each step's reward and entropy. The head multiplies in bf16, and the rest of the model in float32."""
    start, prompts, is_long = pretrained(path)
    model, generator, history = deepcopy(start), torch.Generator(DEVICE).manual_seed(seed), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    # The head's draws must not follow the sampler's.
    torch.manual_seed(SEEDS + seed)
    for _ in range(STEPS):
        ids, entropy = sample(model, prompts, generator)
        repeated = (ids[:, :, None] == ids[:, None]).tril(-1).any(2)
        rewards = (is_long[ids] & ~repeated).float().mean(1).view(-1, SAMPLES)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        hidden = model.base_model(input_ids=torch.cat([prompts, ids[:, :-1]], 1), use_cache=False).last_hidden_state
        logps = HEADS[head](hidden[:, -NEW_TOKENS:].bfloat16(), model.lm_head.weight.bfloat16(), ids)
        (-advantages.view(-1, 1) * logps).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        history.append(torch.stack([rewards.mean(), entropy]))
    return torch.stack(history).tolist()


def summary(runs, exact):
    """From each seed's history. The area under a reward curve is given as its mean, so that its ceiling is 1."""
    areas, exact_areas = (torch.tensor(each)[..., 0].mean(1).tolist() for each in (runs, exact))
    found = dict(area=fmean(areas), areas=areas)
    for name, curve in zip(("reward", "entropy"), torch.tensor(runs).mean(0).T.tolist(), strict=True):
        found |= {name: fmean(curve[-LAST:]), f"{name}_curve": [round(each, 4) for each in curve]}
    if runs is not exact:
        gaps = [ours - theirs for ours, theirs in zip(areas, exact_areas, strict=True)]
        mean, margin = fmean(gaps), T * stdev(gaps) / len(gaps) ** 0.5
        found |= dict(area_difference=mean, area_low=mean - margin, area_high=mean + margin)
    return found


def experiment(path):
    """Each head's summary."""
    cases = list(product(HEADS, range(SEEDS)))
    # The CPU sets the pace of so small a model, so the runs go side by side.
    with ProcessPoolExecutor(min(os.cpu_count(), 15), get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        histories = list(pool.map(partial(train, path), *zip(*cases, strict=True)))
    runs = {head: histories[index * SEEDS :][:SEEDS] for index, head in enumerate(HEADS)}
    return {head: summary(each, runs["exact"]) for head, each in runs.items()}
