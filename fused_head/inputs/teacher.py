"""A teacher's part of a call: its hidden states and head, or its top K, checked and flattened."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine import Head, Problem, Shard
from .arguments import check_shapes
from .batch import Batch, checksum
from .modules import as_head

# How far the probabilities of a teacher's top K may add up past 1. Log-probs that were stored in bf16 need some room.
MOST_MASS = 1.05


def teacher_problem(batch: Batch, vocab_size: int | None) -> Problem:
    """On the student's rows and back end, and without gradients."""
    arguments, spec = batch.arguments, batch.problem.spec
    hidden, ids = arguments.teacher_hidden, arguments.token_ids
    assert hidden is not None and arguments.teacher_head is not None
    if isinstance(hidden, Tensor) and hidden.dim() in (2, 3) and hidden.shape[-2] != ids.shape[-1]:
        raise ValueError(
            f"teacher_hidden has shape {tuple(hidden.shape)}, but hidden has {tuple(arguments.hidden.shape)}. "
            "Both must predict the same token at each position: drop the teacher's last position, as the student's, "
            "and where its prompt has another length, align the two at the completion's first token."
        )
    try:
        head = as_head(arguments.teacher_head)
        check_shapes(hidden, head.weight, ids, looped=False)
        head, _ = head.split(vocab_size)
    except (TypeError, ValueError) as error:
        raise type(error)(f"teacher_hidden and teacher_head: {error}") from None
    _check_vocabularies(batch.head, head, spec.shard)
    if (torch.float64 in (hidden.dtype, head.weight.dtype)) != (spec.dtype == torch.float64):
        raise TypeError("Only one of the student and the teacher is float64; convert both, or neither.")
    flat = hidden.detach().flatten(0, -2)
    rows = batch.layout.select(flat)
    Shard.of(head, lambda: {"teacher_hidden": checksum(rows)})
    copies = (not hidden.is_contiguous()) + (rows is not flat) + batch.loops * (batch.loops > 1)
    with torch.no_grad():
        return batch.problem_of(
            batch.repeat_for_loops(rows), head, batch.layout.ids, spec.shard, copies * hidden.numel() * hidden.itemsize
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
            f"tokenizer and only pad their heads differently, pass vocab_size={min(sizes)} to the loss. Models with "
            "different tokenizers cannot be distilled token by token."
        )


class TopK(NamedTuple):
    logps: Tensor  # (n, K), in float64, with -inf at padding and at repeats
    in_tail: Tensor | None  # which of the call's own `score_ids` are the first of an id that the teacher lacks


def with_top_k(batch: Batch, tail: str) -> tuple[Problem, TopK]:
    """The batch's problem, with the teacher's ids after any `score_ids`."""
    logps, own = batch.logps_at_ids("teacher_logps", "teacher_ids"), batch.scored.get("score_ids")
    if tail != "renormalize":
        batch.layout.refuse(
            logps.exp().sum(1) > MOST_MASS,
            "teacher_logps has probabilities that add up to more than 1 at a live position; pass log-probs over the "
            "teacher's whole vocabulary, and not logits.",
        )
    ids, in_tail = batch.scored["teacher_ids"].masked_fill(logps.isneginf(), -1), None
    if own is not None:
        ranked, order = torch.cat([ids, own], 1).sort(dim=1, stable=True)
        is_first = ranked.diff(dim=1, prepend=torch.full_like(ranked[:, :1], -1)) > 0
        in_tail = torch.zeros_like(is_first).scatter(1, order, is_first)[:, ids.shape[1] :]
        ids = torch.cat([own, ids], 1)
    inputs, spec = batch.problem
    problem = Problem(inputs._replace(score_ids=batch.repeat_for_loops(ids)), replace(spec, score_size=ids.shape[1]))
    return problem.asking("tail_logps") if tail == "bucket" else problem, TopK(logps, in_tail)
