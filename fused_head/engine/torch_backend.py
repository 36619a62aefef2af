"""The back end for any device: a chunk's scores in float32 (or float64), worked on by plain PyTorch."""

import torch
from torch import Tensor

from .backend import Backend, Block, Factored, Rows, SlabGradient
from .softmax import Coefficients, Softmax, Stats, coefficients

CHUNK_ELEMENTS = 2**26
# Elementwise work and upcasts go a strip at a time, so that their temporaries stay small.
STRIP_ELEMENTS = 2**20
# How many of those are alive at once, at most, counting a sort's indices and scratch.
STRIP_TEMPORARIES = 16
# Weight rows in one matmul. Short sums also keep a long tail of small terms from being rounded away in dX.
STRIP_COLUMNS = 2048


class TorchBackend(Backend):
    repeatable = False

    @property
    def matrix_dtype(self) -> torch.dtype:
        return self.sum_dtype

    @property
    def chunk_rows(self) -> int:
        return max(CHUNK_ELEMENTS // self.shard.widest, 1)

    def footprint(self, rows: int, columns: int, keep: bool) -> int:
        strip = min(max(STRIP_ELEMENTS, columns, self.weight.shape[1]), rows * max(columns, self.weight.shape[1]))
        upcast = (rows + min(columns, STRIP_COLUMNS)) * self.weight.shape[1] * (self.dtype != self.sum_dtype)
        return (rows * columns + STRIP_TEMPORARIES * strip + upcast) * self.sum_dtype.itemsize

    def picking_footprint(self, size: int) -> int:
        (count, width), vocabulary = self.rows.hidden.shape, self.shard.widest
        strip = min(max(STRIP_ELEMENTS, size * width), count * size * width)
        return (2 * (count + vocabulary) * width + 4 * strip) * self.sum_dtype.itemsize

    def workspace(self, rows: int, columns: int) -> Tensor:
        return self.weight.new_empty(rows, columns, dtype=self.sum_dtype)

    def forward(self, rows: Rows, keep: Tensor | None) -> Block:
        count, vocabulary = len(rows.ids), len(self.weight)
        scores = self.workspace(count, vocabulary) if keep is None else keep[:count]
        self._scores(rows.hidden, slice(0, vocabulary), scores)
        columns = rows.ids.clamp(0, vocabulary - 1)
        target = self.shard.sum(scores.gather(1, columns[:, None])[:, 0].masked_fill(columns != rows.ids, 0))
        base = torch.maximum(scores.amax(1), target).clamp(min=torch.finfo(scores.dtype).min)
        softmax = self.shard.merged(_softmax(scores, rows, target, base, None), rows.gain)
        block = Block(rows, softmax, None if keep is None else scores)
        if self.truncation:
            block.cutoff = torch.cat([self._cutoff(scores[at], rows.gain[at]) for at in _strips(*scores.shape)])
            block.truncated = _softmax(scores, rows, target, base, block.cutoff)
        return block

    def differentiate(self, block: Block, slopes: Stats) -> Factored:
        assert block.values is not None
        weights = coefficients(block.rows.gain, block.softmax, block.truncated, slopes)
        self._to_gradient(block.values, block.rows, block.softmax.base, weights, block.cutoff)
        return Factored(block.values, torch.full_like(block.rows.gain, self.steepness))

    def recompute(self, rows: Rows, softmax: Softmax, slopes: Stats) -> tuple[Tensor, SlabGradient]:
        weights = coefficients(rows.gain, softmax, None, slopes)

        def matrix(slab: slice, workspace: Tensor) -> Tensor:
            scores = self._scores(rows.hidden, slab, workspace[:, : slab.stop - slab.start])
            self._to_gradient(scores, rows._replace(ids=rows.ids - slab.start), softmax.base, weights, None)
            return scores

        return torch.full_like(rows.gain, self.steepness), matrix

    @staticmethod
    def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
        for start in range(0, len(b), STRIP_COLUMNS):
            inner = slice(start, start + STRIP_COLUMNS)
            torch.addmm(out, a[:, inner], b[inner].to(out.dtype), beta=int(add or start > 0), out=out)

    def picked_scores(self, ids: Tensor) -> Tensor:
        hidden = self.rows.hidden
        scores = hidden.new_empty(ids.shape, dtype=self.sum_dtype)
        for at in _strips(len(ids), ids.shape[1] * hidden.shape[1]):
            scores[at] = (self.weight[ids[at]].to(self.sum_dtype) * hidden[at, None]).sum(2)
        return scores

    def weighted_rows(self, table: Tensor, ids: Tensor, weights: Tensor, bounds: Tensor, dtype: torch.dtype) -> Tensor:
        sums = torch.nn.functional.embedding_bag(
            ids, table.to(self.sum_dtype), bounds[:-1], mode="sum", per_sample_weights=weights
        )
        return sums.to(dtype)

    @staticmethod
    def scale(matrix: Tensor, factor: Tensor, out: Tensor) -> Tensor:
        factor = factor.expand(len(matrix))[:, None]
        for at in _strips(*matrix.shape):
            out[at] = matrix[at] * factor[at]
        return out

    def _scores(self, hidden: Tensor, columns: slice, out: Tensor) -> Tensor:
        hidden = hidden.to(self.sum_dtype)
        for weight, part in zip(self.weight[columns].split(STRIP_COLUMNS), out.split(STRIP_COLUMNS, 1), strict=True):
            torch.mm(hidden, weight.to(self.sum_dtype).T, out=part)
        if self.bias is not None:
            out += self.bias[columns]
        return out.mul_(self.steepness).tanh_() if self.capped else out

    def _cutoff(self, scores: Tensor, gain: Tensor) -> Tensor:
        assert self.truncation is not None
        top_k, top_p = self.truncation
        if top_p is None:
            return scores.topk(top_k or 1).values[:, -1]
        ranked = scores.sort(descending=True).values
        mass = ((ranked - ranked[:, :1]) * gain[:, None]).exp()
        if top_k is not None:
            mass *= ranked >= ranked[:, top_k - 1, None]
        reached = mass.cumsum(1)
        return ranked.gather(1, (reached < top_p * reached[:, -1:]).sum(1, keepdim=True))[:, 0]

    def _to_gradient(
        self, scores: Tensor, rows: Rows, base: Tensor, weights: Coefficients, cutoff: Tensor | None
    ) -> None:
        """Overwrite `scores` with the gradient with respect to them, and the cap's derivative."""
        columns = torch.arange(scores.shape[1], device=scores.device)
        for at in _strips(*scores.shape):
            z, (everywhere, inside, tilt, target) = scores[at], (each[at, None] for each in weights)
            u = _exponents(z, base[at], rows.gain[at])
            factor = torch.addcmul(inside, tilt, u)
            if cutoff is not None:
                factor = everywhere + factor * (z >= cutoff[at, None])
            gradient = torch.where(columns == rows.ids[at, None], target, u.exp_().mul_(factor))
            z.copy_(gradient.mul_(1 - z.square()) if self.capped else gradient)


def _strips(count: int, width: int) -> list[slice]:
    step = max(STRIP_ELEMENTS // width, 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def _exponents(scores: Tensor, base: Tensor, gain: Tensor) -> Tensor:
    # Finite, so that exp(u) * u is 0 where a bias is -inf.
    return (scores - base[:, None]).mul_(gain[:, None]).clamp_(min=-1e4)


def _softmax(scores: Tensor, rows: Rows, target: Tensor, base: Tensor, cutoff: Tensor | None) -> Softmax:
    sums, columns = scores.new_empty(2, len(scores)), torch.arange(scores.shape[1], device=scores.device)
    for at in _strips(*scores.shape):
        u = _exponents(scores[at], base[at], rows.gain[at])
        terms = u.exp().masked_fill_(columns == rows.ids[at, None], 0)
        if cutoff is not None:
            terms *= scores[at] >= cutoff[at, None]
        sums[0, at], sums[1, at] = terms.sum(1), u.mul_(terms).sum(1)
    return Softmax.from_sums(target, base, base, sums[0], sums[1], rows.gain)
