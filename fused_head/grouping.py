"""Work on a prompt's group of samples: planning micro-batches, and group-relative advantages."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .engine.checks import check_count, check_flag, check_number, check_tensor
from .engine.ranks import from_every_rank


def plan(lengths: Any, max_tokens: int, prompt_ids: Any, padded: bool) -> list[list[int]]:
    """First fit, with the largest prompts first."""
    check_count("max_tokens", max_tokens)
    check_flag("padded", padded)
    sizes = _by_index(lengths)
    prompts = {index: index for index in sizes} if prompt_ids is None else _by_index(prompt_ids)
    if prompts.keys() != sizes.keys():
        raise ValueError(f"prompt_ids has {len(prompts)} samples and lengths {len(sizes)}; index both alike.")
    groups = defaultdict(list)
    for index, size in sizes.items():
        check_count("Each of lengths", size, least=0)
        groups[prompts[index]].append(index)

    def load(samples: Sequence[int]) -> tuple[int, int, int]:
        return max(sizes[index] for index in samples), sum(sizes[index] for index in samples), len(samples)

    def cost(longest: int, total: int, count: int) -> int:
        return longest * count if padded else total

    batches: list[list[int]] = []
    loads: list[tuple[int, int, int]] = []
    for samples in sorted(groups.values(), key=lambda samples: load(samples)[0 if padded else 1], reverse=True):
        longest, total, count = load(samples)
        if cost(longest, total, count) > max_tokens:
            raise ValueError(
                f"The samples {samples} take {cost(longest, total, count)} tokens together, and max_tokens is "
                f"{max_tokens}; raise it, or leave out prompt_ids to let a prompt's samples part."
            )
        for place, (other_longest, other_total, other_count) in enumerate(loads):
            joined = max(longest, other_longest), total + other_total, count + other_count
            if cost(*joined) <= max_tokens:
                batches[place] += samples
                loads[place] = joined
                break
        else:
            batches.append(samples)
            loads.append((longest, total, count))
    return batches


def advantages(rewards: Tensor, prompt_ids: Any, scale: bool, eps: float, group: dist.ProcessGroup | None) -> Tensor:
    check_tensor("rewards", rewards)
    check_flag("scale", scale)
    check_number("eps", eps, least=0)
    prompts = list(_by_index(prompt_ids).values())
    if rewards.shape != (len(prompts),):
        raise ValueError(f"rewards has shape {tuple(rewards.shape)}; give one for each of {len(prompts)} prompt_ids.")
    mine = list(zip(prompts, rewards.tolist(), strict=True))
    pooled: dict[Hashable, list[float]] = defaultdict(list)
    for rank in from_every_rank(mine, group):
        for prompt, reward in rank:
            if not math.isfinite(reward):
                raise ValueError(f"rewards holds {reward} for the prompt {prompt!r}; give it a score, or drop it.")
            pooled[prompt].append(reward)
    moments = {prompt: _moments(values) for prompt, values in pooled.items()}
    spread = {prompt: (deviation + eps or 1) if scale else 1 for prompt, (_, deviation) in moments.items()}
    result = [(reward - moments[prompt][0]) / spread[prompt] for prompt, reward in mine]
    return (rewards if rewards.is_floating_point() and rewards.element_size() > 4 else rewards.float()).new_tensor(
        result
    )


def _moments(values: Sequence[float]) -> tuple[float, float]:
    """The mean and sample deviation. Neither depends on the order, and equal rewards have exactly no advantage."""
    least = min(values)
    mean = least + math.fsum(value - least for value in values) / len(values)
    return mean, math.sqrt(math.fsum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1))


def _by_index(values: Any) -> dict[Any, Any]:
    """Tensors hash by identity, so they are read as numbers."""
    pairs = values.items() if isinstance(values, Mapping) else enumerate(_plain(values))
    return {index: _plain(value) for index, value in pairs}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
