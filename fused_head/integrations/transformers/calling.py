"""One call of a model with `head_fn`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import Head
from ...inputs import IGNORED_ID
from ...inputs.model_inputs import (
    find_padding,
    find_starts,
    packing_form,
    read_labels,
    read_tokens,
    restarts_of,
    segments_of,
    shifted,
)
from ...inputs.modules import LOGIT_CHANGE, has_backward_hooks, read_module
from ...utils.checks import check_tensor
from ...utils.tracing import has_fixed_shapes, untraceable
from .interception import HeadCall, find_transform, is_patched
from .logits import Transform, Unreproducible, known_logits, logit_settings
from .packing import Inputs, attention_of, find_leak, has_cache, kept_apart, under_ulysses

# Earlier releases of Dynamo cannot replace a module's forward and put it back.
DYNAMO_SWAPS_FORWARD = torch.__version__ >= "2.13"


@dataclass
class ProbeResults:
    """What the probes have shown. When one runs depends on no tensor's values, so that sharded ranks stay in step."""

    transform: Transform | None = None
    # What `attach` found, if the model could run then. The model may still change until the first call.
    early_transform: Transform | None = None
    leaks: dict[tuple[Any, ...], str | None] = field(default_factory=dict)
    # The forms of call in which the model's own loss is that of `accelerate_model`.
    losses: set[tuple[Any, ...]] = field(default_factory=set)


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

    def __init__(self, inputs: Inputs, head_fn: Callable[..., Any]) -> None:
        self.labels, self.needs_shift = read_labels(inputs)
        self.tokens = read_tokens(inputs)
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
        live = token_ids != IGNORED_ID
        return head_fn(hidden, head, token_ids, mask=self._mask(live), **self._boundaries(starts, live))

    def _mask(self, live: Tensor) -> Tensor:
        own = self.bound.get("mask")
        if own is None:
            return live
        check_tensor("mask", own, live.device)
        if own.shape != live.shape and (1, *own.shape) != live.shape:
            raise ValueError(
                f"head_fn's mask has shape {tuple(own.shape)}, but the model scores {tuple(live.shape)} tokens; shift "
                "it as the labels are shifted, with mask[:, 1:]."
            )
        return own * live

    def _boundaries(self, starts: Tensor | None, live: Tensor) -> Inputs:
        keywords: Inputs = {}
        if self.needs_shift and self.input_bounds():
            keywords["cu_seqlens"] = None
        elif self.has_own_boundaries():
            return keywords
        if starts is not None:
            keywords["segment_ids"] = self._segment_ids(starts, live)
        return keywords

    def has_own_boundaries(self) -> bool:
        return self.bound.get("cu_seqlens") is not None or self.bound.get("segment_ids") is not None

    def _segment_ids(self, starts: Tensor, live: Tensor) -> Tensor:
        """Padding with positions of its own gets -1, if the caller's values for each sequence leave it out."""
        segment_ids, given = segments_of(starts).to(live.device), self._per_sequence()
        if not given or self.bound.get("sequence_group") is not None:
            return segment_ids
        (name, count), fixed = given[0], has_fixed_shapes(live)
        if not fixed and count >= starts.sum():
            return segment_ids
        padding, settled = find_padding(segment_ids, live, self.tokens.to(live.device), count)
        # Where no value can be read, the loss finds too few values and gives NaN.
        if not fixed and not settled:
            raise ValueError(
                f"{name} has {count} entries, but the packed batch has {int(starts.sum())} sequences, and it is not "
                "clear that the others are padding, or which are. Give one for each sequence, those of the padding "
                "included, or one for each token."
            )
        return segments_of(starts.to(live.device) & ~padding).masked_fill(padding, -1)

    def _per_sequence(self) -> list[tuple[str, int]]:
        """The name and the length of each bound tensor that may hold a value for each sequence."""
        given = [(name, self.bound.get(name)) for name in ("advantages", "rollout_weights", "temperature")]
        if isinstance(extras := self.bound.get("extras"), Mapping):
            given += [(f'extras["{name}"]', values) for name, values in extras.items()]
        positions = self.labels[:, int(self.needs_shift) :].numel()
        vectors = [(name, values) for name, values in given if isinstance(values, Tensor) and values.dim() > 0]
        return [(name, len(values)) for name, values in vectors if len(values) == values.numel() < positions]


