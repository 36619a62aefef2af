"""The back end for any device: a chunk's scores in float32 (or float64), worked on by plain PyTorch."""

import torch
from torch import Tensor

from ..entries import Entries, Seed
from ..softmax import Coefficients, Softmax, Stats, coefficients
from ..tiling import STRIP_COLUMNS, strips
from . import torch_divergence, torch_sampling
from .base import Backend, ChunkState, Rows, ScoreGrad, ScorePair, Segments, VocabChunkGrad


class TorchBackend(Backend):
    def buffer(self, rows: int, columns: int) -> Tensor:
        return self.weight.new_empty(rows, columns, dtype=self.spec.sum_dtype)

    def forward(self, rows: Rows, keep: Tensor | None) -> ChunkState:
        count, vocabulary = len(rows.ids), len(self.weight)
        scores = self.buffer(count, vocabulary) if keep is None else keep[:count]
        self._scores(rows.hidden, slice(0, vocabulary), scores)
        target = self.spec.shard.sum(self._gathered(scores, rows.ids[:, None])[:, 0])
        base = torch.maximum(scores.amax(1), target).clamp(min=torch.finfo(scores.dtype).min)
        softmax = self.spec.shard.merged(_softmax(scores, rows, target, base, None), rows.multiplier)
        state = ChunkState(rows, softmax, scores)
        if self.spec.truncation:
            state.cutoff = torch.cat([self._cutoff(scores[at], rows.multiplier[at]) for at in strips(*scores.shape)])
            state.truncated = _softmax(scores, rows, target, base, state.cutoff)
        return state

    def differentiate(self, state: ChunkState, grad_outputs: Stats, largest: Tensor | None = None) -> ScoreGrad:
        assert state.values is not None
        weights = coefficients(state.rows.multiplier, state.softmax, state.truncated, grad_outputs)
        self._to_gradient(state.values, state.rows, state.softmax.base, weights, state.cutoff)
        return ScoreGrad(state.values, torch.full_like(state.rows.multiplier, self.softcap_scale))

    def recompute(
        self, softmax: Softmax, grad_outputs: Stats, largest: Tensor | None = None
    ) -> tuple[Tensor, VocabChunkGrad]:
        rows = self.rows
        weights = coefficients(rows.multiplier, softmax, None, grad_outputs)

        def matrix(vocab_chunk: slice, buffer: Tensor) -> Tensor:
            scores = self.scores(vocab_chunk, buffer)
            self._to_gradient(scores, rows._replace(ids=rows.ids - vocab_chunk.start), softmax.base, weights, None)
            return scores

        return torch.full_like(rows.multiplier, self.softcap_scale), matrix

    def scores(self, vocab_chunk: slice, buffer: Tensor) -> Tensor:
        return self._scores(self.rows.hidden, vocab_chunk, buffer[:, : vocab_chunk.stop - vocab_chunk.start])

    def scores_at(self, state: ChunkState, ids: Tensor) -> Tensor:
        assert state.values is not None
        return self._gathered(state.values, ids)

    def logps_at(self, state: ChunkState, ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        softmax, rows = state.truncated or state.softmax, state.rows
        logps = (scores - softmax.base[:, None]).mul_(rows.multiplier[:, None]).sub_(softmax.total.log()[:, None])
        if state.cutoff is not None:
            logps.masked_fill_(scores < state.cutoff[:, None], -torch.inf)
        logps = torch.where(self.spec.shard.local(ids) == rows.ids[:, None], softmax.logps[:, None], logps)
        return scores, logps.masked_fill_(ids < 0, 0)

    def best_scores(self, state: ChunkState, count: int) -> tuple[Tensor, Tensor]:
        assert state.values is not None
        return state.values.topk(count)

    def divergence(self, pair: ScorePair, weights: Tensor | None, sums: bool) -> tuple[Tensor, Tensor]:
        assert self.spec.teacher is not None
        return torch_divergence.one_pass(pair, weights, self.spec.teacher, self.capped), pair.student

    def draw(self, state: ChunkState, softmax: Softmax, cutoff: Tensor | None, seed: Seed, out: Entries) -> None:
        scores, rows = state.values, state.rows
        assert scores is not None
        starts = torch_sampling.random_starts(seed, len(scores))
        columns = torch.arange(scores.shape[1], device=scores.device)
        for at in strips(*scores.shape):
            terms = _exponents(scores[at], softmax.base[at], rows.multiplier[at]).exp_()
            terms.masked_fill_(columns == rows.ids[at, None], 0)
            if cutoff is not None:
                terms *= scores[at] >= cutoff[at, None]
            torch_sampling.draw(scores[at], terms, softmax.total[at], starts[at], out.at(at))

    @staticmethod
    def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
        for start in range(0, len(b), STRIP_COLUMNS):
            inner = slice(start, start + STRIP_COLUMNS)
            torch.addmm(out, a[:, inner], b[inner].to(out.dtype), beta=int(add or start > 0), out=out)

    def picked_scores(self, ids: Tensor) -> Tensor:
        hidden = self.rows.hidden
        scores = hidden.new_empty(ids.shape, dtype=self.spec.sum_dtype)
        for at in strips(len(ids), ids.shape[1] * hidden.shape[1]):
            scores[at] = (self.weight[ids[at]].to(self.spec.sum_dtype) * hidden[at, None]).sum(2)
        return scores

    def weighted_rows(
        self, table: Tensor, ids: Tensor, weights: Tensor, segments: Segments, dtype: torch.dtype
    ) -> Tensor:
        sums = torch.nn.functional.embedding_bag(
            ids, table.to(self.spec.sum_dtype), segments.starts, mode="sum", per_sample_weights=weights
        )
        return sums.to(dtype)

    @staticmethod
    def scale(matrix: Tensor, factor: Tensor, out: Tensor) -> Tensor:
        factor = factor.expand(len(matrix))[:, None]
        for at in strips(*matrix.shape):
            out[at] = matrix[at] * factor[at]
        return out

    def _scores(self, hidden: Tensor, columns: slice, out: Tensor) -> Tensor:
        hidden = hidden.to(self.spec.sum_dtype)
        for weight, part in zip(self.weight[columns].split(STRIP_COLUMNS), out.split(STRIP_COLUMNS, 1), strict=True):
            torch.mm(hidden, weight.to(self.spec.sum_dtype).T, out=part)
        if self.bias is not None:
            out += self.bias[columns]
        return out.mul_(self.softcap_scale).tanh_() if self.capped else out

    def _cutoff(self, scores: Tensor, multiplier: Tensor) -> Tensor:
        assert self.spec.truncation is not None
        top_k, top_p = self.spec.truncation
        if top_p is None:
            return scores.topk(top_k or 1).values[:, -1]
        ranked = scores.sort(descending=True).values
        mass = ((ranked - ranked[:, :1]) * multiplier[:, None]).exp()
        if top_k is not None:
            mass *= ranked >= ranked[:, top_k - 1, None]
        reached = mass.cumsum(1)
        return ranked.gather(1, (reached < top_p * reached[:, -1:]).sum(1, keepdim=True))[:, 0]

    def _to_gradient(
        self, scores: Tensor, rows: Rows, base: Tensor, weights: Coefficients, cutoff: Tensor | None
    ) -> None:
        """Overwrite `scores` with the gradient with respect to them, and the cap's derivative."""
        columns = torch.arange(scores.shape[1], device=scores.device)
        for at in strips(*scores.shape):
            z, (full, kept, entropy, target) = scores[at], (each[at, None] for each in weights)
            u = _exponents(z, base[at], rows.multiplier[at])
            factor = torch.addcmul(kept, entropy, u)
            if cutoff is not None:
                factor = full + factor * (z >= cutoff[at, None])
            gradient = torch.where(columns == rows.ids[at, None], target, u.exp_().mul_(factor))
            z.copy_(gradient.mul_(1 - z.square()) if self.capped else gradient)


def _exponents(scores: Tensor, base: Tensor, multiplier: Tensor) -> Tensor:
    # Finite, so that exp(u) * u is 0 where a bias is -inf.
    return (scores - base[:, None]).mul_(multiplier[:, None]).clamp_(min=-1e4)


def _softmax(scores: Tensor, rows: Rows, target: Tensor, base: Tensor, cutoff: Tensor | None) -> Softmax:
    sums, columns = scores.new_empty(2, len(scores)), torch.arange(scores.shape[1], device=scores.device)
    for at in strips(*scores.shape):
        u = _exponents(scores[at], base[at], rows.multiplier[at])
        terms = u.exp().masked_fill_(columns == rows.ids[at, None], 0)
        if cutoff is not None:
            terms *= scores[at] >= cutoff[at, None]
        sums[0, at], sums[1, at] = terms.sum(1), u.mul_(terms).sum(1)
    return Softmax.from_sums(target, base, base, sums[0], sums[1], rows.multiplier)
