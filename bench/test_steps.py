"""Each row is checked against float64, and timed in turns with the floor."""

import json
import os
import subprocess
import sys
from functools import lru_cache
from statistics import median

import pytest
import torch

from fused_head.profile.peak import with_peak

from . import contenders, earlier, measure, precompile
from .jobs import exact_for
from .rows import ROWS, in_running_order
from .workloads import DEVICE, data_for

# A short step gets as many rounds as fit in SECONDS.
MOST_ROUNDS, SECONDS = 41, 0.12
# An earlier release that takes this many times as long is timed once.
MUCH_SLOWER = 4
# The largest log-prob error, and the relative L2 errors of dX and dW, by the hidden states' dtype.
OUR_BOUNDS = {
    torch.bfloat16: (2e-4, 3.5e-3, 5.5e-3),
    torch.float16: (2e-4, 3.5e-3, 3.5e-3),
    torch.float32: (2e-4, 5e-6, 5e-6),
}
# These only show that a peer ran the same job.
PEER_BOUNDS = (0.5, 0.3, 0.3)
CRASHED = 9


@lru_cache(maxsize=1)
def floor_for(workload, with_teacher):
    floors = contenders.floors(workload, with_teacher)
    return floors[0] if len(floors) == 1 else min(floors, key=measure.steady_seconds)


def misses(row, errors):
    """The errors that are out of bounds."""
    logp, d_hidden, d_weight = OUR_BOUNDS[row.job.workload.dtype] if row.ours else PEER_BOUNDS
    if samples := dict(row.job.options).get("grad_samples"):
        # The estimate's own bound, which flat tails come near. Real rows at K = 256 must do far better.
        d_hidden = d_weight = 7e-3 if row.job.workload.real and samples == 256 else samples**-0.5
    # A token within rounding of a cutoff is kept in one precision and dropped in the other.
    truncated = {"top_k", "top_p"} & dict(row.job.options).keys()
    bounds = {"logp_p99" if truncated else "logp": logp, "d_hidden": d_hidden, "d_weight": d_weight}
    return {name: errors[name] for name, bound in bounds.items() if not errors.get(name, 0) <= bound}


def started(contender, *arguments):
    """The contender's step, once it has run."""
    step = contender(*arguments)
    measure.finished(step)
    return step


def started_or_skipped(row, record, labels):
    """A contender that cannot run is listed with the reason."""
    try:
        return started(row.contender, row.job)
    except torch.OutOfMemoryError:
        reason = "out of memory"
    except (ImportError, NotImplementedError) as error:
        if row.ours:
            raise
        missing = getattr(error, "name", None) or getattr(error.__cause__, "name", None) or "another package"
        reason = f"needs {missing}" if isinstance(error, ImportError) else str(error)
    record.update(labels, absent=reason)
    pytest.skip(reason)


def companions(row, found):
    """The steps of the row's rival and of the earlier release, where those run."""
    calls, steps = {"rival": (row.rival, row.job)} if row.rival else {}, {}
    if row.ours and (package := earlier.package()):
        calls["earlier"] = row.contender, row.job, package
    for name, call in calls.items():
        try:
            steps[name] = started(*call)
        except Exception as error:
            found[f"{name}_absent"] = f"{type(error).__name__}: {error}"[:200]
    return steps


def has_peak(row):
    """A graph's replay allocates nothing, and the CPU's count of memory cannot see into compiled code."""
    name = row.contender.__name__
    return name != "captured" and (DEVICE == "cuda" or not ("compiled" in name or name == "liger_grpo"))


def measured(row, step):
    found = {"launch_us": 1e6 * measure.launch_seconds()}
    found["errors"] = measure.errors(step(), exact_for(row.job))
    steps = {"row": step, **companions(row, found)}
    for name, key in (("row", "peak_gib"), ("earlier", "earlier_peak_gib")):
        if name in steps and has_peak(row):
            found[key] = with_peak(steps[name], DEVICE)[1] / 2**30
    steps["floor"] = floor_for(row.job.workload, row.job.whole_teacher)
    calls = row.calls if DEVICE == "cuda" else 1
    steps = {name: measure.repeated(each, calls) for name, each in steps.items()}
    once = {name: measure.device_seconds(each) for name, each in steps.items()}
    if once.get("earlier", 0) > MUCH_SLOWER * once["row"]:
        del steps["earlier"]
    rounds = min(max(int(SECONDS / once["row"]), row.rounds), MOST_ROUNDS) if DEVICE == "cuda" else 1
    times = {name: [each] * rounds for name, each in once.items()} | measure.in_turns(steps, rounds, once)
    for name, key in (("floor", "ratio"), ("rival", "rival_ratio"), ("earlier", "earlier_ratio")):
        if name in times:
            found[key] = measure.median_ratio(times["row"], times[name])
    found["ratio"] /= row.job.loops or 1
    ms, baseline_ms = (1e3 * median(times[name]) / calls for name in ("row", "floor"))
    return found | dict(ms=ms, baseline_ms=baseline_ms, rounds=rounds)


@pytest.fixture(scope="module")
def compiled(request):
    rows = [item.callspec.params["row"] for item in request.session.items if item.originalname == "test_step"]
    processes = request.config.getoption("--compilers")
    # A few rows compile sooner than the processes start.
    if processes is None and len(rows) >= 10:
        processes = precompile.room()
    if processes:
        precompile.precompile(rows, processes)


def case(row):
    return pytest.param(row, id=f"{row.table}: {row.name}", marks=[pytest.mark.ours] * row.ours)


@pytest.mark.parametrize("row", [case(row) for row in in_running_order(ROWS)])
def test_step(compiled, record, row):
    if DEVICE != "cuda" and (row.job.workload.real or row.table == "heads"):
        pytest.skip("too slow to time on the CPU")
    labels = dict(table=row.table, name=row.name, ours=row.ours, tokens=data_for(row.job.workload).ids.numel())
    try:
        record.update(labels | measured(row, started_or_skipped(row, record, labels)))
    except Exception as error:
        if not measure.device_works():
            record.update(labels, absent="crashed")
            pytest.exit(f"{row.name} broke the process ({error!r:.300}); go on with --resume", CRASHED)
        raise
    if missed := misses(row, record["errors"]):
        record["missed"] = True
        pytest.fail(f"out of bounds: {missed}", pytrace=False)


@pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU compiles kernels")
def test_cold_start(record, tmp_path):
    torch.cuda.empty_cache()
    output = subprocess.check_output(
        [sys.executable, "-m", "bench.cold"], env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    )
    record.update(table="cold", name="an empty Triton cache", **json.loads(output))
    assert record["first_kernels"] > 0 == record["later_kernels"]
