"""The autograd function. Its forward pass runs the plan, and its backward pass finishes that work or recomputes."""

from typing import Any

import torch
from torch import Tensor

from ..utils.tuples import map_tensors
from .backends import backend_for
from .chunks import score_chunk
from .plan import Plan
from .prediction import GradPrediction
from .problem import Inputs
from .row_stats import RowStats
from .schedules import FORWARD_PASSES, recompute, refuse_second_derivative
from .softmax import Stats


class HeadStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, prediction: GradPrediction, inputs: Inputs, *leaves: Any) -> tuple[Any, ...]:
        """Gives the `RowStats`, and then the fields of a `Stats`. `leaves` are the hidden states, weight and bias."""
        with torch.cuda.device_of(inputs.hidden):
            backend, found = backend_for(inputs, plan.spec, plan.store), {}
            for chunk in plan.forward_only:
                found[chunk.start] = score_chunk(backend, backend.rows_to_score.at(chunk), keep=None).stats
            forward_pass = FORWARD_PASSES.get(plan.schedule)
            ctx.prepared = forward_pass and forward_pass(backend, plan, prediction, found)
        stats = RowStats.joined(found, plan.spec, inputs.logit_multiplier)
        ctx.plan, ctx.prediction, ctx.stats = plan, prediction, stats
        ctx.count = len(flat := inputs.flat())
        ctx.save_for_backward(*flat, *(ctx.prepared.hand_over() if ctx.prepared else ()))
        ctx.set_materialize_grads(False)
        # Copies, so that a caller's in-place edit cannot reach what the backward pass reads.
        return stats, *map_tensors(Tensor.clone, stats.outputs(plan.spec, inputs.logit_multiplier))

    @staticmethod
    def backward(ctx: Any, _: None, logps: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        tensors, prediction = ctx.saved_tensors, ctx.prediction
        inputs, saved = Inputs.from_flat(tensors[: ctx.count]), tensors[ctx.count :]
        if ctx.plan.spec.on_gpu:
            # A capture may need cuBLAS in this thread where its warm-up did not, and could not start it then.
            torch.cuda.current_blas_handle()
        grad_outputs = Stats(torch.zeros_like(inputs.logit_multiplier) if logps is None else logps, *others)
        if not saved and ctx.plan.spec.may_wait:
            # A term with a coefficient of 0 should not cost the work that was done ahead.
            unexpected = grad_outputs.others - prediction.other_grads
            zeros: dict[str, Any] = {name: None for name in unexpected if not getattr(grad_outputs, name).any()}
            grad_outputs = grad_outputs._replace(**zeros)
        gradients = None
        if saved:
            gradients = ctx.prepared.backward(inputs, ctx.stats, grad_outputs, saved)
        elif ctx.prepared is not None:
            # Its buffers become the gradients, so it serves once, and a second backward pass recomputes.
            prepared, ctx.prepared = ctx.prepared, None
            gradients = prepared.backward(inputs, ctx.stats, grad_outputs, saved)
            del prepared
            if gradients is None and prediction.warning and grad_outputs.logps.isfinite().all():
                prediction.warning.warn()
        hidden, weight, bias = gradients or recompute(inputs, ctx.plan.backward_spec, ctx.stats, grad_outputs)
        return None, None, None, None if hidden is None else ctx.plan.spec.shard.sum(hidden), weight, bias
