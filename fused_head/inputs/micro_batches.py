"""Packing samples into micro-batches."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..utils.checks import by_index, check_count, check_flag


def plan_micro_batches(lengths: Any, max_tokens: int, prompt_ids: Any, padded: bool) -> list[list[int]]:
    """First fit, with the largest prompts first."""
    check_count("max_tokens", max_tokens)
    check_flag("padded", padded)
    sizes = by_index("lengths", lengths)
    prompts = {index: index for index in sizes} if prompt_ids is None else by_index("prompt_ids", prompt_ids)
    if prompts.keys() != sizes.keys():
        raise ValueError(f"prompt_ids has {len(prompts)} samples and lengths {len(sizes)}; index both alike.")
    groups = defaultdict(list)
    for index, size in sizes.items():
        check_count("Each of lengths", size, least=0)
        groups[prompts[index]].append(index)

    def load(samples: Sequence[int]) -> tuple[int, int]:
        """The units that the samples take, and the tokens in a unit: padded rows of their longest, or single tokens."""
        own = [sizes[index] for index in samples]
        return (len(own), max(own)) if padded else (sum(own), 1)

    batches: list[list[int]] = []
    room = _FirstFit(len(groups))
    for samples in sorted(groups.values(), key=lambda samples: load(samples)[padded], reverse=True):
        units, unit = load(samples)
        if units * unit > max_tokens:
            raise ValueError(
                f"The samples {samples} take {units * unit} tokens together, and max_tokens is {max_tokens}; raise "
                "it, or leave out prompt_ids to let a prompt's samples part."
            )
        # A micro-batch's first samples are its longest, and so fix how many rows it holds.
        place = room.take(units, if_new=max_tokens // unit if unit else len(sizes))
        if place == len(batches):
            batches.append([])
        batches[place] += samples
    return batches


class _FirstFit:
    """The room left in each bin, as the leaves of a tree of maxima. A bin that is not yet open has infinite room."""

    def __init__(self, bins: int) -> None:
        self._leaves = 1 << bins.bit_length()
        self._room = [math.inf] * (2 * self._leaves)

    def take(self, need: int, if_new: int) -> int:
        """Take `need` from the first bin that has it, and return that bin. A new one starts with `if_new`."""
        room, node = self._room, 1
        while node < self._leaves:
            node = 2 * node + (room[2 * node] < need)
        place, room[node] = node - self._leaves, (if_new if room[node] == math.inf else room[node]) - need
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
        return place
