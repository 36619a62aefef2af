"""Every scenario of `scenarios.py`, on 2 and on 4 gloo ranks. One set of processes runs them all."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest

from .scenarios import SCENARIOS


@cache
def outcomes(ranks, folder):
    command = [sys.executable, "-m", "tests.ranks.scenarios", str(ranks), str(folder)]
    subprocess.run(
        command,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "1"},
        timeout=600,
        check=True,
    )
    return [json.loads((folder / f"{ranks}-{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(2, marks=pytest.mark.xdist_group("2 ranks")),
        pytest.param(4, marks=[pytest.mark.xdist_group("4 ranks"), pytest.mark.slow]),
    ],
)
def test_scenario(tmp_path_factory, ranks, name):
    for outcome in outcomes(ranks, tmp_path_factory.getbasetemp()):
        assert outcome[name] is None, outcome[name]


@pytest.mark.gpu
@pytest.mark.parametrize("process_group", ["gloo", "nccl"])
def test_on_a_gpu(tmp_path, process_group):
    subprocess.run([sys.executable, "-m", "tests.ranks.on_gpu", process_group, tmp_path], timeout=300, check=True)
