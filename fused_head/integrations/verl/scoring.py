"""A micro-batch's outputs for verl, in three matmuls: verl's own loss, run for each chunk, predicts the gradient."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import Head
from ...engine import EngineOptions, GradPrediction, Stats, WarnOnce
from ...inputs import Arguments, Batch
from ..frameworks import find_hook

ENGINE_OPTIONS: dict[str, Any] = {}
WARNING = WarnOnce(
    "In verl this happens with a loss that is not verl's own, with clip_cov, kl_cov and bypass_mode, and with gspo and "
    "geo_mean where ranks split a sequence."
)
# The policy losses in which a token's gradient depends on that token alone, and on its sequence alone.
BY_TOKEN, BY_SEQUENCE = {"vanilla", "dppo_tv", "dppo_kl", "sapo", "gpg", "dro", "cispo"}, {"gspo", "geo_mean"}
PPO_LOSS, SFT_LOSS = "verl.workers.utils.losses.ppo_loss", "verl.workers.utils.losses.sft_loss"
DISTILLATION_MODULE = "verl.trainer.distillation.losses"
DISTILLATION_LOSS = f"{DISTILLATION_MODULE}.distillation_ppo_loss"
RESPONSE_FIELDS = ("response_mask", "old_log_probs", "advantages", "rollout_is_weights", "ref_log_prob")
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
        masks = [data[name] for name in ("loss_mask", "response_mask") if name in data]
        self.live = torch.stack([self._packed(mask) for mask in masks]).any(0).roll(-1)
        self.has_teacher = setting(data, "distillation_use_topk")

    def score(self, hidden: Tensor, head: Head, positions: Tensor) -> dict[str, Tensor]:
        """verl's outputs by name, and 0 where masked. `positions` places each hidden state in the row, or is -1."""
        data, temperature = self.data, self.data["temperature"]
        if isinstance(temperature, Tensor):
            temperature = temperature.float().clamp(min=LEAST_TEMPERATURE)[self.sequences[positions]]
        else:
            temperature = max(temperature, LEAST_TEMPERATURE)
        mask = self.live[positions] & (positions >= 0)
        teacher_ids = data["teacher_ids"].values()[positions] if self.has_teacher else None
        arguments = Arguments(
            hidden=hidden, head=head, token_ids=self.token_ids[positions], mask=mask, temperature=temperature,
            score_ids=teacher_ids,
        )  # fmt: skip
        top_logps = None if teacher_ids is None else teacher_ids.shape[-1]
        on_request = ["log_sum_sq_probs"] if setting(data, "calculate_sum_pi_squared") else []
        batch = Batch(arguments, EngineOptions(**ENGINE_OPTIONS), top_logps=top_logps, outputs=on_request)
        rows = batch.layout.select(positions.flatten())
        stats = batch.run(batch.problem, self._prediction(rows))

        outputs = self._outputs(stats, rows)
        if stats.log_sum_sq_probs is not None:
            outputs["sum_pi_squared"] = stats.log_sum_sq_probs.exp()
        outputs = {name: batch.layout.unflatten(values) for name, values in outputs.items()}
        for name, values in outputs.items():
            if values.requires_grad and not self.loss.is_known:
                values.register_hook(partial(_refuse_masked_gradient, name, mask))
        return outputs

    def _lengths(self, mask: Tensor) -> Tensor:
        """How many of each sequence's last tokens a mask covers: its response, or in SFT all of them."""
        if mask.is_nested or self.data["responses"].is_nested:
            nested: Any = mask if mask.is_nested else self.data["responses"]
            return nested.offsets().diff()
        return self.data["attention_mask"][:, -mask.shape[1] :].sum(1)

    def _columns(self, mask: Tensor) -> Tensor:
        """Each token's place in its row of `mask`. It is negative for a token before those that the mask covers."""
        return self.positions - (self.ends - self._lengths(mask))[self.sequences]

    def _packed(self, mask: Any) -> Tensor:
        columns = self._columns(mask)
        starts = mask.offsets()[self.sequences] if mask.is_nested else self.sequences * mask.shape[1]
        flags = (mask.values() if mask.is_nested else mask.flatten()).bool()
        return torch.nn.functional.pad(flags, (0, 1))[torch.where(columns >= 0, starts + columns, -1)]

    def _outputs(self, stats: Stats, rows: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Any] = {}
        if not setting(self.data, "distillation_only"):
            outputs["log_probs"] = stats.logps
        if setting(self.data, "calculate_entropy"):
            outputs["entropy"] = stats.entropy
        if stats.score_logps is not None:
            teacher_logps = self.data["teacher_logprobs"].values()[rows]
            outputs |= _top_k_outputs(
                stats.score_logps, teacher_logps, stats.picked_ids, self.loss.log_prob_min_clamp()
            )
        return outputs

    def _prediction(self, rows: Tensor) -> GradPrediction:
        loss, cuts = self.loss, None
        if not torch.is_grad_enabled():
            return GradPrediction()
        if loss.name == SFT_LOSS:
            return GradPrediction(predict=lambda _, stats: Stats(torch.ones_like(stats.logps)), warning=WARNING)
        has_gradient = dict(
            entropy=setting(self.data, "calculate_entropy") and (not loss.is_known or loss.config.entropy_coeff),
            score_logps=self.has_teacher,
        )
        others = frozenset(name for name in has_gradient if has_gradient[name])
        if loss.mode in BY_SEQUENCE and len(rows) == self.live.sum():
            cuts = [0, *self.sequences[rows].unique_consecutive(return_counts=True)[1].cumsum(0).tolist()]
        elif loss.mode not in BY_TOKEN:
            WARNING.warn()
            return GradPrediction(other_grads=others)
        mask = self.data["response_mask"]
        # Found here, since it may wait for the device and a chunk must not.
        self.padded_shape = len(self.ends), int(self._lengths(mask).max()) if mask.is_nested else mask.shape[1]
        predict = partial(self._predict, rows, ["logps", *others])
        return GradPrediction(predict=predict, cuts=cuts, other_grads=others, warning=WARNING)

    def _predict(self, rows: Tensor, names: list[str], chunk: slice, stats: Stats) -> Stats:
        """The gradient of verl's loss on the whole micro-batch, with zeros for the outputs of the other chunks."""
        rows = rows[chunk]
        # The hooks keep this small graph from verl's activation offloading.
        hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with torch.enable_grad(), hooks, torch.autograd.set_multithreading_enabled(False):
            leaves = {name: getattr(stats, name).detach().requires_grad_() for name in names}
            outputs = self._outputs(stats._replace(picked_ids=None, **leaves), rows)
            outputs = {name: self._by_response(values, rows) for name, values in outputs.items()}
            data = self._as_one_sequence
            with _WithoutWaiting():
                loss, _ = self.loss.function(model_output=outputs, data=data)
            gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        return Stats(**dict(zip(names, gradients, strict=True)))

    @cached_property
    def _slots(self) -> Tensor:
        """Each position's place in the flat, padded responses. Those of the prompts are one past the end."""
        (count, width), columns = self.padded_shape, self._columns(self.data["response_mask"])
        return torch.where(columns >= 0, self.sequences * width + columns, count * width).roll(-1)

    def _by_response(self, values: Tensor, rows: Tensor) -> Tensor:
        """A row for each response, and one more, which verl drops as it drops a sequence's last position."""
        count, width = self.padded_shape
        return values.new_zeros((count + 1) * width).index_copy(0, self._slots[rows], values).view(-1, width)

    @cached_property
    def _as_one_sequence(self) -> Any:
        """verl's losses cut out each response in a loop that waits for the device, and then work on the last axis.

        Here there is one sequence, whose tokens are the padded responses. That gives the same gradient with no loop.
        """
        data, (count, _) = self.data, self.padded_shape
        fields = {name: data[name] for name in RESPONSE_FIELDS if name in data}
        fields = {
            name: (torch.nested.to_padded_tensor(values, 0, self.padded_shape) if values.is_nested else values)[None]
            for name, values in fields.items()
        }
        if "teacher_logprobs" in data and not self.has_teacher:
            teacher_logps = data["teacher_logprobs"].values().flatten()
            fields["teacher_logprobs"] = self._by_response(teacher_logps, self.positions)[..., None]
        ones = torch.ones(1, 1 + count, dtype=torch.long, device="cpu")
        fields |= dict(prompts=ones[:, :1], responses=ones[:, 1:], attention_mask=ones)
        one = type(data)(fields, batch_size=[])
        totals = {name: data[name] for name in ("dp_size", "batch_num_tokens", "global_batch_size")}
        return find_hook("verl.utils.tensordict_utils", "assign_non_tensor")(one, **totals)


