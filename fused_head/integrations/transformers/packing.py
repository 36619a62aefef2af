"""Marking the sequences of a packed batch so that the model sees them."""

from typing import Any

import torch
from torch import Tensor

from ...inputs.model_inputs import block_masks, padding_mask, positions_of

Inputs = dict[str, Any]


def kept_apart(inputs: Inputs, starts: Tensor, device: torch.device, config: Any) -> Inputs:
    """The same call, in the form in which transformers stops attention at the boundaries."""
    if inputs.get("use_cache") or inputs.get("past_key_values") is not None:
        raise ValueError(
            "With a cache, transformers lets packed sequences attend to each other; leave out use_cache and "
            "past_key_values, and use no prefix tuning, or pad the batch."
        )
    inputs = inputs | {"use_cache": False}
    if block_masks(inputs):
        return inputs
    if not padding_mask(inputs, starts.shape).all():
        raise ValueError(
            "With a 2-D attention_mask, transformers lets packed sequences attend to each other; leave it out, and "
            "give the padding positions of its own and labels of -100."
        )
    positions, own = inputs.get("position_ids"), positions_of(starts).to(device)
    if positions is None and any(name.endswith("grid_thw") and each is not None for name, each in inputs.items()):
        raise ValueError("A packed batch with images needs position_ids; pass each sequence's own, on three axes.")
    if positions is not None and positions.dim() == 3 and len(positions) == 3:
        # A vision-language model builds its mask from a fourth axis, in front, that counts the text.
        positions = torch.cat([own[None].to(positions), positions.expand(-1, *starts.shape)])
    inputs |= {"attention_mask": None, "position_ids": own if positions is None else positions}
    text = inputs["position_ids"][0] if inputs["position_ids"].dim() == 3 else inputs["position_ids"]
    # FlashAttention reads the positions only of a single row, and only where they all start alike.
    flash = "flash" in str(config.get_text_config()._attn_implementation)
    if flash and (len(starts) > 1 or not torch.equal(text.cpu() == text.min().cpu(), starts)):
        inputs |= varlen_arguments(starts, device)
    return inputs


def varlen_arguments(starts: Tensor, device: torch.device) -> Inputs:
    bounds = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])])
    longest, bounds = int(bounds.diff().max()), bounds.to(device, torch.int32)
    return dict(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=longest, max_length_k=longest)
