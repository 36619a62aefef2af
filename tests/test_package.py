"""The public names, what importing does, and the package as a user installs it."""

import ast
import inspect
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import fields
from pathlib import Path

import pytest

import fused_head
from fused_head import Head, LogicalStep, PolicyLoss, Tokens, attach, detach, objective, token_stats
from fused_head.output import LossOutput, TokenStats
from fused_head.profile.__main__ import main as profile

from .test_docs import ROOT, blocks

ENGINE = "temperature=1.0, top_k=None, top_p=None, chunk_size=None, max_workspace=None, backend='auto'"
SIGNATURES = {
    Head: "weight, *, bias=None, logit_scale=1.0, softcap=None, group=None",
    PolicyLoss: "loss_type='grpo', **options",
    PolicyLoss.forward: "self, hidden, head, token_ids, *, advantages=None, mask=None, old_logps=None, ref_logps=None, "
    "gen_logps=None, rollout_weights=None, cu_seqlens=None, segment_ids=None, sequence_group=None, temperature=None, "
    "support_ids=None, loop_weights=None, step=None, extras=None",
    token_stats: "hidden, head, token_ids, *, mask=None, cu_seqlens=None, segment_ids=None, support_ids=None, "
    f"entropy=True, full_logps=False, {ENGINE}",
    objective: "name, *, normalizer='token_mean', needs='token', entropy_gradient=False",
    LogicalStep.from_masks: "masks, *, cu_seqlens=None, segment_ids=None, group=None",
    LogicalStep.scaled_loss: "self, out, *, micro_batches=False, ranks=False, loss_scale=1.0",
    LogicalStep.merge_metrics: "self, pieces",
    LogicalStep.plan: "lengths, max_tokens, *, prompt_ids=None, padded=False",
    LogicalStep.group_advantages: "rewards, prompt_ids, *, scale=True, eps=0.0001, group=None",
    Tokens.sequence_sum: "self, values",
    Tokens.sequence_mean: "self, values",
    attach: "model",
    detach: "model",
}
FIELDS = {
    LossOutput: "loss logps entropy metrics",
    TokenStats: "logps entropy full_logps",
    Tokens: "logps entropy log_ratio ratio extras",
    LogicalStep: "num_tokens num_sequences",
}


def plain_signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))[1:-1]


def test_public_names():
    assert fused_head.__all__ == [
        "Head",
        "LogicalStep",
        "PolicyLoss",
        "Tokens",
        "attach",
        "detach",
        "objective",
        "token_stats",
    ]
    assert {each: plain_signature(each) for each in SIGNATURES} == SIGNATURES
    assert {kind: " ".join(each.name for each in fields(kind) if each.name[0] != "_") for kind in FIELDS} == FIELDS


def test_public_names_of_the_integrations():
    from fused_head.integrations import liger, trl, verl

    assert (liger.__all__, trl.__all__, verl.__all__) == (
        ["LigerFusedLinearGRPOLoss"],
        ["GRPOTrainer", "accelerate_trainer"],
        ["enable"],
    )
    assert plain_signature(trl.accelerate_trainer) == "trainer, *, max_workspace=None, backend='auto'"


def test_the_engine_imports_nothing_from_above():
    engine = ROOT / "fused_head" / "engine"
    for path in engine.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level <= len(path.relative_to(engine).parts) and "fused_head" not in (node.module or ""), (
                    path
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


def test_the_profile_splits_the_peak(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gemma2", "hidden_size": 128, "vocab_size": 8192}')
    profile([str(tmp_path), "--tokens", "2048", "--dtype", "float32", "--loss-type", "dr_grpo"])
    out, progress = capsys.readouterr()
    ours, full = ([float(each.replace(",", "")) for each in line.split()[-3:]] for line in out.splitlines()[-2:])
    assert ours[1] == full[1] == (2048 + 8192) * 128 * 4 / 2**20 and "round 1" in progress
    assert ours[0] == pytest.approx(ours[1] + ours[2], abs=0.11) and ours[0] < full[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hidden-size 4096 --vocab-size 1000 --tokens 99999999999", "does not fit the device"),
        ("--hidden-size 8", "both --hidden-size and --vocab-size"),
        ("--hidden-size 8 --vocab-size 0", "no whole number above 0"),
        ("--hidden-size 8 --vocab-size 9 --loss-type ppo", "choose one of"),
        ("--hidden-size 512 --vocab-size 90000 --max-workspace 1", "the least that works"),
        ("./no/such/folder", "no/such/folder"),
    ],
)
def test_the_profile_reports_bad_input_without_a_traceback(arguments, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        profile(arguments.split())
    assert stopped.value.code and message in capsys.readouterr().err


@pytest.mark.gpu
def test_the_profile_saves_a_timeline(tmp_path):
    import pickle

    profile(["--hidden-size", "64", "--vocab-size", "5000", "--timeline", str(tmp_path / "timeline")])
    assert any(pickle.loads((tmp_path / "timeline").read_bytes())["device_traces"])
