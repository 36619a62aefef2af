"""A small Megatron model, its batches, and its training with its own head or with ours."""

from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel, utils
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from fused_head import DistillationLoss, Head, LogicalStep, PolicyLoss, token_stats
from fused_head.integrations.megatron import accelerate_model, output_processor

from . import megatron_stand_ins as stand_ins
from .megatron_stand_ins import DEVICE

MICRO_BATCHES = 2
# No label is in the last 56 rows, as in a padded vocabulary.
VOCABULARY, REAL_IDS, WIDTH, LENGTH = 256, 200, 64, 32
# A packed row has three sequences of 7, 12 and 5 tokens, with padding between them and after them.
CU_SEQLENS, CU_SEQLENS_PADDED = [0, 7, 19, 24], [0, 8, 20, 28]


def build(case, bf16):
    """The same weights at every call. A float32 model has a bf16 case's rounded ones."""
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    dtype = torch.bfloat16 if bf16 else torch.float32
    config = TransformerConfig(
        num_layers=2, hidden_size=WIDTH, num_attention_heads=4, normalization="RMSNorm", add_bias_linear=False,
        hidden_dropout=0.0, attention_dropout=0.0, init_method_std=0.2, use_cpu_initialization=True,
        transformer_impl="local", bf16=bf16, params_dtype=dtype, pipeline_dtype=dtype,
        tensor_model_parallel_size=case.tp, pipeline_model_parallel_size=case.pp, context_parallel_size=case.cp,
        finalize_model_grads_func=finalize_model_grads, **case.config,
    )  # fmt: skip
    layer = get_gpt_layer_local_spec(normalization="RMSNorm")
    parts = layer.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = stand_ins.Norm
    if case.packed or case.cp > 1:
        parts.self_attention.submodules.core_attention = stand_ins.Attention
    shared = dict(
        vocab_size=VOCABULARY, max_sequence_length=LENGTH, share_embeddings_and_output_weights=case.tied,
        pre_process=parallel_state.is_pipeline_first_stage(), post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="learned_absolute", pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )  # fmt: skip
    if case.hybrid:
        model = HybridModel(config, hybrid_spec(parts), hybrid_layer_pattern="*-", **shared)
    else:
        block = TransformerBlockSubmodules([layer] * (2 // case.pp), layer_norm=stand_ins.Norm)
        mtp = get_gpt_mtp_block_spec(config, layer, use_transformer_engine=False) if config.mtp_num_layers else None
        for depth in mtp.layer_specs if mtp else ():
            depth.submodules.enorm = depth.submodules.hnorm = depth.submodules.layer_norm = stand_ins.Norm
        model = GPTModel(config, block, mtp_block_spec=mtp, **shared)
    if case.bias:
        model.output_layer.bias = torch.nn.Parameter(torch.randn(VOCABULARY).chunk(case.tp)[model.tp_group.rank()])
    if case.frozen_head:
        model.output_layer.requires_grad_(False)
    model.to(DEVICE)
    if case.bf16:
        model.bfloat16().to(dtype)
    return Float16Module(config, model) if bf16 else model


def hybrid_spec(parts):
    def layer(*names):
        submodules = TransformerLayerSubmodules(**{name: getattr(parts, name) for name in names})
        return ModuleSpec(TransformerLayer, submodules=submodules)

    submodules = HybridStackSubmodules(
        attention_layer=layer("input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=layer("pre_mlp_layernorm", "mlp", "mlp_bda"),
        final_norm=stand_ins.Norm,
    )
    return ModuleSpec(HybridStack, submodules=submodules)


class Batch:
    """A micro-batch with whole sequences. `mine` cuts a tensor to this context-parallel rank's positions."""

    def __init__(self, case, seed):
        torch.manual_seed(seed)
        shape = (1 if case.packed else 3, LENGTH)
        self.ids, self.labels = torch.randint(REAL_IDS, (2, *shape)).to(DEVICE)
        self.positions = torch.arange(LENGTH).expand(shape).to(DEVICE)
        self.advantages = torch.randn(3).to(DEVICE)
        # In bf16, rounding would move some ratios across the clip's edge.
        self.old_logps = None if case.bf16 else (torch.randn(shape) - 6.8).to(DEVICE)
        self.teacher_hidden, self.teacher_head = torch.randn(*shape, WIDTH), 0.2 * torch.randn(VOCABULARY, WIDTH)
        self.teacher_hidden, self.teacher_head = self.teacher_hidden.to(DEVICE), self.teacher_head.to(DEVICE)
        sequences, bounds, self.packed = torch.arange(3)[:, None].expand(3, LENGTH), [0, LENGTH], None
        if case.packed:
            sequences = torch.tensor([[0] * 7 + [-1] + [1] * 12 + [2] * 5 + [-1] * 7])
            real, padded = (torch.tensor(each).int().to(DEVICE) for each in (CU_SEQLENS, CU_SEQLENS_PADDED))
            bounds, self.packed = [*CU_SEQLENS_PADDED, LENGTH], PackedSeqParams("thd", real, real, padded, padded)
        self.sequences = sequences.to(DEVICE)
        self.mask = ((torch.rand(shape) < 0.8) & (sequences >= 0)).float().to(DEVICE)
        if case.idle and seed % 100 == 11:
            self.mask.zero_()
        self.index = stand_ins.zigzag(bounds, parallel_state.get_context_parallel_rank() % case.cp, case.cp)
        self.index = (self.index if case.cp > 1 else torch.arange(LENGTH)).to(DEVICE)

    def mine(self, values):
        return None if values is None else values[:, self.index]

    def whole(self, values):
        """The other ranks' positions filled in, without a gradient."""
        own = values.new_zeros(self.labels.shape).index_copy(1, self.index, values)
        if len(self.index) == LENGTH:
            return own
        everyone = own.detach().clone()
        dist.all_reduce(everyone, group=parallel_state.get_context_parallel_group())
        return everyone + (own - own.detach())

    def call(self, model, **keywords):
        causal = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
        inputs = self.mine(self.ids), self.mine(self.positions), causal
        return model(*inputs, loss_mask=self.mine(self.mask), packed_seq_params=self.packed, **keywords)


def batches_of(case, step, rank):
    return [Batch(case, seed=100 * step + 10 * rank + each) for each in range(MICRO_BATCHES)]


def dense_loss(case, batch, logits):
    """The sum over a micro-batch's sequences of each one's mean loss, in plain PyTorch."""
    all_logps = logits.double().log_softmax(-1)
    logps = batch.whole(all_logps.gather(-1, batch.mine(batch.labels)[..., None])[..., 0])
    teacher = (batch.mine(batch.teacher_hidden).double() @ batch.teacher_head.double().T).log_softmax(-1)
    entropy = batch.whole(-(all_logps.exp() * all_logps).sum(-1))
    divergence = batch.whole((teacher.exp() * (teacher - all_logps)).sum(-1))
    log_ratio = logps - (logps.detach() if batch.old_logps is None else batch.old_logps)
    total = 0
    for number, advantage in enumerate(batch.advantages):
        live = (batch.sequences == number) & batch.mask.bool()
        ratio = (log_ratio[live].mean() if case.loss == "gspo" else log_ratio[live]).exp()
        if case.loss == "token_stats":
            total += (logps + 0.5 * entropy)[live].sum()
        elif case.loss == "distillation":
            total += divergence[live].mean()
        else:
            total += -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    return total


def own_head(case, step, batch, model):
    """Megatron's `forward_step`: the model's output, and a function from it to the loss and to what is compared."""
    labels = batch.mine(batch.labels)
    if case.loss == "drop-in":
        return batch.call(model, labels=labels), partial(masked_mean, batch)

    def loss_of(logits):
        loss = dense_loss(case, batch, logits).float() / step.num_sequences
        return loss * MICRO_BATCHES * parallel_state.get_data_parallel_world_size(), loss.detach()

    # Without labels, MTP makes its own from the ids. So it gets the labels, and the logits come from the hook.
    if utils.get_model_config(model).mtp_num_layers:
        return batch.call(model, labels=labels, output_processor=whole_logits), loss_of
    return batch.call(model, runtime_gather_output=True), loss_of


def whole_logits(hidden_states, output_layer, output_weight, **_):
    return output_layer(hidden_states, weight=output_weight, runtime_gather_output=True)[0].transpose(0, 1)


def masked_mean(batch, losses):
    assert losses.dtype == torch.float32 and losses.is_contiguous()
    mask = batch.mine(batch.mask)
    return (losses * mask).sum(), mask.sum().int(), losses.detach()


def our_head(case, step, batch, model):
    call = partial(batch.call, model, labels=batch.mine(batch.labels))
    if case.loss == "drop-in":
        hook = None if case.accelerated else output_processor(engine_options={"chunk_size": 32})
        return call(output_processor=hook), partial(masked_mean, batch)
    group = parallel_state.get_context_parallel_group() if case.cp > 1 else None

    def over_ranks(loss):
        loss = loss.detach().clone()
        if group is not None:
            dist.all_reduce(loss, group=group)
        return loss

    def loss_of(out):
        if case.config.get("calculate_per_token_loss"):
            return out.loss * step.num_tokens, batch.mine(batch.mask).sum().int(), over_ranks(out.loss)
        if case.loss != "token_stats":
            return step.scaled_loss(out, micro_batches=True, ranks=True), over_ranks(out.loss)
        loss = (out.logps + 0.5 * out.entropy).sum() / step.num_sequences
        return loss * MICRO_BATCHES * parallel_state.get_data_parallel_world_size(), over_ranks(loss)

    if case.loss == "token_stats":
        return call(output_processor=output_processor(token_stats)), loss_of
    if case.loss == "distillation":
        loss_fn = DistillationLoss("forward_kl", normalizer="sequence_mean")
        layer = utils.get_attr_wrapped_model(model, "output_layer")
        teacher_head = Head(batch.teacher_head.chunk(case.tp)[layer.tp_group.rank()], group=layer.tp_group)
        inputs = dict(teacher_hidden=batch.mine(batch.teacher_hidden), teacher_head=teacher_head)
    else:
        loss_fn = PolicyLoss(case.loss, epsilon_low=0.2, epsilon_high=0.2, chunk_size=32)
        inputs = dict(advantages=batch.advantages, old_logps=batch.mine(batch.old_logps))
    head_fn = partial(loss_fn, step=step, **inputs, **({"sequence_group": group} if group else {}))
    return call(output_processor=output_processor(head_fn)), loss_of


def train(case, head, bf16=False, updates=True):
    """By name, each step's losses and every parameter's `main_grad`, and how far the optimiser moved each weight."""
    model, overlap = build(case, bf16), bool(case.overlap)
    if case.accelerated and head is our_head:
        accelerate_model(model, engine_options={"chunk_size": 32})
    MTPLossLoggingHelper.tracker.clear()
    config, groups = model.config, ProcessGroupCollection.use_mpu_process_groups()
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=overlap, overlap_grad_reduce=overlap,
        overlap_param_gather=overlap, bucket_size=4096,
    )  # fmt: skip
    model = DistributedDataParallel(config, ddp_config, model, pg_collection=groups)
    if overlap:
        config.no_sync_func = model.no_sync
        # A large step makes a stale weight plain. A large eps keeps Adam from magnifying the rounding of gradients.
        options = OptimizerConfig(
            lr=0.1, adam_eps=0.1, weight_decay=0.0, clip_grad=0.0, bf16=bf16, params_dtype=config.params_dtype,
            use_distributed_optimizer=True, overlap_param_gather=True,
        )  # fmt: skip
        optimizer = get_megatron_optimizer(options, [model])
    trained = {name.replace("module.", ""): each for name, each in model.named_parameters() if each.requires_grad}
    start, results = {name: each.detach().clone() for name, each in trained.items()}, {}
    for number in range(1 + overlap):
        batches = batches_of(case, number, parallel_state.get_data_parallel_rank())
        step = LogicalStep.from_masks(
            [each.mask for each in batches],
            segment_ids=[each.sequences.contiguous() for each in batches],
            group=parallel_state.get_data_parallel_group(),
        )
        model.zero_grad_buffer()
        losses = get_forward_backward_func()(
            forward_step_func=lambda batches, model, step=step: head(case, step, next(batches), model),
            data_iterator=iter(batches), model=model, num_microbatches=MICRO_BATCHES, seq_length=LENGTH,
            micro_batch_size=len(batches[0].ids),
        )  # fmt: skip
        results |= {f"step {number}: {name}": each.main_grad.clone() for name, each in trained.items()}
        if losses:
            results[f"step {number}: losses"] = torch.stack(losses)
        if overlap and (updates or number == 0):
            assert optimizer.step()[0]
            optimizer.zero_grad()
    if logged := MTPLossLoggingHelper.tracker:
        results["MTP's logged losses"] = logged["loss_values"].clone()
        results["MTP's counts"] = torch.stack([logged["correct_values"], logged["total_values"]])
    if overlap and updates:
        model.disable_forward_pre_hook()
        results |= {f"update: {name}": each.detach() - start[name] for name, each in trained.items()}
    return results
