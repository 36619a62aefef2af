"""A plan's two passes as operators of `torch.library`, for `torch.compile`.

An operator takes only tensors and plain values, so this file takes a `Problem` apart into those and puts it together
again. What the forward operator saves has shapes that follow from the number of rows without a branch, so that one
graph serves every length. A call of one chunk saves that chunk. A longer one under an `OwnLoss` saves that loss's
finished gradients, which the backward operator only multiplies by the loss's own. Any other recomputes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..utils.tuples import map_tensors
from . import schedules
from .backends import Stored, backend_for
from .budget import check_limits
from .chunk_sizes import default_chunk_rows
from .plan import Plan, Schedule, plan_call, recomputing_plan
from .prediction import GradPrediction, OwnLoss, read_later
from .problem import EngineOptions, GradDtypes, Inputs, Problem, Spec, operand_copies, spec_of
from .saving import check_backward, tensors_of, with_tensors
from .schedules import dense, sparse
from .schedules.gradients import Gradients
from .shards import Shard
from .stats import NUM_DIFFERENTIABLE, RowStats, Stats

# What is kept must serve a gradient of any output: a compiled graph gives one to every output that it returns.
ANY_GRADS = GradPrediction(other_grads=frozenset({"entropy"}))
# The forward operator gives the two scalars of an `OwnLoss`, the fields of a `Stats`, and then what it saves.
FIRST_CONSTANT, FIRST_SAVED = 2 + NUM_DIFFERENTIABLE, 2 + len(Stats._fields)
# The arguments that both operators have, which are those of `_problem`.
CALL = (
    "Tensor?[] student, Tensor?[] teacher, ScalarType dtype, ScalarType? teacher_dtype, float? softcap_scale, "
    "float? teacher_softcap_scale, str? divergence, bool[] needs_grad, str outputs, int top_size, SymInt held_bytes, "
    "int? top_k, float? top_p, int? chunk_size, int? max_workspace, str backend, int? grad_samples"
)


@dataclass
class TracedLoss:
    """An `OwnLoss` at one place in one graph."""

    predict: Callable[[Sequence[Any], slice, Stats], Stats]  # takes the loss's tensors first
    other_grads: frozenset[str]
    gets_output_grads: bool = False  # if only the zeros that a graph sends to what it returns
    # It never turns True again, so a backward pass that finds it True knows that its forward pass did too.
    prepares: bool = True


TRACED_LOSSES: dict[str | None, TracedLoss] = {}


def traced_gradient(description: str, predict: Callable[..., Stats], other_grads: Sequence[str]) -> str:
    """A name for an `OwnLoss`, while Dynamo traces it. It is the same in each run, so that caches of graphs hold."""
    name = f"{len(TRACED_LOSSES)}: {description}"
    TRACED_LOSSES[name] = TracedLoss(predict, frozenset(other_grads))
    return name


def run(problem: Problem, own_loss: OwnLoss | None) -> Stats:
    """Call the operator. Dynamo follows this."""
    (inputs, spec), loss = problem, own_loss or OwnLoss()
    options, teacher = spec.options, spec.teacher
    results = forward(
        hidden=inputs.hidden,
        weight=inputs.weight,
        bias=inputs.bias,
        loss_tensors=_constants(loss.tensors),
        loss=loss.name,
        student=_constants(inputs[:-1]),
        teacher=_constants(inputs.teacher[:-1] if inputs.teacher else ()),
        dtype=spec.dtype,
        teacher_dtype=teacher and teacher.dtype,
        softcap_scale=spec.softcap_scale,
        teacher_softcap_scale=teacher and teacher.softcap_scale,
        divergence=spec.divergence,
        needs_grad=[dtype is not None for dtype in spec.grads],
        outputs=" ".join(sorted(spec.outputs)),
        top_size=spec.top_size,
        held_bytes=spec.held_bytes,
        top_k=options.top_k and int(options.top_k),
        top_p=options.top_p and float(options.top_p),
        chunk_size=options.chunk_size and int(options.chunk_size),
        max_workspace=options.max_workspace and int(options.max_workspace),
        backend=options.backend,
        grad_samples=options.grad_samples and int(options.grad_samples),
    )
    loss.scalars = results[:2] if loss.name else ()
    present = spec.stats_like(inputs.logit_multiplier).outputs(inputs.logit_multiplier, spec.outputs)
    return Stats._make([None if like is None else result for like, result in zip(present, results[2:], strict=False)])


def _constants(tensors: Sequence[Any]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def _problem(
    student: Sequence[Any],
    teacher: Sequence[Any],
    dtype: torch.dtype,
    teacher_dtype: torch.dtype,
    softcap_scale: float | None,
    teacher_softcap_scale: float | None,
    divergence: str | None,
    needs_grad: Sequence[bool],
    outputs: str,
    top_size: int,
    held_bytes: int,
    *engine_options: Any,
) -> Problem:
    """The reverse of `run`. Only the number of rows, and the bytes that follow from it, may stay symbolic."""
    inputs, options = Inputs._make([*student, Inputs(*teacher) if teacher else None]), EngineOptions(*engine_options)
    shard = Shard(0, int(inputs.weight.shape[0]), int(inputs.weight.shape[0]))
    fields = dict(outputs=frozenset(outputs.split()), top_size=top_size, held_bytes=held_bytes, divergence=divergence)
    spec = spec_of(inputs, dtype, softcap_scale, needs_grad, options, shard, may_wait=False, **fields)
    if inputs.teacher:
        teacher_spec = spec_of(inputs.teacher, teacher_dtype, teacher_softcap_scale, [False] * 3, options, shard)
        spec = replace(spec, teacher=teacher_spec)
    return Problem(inputs, spec)


def _plan(inputs: Inputs, spec: Spec) -> Plan:
    """For a gradient that is not known."""
    spec = spec.holding(operand_copies(inputs, spec))
    if inputs.teacher and spec.teacher:
        spec = spec.holding(operand_copies(inputs.teacher, spec.teacher))
    check_limits(spec)
    plan = plan_call(spec, ANY_GRADS)
    if plan.schedule is Schedule.DENSE and not _may_keep_chunk(spec):
        return recomputing_plan(spec, ANY_GRADS.other_grads, "an operator would have to copy its chunk")
    return plan


def _may_keep_chunk(spec: Spec) -> bool:
    """The backward pass overwrites a copy of it, which no budget counts."""
    return any(spec.grads) and not spec.teacher and not spec.options.max_workspace


def _may_prepare(spec: Spec, loss: str | None) -> bool:
    """The backward pass holds two copies of the gradients, which no budget counts."""
    return loss is not None and any(spec.grads) and not (spec.options.max_workspace or spec.options.grad_samples)


def _keeps_chunk(spec: Spec) -> Any:
    """1 or 0."""
    if not _may_keep_chunk(spec):
        return 0
    return torch.sym_min(default_chunk_rows(spec, spec.store(ANY_GRADS.other_grads)) // torch.sym_max(spec.rows, 1), 1)


def _preparing_loss(spec: Spec, loss: str | None) -> TracedLoss | None:
    traced = TRACED_LOSSES.get(loss) if _may_prepare(spec, loss) and spec.rows and not _keeps_chunk(spec) else None
    if traced and traced.gets_output_grads and spec.on_gpu and torch.cuda.is_current_stream_capturing():
        # Whether those are all 0 cannot be read.
        traced.prepares = False
    return traced if traced and traced.prepares else None


def _prepared_dtypes(spec: Spec) -> GradDtypes:
    """Only a bf16 dW is rounded before the loss's gradient is known. In float16 it would underflow."""
    hidden, weight, bias = (dtype and spec.sum_dtype for dtype in spec.grads)
    return GradDtypes(hidden, torch.bfloat16 if spec.grads.weight == torch.bfloat16 else weight, bias)


