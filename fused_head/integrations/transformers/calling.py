"""One call of a model with `head_fn`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import Head
from ...inputs import IGNORED_ID
from ...inputs.model_inputs import (
    find_starts,
    packing_form,
    read_labels,
    read_tokens,
    restarts_of,
    segments_of,
    shifted,
)
from ...inputs.modules import read_module
from ...utils.checks import check_tensor
from ...utils.tracing import has_fixed_shapes, untraceable
from .interception import HeadCall, find_transform, is_patched
from .logits import Transform, Unreproducible, known_logits
from .packing import Inputs, find_leak, kept_apart

# Earlier releases of Dynamo cannot replace a module's forward and put it back.
DYNAMO_SWAPS_FORWARD = torch.__version__ >= "2.13"


@dataclass
class ProbeResults:
    """What the probes have shown. When one runs depends on no tensor's values, so that sharded ranks stay in step."""

    transform: Transform | None = None
    leaks: dict[tuple[Any, ...], str | None] = field(default_factory=dict)


class Watched:
    """The `head_fn` of one call. `result` is what the model's forward returned for it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.ran = function, False
        self.result: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.ran = True
        return self.function(*args, **kwargs)


class Targets:
    """The tokens to score. `starts` flags the first token of each sequence, if the batch is packed."""

    def __init__(self, labels: Tensor, needs_shift: bool, head_fn: Callable[..., Any]) -> None:
        self.labels, self.needs_shift = labels, needs_shift
        self.starts: Tensor | None = None
        # What the caller has bound, and our own keywords would override.
        self.bound = head_fn.keywords if isinstance(head_fn, partial) else {}

    def input_bounds(self) -> Inputs:
        """The caller's `cu_seqlens`, if it counts the model's input tokens, as a collator's does."""
        if self.bound.get("cu_seqlens") is None:
            return {}
        bounds = torch.as_tensor(self.bound["cu_seqlens"])
        return {"cu_seqlens": bounds} if bounds.flatten()[-1:].tolist() == [self.labels.numel()] else {}

    def score(self, head_fn: Callable[..., Any], hidden: Tensor, head: Head) -> Any:
        if hidden.shape[:-1] != self.labels.shape:
            raise ValueError(
                f"labels has shape {tuple(self.labels.shape)}, but the head gets {tuple(hidden.shape[:-1])} positions; "
                "give a label for each of input_ids, and leave out logits_to_keep: masked positions cost nothing."
            )
        token_ids, starts = shifted(self.labels.to(hidden.device), self.starts, self.needs_shift)
        hidden = hidden[:, :-1] if self.needs_shift else hidden
        return head_fn(hidden, head, token_ids, mask=self._mask(token_ids), **self._boundaries(starts, hidden.device))

    def _mask(self, token_ids: Tensor) -> Tensor:
        live, own = token_ids != IGNORED_ID, self.bound.get("mask")
        if own is None:
            return live
        check_tensor("mask", own, live.device)
        if own.shape != live.shape and (1, *own.shape) != live.shape:
            raise ValueError(
                f"head_fn's mask has shape {tuple(own.shape)}, but the model scores {tuple(live.shape)} tokens; shift "
                "it as the labels are shifted, with mask[:, 1:]."
            )
        return own * live

    def _boundaries(self, starts: Tensor | None, device: torch.device) -> Inputs:
        ours = {} if starts is None else {"segment_ids": segments_of(starts).to(device)}
        if self.needs_shift and self.input_bounds():
            return {"cu_seqlens": None} | ours
        return ours if self.bound.get("cu_seqlens") is None and self.bound.get("segment_ids") is None else {}


def run_head_fn(
    model: Any, forward: Callable[..., Any], probes: ProbeResults, /, *args: Any, head_fn: Any, **kwargs: Any
) -> tuple[Any, Any]:
    inputs, targets = _by_name(model, args, head_fn, kwargs)
    if has_fixed_shapes(targets.labels):
        result, output = _run_traced(model, inputs, targets, head_fn)
    else:
        inputs, transform = _prepared(model, forward, probes, inputs, targets)

        def work(hidden: Tensor, head: Head) -> Any:
            return targets.score(head_fn, hidden, transform.onto(head))

        call = HeadCall(model, work).run(forward, **inputs)
        _check_logits(call, transform)
        result, output = call.result, call.output
    if isinstance(head_fn, Watched):
        head_fn.result = result
    rest = {name: value for name, value in output.items() if name != "logits"}
    as_dict = model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
    return result, type(output)(**rest) if as_dict else tuple(rest.values())


def _by_name(model: Any, args: tuple[Any, ...], head_fn: Any, kwargs: Inputs) -> tuple[Inputs, Targets]:
    """The model's arguments, all by name and without labels, and what to score."""
    names = _parameters(model) if args else ()
    inputs = dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)
    function = head_fn.function if isinstance(head_fn, Watched) else head_fn
    if not callable(function):
        raise TypeError("head_fn must be a function, such as token_stats or partial(loss_fn, advantages=advantages).")
    labels, needs_shift = read_labels(inputs)
    read_tokens(inputs)
    inputs = {name: value for name, value in inputs.items() if name not in ("labels", "shift_labels")}
    return inputs, Targets(labels, needs_shift, function)


