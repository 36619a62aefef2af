"""The built-in objectives: each is its options and each token's loss.

`clip_range`, or else `beyond`, feeds the clip metrics.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from ..utils.checks import check_bound, check_number
from .registry import register
from .terms import sampler_gap
from .tokens import LOG_RATIO_LIMIT, Tokens, clamp, ratio_of

TOKEN_LEVEL, SEQUENCE_LEVEL = ("token",), ("sequence",)
# Under more label smoothing, the gradient may be a small difference between the softmax and the uniform target.
MUCH_SMOOTHING = 0.9
built_in = partial(register, built_in=True)


@dataclass(frozen=True)
class Clipped:
    """The options of a two-sided clip."""

    epsilon_low: float = 0.2
    epsilon_high: float | None = None

    def __post_init__(self) -> None:
        check_bound("epsilon_low", self.epsilon_low, least=0)
        check_bound("epsilon_high", self.high, least=0)

    @property
    def high(self) -> float:
        return self.epsilon_low if self.epsilon_high is None else self.epsilon_high

    @property
    def clip_range(self) -> tuple[float, float]:
        return 1 - self.epsilon_low, 1 + self.high


@built_in("dr_grpo", "constant_length")
@built_in("bnpo", "token_mean", local=True)
@built_in("dapo", "token_mean")
@built_in("luspo", "sequence_sum", levels=("sequence", "token"))
@built_in("grpo", "sequence_mean")
@dataclass(frozen=True)
class Ppo(Clipped):
    """PPO's clipped surrogate (arXiv:1707.06347). `delta` also bounds the ratio where the advantage is negative."""

    delta: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delta is not None:
            check_bound("delta", self.delta, above=0)

    def __call__(self, tokens: Tokens) -> Tensor:
        return self.surrogate(tokens.ratio, tokens.advantages)

    def surrogate(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        if self.delta is None:
            # The minimum below, in half the launches: the clipped term as a constant, and any excess over it. The
            # clamp's bound lies just under 0, so that an excess of 0 keeps its gradient.
            clipped, slope = clamp(ratio.detach(), *self.clip_range), -advantages
            excess = hardtanh(slope * (ratio - clipped), -torch.finfo(ratio.dtype).tiny, math.inf)
            return torch.addcmul(excess, slope, clipped)
        return -torch.minimum(ratio.clamp(max=self.delta) * advantages, clamp(ratio, *self.clip_range) * advantages)


@built_in("gspo", "sequence_mean", levels=SEQUENCE_LEVEL)
@dataclass(frozen=True)
class Gspo(Ppo):
    """PPO on the sequence's ratio, which strays far less from 1 (arXiv:2507.18071)."""

    epsilon_low: float = 3e-4
    epsilon_high: float | None = 4e-4


@built_in("gspo_token", "sequence_mean", levels=SEQUENCE_LEVEL, factor_by_sign=True)
@dataclass(frozen=True)
class GspoToken(Gspo):
    """The sequence ratio's value with each token's own gradient, for advantages that vary along a sequence."""

    def __call__(self, tokens: Tokens) -> Tensor:
        return self.surrogate(tokens.ratio.detach() * (tokens.logps - tokens.logps.detach()).exp(), tokens.advantages)


@built_in("cispo", "token_mean")
@dataclass(frozen=True)
class Cispo:
    """REINFORCE under a capped importance weight, so that no token loses its gradient (arXiv:2506.13585)."""

    epsilon_high: float = 5.0

    def __post_init__(self) -> None:
        check_bound("epsilon_high", self.epsilon_high, least=0)

    def check_bounds(self) -> None:
        """Liger and TRL take such a cap, so their adapters skip this."""
        if self.epsilon_high < 1:
            raise ValueError(
                f"cispo's epsilon_high is an absolute cap on the ratio, so {self.epsilon_high} would cap on-policy "
                f"tokens too; pass at least 1, such as {1 + abs(self.epsilon_high):g} or the default 5."
            )

    @property
    def clip_range(self) -> tuple[float, float]:
        return 0, self.epsilon_high

    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens.ratio.detach().clamp(max=self.epsilon_high) * tokens.advantages * tokens.logps


@built_in("sapo", "sequence_mean")
@dataclass(frozen=True)
class Sapo:
    """A sigmoid gate in place of PPO's hard clip (arXiv:2511.20347)."""

    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05

    def __post_init__(self) -> None:
        check_number("sapo_temperature_pos", self.sapo_temperature_pos, above=0)
        check_number("sapo_temperature_neg", self.sapo_temperature_neg, above=0)

    def __call__(self, tokens: Tokens) -> Tensor:
        tau = _choose(tokens.advantages > 0, self.sapo_temperature_pos, self.sapo_temperature_neg, tokens)
        return -tokens.advantages * 4 / tau * torch.sigmoid(tau * (tokens.ratio - 1))


@built_in("vespo", "token_mean", needs="sequence", levels=TOKEN_LEVEL, applies=("weights",), factor_by_sign=True)
@dataclass(frozen=True)
class Vespo:
    """REINFORCE under a gamma-shaped function of the whole sequence's importance weight (arXiv:2602.10693)."""

    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_number(name, value, least=0)

    def __call__(self, tokens: Tokens) -> Tensor:
        floor, limit = math.log(1e-8), LOG_RATIO_LIMIT
        weights = tokens.extras.get("weights", torch.ones_like(tokens.advantages))
        counted = weights != 0
        log_ratio = tokens._whole_sequences().weighted(tokens.log_ratio.detach().clamp(-limit, limit))
        u = tokens.sequence_sum((log_ratio + weights.log().clamp(floor, limit)) * counted).clamp(floor, limit)
        positive = tokens.advantages >= 0
        k = _choose(positive, self.vespo_k_pos, self.vespo_k_neg, tokens)
        rate = _choose(positive, self.vespo_lambda_pos, self.vespo_lambda_neg, tokens).clamp(min=1e-4)
        # A NaN stays: it comes from the input, and must show in the loss.
        phi = torch.exp(rate + k * u - rate * u.exp()).nan_to_num(nan=math.nan, posinf=0)
        return -phi * tokens.advantages * tokens.logps * counted


@built_in("gmpo", "sequence_mean", needs="sequence", levels=TOKEN_LEVEL, applies=("selected",))
@dataclass(frozen=True)
class Gmpo(Clipped):
    """The geometric mean of a sequence's ratios, each clipped in log space (arXiv:2507.20673)."""

    epsilon_low: float = 0.4

    @property
    def clip_range(self) -> tuple[float, float]:
        return _exp(-self.epsilon_low), _exp(self.high)

    def __call__(self, tokens: Tokens) -> Tensor:
        log_ratio = tokens.log_ratio
        clipped = torch.where(tokens.advantages > 0, log_ratio.clamp(max=self.high), log_ratio.clamp(-self.epsilon_low))
        selected = tokens.extras.get("selected")
        if selected is None:
            return -tokens.advantages * ratio_of(tokens.sequence_mean(clipped))
        mean = tokens.sequence_sum(clipped * selected) / tokens.sequence_sum(selected).clamp(min=1)
        return -tokens.advantages * ratio_of(mean)


@built_in("dppo_tv", "token_mean", levels=TOKEN_LEVEL)
@dataclass(frozen=True)
class DppoTv(Clipped):
    """Drops a token whose probability has moved too far, where PPO goes by its ratio (arXiv:2602.04879)."""

    delta: float = 20.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bound("delta", self.delta, above=0)

    def divergence(self, logps: Tensor, old_logps: Tensor) -> Tensor:
        return (logps.exp() - old_logps.exp()).abs()

    def beyond(self, tokens: Tokens) -> Tensor:
        logps, log_ratio = tokens.logps.detach(), tokens.log_ratio.detach()
        bound = _choose(log_ratio > 0, self.high, self.epsilon_low, tokens)
        return log_ratio.sign() * (self.divergence(logps, (logps - log_ratio).clamp(max=0)) > bound)

    def __call__(self, tokens: Tokens) -> Tensor:
        kept = self.beyond(tokens) * tokens.advantages <= 0
        return -tokens.advantages * tokens.ratio.detach().clamp(max=self.delta) * kept * tokens.logps


@built_in("dppo_kl", "token_mean", levels=TOKEN_LEVEL)
@dataclass(frozen=True)
class DppoKl(DppoTv):
    """The same, by the KL between the old and the new policy's odds of that one token."""

    def divergence(self, logps: Tensor, old_logps: Tensor) -> Tensor:
        rest, old_rest = -logps.expm1(), -old_logps.expm1()
        return old_logps.exp() * (old_logps - logps) + old_rest * ((old_rest + 1e-8) / (rest + 1e-8)).log()


@built_in("dro", "token_mean", levels=TOKEN_LEVEL, needs_advantage=False)
@dataclass(frozen=True)
class Dro:
    """REINFORCE with a quadratic penalty on the log-ratio."""

    dro_beta: float

    def __post_init__(self) -> None:
        check_number("dro_beta", self.dro_beta, above=0)

    def __call__(self, tokens: Tokens) -> Tensor:
        return self.dro_beta / 2 * tokens.log_ratio.square() - tokens.advantages * tokens.logps


@built_in("score_centering", "token_mean", levels=TOKEN_LEVEL, takes_sampler=True)
@dataclass(frozen=True)
class ScoreCentering:
    """Masked importance sampling, less its score's mean under the sampler's top K and tail (arXiv:2609.20807)."""

    score_centering_min: float = 0.5
    score_centering_max: float = 5.0

    def __post_init__(self) -> None:
        check_number("score_centering_min", self.score_centering_min, least=0)
        check_bound("score_centering_max", self.score_centering_max, least=self.score_centering_min)

    def bounded(self, ratio: Tensor) -> Tensor:
        return clamp(ratio, self.score_centering_min, self.score_centering_max)

    def ratio(self, tokens: Tokens) -> Tensor:
        return ratio_of(sampler_gap(tokens.logps.detach(), tokens.extras["gen_logps"]))

    def beyond(self, tokens: Tokens) -> Tensor:
        return ((ratio := self.ratio(tokens)) - self.bounded(ratio)).sign()

    def __call__(self, tokens: Tokens) -> Tensor:
        # The tails are small differences, so these are float64. An id that the sampler cannot draw, or did not score,
        # is part of the tail.
        sampler = tokens.extras["gen_score_logps"].exp().nan_to_num(0)
        policy = tokens.score_logps.detach().double().exp() * sampler.sign()
        tails = (1 - policy.sum(1, True)).clamp(min=0) / (1 - sampler.sum(1, True)).clamp(min=1e-300)
        ratio, ratios = self.ratio(tokens), policy / sampler
        residual = policy * (self.bounded(ratios) == ratios) - policy * (self.bounded(tails) == tails)
        mean = (residual.to(ratio.dtype) * tokens.score_logps.masked_fill(policy == 0, 0)).sum(1)
        return -tokens.advantages * (ratio * (self.bounded(ratio) == ratio) * tokens.logps - mean)


@built_in("reinforce", "token_mean", levels=TOKEN_LEVEL)
def reinforce(tokens: Tokens) -> Tensor:
    return -tokens.advantages * tokens.logps


@built_in("cross_entropy", "token_mean", levels=TOKEN_LEVEL, takes_advantages=False, needs_advantage=False)
@dataclass(frozen=True)
class CrossEntropy:
    """`label_smoothing` moves that share of the target to all ids alike."""

    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_number("label_smoothing", self.label_smoothing, least=0, most=1)

    def __call__(self, tokens: Tokens) -> Tensor:
        if tokens._mean_logits is None:
            return -tokens.logps
        smoothing = self.label_smoothing
        return (smoothing - 1) * tokens.logps + smoothing * (tokens.logsumexp - tokens._mean_logits)


@built_in("clip_cov", "token_mean", needs="batch", levels=TOKEN_LEVEL)
@dataclass(frozen=True)
class ClipCov(Ppo):
    """PPO without a few random tokens whose log-prob and advantage covary strongly (arXiv:2505.22617)."""

    clip_cov_ratio: float = 2e-4
    clip_cov_lb: float = 1.0
    clip_cov_ub: float = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("clip_cov_ratio", self.clip_cov_ratio, above=0, most=1)
        check_number("clip_cov_lb", self.clip_cov_lb)
        check_bound("clip_cov_ub", self.clip_cov_ub, above=self.clip_cov_lb)

    def __call__(self, tokens: Tokens) -> Tensor:
        loss, covariance = self.surrogate(tokens.ratio, tokens.advantages), _covariance(tokens)
        unclipped = (tokens.ratio - clamp(tokens.ratio, *self.clip_range)) * tokens.advantages <= 0
        eligible = unclipped & (covariance > self.clip_cov_lb) & (covariance < self.clip_cov_ub)
        return loss * ~(eligible & _largest(torch.rand_like(covariance) + eligible, self.clip_cov_ratio))


@built_in("kl_cov", "token_mean", needs="batch", levels=TOKEN_LEVEL)
@dataclass(frozen=True)
class KlCov:
    """No clip, and a penalty on the tokens whose log-prob and advantage covary most (arXiv:2505.22617)."""

    kl_cov_ratio: float = 2e-4
    ppo_kl_coef: float = 0.1

    def __post_init__(self) -> None:
        check_number("kl_cov_ratio", self.kl_cov_ratio, above=0, most=1)
        check_number("ppo_kl_coef", self.ppo_kl_coef, least=0)

    def __call__(self, tokens: Tokens) -> Tensor:
        penalised = _largest(_covariance(tokens), self.kl_cov_ratio)
        return -tokens.advantages * tokens.ratio + self.ppo_kl_coef * tokens.log_ratio.abs() * penalised


@built_in("rltt", "token_mean", levels=TOKEN_LEVEL, takes_loops=True)
@dataclass(frozen=True)
class Rltt:
    """REINFORCE on a weighted sum of the log-probs that each loop of a looped model gives the token."""

    loop_weight_exponent: float = 0.0

    def __post_init__(self) -> None:
        check_number("loop_weight_exponent", self.loop_weight_exponent)

    def __call__(self, tokens: Tokens) -> Tensor:
        logps, weights = tokens.extras["loop_logps"], tokens.extras.get("loop_weights")
        if weights is None:
            loops = torch.arange(1, logps.shape[1] + 1, dtype=logps.dtype, device=logps.device)
            weights = (loops.log() * self.loop_weight_exponent).softmax(0)
        elif self.loop_weight_exponent:
            raise ValueError("loop_weights replaces the weights of loop_weight_exponent; pass only one of them.")
        return -tokens.advantages * (weights * logps).sum(1)


def _choose(condition: Tensor, yes: Any, no: Any, tokens: Tokens) -> Tensor:
    """`torch.where` of two Python numbers would round them to float32."""
    if isinstance(yes, Tensor) or isinstance(no, Tensor):
        return torch.where(condition, yes, no).to(tokens.advantages.dtype)
    return torch.full_like(tokens.advantages, no).masked_fill(condition, yes)


def _exp(bound: Any) -> Any:
    return bound.exp() if isinstance(bound, Tensor) else math.exp(min(bound, 2 * LOG_RATIO_LIMIT))


def _covariance(tokens: Tokens) -> Tensor:
    logps = tokens.logps.detach()
    return (tokens.advantages - tokens.advantages.mean()) * (logps - logps.mean())


def _largest(scores: Tensor, share: float) -> Tensor:
    """A mask of that share of the highest `scores`, and of at least one."""
    chosen = scores.topk(min(max(1, int(share * len(scores))), len(scores))).indices
    return torch.zeros_like(scores, dtype=torch.bool).index_fill(0, chosen, True)
