"""Reading Megatron's output layer as a `Head`, and refusing one that does more than its matmul."""

from typing import Any

from torch import Tensor

from ... import Head
from ..frameworks import find_hook


def head_of(layer: Any, weight: Any, bias: Tensor | None, config: Any) -> Head:
    _check_options(layer, config)
    if hasattr(weight, "__fsdp_param__") or hasattr(weight, "device_mesh"):
        raise ValueError(
            "The output layer's weight is sharded by FSDP, and whole only inside that layer; use Megatron's DDP with "
            "the distributed optimizer."
        )
    if layer.gradient_accumulation_fusion and hasattr(weight, "main_grad"):
        if not hasattr(weight, "grad_added_to_main_grad"):
            raise ValueError(
                "gradient_accumulation_fusion is on, and the output layer's main_grad is not that of Megatron's DDP, "
                "so no gradient would reach it; wrap the model in that DDP, or turn the fusion off."
            )
        # Once a fused layer has added to main_grad, DDP drops `.grad` unless this is set.
        weight.zero_out_wgrad = True
    ranks = 1 if layer.tp_group is None else layer.tp_group.size()
    return Head(weight, bias=bias, group=layer.tp_group if ranks > 1 else None)


def gathered(layer: Any, hidden: Tensor) -> Tensor:
    """Every rank gets the whole dX from our head, so the backward pass has only to split it."""
    if not layer.sequence_parallel:
        return hidden
    gather = find_hook("megatron.core.tensor_parallel", "gather_from_sequence_parallel_region")
    return gather(hidden, tensor_parallel_output_grad=False, group=layer.tp_group)


def _check_options(layer: Any, config: Any) -> None:
    if config.defer_embedding_wgrad_compute:
        raise ValueError(
            "defer_embedding_wgrad_compute keeps the gradient of the logits, and none is formed; turn it off."
        )
    if config.batch_invariant_mode:
        raise ValueError("batch_invariant_mode needs Megatron's own kernels in the head; turn it off.")
    if getattr(layer, "gtp_remat_size", 1) > 1:
        raise ValueError(
            "gtp_weight_remat_size shards the output layer's weight, which is whole only inside that layer; set it "
            "to 1."
        )
    if layer.disable_grad_reduce:
        raise ValueError(
            "The output layer has disable_grad_reduce, but every rank would get the whole gradient of the hidden "
            "states; turn it off."
        )


def check_own_loss(compute_loss: Any) -> None:
    compute_loss = without_ours(compute_loss)
    base = find_hook("megatron.core.models.common.language_module.language_module", "LanguageModule")
    if getattr(compute_loss, "__func__", None) is base.compute_language_model_loss:
        # Before megatron-core 0.21, that method chooses the kernel itself.
        kernel = getattr(compute_loss.__self__, "vocab_parallel_cross_entropy", compute_loss)
        if getattr(kernel, "func", kernel).__module__.startswith("megatron."):
            return
    raise ValueError(
        "The model has a compute_language_model_loss or a vocab_parallel_cross_entropy of its own, which needs the "
        "logits; write that loss as a head_fn of output_processor."
    )


def is_ours(method: Any) -> bool:
    """Whether `accelerate_model` has put it in place of the method that it holds as `replaced`."""
    return type(method).__module__.startswith(__package__)


def without_ours(method: Any) -> Any:
    return method.replaced if is_ours(method) else method
