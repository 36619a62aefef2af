"""One call of a model with `head_fn`."""

from collections.abc import Callable, Mapping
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
from ...inputs.modules import check_fusable, has_backward_hooks, is_freed_after_forward, is_zero3
from ...lazy import ModelCall, run_on_logits
from ...utils.checks import check_tensor
from ...utils.tracing import has_fixed_shapes, once_for_graph, untraceable
from .attachment import ATTRIBUTE, Inputs, by_name, calling, head_of, label
from .packing import attention_of, has_cache, mixes_by_positions, under_ulysses, with_sequences_apart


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
        self.is_bad: Tensor | None = None  # in a graph, whether the batch would have been refused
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
        if self.is_bad is not None:
            hidden = hidden + torch.where(self.is_bad, torch.nan, 0.0).to(hidden)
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
        given = [
            (name, self.bound.get(name)) for name in ("advantages", "rollout_weights", "token_weights", "temperature")
        ]
        if isinstance(extras := self.bound.get("extras"), Mapping):
            given += [(f'extras["{name}"]', values) for name, values in extras.items()]
        positions = self.labels[:, int(self.needs_shift) :].numel()
        vectors = [(name, values) for name, values in given if isinstance(values, Tensor) and values.dim() > 0]
        return [(name, len(values)) for name, values in vectors if len(values) == values.numel() < positions]


def call_with_head_fn(model: Any, /, *args: Any, head_fn: Any, **kwargs: Any) -> tuple[Any, Any]:
    function = head_fn.function if isinstance(head_fn, Watched) else head_fn
    if not callable(function):
        raise TypeError("head_fn must be a function, such as token_stats or partial(loss_fn, advantages=advantages).")
    inputs = by_name(model, args, kwargs)
    targets = Targets(inputs, function)
    inputs = {name: value for name, value in inputs.items() if name not in ("labels", "shift_labels")}
    inputs = (_prepared_when_traced if has_fixed_shapes(targets.labels) else _prepared)(model, inputs, targets)
    result, output = call_head(model, inputs, partial(targets.score, head_fn))
    if isinstance(head_fn, Watched):
        head_fn.result = result
    rest = {name: value for name, value in output.items() if name != "logits"}
    returns_dict = model.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
    return result, type(output)(**rest) if returns_dict else tuple(rest.values())


def call_head(model: Any, inputs: Inputs, score: Callable[[Tensor, Head], Any]) -> tuple[Any, Any]:
    """`score(hidden, head)`, for the hidden states and the head that give the model's logits, and its output."""
    attachment, is_traced = vars(model)[ATTRIBUTE], has_fixed_shapes(None)
    if any(has_backward_hooks(module) for module in head_of(model).modules()):
        raise _refusal(model, "its head has a backward hook, and no gradient of the logits is formed", "Remove it")
    call = ModelCall(is_for_head_fn=True, frees_weight=not is_traced and _frees_weight_early(model))
    with calling(model, call):
        output = attachment.forward(**inputs | {"return_dict": True})
    result, record = (run_on_logits if is_traced else _run_outside_the_graph)(output["logits"], score)
    if record is None:
        raise _why_not(model, call)
    if not is_traced:
        _note_logit_change(model, record)
    return result, output


_run_outside_the_graph = torch.compiler.disable(run_on_logits)


@torch.compiler.disable
def _frees_weight_early(model: Any) -> bool:
    """Whether the head's weight is freed before the model's own forward ends."""
    head = head_of(model)
    if not any(map(is_freed_after_forward, head.modules())):
        return False
    units = [module for module in model.modules() if _is_fsdp_unit(module) and module is not model]
    inside = set(head.modules())
    return any(map(is_zero3, head.parameters())) or any(inside.intersection(unit.modules()) for unit in units)


def _is_fsdp_unit(module: Any) -> bool:
    return hasattr(type(module), "unshard") or "_fsdp_wrapped_module" in module._modules


def _why_not(model: Any, call: ModelCall) -> ValueError:
    if not call.head_calls:
        return _refusal(
            model, "its forward does not call get_output_embeddings()", "Undo any patch that goes round the head"
        )
    try:
        check_fusable(head_of(model))
    except TypeError as error:
        return ValueError(f"attach cannot reproduce the logits of {type(model).__name__}: {error}")
    if not call.head_calls[-1].is_lazy:
        return _refusal(model, "the forward of its head is no linear map", "Undo what has patched it")
    reason = f"it applies {call.head_calls[-1].operation} to its head's output, beyond a scale, a soft cap and a bias"
    return _refusal(model, reason, "Remove the hook, adapter or wrapper that does so")


def _refusal(model: Any, reason: str, remedy: str) -> ValueError:
    return ValueError(
        f"attach cannot reproduce the logits of {type(model).__name__}: {reason}. {remedy}, or use accelerate_model, "
        "and take the loss from the model's logits."
    )


@torch.compiler.disable
def _note_logit_change(model: Any, record: Any) -> None:
    attachment = vars(model)[ATTRIBUTE]
    attachment.logit_change = ", ".join(f"{name}={value}" for name, value in record.changes().items())
    label(head_of(model), attachment.logit_change)


@torch.compiler.disable
def _prepared(model: Any, inputs: Inputs, targets: Targets) -> Inputs:
    """The arguments in a form that keeps packed sequences apart."""
    marked = inputs | targets.input_bounds()
    if not packing_form(marked):
        return inputs
    targets.starts = find_starts(marked | {"labels": targets.labels})
    lacks_numbers = targets.bound.get("sequence_group") is not None and not targets.has_own_boundaries()
    if targets.starts is not None and lacks_numbers and under_ulysses(model.config):
        raise ValueError(
            "Under Ulysses a rank sees only its own part of a packed row, and cannot number the sequences; bind "
            "segment_ids, numbered alike on all ranks, beside sequence_group."
        )
    packed = with_sequences_apart(model, vars(model)[ATTRIBUTE].forward, inputs, marked, targets.starts)
    _check_whole_row(marked, packed, targets)
    return packed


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


def _prepared_when_traced(model: Any, inputs: Inputs, targets: Targets) -> Inputs:
    """No value can be read under fullgraph=True or in a CUDA graph. What a read would refuse makes every result NaN."""
    form = packing_form(inputs)
    if form not in ((), ("position_ids",)) or (targets.needs_shift and targets.bound.get("cu_seqlens") is not None):
        raise untraceable("a batch that is packed by more than 2-D position_ids", "Pass only those, or pad the batch")
    if problem := once_for_graph(_untraceable_part, model) or (form and once_for_graph(_untraceable_packing, model)):
        raise untraceable(problem)
    if not form:
        return inputs
    positions, mask = inputs["position_ids"].expand(targets.labels.shape), inputs.get("attention_mask")
    live = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask[:, -positions.shape[1] :].bool()
    starts = restarts_of(positions, live, to_zero=False)
    if mask is not None or has_cache(inputs):
        # transformers would then let packed sequences attend to each other, so there may be none.
        targets.is_bad = starts.any()
        return inputs
    starts[:, 0] = True
    targets.starts = starts
    return inputs | {"use_cache": False}


def _untraceable_part(model: Any) -> str:
    if any(map(_is_fsdp_unit, model.modules())):
        return "a model under FSDP"
    return "a model under Ulysses" if under_ulysses(model.config) else ""


def _untraceable_packing(model: Any) -> str:
    if "flash" in attention_of(model.config):
        return "position_ids with FlashAttention, which needs their boundaries on the CPU,"
    return "position_ids on this model, which cannot keep packed sequences apart," if mixes_by_positions(model) else ""