def _kept_like(spec: Spec, vector: Tensor) -> schedules.Saved:
    if spec.options.grad_samples and any(spec.grads):
        return sparse.Saved.empty(spec, vector)
    if not _may_keep_chunk(spec):
        return None
    rows, columns = _size_if(_keeps_chunk(spec), spec.rows), spec.padded(spec.shard.widest)
    stored = Stored(
        vector.new_zeros(rows, columns, dtype=spec.stored_dtype(spec.store(ANY_GRADS.other_grads))),
        maxima=vector.new_zeros(columns // spec.tiling.columns, rows) if spec.tiling else None,
        cutoff=vector.new_zeros(rows) if spec.truncation else None,
    )
    return dense.Saved(stored)


def _prepared_like(spec: Spec, loss: str | None, vector: Tensor) -> Gradients | None:
    if not _may_prepare(spec, loss):
        return None
    rows, ids = (_size_if(1 - _keeps_chunk(spec), size) for size in (spec.rows, spec.shard.widest))
    pairs = zip(((rows, spec.width), (ids, spec.trained_width), (ids,)), _prepared_dtypes(spec), strict=True)
    return Gradients(*(vector.new_empty(shape, dtype=dtype) if dtype else None for shape, dtype in pairs))


def _size_if(is_used: Any, size: Any) -> Any:
    """What goes unused has two rows that are never read, because Dynamo would specialise on a size of 0 or 1."""
    return torch.sym_max(size * is_used, min(size, 2))


def _results(spec: Spec, multiplier: Tensor, stats: RowStats, *saved: Any) -> list[Tensor]:
    """No two may share memory, so the vectors go in one table."""

    def copy(tensor: Tensor | None) -> Tensor:
        return multiplier.new_zeros(0) if tensor is None else tensor.clone(memory_format=torch.contiguous_format)

    tensors = tensors_of(stats)
    return [
        *(multiplier.new_zeros(()) for _ in range(2)),
        *map(copy, stats.outputs(multiplier, spec.outputs)),
        torch.stack([tensor for tensor in tensors if tensor.dim() == 1]),
        *(copy(tensor) for tensor in tensors if tensor.dim() > 1),
        *tensors_of(*saved),
    ]


def _prepare(inputs: Inputs, spec: Spec, traced: TracedLoss, tensors: Sequence[Any]) -> tuple[RowStats, Gradients]:
    """Both passes, for a loss whose own gradient is 1."""
    # Autograd is off inside an operator, and this turns it on again.
    predict = torch.inference_mode(False)(partial(traced.predict, tensors))
    prediction = GradPrediction(predict=predict, other_grads=traced.other_grads, own_loss=OwnLoss())
    plan = plan_call(replace(spec, grads=_prepared_dtypes(spec)), prediction)
    stats, *saved = schedules.forward(inputs, plan, prediction)
    grad_outputs = predict(slice(0, spec.rows), stats.outputs(inputs.logit_multiplier, spec.outputs).differentiable())
    return stats, schedules.backward(inputs, plan, stats, saved, grad_outputs, factor=1.0)


@torch.library.custom_op(
    "fused_head::forward",
    mutates_args=(),
    schema=f"(Tensor hidden, Tensor weight, Tensor? bias, Tensor?[] loss_tensors, str? loss, {CALL}) -> Tensor[]",
)
@torch.no_grad()
def forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, loss_tensors: Sequence[Any], loss: str | None, *call: Any
) -> list[Tensor]:
    """The first three arguments get the gradients."""
    inputs, spec = _problem(*call)
    vector = inputs.logit_multiplier
    if traced := _preparing_loss(spec, loss):
        stats, prepared = _prepare(inputs, spec, traced, loss_tensors)
        return _results(spec, vector, stats, _kept_like(spec, vector), map_tensors(Tensor.contiguous, prepared))
    stats, kept = schedules.forward(inputs, _plan(inputs, spec), ANY_GRADS)
    if isinstance(kept, dense.Saved) and (stored := kept.last_chunk) and stored.maxima is not None:
        # It is a view of a larger table.
        kept = dense.Saved(stored._replace(maxima=stored.maxima.clone()))
    return _results(spec, vector, stats, kept or _kept_like(spec, vector), _prepared_like(spec, loss, vector))


