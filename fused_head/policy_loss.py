"""`PolicyLoss`: a head and a policy loss in one call."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, ClassVar, Literal, Unpack, overload

import torch
import torch.distributed as dist
from torch import Tensor

from . import migration
from .engine import Stats
from .inputs import Arguments, Batch, Boundaries, HeadLike
from .loss_module import LossModule, loss_by_key
from .losses.batch_loss import BatchLoss
from .losses.config import LossConfig
from .losses.evaluation import evaluate
from .losses.metrics import metrics_of
from .losses.registry import Objective, built_in_options, find
from .losses.user_objectives import ExtraShapes, counts_masked_rows, describe_extras
from .options import Divergence, LossKeywords
from .output import LossOutput
from .step import LogicalStep
from .utils.tracing import untraceable

LossType = Literal[
    "grpo", "dapo", "bnpo", "dr_grpo", "luspo", "gspo", "gspo_token", "cispo", "sapo", "vespo", "gmpo", "clip_cov",
    "kl_cov", "dppo_tv", "dppo_kl", "dro", "score_centering", "reinforce", "rltt", "cross_entropy",
]  # fmt: skip


class PolicyKeywords(LossKeywords, total=False):
    """The options of `PolicyLoss`, whose docstring explains them."""

    importance_sampling_level: Literal["token", "sequence"]
    metrics: Literal["auto", "basic", "none"]
    pipeline_parallel: int
    beta: float
    kl_estimator: Literal["k1", "k2", "k3"]
    use_bias_correction_kl: bool
    entropy_coef: float
    z_loss_coef: float
    top_entropy_quantile: float
    off_policy_mask_threshold: float | None
    rollout_correction: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] | None
    force_on_policy_tis: bool
    truncated_importance_sampling_ratio: float | None
    truncated_importance_sampling_ratio_min: float | None
    distillation: Divergence | None
    distillation_coef: float
    epsilon_low: float
    epsilon_high: float | None
    delta: float | None
    sapo_temperature_pos: float
    sapo_temperature_neg: float
    vespo_k_pos: float
    vespo_lambda_pos: float
    vespo_k_neg: float
    vespo_lambda_neg: float
    clip_cov_ratio: float
    clip_cov_lb: float
    clip_cov_ub: float
    kl_cov_ratio: float
    ppo_kl_coef: float
    dro_beta: float
    score_centering_min: float
    score_centering_max: float
    loop_weight_exponent: float
    label_smoothing: float


class PolicyLoss(LossModule):
    """Replaces `lm_head` and the loss call. `loss_type` is one of the names below, or an `@objective` of your own.

    Each option is also an attribute, and may be assigned between calls; `update` changes several at once. One that the
    loss would ignore raises an error. A bare `lm_head` carries no soft cap or logit scale: pass a `Head` for such
    models.

    Loss types, and their own options:
        grpo, dapo, bnpo, dr_grpo, luspo: PPO's clip, each under its own normaliser.
            epsilon_low=0.2, epsilon_high=None: the ratio is clipped to 1 - low and 1 + high. None follows epsilon_low.
            delta=None: also caps the ratio where the advantage is negative.
        gspo, gspo_token: the same on each sequence's ratio, with epsilon_low=3e-4 and epsilon_high=4e-4.
        gmpo: the geometric mean of the ratios, clipped in log space at epsilon_low=0.4 and epsilon_high.
        cispo: REINFORCE, weighted by the ratio up to the absolute cap epsilon_high=5.
        sapo: a sigmoid gate, at sapo_temperature_pos=1 or sapo_temperature_neg=1.05 by the advantage's sign.
        vespo: a gamma-shaped weight for each sequence, from vespo_k_pos=2 and vespo_lambda_pos=3, or vespo_k_neg=3 and
            vespo_lambda_neg=2.
        clip_cov: PPO without a share clip_cov_ratio=2e-4 of the tokens, drawn from those whose log-prob and advantage
            covary by between clip_cov_lb=1 and clip_cov_ub=5.
        kl_cov: no clip, and a penalty ppo_kl_coef=0.1 on the share kl_cov_ratio=2e-4 that covary most.
        dppo_tv, dppo_kl: drop a token whose probability moved past epsilon_low=0.2 or epsilon_high; delta=20 caps the
            ratio.
        dro: REINFORCE with dro_beta, which is required, times half the squared log-ratio.
        score_centering: keeps ratios to the sampler between score_centering_min=0.5 and score_centering_max=5.
        rltt: REINFORCE over a looped model's loops, the k-th weighted by k to the power loop_weight_exponent=0.
        cross_entropy: no advantages. label_smoothing=0 moves that share of the target to all ids alike.
        reinforce: no options of its own.

    Options of every loss type:
        normalizer: "token_mean", "sequence_mean", "constant_length", "sequence_sum" or "sum", in place of its own.
        max_completion_length: the length that "constant_length", and so dr_grpo, divides by.
        importance_sampling_level: whether the ratio is each "token"'s or its "sequence"'s.
        beta=0: the weight of the KL to `ref_logps`.
        kl_estimator="k3": or "k1" or "k2".
        use_bias_correction_kl=True: multiplies that estimate by the token's ratio.
        entropy_coef=0: the weight of an entropy bonus.
        z_loss_coef=0: the weight of the squared logsumexp of the logits.
        top_entropy_quantile=1: trains only on that share of the call's tokens, by entropy.
        off_policy_mask_threshold=None: drops negative advantages in a sequence this far from its sampler, in nats.
        rollout_correction=None: weighs by exp(old - gen), as "token_truncate", "token_mask", "sequence_truncate" or
            "sequence_mask", between truncated_importance_sampling_ratio_min and truncated_importance_sampling_ratio.
        force_on_policy_tis=False: "token_truncate" with the current log-probs as the old ones.
        distillation=None: adds that divergence from the call's teacher, times distillation_coef=1. Its choices, and
            jsd_beta, lk_eta, tail and vocab_size, are those of `DistillationLoss`.
        metrics="auto": "basic" or "none". "auto" is "basic" unless pipeline_parallel is above 1.
        temperature=1: divides the logits.
        top_k=None, top_p=None: truncate the softmax as the sampler did.
        grad_samples=None: estimates the gradients from this many entries of each row, in about half the time.
        chunk_size=None: the tokens in a chunk.
        max_workspace=None: a memory budget, in bytes.
        backend="auto": "triton" or "torch".
    """

    _advice = (
        "This happens when out.logps, out.entropy or out.divergence is differentiated beside out.loss, or when an "
        "objective needs more than it declares. Put the whole loss in an @objective with the right needs and "
        "entropy_gradient."
    )
    _config_class: ClassVar[type[LossConfig]] = LossConfig

    @overload
    def __init__(self, loss_type: LossType = "grpo", **options: Unpack[PolicyKeywords]) -> None: ...

    @overload
    def __init__(self, loss_type: str | Callable[..., Any] | Objective, **options: Any) -> None: ...

    def __init__(self, loss_type: str | Callable[..., Any] | Objective = "grpo", **options: Any) -> None:
        super().__init__(loss_type, options)

    def forward(
        self,
        hidden: Tensor,
        head: HeadLike,
        token_ids: Tensor,
        *,
        advantages: Tensor | None = None,
        mask: Tensor | None = None,
        old_logps: Tensor | None = None,
        ref_logps: Tensor | None = None,
        gen_logps: Tensor | None = None,
        rollout_weights: Tensor | None = None,
        cu_seqlens: Boundaries | None = None,
        segment_ids: Tensor | None = None,
        sequence_group: dist.ProcessGroup | None = None,
        temperature: float | Tensor | None = None,
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        gen_score_logps: Tensor | None = None,
        loop_weights: Tensor | None = None,
        teacher_hidden: Tensor | None = None,
        teacher_head: HeadLike | None = None,
        teacher_ids: Tensor | None = None,
        teacher_logps: Tensor | None = None,
        step: LogicalStep | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> LossOutput:
        """The loss of `token_ids`, which `hidden[..., t, :]` predicts, with their log-probs, entropy and metrics."""
        arguments = Arguments(
            hidden=hidden, head=head, token_ids=token_ids, advantages=advantages, mask=mask, old_logps=old_logps,
            ref_logps=ref_logps, gen_logps=gen_logps, rollout_weights=rollout_weights, cu_seqlens=cu_seqlens,
            segment_ids=segment_ids, sequence_group=sequence_group, support_ids=support_ids, score_ids=score_ids,
            gen_score_logps=gen_score_logps, loop_weights=loop_weights, extras=extras or None,
            temperature=temperature, teacher_hidden=teacher_hidden, teacher_head=teacher_head, teacher_ids=teacher_ids,
            teacher_logps=teacher_logps,
        )  # fmt: skip
        return self._run(arguments, step)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_arguments"]["loss_type"] = self._config.objective.stored()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migration.policy_loss_state(state)
        objective = Objective.from_stored(state["_arguments"]["loss_type"])
        super().__setstate__(state | {"_arguments": state["_arguments"] | {"loss_type": objective}})

    def _configure(self, loss_type: Any, options: Mapping[str, Any]) -> LossConfig:
        return self._config_class(find(loss_type), options)

    def _options_of_other_types(self) -> Collection[str]:
        return built_in_options()

    def _output(self, loss: BatchLoss, stats: Stats) -> Any:
        config, evaluation = loss.config, evaluate(loss.config, loss.inputs, stats)
        metrics: Any = partial(metrics_of, config, loss.inputs, loss.batch.layout.sequences, evaluation)
        tokens, value = evaluation.tokens, loss.own_loss.loss(evaluation.loss())
        with_entropy = config.basic_metrics or config.entropy_gradient or config.selects_by_entropy
        entropy = loss.by_token(tokens.entropy) if with_entropy else None
        divergence = loss.by_token(tokens.divergence) if config.teacher.distillation else None
        return LossOutput(
            value, loss.by_token(tokens.logps), entropy, metrics() if loss.batch.fixed else metrics, divergence
        )

    def _check_traceable(self, config: LossConfig, batch: Batch) -> None:
        """With fixed shapes the masked positions are rows too, so no token's loss may depend on the whole batch."""
        if config.selects_by_entropy:
            raise untraceable("top_entropy_quantile")
        if config.needs_batch:
            raise untraceable(f'"{config.objective.name}", a rule over the whole batch,')
        if config.objective.built_in:
            return
        spec, extras = batch.problem.spec, describe_extras(batch)
        constants = tuple((name, _stand_in(value)) for name, value in batch.constants.items())
        # During a capture, nothing on the GPU can be read.
        device = batch.layout.device if torch.compiler.is_dynamo_compiling() else torch.device("cpu")
        verdict = _try_with_masked_rows(self._key, extras, constants, int(spec.score_size), device, spec.sum_dtype)
        if verdict == "changed":
            raise untraceable(
                f'"{config.objective.name}", whose result depends on other tokens than it declares or on their number,'
            )
        if verdict == "failed":
            like = batch.layout.ids.new_zeros((), dtype=spec.sum_dtype)
            batch.layout.refuse(counts_masked_rows(config, extras, batch.constants, spec.score_size, like), "")


def _stand_in(value: Any) -> Any:
    """A constant in place of one of `extras`. The number itself would be compiled into the graph."""
    if isinstance(value, Tensor):
        return value.dtype
    if value is None or isinstance(value, (bool, str)):
        return value
    return 0.5 if isinstance(value, float) else 1 if isinstance(value, int) else None


@torch.compiler.assume_constant_result
def _try_with_masked_rows(
    key: str,
    extras: ExtraShapes,
    constants: tuple[tuple[str, Any], ...],
    score_size: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Literal["same", "changed", "failed"]:
    """Dynamo runs this once, uncompiled. An objective that needs the call's real `extras` is tried in the graph."""
    like = torch.zeros((), dtype=dtype, device=device)
    values = {name: (like + 0.5).to(value) if isinstance(value, torch.dtype) else value for name, value in constants}
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    try:
        config = loss_by_key(key)._config
        changed = counts_masked_rows(config, extras, values, score_size, like, lambda: generator.set_state(state))
    except Exception:
        return "failed"
    finally:
        generator.set_state(state)
    return "changed" if changed.tolist() else "same"
