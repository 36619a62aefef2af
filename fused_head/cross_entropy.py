"""`linear_cross_entropy`: PyTorch's function of that name, without full logits."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NamedTuple, Unpack

import torch
from torch import Tensor

from .engine import EngineOptions, GradPrediction, Head, Stats
from .inputs import IGNORED_ID, Arguments, Batch, Boundaries, HeadLike, TokenIds
from .inputs.modules import as_head
from .losses.objectives import CrossEntropy
from .options import EngineKeywords
from .utils.checks import check_choice, check_integers, check_number, check_tensor
from .utils.tracing import has_fixed_shapes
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
    options = CrossEntropyOptions(reduction, ignore_index, label_smoothing, z_loss_coef, dict(engine_options))
    layout = dict(mask=mask, cu_seqlens=cu_seqlens, segment_ids=segment_ids)
    return cross_entropy(input, linear_weight, target, linear_bias, weight, options, layout).loss


class CrossEntropyOptions(NamedTuple):
    reduction: str
    ignore_index: int | None
    label_smoothing: float
    z_loss_coef: float
    engine_options: dict[str, Any]
    outputs: Collection[str] = ()  # further fields of `Stats`; "picked_ids" is the likeliest id
    token_scaling: bool = False  # each token's loss times its probability, taken as a constant


class CrossEntropyResult(NamedTuple):
    loss: Tensor
    z_loss: Tensor | None  # its part of the loss
    stats: Stats  # in the shape of `target`


def cross_entropy(hidden: Tensor, *arguments: Any) -> CrossEntropyResult:
    """Takes the arguments of `_compute`."""
    return (_compute if has_fixed_shapes(hidden) else _outside_the_graph)(hidden, *arguments)


def _compute(
    hidden: Tensor,
    head: HeadLike,
    target: Tensor,
    bias: Tensor | None,
    weight: Tensor | None,
    options: CrossEntropyOptions,
    given: Mapping[str, Any] | None = None,
) -> CrossEntropyResult:
    formula = CrossEntropy(options.label_smoothing)
    smoothing, z_loss_coef = options.label_smoothing, options.z_loss_coef
    with_gradient = ["logsumexp"] * bool(smoothing or z_loss_coef) + ["mean_logits"] * bool(smoothing)
    batch = _batch(hidden, _with_bias(head, bias), target, weight, options, with_gradient, given or {})
    layout, dtype = batch.layout, batch.problem.spec.sum_dtype

    count: Any = layout.sequences.num_tokens
    total_weight = count
    weights: Tensor | float = 1.0  # each token's, on its own log-prob
    mean_class_weight: Tensor | float = 1.0
    if weight is not None:
        weights = layout.sequences.weighted(weight.to(dtype)[layout.ids])
        total_weight, mean_class_weight = weights.sum(), weight.to(dtype).mean()
    if options.reduction != "mean":
        count = total_weight = 1

    def scaled(values: Tensor, stats: Stats) -> Tensor:
        return values * stats.logps.detach().exp() if options.token_scaling else values

    def predict(rows: slice, stats: Stats) -> Stats:
        on_logps = torch.full_like(stats.logps, smoothing - 1)
        gradient = Stats(on_logps * weights[rows] if isinstance(weights, Tensor) else on_logps)
        if stats.logsumexp is not None:
            on_logsumexp = stats.logsumexp * (2 * z_loss_coef * total_weight / count) + smoothing * mean_class_weight
            on_mean = torch.full_like(stats.logps, -smoothing) if smoothing else None
            gradient = gradient._replace(logsumexp=on_logsumexp, mean_logits=on_mean)
        return map_tensors(lambda values: scaled(values, stats), gradient)

    is_known = options.reduction != "none"
    prediction = GradPrediction(predict=predict if is_known else None, other_grads=frozenset(with_gradient))
    stats = batch.run(batch.problem, prediction)
    loss = formula.weighted(stats.logps, stats.mean_logits, stats.logsumexp, weights, mean_class_weight)
    z_loss = z_loss_coef * stats.logsumexp.square() if z_loss_coef and stats.logsumexp is not None else None

    def shaped(values: Tensor) -> Tensor:
        return layout.unflatten(values).reshape(target.shape + values.shape[1:])

    def reduced(values: Tensor, total: Any) -> Tensor:
        return (scaled(values, stats).sum() / total).to(dtype) if is_known else shaped(scaled(values, stats))

    loss = reduced(loss, total_weight)
    z_loss = (
        None if z_loss is None else reduced(z_loss, count.clamp(min=1) if isinstance(count, Tensor) else count or 1)
    )
    by_token = map_tensors(shaped, stats) if options.outputs else stats
    return CrossEntropyResult(loss if z_loss is None else loss + z_loss, z_loss, by_token)


_outside_the_graph = torch.compiler.disable(_compute)


def _with_bias(head: HeadLike, bias: Tensor | None) -> Head:
    head = as_head(head)
    if bias is not None and head.bias is not None:
        raise ValueError("linear_weight is a layer or a Head with a bias of its own; leave out linear_bias.")
    return head if bias is None else replace(head, bias=bias)


def _batch(
    hidden: Tensor,
    head: Head,
    target: Tensor,
    weight: Tensor | None,
    options: CrossEntropyOptions,
    outputs: list[str],
    given: Mapping[str, Any],
) -> Batch:
    check_choice("reduction", options.reduction, ("mean", "sum", "none"))
    check_number("z_loss_coef", options.z_loss_coef, least=0)
    ignore_index = IGNORED_ID if options.ignore_index is None else options.ignore_index
    if not isinstance(ignore_index, Integral):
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
    known = EngineKeywords.__annotations__
    if unknown := [repr(name) for name in options.engine_options if name not in known]:
        raise TypeError(f"linear_cross_entropy has no option {unknown[0]}; the engine's are {', '.join(known)}.")
    if target.dim() not in (1, 2):
        hidden, target = hidden.reshape(-1, hidden.shape[-1]), target.flatten()
    arguments = Arguments(hidden=hidden, head=head, token_ids=target, **given)
    return Batch(
        arguments,
        EngineOptions(**options.engine_options),
        temperature=1.0,
        top_logps=1 if "picked_ids" in options.outputs else None,
        outputs=[*outputs, *(name for name in options.outputs if name != "picked_ids")],
        class_weights=weight,
        token_ids=TokenIds("target", int(ignore_index)),
    )
