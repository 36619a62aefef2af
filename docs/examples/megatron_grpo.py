"""GRPO on a small Megatron model, which learns to sample even ids. Under torchrun, the ranks are tensor-parallel."""

import os
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from fused_head import LogicalStep, PolicyLoss
from fused_head.integrations.megatron import output_processor

VOCABULARY, PROMPTS, SAMPLES, PROMPT_LENGTH, LENGTH, MICRO_BATCH, STEPS = 128, 4, 16, 4, 8, 32, 20

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
groups, device = ProcessGroupCollection.use_mpu_process_groups(), torch.cuda.current_device()
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(0)

config = TransformerConfig(
    num_layers=2, hidden_size=64, num_attention_heads=4, hidden_dropout=0.0, attention_dropout=0.0,
    tensor_model_parallel_size=dist.get_world_size(), transformer_impl="local", use_cpu_initialization=True,
    finalize_model_grads_func=finalize_model_grads,
)  # fmt: skip
model = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH, pg_collection=groups).cuda()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), model, pg_collection=groups)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-3), [model])
loss_fn = PolicyLoss("grpo")


def run(model, ids, **keywords):
    positions = torch.arange(ids.shape[1], device=device)
    return model(ids, positions.expand_as(ids), (positions > positions[:, None])[None, None], **keywords)


@torch.no_grad()
def sample(ids):
    """Without `output_processor` the model returns logits. All ranks have one seed, and so the same samples."""
    while ids.shape[1] < LENGTH:
        logits = run(model, ids, runtime_gather_output=True)[:, -1]
        ids = torch.cat([ids, logits.softmax(-1).multinomial(1)], dim=1)
    return ids


def forward_step(step, micro_batches, model):
    ids, mask, advantages = next(micro_batches)
    head_fn = partial(loss_fn, advantages=advantages, step=step)
    out = run(model, ids[:, :-1], labels=ids[:, 1:], loss_mask=mask, output_processor=output_processor(head_fn))
    # Megatron calls this on the last pipeline stage. It then divides by the micro-batches, and averages the ranks.
    return out, lambda out: (step.scaled_loss(out, micro_batches=True, ranks=True), out.metrics)


for number in range(STEPS):
    prompt_ids = torch.arange(PROMPTS, device=device).repeat_interleave(SAMPLES)
    ids = sample(torch.randint(VOCABULARY, (PROMPTS, PROMPT_LENGTH), device=device)[prompt_ids])
    rewards = (ids[:, PROMPT_LENGTH:] % 2 == 0).float().mean(1)
    advantages = LogicalStep.group_advantages(rewards, prompt_ids)
    # Only the positions that predict a completion's token go through the head.
    masks = (torch.arange(1, LENGTH, device=device) >= PROMPT_LENGTH).expand(len(ids), -1).split(MICRO_BATCH)
    step = LogicalStep.from_masks(masks, group=groups.dp)

    model.zero_grad_buffer()
    optimizer.zero_grad()
    metrics = get_forward_backward_func()(
        forward_step_func=partial(forward_step, step),
        data_iterator=zip(ids.split(MICRO_BATCH), masks, advantages.split(MICRO_BATCH), strict=True),
        model=model, num_microbatches=len(masks), seq_length=LENGTH - 1, micro_batch_size=MICRO_BATCH,
    )  # fmt: skip
    optimizer.step()

    entropy = step.merge_metrics(metrics)["entropy"]
    if dist.get_rank() == 0:
        print(f"Step {number}: mean reward {rewards.mean():.2f}, entropy {entropy:.2f} over {step.num_tokens} tokens")
dist.destroy_process_group()
