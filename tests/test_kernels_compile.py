"""The kernels compile for each architecture within its shared memory, once for all lengths. No GPU is needed."""

import json
import os
import subprocess
import sys

import pytest

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
KERNELS = {
    *("target_logits", "logit_tiles", "merge_tiles", "finish_exponentials", "logits_to_gradient", "scale_rows"),
    *("truncate_rows", "picked_products", "weighted_rows", "draw_entries", "logits_at_ids", "highest_places"),
    *("group_maxima", "group_logits", "logps_at_ids", "divergence_rows", "sum_tiles_again", "split_weight"),
}


@pytest.mark.parametrize(
    ("architecture", "variants"),
    [(90, ["first"]), *(pytest.param(each, [], marks=pytest.mark.slow) for each in SHARED_KIB)],
    ids=str,
)
def test_kernels_compile(architecture, variants):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.compile_kernels", str(architecture), *variants]
    report = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))
    assert {kernel["name"] for kernel in report["kernels"]} == KERNELS
    assert report["recompiled"] == 0
    for kernel in report["kernels"]:
        assert kernel["shared"] <= 1024 * SHARED_KIB[architecture] and not kernel["serialised"], kernel
        if architecture < 90 and kernel["name"] == "logit_tiles":
            assert kernel["pipelined_loads"] and not kernel["narrow_loads"], kernel
    if architecture == 90:
        # Two narrow programs share 228 KiB, and CUDA keeps 1 KiB for each. One alone takes 1.5 times as long.
        (narrow,) = (kernel for kernel in report["kernels"] if (kernel["name"], kernel["warps"]) == ("logit_tiles", 4))
        assert 2 * (narrow["shared"] + 1024) <= 228 * 1024
