"""The batches that are measured."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from .rollouts import rollouts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Workload:
    """By default the reference workload. On the CPU every size shrinks, and the figures only show that it runs."""

    sequences: int = 8
    length: int = 2048
    width: int = 2048
    vocabulary: int = 151_936
    dtype: torch.dtype = torch.bfloat16
    # The head's, where that is another.
    head_dtype: torch.dtype | None = None
    softcap: float | None = None
    # 35% of the tokens are masked, and 30% of the rest lie in sequences with no advantage.
    ragged: bool = False
    # The live tokens of each padded sequence. The floor leaves out the padding.
    lengths: tuple | None = None
    # A trained head and the hidden states of its own samples, padded to the sizes above.
    real: bool = False
    # The hidden size of a teacher whose logits are the student's plus noise of deviation 0.5.
    teacher_width: int | None = None


@dataclass(frozen=True)
class Data:
    hidden: torch.Tensor
    weight: torch.Tensor
    ids: torch.Tensor
    mask: torch.Tensor
    advantages: torch.Tensor
    softcap: float | None
    teacher: tuple | None  # its hidden states and weight


@lru_cache(maxsize=1)
def data_for(workload):
    generator = torch.Generator(DEVICE).manual_seed(0)
    hidden, weight, ids = (_padded_rollouts if workload.real else _synthetic)(workload, generator)
    count, length = ids.shape
    advantages = torch.randn(count, generator=generator, device=DEVICE)
    lengths = torch.tensor(workload.lengths or [workload.length] * count, device=DEVICE) * length // workload.length
    if workload.ragged:
        fractions = torch.tensor([0.78, 0.35, 1.0, 0.5, 0.78, 0.62, 0.27, 0.9], device=DEVICE)
        lengths = (fractions * length).round()
        advantages[[0, 4]] = 0
    mask = torch.arange(length, device=DEVICE) < lengths[:, None]
    teacher = workload.teacher_width and _teacher(
        hidden, weight, workload.teacher_width / workload.width - 1, generator
    )
    return Data(hidden, weight, ids, mask, advantages, workload.softcap, teacher)


def _teacher(hidden, weight, growth, generator):
    width, draw = int(growth * weight.shape[1]), dict(generator=generator, device=DEVICE, dtype=weight.dtype)
    more = 0.5 * torch.randn(*hidden.shape[:-1], width, **draw), torch.randn(len(weight), width, **draw) / width**0.5
    return torch.cat([hidden, more[0]], -1), torch.cat([weight, more[1]], -1)


def _synthetic(workload, generator):
    """A softmax that is peaked like a trained model's, with the targets sampled from it."""
    shrink = 1 if DEVICE == "cuda" else 32
    length, width, vocabulary = (size // shrink for size in (workload.length, workload.width, workload.vocabulary))
    count, draw = workload.sequences * length, dict(generator=generator, device=DEVICE)
    weight = (torch.randn(vocabulary, width, **draw) / width**0.5).to(workload.head_dtype or workload.dtype)
    favourite = weight[torch.randint(vocabulary, (count,), **draw)]
    lead = 12 + 10 * torch.rand(count, 1, **draw)
    hidden = (2 * torch.randn(count, width, **draw) + lead * favourite).to(workload.dtype)
    return _with_targets(hidden, weight, length, generator, workload.dtype)


def _padded_rollouts(workload, generator):
    """The rows repeat, each time with a new target. The added columns are noise, and the added tokens never occur."""
    seen, head = (each.to(DEVICE) for each in rollouts())
    count, draw = workload.sequences * workload.length, dict(generator=generator, device=DEVICE)
    hidden = torch.randn(count, workload.width, **draw).to(workload.dtype)
    weight = (1e-4 * torch.randn(workload.vocabulary, workload.width, **draw)).to(workload.dtype)
    hidden[:, : seen.shape[1]] = seen[torch.arange(count, device=DEVICE) % len(seen)]
    weight[: len(head), : head.shape[1]] = head
    hidden[:, -1], weight[len(head) :, -1] = 1, -100
    return _with_targets(hidden, weight, workload.length, generator, torch.float32)


def _with_targets(hidden, weight, length, generator, dtype):
    """Sample the targets from the softmax, with logits in `dtype`."""
    ids, head = [], weight.to(dtype)
    for rows in hidden.split(1024):
        probabilities = (rows.to(dtype) @ head.T).float().softmax(1)
        ids.append(torch.multinomial(probabilities, 1, generator=generator))
    return hidden.view(-1, length, weight.shape[1]), weight, torch.cat(ids).view(-1, length)
