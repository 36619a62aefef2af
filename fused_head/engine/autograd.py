"""The one autograd function: it picks a schedule, and checks that the work done ahead fits the slopes that arrive."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import schedules
from .backend import Backend, Block, Rows
from .backends import backend_for
from .forecast import Comparison, Forecast
from .gradients import Gradients, Wanted
from .plan import Plan, chunks_at, even_chunks, plan_for
from .problem import Inputs, Setup
from .schedules import Record, SinglePass
from .softmax import Softmax, Stats

# Rows without a slope are left out of a recomputation when that saves more than copying the others costs.
WORTH_GATHERING = 0.95


def head_stats(inputs: Inputs, setup: Setup, forecast: Forecast) -> Stats:
    """Each row's differentiable statistics. `full_logps` is None unless the softmax is truncated."""
    return Stats(*_HeadStats.apply(_Call(setup, forecast, wanted_of(inputs, setup)), *inputs))


def ranked_stats(inputs: Inputs, setup: Setup, forecast: Forecast) -> tuple[Stats, Tensor]:
    """`head_stats`, and whether each row's target has its best score."""
    call = _Call(setup, forecast, wanted_of(inputs, setup))
    stats = Stats(*_HeadStats.apply(call, *inputs))
    softmax = Softmax(*call.record.softmax.unbind())
    return stats, softmax.target >= softmax.peak


def wanted_of(inputs: Inputs, setup: Setup) -> Wanted:
    tracked = torch.is_grad_enabled()
    dtypes = [each.dtype if tracked and each is not None and each.requires_grad else None for each in inputs[:3]]
    if dtypes[0] and setup.shard.group is not None:
        # The ranks' parts of dX cancel, so they are added before they are rounded.
        dtypes[0] = inputs.gain.dtype
    return Wanted(*dtypes)


def refuse_second_derivative() -> None:
    """`once_differentiable` would let a gradient penalty pass as a constant, so refuse to build the graph at all."""
    if torch.is_grad_enabled():
        raise RuntimeError("fused_head has no second derivative; call backward or grad without create_graph=True.")


