"""Log-probs at ids other than the target's, and the entries of the gradient that they change.

Their gradient is a multiple of the softmax, as the target's is, except at the picked ids. So the back end forms that
multiple, and those few entries are then replaced. They are differences of large terms, and are formed in float64.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.ranks import stacked
from .backends import Backend, Chunk, LogitsGrad, write_entries
from .problem import Inputs, Spec
from .stats import Picks, RowStats, Stats, Tail

# A logit of -inf is raised to this, so that it still ranks above a rank's padding.
LOWEST = -1e20


def picks_of(backend: Backend, chunk: Chunk) -> Picks:
    shard, score_ids, parts = backend.spec.shard, chunk.rows.score_ids, []
    if score_ids is not None:
        parts.append((score_ids, shard.sum(backend.logits_at(chunk, shard.local(score_ids)))))
    if backend.spec.top_size:
        parts.append(_likeliest(backend, chunk))
    ids, logits = parts[0] if len(parts) == 1 else (torch.cat(pair, 1) for pair in zip(*parts, strict=True))
    return Picks(ids, *backend.logps_at(chunk, ids, logits))


def _likeliest(backend: Backend, chunk: Chunk) -> tuple[Tensor, Tensor]:
    size, shard = backend.spec.top_size, backend.spec.shard
    logits, ids = backend.top_logits(chunk, min(size, backend.vocabulary))
    if shard.group is None:
        return ids, logits
    padding = (0, size - ids.shape[1])
    logits = torch.nn.functional.pad(logits.clamp(min=LOWEST), padding, value=-math.inf)
    ids = torch.nn.functional.pad(ids + shard.start, padding)
    logits, ids = (stacked(own, shard.group).transpose(0, 1).flatten(1) for own in (logits, ids))
    logits, order = logits.topk(size)
    return ids.gather(1, order), logits.masked_fill_(logits <= LOWEST, -math.inf)


def add_tail(backend: Backend, chunk: Chunk) -> None:
    """The picked ids and the target leave the chunk's stored logits, which from now on are the tail's."""
    shard, rows, stats = backend.spec.shard, chunk.rows, chunk.stats
    assert stats.picks is not None and stats.truncated is None
    picked, multiplier = shard.local(stats.picks.ids), rows.logit_multiplier
    own = backend.softmax_without(chunk, torch.cat([rows.ids[:, None], picked], 1))
    tail = shard.merged(own, multiplier)
    log_mass = (tail.total / stats.softmax.total).log_().addcmul_(multiplier, tail.base - stats.softmax.base)
    # Where no id is left, any finite softmax will do, since its gradient is 0.
    empty = tail.total == 0
    base, mean, entropy = (field.masked_fill(empty, 0) for field in (tail.base, tail.mean, tail.entropy))
    tail = tail._replace(base=base, total=tail.total + empty, mean=mean, entropy=entropy)
    target_is_picked = (picked == rows.ids[:, None]).any(1)
    logps = torch.where(target_is_picked, log_mass, torch.logaddexp(log_mass, stats.softmax.logps))
    chunk.stats = stats._replace(tail=Tail(tail, log_mass, logps))


class ExactEntries(NamedTuple):
    """(n, 1 + K), with the target first. An id that repeats, or is padding, is -1 but for its first place."""

    ids: Tensor  # counted from this rank's slice
    logits: Tensor
    values: Tensor  # the gradient with respect to those logits, and 0 at a repeat
    of_mean: Tensor | None  # what a capped `mean_logits` adds to `values`
    # A softmax, and gradients of its outputs, that give the right result in every other column.
    stats: RowStats
    elsewhere: Stats

    def largest(self) -> Tensor:
        return self._with_mean().abs().amax(1)

    def _with_mean(self) -> Tensor:
        return self.values if self.of_mean is None else self.values + self.of_mean

    def write(self, grad: LogitsGrad, spec: Spec, first_column: int = 0) -> None:
        """Replace those entries that lie in `grad`."""
        values, row_scale = self._with_mean(), grad.row_scale[:, None]
        if spec.softcap_scale is not None:
            values = values * (1 - self.logits.square()) * spec.softcap_scale
        write_entries(grad.matrix, self.ids - first_column, (values / row_scale).masked_fill_(row_scale == 0, 0))


def exact_entries(spec: Spec, rows: Inputs, stats: RowStats, grad_outputs: Stats) -> ExactEntries | None:
    """None if the whole gradient is what the back end forms from the row's softmax."""
    picks, tail = stats.picks, stats.tail
    on_mean = grad_outputs.mean_logits if spec.has_dense_mean else None
    if grad_outputs.score_logps is None and tail is None and on_mean is None:
        return None
    softmax, multiplier = stats.truncated or stats.softmax, rows.logit_multiplier[:, None]
    ids, logits, logps = rows.ids[:, None], softmax.target[:, None], softmax.logps[:, None]
    grads, repeats = grad_outputs.logps[:, None].double(), None
    if picks and (grad_outputs.score_logps is not None or tail):
        # Padding, and ids that truncation dropped, become repeats of the target with no gradient.
        absent = (picks.ids < 0) | picks.logps.isneginf() if stats.truncated else picks.ids < 0
        pairs = zip((ids, logits, logps), picks._replace(ids=spec.shard.local(picks.ids)), strict=True)
        ids, logits, logps = (torch.cat([own, own.where(absent, picked)], 1) for own, picked in pairs)
        given = torch.zeros_like(picks.logps) if grad_outputs.score_logps is None else grad_outputs.score_logps
        grads = torch.cat([grads, given.masked_fill(absent, 0)], 1)
        ranked, order = (keys := ids.int()).sort(stable=True)
        first = order.gather(1, torch.searchsorted(ranked, keys))
        grads = torch.zeros_like(grads).scatter_add_(1, first, grads)
        repeats = first != torch.arange(ids.shape[1], device=ids.device)

    # The factor on the softmax, in every column.
    total = grads.sum(1)
    if grad_outputs.logsumexp is not None:
        total = total - grad_outputs.logsumexp
    if grad_outputs.tail_logps is not None:
        total = total + grad_outputs.tail_logps
    logps, factor = logps.double(), total[:, None]
    if grad_outputs.entropy is not None:
        factor = factor + grad_outputs.entropy[:, None] * (logps.clamp(min=-1e4) + softmax.entropy[:, None])
    values = grads - logps.exp() * factor
    if grad_outputs.full_logps is not None:
        full = (logits - softmax.base[:, None]).mul_(multiplier).exp_() / -stats.softmax.total[:, None]
        full = torch.where(ids == rows.ids[:, None], -stats.softmax.logps.expm1()[:, None], full)
        values += grad_outputs.full_logps[:, None] * full
    elsewhere = Stats(total.to(logits.dtype), grad_outputs.entropy, grad_outputs.full_logps)
    if tail:
        on_target, elsewhere = _through_tail(spec, rows, stats, total, grad_outputs)
        values[:, 0] += on_target
        stats = RowStats(tail.softmax)
    if repeats is not None:
        ids, values = ids.masked_fill(repeats, -1), values.masked_fill_(repeats, 0)
    of_mean = None
    if on_mean is not None and (weights := rows.class_weights) is not None:
        of_mean = on_mean[:, None] * multiplier * weights[ids.clamp(0, len(weights) - 1)]
        elsewhere = elsewhere._replace(mean_logits=on_mean)
    return ExactEntries(ids, logits, values.mul_(multiplier).to(logits.dtype), of_mean, stats, elsewhere)


