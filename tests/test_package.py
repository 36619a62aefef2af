"""The public names, what importing does, and the package as a user installs it."""

import inspect
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import fields
from pathlib import Path

import fused_head
from fused_head import DistillationLoss, Head, LogicalStep, PolicyLoss, Tokens, attach, detach, objective, token_stats
from fused_head.losses.config import PARTS
from fused_head.losses.registry import find
from fused_head.output import DistillationOutput, LossOutput, TokenStats

from .test_docs import ROOT, blocks

ENGINE = (
    "temperature=1.0, top_k=None, top_p=None, chunk_size=None, max_workspace=None, backend='auto', grad_samples=None"
)
SIGNATURES = {
    Head: "weight, *, bias=None, logit_scale=1.0, softcap=None, group=None",
    PolicyLoss: "loss_type='grpo', **options",
    PolicyLoss.forward: "self, hidden, head, token_ids, *, advantages=None, mask=None, old_logps=None, ref_logps=None, "
    "gen_logps=None, rollout_weights=None, cu_seqlens=None, segment_ids=None, sequence_group=None, temperature=None, "
    "support_ids=None, score_ids=None, gen_score_logps=None, loop_weights=None, teacher_hidden=None, "
    "teacher_head=None, teacher_ids=None, teacher_logps=None, step=None, extras=None",
    token_stats: "hidden, head, token_ids, *, mask=None, cu_seqlens=None, segment_ids=None, support_ids=None, "
    f"score_ids=None, entropy=True, full_logps=False, top_logps=None, logsumexp=False, is_top1=False, "
    f"log_sum_sq_probs=False, {ENGINE}",
    fused_head.linear_cross_entropy: "input, linear_weight, target, *, linear_bias=None, weight=None, "
    "reduction='mean', ignore_index=-100, label_smoothing=0.0, z_loss_coef=0.0, mask=None, cu_seqlens=None, "
    "segment_ids=None, **engine_options",
    fused_head.accelerate_model: "model, *, head=None, label_smoothing=0.0, z_loss_coef=0.0, engine_options=None",
    DistillationLoss: "loss_type='forward_kl', **options",
    DistillationLoss.forward: "self, hidden, head, token_ids=None, *, mask=None, token_weights=None, "
    "teacher_hidden=None, teacher_head=None, teacher_ids=None, teacher_logps=None, cu_seqlens=None, segment_ids=None, "
    "sequence_group=None, step=None",
    objective: "name, *, normalizer='token_mean', needs='token', entropy_gradient=False",
    PolicyLoss.update: "self, **options",
    LogicalStep.from_batches: "batches, group=None",
    LogicalStep.from_masks: "masks, *, cu_seqlens=None, segment_ids=None, group=None",
    LogicalStep.scaled_loss: "self, out, *, micro_batches=False, ranks=False, loss_scale=1.0",
    LogicalStep.merge_metrics: "self, pieces",
    LogicalStep.plan: "lengths, max_tokens, *, prompt_ids=None, padded=False, group=None",
    LogicalStep.group_advantages: "rewards, prompt_ids, *, scale=True, eps=0.0001, group=None",
    Tokens.sequence_sum: "self, values",
    Tokens.sequence_mean: "self, values",
    attach: "model",
    detach: "model",
}
FIELDS = {
    LossOutput: "loss logps entropy metrics divergence",
    TokenStats: "logps entropy full_logps score_logps top_ids top_logps logsumexp is_top1 log_sum_sq_probs",
    DistillationOutput: "loss divergence logps metrics",
    Tokens: "logps entropy log_ratio ratio extras",
    LogicalStep: "num_tokens num_sequences",
}
PPO = "epsilon_low=0.2, epsilon_high=None, delta=None"
OWN_OPTIONS = {
    **dict.fromkeys(["grpo", "dapo", "bnpo", "dr_grpo", "luspo"], PPO),
    **dict.fromkeys(["gspo", "gspo_token"], "epsilon_low=0.0003, epsilon_high=0.0004, delta=None"),
    "reinforce": "",
    "cross_entropy": "label_smoothing=0.0",
    "cispo": "epsilon_high=5.0",
    "sapo": "sapo_temperature_pos=1.0, sapo_temperature_neg=1.05",
    "vespo": "vespo_k_pos=2.0, vespo_lambda_pos=3.0, vespo_k_neg=3.0, vespo_lambda_neg=2.0",
    "gmpo": "epsilon_low=0.4, epsilon_high=None",
    "clip_cov": f"{PPO}, clip_cov_ratio=0.0002, clip_cov_lb=1.0, clip_cov_ub=5.0",
    "kl_cov": "kl_cov_ratio=0.0002, ppo_kl_coef=0.1",
    **dict.fromkeys(["dppo_tv", "dppo_kl"], "epsilon_low=0.2, epsilon_high=None, delta=20.0"),
    "dro": f"dro_beta={inspect.Parameter.empty}",
    "score_centering": "score_centering_min=0.5, score_centering_max=5.0",
    "rltt": "loop_weight_exponent=0.0",
}
SHARED_OPTIONS = {
    "general": "importance_sampling_level, temperature=1.0, metrics='auto', pipeline_parallel=1",
    "engine": ENGINE.removeprefix("temperature=1.0, "),
    "normalizer": "normalizer, max_completion_length=None",
    "penalties": "beta=0.0, kl_estimator='k3', use_bias_correction_kl=True, entropy_coef=0.0, z_loss_coef=0.0",
    "selection": "top_entropy_quantile=1.0, off_policy_mask_threshold=None",
    "correction": "rollout_correction=None, force_on_policy_tis=False, truncated_importance_sampling_ratio=None, "
    "truncated_importance_sampling_ratio_min=None",
    "teacher": "distillation=None, distillation_coef=1.0, jsd_beta=0.5, tail='bucket', vocab_size=None, lk_eta=3.0",
}


