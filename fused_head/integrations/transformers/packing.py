"""Keeping packed sequences apart in a model's forward, and checking that the model does so."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...engine import autocast_dtype
from ...inputs.model_inputs import block_masks, packing_form, padding_mask, positions_of, read_tokens, segments_of
from ...lazy import ModelCall
from .attachment import ATTRIBUTE, Inputs, calling, head_of

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
# A sequence that changes by less than this with its neighbours has only been rounded differently in float32.
LEAST_LEAK = 1e-5


def has_cache(inputs: Inputs) -> bool:
    named = any(inputs.get(name) is not None for name in CACHE_NAMES)
    return named or bool(inputs.get("use_cache")) or any(hasattr(value, "get_seq_length") for value in inputs.values())


def attention_of(config: Any) -> str:
    return str(config.get_text_config()._attn_implementation)


def under_ulysses(config: Any) -> bool:
    """Whether DeepSpeed's Ulysses has replaced the attention, so that a call has only this rank's part of each row."""
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    return getattr(functions.get(attention_of(config)), "__module__", "").startswith("deepspeed.")


def with_sequences_apart(
    model: Any, forward: Callable[..., Any], inputs: Inputs, marked: Inputs, starts: Tensor | None
) -> Inputs:
    """`inputs`, in a form that keeps apart the sequences at `starts`. `marked` has whatever marks those."""
    tokens, leaks = read_tokens(inputs), vars(model)[ATTRIBUTE].leaks
    form = (*packing_form(marked), attention_of(model.config))
    # The ranks of a sharded model must all try it, whether or not their own batch is packed.
    if form not in leaks and (starts is not None or (dist.is_available() and dist.is_initialized())):
        # Ulysses may be set to a fixed length, and a short row would switch BigBird's attention for good.
        keeps_length = under_ulysses(model.config) or hasattr(model.base_model, "set_attention_type")
        length = tokens.shape[1] if keeps_length else None
        leaks[form] = find_leak(model, forward, len(tokens), tokens.device, marked, length)
    if starts is None:
        return inputs
    packed = kept_apart(inputs, starts, tokens.device, model.config)
    if leaks[form] is not None:
        raise ValueError(
            f"{type(model).__name__} cannot keep these packed sequences apart: {leaks[form]}. Give each sequence a "
            "padded row of its own, or mark them as this family needs, with seq_idx or a 4-D mask."
        )
    return packed


def mixes_by_positions(model: Any) -> bool:
    """Whether the model mixes sequences that 2-D `position_ids` pack."""
    attachment, form = vars(model)[ATTRIBUTE], ("position_ids", attention_of(model.config))
    if form not in attachment.leaks:
        device = model.get_input_embeddings().weight.device
        like = {"position_ids": torch.zeros(1, 1, dtype=torch.long, device=device)}
        attachment.leaks[form] = find_leak(model, attachment.forward, 1, device, like)
    return attachment.leaks[form] is not None


def kept_apart(inputs: Inputs, starts: Tensor, device: torch.device, config: Any) -> Inputs:
    """The same call, in the form in which transformers stops attention at the boundaries."""
    if has_cache(inputs):
        raise ValueError(
            "With a cache, transformers lets packed sequences attend to each other; leave out use_cache and cache (or "
            "past_key_values), and use no prefix tuning, or pad the batch."
        )
    flash, ulysses = "flash" in attention_of(config), under_ulysses(config)
    if ulysses and not (flash and len(starts) == 1 and packing_form(inputs) == ("position_ids",)):
        raise ValueError(
            "DeepSpeed's Ulysses keeps packed sequences apart only with FlashAttention, in one row that position_ids "
            "alone mark; pack the batch so, or give each sequence a row of its own."
        )
    inputs = inputs | {"use_cache": False}
    if block_masks(inputs):
        return inputs
    if not padding_mask(inputs, starts.shape).all():
        raise ValueError(
            "With a 2-D attention_mask, transformers lets packed sequences attend to each other; leave it out, and "
            "give the padding positions of its own and labels of -100."
        )
    positions, counted = inputs.get("position_ids"), positions_of(starts).to(device)
    if positions is None and any(name.endswith("grid_thw") and grid is not None for name, grid in inputs.items()):
        raise ValueError("A packed batch with images needs position_ids; pass each sequence's own, on three axes.")
    if positions is not None and positions.dim() == 3 and len(positions) == 3:
        # A vision-language model builds its mask from a fourth axis, in front, that counts the text.
        positions = torch.cat([counted[None].to(positions), positions.expand(-1, *starts.shape)])
    inputs |= {"attention_mask": None, "position_ids": counted if positions is None else positions}
    # Ulysses finds the boundaries of the whole row, from every rank's positions.
    if not flash or ulysses:
        return inputs
    text = (inputs["position_ids"][0] if inputs["position_ids"].dim() == 3 else inputs["position_ids"]).cpu()
    # FlashAttention reads the positions only of a single row, and only where they all start alike.
    if len(starts) > 1 or not torch.equal(text == text.min(), starts):
        inputs |= varlen_arguments(starts, device)
    return inputs


def varlen_arguments(starts: Tensor, device: torch.device) -> Inputs:
    bounds = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])])
    longest, bounds = int(bounds.diff().max()), bounds.to(device, torch.int32)
    return dict(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=longest, max_length_k=longest)


@torch.compiler.disable
def find_leak(
    model: Any, forward: Callable[..., Any], rows: int, device: torch.device, like: Inputs, length: int | None = None
) -> str | None:
    """Why the model cannot keep sequences apart that are packed as in the call `like`, or None if it can.

    Each row of `length` tokens has three sequences, and the middle one must not change with the other two.
    """
    length = length or 3 * _probe_sequence_length(model.config, like)
    side = length // 3
    places = torch.arange(length)
    starts = torch.isin(places, torch.tensor([0, side, length - side])).repeat(rows, 1)
    left, middle, right = torch.tensor([[3, 4, 5, 5], [4, 5, 6, 7], [7, 6, 7, 3]])[:, places % 4]

    def between(before: Tensor, after: Tensor) -> Tensor:
        ids = torch.cat([before[:side], middle[: length - 2 * side], after[:side]]).to(device).repeat(rows, 1)
        return _input_of_head(model, forward, inputs | {"input_ids": ids})[:, side : length - side]

    def change(hidden: Tensor) -> float:
        return float(((hidden - first).float().norm(dim=-1) / first.float().norm(dim=-1)).max())

    try:
        inputs = kept_apart(_packed_like(like, starts, device), starts, device, model.config)
        # Swapping a sequence's neighbours keeps the batch's tokens, and so its rounding, even under FP8.
        first, again, swapped = between(left, right), between(left, right), between(right, left)
        # A swap does not show a mask that is misread, so that both neighbours are seen.
        replaced = between(right, right) if block_masks(like) else first
    except Exception as error:
        # Only a call that is really packed is refused.
        return f"it fails on a small packed batch ({error})"
    loose = torch.finfo(autocast_dtype(first.device) or first.dtype).eps ** 0.5
    # The rounding of an expert's matmul may depend on the order of its tokens.
    rounding = loose if any("expert" in name for name, _ in model.named_modules()) else LEAST_LEAK
    if change(swapped) > 4 * change(again) + rounding or change(replaced) > 4 * change(again) + loose:
        return "its attention mask, or a recurrent or convolutional layer, carries one sequence into the next"
    return None


def _input_of_head(model: Any, forward: Callable[..., Any], inputs: Inputs) -> Tensor:
    """From a forward pass that leaves no trace."""
    seen, modes = [], {module: module.training for module in model.modules()}
    model.eval()
    try:
        with (
            torch.no_grad(),
            calling(model, ModelCall()),
            head_of(model).register_forward_pre_hook(lambda _, args: seen.append(args[0])),
        ):
            forward(**inputs)
    finally:
        for module, training in modes.items():
            module.training = training
        # Autocast would reuse the weights that it has cast here, which have no gradient.
        torch.clear_autocast_cache()
    return seen[0]


def _probe_sequence_length(config: Any, like: Inputs) -> int:
    """Mamba-2's scan sums its decays over a whole chunk, so a sequence that shares one is rounded by its neighbours."""
    if like.get("seq_idx") is None:
        return 4
    config = config.get_text_config()
    return getattr(config, "mamba_chunk_size", None) or getattr(config, "chunk_size", None) or 4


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
