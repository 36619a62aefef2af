"""`linear_cross_entropy`: PyTorch's function of that name, without full logits."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Literal, NamedTuple, Unpack

import torch
from torch import Tensor

from .engine import GradPrediction, OwnLoss, Stats, traced_gradient
from .inputs import IGNORED_ID, Arguments, Batch, Boundaries, HeadLike, TokenIds, enter
from .inputs.modules import as_head
from .losses.objectives import MUCH_SMOOTHING
from .options import EngineKeywords, engine_options_of
from .utils.checks import check_choice, check_integers, check_number, check_tensor
from .utils.tuples import map_tensors


def linear_cross_entropy(
    input: Tensor,
    linear_weight: HeadLike,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int | None = IGNORED_ID,
    label_smoothing: float = 0.0,
    z_loss_coef: float = 0.0,
    mask: Tensor | None = None,
    cu_seqlens: Boundaries | None = None,
    segment_ids: Tensor | None = None,
    **engine_options: Unpack[EngineKeywords],
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target, ...)`, in float32 or float64.

    `input` is (..., H), and `target` holds a class index for each of its positions. `linear_weight` may also be an
    `nn.Linear`, or a `Head` with a soft cap, a logit scale or a sharded vocabulary. `weight` has one entry for each
    class. As in PyTorch, the mean over no token is NaN, and its gradients are 0.

    `z_loss_coef` adds that multiple of each token's squared logsumexp, which `weight` does not weigh. `grad_samples`
    estimates the gradients from that many entries of each row. `chunk_size` is in tokens, and `max_workspace` is a
    memory budget in bytes.

    It can be a `head_fn`, so it takes what that is given: a `mask` that leaves out tokens as `ignore_index` does, and
    the sequences' boundaries, which are checked but cannot change a loss of single tokens.
    """
    loss = CrossEntropy(reduction, ignore_index, label_smoothing, z_loss_coef, engine_options)
    layout = dict(mask=mask, cu_seqlens=cu_seqlens, segment_ids=segment_ids)
    return loss(input, linear_weight, target, linear_bias, weight, layout).loss


class CrossEntropyResult(NamedTuple):
    loss: Tensor
    z_loss: Tensor | None  # its part of the loss, with no gradient
    outputs: dict[str, Tensor]  # in the shape of `target`


class Factors(NamedTuple):
    """A token's loss is the sum of its outputs times these. Each is a number, or has one for each token."""

    logps: Any
    logsumexp: Any
    mean_logits: Any
    squared_logsumexp: Any


