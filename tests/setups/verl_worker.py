"""verl's FSDP engine on gloo ranks, with the plug-in and on full logits.

Usage: python -m tests.setups.verl_worker RANKS FOLDER [SCENARIO ...]

Each rank saves FOLDER/RANK.json: for each scenario the errors against float64 and the matmuls, or a traceback.
"""

import json
import os
import sys
import traceback
import warnings
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import AttentionInterface, AutoModelForCausalLM
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class CPUPlatform(PlatformCUDA):
    """verl has no platform for the CPU, but lets one be set."""

    device_name = "cpu"
    device_module = mock.Mock(
        mem_get_info=lambda: (0, 0), memory_allocated=lambda: 0, memory_reserved=lambda: 0, is_available=lambda: False
    )

    def current_device(self):
        return torch.device("cpu")


set_platform(CPUPlatform())
# Where TRL is installed, verl imports a value head that TRL no longer has.
sys.modules["trl"] = None
# FSDP1 wants a GPU for the first broadcast of the weights, which gloo does as well.
mock.patch("torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states").start()

# These read the platform as they are imported.
from verl.models.transformers import monkey_patch  # noqa: E402
from verl.trainer.config import CheckpointConfig  # noqa: E402
from verl.utils.experimental.torch_functional import FusedLinearForPPO  # noqa: E402
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig  # noqa: E402
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead  # noqa: E402
from verl.workers.utils.losses import sft_loss  # noqa: E402

from ..integrations import verl_runs as runs  # noqa: E402
from ..integrations.models import gradient_error, tiny  # noqa: E402

# The second step is so long that the weights' own rounding does not hide an error in its gradient.
LEARNING_RATES = 0.1, 1000.0
TOP_K = dict(loss_mode="forward_kl_topk", use_policy_gradient=False)


def flash_attention(query, key, value, attention_mask, query_length, position_ids, softmax_scale, **_):
    """In place of the kernel that verl's Ulysses calls."""
    sequences = (position_ids[0] == 0).cumsum(0)
    mask = (sequences[:, None] == sequences).tril()
    heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=softmax_scale, enable_gqa=True)
    return mixed.transpose(1, 2)


def ulysses_attention(module, query, key, value, attention_mask, position_ids, scaling, **_):
    tokens_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
    attend = monkey_patch._ulysses_flash_attention_forward
    return attend(*tokens_first, None, None, position_ids=position_ids, softmax_scale=scaling), None


def all_to_all(outputs, inputs, group, async_op):
    """gloo has only the form with one tensor."""
    dist.all_to_all_single(received := torch.stack(outputs), torch.stack(inputs), group=group)
    outputs[:] = received


monkey_patch._flash_attention_forward, dist.all_to_all = flash_attention, all_to_all
AttentionInterface.register("ulysses", ulysses_attention)


def error(found, exact):
    return float((found.detach().double() - exact).norm() / exact.norm())


def saved_model(folder, family, lora):
    """The paths of a model and of its adapter, if it has one."""
    path = folder / f"{family}, lora={lora}"
    if dist.get_rank() == 0 and not path.exists():
        model = tiny(family, vocab_size=runs.VOCABULARY, pad_token_id=None)
        model.lm_head.weight.data /= 4
        model.save_pretrained(path)
        if lora:
            config = LoraConfig(
                r=16, target_modules=["q_proj", "lm_head"], init_lora_weights=False, task_type="CAUSAL_LM"
            )
            get_peft_model(model, config).save_pretrained(path / "adapter", save_embedding_layers=False)
    dist.barrier()
    return str(path), str(path / "adapter") if lora else None


def real_engine(path, adapter, fused, packed, dtype, **options):
    model = HFModelConfig(
        path=path,
        load_tokenizer=False,
        override_config={"attn_implementation": "ulysses" if "ulysses_sequence_parallel_size" in options else "sdpa"},
        use_remove_padding=packed,
        use_fused_kernels=fused,
        fused_kernel_options={"impl_backend": "triton"},
        lora_rank=16 if adapter else 0,
        lora_adapter_path=adapter,
    )
    optimizer = FSDPOptimizerConfig(optimizer="SGD", lr=0.1, weight_decay=0.0, clip_grad=1e9, total_training_steps=2)
    config = FSDPEngineConfig(use_torch_compile=False, mixed_precision={"param_dtype": dtype}, **options)
    engine = FSDPEngineWithLMHead(model, config, optimizer, CheckpointConfig())
    engine.initialize()
    return engine


