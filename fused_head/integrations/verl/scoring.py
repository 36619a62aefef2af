"""A micro-batch's outputs for verl, with a prediction of their gradient, so that training takes three matmuls."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import Head
from ...engine import EngineOptions, GradPrediction, Stats, WarnOnce
from ...inputs import Arguments, Batch
from ..frameworks import find_hook
from ..losses import Float64Prediction
from .losses import BY_SEQUENCE, RESPONSE_FIELDS, SFT_LOSS, Loss

ENGINE_OPTIONS: dict[str, Any] = {}
WARNING = WarnOnce(
    "In verl this happens with a loss that is not verl's own, with clip_cov, kl_cov and bypass_mode, and with gspo and "
    "geo_mean where ranks split a sequence."
)
# verl raises lower temperatures to this.
LEAST_TEMPERATURE = 1e-8


def setting(data: Any, name: str, default: Any = False) -> Any:
    return find_hook("verl.utils.tensordict_utils", "get_non_tensor_data")(data, name, default)


class MicroBatch:
    """verl's micro-batch as one packed row, in which each position predicts the next token."""

    def __init__(self, data: Any, loss_function: Any) -> None:
        self.data, self.loss = data, Loss(loss_function)
        self.token_ids = data["input_ids"].values().roll(-1)
        self.positions = torch.arange(len(self.token_ids), device=self.token_ids.device)
        self.ends = data["input_ids"].offsets()[1:].long()
        self.sequences = torch.bucketize(self.positions, self.ends, right=True)
        self.live = torch.stack(
            [self._packed(name).bool() for name in ("loss_mask", "response_mask") if name in data]
        ).any(0)

    def score(self, hidden: Tensor, head: Head, positions: Tensor) -> dict[str, Tensor]:
        """verl's outputs by name, and 0 where masked. `positions` places each hidden state in the row, or is -1."""
        data, loss, temperature = self.data, self.loss, self.data["temperature"]
        if isinstance(temperature, Tensor):
            temperature = temperature.float().clamp(min=LEAST_TEMPERATURE)[self.sequences[positions]]
        else:
            temperature = max(temperature, LEAST_TEMPERATURE)
        mask = self.live[positions] & (positions >= 0)
        teacher_ids = data["teacher_ids"].values()[positions] if setting(data, "distillation_use_topk") else None
        is_predicted, segment_ids = torch.is_grad_enabled() and loss.mode is not None, None
        if is_predicted and loss.mode in BY_SEQUENCE:
            # Other ranks may hold parts of the sequences.
            is_predicted = bool(mask.sum() == self.live.sum())
            # They must be numbered without a gap.
            segment_ids = self.sequences[positions].unique(return_inverse=True)[1] if is_predicted else None
        arguments = Arguments(
            hidden=hidden, head=head, token_ids=self.token_ids[positions], mask=mask, temperature=temperature,
            score_ids=teacher_ids, segment_ids=segment_ids,
        )  # fmt: skip
        top_logps = None if teacher_ids is None else teacher_ids.shape[-1]
        on_request = ["log_sum_sq_probs"] if setting(data, "calculate_sum_pi_squared") else []
        batch = Batch(arguments, EngineOptions(**ENGINE_OPTIONS), top_logps=top_logps, outputs=on_request)
        stats = batch.run(batch.problem, self._prediction(batch, positions, is_predicted))

        outputs: dict[str, Any] = {}
        if not setting(data, "distillation_only"):
            outputs["log_probs"] = stats.logps
        if setting(data, "calculate_entropy"):
            outputs["entropy"] = stats.entropy
        if stats.score_logps is not None:
            teacher_logps = data["teacher_logprobs"].values()[batch.layout.select(positions.flatten())]
            outputs |= loss.top_k_outputs(stats.score_logps, teacher_logps, stats.picked_ids)
        if stats.log_sum_sq_probs is not None:
            outputs["sum_pi_squared"] = stats.log_sum_sq_probs.exp()
        outputs = {name: batch.layout.unflatten(values) for name, values in outputs.items()}
        for name, values in outputs.items():
            if values.requires_grad and loss.mode is None and loss.name != SFT_LOSS:
                values.register_hook(partial(_refuse_masked_gradient, name, mask))
        return outputs

    @property
    def _trains_entropy(self) -> bool:
        return bool(
            setting(self.data, "calculate_entropy") and (self.loss.mode is None or self.loss.config.entropy_coeff)
        )

    def _prediction(self, batch: Batch, positions: Tensor, is_predicted: bool) -> GradPrediction:
        if is_predicted:
            needs = "sequence" if self.loss.mode in BY_SEQUENCE else "token"
            gather = partial(self._loss_inputs, batch, positions)
            loss = Float64Prediction(self.loss.token_losses, batch, gather, needs, self._trains_entropy)
            return loss.prediction(WARNING)
        if not torch.is_grad_enabled():
            return GradPrediction()
        if self.loss.name == SFT_LOSS:
            return GradPrediction(predict=lambda _, stats: Stats(torch.ones_like(stats.logps)), warning=WARNING)
        WARNING.warn()
        has_gradient = dict(entropy=self._trains_entropy, score_logps="score_ids" in batch.scored)
        return GradPrediction(other_grads=frozenset(name for name in has_gradient if has_gradient[name]))

    def _loss_inputs(self, batch: Batch, positions: Tensor) -> dict[str, Any]:
        """What `Loss.token_losses` reads."""
        data, rows = self.data, batch.layout.select(positions.flatten())
        extras = {
            name: self._packed(name)[rows].double()
            if name in data
            else torch.full_like(rows, default, dtype=torch.float64)
            for name, default in RESPONSE_FIELDS.items()
        }
        extras |= self._weights(rows)
        if self.loss.distillation is not None:
            extras["teacher_logprobs"] = data["teacher_logprobs"].values()[rows]
        output_dtype = torch.promote_types(batch.rows.dtype, torch.float32)
        constants = dict(trains_entropy=self._trains_entropy, output_dtype=output_dtype)
        advantages, old_logps = extras.pop("advantages"), extras.pop("old_log_probs")
        return dict(advantages=advantages, old_logps=old_logps, extras=extras, constants=constants)

    def _weights(self, rows: Tensor) -> dict[str, Tensor]:
        """Each token's weight in a mean over its response, under `loss_agg_mode`, and in the policy loss."""
        data, config, mask = self.data, self.loss.config, self.data["response_mask"]
        counted = self._packed("response_mask").bool().double()
        lengths = counted.new_zeros(len(self.ends)).index_add_(0, self.sequences, counted)
        counted, share = counted[rows], (counted / lengths.clamp(min=1)[self.sequences])[rows]
        ranks = setting(data, "dp_size")
        per_sequence = ranks / (setting(data, "global_batch_size") or lengths.sign().sum())
        match config.loss_agg_mode:
            case "token-mean":
                weights = counted * (ranks / (setting(data, "batch_num_tokens") or lengths.sum()))
            case "seq-mean-token-sum":
                weights = counted * per_sequence
            case "seq-mean-token-sum-norm":
                width = self._lengths(mask).max().double() if mask.is_nested else mask.shape[1]
                weights = counted * (per_sequence / (config.loss_scale_factor or width))
            case "seq-mean-token-mean":
                weights = share * per_sequence
            case _:
                # "token-sum". verl refuses any other mode.
                weights = counted * ranks
        # These two ignore loss_agg_mode.
        factor = {"sapo": per_sequence, "geo_mean": 1 / len(self.ends)}.get(self.loss.mode or "")
        policy_weights = weights if factor is None else share * factor
        return dict(share_of_response=share, weights=weights, policy_weights=policy_weights)

    def _lengths(self, field: Tensor) -> Tensor:
        """How many of each sequence's last tokens a field covers: its response, or in SFT all of them."""
        if field.is_nested or self.data["responses"].is_nested:
            nested: Any = field if field.is_nested else self.data["responses"]
            return nested.offsets().diff()
        return self.data["attention_mask"][:, -field.shape[1] :].sum(1)

    def _packed(self, name: str) -> Tensor:
        """A field's value for the token that each position predicts, and 0 for a token that it does not cover."""
        field = self.data[name]
        columns = self.positions - (self.ends - self._lengths(field))[self.sequences]
        starts = field.offsets()[self.sequences] if field.is_nested else self.sequences * field.shape[1]
        values = torch.nn.functional.pad(field.values() if field.is_nested else field.flatten(), (0, 1))
        return values[torch.where(columns >= 0, starts + columns, -1)].roll(-1)


def _refuse_masked_gradient(name: str, mask: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and (gradient.nan_to_num(0, 0, 0).bool() & ~mask).any():
        raise RuntimeError(
            f"The loss trains on {name} at tokens outside loss_mask and response_mask, which fused_head does not "
            "score; mark them in loss_mask, or set use_fused_kernels=False."
        )
