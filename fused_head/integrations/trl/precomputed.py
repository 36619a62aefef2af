"""DPO's and KTO's `precompute_ref_log_probs`, which TRL's head has scored before ours is put in.

In 16 bits the two heads round differently, so a policy equal to its reference would start with a margin.
"""

import warnings
from typing import Any

import torch

HOOKS = ("_precompute_ref_logps", "_precompute_model_hash")
COLUMNS = {"ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps"}


def precompute_again(trainer: Any, engine_options: dict[str, Any]) -> None:
    if not getattr(trainer.args, "precompute_ref_log_probs", False):
        return
    if (cause := _why_not(trainer)) is not None:
        warnings.warn(
            "fused_head cannot score the precomputed reference again, so in 16 bits each margin carries the rounding "
            f"of TRL's head: {cause}.",
            stacklevel=3,
        )
        return
    args = trainer.args
    # TRL caches the log-probs on disk under this hash, and must not mix those of two heads.
    trainer._precompute_model_hash = f"{trainer._precompute_model_hash} fused_head {sorted(engine_options.items())}"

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


def _why_not(trainer: Any) -> str | None:
    if missing := [name for name in HOOKS if not hasattr(trainer, name)]:
        return f"this release of TRL has no {missing[0]}; turn precompute_ref_log_probs off"
    if trainer.ref_model is not None or hasattr(trainer.model, "peft_config"):
        return None
    if trainer.state.global_step > 0:
        return "training has changed that model; call accelerate_trainer before train"
    return "under FSDP TRL has freed that model; give the trainer a ref_model" if trainer.is_fsdp_enabled else None
