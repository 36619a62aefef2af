"""Short forward passes that show how a model treats its logits and its packed sequences."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...inputs.model_inputs import block_masks, positions_of, segments_of
from .head_module import evaluating
from .interception import HeadCall
from .logits import Transform, Unreproducible
from .packing import Inputs, kept_apart, varlen_arguments


def check_early(model: Any) -> None:
    """Refuse now what the first call would refuse, if the model can run already.

    With several ranks it never runs: the model may be sharded, or loaded on some ranks only.
    """
    if (dist.is_available() and dist.is_initialized()) or any(each.is_meta for each in model.parameters()):
        return
    try:
        find_transform(model, model.forward, 1, model.get_input_embeddings().weight.device)
    except Unreproducible:
        raise
    except Exception:
        # Such as FlashAttention on the CPU or in float32. A real fault shows again in the first call.
        return


@torch.compiler.disable
def find_transform(model: Any, forward: Callable[..., Any], rows: int, device: torch.device) -> Transform:
    call = trial(model, forward, torch.arange(4, device=device).repeat(rows, 1))
    return Transform.fit(call.given, call.logits)


@torch.compiler.disable
def find_leak(model: Any, forward: Callable[..., Any], rows: int, device: torch.device, like: Inputs) -> str | None:
    """Why the model cannot keep sequences apart that are packed as in the call `like`, or None if it can."""
    starts = (torch.arange(12) % 4 == 0).repeat(rows, 1)
    inputs = kept_apart(_packed_like(like, starts, device), starts, device, model.config)
    one, other = [3, 4, 5, 5], [7, 6, 7, 3]

    def between(before: list[int], after: list[int]) -> Tensor:
        ids = torch.tensor([*before, 4, 5, 6, 7, *after], device=device).repeat(rows, 1)
        return trial(model, forward, ids, **inputs).result[:, 4:8]

    def change(found: Tensor) -> float:
        return float(((found - first).float().norm(dim=-1) / first.float().norm(dim=-1)).max())

    try:
        # Swapping a sequence's neighbours keeps the batch's tokens, and so its rounding, even under FP8.
        first, again, swapped = between(one, other), between(one, other), between(other, one)
        # A swap does not show a mask that is misread, so that both neighbours are seen.
        replaced = between(other, other) if block_masks(like) else first
    except Exception as error:
        # Only a call that is really packed is refused.
        return f"it fails on a small packed batch ({error})"
    autocast = torch.is_autocast_enabled(first.device.type)
    loose = torch.finfo(torch.get_autocast_dtype(first.device.type) if autocast else first.dtype).eps ** 0.5
    # The rounding of an expert's matmul may depend on the order of its tokens.
    rounding = loose if any("expert" in name for name, _ in model.named_modules()) else 0
    if change(swapped) > 4 * change(again) + rounding or change(replaced) > 4 * change(again) + loose:
        return "its attention mask, or a recurrent or convolutional layer, carries one sequence into the next"
    return None


def _packed_like(like: Inputs, starts: Tensor, device: torch.device) -> Inputs:
    inputs: Inputs = {}
    segments = segments_of(starts).to(device)
    if like.get("position_ids") is not None:
        inputs["position_ids"] = positions_of(starts).to(device).repeat(*like["position_ids"].shape[:-2], 1, 1)
    if like.get("cu_seq_lens_q") is not None:
        inputs |= varlen_arguments(starts, device)
    if like.get("seq_idx") is not None:
        inputs["seq_idx"] = segments.int()
    if masks := block_masks(like):
        mask = _mask_like(masks[0], (segments[:, None, :, None] == segments[:, None, None, :]).tril())
        by_layer = isinstance(like["attention_mask"], Mapping)
        inputs["attention_mask"] = dict.fromkeys(like["attention_mask"], mask) if by_layer else mask
    return inputs


def _mask_like(like: Any, visible: Tensor) -> Any:
    if not isinstance(like, Tensor):
        from torch.nn.attention.flex_attention import create_block_mask

        rows, _, length, _ = visible.shape
        return create_block_mask(lambda b, _, q, k: visible[b, 0, q, k], rows, 1, length, length, visible.device)
    if like.is_floating_point():
        return torch.zeros_like(visible, dtype=like.dtype).masked_fill(~visible, torch.finfo(like.dtype).min)
    return visible.to(like.dtype)


def trial(model: Any, forward: Callable[..., Any], ids: Tensor, **inputs: Any) -> HeadCall:
    """A forward pass that leaves no trace. Its result is the head's input."""
    try:
        with torch.no_grad(), evaluating(model):
            call = HeadCall(model, lambda hidden, _: hidden, thorough=True).run(
                forward, input_ids=ids, **inputs | {"use_cache": False}
            )
    finally:
        # Autocast would reuse the weights that it has cast here, which have no gradient.
        torch.clear_autocast_cache()
    if call.result.shape[:-1] != ids.shape:
        raise Unreproducible(f"its head takes {tuple(call.result.shape)} for input_ids of {tuple(ids.shape)}")
    return call
