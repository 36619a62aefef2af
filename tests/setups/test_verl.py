"""verl's FSDP and Megatron engines through the plug-in, on gloo ranks, against stock verl on full logits."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(find_spec("hydra") is None, reason="needs the setups extra")
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "FUSED_HEAD_VERL": "1",
    "FUSED_HEAD_VERL_ENGINE_OPTIONS": '{"chunk_size": 6}',
}


@pytest.mark.parametrize(
    ("worker", "ranks", "names"),
    [
        ("verl_worker", 2, []),
        ("verl_worker", 4, ["FSDP2, hybrid", "FSDP2, Ulysses, top-K distillation", "DTensor, Shard(1)"]),
        ("verl_megatron_worker", 2, []),
    ],
    ids=["FSDP on 2 ranks", "FSDP on 4 ranks", "Megatron"],
)
def test_the_plug_in_is_as_near_to_float64_as_stock_verl(worker, ranks, names, tmp_path):
    command = [sys.executable, "-m", f"tests.setups.{worker}", str(ranks), tmp_path, *names]
    subprocess.run(command, env=os.environ | ENVIRONMENT, timeout=1200, check=True)
    for rank in range(ranks):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert outcomes
        # In float32, stock verl's own error varies twofold with the seed, so the bound is its worst in that dtype.
        worst = defaultdict(float)
        for name, outcome in outcomes.items():
            assert isinstance(outcome, dict), f"{name}: {outcome}"
            for what, error in outcome["stock"].items():
                assert error < (0.05 if "bf16" in name else 1e-5), f"{name}: {outcome}"
                worst[what, "bf16" in name] = max(worst[what, "bf16" in name], error)
        for name, outcome in outcomes.items():
            for what, error in outcome["ours"].items():
                assert error <= 1.5 * worst[what, "bf16" in name], f"{name}: {outcome}"
            if "MTP" in name:
                # Its forward pass takes every token, and its backward pass three matmuls for those with a gradient.
                assert outcome["matmuls"][1] - outcome["matmuls"][0] <= 5 + 1e-9, f"{name}: {outcome}"
            elif "DTensor" not in name:
                # For each token that the loss reads: in the old policy's pass, and in training.
                assert outcome["matmuls"] == [1, 4 if "recomputed" in name else 3], f"{name}: {outcome}"
