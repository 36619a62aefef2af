"""One call of a model with `head_fn` where no value can be read: under fullgraph=True, or in a CUDA graph.

What the usual call refuses by reading a value makes the hidden states NaN here, and so every result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...inputs.model_inputs import packing_form, restarts_of
from ...inputs.modules import read_module
from ...utils.tracing import untraceable
from .head_module import is_patched
from .logits import Transform, known_logits
from .packing import Inputs
from .probing import find_leak, find_transform
from .targets import Targets

# Earlier releases of Dynamo cannot replace a module's forward and put it back.
DYNAMO_SWAPS_FORWARD = torch.__version__ >= "2.13"


def run_traced(model: Any, inputs: Inputs, targets: Targets, head_fn: Callable[..., Any]) -> tuple[Any, Any]:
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
    findings, device = attachment.findings, model.get_input_embeddings().weight.device
    if "forward" in vars(head) or is_patched(head.forward) or hasattr(head, "modules_to_save"):
        return 1.0, None, "a head that is wrapped, offloaded or patched"
    if any(hasattr(each, "unshard") or hasattr(each, "_fsdp_wrapped_module") for each in model.modules()):
        return 1.0, None, "a model under FSDP"
    attention = model.config.get_text_config()._attn_implementation
    if packed and "flash" in str(attention):
        return 1.0, None, "position_ids with FlashAttention, which needs their boundaries on the CPU,"
    findings.transform = findings.transform or find_transform(model, attachment.forward, 1, device)
    form, like = ("position_ids", attention), {"position_ids": torch.zeros(1, 1, dtype=torch.long, device=device)}
    if packed and form not in findings.leaks:
        findings.leaks[form] = find_leak(model, attachment.forward, 1, device, like)
    leaks = packed and findings.leaks[form] is not None
    return (
        findings.transform.logit_scale,
        findings.transform.softcap,
        "position_ids on this model, which cannot keep packed sequences apart," * leaks,
    )
