"""The autograd function. Its forward pass runs the plan, and its backward pass finishes that work or recomputes."""

from typing import Any

import torch
from torch import Tensor

from .backends import backend_for
from .plan import Plan
from .prediction import GradPrediction
from .problem import Inputs
from .schedules import FORWARD_PASSES, SavedStats, recompute, refuse_second_derivative
from .softmax import Stats


class HeadStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, prediction: GradPrediction, *tensors: Any) -> tuple[Tensor | None, ...]:
        inputs = Inputs(*tensors)
        with torch.cuda.device_of(inputs.hidden):
            backend = backend_for(inputs, plan.spec, plan.store)
            saved = SavedStats(inputs.logit_multiplier, bool(plan.spec.truncation))
            for chunk in plan.forward_only:
                saved.write(chunk, backend.forward(backend.rows.at(chunk), keep=None))
            forward_pass = FORWARD_PASSES.get(plan.schedule)
            ctx.prepared = forward_pass and forward_pass(backend, plan, prediction, saved)
        ctx.spec, ctx.prediction, ctx.softmax = plan.spec, prediction, saved.softmax
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(softmax := saved.softmax)
        # Copies, so that a caller's in-place edit cannot reach what the backward pass reads.
        return *(None if each is None else each.clone() for each in saved.stats), softmax

    @staticmethod
    def backward(ctx: Any, logps: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        inputs, prediction = Inputs(*ctx.saved_tensors), ctx.prediction
        if not prediction.other_grads:
            # A term with a coefficient of 0 should not cost the work that was done ahead.
            others = tuple(each if each is not None and each.any() else None for each in others)
        grad_outputs = Stats(torch.zeros_like(inputs.logit_multiplier) if logps is None else logps, *others[:2])
        gradients = None
        if ctx.prepared is not None:
            # Its buffers become the gradients, so it serves once, and a second backward pass recomputes.
            prepared, ctx.prepared = ctx.prepared, None
            gradients = prepared.backward(inputs, grad_outputs)
            del prepared
            if gradients is None and prediction.warning and grad_outputs.logps.isfinite().all():
                prediction.warning.warn()
        hidden, weight, bias = gradients or recompute(inputs, ctx.spec, ctx.softmax, grad_outputs)
        return None, None, None if hidden is None else ctx.spec.shard.sum(hidden), weight, bias, None, None, None, None