def run_head_fn(
    model: Any, forward: Callable[..., Any], probes: ProbeResults, /, *args: Any, head_fn: Any, **kwargs: Any
) -> tuple[Any, Any]:
    function = head_fn.function if isinstance(head_fn, Watched) else head_fn
    if not callable(function):
        raise TypeError("head_fn must be a function, such as token_stats or partial(loss_fn, advantages=advantages).")
    inputs = by_name(model, args, kwargs)
    targets = Targets(inputs, function)
    inputs = {name: value for name, value in inputs.items() if name not in ("labels", "shift_labels")}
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
    return result, type(output)(**rest) if returns_dict(model, inputs) else tuple(rest.values())


def returns_dict(model: Any, inputs: Inputs) -> bool:
    return model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]


def by_name(model: Any, args: tuple[Any, ...], kwargs: Inputs) -> Inputs:
    names = _parameters(model) if args else ()
    return dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)


@torch.compiler.assume_constant_result
def _parameters(model: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(type(model).forward).parameters)[1:]


@torch.compiler.disable
def _prepared(
    model: Any, forward: Callable[..., Any], probes: ProbeResults, inputs: Inputs, targets: Targets
) -> tuple[Inputs, Transform]:
    """The arguments in a form that keeps packed sequences apart, and the model's scale and cap."""
    rows, length = targets.tokens.shape[:2]
    device, marked = targets.tokens.device, inputs | targets.input_bounds()
    # Ulysses may be set to a fixed length, so its probes have the call's own.
    probe_length = length if under_ulysses(model.config) else None
    if probes.transform is None:
        probes.transform = find_transform(model, forward, rows, device, probe_length or 4)
        label_head(model, probes)
    if not (form := packing_form(marked)):
        return inputs, probes.transform
    form += (attention_of(model.config),)
    if form not in probes.leaks:
        probes.leaks[form] = find_leak(model, forward, rows, device, marked, probe_length)
    targets.starts = find_starts(marked | {"labels": targets.labels})
    if targets.starts is not None:
        if probe_length and targets.bound.get("sequence_group") is not None and not targets.has_own_boundaries():
            raise ValueError(
                "Under Ulysses a rank sees only its own part of a packed row, and cannot number the sequences; bind "
                "segment_ids, numbered alike on all ranks, beside sequence_group."
            )
        packed = kept_apart(inputs, targets.starts, device, model.config)
        if probes.leaks[form] is not None:
            raise ValueError(
                f"{type(model).__name__} cannot keep these packed sequences apart: {probes.leaks[form]}. Give each "
                "sequence a padded row of its own, or mark them as this family needs, with seq_idx or a 4-D mask."
            )
        _check_whole_row(marked, packed, targets)
        inputs = packed
    return inputs, probes.transform


def _check_whole_row(given: Inputs, packed: Inputs, targets: Targets) -> None:
    """Refuse to give FlashAttention the boundaries of what looks like one rank's part of a longer row."""
    added_bounds = "cu_seq_lens_q" in packed and packing_form(given) == ("position_ids",)
    several_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if not (added_bounds and several_ranks) or targets.needs_shift:
        return
    positions = given["position_ids"]
    if (positions[:, 0] > positions.min()).any():
        raise ValueError(
            "position_ids start a row inside a sequence, as when ranks split a row, and of such libraries attach knows "
            "only DeepSpeed's Ulysses. If the row is whole, pass cu_seq_lens_q too; if not, use the model's logits."
        )


def label_head(model: Any, probes: ProbeResults | None) -> None:
    """Note on the head how the model changes its logits, so that the bare head is refused. None removes the note."""
    head = model.get_output_embeddings()
    for module in head.modules():
        vars(module).pop(LOGIT_CHANGE, None)
    if probes is None:
        return
    transform = probes.transform or probes.early_transform
    if transform is None:
        change = ", ".join(logit_settings(model.config))
    else:
        change = "" if transform == Transform() else str(transform)
    if change:
        vars(head)[LOGIT_CHANGE] = change


