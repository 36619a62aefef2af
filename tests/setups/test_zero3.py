import os
import subprocess
import sys

from .test_trl import ENVIRONMENT


def test_a_sharded_teacher_and_lora_on_both_heads(tmp_path):
    command = [sys.executable, "-m", "tests.setups.zero3_worker", str(tmp_path)]
    subprocess.run(command, env=os.environ | ENVIRONMENT, timeout=600, check=True)
