"""Runs verl's own code through the plug-in on gloo ranks. Usage: python -m tests.setups.verl_worker RANKS FOLDER.

Each rank saves the errors of each scenario against dense float64, or its traceback, as FOLDER/RANK.json.
"""

import json
import re
import runpy
import sys
import traceback
from datetime import timedelta
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import verl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import AutoModelForCausalLM, Qwen2Config, Qwen2ForCausalLM
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA

from fused_head import token_stats
from fused_head.integrations import verl as plugin

VOCABULARY, TEMPERATURE, ENTROPY_COEF, KL_COEF, LEARNING_RATE, SEQUENCES = 101, 0.7, 0.1, 0.05, 0.1, 8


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
from verl.trainer.config import CheckpointConfig  # noqa: E402
from verl.utils import tensordict_utils  # noqa: E402
from verl.utils.experimental.torch_functional import FusedLinearForPPO  # noqa: E402
from verl.workers.config import ActorConfig, FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig  # noqa: E402
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead  # noqa: E402
from verl.workers.utils.losses import ppo_loss  # noqa: E402

STOCK_FORWARD = FusedLinearForPPO.forward


def error(found, exact):
    return float((found.detach().double() - exact).norm() / exact.norm())


def rollouts(step):
    """Every rank's sequences, of unequal lengths."""
    generator, rows = torch.Generator().manual_seed(step), []
    for index in range(SEQUENCES):
        prompt, length = 2 + index % 2, 3 + index % 4
        ids = torch.randint(VOCABULARY, (prompt + length,), generator=generator)
        old, ref, advantages = torch.randn(3, length, generator=generator)
        rows.append(
            dict(input_ids=ids, position_ids=torch.arange(len(ids)), prompts=ids[:prompt], responses=ids[prompt:])
            | dict.fromkeys(["response_mask", "loss_mask"], torch.ones(length, dtype=torch.long))
            | dict(old_log_probs=0.1 * old - 4.8, ref_log_prob=0.1 * ref - 4.8, advantages=advantages)
        )
    return rows


