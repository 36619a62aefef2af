"""Each row is checked against float64, and then timed in rounds that alternate with the floor's."""

from functools import lru_cache
from statistics import median

import pytest
import torch

from . import measure
from .contenders import floors
from .jobs import problem_for
from .rows import ROWS
from .workloads import DEVICE

ROUNDS = 9
# The largest log-prob error and the gradients' relative L2 error. A peer's bounds only show that it ran the same job.
OUR_BOUNDS = {torch.bfloat16: (2e-4, 3.5e-3), torch.float16: (2e-4, 3.5e-3), torch.float32: (2e-4, 5e-6)}
PEER_BOUNDS = (0.5, 0.3)


@lru_cache(maxsize=1)
def floor_for(workload):
    return min(floors(workload), key=lambda floor: median(measure.seconds(floor) for _ in range(3)))


def check(row, errors):
    logp, gradient = OUR_BOUNDS[row.job.workload.dtype] if row.ours else PEER_BOUNDS
    # A token within rounding of a cutoff is kept in one precision and dropped in the other.
    truncated = {"top_k", "top_p"} & dict(row.job.options).keys()
    assert errors.get("logp_p99" if truncated else "logp", 0) <= logp
    assert all(errors.get(name, 0) <= gradient for name in ("d_hidden", "d_weight"))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.table}: {row.name}")
def test_step(benchmark, record, row):
    if row.job.workload.real and DEVICE != "cuda":
        pytest.skip("a real head is too slow to time on the CPU")
    record.update(table=row.table, name=row.name, ours=row.ours)
    try:
        step = row.contender(row.job)
        step()
    except ModuleNotFoundError as error:
        record["absent"] = f"needs {error.name}"
        pytest.skip(record["absent"])
    except torch.OutOfMemoryError:
        record["absent"] = "out of memory"
        pytest.skip(record["absent"])
    result, record["peak_gib"] = measure.with_peak(step)
    record["errors"] = measure.errors(result, problem_for(row.job).exact)
    del result
    check(row, record["errors"])

    floor, floor_times = floor_for(row.job.workload), []
    benchmark.group = row.table
    benchmark.pedantic(
        measure.finished,
        (step,),
        setup=lambda: floor_times.append(measure.seconds(floor)),
        rounds=ROUNDS,
        warmup_rounds=2,
    )
    times, floor_times = benchmark.stats.stats.data, floor_times[-ROUNDS:]
    ratios = [ours / bare / (row.job.loops or 1) for ours, bare in zip(times, floor_times, strict=True)]
    record.update(ms=1e3 * median(times), floor_ms=1e3 * median(floor_times), ratio=median(ratios))
