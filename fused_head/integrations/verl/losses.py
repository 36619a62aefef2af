"""The loss that verl's settings describe, in our terms. It only predicts the gradient: verl's code takes the loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...losses import objectives
from ...losses.tokens import Tokens, ratio_of
from ...utils.checks import replaced_unchecked
from ..frameworks import find_hook

PPO_LOSS, SFT_LOSS = "verl.workers.utils.losses.ppo_loss", "verl.workers.utils.losses.sft_loss"
DISTILLATION_MODULE = "verl.trainer.distillation.losses"
DISTILLATION_LOSS = f"{DISTILLATION_MODULE}.distillation_ppo_loss"
# What the losses read for each token of a response, and what we put in place of one that a batch lacks.
RESPONSE_FIELDS = {"advantages": 0.0, "old_log_probs": 0.0, "ref_log_prob": 0.0, "rollout_is_weights": 1.0}


class Loss:
    """A loss function that verl was given. `mode` is its policy loss, or None if we cannot predict its gradient."""

    def __init__(self, function: Any) -> None:
        self.function, self.mode = function, None
        inner, args, keywords = (
            (function.func, function.args, function.keywords) if isinstance(function, partial) else (function, (), {})
        )
        bound = dict(zip(("config", "distillation_config"), args, strict=False)) | keywords
        self.name = f"{getattr(inner, '__module__', '')}.{getattr(inner, '__name__', '')}"
        self.config: Any = bound.get("config")
        self.distillation: Any = None
        if self.name == DISTILLATION_LOSS:
            self.distillation = bound["distillation_config"].distillation_loss
        if self.name == PPO_LOSS or (self.name == DISTILLATION_LOSS and self._has_built_in_divergence()):
            mode = bound["config"].policy_loss.get("loss_mode", "vanilla")
            self.mode = mode if mode in POLICY_LOSSES else None

    def _has_built_in_divergence(self) -> bool:
        find = find_hook(DISTILLATION_MODULE, "get_distillation_loss_fn")
        return find(self.distillation.loss_mode).__module__ == DISTILLATION_MODULE

    def for_verl(self) -> Any:
        """What verl's engine is to call. A loss that we predict runs in float64.

        The terms of a KL cancel near the reference. In float32 its gradient there is only rounding, which no prediction
        could match.
        """

        def in_float64(model_output: dict[str, Tensor], data: Any, **arguments: Any) -> tuple[Tensor, Any]:
            # verl's losses take packed values too, and a nested tensor's cast would add 0.5 ms to the backward pass.
            outputs = {name: (out.values() if out.is_nested else out).double() for name, out in model_output.items()}
            data = data.copy().update({name: data[name].double() for name in RESPONSE_FIELDS if name in data})
            loss, metrics = self.function(model_output=outputs, data=data, **arguments)
            return loss.to(next(iter(model_output.values())).dtype), metrics

        return in_float64 if self.mode and torch.is_grad_enabled() else self.function

    def token_losses(self, tokens: Tokens) -> Tensor:
        """`MicroBatch` gives the extras."""
        config, distillation, extras = self.config, self.distillation, tokens.extras
        rollout_weights = extras["rollout_is_weights"]
        if self.mode == "geo_mean":
            rollout_weights = _response_mean(tokens, (rollout_weights + 1e-10).log()).exp()
        losses = POLICY_LOSSES[self.mode or ""](tokens, config) * rollout_weights * extras["policy_weights"]
        if extras["trains_entropy"]:
            losses = losses - config.entropy_coeff * tokens.entropy * extras["weights"]
        if config.use_kl_loss:
            kl = _kl(tokens.logps, extras["ref_log_prob"], config.kl_loss_type)
            losses = losses + config.kl_loss_coef * kl * extras["weights"]
        if distillation is None:
            return losses
        distilled = self._distillation_losses(tokens) * extras["weights"]
        return losses + distillation.distillation_loss_coef * distilled if distillation.use_task_rewards else distilled

    def _distillation_losses(self, tokens: Tokens) -> Tensor:
        config, teacher_logps = self.distillation, tokens.extras["teacher_logprobs"]
        if config.loss_settings.use_topk:
            # This is a model output, and so is not formed in float64.
            logps = tokens.score_logps.to(tokens.extras["output_dtype"])
            divergence = self.top_k_outputs(logps, teacher_logps)["distillation_losses"].double().clamp(min=0)
        else:
            divergence = _kl(tokens.logps, teacher_logps.flatten(), config.loss_mode)
        if config.loss_max_clamp is not None:
            divergence = divergence.clamp(-config.loss_max_clamp, config.loss_max_clamp)
        if not config.use_policy_gradient:
            return divergence
        return _vanilla(replace(tokens, _advantages=-divergence.detach()), config) * tokens.extras["rollout_is_weights"]

    def top_k_outputs(self, logps: Tensor, teacher_logps: Tensor, ids: Tensor | None = None) -> dict[str, Tensor]:
        """What verl makes of full logits. `logps` and `ids` are at the teacher's K ids, and then at our own best."""
        if self.distillation is None:
            raise ValueError(
                "distillation_use_topk hands the logits to the loss function, and none are formed; use a partial of "
                "verl's distillation_ppo_loss, or set use_fused_kernels=False."
            )
        size, least = teacher_logps.shape[1], self.distillation.log_prob_min_clamp
        student, teacher = logps[:, :size], teacher_logps.to(logps.dtype)
        outputs = dict(student_mass=student.exp().sum(1), teacher_mass=teacher.exp().sum(1))
        if least is not None:
            student, teacher = student.clamp(min=least), teacher.clamp(min=least)
        terms = teacher.exp() * (teacher - student)
        outputs["distillation_losses"] = terms.sum(1)
        if ids is not None:
            shared = (ids[:, :size, None] == ids[:, None, size:]).any(2)
            outputs["overlap_count"] = shared.sum(1)
            outputs["overlap_token_advantage"] = -(terms * shared).sum(1) / shared.sum(1).clamp(min=1)
        return outputs


