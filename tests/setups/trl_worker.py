"""Two steps of a stock TRL trainer and of ours, on two gloo ranks. `test_trl.py` starts this, and reads its results."""

import json
import os
import sys
import warnings
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fused_head.integrations.trl.distillation import DivergenceCall
from fused_head.integrations.trl.scoring import FusedCall

from ..integrations.models import gradient_error, tiny
from ..integrations.trl_runs import (
    PROMPTS,
    ChunkedGRPOTrainer,
    accelerated,
    build,
    logs_of,
    rollouts,
    saved,
    trl,
    whole_error,
)

RANKS = 2


def fsdp(version):
    return dict(fsdp=True, fsdp_config=dict(version=version, sync_module_states=False))


def zero(stage):
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    # With a threshold of 0, even a tiny head is empty outside its own forward.
    sharding = dict(stage=stage, stage3_param_persistence_threshold=0, reduce_bucket_size=10**5)
    sharding |= dict(allgather_bucket_size=10**5)
    return dict(deepspeed=dict.fromkeys(sizes, "auto") | dict(zero_optimization=sharding, bf16=dict(enabled="auto")))


SETUPS = {"ddp": {}, "fsdp1": fsdp(1), "fsdp2": fsdp(2), "zero2": zero(2), "zero3": zero(3)}


def train(make, options, follow=None):
    """This rank's gradients as the optimiser gets them, and the logs. It steps by those in `follow`."""
    found = []

    def record(optimizer, *_):
        grads = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        shards = {place: each.to_local() if isinstance(each, DTensor) else each for place, each in enumerate(grads)}
        found.append({place: each.float().clone() for place, each in shards.items()})
        for place, each in follow[len(found) - 1].items() if follow else ():
            shards[place].copy_(each)

    trainer = build(make, data={"prompt": PROMPTS * 2}, **options)
    starts_sharded = trainer.model.get_output_embeddings().weight.numel() == 0
    with register_optimizer_step_pre_hook(record):
        trainer.train()
    other = trainer.ref_model if isinstance(trainer, trl.GRPOTrainer) else next(iter(trainer.teacher_models.values()))
    wrappers = [type(each).__name__ for each in (trainer.model_wrapped, other)]
    return found, dict(logs=logs_of(trainer), wrappers=wrappers, starts_sharded=starts_sharded)


def grpo(options, folder):
    """The stock trainer, ours, their options, and a patch that records the calls of our head in a list."""
    if options["bf16"]:
        # Off policy, bf16 rounding would pick a token's side of the clip, and so whether it has a gradient at all.
        options |= dict(num_iterations=1)
    options = rollouts(str(folder / "model"), folder, config=trl.GRPOConfig, beta=0.1, **options)
    calls, score = [], FusedCall.__call__

    def counted(call, *args, **kwargs):
        output = score(call, *args, **kwargs)
        calls.append(dict(policy="entropy" in call.outputs, grad=torch.is_grad_enabled()))
        calls[-1]["chunks"] = int(output.label_mask.sum()) / call.engine_options["chunk_size"]
        return output

    return trl.GRPOTrainer, ChunkedGRPOTrainer, options, patch.object(FusedCall, "__call__", counted), calls


def distillation(options, folder):
    options |= dict(config=trl.DistillationConfig, model=str(folder / "model"), folder=folder, max_completion_length=6)
    options |= dict(keywords=dict(teacher_model=str(folder / "teacher" / "model")), beta=0.5)
    options |= dict(teacher_model_init_kwargs=dict(device_map=None))
    calls, method = [], DivergenceCall.__call__

    @wraps(method)
    def counted(call, *args, **kwargs):
        calls.append(dict(grad=torch.is_grad_enabled()))
        return method(call, *args, **kwargs)

    def ours(*args, **kwargs):
        return accelerated(trl.DistillationTrainer(*args, **kwargs))

    return trl.DistillationTrainer, ours, options, patch.object(DivergenceCall, "__call__", counted), calls


TRAINERS = {"grpo": grpo, "distillation": distillation}


def run(rank, trainer, setup, precision, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    if setup != "ddp":
        # accelerate offers FSDP and DeepSpeed only on accelerators, so it is told that these CPU ranks are GPUs.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_GPU)).start()
        patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True).start()
    if setup.startswith("zero"):
        # DeepSpeed would compile a shared-memory all-reduce for CPUs. Without it, it uses gloo's.
        patch("deepspeed.comm.torch.build_shm_op", return_value=None).start()
    # At a lower temperature a tiny tied model repeats one token, which leaves no advantage and so no gradient.
    options = dict(use_cpu=setup == "ddp", bf16=precision == "bf16", temperature=5.0, **SETUPS[setup])
    options |= dict(model_init_kwargs=dict(device_map=None))
    make_stock, make_ours, options, counting, calls = TRAINERS[trainer](options, folder)
    expected, stock = train(make_stock, options)
    with counting, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        found, ours = train(make_ours, options, follow=expected)
    ours |= dict(calls=calls, warnings=[str(each.message) for each in warned if "fused_head" in str(each.message)])
    error = whole_error if precision == "bf16" else gradient_error
    errors = [error(*pair) for pair in zip(found, expected, strict=True)]
    (folder / f"{rank}.json").write_text(json.dumps(dict(stock=stock, ours=ours, errors=errors)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    trainer, setup, root, *cases = sys.argv[1:]
    for case in cases:
        (family, precision), folder = case.split("-"), Path(root) / case
        saved(tiny(family), folder)
        saved(tiny(family, seed=1, hidden_size=48), folder / "teacher")
        # Forked ranks share the imports, which take longer than the training.
        torch.multiprocessing.start_processes(run, (trainer, setup, precision, folder), RANKS, start_method="fork")
