"""verl's Megatron engine on two gloo ranks, with the plug-in and on full logits. It is run as `verl_worker` is.

verl builds its models with Megatron-Bridge and Transformer Engine, which need a GPU. So the engine is given a small
`GPTModel`, and everything from `forward_backward_batch` on is verl's.
"""

import inspect
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from . import megatron_stand_ins as stand_ins

# verl 0.9.1 imports two names that megatron-core dropped in 0.20, for a patch of 0.12.
for name in ("async_utils", "filesystem_async"):
    sys.modules[f"megatron.core.dist_checkpointing.strategies.{name}"] = mock.MagicMock()

from .verl_worker import DISTILLATION, error, gradient_error, main, runs, scores_of  # noqa: E402

# isort: split
from verl.utils.megatron_utils import patch_engine_mtp, unwrap_model  # noqa: E402
from verl.workers.config import McoreEngineConfig  # noqa: E402
from verl.workers.engine.megatron import MegatronEngineWithLMHead  # noqa: E402

# In megatron-core 0.21, one of the wrappers that verl looks for is no class.
unwrap_model.__defaults__ = (tuple(kind for kind in unwrap_model.__defaults__[0] if isinstance(kind, type)),)


def engine_of(fused, packed, dtype, tied, tp, pp, cp, **options):
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2, hidden_size=32, num_attention_heads=4, normalization="RMSNorm", add_bias_linear=False,
        hidden_dropout=0.0, attention_dropout=0.0, init_method_std=0.2, use_cpu_initialization=True,
        transformer_impl="local", pipeline_dtype=dtype, tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp,
        context_parallel_size=cp, bf16=dtype == torch.bfloat16, **options,
    )  # fmt: skip
    config.variable_seq_lengths = True
    layer = get_gpt_layer_local_spec(normalization="RMSNorm")
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = stand_ins.Norm
    layer.submodules.self_attention.submodules.core_attention = stand_ins.Attention
    mtp = get_gpt_mtp_block_spec(config, layer, use_transformer_engine=False) if config.mtp_num_layers else None
    model = GPTModel(
        config, TransformerBlockSubmodules([layer] * (2 // pp), layer_norm=stand_ins.Norm), runs.VOCABULARY, 128,
        pre_process=parallel_state.is_pipeline_first_stage(), post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=tied, position_embedding_type="none",
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(), mtp_block_spec=mtp,
    )  # fmt: skip
    engine = object.__new__(MegatronEngineWithLMHead)
    engine.engine_config = McoreEngineConfig(use_fused_kernels=fused, use_remove_padding=packed)
    engine.model_config = SimpleNamespace(
        mtp=SimpleNamespace(enable=bool(mtp), enable_train=True, detach_encoder=False),
        hf_config=SimpleNamespace(architectures=["LlamaForCausalLM"]),
        tokenizer=SimpleNamespace(pad_token_id=0),
    )
    model = Float16Module(config, model) if config.bf16 else model.to(dtype)
    vars(engine).update(module=[model], tf_config=config, is_value_model=False, enable_routing_replay=False)
    engine._maybe_enable_fused_kernels()
    if mtp:
        patch_engine_mtp(engine.module, engine.model_config)
        # verl's own `_postprocess` lacks the keywords that megatron-core gained in 0.20.
        patched, names = model._postprocess, inspect.signature(model._postprocess).parameters
        model._postprocess = lambda **given: patched(**{name: given[name] for name in given.keys() & names})
    return engine


def actor(folder, tp=1, pp=1, cp=1, packed=True, tied=False, loss=runs.loss_of, teacher=None, **options):
    """The old policy's outputs, and the gradients of one batch. Stock verl in float64 is the reference."""
    stand_ins.cpu_for_cuda()
    stand_ins.mtp_without_transformer_engine()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, context_parallel_size=cp)
    rows = runs.rollouts(0, teacher, options.pop("temperatures", False))
    dtype = options.pop("dtype", torch.float32)
    settings = dict(calculate_entropy=True, use_dynamic_bsz=False, micro_batch_size_per_gpu=4)

    def run(fused, dtype=dtype):
        engine = engine_of(fused, packed, dtype, tied, tp, pp, cp, **options)
        batch_of = partial(runs.batch_of, rows, use_fused_kernels=fused, **settings)
        in_scoring, in_training = (runs.HeadMatmuls(runs.VOCABULARY // tp) for _ in range(2))
        with in_scoring:
            outputs = engine.infer_batch(batch_of(calculate_sum_pi_squared=True)).get("model_output", {})
        with in_training:
            engine.forward_backward_batch(batch_of(distillation_use_topk=bool(teacher)), loss(strategy="megatron"))
        dist.all_reduce(counts := torch.tensor([in_scoring.tokens, in_training.tokens], dtype=torch.float64))
        gradients = {name: weight.grad for name, weight in unwrap_model(engine.module[0]).named_parameters()}
        scores = scores_of({name: values.values() for name, values in outputs.items()}, rows)
        return scores, gradients, (counts / tp / runs.scored(rows).sum()).tolist()

    def errors(scores, gradients, _):
        found = {name: error(scores[name], values) for name, values in exact[0].items()}
        return {"gradients": gradient_error(gradients, exact[1]), "old policy": max(found.values(), default=0)}

    exact, ours = run(False, torch.float64), run(True)
    return dict(ours=errors(*ours), stock=errors(*run(False)), matmuls=ours[2])


ACTORS = {
    "tensor parallel": dict(tp=2, temperatures=True),
    "tensor and sequence parallel, tied": dict(tp=2, sequence_parallel=True, tied=True),
    "tensor parallel, in rows": dict(tp=2, packed=False, temperatures=True),
    "tensor parallel, gspo": dict(tp=2, loss=partial(runs.loss_of, "gspo")),
    "tensor parallel, top-K distillation": dict(tp=2) | DISTILLATION,
    "tensor parallel, bf16": dict(tp=2, dtype=torch.bfloat16),
    "tensor parallel, MTP": dict(tp=2, mtp_num_layers=1),
    "pipeline parallel": dict(pp=2),
    "context parallel": dict(cp=2, temperatures=True),
    "context parallel, top-K distillation": dict(cp=2) | DISTILLATION,
}

if __name__ == "__main__":
    main({name: partial(actor, **options) for name, options in ACTORS.items()})
