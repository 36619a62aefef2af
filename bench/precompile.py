"""Fills the compilers' caches on disk from several processes, since compiling takes longer than measuring."""

import os
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from multiprocessing import active_children, get_context
from pathlib import Path

import torch
import torch._inductor.config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from . import contenders, earlier, measure, peers

# What one process may need of the card.
MEMORY = 10 * 2**30
# What is not compiled by then is left to its row.
SECONDS = 60
COMPILE_NOTHING_MORE = (peers.full_logits, peers.full_cross_entropy, contenders.captured)
SLOW_IMPORTS = ("torch._inductor.compile_fx", "trl.kernels", "liger_kernel.transformers")


def room():
    """How many processes the machine has room for."""
    return min(os.cpu_count(), torch.cuda.mem_get_info()[0] // MEMORY) if torch.cuda.is_available() else 0


def precompile(rows, processes):
    """Run each row once. Whatever goes wrong here is met again, and reported, when the row is measured."""
    # Peers go first, as they compile for longest.
    rows = sorted((row for row in rows if row.contender not in COMPILE_NOTHING_MORE), key=lambda row: row.ours)
    calls = [(row.rival, row.job) for row in rows if row.rival] + [(row.contender, row.job) for row in rows]
    calls = dict.fromkeys((each, replace(job, workload=replace(job.workload, real=False))) for each, job in calls)
    start = time.time()
    with ProcessPoolExecutor(processes, get_context("spawn"), _start) as pool:
        futures = [pool.submit(_run, *call) for call in calls]
        for name in SLOW_IMPORTS if not all(row.ours for row in rows) else ():
            with suppress(Exception):
                import_module(name)
        if wait(futures, SECONDS).not_done:
            for process in active_children():
                process.kill()
    # What Inductor tuned on a shared card must not be kept.
    for path in Path(cache_dir()).rglob("*.best_config"):
        if path.stat().st_mtime >= start:
            path.unlink()


def _start():
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1


def _run(contender, job):
    with suppress(Exception):
        measure.finished(contender(job))
    if contender.__module__ == contenders.__name__ and (package := earlier.package()):
        with suppress(Exception):
            measure.finished(contender(job, package))
    torch.cuda.empty_cache()