def _kl(logps: Tensor, ref_logps: Tensor, estimator: str) -> Tensor:
    return find_hook("verl.trainer.ppo.core_algos", "kl_penalty")(logps, ref_logps, estimator)


def _clipped(objective: Any, config: Any, **options: float) -> Any:
    """With verl's bounds, which may be ones that `PolicyLoss` refuses."""
    low, high = (
        config.clip_ratio if bound is None else bound for bound in (config.clip_ratio_low, config.clip_ratio_high)
    )
    return replaced_unchecked(objective(), dict(epsilon_low=low, epsilon_high=high, **options))


def _vanilla(tokens: Tokens, config: Any) -> Tensor:
    past_dual_clip = (tokens.advantages < 0) & (tokens.ratio > config.get("clip_ratio_c", 3.0))
    return _clipped(objectives.Ppo, config)(tokens) * ~past_dual_clip


def _cispo(tokens: Tokens, config: Any) -> Tensor:
    return tokens.ratio.detach().clamp(*_clipped(objectives.Ppo, config).clip_range) * objectives.reinforce(tokens)


def _response_mean(tokens: Tokens, values: Tensor) -> Tensor:
    """Tokens that only `loss_mask` marks are scored, but do not count."""
    return tokens.sequence_sum(values * tokens.extras["share_of_response"])


def _gspo(tokens: Tokens, config: Any) -> Tensor:
    log_ratio = _response_mean(tokens, tokens.log_ratio)
    # verl caps the log-ratio, which leaves no gradient beyond the cap.
    ratio = ratio_of(log_ratio) * (log_ratio <= 10)
    return _clipped(objectives.GspoToken, config)(replace(tokens, ratio=ratio))


def _geo_mean(tokens: Tokens, config: Any) -> Tensor:
    """Unlike in our `gmpo`, a token without an advantage adds nothing to the ratio."""
    bounds, advantages, log_ratio = _clipped(objectives.Gmpo, config), tokens.advantages, tokens.log_ratio
    clipped = torch.where(advantages > 0, log_ratio.clamp(max=bounds.high), log_ratio.clamp(min=-bounds.epsilon_low))
    return -_response_mean(tokens, advantages) * _response_mean(tokens, clipped * (advantages != 0)).exp()


POLICY_LOSSES: dict[str, Callable[[Tokens, Any], Tensor]] = {
    "vanilla": _vanilla,
    "dppo_tv": lambda tokens, config: _clipped(objectives.DppoTv, config, delta=config.clip_ratio_c)(tokens),
    "dppo_kl": lambda tokens, config: _clipped(objectives.DppoKl, config, delta=config.clip_ratio_c)(tokens),
    "sapo": lambda tokens, config: objectives.Sapo(config.tau_pos, config.tau_neg)(tokens),
    "gpg": lambda tokens, _: objectives.reinforce(tokens),
    "dro": lambda tokens, config: objectives.Dro(config.policy_loss.dro_beta)(tokens),
    "cispo": _cispo,
    "gspo": _gspo,
    "geo_mean": _geo_mean,
}
BY_SEQUENCE = ("gspo", "geo_mean")