@torch.compiler.assume_constant_result
def _parameters(model: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(type(model).forward).parameters)[1:]


@torch.compiler.disable
def _prepared(
    model: Any, forward: Callable[..., Any], probes: ProbeResults, inputs: Inputs, targets: Targets
) -> tuple[Inputs, Transform]:
    """The arguments in a form that keeps packed sequences apart, and the model's scale and cap."""
    tokens, labels = read_tokens(inputs), targets.labels
    marked = inputs | targets.input_bounds()
    if probes.transform is None:
        probes.transform = find_transform(model, forward, len(tokens), tokens.device)
    if not (form := packing_form(marked)):
        return inputs, probes.transform
    form += (model.config.get_text_config()._attn_implementation,)
    if form not in probes.leaks:
        probes.leaks[form] = find_leak(model, forward, len(tokens), tokens.device, marked)
    targets.starts = find_starts(marked | {"labels": labels})
    if targets.starts is not None:
        inputs = kept_apart(inputs, targets.starts, tokens.device, model.config)
        if probes.leaks[form] is not None:
            raise ValueError(
                f"{type(model).__name__} cannot keep these packed sequences apart: {probes.leaks[form]}. Give each "
                "sequence a padded row of its own, or mark them as this family needs, with seq_idx or a 4-D mask."
            )
    return inputs, probes.transform


@torch.compiler.disable
def _check_logits(call: HeadCall, transform: Transform) -> None:
    if not transform.explains(call.given, call.logits):
        found = Transform.fit(call.given, call.logits)
        raise Unreproducible(
            f"a hook or a setting has changed its {transform} to {found} since the first call; call attach(model) again"
        )


def _run_traced(model: Any, inputs: Inputs, targets: Targets, head_fn: Callable[..., Any]) -> tuple[Any, Any]:
    """The result of `head_fn`, and the model's output. `inputs` has no labels."""
    head, form = model.get_output_embeddings(), packing_form(inputs)
    if form not in ((), ("position_ids",)) or (targets.needs_shift and targets.bound.get("cu_seqlens") is not None):
        raise untraceable("a batch that is packed by more than 2-D position_ids", "Pass only those, or pad the batch")
    if torch.compiler.is_dynamo_compiling() and not DYNAMO_SWAPS_FORWARD:
        raise untraceable("an attached model with this torch", "Upgrade to torch 2.13, or compile without fullgraph")
    scale, softcap, problem = _probed(model, bool(form))
    if problem:
        raise untraceable(problem)
    bad: Any = False
    if form:
        inputs, targets.starts, bad = _packed(inputs, targets.labels)
    seen = []

    def record(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return known_logits(head.weight.shape[0], hidden)

    head.__dict__["forward"] = record
    try:
        output = vars(model)["_fused_head"].forward(**inputs | {"return_dict": True})
    finally:
        head.__dict__.pop("forward")
    (hidden,), transform = seen, Transform(scale, softcap)
    bad = bad | ~transform.matches(known_logits(head.weight.shape[0], hidden), output["logits"]).all()
    hidden = hidden + torch.where(bad, torch.nan, 0.0).to(hidden)
    return targets.score(head_fn, hidden, transform.onto(read_module(head))), output


def _packed(inputs: Inputs, labels: Tensor) -> tuple[Inputs, Tensor | None, Any]:
    """With a padding mask or a cache, transformers lets packed sequences attend to each other, so there may be none."""
    positions, mask = inputs["position_ids"].expand(labels.shape), inputs.get("attention_mask")
    if mask is not None or inputs.get("use_cache") or inputs.get("past_key_values") is not None:
        live = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask[:, -labels.shape[1] :].bool()
        return inputs, None, restarts_of(positions, live, to_zero=False).any()
    starts = restarts_of(positions, torch.ones_like(positions, dtype=torch.bool), to_zero=False)
    starts[:, 0] = True
    return inputs | {"use_cache": False}, starts, False


@torch.compiler.assume_constant_result
def _probed(model: Any, packed: bool) -> tuple[float, float | None, str]:
    """The model's scale and cap, and what about it cannot be traced. Dynamo runs this once, on the real model."""
    attachment, head = vars(model)["_fused_head"], model.get_output_embeddings()
    probes, device = attachment.probes, model.get_input_embeddings().weight.device
    if "forward" in vars(head) or is_patched(head.forward) or hasattr(head, "modules_to_save"):
        return 1.0, None, "a head that is wrapped, offloaded or patched"
    if any(hasattr(each, "unshard") or hasattr(each, "_fsdp_wrapped_module") for each in model.modules()):
        return 1.0, None, "a model under FSDP"
    attention = model.config.get_text_config()._attn_implementation
    if packed and "flash" in str(attention):
        return 1.0, None, "position_ids with FlashAttention, which needs their boundaries on the CPU,"
    probes.transform = probes.transform or find_transform(model, attachment.forward, 1, device)
    form, like = ("position_ids", attention), {"position_ids": torch.zeros(1, 1, dtype=torch.long, device=device)}
    if packed and form not in probes.leaks:
        probes.leaks[form] = find_leak(model, attachment.forward, 1, device, like)
    leaks = packed and probes.leaks[form] is not None
    return (
        probes.transform.logit_scale,
        probes.transform.softcap,
        "position_ids on this model, which cannot keep packed sequences apart," * leaks,
    )