@forward.register_fake
def _(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, loss_tensors: Any, loss: str | None, *call: Any
) -> list[Tensor]:
    inputs, spec = _problem(*call)
    vector = inputs.logit_multiplier
    return _results(spec, vector, spec.stats_like(vector), _kept_like(spec, vector), _prepared_like(spec, loss, vector))


@torch.library.custom_op(
    "fused_head::backward",
    mutates_args=(),
    schema=f"(Tensor[] results, Tensor?[] grads, str? loss, {CALL}) -> Tensor[]",
)
@torch.no_grad()
def backward(results: Sequence[Tensor], grads: Sequence[Tensor | None], loss: str | None, *call: Any) -> list[Tensor]:
    """The gradients that are needed. `results` are what `forward` saved."""
    inputs, spec = _problem(*call)
    plan, vector, no_rows = _plan(inputs, spec), inputs.logit_multiplier[:0], replace(spec, rows=0)
    vectors, others = iter(results[0].unbind()), iter(results[1:])
    stats = map_tensors(lambda like: next(vectors if like.dim() == 1 else others), spec.stats_like(vector))
    loss_grad, outputs_grad, logps, *other_grads = (None if grad is None else grad.contiguous() for grad in grads)
    grad_outputs = Stats(torch.zeros_like(inputs.logit_multiplier) if logps is None else logps, *other_grads)
    if outputs_grad is not None and loss in TRACED_LOSSES:
        TRACED_LOSSES[loss].gets_output_grads = True
    if traced := _preparing_loss(spec, loss):
        if loss_grad is not None:
            # The multiplication keeps the GPU busy during the read.
            has_other_terms = bool if outputs_grad is None else read_later(outputs_grad)
            prepared = results[-sum(dtype is not None for dtype in spec.grads) :]
            gradients = _multiplied(inputs, plan, prepared, loss_grad + grad_outputs.nan_or_zero(stats))
            if not has_other_terms():
                return gradients
            del gradients
        traced.prepares = False
    saved = with_tensors(others, _kept_like(no_rows, vector) if plan.chunks else None)
    if plan.schedule is Schedule.DENSE:
        # The gradient overwrites the logits, and an operator may not change what was saved.
        saved = [map_tensors(Tensor.clone, saved[0])]
    by_leaf = schedules.backward(inputs, plan, stats, saved, grad_outputs)
    return [gradient.contiguous() for gradient in by_leaf if gradient is not None]


