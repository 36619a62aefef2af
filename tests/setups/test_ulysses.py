"""An attached model under DeepSpeed's own Ulysses, on two gloo ranks."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest


@pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs the setups extra")
def test_a_packed_row_gives_each_sequence_alone(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.ranks.ulysses", tmp_path],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"},
        timeout=300,
        check=True,
    )
