"""`accelerate_model` against the stock model, compiled, and under transformers' `Trainer` on two CPU ranks."""

import os
import subprocess
import sys

import pytest
import torch

from ..integrations.models import batch, tiny
from ..integrations.test_accelerate_model import accelerated, assert_same
from .test_trl import ENVIRONMENT


@pytest.mark.parametrize("setup", ["ddp", "fsdp2", "zero3"])
def test_two_steps_equal_the_stock_model(tmp_path, setup):
    command = [sys.executable, "-m", "tests.setups.trainer_worker", setup, str(tmp_path)]
    subprocess.run(command, env=os.environ | ENVIRONMENT, timeout=900, check=True)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_torch_compile(fullgraph):
    torch.compiler.reset()
    stock = tiny("granite").train()
    ours = accelerated(stock)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=fullgraph)
    for seed, count in enumerate([40, 25]):
        inputs = batch(seed) | dict(num_items_in_batch=torch.tensor(count))
        assert_same(ours, compiled(**inputs).loss, stock, stock(**inputs).loss)