def _multiplied(inputs: Inputs, plan: Plan, prepared: Sequence[Tensor], factor: Tensor) -> list[Tensor]:
    backend, dtypes = backend_for(inputs, plan.spec, plan.store), [dtype for dtype in plan.spec.grads if dtype]
    gradients = [like.new_empty(like.shape, dtype=dtype) for like, dtype in zip(prepared, dtypes, strict=True)]
    with torch.cuda.device_of(factor):
        for values, out in zip(prepared, gradients, strict=True):
            backend.scale(values.view(len(values), -1), factor, out.view(len(out), -1))
    return gradients


@backward.register_fake
def _(results: Any, grads: Any, loss: str | None, *call: Any) -> list[Tensor]:
    inputs, spec = _problem(*call)
    leaves = zip((inputs.hidden, inputs.weight, inputs.bias), spec.grads, strict=True)
    return [leaf.new_empty(leaf.shape) for leaf, dtype in leaves if leaf is not None and dtype]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.loss, student, teacher, *ctx.options = inputs[4:]
    spec = _problem(*inputs[5:]).spec
    ctx.grads, ctx.counts = spec.grads, (len(student), len(student) + len(teacher))
    ctx.set_materialize_grads(False)
    entropy = [Stats(*output[2:FIRST_SAVED]).entropy] if spec.teacher and "entropy" not in spec.outputs else []
    ctx.mark_non_differentiable(*output[FIRST_CONSTANT:], *entropy)
    ctx.save_for_backward(*student, *teacher, *output[FIRST_SAVED:])


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    check_backward(*grads)
    tensors, (first_of_teacher, first_result) = list(ctx.saved_tensors), ctx.counts
    student, teacher, results = (
        tensors[:first_of_teacher],
        tensors[first_of_teacher:first_result],
        tensors[first_result:],
    )
    # An output that the call does not have is an empty vector.
    rows = results[0].shape[1]
    given = [grad if grad is not None and grad.shape[0] == rows else None for grad in grads[2:FIRST_CONSTANT]]
    needed = iter(backward(results, [*grads[:2], *given], ctx.loss, student, teacher, *ctx.options))
    return *(dtype and next(needed) for dtype in ctx.grads), *tree_map(lambda _: None, ctx.needs_input_grad[3:])


forward.register_autograd(_differentiate, setup_context=_save)