@dataclass
class CrossEntropy:
    reduction: str
    ignore_index: int | None
    label_smoothing: float
    z_loss_coef: float
    engine_options: Mapping[str, Any]
    outputs: Collection[str] = ()  # "is_top1", or "picked_ids" for the likeliest id
    token_scaling: bool = False  # each token's loss times its probability, taken as a constant

    def __call__(
        self,
        hidden: Tensor,
        head: HeadLike,
        target: Tensor,
        bias: Tensor | None,
        weight: Tensor | None,
        layout: Mapping[str, Any],
    ) -> CrossEntropyResult:
        """`layout` may hold a mask and boundaries."""
        return enter(self._compute, hidden, hidden, head, target, bias, weight, layout)

    def _compute(
        self,
        hidden: Tensor,
        head: HeadLike,
        target: Tensor,
        bias: Tensor | None,
        weight: Tensor | None,
        layout: Mapping[str, Any],
    ) -> CrossEntropyResult:
        check_number("label_smoothing", self.label_smoothing, least=0, most=1)
        check_number("z_loss_coef", self.z_loss_coef, least=0)
        with_gradient = ["logsumexp"] if self.z_loss_coef > 0 else []
        if self.label_smoothing > 0:
            with_gradient = ["logsumexp", "mean_logits"]
        outputs = [*with_gradient, "dense_mean"] if self.label_smoothing > MUCH_SMOOTHING else with_gradient
        batch = self._batch(hidden, head, target, bias, weight, layout, outputs)
        factors, total_weight = self._factors(batch, weight)
        own_loss, prediction = OwnLoss(), GradPrediction(other_grads=frozenset(with_gradient))
        if self.reduction != "none":
            if torch.compiler.is_dynamo_compiling():
                own_loss = OwnLoss(_name_for_operator(self.token_scaling, *with_gradient), factors)
            predict = partial(_gradient, self.token_scaling, factors)
            prediction = GradPrediction(predict=predict, other_grads=prediction.other_grads, own_loss=own_loss)
        stats = batch.run(batch.problem, prediction)

        def shaped(values: Tensor) -> Tensor:
            return batch.layout.unflatten(values).reshape(target.shape + values.shape[1:])

        def reduced(values: Tensor) -> Tensor:
            values = values * stats.logps.detach().exp() if self.token_scaling else values
            return shaped(values) if self.reduction == "none" else values.sum()

        losses, z_loss = factors.logps * stats.logps, None
        if stats.logsumexp is not None and stats.mean_logits is not None:
            losses = losses + (factors.logsumexp * stats.logsumexp + factors.mean_logits * stats.mean_logits)
        if stats.logsumexp is not None and factors.squared_logsumexp is not None:
            z_losses = factors.squared_logsumexp * stats.logsumexp.square()
            losses, z_loss = losses + z_losses, reduced(z_losses.detach())
        loss = own_loss.loss(reduced(losses))
        # The mean over no token is NaN, and has no gradient.
        if isinstance(total_weight, Tensor):
            loss = loss + torch.where(total_weight == 0, math.nan, 0)
        elif total_weight == 0:
            loss = loss + math.nan
        return CrossEntropyResult(loss, z_loss, {name: shaped(getattr(stats, name)) for name in self.outputs})

    def _factors(self, batch: Batch, weight: Tensor | None) -> tuple[Factors, Any]:
        """And what a mean divides by."""
        ids, sequences, dtype = batch.layout.ids, batch.layout.sequences, batch.problem.spec.sum_dtype
        count: Any = sequences.num_tokens if self.reduction == "mean" else 1
        weights: Any = 1.0  # each token's, on its own log-prob
        # A graph takes a number that changes as an input, but only where it meets a tensor.
        one: Any = ids.new_ones((), dtype=torch.float64) if batch.fixed else 1.0
        mean_weight, total_weight, smoothing = weights, count, one * self.label_smoothing
        if weight is not None:
            weights, mean_weight = sequences.weighted(weight.to(dtype)[ids]), weight.to(dtype).mean()
            total_weight = weights.sum() if self.reduction == "mean" else 1

        def over(value: Any, total: Any) -> Any:
            value = value / (total if isinstance(total, Tensor) else total or 1)
            return sequences.weighted(value.to(dtype).expand(ids.shape)) if isinstance(value, Tensor) else value

        factors = Factors(
            logps=over((smoothing - 1) * weights, total_weight),
            logsumexp=over(smoothing * mean_weight, total_weight) if self.label_smoothing > 0 else None,
            mean_logits=over(-smoothing, total_weight) if self.label_smoothing > 0 else None,
            squared_logsumexp=over(one * self.z_loss_coef, count) if self.z_loss_coef > 0 else None,
        )
        return factors, total_weight

    def _batch(
        self,
        hidden: Tensor,
        head: HeadLike,
        target: Tensor,
        bias: Tensor | None,
        weight: Tensor | None,
        layout: Mapping[str, Any],
        outputs: list[str],
    ) -> Batch:
        head = as_head(head)
        if bias is not None and head.bias is not None:
            raise ValueError("linear_weight is a layer or a Head with a bias of its own; leave out linear_bias.")
        check_choice("reduction", self.reduction, ("mean", "sum", "none"))
        ignore_index = IGNORED_ID if self.ignore_index is None else self.ignore_index
        if not isinstance(ignore_index, (int, Integral)):
            raise TypeError(f"ignore_index must be a whole number, but is {ignore_index!r}.")
        check_tensor("input", hidden)
        check_tensor("target", target, hidden.device)
        if target.is_floating_point():
            raise TypeError(
                f"target is {target.dtype}; pass class indices, as integers. For a teacher's probabilities, use "
                "DistillationLoss."
            )
        check_integers("target", target)
        if hidden.shape != (*target.shape, head.weight.shape[1]):
            raise ValueError(
                f"input has shape {tuple(hidden.shape)}, linear_weight {tuple(head.weight.shape)} and target "
                f"{tuple(target.shape)}; pass (..., H), (V, H) and (...). Nothing is shifted here."
            )
        if target.dim() != 1 and all(value is None for value in layout.values()):
            hidden, target = hidden.reshape(-1, hidden.shape[-1]), target.flatten()
        return Batch(
            Arguments(
                hidden=hidden, head=head if bias is None else replace(head, bias=bias), token_ids=target, **layout
            ),
            engine_options_of("linear_cross_entropy", self.engine_options),
            temperature=1.0,
            top_logps=1 if "picked_ids" in self.outputs else None,
            outputs=[*outputs, *(name for name in self.outputs if name != "picked_ids")],
            class_weights=weight,
            token_ids=TokenIds("target", int(ignore_index)),
        )


def _gradient(token_scaling: bool, factors: Sequence[Any], rows: slice, stats: Stats) -> Stats:
    def at_rows(factor: Any) -> Tensor:
        return factor[rows] if isinstance(factor, Tensor) else torch.full_like(stats.logps, factor)

    logps, logsumexp, mean_logits, squared_logsumexp = map_tensors(at_rows, Factors(*factors))
    if squared_logsumexp is not None and stats.logsumexp is not None:
        z_loss = 2 * squared_logsumexp * stats.logsumexp
        logsumexp = z_loss if logsumexp is None else logsumexp + z_loss
    gradient = Stats(logps, logsumexp=logsumexp, mean_logits=mean_logits)
    return map_tensors(stats.logps.exp().mul, gradient) if token_scaling else gradient


@torch.compiler.assume_constant_result
def _name_for_operator(token_scaling: bool, *other_grads: str) -> str:
    """Dynamo runs this once for each graph."""
    return traced_gradient(f"cross-entropy {token_scaling}", partial(_gradient, token_scaling), other_grads)
