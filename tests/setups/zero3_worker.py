"""Attached models under ZeRO-3 on two gloo ranks, against one process. `test_zero3.py` starts this."""

import os
import sys
from unittest.mock import patch

import deepspeed
import peft
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad

from fused_head import attach

from ..integrations.models import batch, gradient_error, gradients
from ..integrations.test_attach_distillation import dense_divergence, distil, models, teacher_arguments

RANKS = 2
# With limits of 0, even a tiny head is empty outside its own forward.
SHARDING = dict(stage=3, stage3_param_persistence_threshold=0, stage3_max_reuse_distance=0, reduce_bucket_size=10**5)
CONFIG = dict(train_micro_batch_size_per_gpu=1, zero_optimization=SHARDING, zero_allow_untested_optimizer=True)


def pair(lora):
    student, teacher = models(lora)
    if lora:
        config = peft.LoraConfig(r=2, target_modules=["lm_head", "q_proj"], init_lora_weights=False)
        student = peft.get_peft_model(student, config).eval()
    return student, teacher


def distillation(rank, lora):
    """With `lora`, both heads have an adapter. In the last step one rank has no token to score."""
    student, teacher = map(attach, pair(lora))
    optimizer = torch.optim.SGD([weight for weight in student.parameters() if weight.requires_grad], lr=0.0)
    student = deepspeed.initialize(model=student, optimizer=optimizer, config=CONFIG)[0]
    teacher = deepspeed.initialize(model=teacher, config=CONFIG)[0]
    for step, form in enumerate(["whole", "whole", "top", "whole"]):
        inputs, alone = batch(step, count=RANKS, length=12), pair(lora)
        if step == 3:
            inputs["labels"][0] = -100
        divergence, live = dense_divergence(*alone, form, **inputs)
        exact = gradients(alone[0], (divergence.sum(1) / live.sum(1).clamp(min=1)).mean())
        mine = {name: values[rank, None] for name, values in inputs.items()}
        given = teacher_arguments(teacher, form, mine)
        # Later steps may have prefetched it.
        assert step or teacher.module.lm_head.weight.numel() == 0
        student.backward(distil(student, given, mine).loss)
        found = {name: safe_get_full_grad(student.module.get_parameter(name)) for name in exact}
        assert gradient_error(found, exact) < 5e-6
        student.step()


def run(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    # DeepSpeed would compile a shared-memory all-reduce for CPUs. Without it, it uses gloo's.
    patch("deepspeed.comm.torch.build_shm_op", return_value=None).start()
    for lora in (False, True):
        distillation(rank, lora)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), RANKS, start_method="fork")
