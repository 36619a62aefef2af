"""`accelerate_model` against the stock model, under transformers' `Trainer` on two CPU ranks."""

import os
import subprocess
import sys

import pytest

from .test_trl import ENVIRONMENT


@pytest.mark.parametrize("setup", ["ddp", "fsdp2", "zero3"])
def test_two_steps_equal_the_stock_model(tmp_path, setup):
    command = [sys.executable, "-m", "tests.setups.trainer_worker", setup, str(tmp_path)]
    subprocess.run(command, env=os.environ | ENVIRONMENT, timeout=900, check=True)