def plain_signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))[1:-1]


def test_public_names():
    assert fused_head.__all__ == [
        "DistillationLoss",
        "DistillationOutput",
        "Head",
        "LogicalStep",
        "LossOutput",
        "PolicyLoss",
        "TokenStats",
        "Tokens",
        "accelerate_model",
        "attach",
        "detach",
        "linear_cross_entropy",
        "objective",
        "token_stats",
    ]
    assert {each: plain_signature(each) for each in SIGNATURES} == SIGNATURES
    assert {kind: " ".join(each.name for each in fields(kind) if each.name[0] != "_") for kind in FIELDS} == FIELDS


def test_the_options_of_policy_loss_and_their_defaults():
    def own(name):
        return ", ".join(f"{option}={each.default}" for option, each in find(name).options.items())

    assert {name: own(name) for name in OWN_OPTIONS} == OWN_OPTIONS
    assert {name: plain_signature(part) for name, part in PARTS.items()} == SHARED_OPTIONS


def test_public_names_of_the_integrations():
    from fused_head.integrations import liger, megatron, trl, verl

    assert (liger.__all__, trl.__all__, verl.__all__) == (
        ["LigerFusedLinearCrossEntropyLoss", "LigerFusedLinearGRPOLoss", "LigerFusedLinearJSDLoss"],
        ["GRPOTrainer", "accelerate_trainer"],
        ["enable"],
    )
    assert megatron.__all__ == ["accelerate_model", "output_processor"]
    assert plain_signature(megatron.accelerate_model) == "model, *, engine_options=None"
    assert plain_signature(megatron.output_processor) == "head_fn=None, *, engine_options=None"
    assert (
        plain_signature(trl.accelerate_trainer) == "trainer, *, max_workspace=None, backend='auto', engine_options=None"
    )


def test_the_wheel_runs_the_first_example_alone(tmp_path):
    """Outside the checkout, with no Triton, no trainer and no CUDA."""
    source = tmp_path / "source"
    shutil.copytree(ROOT / "fused_head", source / "fused_head")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"py.typed", "LICENSE"} <= {Path(name).name for name in wheel.namelist()}
        wheel.extractall(tmp_path / "site")
    code = f"""
import sys
sys.modules["triton"] = None
import fused_head, torch
assert "site" in fused_head.__file__ and fused_head.__version__ == "{fused_head.__version__}"
assert not torch.cuda.is_initialized() and not {{"transformers", "trl", "peft", "verl"}} & sys.modules.keys()
{blocks(ROOT / "README.md", "python")[0]}
from fused_head.profile.__main__ import main
main(["--hidden-size", "8", "--vocab-size", "50"])
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}
    assert b"workspace MiB" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
