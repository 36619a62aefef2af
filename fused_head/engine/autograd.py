"""The one autograd function: it picks a schedule, and checks that the work done ahead fits the slopes that arrive."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from . import schedules
from .backend import Backend, Block, Rows, Stats
from .forecast import Comparison, Forecast
from .head import Head
from .plan import Settings, chunks_at, compute_dtype, even_chunks, slabs
from .schedules import Accumulator, Gradients, Record, Wanted


def head_stats(
    hidden: Tensor, head: Head, ids: Tensor, temperature: Tensor, settings: Settings, forecast: Forecast
) -> Stats:
    """Differentiable statistics of (n, H) rows that are all live, with valid `ids` and a positive `temperature` each.

    `full_logps` is None unless `settings` truncate the softmax.
    """
    inputs = (hidden, head.weight, head.bias)
    tracked = torch.is_grad_enabled()
    wanted = Wanted(*(each.dtype if tracked and each is not None and each.requires_grad else None for each in inputs))
    call = _Call(head, compute_dtype(hidden, head), settings, forecast, wanted)
    return Stats(*_HeadStats.apply(call, *inputs, ids, temperature))


def refuse_second_derivative() -> None:
    """`once_differentiable` would let a gradient penalty pass as a constant, so refuse to build the graph at all."""
    if torch.is_grad_enabled():
        raise RuntimeError("fused_head has no second derivative; call backward or grad without create_graph=True.")


@dataclass
class _Call:
    """One call's state from its forward pass to its backward passes."""

    head: Head
    dtype: torch.dtype
    settings: Settings
    forecast: Forecast
    wanted: Wanted
    record: Record = field(init=False)
    # Work done ahead. The first backward pass takes it, and any later one recomputes.
    block: Block | None = None
    sums: Accumulator | None = None
    expected: list[Stats] = field(default_factory=list)

    def start(self, inputs: tuple[Any, ...], logps_only: bool) -> tuple[Backend, Rows, int]:
        hidden, weight, bias, ids, temperature = inputs
        head = replace(self.head, weight=weight, bias=bias)
        make = self.settings.backend_for(hidden.device, self.dtype)
        backend = make(head, self.dtype, self.settings.truncation(len(weight)), logps_only)
        return backend, backend.rows(hidden, ids, temperature), int(self.settings.chunk_size or backend.chunk_rows)

    def forward(self, inputs: tuple[Any, ...]) -> Stats:
        backend, rows, size = self.start(inputs, self.forecast.logps_only)
        count = len(rows.ids)
        chunks = even_chunks(count, size)
        self.record = record = Record(backend, count)
        if not any(self.wanted) or not chunks:
            schedules.statistics_only(backend, rows, chunks, record)
        elif len(chunks) == 1:
            self.block = backend.forward(rows, keep=backend.workspace(count, len(backend.weight)))
            record.write(chunks[0], self.block)
        elif self.forecast.logps_only and not (self.wanted.weight or self.wanted.bias):
            # A row of dX is its own slope times a fixed vector, so a frozen head needs no forecast.
            ones = Stats(torch.ones_like(rows.gain))
            self.sums = schedules.single_pass(backend, rows, chunks, record, lambda at, _: ones.at(at), self.wanted)
        elif self.forecast.slopes and (cut := chunks_at(self.forecast.cuts or range(count + 1), size)):
            self.sums = schedules.single_pass(backend, rows, cut, record, self._expect, self.wanted)
        else:
            schedules.statistics_only(backend, rows, chunks, record)
        return record.stats

    def _expect(self, chunk: slice, stats: Stats) -> Stats:
        assert self.forecast.slopes is not None
        self.expected.append(self.forecast.slopes(chunk, stats))
        return self.expected[-1]

    def from_sums(self, slopes: Stats) -> Gradients | None:
        """The gradients that the forward pass accumulated, if they fit `slopes`."""
        sums, self.sums = self.sums, None
        if sums is None:
            return None
        if not self.expected:
            return sums.finish(slopes.logps) if _logps_only(slopes) else None
        columns = zip(*self.expected, strict=True)
        logps, *others = (None if parts[0] is None else torch.cat(parts) for parts in columns)
        assert logps is not None
        comparison = Comparison(Stats(logps, *others), slopes)
        agrees = comparison.agrees()
        # Launched before the verdict is read, so that the device works while the host waits.
        gradients = sums.finish(comparison.factor)
        if agrees or (self.forecast.terms and comparison.agrees(self.forecast.terms(self.record.stats))):
            return gradients
        if comparison.factor.isfinite():
            warnings.warn(
                "fused_head is recomputing the logits, because the gradient that reached it is no multiple of the "
                f"one it forecast. The result is right, but takes twice as long. {self.forecast.advice}",
                stacklevel=1,
            )
        return None

    def from_inputs(self, inputs: tuple[Any, ...], slopes: Stats) -> Gradients:
        count = len(slopes.logps)
        if count == 0:
            pairs = zip(inputs, self.wanted, strict=False)
            return Gradients(*(torch.zeros_like(each) if dtype else None for each, dtype in pairs))
        block, self.block = self.block, None
        if block is not None:
            backend = self.start(inputs, self.forecast.logps_only)[0]
            if _logps_only(slopes) or not backend.logps_only:
                return schedules.from_block(backend, block, slopes, self.wanted)
            del block
        backend, rows, size = self.start(inputs, _logps_only(slopes))
        if backend.truncation:
            # A cutoff needs its whole row, so these are recomputed by rows.
            chunks, record = even_chunks(count, size), Record(backend, count)
            sums = schedules.single_pass(backend, rows, chunks, record, lambda at, _: slopes.at(at), self.wanted)
            return sums.finish(slopes.logps.new_ones(()))
        columns = slabs(count, size, *backend.weight.shape)
        return schedules.recompute(backend, rows, columns, self.record.softmax, slopes, self.wanted)


def _logps_only(slopes: Stats) -> bool:
    return slopes.entropy is None and slopes.full_logps is None


class _HeadStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Any) -> tuple[Tensor | None, ...]:
        ctx.call = call
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        with torch.cuda.device_of(inputs[0]):
            # Copies, so that a caller's in-place edit cannot reach what the backward pass reads.
            return tuple(None if each is None else each.clone() for each in call.forward(inputs))

    @staticmethod
    def backward(ctx: Any, logps: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        call: _Call = ctx.call
        slopes = Stats(torch.zeros_like(call.record.stats.logps) if logps is None else logps, *others)
        gradients = call.from_sums(slopes) or call.from_inputs(ctx.saved_tensors, slopes)
        return None, *gradients, None, None
