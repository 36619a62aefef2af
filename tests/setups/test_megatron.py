"""Megatron-core's own models, schedules, DDP and optimiser, on four gloo ranks. With a GPU they share it."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from fused_head import token_stats
from fused_head.integrations.megatron import output_processor

from .megatron_cases import CASES, ON_A_GPU, RANKS

pytestmark = pytest.mark.skipif(find_spec("megatron") is None, reason="needs the setups extra")
CUDA = torch.cuda.is_available()
JOBS = ON_A_GPU if CUDA else [list(CASES)]
# Megatron compiles some of its own small functions, which only takes time here.
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """By name, each rank's error or traceback, for the cases that are selected."""
    selected = {item.callspec.params["case"] for item in request.session.items if "case" in item.fixturenames}
    jobs = {tmp_path_factory.mktemp("megatron"): names for job in JOBS if (names := [n for n in job if n in selected])}
    worker = [sys.executable, "-m", "tests.setups.megatron_worker"]
    processes = [
        subprocess.Popen([*worker, str(rank), folder, *names], env=ENVIRONMENT)
        for folder, names in jobs.items()
        for rank in range(RANKS)
    ]
    deadline = time.monotonic() + 900
    try:
        for process in processes:
            process.wait(deadline - time.monotonic())
    finally:
        for process in processes:
            process.kill()
    files = (file for folder in jobs for file in folder.glob("outcomes.json"))
    return {name: each for file in files for name, each in json.loads(file.read_text()).items()}


@pytest.mark.parametrize("case", [name for job in JOBS for name in job])
def test_on_four_ranks(case, outcomes):
    assert case in outcomes, "the ranks stopped before this case"
    for outcome in outcomes[case]:
        assert isinstance(outcome, float), outcome


def test_the_example_learns():
    (line,) = re.findall(r"```sh\n(torchrun .*)\n```", Path("docs/megatron.md").read_text())
    *arguments, script = shlex.split(line)[1:]
    # NCCL refuses two ranks on one card.
    arguments.append("--nproc-per-node=1" if CUDA else "tests/setups/megatron_stand_ins.py")
    command = [sys.executable, "-m", "torch.distributed.run", *arguments, script]
    output = subprocess.check_output(command, env=ENVIRONMENT, text=True, timeout=600)
    rewards = [float(each) for each in re.findall(r"mean reward ([\d.]+)", output)]
    assert rewards[0] < 0.6 and rewards[-1] > 0.8, output


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("head_fn must be a function", dict(head_fn="grpo")),
        ("would not reach head_fn", dict(head_fn=token_stats, engine_options={"chunk_size": 8})),
        ("has no option 'chunks'", dict(engine_options={"chunks": 8})),
    ],
)
def test_bad_arguments(words, arguments):
    with pytest.raises((TypeError, ValueError), match=words):
        output_processor(**arguments)