class Loss:
    """What is known of a loss function. Only verl's own are run more than once: another may have side effects."""

    def __init__(self, function: Any) -> None:
        self.function, self.mode = function, None
        inner, args, keywords = (
            (function.func, function.args, function.keywords) if isinstance(function, partial) else (function, (), {})
        )
        bound = dict(zip(("config", "distillation_config"), args, strict=False)) | keywords
        self.name = f"{getattr(inner, '__module__', '')}.{getattr(inner, '__name__', '')}"
        self.config: Any = bound.get("config")
        self.distillation: Any = bound.get("distillation_config")
        if self.name == PPO_LOSS or (self.name == DISTILLATION_LOSS and self._has_built_in_divergence()):
            self.mode = bound["config"].policy_loss.get("loss_mode", "vanilla")
        self.is_known = self.name == SFT_LOSS or self.mode in BY_TOKEN | BY_SEQUENCE

    def _has_built_in_divergence(self) -> bool:
        find = find_hook(DISTILLATION_MODULE, "get_distillation_loss_fn")
        return find(self.distillation.distillation_loss.loss_mode).__module__ == DISTILLATION_MODULE

    def log_prob_min_clamp(self) -> float | None:
        if self.name != DISTILLATION_LOSS:
            raise ValueError(
                "distillation_use_topk hands the logits to the loss function, and none are formed; use a partial of "
                "verl's distillation_ppo_loss, or set use_fused_kernels=False."
            )
        return self.distillation.distillation_loss.log_prob_min_clamp


