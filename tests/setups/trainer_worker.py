"""Two steps of transformers' `Trainer`, stock and accelerated, on two gloo ranks. `test_trainer.py` starts this."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fused_head import accelerate_model

from ..integrations.models import gradient_error, tiny
from ..integrations.trainer_runs import SEVERAL_CHUNKS, examples, losses_of, trainer_of
from ..lazy_cases import formations
from .trl_worker import RANKS, SETUPS

WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp2": "FSDP", "zero3": "DeepSpeedEngine"}
# A family, whether it has LoRA, and the trainer's options. Qwen2's head is tied, and Phi's has a bias.
CASES = {
    "tied": ("qwen2", False, dict(data=examples(8, unlabelled=[2]), per_device_train_batch_size=1)),
    "own-counts": ("phi", False, dict(average_tokens_across_devices=False)),
    "experts": ("mixtral", False, {}),
    "lora": ("llama", True, {}),
    "loss outside": ("granite", False, dict(label_smoothing_factor=0.1)),
}


def model_of(case):
    family, lora, _ = CASES[case]
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    model = tiny(family, router_aux_loss_coef=0.3)
    return peft.get_peft_model(model, config) if lora else model


def train(model, setup, options, folder):
    """This rank's gradients as the optimiser gets them, the losses, and why any logits were formed."""
    found = []

    def record(optimizer, *_):
        grads = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
        shards = [grad.to_local() if isinstance(grad, DTensor) else grad for grad in grads if grad is not None]
        found.append({place: shard.clone() for place, shard in enumerate(shards)})

    trainer = trainer_of(model, folder, use_cpu=setup == "ddp", **options | SETUPS[setup])
    with register_optimizer_step_pre_hook(record), formations() as formed:
        trainer.train()
        evaluated = trainer.evaluate()["eval_loss"]
    assert type(trainer.model_wrapped).__name__.startswith(WRAPPERS[setup])
    return found, [*losses_of(trainer), evaluated], formed


def run(rank, setup, case, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    dist.init_process_group("gloo", init_method=f"file://{folder}/{case}.store", rank=rank, world_size=RANKS)
    if setup != "ddp":
        # accelerate offers FSDP and DeepSpeed only on accelerators, so it is told that these CPU ranks are GPUs.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_GPU)).start()
    if setup == "zero3":
        # DeepSpeed would compile a shared-memory all-reduce for CPUs. Without it, it uses gloo's.
        patch("deepspeed.comm.torch.build_shm_op", return_value=None).start()
    # Once a trainer has set up ZeRO-3, a new model would get other weights.
    stock, ours = model_of(case), accelerate_model(model_of(case), engine_options=SEVERAL_CHUNKS)
    expected, stock_losses, _ = train(stock, setup, CASES[case][2], folder)
    found, losses, formed = train(ours, setup, CASES[case][2], folder)
    errors = [gradient_error(*pair) for pair in zip(found, expected, strict=True)]
    print(f"{setup} {case}, rank {rank}: the worst gradient error is {max(errors):.1e}")
    assert len(errors) >= 2 and max(errors) < 1e-5
    assert losses == pytest.approx(stock_losses, rel=1e-5)
    assert not formed
    dist.destroy_process_group()


if __name__ == "__main__":
    setup, folder, *cases = sys.argv[1:]
    # Forked ranks share the imports, which take longer than the training.
    tiny()
    for case in cases or CASES:
        torch.multiprocessing.start_processes(run, (setup, case, Path(folder)), RANKS, start_method="fork")
