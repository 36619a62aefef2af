"""A teacher's part of a distillation call: its hidden states and head, or its top K, checked and flattened."""

import torch
from torch import Tensor

from ..engine import Head, Problem, Shard, prepare_problem
from .arguments import check_shapes
from .batch import Batch, checksum
from .modules import as_head

# How far the probabilities of a teacher's top K may add up past 1. Log-probs that were stored in bf16 need some room.
MOST_MASS = 1.05


def teacher_problem(batch: Batch) -> Problem:
    """On the student's rows and back end, and without gradients."""
    arguments, spec = batch.arguments, batch.problem.spec
    hidden = arguments.teacher_hidden
    assert hidden is not None and arguments.teacher_head is not None
    try:
        head = as_head(arguments.teacher_head)
        check_shapes(hidden, head.weight, arguments.token_ids, looped=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"teacher_hidden and teacher_head: {error}") from None
    _check_vocabularies(batch.head, head, spec.shard)
    if (torch.float64 in (hidden.dtype, head.weight.dtype)) != (spec.dtype == torch.float64):
        raise TypeError("Only one of the student and the teacher is float64; convert both, or neither.")
    flat = hidden.detach().flatten(0, -2)
    rows = batch.layout.select(flat)
    Shard.of(head, lambda: {"teacher_hidden": checksum(rows)})
    with torch.no_grad():
        return prepare_problem(
            rows,
            head,
            batch.layout.ids,
            temperature=batch.temperature,
            options=spec.options,
            shard=spec.shard,
            copied_bytes=((not hidden.is_contiguous()) + (rows is not flat)) * hidden.numel() * hidden.element_size(),
        )


def _check_vocabularies(student: Head, teacher: Head, shard: Shard) -> None:
    sizes = student.weight.shape[0], teacher.weight.shape[0]
    if teacher.group is not student.group:
        raise ValueError("head and teacher_head must be sharded alike; give both the same group, or neither one.")
    # Every rank raises if one must.
    if shard.group is not None and shard.sum(torch.tensor(int(sizes[0] != sizes[1]), device=student.weight.device)):
        raise ValueError(
            "head and teacher_head must have the same slice of one vocabulary on every rank; this rank has "
            f"{sizes[0]:,} and {sizes[1]:,} rows. Cut both to the tokenizer's size, and shard them alike."
        )
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"head has a vocabulary of {sizes[0]:,}, and teacher_head of {sizes[1]:,}. If the models have one "
            f"tokenizer and only pad their heads differently, cut the longer one, as in Head(weight[:{min(sizes)}]). "
            "Models with different tokenizers cannot be distilled token by token."
        )


def teacher_logps(batch: Batch, normalised: bool) -> Tensor:
    """The live tokens' (n, K) log-probs at `teacher_ids`, in float64, with -inf at padding and at repeats."""
    assert batch.arguments.teacher_logps is not None
    logps = batch.logps_at_ids("teacher_logps", batch.arguments.teacher_logps)
    if normalised:
        batch.layout.refuse(
            logps.exp().sum(1) > MOST_MASS,
            "teacher_logps has probabilities that add up to more than 1 at a live position; pass log-probs over the "
            "teacher's whole vocabulary, and not logits.",
        )
    return logps
