"""The forward and the backward pass of a `Plan`. The autograd function and the operators both run these two."""

import warnings

import torch
from torch import Tensor

from ..backends import backend_for
from ..chunks import forward_chunk
from ..mean_logits import add_uncapped_gradient
from ..plan import Plan, Schedule
from ..prediction import GradPrediction, WarnOnce
from ..problem import Inputs, Spec
from ..stats import RowStats, Stats
from . import dense, recompute, sparse
from .gradients import Gradients

__all__ = ["Saved", "backward", "forward"]

# What the backward pass reads besides the inputs and the `RowStats`: only tensors, in named tuples.
Saved = dense.Saved | sparse.Saved | None


def forward(inputs: Inputs, plan: Plan, prediction: GradPrediction) -> tuple[RowStats, Saved]:
    if not plan.spec.rows:
        return plan.spec.stats_like(inputs.logit_multiplier), None
    _warn_of_reduced_precision(plan.spec, inputs.hidden)
    with torch.cuda.device_of(inputs.hidden):
        backend = backend_for(inputs, plan.spec, plan.store)
        # These go first, so that what they allocate is freed before the gradients' sums take its place.
        last_rows = [forward_chunk(backend, rows, buffer=None).stats for rows in plan.forward_only]
        first_rows: list[RowStats] = []
        saved: Saved = None
        if plan.schedule is Schedule.DENSE:
            first_rows, saved = dense.forward(backend, plan, prediction)
        elif plan.schedule is Schedule.SPARSE:
            first_rows, saved = sparse.forward(backend, plan)
        return RowStats.joined(first_rows + last_rows), saved


def backward(
    inputs: Inputs,
    plan: Plan,
    stats: RowStats,
    saved: list[Saved],
    grad_outputs: Stats,
    *,
    factor: Tensor | float | None = None,
    warning: WarnOnce | None = None,
    teacher_changed: bool = False,
) -> Gradients:
    """What was `saved` is taken out of its list, so that it is freed before the gradients take their memory.

    The dense schedule overwrites it, and may return it as the gradients. Without it, the logits are computed again.
    `factor` is given if `grad_outputs` is known to be that multiple of the prediction.
    """
    spec = plan.spec
    if isinstance(factor, Tensor) and (plan.forward_only or not spec.may_wait):
        # A NaN may lie in a row that was skipped, or stand for a bad value that the prediction did not see.
        nans = grad_outputs.nan_or_zero(stats)
        factor, grad_outputs = factor + nans, grad_outputs._replace(logps=grad_outputs.logps + nans)
        if plan.schedule is Schedule.FORWARD_ONLY:
            return Gradients.full(inputs, spec, nans)
    if (
        spec.may_wait
        and plan.schedule is not Schedule.SPARSE
        and (unexpected := grad_outputs.others - plan.other_grads)
    ):
        # A term with a coefficient of 0 should not cost the work that was done ahead.
        zeros = dict.fromkeys(name for name in unexpected if not getattr(grad_outputs, name).any())
        grad_outputs = grad_outputs._replace(**zeros)  # type: ignore[arg-type]
    with torch.cuda.device_of(inputs.hidden):
        backend = backend_for(inputs, spec, plan.store)
        gradients = None
        if isinstance(kept := saved.pop(), sparse.Saved):
            gradients = sparse.backward(backend, stats, kept, grad_outputs)
        elif kept is not None:
            sums = dense.backward(backend, plan, stats, kept, grad_outputs, factor)
            kept = None
            gradients = sums and sums.finish()
            if gradients is None and warning and (not spec.may_wait or grad_outputs.nan_or_zero(stats) == 0):
                warning.warn()
        del kept
        if gradients is None and teacher_changed:
            raise RuntimeError(
                "teacher_head or teacher_hidden was changed in place after the loss was called, and this backward pass "
                "has to compute the teacher's logits again. Update the teacher after backward(), or pass a copy of it."
            )
        if gradients is None:
            # A recomputation copies the operands for itself, so this pass's copies must go.
            backend = backend_for(inputs, spec, plan.store)
            gradients = recompute.backward(inputs, spec.with_known_top(), stats, grad_outputs)
        if grad_outputs.mean_logits is not None and spec.rows and not spec.has_dense_mean:
            add_uncapped_gradient(backend, grad_outputs.mean_logits, *gradients)
    if gradients.hidden is None:
        return gradients
    return gradients._replace(hidden=spec.shard.sum(gradients.hidden).to(spec.grads.hidden))


def _warn_of_reduced_precision(spec: Spec, hidden: Tensor) -> None:
    """PyTorch's float32 matmuls follow a global setting, which is the user's to change and not ours."""
    for dtype in {spec.dtype, (spec.teacher or spec).dtype} - {torch.bfloat16}:
        precision = (torch.backends.cuda if hidden.is_cuda else torch.backends.mkldnn).matmul.fp32_precision
        if (precision, dtype) in (("tf32", torch.float32), ("bf16", torch.float32), ("bf16", torch.float16)):
            warnings.warn(
                f"fused_head may be only as accurate as {precision} on {dtype} inputs, because PyTorch's float32 "
                'matmuls are set to that precision. torch.set_float32_matmul_precision("highest") restores the '
                "accuracy.",
                stacklevel=1,
            )
