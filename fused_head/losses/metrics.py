"""Metrics from the loss's own statistics. Each is this call's part: they add, but for `max_*` and `min_*`."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..inputs import Sequences
from ..utils.ranks import from_every_rank
from .config import LossConfig
from .evaluation import Evaluation, LossInputs
from .terms import ESTIMATORS, k3, sampler_gap
from .tokens import Tokens, clamp, ratio_of


@torch.no_grad()
def metrics_of(config: LossConfig, inputs: LossInputs, sequences: Sequences, result: Evaluation) -> dict[str, Tensor]:
    tokens = result.tokens
    weights = inputs.token_weights
    if config.normalizer.normalizer != "sequence_mean":
        weights = sequences.mean_weights(inputs.denominators.sequences, weights.dtype)
    mask = 1 if inputs.fractional_mask is None else inputs.fractional_mask.double()
    token_weight = mask / inputs.denominators.tokens
    if not config.basic_metrics:
        own = _weighted_sums((result.own_metrics, token_weight)) if result.own_metrics else {}
        return {"new_logprobs": (tokens.logps * weights).sum(), **own}

    sequence_means = {"new_logprobs": tokens.logps, "entropy": tokens.entropy}
    token_means, sums, metrics = dict(result.own_metrics), {}, {"num_tokens": scalar(sequences.num_tokens, weights)}
    by_sequence = config.level == "sequence"
    if config.teacher.distillation:
        token_means.setdefault("divergence", tokens.divergence)
    if result.acceptance is not None:
        token_means.setdefault("acceptance", result.acceptance)
    if not config.is_cross_entropy:
        ratio, beyond = tokens.ratio, _beyond(config, tokens)
        advantages = torch.zeros_like(ratio) if inputs.advantages is None else inputs.advantages
        sequence_means |= {
            "old_logprobs": result.old_logps,
            "ratio_new_old": ratio,
            "kl_new_old": k3(ratio.log() if by_sequence else tokens.log_ratio),
            "clipped_ratio_fraction": beyond.abs(),
            "advantage": advantages,
        }
        token_means["clip_ratio"] = (beyond * advantages.sign()).relu()
        sums = {"ratio_new_old_sum": ratio, "ratio_new_old_squared_sum": ratio.square()}
        metrics["min_advantage"], metrics["max_advantage"] = _extremes(advantages, sequences.live)
    if inputs.ref_logps is not None:
        kl = result.kl
        if kl is None:
            kl = config.penalties.kl(result.full_logps, inputs.ref_logps, config.kl_ratio(tokens))
        token_means["kl"] = kl
    if inputs.gen_logps is not None:
        gap = sampler_gap(result.old_logps, inputs.gen_logps)
        token_means |= _mismatch(gap, config.penalties.kl_estimator)
        means = sequence_means if config.correction.by_sequence else token_means
        means["sampling_importance_ratio"] = ratio_of(gap) if result.correction is None else result.correction
    if by_sequence:
        ranks = 1 if sequences.group is None else dist.get_world_size(sequences.group)
        segments = sequences.num_nonempty if ranks == 1 else sequences.num_nonempty / ranks
        metrics["num_segments"] = scalar(segments, weights)
    sum_weights = weights * inputs.denominators.sequences if by_sequence else sequences.live
    return _weighted_sums((sequence_means, weights), (token_means, token_weight), (sums, sum_weights)) | metrics


def _extremes(values: Tensor, live: Tensor | None) -> tuple[Tensor, ...]:
    """The infinities are what an empty batch reports, and what merging ignores."""
    if live is not None:
        return values.where(live, math.inf).amin(), values.where(live, -math.inf).amax()
    return values.aminmax() if len(values) else values.new_tensor([math.inf, -math.inf]).unbind()


def scalar(count: float | Tensor, like: Tensor) -> Tensor:
    return count.to(like.dtype) if isinstance(count, Tensor) else like.new_full((), count)


def _beyond(config: LossConfig, tokens: Tokens) -> Tensor:
    """1 for a token above the objective's bounds, -1 for one below them, and otherwise 0."""
    if config.objective.built_in and hasattr(config.formula, "beyond"):
        return config.formula.beyond(tokens)
    return (tokens.ratio - clamp(tokens.ratio, *getattr(config.formula, "clip_range", (0, math.inf)))).sign()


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
    tables = [(sorted(piece), torch.stack([piece[name] for name in sorted(piece)])) for piece in pieces]
    if group is not None:
        tables = _from_every_rank(tables, group)
    if not tables or any(names != tables[0][0] for names, _ in tables):
        raise ValueError("pieces must be a list of out.metrics, one for each micro-batch, all with the same names.")
    table = torch.stack([values for _, values in tables])
    extremes, sums = {"max": table.amax(0), "min": table.amin(0)}, table.sum(0)
    return {name: extremes.get(name.partition("_")[0], sums)[index] for index, name in enumerate(tables[0][0])}


def _from_every_rank(
    tables: list[tuple[list[str], Tensor]], group: dist.ProcessGroup
) -> list[tuple[list[str], Tensor]]:
    """The names travel too, since a rank without a micro-batch does not know them."""
    own = [(names, values.tolist(), values.dtype, values.device.type) for names, values in tables]
    device = tables[0][1].device if tables else torch.device("cpu")
    pieces = [piece for rank in from_every_rank(own, group, device) for piece in rank]
    if not pieces:
        return []
    _, _, dtype, device_type = pieces[0]
    flat = [number for _, numbers, _, _ in pieces for number in numbers]
    values = torch.tensor(flat, dtype=dtype, device=device if tables else device_type)
    all_names = [names for names, _, _, _ in pieces]
    return list(zip(all_names, values.split([len(names) for names in all_names]), strict=True))
