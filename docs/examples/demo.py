"""Train distilgpt2 by GRPO to say something nice. It takes about a minute on two cores."""

import argparse
import re
from functools import partial

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from fused_head import LogicalStep, PolicyLoss, attach

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The movie was", "The food was", "The book is", "The show was"]
POSITIVE = re.compile(r"\b(good|great|best|nice|amazing|wonderful|excellent|fantastic|beautiful|delicious|perfect)\b")
SAMPLES, NEW_TOKENS, GOAL = 8, 8, 0.8


def train(steps=25, seed=0):
    """Each step's mean reward, until it reaches GOAL."""
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # In eval mode there is no dropout, so the policy that trains is the one that sampled.
    model = attach(AutoModelForCausalLM.from_pretrained(MODEL).to(device).eval())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    loss_fn, end = PolicyLoss("grpo"), tokenizer.eos_token_id
    prompts = [prompt for prompt in PROMPTS for _ in range(SAMPLES)]
    batch = tokenizer(prompts, return_tensors="pt").to(device)
    start, history = batch.input_ids.shape[1], []

    for _ in (bar := tqdm(range(steps), desc=f"GRPO on {device}")):
        ids = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, pad_token_id=end)
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        rewards = torch.tensor([float(bool(POSITIVE.search(text.lower()))) for text in texts], device=device)

        # Train on what was sampled: not the prompt, nor the padding after the first end token.
        labels = ids.masked_fill((ids == end).cumsum(1) > 1, -100)
        labels[:, :start] = -100
        head_fn = partial(loss_fn, advantages=LogicalStep.group_advantages(rewards, prompts))
        out, _ = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels, head_fn=head_fn)
        out.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        history.append(rewards.mean().item())
        bar.set_postfix(reward=history[-1], entropy=out.metrics["entropy"].item())
        if history[-1] >= GOAL:
            break
    bar.close()
    print(f"Mean reward went from {history[0]:.2f} to {history[-1]:.2f} in {len(history)} steps. Last samples:")
    print(*map(repr, texts[::SAMPLES]), sep="\n")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25, choices=range(1, 1001), metavar="N", help="at most this many")
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
