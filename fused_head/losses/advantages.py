"""Advantages relative to a prompt's group of samples."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..utils.checks import by_index, check_flag, check_number, check_tensor
from ..utils.ranks import from_every_rank


def group_advantages(
    rewards: Tensor, prompt_ids: Any, scale: bool, eps: float, group: dist.ProcessGroup | None
) -> Tensor:
    check_tensor("rewards", rewards)
    check_flag("scale", scale)
    check_number("eps", eps, least=0)
    prompts = by_index("prompt_ids", prompt_ids)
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
    return (rewards if rewards.is_floating_point() and rewards.element_size() > 4 else rewards.float()).new_tensor(
        result
    )


def _moments(values: Sequence[float]) -> tuple[float, float]:
    """The mean and sample deviation. Neither depends on the order, and equal rewards have exactly no advantage."""
    least = min(values)
    mean = least + math.fsum(value - least for value in values) / len(values)
    return mean, math.sqrt(math.fsum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1))
