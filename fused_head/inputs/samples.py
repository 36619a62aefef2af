"""A step's samples: their micro-batches, and their advantages relative to the other samples of their prompt."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..utils.checks import check_count, check_flag, check_number, check_tensor
from ..utils.ranks import from_every_rank

# The indices of one prompt's samples, and the prompts of one micro-batch.
Prompt = list[int]
MicroBatch = list[Prompt]


def plan_micro_batches(
    lengths: Any, max_tokens: int, prompt_ids: Any, padded: bool, group: dist.ProcessGroup | None
) -> list[list[int]]:
    device = lengths.device if isinstance(lengths, Tensor) else torch.device("cpu")
    try:
        sizes = _by_index("lengths", lengths)
        batches = _first_fit(sizes, max_tokens, prompt_ids, padded)
    except (TypeError, ValueError) as error:
        # The other ranks are waiting.
        from_every_rank(str(error), group, device)
        raise
    counts: list[Any] = from_every_rank(len(batches), group, device)
    for rank, count in enumerate(counts):
        if isinstance(count, str):
            raise ValueError(f"Rank {rank} of the group could not plan its samples. {count}")
    while len(batches) < max(counts):
        batches.append(_split_off(batches, sizes))
    return [[index for prompt in batch for index in prompt] for batch in batches]


def _first_fit(sizes: Mapping[int, int], max_tokens: int, prompt_ids: Any, padded: bool) -> list[MicroBatch]:
    """With the largest prompts first."""
    check_count("max_tokens", max_tokens)
    check_flag("padded", padded)
    prompts = {index: index for index in sizes} if prompt_ids is None else _by_index("prompt_ids", prompt_ids)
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

    batches: list[MicroBatch] = []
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
        batches[place].append(samples)
    return batches


def _split_off(batches: list[MicroBatch], sizes: Mapping[int, int]) -> MicroBatch:
    """Every other prompt of the fullest micro-batch that has several, taken out of it. Empty if there is none."""
    divisible = [batch for batch in batches if len(batch) > 1]
    fullest = max(divisible, key=lambda batch: sum(sizes[index] for prompt in batch for index in prompt), default=[])
    taken = fullest[1::2]
    del fullest[1::2]
    return taken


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


def group_advantages(
    rewards: Tensor, prompt_ids: Any, scale: bool, eps: float, group: dist.ProcessGroup | None
) -> Tensor:
    check_tensor("rewards", rewards)
    check_flag("scale", scale)
    check_number("eps", eps, least=0)
    prompts = _by_index("prompt_ids", prompt_ids)
    if rewards.shape != (len(prompts),):
        raise ValueError(f"rewards has shape {tuple(rewards.shape)}; give one for each of {len(prompts)} prompt_ids.")
    if prompts.keys() != set(range(len(prompts))):
        raise ValueError(f"prompt_ids is a dict, so its keys must be the indices of rewards, 0 to {len(prompts) - 1}.")
    mine = [(prompts[index], reward) for index, reward in enumerate(rewards.tolist())]
    pooled: dict[Hashable, list[float]] = defaultdict(list)
    for rank in from_every_rank(mine, group, rewards.device):
        for prompt, reward in rank:
            if not math.isfinite(reward):
                raise ValueError(f"rewards holds {reward} for the prompt {prompt!r}; give it a score, or drop it.")
            pooled[prompt].append(reward)
    moments = {prompt: _moments(values) for prompt, values in pooled.items()}
    spread = {prompt: (deviation + eps or 1) if scale else 1 for prompt, (_, deviation) in moments.items()}
    result = [(reward - moments[prompt][0]) / spread[prompt] for prompt, reward in mine]
    return rewards.new_tensor(result, dtype=torch.float64 if rewards.dtype == torch.float64 else torch.float32)


def _moments(values: Sequence[float]) -> tuple[float, float]:
    """The mean and sample deviation. Neither depends on the order, and equal rewards have exactly no advantage."""
    least = min(values)
    mean = least + math.fsum(value - least for value in values) / len(values)
    return mean, math.sqrt(math.fsum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1))


def _by_index(name: str, values: Any) -> dict[Any, Any]:
    """One value for each sample, from a dict, a list or a tensor. Tensors hash by identity, so they become numbers."""
    pairs = values.items() if isinstance(values, Mapping) else enumerate(_plain(values))
    indexed = {index: _plain(value) for index, value in pairs}
    if not all(isinstance(value, Hashable) for value in indexed.values()):
        raise ValueError(
            f"{name} must hold one value for each sample, but holds a list or a row for each; flatten it, or number "
            "the prompts."
        )
    return indexed


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
