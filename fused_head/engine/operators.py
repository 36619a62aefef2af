"""A plan's two passes as operators of `torch.library`, for `torch.compile`. Neither reads a value from the device.

An operator takes only tensors and plain values, so it cannot ask a loss for a prediction. This file takes a `Problem`
apart into those, and puts it together again.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..utils.tuples import map_tensors
from . import schedules
from .backends import Stored
from .plan import Plan, Schedule, check_limits, default_chunk_rows, plan_call, recomputing_plan
from .prediction import GradPrediction
from .problem import EngineOptions, Inputs, Problem, Spec, operand_copies, spec_of
from .saving import refuse_second_derivative, tensors_of, with_tensors
from .schedules import dense, sparse
from .shards import Shard
from .stats import NUM_DIFFERENTIABLE, RowStats, Stats

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# What is kept must serve a gradient of any output: a compiled graph gives one to every output that it returns.
ANY_GRADS = GradPrediction(other_grads=frozenset({"entropy"}))
NUM_OUTPUTS, NUM_INPUTS = len(Stats._fields), len(Inputs._fields) - 1


class Integers(NamedTuple):
    """A call's whole numbers and flags, with 0 for None."""

    dtype: int
    teacher_dtype: int
    hidden_grad: int
    weight_grad: int
    bias_grad: int
    top_size: int
    top_k: int
    chunk_size: int
    max_workspace: int
    grad_samples: int


class Floats(NamedTuple):
    """A call's other numbers, with 0 for None."""

    softcap_scale: float
    teacher_softcap_scale: float
    top_p: float


def run(problem: Problem) -> Stats:
    """Call the operator. Dynamo follows this."""
    inputs, spec = problem
    options, teacher = spec.options, spec.teacher or spec
    integers = Integers(
        dtype=DTYPES.index(spec.dtype),
        teacher_dtype=DTYPES.index(teacher.dtype),
        hidden_grad=int(spec.grads.hidden is not None),
        weight_grad=int(spec.grads.weight is not None),
        bias_grad=int(spec.grads.bias is not None),
        top_size=spec.top_size,
        top_k=int(options.top_k or 0),
        chunk_size=int(options.chunk_size or 0),
        max_workspace=int(options.max_workspace or 0),
        grad_samples=int(options.grad_samples or 0),
    )
    floats = Floats(float(spec.softcap_scale or 0), float(teacher.softcap_scale or 0), float(options.top_p or 0))
    words = " ".join([options.backend, spec.divergence or "-", *sorted(spec.outputs)])
    constants: list[Any] = [*inputs[:NUM_INPUTS], *(inputs.teacher[:NUM_INPUTS] if inputs.teacher else ())]
    constants = [None if tensor is None else tensor.detach() for tensor in constants]
    results = forward(
        inputs.hidden, inputs.weight, inputs.bias, constants, list(integers), list(floats), words, spec.held_bytes
    )
    present = spec.stats_like(inputs.logit_multiplier).outputs(inputs.logit_multiplier, spec.outputs)
    return Stats._make([None if like is None else result for like, result in zip(present, results, strict=False)])


def _problem(
    constants: Sequence[Any], integer_list: Sequence[int], float_list: Sequence[float], words: str, held_bytes: int
) -> Problem:
    """The reverse of `run`. Only the number of rows, and the bytes that follow from it, may stay symbolic."""
    integers, floats = Integers(*map(int, integer_list)), Floats(*float_list)
    backend, divergence, *outputs = words.split()
    teacher = Inputs(*constants[NUM_INPUTS:]) if constants[NUM_INPUTS:] else None
    inputs = Inputs._make([*constants[:NUM_INPUTS], teacher])
    options = EngineOptions(
        top_k=integers.top_k or None,
        top_p=floats.top_p or None,
        chunk_size=integers.chunk_size or None,
        max_workspace=integers.max_workspace or None,
        backend=backend,
        grad_samples=integers.grad_samples or None,
    )
    shard = Shard(0, int(inputs.weight.shape[0]), int(inputs.weight.shape[0]))
    needs_grad = [bool(flag) for flag in (integers.hidden_grad, integers.weight_grad, integers.bias_grad)]
    spec = spec_of(inputs, DTYPES[integers.dtype], floats.softcap_scale or None, needs_grad, options, shard)
    spec = replace(spec, outputs=frozenset(outputs), top_size=integers.top_size, held_bytes=held_bytes, may_wait=False)
    if teacher:
        dtype, softcap_scale = DTYPES[integers.teacher_dtype], floats.teacher_softcap_scale or None
        teacher_spec = spec_of(teacher, dtype, softcap_scale, [False] * 3, options, shard)
        spec = replace(spec, teacher=teacher_spec, divergence=divergence)
    return Problem(inputs, spec)


def _plan(inputs: Inputs, spec: Spec) -> Plan:
    spec = spec.beside(operand_copies(inputs, spec))
    if inputs.teacher and spec.teacher:
        spec = spec.beside(operand_copies(inputs.teacher, spec.teacher))
    check_limits(spec)
    plan = plan_call(spec, ANY_GRADS)
    if plan.schedule is Schedule.DENSE and not _may_keep_chunk(spec):
        return recomputing_plan(spec, ANY_GRADS.other_grads, "an operator would have to copy its chunk")
    return plan


def _may_keep_chunk(spec: Spec) -> bool:
    """The backward pass overwrites a copy of it, which no budget counts."""
    return any(spec.grads) and not spec.teacher and not spec.options.max_workspace


