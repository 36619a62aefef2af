"""Finding the sequences of a packed batch in a model's arguments, and marking them so that the model sees them too."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...hooks import IGNORED_ID

Inputs = dict[str, Any]


def block_masks(inputs: Inputs) -> list[Any]:
    """The 4-D attention masks: one, or one for each type of layer. Each is a tensor or FlexAttention's BlockMask."""
    mask = inputs.get("attention_mask")
    masks = mask.values() if isinstance(mask, Mapping) else [mask]
    return [each for each in masks if len(getattr(each, "shape", ())) == 4]


def form_of(inputs: Inputs) -> tuple[Any, ...]:
    """The ways in which a call could mark packed sequences. It reads no values, so ranks with one collator agree."""
    names = [name for name in (*_READERS, "position_ids") if inputs.get(name) is not None]
    axes = inputs["position_ids"].shape[:-2] if "position_ids" in names else ()
    return (*names, *axes, *(getattr(each, "dtype", "BlockMask") for each in block_masks(inputs)))


def find_starts(inputs: Inputs, shape: torch.Size, labels: Tensor) -> Tensor | None:
    """(B, T) flags of the tokens that start a sequence, on the CPU. None if each row is one sequence."""
    positions, masks = inputs.get("position_ids"), block_masks(inputs)
    found = {name: read(inputs[name].cpu(), shape) for name, read in _READERS.items() if inputs.get(name) is not None}
    live = _padding_mask(inputs, shape)
    if masks:
        blocks, live = (torch.stack(each).all(0) for each in zip(*(_from_mask(m, shape) for m in masks), strict=True))
        if not found and _only_padding(blocks, labels):
            return None
        found["attention_mask"] = blocks
    # Under a mask of the caller's, a branch may go back to the end of a shared prefix, and positions may run on.
    if positions is not None and positions.shape[-1] == shape[1]:
        restarts = restarts_of(positions.cpu(), live, to_zero=bool(masks))
        found |= {"position_ids": restarts} if restarts[:, 1:].any() or not masks else {}
    if not any(each[:, 1:].any() for each in found.values()):
        return None
    (name, starts), *others = found.items()
    for other, each in others:
        if not torch.equal(starts[:, 1:], each[:, 1:]):
            row, place = (starts != each)[:, 1:].nonzero()[0].tolist()
            raise ValueError(
                f"{name} and {other} disagree on whether a sequence starts at token {place + 1} of row {row}; make "
                "them mark the same sequences, or pass only one of them."
            )
    return starts.index_fill(1, torch.tensor(0), True)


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
    if not _padding_mask(inputs, starts.shape).all():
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


def segments_of(starts: Tensor) -> Tensor:
    """Each token's sequence, numbered through the rows."""
    return starts.flatten().cumsum(0).view(starts.shape) - 1


def positions_of(starts: Tensor) -> Tensor:
    places = torch.arange(starts.shape[1])
    return places - (places * starts).cummax(1).values


def varlen_arguments(starts: Tensor, device: torch.device) -> Inputs:
    bounds = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])])
    longest, bounds = int(bounds.diff().max()), bounds.to(device, torch.int32)
    return dict(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=longest, max_length_k=longest)


def _padding_mask(inputs: Inputs, shape: torch.Size) -> Tensor:
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return mask[:, -shape[1] :].cpu().bool()
    return torch.ones(shape, dtype=torch.bool)


def restarts_of(positions: Tensor, live: Tensor, to_zero: bool) -> Tensor:
    """A jump forwards, as under context parallelism, starts no sequence, and neither does padding."""
    if positions.dim() == 3:
        # Three axes stand still or go back inside an image, but are all 0 only at a start.
        positions, to_zero = (positions.amax(0), True) if len(positions) == 3 else (positions[0], to_zero)
    restarts = positions == 0 if to_zero else positions.diff(prepend=positions[..., :1]) < 1
    return restarts & live & (live.cumsum(1) > 1)


def _from_bounds(bounds: Tensor, shape: torch.Size) -> Tensor:
    if bounds.dim() != 1 or bounds[0] != 0 or bounds[-1] != shape.numel() or (bounds.diff() < 0).any():
        raise ValueError(f"cu_seq_lens_q or cu_seqlens is {bounds}; make it rise from 0 to the {shape.numel()} tokens.")
    return torch.isin(torch.arange(shape.numel()), bounds).view(shape)


def _from_indices(indices: Tensor, shape: torch.Size) -> Tensor:
    if indices.shape != shape:
        raise ValueError(f"seq_idx has shape {tuple(indices.shape)}; give one index for each token, {tuple(shape)}.")
    return indices.diff(prepend=indices[:, :1]) != 0


def _from_mask(mask: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """The tokens from which on none attends to an earlier one, and the live tokens, which see themselves."""
    length = shape[1]
    if isinstance(mask, Tensor):
        # An additive mask hides a key with -inf, or with a number such as -1e4 or the dtype's least.
        visible = (mask > -1e3 if mask.is_floating_point() else mask.bool()).any(1)
    else:
        from torch.nn.attention.flex_attention import create_mask

        rows, _, queries, keys = mask.shape
        visible = create_mask(mask.mask_mod, rows, 1, queries, keys, device=mask.kv_indices.device)[:, 0]
    visible = visible[..., -length:].expand(shape[0], length, length)
    sees, first = visible.view(torch.uint8).max(-1)
    earliest = first.masked_fill(sees == 0, length).flip(1).cummin(1).values.flip(1).cpu()
    live = visible.diagonal(dim1=1, dim2=2).cpu()
    return (earliest == torch.arange(length)) & live & (live.cumsum(1) > 1), live


def _only_padding(blocks: Tensor, labels: Tensor) -> bool:
    """Whether the rows are single sequences, with padding that attends to itself and so looks like one-token blocks."""
    second_tokens = (positions_of(blocks) == 1).sum(1)
    padded = len(blocks) > 1 and labels.shape == blocks.shape and second_tokens.max() <= 1
    return bool(padded and (labels.cpu()[blocks] == IGNORED_ID).all())


_READERS = {"cu_seq_lens_q": _from_bounds, "cu_seqlens": _from_bounds, "seq_idx": _from_indices}
