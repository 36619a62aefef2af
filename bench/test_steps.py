"""Each row is checked against float64, and then timed in rounds that alternate with the floor's."""

import json
import os
import subprocess
import sys
from functools import lru_cache
from statistics import median

import pytest
import torch

from fused_head.profile.peak import with_peak

from . import measure
from .contenders import floors
from .jobs import problem_for
from .rows import ROWS
from .workloads import DEVICE, data_for

# A step gets as many rounds as fit in SECONDS, within these bounds.
FEWEST_ROUNDS, MOST_ROUNDS, SECONDS = 5, 41, 0.8 if DEVICE == "cuda" else 0
# The largest log-prob error and the gradients' relative L2 error. A peer's bounds only show that it ran the same job.
OUR_BOUNDS = {torch.bfloat16: (2e-4, 3.5e-3), torch.float16: (2e-4, 3.5e-3), torch.float32: (2e-4, 5e-6)}
PEER_BOUNDS = (0.5, 0.3)


@lru_cache(maxsize=1)
def floor_for(workload, with_teacher):
    return min(floors(workload, with_teacher), key=lambda floor: median(measure.seconds(floor) for _ in range(3)))


def check(row, errors):
    logp, gradient = OUR_BOUNDS[row.job.workload.dtype] if row.ours else PEER_BOUNDS
    if samples := dict(row.job.options).get("grad_samples"):
        # The estimate's own bound, which flat tails come near. Real rows at K = 256 must do far better.
        gradient = 7e-3 if row.job.workload.rollouts and samples == 256 else samples**-0.5
    # A token within rounding of a cutoff is kept in one precision and dropped in the other.
    truncated = {"top_k", "top_p"} & dict(row.job.options).keys()
    assert errors.get("logp_p99" if truncated else "logp", 0) <= logp
    assert all(errors.get(name, 0) <= gradient for name in ("d_hidden", "d_weight"))


def started(row, record, labels):
    """The row's step, once it has run. A contender that cannot is listed with the reason."""
    try:
        step = row.contender(row.job)
        measure.finished(step)
        return step
    except ImportError as error:
        record["absent"] = f"needs {error.name or getattr(error.__cause__, 'name', 'another package')}"
    except torch.OutOfMemoryError:
        record["absent"] = "out of memory"
    except (NotImplementedError, AssertionError, ValueError) as error:
        if row.ours:
            raise
        record["absent"] = str(error) if type(error) is NotImplementedError else "refuses this shape"
    record.update(labels)
    pytest.skip(record["absent"])


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.table}: {row.name}")
def test_step(benchmark, record, row):
    if DEVICE != "cuda" and (
        row.job.workload.real or row.job.workload.rollouts or row.table in ("steady", "scaling", "heads")
    ):
        pytest.skip("too slow to time on the CPU")
    # It is recorded at the end, so that a row that fails or is interrupted replaces no saved one.
    found = dict(table=row.table, name=row.name, ours=row.ours, tokens=data_for(row.job.workload).ids.numel())
    step = started(row, record, found)
    # A graph's replay allocates nothing, and the CPU's count of memory cannot see into compiled code.
    if row.contender.__name__ not in (("captured",) if DEVICE == "cuda" else ("full_logits_compiled", "liger_grpo")):
        found["peak_gib"] = with_peak(step, DEVICE)[1] / 2**30
    found["errors"] = measure.errors(step(), problem_for(row.job).exact)
    check(row, found["errors"])

    baseline, beside = (
        row.baseline(row.job) if row.baseline else floor_for(row.job.workload, row.table == "distillation"),
        [],
    )
    rounds = min(max(int(SECONDS / measure.seconds(step)), FEWEST_ROUNDS), MOST_ROUNDS)
    benchmark.group = row.table

    def before():
        *_, last = (measure.seconds(baseline) for _ in range(row.lead + 1))
        beside.append(last)
        for _ in range(row.lead):
            measure.finished(step)

    benchmark.pedantic(measure.finished, (step,), setup=before, rounds=rounds, warmup_rounds=1)
    times, beside = benchmark.stats.stats.data, beside[-rounds:]
    ratios = [ours / theirs / (row.job.loops or 1) for ours, theirs in zip(times, beside, strict=True)]
    record.update(found, ms=1e3 * median(times), baseline_ms=1e3 * median(beside), ratio=median(ratios))
    record.update(launch_us=1e6 * measure.launch_seconds())


@pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU compiles kernels")
def test_cold_start(record, tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-m", "bench.cold"], env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    )
    record.update(table="cold", name="an empty Triton cache", **json.loads(output))
    assert record["first_kernels"] > 0 == record["later_kernels"]
