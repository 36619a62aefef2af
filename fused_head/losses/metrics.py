"""Metrics from the loss's own statistics. Each is this call's part: they add, but for `max_*` and `min_*`."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..inputs import Sequences
from ..utils.ranks import stacked
from .config import LossConfig
from .corrections import sampler_gap
from .evaluation import Evaluation, kl_term
from .loss_inputs import LossInputs
from .penalties import ESTIMATORS, k3
from .tokens import Tokens, ratio_of


@torch.no_grad()
def metrics_of(config: LossConfig, inputs: LossInputs, sequences: Sequences, found: Evaluation) -> dict[str, Tensor]:
    tokens = found.tokens
    weights = inputs.token_weights
    if config.normalizer.normalizer != "sequence_mean":
        weights = sequences.mean_weights(inputs.counts.sequences, weights.dtype)
    token_weight = (1 if inputs.fractional_mask is None else inputs.fractional_mask.double()) / inputs.counts.tokens
    if not config.basic_metrics:
        own = _weighted_sums((found.own_metrics, token_weight)) if found.own_metrics else {}
        return {"new_logprobs": (tokens.logps * weights).sum(), **own}

    ratio = tokens.ratio
    advantages = torch.zeros_like(ratio) if inputs.advantages is None else inputs.advantages
    beyond = _beyond(config, tokens)
    by_sequence = config.level == "sequence"
    sequence_means = {
        "new_logprobs": tokens.logps,
        "old_logprobs": found.old_logps,
        "entropy": tokens.entropy,
        "ratio_new_old": ratio,
        "kl_new_old": k3(ratio.log() if by_sequence else tokens.log_ratio),
        "clipped_ratio_fraction": beyond.abs(),
        "advantage": advantages,
    }
    token_means = {"clip_ratio": (beyond * advantages.sign()).relu(), **found.own_metrics}
    if inputs.ref_logps is not None:
        token_means["kl"] = (
            kl_term(config, tokens, found.full_logps, inputs.ref_logps) if found.kl is None else found.kl
        )
    if inputs.gen_logps is not None:
        gap = sampler_gap(found.old_logps, inputs.gen_logps)
        token_means |= _mismatch(gap, config.penalties.kl_estimator)
        means = sequence_means if config.correction.by_sequence else token_means
        means["sampling_importance_ratio"] = ratio_of(gap) if found.correction is None else found.correction
    sums = {"ratio_new_old_sum": ratio, "ratio_new_old_squared_sum": ratio.square()}

    # The infinities are what an empty batch reports, and what merging ignores.
    if sequences.live is None:
        least, most = advantages.aminmax() if len(advantages) else weights.new_tensor([math.inf, -math.inf])
    else:
        least, most = (
            advantages.where(sequences.live, math.inf).amin(),
            advantages.where(sequences.live, -math.inf).amax(),
        )
    metrics = {
        **_weighted_sums(
            (sequence_means, weights),
            (token_means, token_weight),
            (sums, weights * inputs.counts.sequences if by_sequence else sequences.live),
        ),
        "max_advantage": most,
        "min_advantage": least,
        "num_tokens": scalar(sequences.num_tokens, weights),
    }
    if by_sequence:
        metrics["num_segments"] = scalar(sequences.num_nonempty, weights)
    return metrics


def scalar(count: float | Tensor, like: Tensor) -> Tensor:
    return count.to(like.dtype) if isinstance(count, Tensor) else like.new_full((), count)


def _beyond(config: LossConfig, tokens: Tokens) -> Tensor:
    """1 for a token above the objective's bounds, -1 for one below them, and otherwise 0."""
    if config.objective.built_in and hasattr(config.formula, "beyond"):
        return config.formula.beyond(tokens)
    return (tokens.ratio - tokens.ratio.clamp(*getattr(config.formula, "clip_range", (0, math.inf)))).sign()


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
