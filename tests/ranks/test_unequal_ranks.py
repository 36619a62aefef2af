"""A step on two gloo ranks that hold unequal data."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from fused_head import LogicalStep, PolicyLoss

from .. import test_step


def plans(rank, group):
    lengths, prompts = ([5, 5, 6, 6, 7, 7], [0, 1, 2, 3, 4, 5]) if rank else ([1, 2, 3, 1], ["a", "b", "a", "c"])
    plan = LogicalStep.plan(lengths, 8, prompt_ids=prompts, group=group)
    expected = [[4], [5], [2], [3], [0], [1]] if rank else [[0, 2], [1], [3], [], [], []]
    assert plan == expected
    assert LogicalStep.plan([3, 3, 3] * rank, 6, padded=True, group=group) == ([[0, 1], [2]] if rank else [[], []])
    with pytest.raises(ValueError, match="max_tokens is 6; raise it"):
        LogicalStep.plan([9 * rank], 6, group=group)


def a_rank_without_a_micro_batch(rank, group):
    for metrics in ("basic", "none"):
        step = LogicalStep.from_masks(test_step.CASE.mask.split(3) if rank else [], group=group)
        merged = step.merge_metrics(test_step.halves(step, metrics=metrics) if rank else [])
        torch.testing.assert_close(merged, test_step.single_batch(PolicyLoss(metrics=metrics))[-1])
    with pytest.raises(ValueError, match="all with the same names"):
        step.merge_metrics([{"ab"[rank]: torch.zeros(())}])


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    plans(rank, dist.group.WORLD)
    a_rank_without_a_micro_batch(rank, dist.group.WORLD)
    dist.barrier()
    # gloo's threads can abort a process while Python shuts down.
    sys.stdout.flush()
    os._exit(0)


def test_unequal_ranks(tmp_path):
    mp.spawn(main, (tmp_path / "store",), nprocs=2)
