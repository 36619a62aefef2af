"""Our head in verl's FSDP and Megatron engines. Each takes verl's path for full logits, up to the head."""

from collections.abc import Callable
from copy import copy
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from ... import Head
from ...lazy import run_on_logits
from ..frameworks import find_hook, missing_hook
from ..megatron import accelerate_model
from ..transformers import attach
from ..transformers.attachment import attachment_of
from ..transformers.calling import call_head
from .losses import Loss
from .scoring import ENGINE_OPTIONS, MicroBatch, setting

Outputs = dict[str, Tensor]
# Set on an engine that uses our head, or on its Megatron model.
MARK = "_fused_head_verl"
TOO_LATE = "This engine was built before fused_head's enable(); call that first."


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes verl's own function, and then that function's arguments."""
    if not hasattr(owner, name):
        raise missing_hook("verl", f"{owner.__name__}.{name}")
    stock = getattr(owner, name)
    setattr(owner, name, wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs)))


def _unfused(micro_batch: Any) -> Any:
    return find_hook("verl.utils.tensordict_utils", "assign_non_tensor")(micro_batch.copy(), use_fused_kernels=False)


def _patch_fsdp(module: Any) -> None:
    _wrap(module.FSDPEngineWithLMHead, "_build_module", _build_module)
    _wrap(module.FSDPEngineWithLMHead, "forward_step", _forward_step)
    _wrap(module.FSDPEngineWithLMHead, "prepare_model_inputs", _prepare_model_inputs)
    _wrap(module.FSDPEngineWithLMHead, "prepare_model_outputs", _prepare_model_outputs)


def _wants_our_head(engine: Any) -> bool:
    return engine.model_config.use_fused_kernels and engine.model_config.model_type == "language_model"


def _build_module(stock: Callable[..., Any], engine: Any) -> Any:
    if not _wants_our_head(engine):
        return stock(engine)
    # verl's fused forward would replace the model's own, which knows its logit scale and soft cap.
    config, engine.model_config = engine.model_config, copy(engine.model_config)
    vars(engine.model_config)["use_fused_kernels"] = False
    try:
        model = attach(stock(engine))
    finally:
        engine.model_config = config
    attachment_of(model).routes["verl_head_fn"] = _call_model
    setattr(engine, MARK, True)
    return model


def _forward_step(
    stock: Callable[..., Any], engine: Any, micro_batch: Any, loss_function: Any, forward_only: bool
) -> Any:
    # VeOmni's engine inherits this method, and has a head of its own.
    if not hasattr(engine, MARK) and _wants_our_head(engine) and engine.engine_config.strategy.startswith("fsdp"):
        raise RuntimeError(TOO_LATE)
    engine._fused_head_loss_function = loss_function
    if _uses_our_head(engine, micro_batch):
        loss_function = Loss(loss_function).for_verl()
    return stock(engine, micro_batch, loss_function, forward_only)


def _uses_our_head(engine: Any, micro_batch: Any) -> bool:
    return hasattr(engine, MARK) and setting(micro_batch, "use_fused_kernels", True)


def _prepare_model_inputs(stock: Callable[..., Any], engine: Any, micro_batch: Any) -> Any:
    if not _uses_our_head(engine, micro_batch):
        return stock(engine, micro_batch)
    inputs, output_args = stock(engine, _unfused(micro_batch))
    tokens = MicroBatch(micro_batch, getattr(engine, "_fused_head_loss_function", None))
    if setting(micro_batch, "use_remove_padding", True):
        positions = torch.nn.functional.pad(tokens.positions, (0, output_args["pad_size"]), value=-1)[None]
        if engine.use_ulysses_sp:
            positions = find_hook("verl.utils.ulysses", "slice_input_tensor")(positions, dim=1, padding=False)
        output_args["to_packed"] = lambda values: engine._gather_and_unpad_packed(values[0], output_args["pad_size"])
    else:
        real = inputs["attention_mask"].bool()
        positions = torch.full_like(real, -1, dtype=torch.long).masked_scatter(real, tokens.positions)
        output_args["to_packed"] = lambda values: values[real]
    return inputs | {"verl_head_fn": partial(tokens.score, positions=positions)}, output_args


def _call_model(model: Any, /, *, verl_head_fn: Callable[[Tensor, Head], Outputs], **inputs: Any) -> Outputs:
    """As a call with `head_fn`, but the inputs stay as they are: verl packs and splits them for its own attention."""
    return call_head(model, inputs, verl_head_fn)[0]


def _prepare_model_outputs(
    stock: Callable[..., Any], engine: Any, output: Any, output_args: Any, micro_batch: Any, logits_processor_func: Any
) -> Outputs:
    if "to_packed" not in output_args:
        return stock(engine, output, output_args, micro_batch, logits_processor_func)
    to_packed, offsets = output_args["to_packed"], micro_batch["input_ids"].offsets()
    return {name: torch.nested.nested_tensor_from_jagged(to_packed(values), offsets) for name, values in output.items()}


def _patch_megatron(module: Any) -> None:
    _wrap(module.MegatronEngineWithLMHead, "_maybe_enable_fused_kernels", _mark_megatron_models)
    _wrap(module.MegatronEngineWithLMHead, "forward_step", _megatron_step)
    _wrap(module.MegatronEngineWithLMHead, "postprocess_micro_batch_func", _megatron_loss)
    _wrap(find_hook("verl.models.mcore", "registry"), "gptmodel_forward_model_engine", _megatron_forward)


def _language_model(model: Any) -> Any:
    model = find_hook("verl.utils.megatron_utils", "unwrap_model")(model)
    return getattr(model, "language_model", model)


def _mark_megatron_models(stock: Callable[..., Any], engine: Any) -> None:
    # For a value model verl warns, and uses its own head.
    if not engine.engine_config.use_fused_kernels or engine.is_value_model:
        return stock(engine)
    models = [accelerate_model(_language_model(chunk), engine_options=ENGINE_OPTIONS) for chunk in engine.module]
    engine.engine_config.use_fused_kernels = False
    for marked in (engine, *models):
        setattr(marked, MARK, True)


def _megatron_step(stock: Callable[..., Any], engine: Any, batch_iter: Any, *args: Any, **kwargs: Any) -> Any:
    if engine.engine_config.use_fused_kernels:
        raise RuntimeError(TOO_LATE)
    return stock(engine, map(_unfused, batch_iter) if hasattr(engine, MARK) else batch_iter, *args, **kwargs)


def _megatron_loss(stock: Callable[..., Any], engine: Any, *args: Any, loss_function: Any, **kwargs: Any) -> Any:
    loss_function = Loss(loss_function).for_verl() if hasattr(engine, MARK) else loss_function
    return stock(engine, *args, loss_function=loss_function, **kwargs)


def _megatron_forward(stock: Callable[..., Any], model: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
    language_model = _language_model(model)
    if not hasattr(language_model, MARK) or not language_model.post_process:
        return stock(model, input_ids, *args, **kwargs)
    on_logits = kwargs["logits_processor"]
    tokens = MicroBatch(on_logits.keywords["batch"], on_logits.keywords["logits_processor_func"])

    def score(logits: Tensor, counts: Tensor, **arguments: Any) -> Outputs:
        outputs, record = run_on_logits(logits, partial(tokens.score, positions=counts - 1))
        return on_logits(logits, **arguments) if record is None else outputs

    # verl lays these out as it does the hidden states. It pads with 0, so they count from 1.
    counts = torch.nested.nested_tensor_from_jagged(tokens.positions + 1, input_ids.offsets())
    kwargs["logits_processor"] = score
    kwargs["logits_processor_args"] = kwargs["logits_processor_args"] | {"counts": counts}
    return stock(model, input_ids, *args, **kwargs)


PATCHES = {
    "verl.workers.engine.fsdp.transformer_impl": _patch_fsdp,
    "verl.workers.engine.megatron.transformer_impl": _patch_megatron,
}