def weights_of(model):
    if not isinstance(model, FullyShardedDataParallel):
        return {name: weight.detach().full_tensor() for name, weight in model.named_parameters()}
    with FullyShardedDataParallel.summon_full_params(model):
        return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def scores_of(outputs, rows):
    return {name: values[runs.scored(rows)] for name, values in outputs.items()}


def actor(
    folder, family="llama", lora=False, loss=runs.loss_of, form="nested", teacher=None, temperatures=False,
    packed=True, dtype="fp32", size=2, **options,
):  # fmt: skip
    """The old policy's pass, the reference's with any adapter turned off, and then two steps."""
    path, adapter = saved_model(folder, family, lora)
    steps = [runs.rollouts(step, teacher, temperatures) for step in range(2)]
    settings = dict(form=form, use_remove_padding=packed, calculate_entropy=True)
    scoring, training = (
        settings | {"calculate_sum_pi_squared": True},
        settings | {"distillation_use_topk": bool(teacher)},
    )

    def dense_model():
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float64)
        return PeftModel.from_pretrained(model, adapter, is_trainable=True).double() if lora else model

    start, trained = runs.bare_engine(dense_model(), False), runs.bare_engine(dense_model(), False)
    for rows, rate in zip(steps, LEARNING_RATES, strict=True):
        trained.module.zero_grad()
        runs.forward_step(trained, runs.batch_of(rows, **training), loss())[0].backward()
        torch.optim.SGD(trained.module.parameters(), rate).step()

    def change(weights):
        before = {name: weight for name, weight in start.module.named_parameters() if weight.requires_grad}
        return {name: (weights[name] - weight).detach() for name, weight in before.items()}

    def run(fused):
        engine = real_engine(path, adapter, fused, packed, dtype, **options)
        mine = slice(engine.get_data_parallel_rank(), None, engine.get_data_parallel_size())
        batch_of = partial(runs.batch_of, use_fused_kernels=fused, use_dynamic_bsz=False, micro_batch_size_per_gpu=size)
        in_scoring, in_training = runs.HeadMatmuls(), runs.HeadMatmuls()

        def scoring_error(counter):
            rows = steps[0][mine]
            with engine.eval_mode(), counter:
                outputs = engine.infer_batch(batch_of(rows, **scoring))["model_output"]
            found = scores_of({name: values.values() for name, values in outputs.items()}, rows)
            expected = scores_of(runs.forward_step(start, runs.batch_of(rows, **scoring), None)[1], rows)
            return max(error(found[name], expected[name]) for name in expected)

        # The first call checks the head with a few products of its own, which are not counted.
        errors = {"old policy": scoring_error(nullcontext())}
        with ExitStack() as stack:
            for owner in (engine, start.module) if lora else ():
                stack.enter_context(owner.disable_adapter())
            errors["reference"] = scoring_error(in_scoring)
        for rows, rate in zip(steps, LEARNING_RATES, strict=True):
            engine.optimizer.param_groups[0]["lr"] = rate
            with engine.train_mode(), in_training:
                engine.train_batch(batch_of(rows[mine], **training), loss())
        exact = change(dict(trained.module.named_parameters()))
        errors["update"] = gradient_error(change(weights_of(engine.module)), exact)
        dist.all_reduce(counts := torch.tensor([in_scoring.tokens, in_training.tokens / 2], dtype=torch.float64))
        return errors, (counts / runs.scored(steps[0]).sum()).tolist()

    (ours, matmuls), (stock, _) = run(True), run(False)
    return dict(ours=ours, stock=stock, matmuls=matmuls)


def sharded_weight(folder, dim):
    """A call of verl's head with a DTensor, and a batch of its own on each rank."""
    torch.manual_seed(0)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    weight, hidden, labels = torch.randn(100, 16) / 4, torch.randn(ranks, 12, 16), torch.randint(100, (ranks, 12))
    exact = weight.double().requires_grad_()
    torch.distributions.Categorical(logits=hidden.double() @ exact.T).log_prob(labels).mean().backward()
    sharded = distribute_tensor(weight, init_device_mesh("cpu", (ranks,)), [Shard(dim)]).requires_grad_()
    FusedLinearForPPO()(hidden[rank], sharded, labels[rank])[0].mean().backward()
    ours = error(sharded.grad.full_tensor(), exact.grad)
    (weight.requires_grad_() @ hidden.mT).log_softmax(1).gather(1, labels[:, None]).mean().backward()
    return dict(ours={"gradient": ours}, stock={"gradient": error(weight.grad, exact.grad)})


