"""A whole GRPO step of a Megatron model with random weights, under Megatron's DDP and optimiser, through each head."""

import gc
from functools import partial
from statistics import median

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fused_head import PolicyLoss
from fused_head.integrations.megatron import accelerate_model, output_processor
from fused_head.profile.peak import with_peak

from . import measure
from .workloads import DEVICE

pytest.importorskip("megatron.core")

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.ops.loss.backends import select_cross_entropy
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from tests.setups import megatron_stand_ins as stand_ins

# The sizes of Qwen3-0.6B. On the CPU they shrink, and the figures only show that it runs.
LAYERS, WIDTH, VOCABULARY, SHAPE = (28, 1024, 151_936, (8, 2048)) if DEVICE == "cuda" else (2, 64, 512, (8, 16))
ROUNDS = 5


def grpo(logps, advantages):
    return -((logps - logps.detach()).exp() * advantages[:, None]).mean(), logps.detach()


def own_head(call, advantages):
    return grpo(-call(), advantages)


def drop_in(call, advantages):
    return grpo(-call(output_processor=output_processor()), advantages)


def policy_loss(call, advantages):
    out = call(output_processor=output_processor(partial(PolicyLoss("grpo"), advantages=advantages)))
    return out.loss, out.logps.detach()


def float32_logits(call, advantages):
    def one_row(hidden, weight, labels):
        return -F.cross_entropy(hidden.float() @ weight.T, labels, reduction="none")

    def logps(hidden_states, output_weight, labels, **_):
        weight, rows = output_weight.float(), zip(hidden_states.unbind(1), labels, strict=True)
        return torch.stack([checkpoint(one_row, hidden, weight, ids, use_reentrant=False) for hidden, ids in rows])

    return grpo(call(output_processor=logps), advantages)


class Trainer:
    def __init__(self, mtp_num_layers=None, vocabulary=VOCABULARY):
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        config = TransformerConfig(
            num_layers=LAYERS, hidden_size=WIDTH, ffn_hidden_size=3 * WIDTH, num_attention_heads=16,
            num_query_groups=8, kv_channels=WIDTH // 8, normalization="RMSNorm", qk_layernorm=True,
            gated_linear_unit=True, activation_func=F.silu, add_bias_linear=False, hidden_dropout=0.0,
            attention_dropout=0.0, bf16=True, params_dtype=torch.bfloat16, transformer_impl="local",
            use_cpu_initialization=DEVICE == "cpu", finalize_model_grads_func=finalize_model_grads,
            mtp_num_layers=mtp_num_layers,
        )  # fmt: skip
        layer = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=True)
        # Without Transformer Engine, Megatron's attention would keep every score. This is flash attention.
        layer.submodules.self_attention.submodules.core_attention = stand_ins.Attention
        groups = ProcessGroupCollection.use_mpu_process_groups()
        mtp = get_gpt_mtp_block_spec(config, layer, use_transformer_engine=False) if mtp_num_layers else None
        self.gpt = GPTModel(
            config, layer, vocabulary, SHAPE[1], share_embeddings_and_output_weights=True, mtp_block_spec=mtp,
            position_embedding_type="rope" if DEVICE == "cuda" else "none", pg_collection=groups,
        ).to(DEVICE)  # fmt: skip
        ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        self.model = DistributedDataParallel(config, ddp_config, Float16Module(config, self.gpt), pg_collection=groups)
        options = OptimizerConfig(lr=1e-6, bf16=True, params_dtype=torch.bfloat16)
        self.optimizer = get_megatron_optimizer(options, [self.model])
        self.ids, self.labels = torch.randint(vocabulary, (2, *SHAPE), device=DEVICE)
        self.advantages = torch.randn(SHAPE[0], device=DEVICE)

    def backward(self, head, fusion=False, accelerated=False, rows=SHAPE[0]):
        """Fills `main_grad`, and returns the log-probs. `fusion` is Megatron's `cross_entropy_loss_fusion`."""

        def forward_step(_, model):
            ids, labels = self.ids[:rows], self.labels[:rows]
            positions = torch.arange(SHAPE[1], device=DEVICE).expand_as(ids)
            return head(partial(model, ids, positions, None, labels=labels), self.advantages[:rows]), tuple

        vars(self.gpt).pop("compute_language_model_loss", None)
        vars(self.gpt.output_layer).pop("_forward_impl", None)
        if accelerated:
            accelerate_model(self.model)
        self.gpt.vocab_parallel_cross_entropy = select_cross_entropy(fusion)
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        return get_forward_backward_func()(
            forward_step_func=forward_step, data_iterator=None, model=self.model, num_microbatches=1,
            seq_length=SHAPE[1], micro_batch_size=rows,
        )[0]  # fmt: skip

    def step(self, *head, **options):
        self.backward(*head, **options)
        assert self.optimizer.step()[0]

    def peak_gib(self, step):
        self.optimizer.zero_grad()
        return (torch.cuda.memory_allocated() + with_peak(step, DEVICE)[1]) / 2**30


