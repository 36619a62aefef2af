"""One GRPO update on packed rows under FSDP2, on ranks with unequal data. Start it with torchrun."""

import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from fused_head import LogicalStep, PolicyLoss, attach

ROW_LENGTH, PROMPT_LENGTH = 48, 4
device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
group, rank = mesh.get_group(), mesh.get_rank()
torch.manual_seed(0)
config = LlamaConfig(vocab_size=1000, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
model = attach(LlamaForCausalLM(config).to(device))
for unit in (*model.model.layers, model):
    fully_shard(unit, mesh=mesh)
optimizer, loss_fn = torch.optim.AdamW(model.parameters()), PolicyLoss("grpo")


def pack(samples):
    """The model's inputs for one row. Its padding is a last sequence without labels, and may be all there is."""
    padding = torch.zeros(ROW_LENGTH - sum(map(len, samples)), dtype=torch.long)
    labels = [sample.masked_fill(torch.arange(len(sample)) < PROMPT_LENGTH, -100) for sample in samples]
    parts = dict(
        input_ids=[*samples, padding],
        position_ids=[torch.arange(len(part)) for part in (*samples, padding)],
        labels=[*labels, torch.full_like(padding, -100)],
    )
    return {name: torch.cat(part)[None].to(device) for name, part in parts.items()} | {"use_cache": False}


# The first rank has two samples, and each later one has seven more. They are all of the same two prompts.
torch.manual_seed(1 + rank)
samples = [torch.randint(1000, (length,)) for length in torch.randint(8, 24, (2 + 7 * rank,)).tolist()]
rewards = torch.rand(len(samples), device=device)
advantages = LogicalStep.group_advantages(rewards, torch.arange(len(samples)) % 2, group=group)

# Every rank gets as many micro-batches, as FSDP needs. Some of the first rank's are empty.
plan = LogicalStep.plan([len(sample) for sample in samples], ROW_LENGTH, group=group)
batches = [pack([samples[index] for index in indices]) for indices in plan]
step = LogicalStep.from_batches(batches, group=group)

pieces = []
for indices, batch in zip(plan, batches, strict=True):
    # One advantage for each sample. An empty micro-batch is one masked sequence, whose advantage is never read.
    own = advantages[indices] if indices else advantages.new_zeros(1)
    out, _ = model(**batch, head_fn=partial(loss_fn, advantages=own, step=step))
    step.scaled_loss(out, ranks=True).backward()
    pieces.append(out.metrics)
optimizer.step()

metrics = step.merge_metrics(pieces)
# On policy, the mean ratio is 1 only if the step counted just the real sequences.
assert abs(metrics["ratio_new_old"] - 1) < 1e-5
if rank == 0:
    print(f"{step.num_tokens} tokens in {step.num_sequences} sequences, and {len(plan)} micro-batches on each rank")
dist.barrier()
dist.destroy_process_group()
if device == "cpu":
    # gloo's threads outlive their group, and abort the process if they free a tensor while Python shuts down.
    sys.stdout.flush()
    os._exit(0)
