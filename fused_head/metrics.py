"""Metrics from the loss's own statistics. Each is this call's share: they add, but for `max_*` and `min_*`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from .batch import Batch
from .corrections import sampler_gap
from .engine.checks import check_choice, check_count
from .engine.ranks import stacked
from .normalizers import sequence_mean_shares
from .penalties import ESTIMATORS, k3
from .recipe import Evaluation, Recipe
from .sequences import Sequences
from .tokens import ratio_of


@dataclass(frozen=True)
class Reporting:
    metrics: str = "auto"
    pipeline_parallel: int = 1

    def __post_init__(self) -> None:
        check_choice("metrics", self.metrics, ("auto", "basic", "none"))
        check_count("pipeline_parallel", self.pipeline_parallel)

    @property
    def basic(self) -> bool:
        return self.metrics == "basic" or (self.metrics == "auto" and self.pipeline_parallel == 1)


@torch.no_grad()
def measure(recipe: Recipe, batch: Batch, sequences: Sequences, found: Evaluation, basic: bool) -> dict[str, Tensor]:
    tokens = found.tokens
    shares = batch.shares
    if recipe.normalizer.normalizer != "sequence_mean":
        shares = sequence_mean_shares(sequences, batch.counts, shares.dtype)
    if not basic:
        return {"new_logprobs": (tokens.logps * shares).sum()}

    ratio = tokens.ratio
    advantages = torch.zeros_like(ratio) if batch.advantages is None else batch.advantages
    low, high = getattr(recipe.formula, "clip_range", (0, math.inf))
    beyond = (ratio - ratio.clamp(low, high)).sign()
    by_sequence = recipe.level == "sequence"
    sequence_means = {
        "new_logprobs": tokens.logps,
        "old_logprobs": found.old_logps,
        "entropy": tokens.entropy,
        "ratio_new_old": ratio,
        "kl_new_old": k3(ratio.log() if by_sequence else tokens.log_ratio),
        "clipped_ratio_fraction": beyond.abs(),
        "advantage": advantages,
    }
    token_means = {"clip_ratio": (beyond * advantages.sign()).relu()}
    if batch.ref_logps is not None:
        token_means["kl"] = recipe.kl(tokens, found.full_logps, batch.ref_logps) if found.kl is None else found.kl
    if batch.gen_logps is not None:
        gap = sampler_gap(found.old_logps, batch.gen_logps)
        token_means |= _mismatch(gap, recipe.penalties.kl_estimator)
        means = sequence_means if recipe.correction.by_sequence else token_means
        means["sampling_importance_ratio"] = ratio_of(gap) if found.correction is None else found.correction
    sums = {"ratio_new_old_sum": ratio, "ratio_new_old_squared_sum": ratio.square()}

    # The infinities are what an empty batch reports, and what merging ignores.
    least, most = advantages.aminmax() if len(advantages) else shares.new_tensor([math.inf, -math.inf])
    metrics = {
        **_weighted_sums(
            (sequence_means, shares),
            (token_means, 1 / batch.counts.tokens),
            (sums, shares * batch.counts.sequences if by_sequence else None),
        ),
        "max_advantage": most,
        "min_advantage": least,
        "num_tokens": shares.new_full((), len(shares)),
    }
    if by_sequence:
        ranks = 1 if sequences.group is None else dist.get_world_size(sequences.group)
        metrics["num_segments"] = shares.new_full((), sum(map(bool, sequences.totals)) / ranks)
    return metrics


def _mismatch(gap: Tensor, estimator: str) -> dict[str, Tensor]:
    """How far the sampler is from the trainer, from `gap = old - gen`."""
    # log((exp(old) + exp(gen)) / 2) - gen, without a difference of nearly equal numbers.
    mix = (gap.clamp(max=80).expm1() / 2).log1p()
    return {
        "gen_kl_error": ESTIMATORS[estimator](gap),
        "policy_kl_error": ESTIMATORS[estimator](-gap),
        "js_divergence_error": (k3(gap.clamp(max=80) - mix) + k3(-mix)) / 2,
        "token_mult_prob_error": ratio_of(gap.abs()),
    }


def _weighted_sums(*groups: tuple[Mapping[str, Tensor], Tensor | float | None]) -> dict[str, Tensor]:
    """Each group is vectors and their weights. One table holds them all, since a small call waits for its launches."""
    vectors = {name: vector for group, _ in groups for name, vector in group.items()}
    table = torch.stack(list(vectors.values()))
    for part, (_, weights) in zip(table.split([len(group) for group, _ in groups]), groups, strict=True):
        if weights is not None:
            part.mul_(weights)
    return dict(zip(vectors, table.sum(1).unbind(), strict=True))


def merge(pieces: Sequence[Mapping[str, Tensor]], group: dist.ProcessGroup | None) -> dict[str, Tensor]:
    """One set of metrics from those of this rank's micro-batches, and of the other ranks of `group`."""
    if not pieces or any(piece.keys() != pieces[0].keys() for piece in pieces):
        raise ValueError("metrics must be a list of out.metrics, one for each micro-batch, all with the same names.")
    names = sorted(pieces[0])

    def reduced(table: Tensor) -> Tensor:
        ways = {"max": table.amax(0), "min": table.amin(0)}
        sums = table.sum(0)
        return torch.stack([ways.get(name.partition("_")[0], sums)[index] for index, name in enumerate(names)])

    merged = reduced(torch.stack([torch.stack([piece[name] for name in names]) for piece in pieces]))
    if group is not None:
        merged = reduced(stacked(merged, group))
    return dict(zip(names, merged, strict=True))