def _through_tail(
    spec: Spec, rows: Inputs, stats: RowStats, total: Tensor, grad_outputs: Stats
) -> tuple[Tensor | float, Stats]:
    """What the tail adds to the target's entry, and the gradient in all other columns in terms of its own softmax."""
    tail, dtype = stats.tail, spec.sum_dtype
    assert tail is not None and stats.picks is not None
    mass, on_entropy = tail.log_mass.double().exp(), None
    if grad_outputs.entropy is not None:
        offset = tail.log_mass.clamp(min=-1e4) + stats.softmax.entropy - tail.softmax.entropy
        total, on_entropy = total + grad_outputs.entropy * offset, (mass * grad_outputs.entropy).to(dtype)
    if grad_outputs.tail_logps is None:
        return 0.0, Stats((mass * total).to(dtype), on_entropy)
    target_is_picked = (spec.shard.local(stats.picks.ids) == rows.ids[:, None]).any(1)
    target_logps = stats.softmax.logps.masked_fill(target_is_picked, -math.inf)
    # Their shares of the tail. An empty one has none.
    shares = torch.stack([target_logps, tail.log_mass]).double().softmax(0).masked_fill_(tail.logps.isneginf(), 0)
    on_target, on_others = shares * grad_outputs.tail_logps
    return on_target, Stats((mass * total - on_others).to(dtype), on_entropy)
