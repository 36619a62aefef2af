"""What is still known of some rows once their scores are gone, and the outputs that come of it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.tuples import map_tensors
from .softmax import Softmax, Stats
from .spec import Spec


class Picks(NamedTuple):
    """(n, K): a row's `score_ids` and then its likeliest ids, counted over the whole vocabulary, with -1 as padding."""

    ids: Tensor
    scores: Tensor
    logps: Tensor  # 0 for padding, and -inf outside a truncated softmax


class DivergenceSums(NamedTuple):
    value: Tensor
    rest: Tensor  # the sum, without the target, of the value's derivatives with respect to the student's log-probs
    untempered: Softmax | None  # the student's


class RowStats(NamedTuple):
    softmax: Softmax
    truncated: Softmax | None = None
    picks: Picks | None = None
    teacher: Softmax | None = None
    divergence: DivergenceSums | None = None

    @classmethod
    def joined(cls, chunks: Mapping[int, "RowStats"], spec: Spec, like: Tensor) -> "RowStats":
        """From those of the chunks, by their first rows."""
        if not chunks:
            return cls.like(spec, like)
        parts = [chunks[start] for start in sorted(chunks)]
        if len(parts) == 1:
            return parts[0]
        # One launch for the softmax, which every call has.
        fields = [part for field in zip(*(each.softmax for each in parts), strict=True) for part in field]
        softmax = Softmax(*torch.cat(fields).view(len(Softmax._fields), -1).unbind())
        rest = zip(*(each[1:] for each in parts), strict=True)
        return cls(softmax, *(map_tensors(lambda *pieces: torch.cat(pieces), *each) for each in rest))

    @classmethod
    def like(cls, spec: Spec, like: Tensor) -> "RowStats":
        """The shapes and dtypes, for as many rows as `like` has."""
        softmax, table = (
            Softmax(*[like] * len(Softmax._fields)),
            like.new_zeros(like.shape[0], spec.score_size + spec.top_size),
        )
        return cls(
            softmax,
            softmax if spec.truncation else None,
            Picks(table.long(), table, table) if table.shape[1] else None,
            softmax if spec.teacher else None,
            DivergenceSums(like, like, softmax if spec.teacher.temperature else None) if spec.teacher else None,
        )

    def at(self, rows: slice | Tensor) -> "RowStats":
        return map_tensors(lambda each: each[rows], self)

    def outputs(self, spec: Spec, multiplier: Tensor) -> Stats:
        softmax, divergence = self.truncated or self.softmax, self.divergence
        return Stats(
            logps=softmax.logps,
            entropy=softmax.entropy,
            full_logps=self.softmax.logps if self.truncated else None,
            logsumexp=softmax.total.log().addcmul_(multiplier, softmax.base) if spec.logsumexp else None,
            score_logps=self.picks.logps if self.picks else None,
            divergence=divergence.value if divergence else None,
            untempered_logps=divergence.untempered.logps if divergence and divergence.untempered else None,
        )
