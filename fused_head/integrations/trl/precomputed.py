"""DPO's and KTO's `precompute_ref_log_probs`, which TRL's head has scored before ours is put in.

In 16 bits the two heads round differently, so a policy equal to its reference would start with a margin.
"""

from typing import Any

import torch

from ...engine import Settings
from ..hosts import missing_hook

HOOKS = ("_precompute_ref_logps", "_precompute_model_hash")
COLUMNS = {"ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps"}


def check_reference_is_kept(trainer: Any) -> None:
    if not _precomputes(trainer):
        return
    for name in HOOKS:
        if not hasattr(trainer, name):
            raise missing_hook("trl", f"{type(trainer).__name__}.{name}")
    if trainer.ref_model is not None or hasattr(trainer.model, "peft_config"):
        return
    problem = "With precompute_ref_log_probs=True our head must score the reference again"
    if trainer.state.global_step > 0:
        raise ValueError(f"{problem}, but training has changed that model; call accelerate_trainer before train.")
    if trainer.is_fsdp_enabled:
        raise ValueError(f"{problem}, but under FSDP TRL has freed that model; give the trainer a ref_model.")


def precompute_again(trainer: Any, settings: Settings) -> None:
    if not _precomputes(trainer):
        return
    args = trainer.args
    # TRL caches the log-probs on disk under this hash, and must not mix those of two heads.
    trainer._precompute_model_hash = f"{trainer._precompute_model_hash} fused_head {settings}"

    def scored(dataset: Any, name: str, batch_size: int) -> Any:
        if isinstance(dataset, dict):
            return {key: scored(each, key, batch_size) for key, each in dataset.items()}
        bare = dataset.remove_columns(sorted(COLUMNS.intersection(dataset.column_names)))
        return trainer._precompute_ref_logps(bare, name, args.precompute_ref_batch_size or batch_size)

    # A data loader draws a seed, which would shift the run's random numbers.
    with torch.random.fork_rng(devices=[]):
        trainer.train_dataset = scored(trainer.train_dataset, "train", args.per_device_train_batch_size)
        if trainer.eval_dataset is not None:
            trainer.eval_dataset = scored(trainer.eval_dataset, "eval", args.per_device_eval_batch_size)


def _precomputes(trainer: Any) -> bool:
    return getattr(trainer.args, "precompute_ref_log_probs", False)
