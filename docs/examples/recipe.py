"""A chat model learns to add by GRPO. Copy this file, and change the model, `make_task` and `reward_of`.

python recipe.py                          on the CPU, or on one GPU
torchrun --nproc-per-node 2 recipe.py     under FSDP2
"""

import argparse
import copy
import os
import random
import re
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from fused_head import LogicalStep, PolicyLoss, attach, token_stats

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On each rank, in each step: this many prompts, samples of each, and samples in a micro-batch.
PROMPTS, SAMPLES, MICRO_BATCH = 4, 6, 12
NEW_TOKENS, UPDATES, LEARNING_RATE = 12, 2, 1e-5
# The weight of the KL to the reference model falls from the first to the second.
BETAS = 0.04, 0.01
autocast = partial(torch.autocast, DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


def make_task():
    """A chat, and its answer."""
    a, b = random.randint(2, 9), random.randint(2, 9)
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a}+{b}?"}], a + b


def reward_of(completion, answer):
    """1 if the last number is the answer."""
    return float(re.findall(r"\d+", completion)[-1:] == [str(answer)])


def load(name, mesh):
    """The policy and its reference. Eval mode turns dropout off, so the policy that trains is the one that samples."""
    policy = attach(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE).eval())
    reference = copy.deepcopy(policy).requires_grad_(False)
    for model in (policy, reference) if mesh else ():
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
    return policy, reference


@torch.no_grad()
def roll_out(policy, tokenizer):
    """The model's inputs for some sampled completions, and their rewards."""
    chats, answers = zip(*(task for _ in range(PROMPTS) for task in [make_task()] * SAMPLES), strict=True)
    prompts = tokenizer.apply_chat_template(list(chats), add_generation_prompt=True, padding=True, return_tensors="pt")
    start, end = prompts.input_ids.shape[1], tokenizer.eos_token_id
    # The loss takes the samples to come from the plain softmax, whatever the model's own generation config says.
    sampling = dict(do_sample=True, temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0, eos_token_id=end)
    with autocast():
        ids = policy.generate(**prompts.to(DEVICE), **sampling, max_new_tokens=NEW_TOKENS, pad_token_id=end)
    completions = tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)
    rewards = torch.tensor(list(map(reward_of, completions, answers)), device=DEVICE)

    # Train on each completion up to and with its first end token.
    ends = (ids[:, start:] == end).long()
    mask = torch.cat([prompts.attention_mask, ends.cumsum(1) == ends], 1)
    labels = ids.masked_fill(mask == 0, -100)
    labels[:, :start] = -100
    return dict(input_ids=ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).relu(), labels=labels), rewards


def learn(policy, reference, optimizer, loss_fn, batch, rewards, group):
    """UPDATES updates on one batch. Returns the metrics of the last."""
    advantages = LogicalStep.group_advantages(rewards, torch.arange(len(rewards)) // SAMPLES)
    # Under FSDP, every rank must have as many micro-batches as the others.
    parts = torch.arange(len(rewards)).split(MICRO_BATCH)
    inputs = [{name: each[rows] for name, each in batch.items()} | {"use_cache": False} for rows in parts]
    step = LogicalStep.from_batches(inputs, group=group)
    given = [{"advantages": advantages[rows], "step": step} for rows in parts]
    with torch.no_grad(), autocast():
        for each, arguments in zip(inputs, given, strict=True):
            arguments["ref_logps"] = reference(**each, head_fn=token_stats)[0].logps

    for _ in range(UPDATES):
        pieces = []
        for each, arguments in zip(inputs, given, strict=True):
            with autocast():
                out, _ = policy(**each, head_fn=partial(loss_fn, **arguments))
            step.scaled_loss(out, ranks=True).backward()
            # The first update is on policy, so its log-probs are the later ones' old ones.
            arguments.setdefault("old_logps", out.logps.detach())
            pieces.append(out.metrics)
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return step.merge_metrics(pieces)


def train(model=MODEL, steps=24, seed=0):
    """Returns each step's mean reward and metrics."""
    mesh = init_device_mesh(DEVICE, (int(os.environ["WORLD_SIZE"]),)) if "WORLD_SIZE" in os.environ else None
    group, rank, ranks = (mesh.get_group(), mesh.get_rank(), mesh.size()) if mesh else (None, 0, 1)
    tokenizer, (policy, reference) = AutoTokenizer.from_pretrained(model, padding_side="left"), load(model, mesh)
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, fused=True)
    loss_fn, history = PolicyLoss("dapo"), []
    random.seed(seed * ranks + rank)
    torch.manual_seed(seed * ranks + rank)

    for index in (bar := tqdm(range(steps), desc=f"GRPO on {ranks} x {DEVICE}", disable=rank > 0)):
        loss_fn.beta = BETAS[0] + (BETAS[1] - BETAS[0]) * index / steps
        batch, rewards = roll_out(policy, tokenizer)
        metrics = learn(policy, reference, optimizer, loss_fn, batch, rewards, group)
        reward = rewards.mean() / ranks
        if mesh:
            dist.all_reduce(reward)
        shown = {"reward": reward, **{name: metrics[name] for name in ("entropy", "kl", "clip_ratio")}}
        history.append({name: each.item() for name, each in shown.items()})
        bar.set_postfix(history[-1])

    if rank == 0:
        print(f"Mean reward went from {history[0]['reward']:.2f} to {history[-1]['reward']:.2f}. The last sample:")
        print(repr(tokenizer.decode(batch["input_ids"][-1], skip_special_tokens=True)))
    if mesh:
        dist.barrier()
        dist.destroy_process_group()
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a chat model's name or folder")
    parser.add_argument("--steps", type=int, default=24, choices=range(1, 100_001), metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
    if "WORLD_SIZE" in os.environ and DEVICE == "cpu":
        # gloo's threads outlive their group, and abort the process if they free a tensor while Python shuts down.
        sys.stdout.flush()
        os._exit(0)