def _top_k_outputs(
    logps: Tensor, teacher_logps: Tensor, picked_ids: Tensor | None, least: float | None
) -> dict[str, Tensor]:
    """What verl makes of full logits. `logps` and `picked_ids` are at the teacher's K ids, and then at our own best."""
    size = teacher_logps.shape[1]
    student, teacher = logps[:, :size], teacher_logps.to(logps.dtype)
    outputs = dict(student_mass=student.exp().sum(1), teacher_mass=teacher.exp().sum(1))
    if least is not None:
        student, teacher = student.clamp(min=least), teacher.clamp(min=least)
    terms = teacher.exp() * (teacher - student)
    outputs["distillation_losses"] = terms.sum(1)
    if picked_ids is not None:
        shared = (picked_ids[:, :size, None] == picked_ids[:, None, size:]).any(2)
        outputs["overlap_count"] = shared.sum(1)
        outputs["overlap_token_advantage"] = -(terms * shared).sum(1) / shared.sum(1).clamp(min=1)
    return outputs


def _refuse_masked_gradient(name: str, mask: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and (gradient.nan_to_num(0, 0, 0).bool() & ~mask).any():
        raise RuntimeError(
            f"The loss trains on {name} at tokens outside loss_mask and response_mask, which fused_head does not "
            "score; mark them in loss_mask, or set use_fused_kernels=False."
        )


class _WithoutWaiting(TorchFunctionMode):
    """A prediction drops the loss's metrics, so it need not wait for the device to read them or to copy a constant."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.item and args[0].is_floating_point():
            return 0.0
        if func in (torch.tensor, torch.as_tensor) and len(args) == 1 and isinstance(args[0], float):
            func, args = torch.full, ((), *args)
        return func(*args, **kwargs or {})
