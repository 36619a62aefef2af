"""verl's own actor update, model forwards and Megatron callers through the plug-in, on gloo ranks."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(find_spec("hydra") is None, reason="needs the setups extra")
ON_FOUR_RANKS = [
    "actor, FSDP2, hybrid",
    "bare DTensor, torch head, Shard(1)",
    "Megatron hook, sequence_parallel=False",
    "Megatron hook, sequence_parallel=True",
]


def holds(name, ours, stock=None):
    """A head alone is held to float32's error, and a whole update to that of stock verl."""
    if stock is None:
        return ours < 1e-6
    return ours < 1.5 * stock and stock < (0.05 if "bf16" in name else 1e-4)


@pytest.mark.parametrize(("ranks", "names"), [(2, []), (4, ON_FOUR_RANKS)], ids=["2 ranks", "4 ranks"])
def test_gradients_match_dense_float64(ranks, names, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.setups.verl_worker", str(ranks), tmp_path, *names],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        timeout=600,
        check=True,
    )
    for rank in range(ranks):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert outcomes
        for name, outcome in outcomes.items():
            assert isinstance(outcome, dict) and holds(name, **outcome), f"{name}: {outcome}"
