"""One GSPO update under FSDP2, with the head in its own unit. Start it with torchrun, on GPUs or on the CPU."""

import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from fused_head import LogicalStep, PolicyLoss, attach

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
config = LlamaConfig(vocab_size=1000, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
model = attach(LlamaForCausalLM(config).to(device))
for unit in (*model.model.layers, model.lm_head, model):
    fully_shard(unit, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())

# Each rank has its own samples, of the same two prompts.
torch.manual_seed(1 + dist.get_rank())
ids, rewards, group = torch.randint(1000, (4, 32), device=device), torch.rand(4, device=device), mesh.get_group()
advantages = LogicalStep.group_advantages(rewards, [0, 0, 1, 1], group=group)
batch = dict(input_ids=ids, labels=ids)
step = LogicalStep.from_batches([batch], group=group)

out, _ = model(**batch, head_fn=partial(PolicyLoss("gspo"), advantages=advantages, step=step))
step.scaled_loss(out, ranks=True).backward()
optimizer.step()

metrics = step.merge_metrics([out.metrics])
if dist.get_rank() == 0:
    print(f"{metrics['num_tokens']:.0f} tokens on {dist.get_world_size()} ranks, entropy {metrics['entropy']:.3f}")
dist.barrier()
dist.destroy_process_group()
if device == "cpu":
    # gloo's threads outlive their group, and abort the process if they free a tensor while Python shuts down.
    sys.stdout.flush()
    os._exit(0)