@dataclass
class _Call:
    """One call's state from its forward pass to its backward passes."""

    setup: Setup
    forecast: Forecast
    wanted: Wanted
    record: Record = field(init=False)
    # Work done ahead. The first backward pass takes it, and any later one recomputes.
    block: Block | None = None
    ahead: SinglePass | None = None
    expected: list[Stats] = field(default_factory=list)

    def forward(self, inputs: Inputs) -> Stats:
        forecast, count = self.forecast, len(inputs.ids)
        backend = backend_for(inputs, self.setup, forecast.logps_only)
        plan = plan_for(backend, inputs, self.setup, self.wanted)
        self.record = record = Record(inputs.gain, bool(backend.truncation))
        chunks = self._chunks_ahead(count, plan.rows)
        covered = chunks[-1].stop if chunks else 0
        only = count <= plan.rows or covered <= plan.joined_rows
        if chunks and only:
            chunks = [slice(0, covered)]
        schedules.statistics_only(backend, backend.rows, even_chunks(covered, count, plan.scoring_rows), record)
        if chunks == [slice(0, count)] and not (forecast.slopes and forecast.logps_only):
            self.block = backend.forward(backend.rows, keep=backend.workspace(count, len(backend.weight)))
            record.write(chunks[0], self.block)
        elif chunks:
            self.ahead = SinglePass(backend, self.wanted, covered, only, forecast.logps_only)
            self.ahead.run(backend, backend.rows, chunks, record, self._expect)
        return record.stats

    def _chunks_ahead(self, count: int, size: int) -> list[slice]:
        """The chunks that the forward pass can differentiate. One chunk, or a frozen head, needs no forecast."""
        if not any(self.wanted) or not size:
            return []
        active = count - self.forecast.idle
        if count <= size or (self.forecast.logps_only and not self.wanted.head):
            return even_chunks(0, active, size)
        return chunks_at(self.forecast.cuts or range(count + 1), active, size) if self.forecast.slopes else []

    def _expect(self, chunk: slice, stats: Stats) -> Stats:
        assert self.forecast.slopes is not None
        self.expected.append(self.forecast.slopes(chunk, stats))
        return self.expected[-1]

    def from_ahead(self, inputs: Inputs, slopes: Stats) -> Gradients | None:
        """The gradients that the forward pass prepared, if they fit `slopes`."""
        ahead, self.ahead = self.ahead, None
        if ahead is None:
            return None
        if ahead.linear and not slopes.logps_only:
            return self._missed(slopes)
        if not self.expected and ahead.covered == len(slopes.logps):
            return ahead.finish(slopes)
        comparison = Comparison(self.expected or [slopes.at(slice(ahead.covered))], slopes)
        agrees = _read_later(comparison.every_row_agrees())
        gradients = ahead.finish(slopes, comparison.scale)
        if agrees() or comparison.excess_is_negligible(_row_norms(inputs, self.record.stats.logps)):
            return gradients
        return self._missed(slopes)

    def _missed(self, slopes: Stats) -> Gradients | None:
        if self.forecast.notice and slopes.logps.isfinite().all():
            self.forecast.notice.give()
        return None

    def from_block(self, inputs: Inputs, slopes: Stats) -> Gradients | None:
        block, self.block = self.block, None
        if block is None:
            return None
        backend = backend_for(inputs, self.setup, self.forecast.logps_only)
        if backend.logps_only and not slopes.logps_only:
            return None
        only = SinglePass(backend, self.wanted, len(inputs.ids), only=True)
        only.differentiate(backend, slice(None), block, slopes.at)
        return only.finish(slopes)

    def from_inputs(self, inputs: Inputs, slopes: Stats) -> Gradients:
        moving = torch.stack([each for each in slopes if each is not None]).any(0).nonzero()[:, 0]
        if len(moving) == 0:
            shapes = (inputs.hidden.shape, inputs.weight.shape, inputs.weight.shape[:1])
            pairs = zip(shapes, self.wanted, strict=True)
            return Gradients(*(inputs.gain.new_zeros(shape, dtype=dtype) if dtype else None for shape, dtype in pairs))
        backend = backend_for(inputs, self.setup, slopes.logps_only)
        plan = plan_for(backend, inputs, self.setup, self.wanted)
        if len(moving) > WORTH_GATHERING * len(inputs.ids) or self.setup.settings.max_workspace:
            return self._recompute(backend, backend.rows, self.record.softmax, slopes, plan)
        rows = backend.rows.at(moving)
        rows = rows._replace(hidden=backend.operand(rows.hidden))
        hidden, *head = self._recompute(backend, rows, self.record.softmax[:, moving], slopes.at(moving), plan)
        if hidden is not None:
            hidden = hidden.new_zeros(inputs.hidden.shape).index_copy_(0, moving, hidden)
        return Gradients(hidden, *head)

    def _recompute(
        self,
        backend: Backend,
        rows: Rows,
        softmax: Tensor,
        slopes: Stats,
        plan: Plan,
    ) -> Gradients:
        count = len(rows.ids)
        if plan.columns:
            return schedules.recompute(backend, rows, plan.columns, Softmax(*softmax.unbind()), slopes, self.wanted)
        again = SinglePass(backend, self.wanted, count, only=count <= plan.rows)
        record = Record(rows.gain, bool(backend.truncation))
        again.run(backend, rows, even_chunks(0, count, plan.rows), record, lambda at, _: slopes.at(at))
        return again.finish(slopes)


def _row_norms(inputs: Inputs, logps: Tensor) -> Tensor:
    """The norm of each log-prob's derivative with respect to its logits, to a factor of 1.5, and to the weight."""
    logits = -logps.double().expm1() * inputs.gain
    return torch.stack([logits, logits * inputs.hidden[:, -inputs.weight.shape[1] :].norm(dim=1)])


def _read_later(flag: Tensor) -> Callable[[], bool]:
    """A way to read `flag` that does not wait for what is launched in the meantime."""
    if not flag.is_cuda:
        return flag.__bool__
    copy, copied = flag.to("cpu", non_blocking=True), torch.cuda.current_stream(flag.device).record_event()

    def read() -> bool:
        copied.synchronize()
        return bool(copy)

    return read


class _HeadStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Any) -> tuple[Tensor | None, ...]:
        with torch.cuda.device_of(inputs[0]):
            stats = call.forward(Inputs(*inputs))
        ctx.call = call
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        # Copies, so that a caller's in-place edit cannot reach what the backward pass reads.
        return tuple(None if each is None else each.clone() for each in stats)

    @staticmethod
    def backward(ctx: Any, logps: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        call, inputs = ctx.call, Inputs(*ctx.saved_tensors)
        if call.forecast.logps_only:
            # A term with a coefficient of 0 should not cost the work that was done ahead.
            others = tuple(each if each is not None and each.any() else None for each in others)
        slopes = Stats(torch.zeros_like(inputs.gain) if logps is None else logps, *others)
        hidden, weight, bias = (
            call.from_ahead(inputs, slopes) or call.from_block(inputs, slopes) or call.from_inputs(inputs, slopes)
        )
        return None, None if hidden is None else call.setup.shard.sum(hidden), weight, bias, None, None, None
