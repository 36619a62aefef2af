"""Our head against stock TRL on two CPU ranks, with a reference model or a teacher, and several chunks."""

import json
import os
import subprocess
import sys
from itertools import product

import pytest
import torch

# Each set-up's wrappers of the policy, and of the reference model or the teacher.
WRAPPERS = {
    "ddp": ["DistributedDataParallel", "{}"],
    "fsdp1": ["FullyShardedDataParallel"] * 2,
    "fsdp2": ["FSDP{}"] * 2,
    "zero2": ["DeepSpeedEngine"] * 2,
    "zero3": ["DeepSpeedEngine"] * 2,
}
# Qwen2's head is tied to its embeddings. Phi's is not, and has a bias, but on the CPU its LayerNorm fails under FSDP1
# in bf16, also in stock TRL.
CASES = {"qwen2-fp32": "Qwen2ForCausalLM", "phi-fp32": "PhiForCausalLM", "llama-bf16": "LlamaForCausalLM"}
ENVIRONMENT = dict(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
ENVIRONMENT |= dict(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")


@pytest.mark.parametrize("setup", WRAPPERS)
@pytest.mark.parametrize("trainer", ["grpo", "distillation"])
def test_two_steps_equal_stock_trl(tmp_path, trainer, setup):
    command = [sys.executable, "-m", "tests.setups.trl_worker", trainer, setup, str(tmp_path), *CASES]
    subprocess.run(command, env=os.environ | ENVIRONMENT, timeout=900, check=True)
    # Whether TRL shards a teacher under FSDP depends on its release.
    wrappers = WRAPPERS[setup][:1] if trainer == "distillation" and "fsdp" in setup else WRAPPERS[setup]
    for case, rank in product(CASES, range(2)):
        result = json.loads((tmp_path / case / f"{rank}.json").read_text())
        ours, stock, errors = result["ours"], result["stock"], result["errors"]
        print(f"{trainer} {setup} {case}, rank {rank}: the worst gradient error is {max(errors):.1e}")

        assert ours["wrappers"] == stock["wrappers"]
        assert ours["wrappers"][: len(wrappers)] == [each.format(CASES[case]) for each in wrappers]
        assert ours["starts_sharded"] == (setup == "zero3")
        assert not ours["warnings"]
        # Our head gave the gradient of two micro-batches in each of two steps.
        trained = [call for call in ours["calls"] if call["grad"]]
        assert len(trained) == 4 and len(errors) >= 2
        if trainer == "grpo":
            assert all(call["policy"] and call["chunks"] > 1 for call in trained)
            # It scored the reference too.
            assert any(not call["policy"] for call in ours["calls"]) and ours["logs"][1]["kl"] > 0

        if case.endswith("bf16"):
            # The stock head rounds its logits to bf16, and ours does not.
            assert all(error < 4 * torch.finfo(torch.bfloat16).eps for error in errors)
        else:
            assert all(error < 1e-5 for error in errors)
            for found, expected in zip(ours["logs"], stock["logs"], strict=True):
                assert found == pytest.approx(expected, rel=1e-4, abs=2e-5)
