"""torchtitan's debug model on packed text, with the settings in the working directory's options.json."""

import json
from pathlib import Path

from torchtitan.components import data
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import Adam, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.validator import Validator
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.linear import Linear
from torchtitan.models.llama3 import build_model_config
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

OPTIONS = json.loads(Path("options.json").read_text())


def stock():
    parallelism = ParallelismConfig(**OPTIONS.get("parallelism", {}))
    model = build_model_config("debugmodel", seq_len=128, attn_backend="flex", parallelism=parallelism)
    model.layers, model.enable_weight_tying = model.layers[:2], OPTIONS.get("tied", False)
    model.local_compile_regions = OPTIONS.get("compiled", [])
    if "dtype" in OPTIONS:
        # A CPU has no matmul from bf16 to float32.
        for _, linear, *_ in model.traverse(Linear.Config):
            linear.inplace_wgrad_accum = False
    source = data.IndexedJsonlSource.Config(patterns=("data.jsonl",))
    documents = data.SingleDatasetConfig(source=source, processor=TextProcessor.Config())
    loader = data.GrainDataLoader.Config(dataset=data.ConcatThenSplitPackingConfig(dataset=documents), shuffle=False)
    # With a large epsilon, Adam does not magnify the rounding of a gradient near zero.
    optimizer = OptimizersContainer.Config(optimizers=[Adam.Config(pattern=".*", lr=1.0, eps=1.0)])
    training = TrainingConfig(
        num_tokens_per_microbatch_per_dp_rank=512,
        num_tokens_per_train_step=2048,
        max_context_length=128,
        steps=3,
        mixed_precision_param=OPTIONS.get("dtype", "float32"),
    )
    return Trainer.Config(
        model=model,
        loss=ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)),
        hf_assets_path=".",
        dump_folder="output",
        dataloader=loader,
        validator=Validator.Config(freq=3, steps=1, dataloader=loader),
        optim=Optim.Config(optimizer=optimizer, lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0)),
        training=training,
        parallelism=parallelism,
        checkpointer=CheckpointManager.Config(enable_first_step_checkpoint=True),
        metrics=MetricsProcessor.Config(log_freq=1, enable_tensorboard=True),
        debug=DebugConfig(seed=0),
    )


def ours():
    import fused_head_trainer

    return fused_head_trainer.with_fused_head(stock())


def ours_sharded():
    import fused_head_trainer

    return fused_head_trainer.with_sharded_fused_head(stock())


def ours_with_compiled_loss():
    config = ours()
    config.model.local_compile_regions = ["loss"]
    return config


def ours_with_inplace_wgrad():
    config = ours()
    config.model.lm_head.inplace_wgrad_accum = True
    return config
