"""One call of a model with `head_fn`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ... import Head
from ...inputs.model_inputs import find_starts, packing_form, read_labels, read_tokens
from ...utils.tracing import has_fixed_shapes
from .interception import HeadCall
from .logits import Transform, Unreproducible
from .packing import Inputs, kept_apart
from .probing import find_leak, find_transform
from .targets import Targets
from .traced import run_traced
from .watching import Watched


@dataclass
class Findings:
    """What the probes have shown. When one runs depends on no tensor's values, so that sharded ranks stay in step."""

    transform: Transform | None = None
    leaks: dict[tuple[Any, ...], str | None] = field(default_factory=dict)


def run_head_fn(
    model: Any, forward: Callable[..., Any], findings: Findings, /, *args: Any, head_fn: Any, **kwargs: Any
) -> tuple[Any, Any]:
    inputs, targets = _by_name(model, args, head_fn, kwargs)
    if has_fixed_shapes(targets.labels):
        result, output = run_traced(model, inputs, targets, head_fn)
    else:
        inputs, transform = _prepared(model, forward, findings, inputs, targets)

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
    model: Any, forward: Callable[..., Any], findings: Findings, inputs: Inputs, targets: Targets
) -> tuple[Inputs, Transform]:
    """The arguments in a form that keeps packed sequences apart, and the model's scale and cap."""
    tokens, labels = read_tokens(inputs), targets.labels
    marked = inputs | targets.input_bounds()
    if findings.transform is None:
        findings.transform = find_transform(model, forward, len(tokens), tokens.device)
    if not (form := packing_form(marked)):
        return inputs, findings.transform
    form += (model.config.get_text_config()._attn_implementation,)
    if form not in findings.leaks:
        findings.leaks[form] = find_leak(model, forward, len(tokens), tokens.device, marked)
    targets.starts = find_starts(marked | {"labels": labels})
    if targets.starts is not None:
        inputs = kept_apart(inputs, targets.starts, tokens.device, model.config)
        if findings.leaks[form] is not None:
            raise ValueError(
                f"{type(model).__name__} cannot keep these packed sequences apart: {findings.leaks[form]}. Give each "
                "sequence a padded row of its own, or mark them as this family needs, with seq_idx or a 4-D mask."
            )
    return inputs, findings.transform


@torch.compiler.disable
def _check_logits(call: HeadCall, transform: Transform) -> None:
    if not transform.explains(call.given, call.logits):
        found = Transform.fit(call.given, call.logits)
        raise Unreproducible(
            f"a hook or a setting has changed its {transform} to {found} since the first call; call attach(model) again"
        )