HEADS = {
    "Megatron's head": (own_head,),
    "Megatron's head, cross_entropy_loss_fusion": (own_head, True),
    "output_processor()": (drop_in,),
    "output_processor(PolicyLoss)": (policy_loss,),
}
MTP_HEADS = {
    "Megatron's head": (own_head,),
    "Megatron's head, cross_entropy_loss_fusion": (own_head, True),
    "output_processor(PolicyLoss)": (policy_loss,),
    "accelerate_model": (own_head, False, True),
    "accelerate_model, output_processor(PolicyLoss)": (policy_loss, False, True),
}


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    gc.collect()
    stand_ins.mtp_without_transformer_engine(monkeypatch.setattr)
    if DEVICE == "cpu":
        stand_ins.cpu_for_cuda(monkeypatch.setattr)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    yield
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def errors_of(trainer, heads):
    """For each head, the largest error of a log-prob, and the largest relative error of a parameter's gradient."""
    exact_logps = trainer.backward(float32_logits)
    exact = {each: each.main_grad.clone() for each in trainer.model.parameters()}
    found = {}
    for name, head in heads.items():
        logps = trainer.backward(*head)
        gradients = torch.stack([(each.main_grad - truth).norm() / truth.norm() for each, truth in exact.items()])
        found[name] = (logps - exact_logps).abs().max().item(), gradients.max().item()
    return found


@pytest.mark.filterwarnings("error:fused_head")
@pytest.mark.parametrize(("table", "heads", "depths"), [("megatron", HEADS, None), ("megatron_mtp", MTP_HEADS, 1)])
def test_training_step(new_record, table, heads, depths):
    trainer = Trainer(depths)
    errors = errors_of(trainer, heads)
    own = errors["Megatron's head"]
    assert max(own) < 0.5 and all(logp <= 2 * own[0] and grad <= 2 * own[1] for logp, grad in errors.values()), errors

    steps = {name: partial(trainer.step, *head) for name, head in heads.items()}
    # The first step makes the optimiser's state.
    measure.finished(steps["Megatron's head"])
    rounds = [{name: measure.seconds(each) for name, each in steps.items()} for _ in range(ROUNDS)]
    for name, each in steps.items():
        seconds = median(times[name] for times in rounds)
        new_record().update(
            table=table, name=name, ms=1e3 * seconds, tokens_per_second=trainer.ids.numel() / seconds,
            peak_gib=trainer.peak_gib(each), errors={"logp": errors[name][0], "gradient": errors[name][1]},
        )  # fmt: skip


@pytest.mark.parametrize("vocabulary", [VOCABULARY, VOCABULARY // 4])
def test_growth_of_the_peak_under_mtp(new_record, vocabulary):
    """Without a term in tokens times vocabulary, twice the tokens add the same memory at either vocabulary."""
    trainer = Trainer(1, vocabulary)
    trainer.step(own_head, accelerated=True)
    for rows in (SHAPE[0], SHAPE[0] // 2):
        peak = trainer.peak_gib(partial(trainer.step, own_head, accelerated=True, rows=rows))
        new_record().update(
            table="megatron_growth", name=f"{rows * SHAPE[1]:,} tokens, V = {vocabulary:,}", peak_gib=peak
        )