def _saved_like(spec: Spec, vector: Tensor) -> schedules.Saved:
    """The shapes of what the forward operator saves. They take no branch, so that one graph serves every length."""
    if spec.options.grad_samples and any(spec.grads):
        return sparse.Saved.empty(spec, vector)
    if not _may_keep_chunk(spec):
        return None
    store = spec.store(ANY_GRADS.other_grads)
    is_one_chunk = torch.sym_min(default_chunk_rows(spec, store) // torch.sym_max(spec.rows, 1), 1)
    # A longer call saves two rows that are never read, because Dynamo would specialise on a size of 0 or 1.
    rows = torch.sym_max(spec.rows * is_one_chunk, min(spec.rows, 2))
    columns = spec.padded(spec.shard.widest)
    stored = Stored(
        vector.new_zeros(rows, columns, dtype=spec.stored_dtype(store)),
        maxima=vector.new_zeros(columns // spec.tiling.columns, rows) if spec.tiling else None,
        cutoff=vector.new_zeros(rows) if spec.truncation else None,
    )
    return dense.Saved(stored)


def _results(spec: Spec, multiplier: Tensor, stats: RowStats, saved: schedules.Saved) -> list[Tensor]:
    """The fields of a `Stats`, and then what is saved. No two may share memory, so the vectors go in one table."""

    def copy(tensor: Tensor | None) -> Tensor:
        return multiplier.new_zeros(0) if tensor is None else tensor.clone(memory_format=torch.contiguous_format)

    tensors = tensors_of(stats)
    return [
        *map(copy, stats.outputs(multiplier, spec.outputs)),
        torch.stack([tensor for tensor in tensors if tensor.dim() == 1]),
        *(copy(tensor) for tensor in tensors if tensor.dim() > 1),
        *tensors_of(saved),
    ]


@torch.library.custom_op("fused_head::forward", mutates_args=())
def forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    constants: Sequence[Tensor | None],
    integers: Sequence[int],
    floats: Sequence[float],
    words: str,
    held_bytes: int,
) -> list[Tensor]:
    """`constants` are the fields of the `Inputs`, and of the teacher's. The first three arguments get the gradients."""
    inputs, spec = _problem(constants, integers, floats, words, held_bytes)
    with torch.no_grad():
        stats, saved = schedules.forward(inputs, _plan(inputs, spec), ANY_GRADS)
        if isinstance(saved, dense.Saved) and (stored := saved.last_chunk) and stored.maxima is not None:
            # It is a view of a larger table.
            saved = dense.Saved(stored._replace(maxima=stored.maxima.clone()))
        return _results(spec, inputs.logit_multiplier, stats, saved or _saved_like(spec, inputs.logit_multiplier))


@forward.register_fake
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, *description: Any) -> list[Tensor]:
    inputs, spec = _problem(*description)
    vector = inputs.logit_multiplier
    return _results(spec, vector, spec.stats_like(vector), _saved_like(spec, vector))


@torch.library.custom_op("fused_head::backward", mutates_args=())
def backward(
    constants: Sequence[Tensor | None],
    integers: Sequence[int],
    floats: Sequence[float],
    words: str,
    held_bytes: int,
    results: Sequence[Tensor],
    grads: Sequence[Tensor | None],
) -> list[Tensor]:
    """The gradients that are needed. `results` are those of `forward` that follow the outputs."""
    inputs, spec = _problem(constants, integers, floats, words, held_bytes)
    plan, no_rows = _plan(inputs, spec), inputs.logit_multiplier[:0]
    vectors, others = iter(results[0].unbind()), iter(results[1:])
    stats = map_tensors(lambda like: next(vectors if like.dim() == 1 else others), spec.stats_like(no_rows))
    saved = with_tensors(others, _saved_like(replace(spec, rows=0), no_rows) if plan.chunks else None)
    if plan.schedule is Schedule.DENSE:
        # The gradient overwrites the logits, and an operator may not change what was saved.
        saved = [map_tensors(Tensor.clone, saved[0])]
    logps, *other_grads = (None if grad is None else grad.contiguous() for grad in grads)
    grad_outputs = Stats(torch.zeros_like(inputs.logit_multiplier) if logps is None else logps, *other_grads)
    with torch.no_grad():
        gradients = schedules.backward(inputs, plan, stats, saved, grad_outputs, warning=None)
    return [gradient.contiguous() for gradient in gradients if gradient is not None]


@backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    inputs, spec = _problem(*arguments[:-2])
    leaves = zip((inputs.hidden, inputs.weight, inputs.bias), spec.grads, strict=True)
    return [leaf.new_empty(leaf.shape) for leaf, dtype in leaves if leaf is not None and dtype]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    _, _, _, constants, *ctx.description = inputs
    ctx.num_constants, (_, _, words, _) = len(constants), ctx.description
    ctx.set_materialize_grads(False)
    is_constant = len(constants) > NUM_INPUTS and "entropy" not in words.split()
    entropy = [Stats(*output[:NUM_OUTPUTS]).entropy] if is_constant else []
    ctx.mark_non_differentiable(*output[NUM_DIFFERENTIABLE:], *entropy)
    ctx.save_for_backward(*constants, *output[NUM_OUTPUTS:])


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    refuse_second_derivative()
    tensors = list(ctx.saved_tensors)
    constants, results = tensors[: ctx.num_constants], tensors[ctx.num_constants :]
    # An output that the call does not have is an empty vector.
    rows = results[0].shape[1]
    given = [grad if grad is not None and grad.shape[0] == rows else None for grad in grads[:NUM_DIFFERENTIABLE]]
    needed, integers = iter(backward(constants, *ctx.description, results, given)), Integers(*ctx.description[0])
    flags = integers.hidden_grad, integers.weight_grad, integers.bias_grad
    return *(next(needed) if flag else None for flag in flags), *tree_map(lambda _: None, ctx.needs_input_grad[3:])


forward.register_autograd(_differentiate, setup_context=_save)
