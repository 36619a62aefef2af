"""The back end for any device, in plain PyTorch. It works on a strip of a chunk's rows at a time."""

import math

import torch
from torch import Tensor

from ...utils.tracing import has_fixed_shapes, untraceable
from ...utils.tuples import map_tensors
from ..devices import slices
from ..entries import DENSEST, FILL, RISES, Entries, Seed
from ..memory import FLOAT32_DEPTH, strip_elements
from ..problem import Inputs, Store
from ..stats import (
    Coefficients,
    DivergenceCoefficients,
    DivergenceRow,
    DivergenceSums,
    RowStats,
    Softmax,
    TileSums,
    concatenated,
)
from .base import Backend, Chunk, LogitsPair, Segments, Stored, matmul, write_entries


class TorchBackend(Backend):
    def forward(self, rows: Inputs, buffer: Tensor | None) -> Chunk:
        if self.store is Store.EXPONENTIALS:
            return self._forward_to_exponentials(rows, buffer)
        count, shard, multiplier = len(rows.ids), self.spec.shard, rows.logit_multiplier
        values = self.buffer(count, self.vocabulary) if buffer is None else buffer[:count]
        logits = self._logits(rows.hidden, slice(0, self.vocabulary), values)
        columns = rows.ids[:, None].clamp(0, self.vocabulary - 1)
        target = shard.sum(logits.gather(1, columns)[:, 0].masked_fill_(columns[:, 0] != rows.ids, 0))
        stats = RowStats(shard.merged(self._softmax(logits, rows, target), multiplier))
        if not self.spec.truncation:
            return Chunk(rows, stats, Stored(values))
        cutoff = torch.cat([self._cutoff(logits[strip], multiplier[strip]) for strip in self._strips(logits)])
        stats = stats._replace(truncated=self._softmax(logits, rows, target, cutoff))
        return Chunk(rows, stats, Stored(values, cutoff=cutoff))

    def _forward_to_exponentials(self, rows: Inputs, buffer: Tensor | None) -> Chunk:
        """The usual call on a GPU, whose time goes by the number of passes over the float32 logits."""
        count, padded = len(rows.ids), self.spec.padded(self.vocabulary)
        size = strip_elements(self.spec, count, padded) // padded
        scratch, parts = rows.logit_multiplier.new_empty(2, size, padded), []
        for strip in slices(0, count, size):
            ids, multiplier = rows.ids[strip, None], rows.logit_multiplier[strip, None]
            u, terms = scratch[:, : len(ids)]
            logits = self._logits(rows.hidden[strip], slice(0, self.vocabulary), u)
            # Whole rows are contiguous, and so take the quickest kernels.
            u[:, self.vocabulary :] = -math.inf
            target = logits.gather(1, ids)
            maximum = u.scatter_(1, ids, -math.inf).amax(1, keepdim=True)
            base = _base(maximum, target)
            torch.addcmul(-base * multiplier, u, multiplier, out=u)
            torch.exp(u, out=terms)
            if buffer is not None:
                buffer[strip] = terms
            parts.append((target[:, 0], base[:, 0], self._sums(maximum[:, 0], u, terms)))
        target, base, sums = (map_tensors(concatenated, *field) for field in zip(*parts, strict=True))
        softmax = Softmax.from_sums(rows.logit_multiplier, target, base, sums)
        return Chunk(rows, RowStats(softmax), Stored(None if buffer is None else buffer[:count]))  # type: ignore[arg-type]

    def _softmax(self, logits: Tensor, rows: Inputs, target: Tensor, cutoff: Tensor | None = None) -> Softmax:
        maximum = _without_target(logits, rows.ids, -math.inf).amax(1)
        write_entries(logits, rows.ids[:, None], target[:, None])
        base, parts = _base(maximum, target), []
        for strip in self._strips(logits):
            u = _exponents(logits[strip], base[strip], rows.logit_multiplier[strip])
            terms = _without_target(u.exp(), rows.ids[strip])
            if cutoff is not None:
                terms *= logits[strip] >= cutoff[strip, None]
            parts.append(self._sums(maximum[strip], u, terms))
        return Softmax.from_sums(rows.logit_multiplier, target, base, map_tensors(concatenated, *parts))

    def _sums(self, maximum: Tensor, u: Tensor, terms: Tensor) -> TileSums:
        """Overwrites `u`. A logit of -inf gives the moment a NaN to skip; a real one shows in the rest."""
        asked = "log_sum_sq_probs" in self.spec.outputs
        squares = torch.linalg.vector_norm(terms, dim=1).square_() if asked else torch.zeros_like(maximum)
        return TileSums(maximum, rest=terms.sum(1), moment=u.mul_(terms).nansum(1), squares=squares)

    def _cutoff(self, logits: Tensor, multiplier: Tensor) -> Tensor:
        assert self.spec.truncation is not None
        top_k, top_p = self.spec.truncation
        if top_p is None:
            return logits.topk(top_k or 1).values[:, -1]
        ranked = logits.sort(descending=True).values
        mass = ((ranked - ranked[:, :1]) * multiplier[:, None]).exp()
        if top_k is not None:
            mass *= ranked >= ranked[:, top_k - 1, None]
        reached = mass.cumsum(1)
        return ranked.gather(1, (reached < top_p * reached[:, -1:]).sum(1, keepdim=True))[:, 0]

    def store_columns(self, columns: slice, base: Tensor, buffer: Tensor) -> Stored:
        self._logits(self.rows.hidden, columns, buffer)
        return Stored(buffer)

    def _logits(self, hidden: Tensor, columns: slice, buffer: Tensor) -> Tensor:
        weight, width = self.weight[columns], columns.stop - columns.start
        hidden, out = hidden.to(self.spec.matrix_dtype), buffer[:, :width]
        # A 16-bit matmul is quick for a multiple of 8 columns. Any other widens a part of the weight at a time.
        size = max(width - width % 8, 8) if hidden.itemsize == 2 else FLOAT32_DEPTH
        for part in slices(0, width, size):
            matmul(hidden, weight[part].T, out[:, part])
        if self.bias is not None:
            out += self.bias[columns]
        return out.mul_(self.softcap_scale).tanh_() if self.capped else out

    def _to_gradient(self, chunk: Chunk, columns: int, coefficients: Tensor) -> Tensor:
        rows, values, cutoff = chunk.rows, chunk.stored.values[:, :columns], chunk.stored.cutoff
        if self.store is Store.EXPONENTIALS:
            return values.scatter_(1, rows.ids[:, None], -coefficients[:, None].to(values.dtype))
        out = self._room_for_gradient(chunk.stored.values)[:, :columns]
        for strip in self._strips(values):
            z, weights = values[strip], Coefficients(*coefficients[:, strip, None])
            u = _exponents(z, chunk.stats.softmax.base[strip], rows.logit_multiplier[strip])
            factor = torch.addcmul(weights.kept, weights.entropy, u)
            if cutoff is not None:
                factor.mul_(z >= cutoff[strip, None]).add_(weights.full)
            gradient = u.exp_().mul_(factor)
            if self.spec.has_dense_mean and rows.class_weights is not None:
                gradient.addcmul_(weights.mean, rows.class_weights)
            out[strip] = gradient.mul_(1 - z.square()) if self.capped else gradient
        write_entries(out, rows.ids[:, None], Coefficients(*coefficients).target[:, None])
        return out

    def _room_for_gradient(self, logits: Tensor) -> Tensor:
        dtype = self.spec.matrix_dtype
        return logits if logits.dtype == dtype else logits.new_empty(logits.shape, dtype=dtype)

    def softmax_without(self, chunk: Chunk, ids: Tensor) -> Softmax:
        logits = chunk.stored.values[:, : self.vocabulary]
        absent = torch.full_like(chunk.rows.logit_multiplier, -math.inf)
        write_entries(logits, ids, absent[:, None])
        return self._softmax(logits, chunk.rows, absent)

    def logps_at(self, chunk: Chunk, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        softmax, rows = chunk.stats.truncated or chunk.stats.softmax, chunk.rows
        logps = (logits - softmax.base[:, None]).mul_(rows.logit_multiplier[:, None]).sub_(softmax.total.log()[:, None])
        if chunk.stored.cutoff is not None:
            logps.masked_fill_(logits < chunk.stored.cutoff[:, None], -math.inf)
        logps = torch.where(self.spec.shard.local(ids) == rows.ids[:, None], softmax.logps[:, None], logps)
        return logits, logps.masked_fill_(ids < 0, 0)

    def top_logits(self, chunk: Chunk, count: int) -> tuple[Tensor, Tensor]:
        return chunk.stored.values[:, : self.vocabulary].topk(count)

    def divergence(self, pair: LogitsPair, coefficients: Tensor | None, with_sums: bool) -> tuple[Tensor, Tensor]:
        student, teacher = pair.student[:, : pair.columns], pair.teacher[:, : pair.columns]
        sums = pair.table.new_empty(len(DivergenceSums._fields) * with_sums, len(student))
        out = student if coefficients is None else self._room_for_gradient(pair.student)[:, : pair.columns]
        kind, untempered = self.spec.summed_divergence, "untempered_logps" in self.spec.outputs
        overlap = self.spec.has_acceptance
        for strip in self._strips(student):
            z, ids, row = student[strip], pair.ids[strip], DivergenceRow(*pair.table[:, strip, None])
            logq = _logps(z, ids, row.q_multiplier, row.q_base, row.q_total)
            logp = _logps(teacher[strip], ids, row.p_multiplier, row.p_base, row.p_total)
            values, derivatives = _divergence_terms(kind, row, logq, logp)
            own_value, own_derivative = _divergence_terms(kind, row, row.q_logp, row.p_logp)
            terms = z[:, :0]
            if untempered:
                terms = _without_target((z - row.untempered_base).mul_(row.untempered_multiplier).exp_(), ids)
            if with_sums:
                value = values.sum(1)
                distance, *logs = _overlap_sums(logq, logp, derivatives) if overlap else [torch.zeros_like(value)] * 3
                totals = DivergenceSums(value, derivatives.sum(1), terms.sum(1), distance, own_value[:, 0], *logs)
                sums[:, strip] = torch.stack(totals)
            if coefficients is None:
                continue
            on = DivergenceCoefficients(*coefficients[:, strip, None])
            on_q = on.logps - on.logsumexp
            on_q = on_q if kind == "forward_kl" else on_q + _times(on.divergence, on.rest + own_derivative)
            gradient = _times(on.divergence, derivatives)
            if overlap:
                gradient.addcmul_(on.below, (logq - on.log_acceptance).masked_fill_(logq >= logp, -math.inf).exp_())
            gradient -= logq.exp_().mul_(on_q)
            if untempered:
                gradient -= terms.mul_(on.untempered)
            # The target's entry, in a form that stays accurate as its probability nears 1.
            not_q, not_p = row.q_rest / row.q_total, row.p_rest / row.p_total
            if kind == "forward_kl":
                own = torch.where(not_q < 0.5, not_p - not_q, own_derivative)
            else:
                own = own_derivative * not_q - row.q_logp.exp() * on.rest
            own = _times(on.divergence, own) + on.logps * not_q + on.untempered * on.untempered_rest
            write_entries(gradient, ids[:, None], own + on.logsumexp * row.q_logp.exp())
            out[strip] = gradient.mul_(1 - z.square()) if self.capped else gradient
        return sums, out

    def draw(self, chunk: Chunk, softmax: Softmax, cutoff: Tensor | None, seed: Seed, out: Entries) -> None:
        logits, rows = chunk.stored.values[:, : self.vocabulary], chunk.rows
        starts = _random_starts(seed, len(logits))
        for strip in self._strips(logits):
            terms = _exponents(logits[strip], softmax.base[strip], rows.logit_multiplier[strip]).exp_()
            terms = _without_target(terms, rows.ids[strip])
            if cutoff is not None:
                terms *= logits[strip] >= cutoff[strip, None]
            draw_entries(logits[strip], terms, softmax.total[strip], starts[strip], out.at(strip))

    def picked_products(self, ids: Tensor) -> Tensor:
        hidden = self.rows.hidden
        products = hidden.new_empty(ids.shape, dtype=self.spec.sum_dtype)
        for strip in self._strips(ids, hidden.shape[1]):
            products[strip] = (self.weight[ids[strip]].to(products.dtype) * hidden[strip, None]).sum(2)
        return products

    def weighted_rows(
        self, table: Tensor, ids: Tensor, weights: Tensor, segments: Segments, dtype: torch.dtype
    ) -> Tensor:
        sums = torch.nn.functional.embedding_bag(
            ids, table.to(self.spec.sum_dtype), segments.starts, mode="sum", per_sample_weights=weights
        )
        return sums.to(dtype)

    def scale(self, matrix: Tensor, factor: Tensor, out: Tensor, add: bool = False) -> Tensor:
        factor = factor.expand(len(matrix))[:, None]
        if not matrix.is_cpu:
            return out.addcmul_(matrix, factor) if add else torch.mul(matrix, factor, out=out)
        # The CPU would convert whole operands first.
        for strip in self._strips(matrix):
            if add:
                out[strip].addcmul_(matrix[strip], factor[strip])
            else:
                out[strip] = matrix[strip] * factor[strip]
        return out

    def _split(self, weight: Tensor, low: Tensor, high: Tensor) -> None:
        torch.sub(weight, high.copy_(weight), out=low)

    def _strips(self, matrix: Tensor, width: int = 1) -> list[slice]:
        """Of a matrix each of whose entries stands for `width` numbers."""
        count, columns = len(matrix), matrix.shape[1] * width
        return slices(0, count, strip_elements(self.spec, count, columns) // columns)


def _base(maximum: Tensor, target: Tensor) -> Tensor:
    return torch.maximum(maximum, target).clamp_(min=torch.finfo(target.dtype).min)


def _exponents(logits: Tensor, base: Tensor, multiplier: Tensor) -> Tensor:
    # Finite, so that exp(u) * u is 0 where a bias is -inf.
    return (logits - base[:, None]).mul_(multiplier[:, None]).clamp_(min=-1e4)


def _without_target(matrix: Tensor, ids: Tensor, value: float = 0.0) -> Tensor:
    """In place. An id outside the matrix leaves its row as it is."""
    columns = ids[:, None].clamp(0, matrix.shape[1] - 1)
    return matrix.scatter_(1, columns, matrix.gather(1, columns).masked_fill_(columns == ids[:, None], value))


def _logps(logits: Tensor, ids: Tensor, multiplier: Tensor, base: Tensor, total: Tensor) -> Tensor:
    return _without_target((logits - base).mul_(multiplier).sub_(total.log()), ids, -math.inf)


def _divergence_terms(kind: str | None, row: DivergenceRow, logq: Tensor, logp: Tensor) -> tuple[Tensor, Tensor]:
    """Each entry's part of the divergence, and its derivative with respect to `logq`.

    The KLs gain q - p, which sums to 0. Each part is then of second order in the gap, so that no large ones cancel.
    """
    q, p, gap = logq.exp(), logp.exp(), logq - logp
    if kind == "forward_kl":
        return (q - p) - _times(p, gap), q - p
    if kind == "reverse_kl":
        derivatives = _times(q, gap)
        return derivatives - (q - p), derivatives
    # The logarithm of the mixture over whichever of the two makes up more of it.
    over_q = gap >= (row.p_share / row.q_share).log()
    share, other_share = row.q_share.where(over_q, row.p_share), row.p_share.where(over_q, row.q_share)
    to_other = torch.where(over_q, -gap, gap)
    change = other_share * to_other.expm1()
    mixture = torch.where(change > -0.5, change.log1p(), torch.addcmul(share, other_share, to_other.exp()).log_())
    derivatives = row.q_share * _times(q, gap.masked_fill(over_q, 0) - mixture)
    return derivatives - row.p_share * _times(p, gap.masked_fill(~over_q, 0) + mixture), derivatives


def _overlap_sums(logq: Tensor, logp: Tensor, differences: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `distance`, `log_overlap` and `log_below` of a `DivergenceSums`."""
    log_overlap = torch.minimum(logq, logp).logsumexp(1)
    return differences.abs().sum(1), log_overlap, logq.masked_fill(logq >= logp, -math.inf).logsumexp(1)


def _times(weights: Tensor, values: Tensor) -> Tensor:
    """A weight of 0 gives 0, even for an infinite value."""
    return (weights * values).masked_fill_(weights == 0, 0)


def _random_starts(seed: Seed, count: int) -> Tensor:
    """Where each row's first point lies, from 0 to 1."""
    device = seed.value.device
    if has_fixed_shapes(seed.value):
        raise untraceable('grad_samples with backend="torch"', "Use the Triton back end")
    generator = torch.Generator(device).manual_seed(int(seed.value))
    return torch.rand(seed.first_row + count, generator=generator, dtype=torch.float64, device=device)[-count:]


def draw_entries(logits: Tensor, terms: Tensor, total: Tensor, starts: Tensor, out: Entries) -> None:
    """The draw of `entries.py`. `terms` are exp(u), with 0 at the target and wherever else there is no gradient."""
    slots = out.ids.shape[1] - 1
    whole = terms.count_nonzero(1) <= slots
    lengths = (terms * _density(terms, total[:, None], slots)).clamp_(max=1)
    lengths = torch.where(whole[:, None], terms > 0, lengths)
    ends = lengths.cumsum(1, dtype=torch.float64)
    # In a whole row the lengths are 0 or 1, and points in their middles are safe from rounding.
    points = starts.masked_fill(whole, 0.5)[:, None] + torch.arange(slots, device=terms.device)
    unused = ~(points < ends[:, -1:])
    ids = torch.searchsorted(ends, points, right=True).masked_fill_(unused, 0)
    drawn = (ids, logits.gather(1, ids), terms.gather(1, ids) / lengths.gather(1, ids))
    for place, values in zip(out[:3], drawn, strict=True):
        place[:, 0], place[:, 1:] = 0, values.masked_fill_(unused, 0)
    out.whole.copy_(whole)


def _density(terms: Tensor, total: Tensor, slots: int) -> Tensor:
    """Newton's method on the line's length, which is concave in the density, so that no step overshoots."""
    room = FILL * slots
    density = (room / terms.sum(1, keepdim=True)).clamp(max=torch.finfo(terms.dtype).max / 4)
    densest = torch.maximum(density, DENSEST * slots / total)
    for _ in range(RISES):
        certain = terms >= 1 / density
        tail = terms.masked_fill(certain, 0).sum(1, keepdim=True)
        density = ((room - certain.count_nonzero(1)[:, None]) / tail).clamp(density, densest)
    return density