FSDP1, FSDP2 = dict(strategy="fsdp"), dict(strategy="fsdp2")
ULYSSES = dict(ulysses_sequence_parallel_size=2)
HEAD_UNIT = dict(wrap_policy={"min_num_params": 3000})
DISTILLATION = dict(loss=partial(runs.loss_of, distillation=TOP_K), teacher=runs.TOP_K, temperatures=True)
NO_CLIP = dict(clip_ratio_low=1.0, clip_ratio_high=1e9)
ACTORS = {
    "FSDP1": FSDP1,
    "FSDP1, head as a unit": FSDP1 | HEAD_UNIT,
    "FSDP1, head as a unit, use_orig_params": FSDP1 | HEAD_UNIT | dict(use_orig_params=True),
    "FSDP1, bf16": FSDP1 | dict(dtype="bf16"),
    "FSDP1, soft cap, temperatures": FSDP1 | dict(family="gemma2", temperatures=True),
    "FSDP1, Ulysses, logit scale": FSDP1 | ULYSSES | dict(family="cohere"),
    "FSDP1, LoRA": FSDP1 | dict(lora=True),
    "FSDP1, Ulysses, LoRA": FSDP1 | ULYSSES | dict(lora=True),
    "FSDP2": FSDP2,
    "FSDP2, tied": FSDP2 | dict(family="qwen2"),
    "FSDP2, in rows, padded responses": FSDP2 | dict(packed=False, form="padded", temperatures=True),
    "FSDP2, prefetch": FSDP2 | dict(forward_prefetch=True, reshard_after_forward=False),
    "FSDP2, hybrid": FSDP2 | dict(fsdp_size=2),
    "FSDP2, bf16": FSDP2 | dict(dtype="bf16"),
    "FSDP2, pad_to_length": FSDP2 | dict(pad_to_length=True, pad_to_length_bucket=16),
    "FSDP2, bias": FSDP2 | dict(family="phi"),
    "FSDP2, logit scale": FSDP2 | dict(family="granite"),
    "FSDP2, tied, LoRA": FSDP2 | dict(family="qwen2", lora=True),
    "FSDP2, gspo": FSDP2 | dict(loss=partial(runs.loss_of, "gspo")),
    "FSDP2, SFT": FSDP2 | dict(loss=lambda: partial(sft_loss, config=None), form="sft"),
    "FSDP2, top-K distillation": FSDP2 | DISTILLATION,
    "FSDP2, Ulysses, bias, temperatures": FSDP2 | ULYSSES | dict(family="phi", temperatures=True, form="padded"),
    "FSDP2, Ulysses, soft cap, pad_to_length": FSDP2
    | ULYSSES
    | dict(family="gemma2", pad_to_length=True, pad_to_length_bucket=16),
    "FSDP2, Ulysses, tied, LoRA": FSDP2 | ULYSSES | dict(family="qwen2", lora=True),
    "FSDP2, Ulysses, top-K distillation": FSDP2 | ULYSSES | DISTILLATION,
    # Each rank has several chunks, and no clip leaves a token without a gradient.
    "FSDP2, Ulysses, gspo, recomputed": FSDP2 | ULYSSES | dict(size=8, loss=partial(runs.loss_of, "gspo", **NO_CLIP)),
}
SCENARIOS = {name: partial(actor, **options) for name, options in ACTORS.items()}
SCENARIOS |= {f"DTensor, Shard({dim})": partial(sharded_weight, dim=dim) for dim in (0, 1)}


def run(rank, ranks, folder, scenarios):
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    outcomes = {}
    for name, scenario in scenarios.items():
        warnings.filterwarnings("ignore" if "recomputed" in name else "error", "fused_head")
        try:
            outcomes[name] = scenario(folder)
        except Exception:
            outcomes[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    # gloo's threads abort the process if they free a tensor while Python shuts down.
    os._exit(0)


def main(scenarios):
    ranks, folder = int(sys.argv[1]), Path(sys.argv[2])
    chosen = {name: scenarios[name] for name in sys.argv[3:] or scenarios}
    # Forked ranks share the imports, which take longer than the training.
    torch.multiprocessing.start_processes(run, (ranks, folder, chosen), ranks, start_method="fork")


if __name__ == "__main__":
    main(SCENARIOS)