@torch.compiler.disable
def _check_logits(call: HeadCall, transform: Transform) -> None:
    if not transform.explains(call.given, call.logits):
        changed = Transform.fit(call.given, call.logits)
        raise Unreproducible(
            f"a hook or a setting has changed its {transform} to {changed} since the first call; call attach(model) "
            "again"
        )


def _run_traced(model: Any, inputs: Inputs, targets: Targets, head_fn: Callable[..., Any]) -> tuple[Any, Any]:
    """The result of `head_fn` and the model's output, under fullgraph=True or in a CUDA graph.

    No value can be read there. What the usual call refuses by reading one makes every result NaN.
    """
    head, form = model.get_output_embeddings(), packing_form(inputs)
    if form not in ((), ("position_ids",)) or (targets.needs_shift and targets.bound.get("cu_seqlens") is not None):
        raise untraceable("a batch that is packed by more than 2-D position_ids", "Pass only those, or pad the batch")
    if torch.compiler.is_dynamo_compiling() and not DYNAMO_SWAPS_FORWARD:
        raise untraceable("an attached model with this torch", "Upgrade to torch 2.13, or compile without fullgraph")
    scale, softcap, vocab_size, problem = _probed(model, bool(form))
    if problem:
        raise untraceable(problem)
    if has_backward_hooks(head):
        raise untraceable("a head with a backward hook", "Remove the hook")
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
    (hidden,), transform = seen, Transform(scale, softcap, vocab_size)
    bad = bad | ~transform.matches(known_logits(head.weight.shape[0], hidden), output["logits"]).all()
    hidden = hidden + torch.where(bad, torch.nan, 0.0).to(hidden)
    return targets.score(head_fn, hidden, transform.onto(read_module(head))), output


def _packed(inputs: Inputs, labels: Tensor) -> tuple[Inputs, Tensor | None, Any]:
    """With a padding mask or a cache, transformers lets packed sequences attend to each other, so there may be none."""
    positions, mask = inputs["position_ids"].expand(labels.shape), inputs.get("attention_mask")
    if mask is not None or has_cache(inputs):
        live = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask[:, -labels.shape[1] :].bool()
        return inputs, None, restarts_of(positions, live, to_zero=False).any()
    starts = restarts_of(positions, torch.ones_like(positions, dtype=torch.bool), to_zero=False)
    starts[:, 0] = True
    return inputs | {"use_cache": False}, starts, False


@torch.compiler.assume_constant_result
def _probed(model: Any, packed: bool) -> tuple[float, float | None, int | None, str]:
    """The fields of the model's `Transform`, and what cannot be traced. Dynamo runs this once, on the real model."""
    attachment, head = vars(model)["_fused_head"], model.get_output_embeddings()
    probes, device = attachment.probes, model.get_input_embeddings().weight.device
    attention = attention_of(model.config)
    if "forward" in vars(head) or is_patched(head.forward):
        return 1.0, None, None, "a head that is wrapped, offloaded or patched"
    if any(hasattr(module, "unshard") or hasattr(module, "_fsdp_wrapped_module") for module in model.modules()):
        return 1.0, None, None, "a model under FSDP"
    if under_ulysses(model.config):
        return 1.0, None, None, "a model under Ulysses"
    if packed and "flash" in attention:
        return 1.0, None, None, "position_ids with FlashAttention, which needs their boundaries on the CPU,"
    transform = probes.transform = probes.transform or find_transform(model, attachment.forward, 1, device)
    form = ("position_ids", attention)
    if packed and form not in probes.leaks:
        like = {"position_ids": torch.zeros(1, 1, dtype=torch.long, device=device)}
        probes.leaks[form] = find_leak(model, attachment.forward, 1, device, like)
    if packed and probes.leaks[form] is not None:
        return 1.0, None, None, "position_ids on this model, which cannot keep packed sequences apart,"
    return transform.logit_scale, transform.softcap, transform.vocab_size, ""