def dense_update(path):
    """Two SGD steps on verl's default loss, in one process, from full float64 logits. Returns the weights' change."""
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float64)
    start = {name: each.detach().clone() for name, each in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step in range(2):
        losses = []
        for row in rollouts(step):
            logits = model(row["input_ids"][None]).logits[0, len(row["prompts"]) - 1 : -1]
            policy, advantages = torch.distributions.Categorical(logits=logits / TEMPERATURE), row["advantages"]
            logps = policy.log_prob(row["responses"])
            ratio, gap = (logps - row["old_log_probs"]).exp(), row["ref_log_prob"] - logps
            loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
            loss = torch.where(advantages < 0, torch.minimum(loss, -3 * advantages), loss)
            losses.append(loss - ENTROPY_COEF * policy.entropy() + KL_COEF * (gap.exp() - gap - 1).clamp(max=10))
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        optimizer.step()
    return start, {name: each.detach() - start[name] for name, each in model.named_parameters()}


def verl_update(path, head, packed=True, dtype="fp32", **engine_config):
    """The weights after two steps of verl's FSDP engine. `head` is verl's `impl_backend`, or None for full logits."""
    model = HFModelConfig(
        path=path,
        load_tokenizer=False,
        override_config={"attn_implementation": "sdpa"},
        use_remove_padding=packed,
        use_fused_kernels=head is not None,
        fused_kernel_options={"impl_backend": head},
    )
    optimizer = FSDPOptimizerConfig(
        optimizer="SGD", lr=LEARNING_RATE, weight_decay=0.0, clip_grad=1e9, total_training_steps=2
    )
    engine_config = FSDPEngineConfig(use_torch_compile=False, mixed_precision={"param_dtype": dtype}, **engine_config)
    engine = FSDPEngineWithLMHead(model, engine_config, optimizer, CheckpointConfig())
    engine.initialize()
    actor = ActorConfig(
        strategy=engine_config.strategy,
        rollout_n=1,
        ppo_micro_batch_size_per_gpu=1,
        entropy_coeff=ENTROPY_COEF,
        use_kl_loss=True,
        kl_loss_coef=KL_COEF,
    )
    settings = dict(temperature=TEMPERATURE, global_batch_size=SEQUENCES, calculate_entropy=True, use_dynamic_bsz=False)
    settings |= dict(use_remove_padding=packed, use_fused_kernels=head is not None, micro_batch_size_per_gpu=2)
    for step in range(2):
        rows = rollouts(step)[dist.get_rank() :: dist.get_world_size()]
        batch = {key: torch.nested.nested_tensor([row[key] for row in rows], layout=torch.jagged) for key in rows[0]}
        with engine.train_mode():
            engine.train_batch(tensordict_utils.get_tensordict(batch, settings), partial(ppo_loss, actor))
    if engine_config.strategy == "fsdp2":
        return {name: each.full_tensor() for name, each in engine.module.named_parameters()}
    with FullyShardedDataParallel.summon_full_params(engine.module):
        return {name: each.clone() for name, each in engine.module.named_parameters()}


def actor_update(folder, tied=False, head="torch", **options):
    """The worst parameter's error in the update, with the plug-in and with stock verl."""
    path = str(folder / f"tied={tied}")
    start, exact = dense_update(path)

    def worst(head):
        # verl patches the model's class, which the dense run shares.
        with mock.patch.object(Qwen2ForCausalLM, "forward", Qwen2ForCausalLM.forward):
            weights = verl_update(path, head, **options)
        return max(error(weights[name] - start[name], exact[name]) for name in exact)

    plugin.enable(engine_options={"chunk_size": 4})
    with mock.patch.object(plugin, "token_stats", wraps=plugin.token_stats) as calls:
        ours = worst(head)
    assert calls.call_args.kwargs["chunk_size"] == 4
    # verl's Triton head needs a GPU, and its torch head fails where the head is an FSDP unit of its own.
    fused = head == "torch" and (tied or (options["strategy"] == "fsdp" and "wrap_policy" not in options))
    with mock.patch.object(FusedLinearForPPO, "forward", STOCK_FORWARD):
        return dict(ours=ours, stock=worst("torch" if fused else None))


def head_case(seed):
    """Hidden states, the weight, labels, and what makes a loss of the log-probs and entropy."""
    torch.manual_seed(0)
    weight = torch.randn(VOCABULARY - 1, 16) / 4
    torch.manual_seed(seed + 1)
    hidden, labels, factors = torch.randn(12, 16), torch.randint(len(weight), (12,)), torch.randn(2, 12)
    return hidden, weight, labels, lambda logps, entropy: factors[0] @ logps.float() + factors[1] @ entropy.float()


def dense_gradients(seed):
    hidden, weight, labels, loss = head_case(seed)
    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    policy = torch.distributions.Categorical(logits=hidden @ weight.T / TEMPERATURE)
    return torch.autograd.grad(loss(policy.log_prob(labels), policy.entropy()), (hidden, weight))


def sharded_head(folder, family, head, dim, fsdp=True):
    """verl's forward of a model `family`, with the head sharded along `dim` and a batch of its own on each rank."""
    plugin.enable()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    hidden, weight, labels, loss = head_case(rank)
    mesh, linear = init_device_mesh("cpu", (ranks,)), torch.nn.Linear(*weight.T.shape, bias=False)
    linear.weight = torch.nn.Parameter(weight if fsdp else distribute_tensor(weight, mesh, [Shard(dim)]))
    if fsdp:
        fully_shard(linear, mesh=mesh, shard_placement_fn=lambda weight: Shard(dim))
    model, weight = mock.MagicMock(lm_head=linear, _verl_fused_kernels_backend="torch"), linear.weight
    model.model.return_value.__getitem__.return_value = hidden.requires_grad_()[None]
    forward = getattr(import_module(f"verl.models.transformers.{family}"), f"forward_with_{head}_backend")
    out = forward(model, shift_labels=labels[None], temperature=TEMPERATURE, return_dict=True)
    loss(out.log_probs.flatten(), out.entropy.flatten()).backward()
    assert weight.grad.placements == weight.placements
    d_hidden, d_weight = zip(*map(dense_gradients, range(ranks)), strict=True)
    return dict(ours=max(error(hidden.grad, d_hidden[rank]), error(weight.grad.full_tensor(), sum(d_weight) / ranks)))


class GatherSequence(torch.autograd.Function):
    """What Megatron's `gather_from_sequence_parallel_region` computes."""

    @staticmethod
    def forward(ctx, rows):
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient.chunk(dist.get_world_size())[dist.get_rank()]


def megatron_module(name):
    """A fresh copy of one of verl's Megatron files, and the mocks that it has for Megatron, which needs a GPU."""
    file = Path(verl.__file__).parent / "models" / "mcore" / f"{name}.py"
    megatron = mock.MagicMock(
        gather_from_sequence_parallel_region=GatherSequence.apply,
        has_config_logger_enabled=lambda config: False,
        unwrap_model=lambda model: model,
        preprocess_packed_seqs=lambda ids, *args, **kwargs: (ids, None),
        postprocess_packed_seqs_for_dict_output=lambda mask, output, *args, **kwargs: vars(output),
    )
    megatron.parallel_state.get_tensor_model_parallel_group.return_value = dist.group.WORLD
    imported = re.findall(r"(?:from|import) (megatron[\w.]*)", file.read_text())
    mocks = dict.fromkeys(["megatron", *imported, "verl.models.mcore.util", "verl.utils.megatron_utils"], megatron)
    sys.modules.update(mocks)
    return runpy.run_path(file, run_name=f"verl.models.mcore.{name}")


def megatron_head(folder, caller, sequence_parallel):
    """Each of verl's three Megatron callers, with the vocabulary split over all ranks."""
    plugin.enable()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    hidden, weight, labels, loss = head_case(0)
    rows = slice(12 // ranks * rank, 12 // ranks * (rank + 1)) if sequence_parallel else slice(None)
    hidden, weight = hidden[rows, None].requires_grad_(), weight.chunk(ranks)[rank].requires_grad_()
    config = SimpleNamespace(sequence_parallel=sequence_parallel)
    model = mock.MagicMock(config=config, mtp_process=False, decoder=lambda **inputs: hidden)
    model.output_layer.weight, model._preprocess.return_value, ids = weight, [None] * 5, labels[None]
    module = megatron_module("model_forward_1f1b_overlap" if caller == "overlap" else "model_forward_fused")
    d_hidden, d_weight = dense_gradients(0)
    with mock.patch.object(plugin, "token_stats", keeping(outputs := [])):
        if caller == "hook":
            inputs = dict(hidden_states=hidden, output_layer=None, output_weight=weight, labels=ids, config=config)
            module["fused_output_processor"](**inputs, context=SimpleNamespace(temperature=TEMPERATURE))
        elif caller == "forward":
            module["_fused_GPTModel_forward"](model, ids, None, None, labels=ids, temperature=TEMPERATURE)
        else:
            module["gptmodel_forward_1f1b_overlap"](model, ids, None, ids, ids, ids, temperature=TEMPERATURE)
            model._postprocess(hidden, ids, None, ids, None, None, None)
    loss(outputs[0].logps, outputs[0].entropy).backward()
    return dict(ours=max(error(hidden.grad[:, 0], d_hidden[rows]), error(weight.grad, d_weight.chunk(ranks)[rank])))


def keeping(outputs):
    return lambda *args, **kwargs: outputs.append(token_stats(*args, **kwargs)) or outputs[-1]


HEAD_UNIT = {"min_num_params": 3000}
ACTOR_UPDATES = {
    "FSDP1": dict(strategy="fsdp"),
    "FSDP2, tied": dict(strategy="fsdp2", tied=True),
    "FSDP2": dict(strategy="fsdp2"),
    "FSDP2, padded": dict(strategy="fsdp2", packed=False),
    "FSDP2, Triton head": dict(strategy="fsdp2", head="triton"),
    "FSDP2, prefetch": dict(strategy="fsdp2", forward_prefetch=True, reshard_after_forward=False),
    "FSDP2, hybrid": dict(strategy="fsdp2", fsdp_size=2),
    "FSDP2, bf16": dict(strategy="fsdp2", dtype="bf16"),
    "FSDP1, head as a unit": dict(strategy="fsdp", wrap_policy=HEAD_UNIT),
    "FSDP1, head as a unit, use_orig_params": dict(strategy="fsdp", wrap_policy=HEAD_UNIT, use_orig_params=True),
    "FSDP1, bf16": dict(strategy="fsdp", dtype="bf16"),
}
SCENARIOS = {f"actor, {name}": partial(actor_update, **options) for name, options in ACTOR_UPDATES.items()}
for family, head, dim in product(["dense_common", "qwen3_5"], ["torch", "triton"], [0, 1]):
    SCENARIOS[f"{family}, {head} head, Shard({dim})"] = partial(sharded_head, family=family, head=head, dim=dim)
for head, dim in product(["torch", "triton"], [0, 1]):
    SCENARIOS[f"bare DTensor, {head} head, Shard({dim})"] = partial(
        sharded_head, family="dense_common", head=head, dim=dim, fsdp=False
    )
for caller, split in product(["hook", "forward", "overlap"], [False, True]):
    SCENARIOS[f"Megatron {caller}, sequence_parallel={split}"] = partial(
        megatron_head, caller=caller, sequence_parallel=split
    )


def run(rank, ranks, folder, names):
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    outcomes = {}
    for name in names or SCENARIOS:
        try:
            outcomes[name] = SCENARIOS[name](folder)
        except Exception:
            outcomes[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks, folder = int(sys.argv[1]), Path(sys.argv[2])
    for tied in (False, True):
        torch.manual_seed(0)
        sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=2, num_key_value_heads=2)
        config = Qwen2Config(
            vocab_size=VOCABULARY, num_hidden_layers=1, tie_word_embeddings=tied, initializer_range=0.1, **sizes
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / f"tied={tied}")
    # Forked ranks share the imports, which take longer than the training.
    torch.multiprocessing.start_processes(run, (ranks, folder, sys.argv[3:]), ranks, start_method="fork")
