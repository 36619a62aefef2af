"""Reading the labels and the packed sequences from the arguments of a causal language model of transformers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..utils.checks import check_tensor
from .layout import IGNORED_ID

Inputs = Mapping[str, Any]


def scored_tokens(batch: Inputs) -> tuple[Tensor, Tensor | None]:
    """The `mask` and the `segment_ids` that an attached model hands to `head_fn` when it is called with `batch`."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"A batch must be the dict of the model's arguments, but is a {type(batch).__name__}.")
    labels, needs_shift = read_labels(batch)
    token_ids, slot_starts = shifted(labels, find_starts(batch), needs_shift)
    return token_ids != IGNORED_ID, None if slot_starts is None else segments_of(slot_starts).to(labels.device)


def read_labels(inputs: Inputs) -> tuple[Tensor, bool]:
    """The labels, and whether they are still to be shifted."""
    name = "labels" if inputs.get("shift_labels") is None else "shift_labels"
    labels = inputs.get(name)
    if labels is None:
        raise ValueError("The batch has no tokens to score; pass labels= too, with -100 where they are masked.")
    check_tensor(name, labels)
    if labels.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(labels.shape)}; pass (B, T), or (1, N) for one packed row.")
    return labels, name == "labels"


def read_tokens(inputs: Inputs) -> Tensor:
    """`input_ids`, or else `inputs_embeds`."""
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    if tokens is None:
        raise ValueError("The batch has neither input_ids nor inputs_embeds; pass one of them.")
    check_tensor("input_ids", tokens)
    return tokens


def shifted(labels: Tensor, starts: Tensor | None, needs_shift: bool) -> tuple[Tensor, Tensor | None]:
    """The id that each position predicts, and the flags of the positions at which a sequence then starts."""
    if starts is not None and starts.shape != labels.shape:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but the packed batch has {tuple(starts.shape)} tokens; give a "
            "label for each of input_ids."
        )
    if not needs_shift:
        return labels, starts
    if starts is None:
        return labels[:, 1:], None
    # No sequence's last token predicts the next one's first.
    token_ids = labels[:, 1:].masked_fill(starts[:, 1:].to(labels.device), IGNORED_ID)
    # That masked slot goes to the later sequence, unless the earlier one would then have no slot.
    leading_starts = starts.cumprod(1).bool()
    return token_ids, leading_starts[:, :-1] | starts[:, 1:]


def find_padding(segment_ids: Tensor, live: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Flags of the positions to leave out so that `count` sequences remain, and whether that can be told.

    Padding with positions of its own looks like sequences without a live token. So does a real sequence that is wholly
    masked, but that is not one token repeated. `tokens` are the model's input. It reads no value, and can be traced.
    """
    segments = segment_ids.flatten()
    numbers = torch.arange(len(segments), device=segments.device)

    def any_in_sequence(flags: Tensor) -> Tensor:
        return torch.zeros_like(segments).index_add(0, segments, flags.flatten().long()) > 0

    # The shift of the labels has dropped each row's first token.
    tokens = tokens[:, -live.shape[1] :].reshape(len(segments), -1)
    changes = (tokens != tokens.roll(1, 0)).any(1) & (segments == segments.roll(1)) & (numbers > 0)
    has_live = any_in_sequence(live)
    masked = ~has_live & (numbers <= segments[-1])
    repeated = masked & ~any_in_sequence(changes)
    surplus = segments[-1] + 1 - count

    def settles(candidates: Tensor) -> Tensor:
        # Among candidates with no live sequence between them, the choice moves no live sequence's number.
        live_before = has_live.cumsum(0)
        adjacent = live_before.masked_fill(~candidates, 0).max() == live_before.masked_fill(~candidates, 2**62).min()
        return (candidates.sum() == surplus) | ((candidates.sum() > surplus) & adjacent)

    candidates = torch.where(settles(masked), masked, repeated)
    settled = settles(candidates) | (surplus <= 0)
    padding = candidates & (candidates.cumsum(0) <= surplus) & settled
    return padding[segment_ids], settled


def find_starts(inputs: Inputs) -> Tensor | None:
    """(B, T) flags of the tokens that start a sequence, on the CPU. None if each row is one sequence."""
    has_tokens = inputs.get("input_ids") is not None or inputs.get("inputs_embeds") is not None
    shape = read_tokens(inputs).shape[:2] if has_tokens else read_labels(inputs)[0].shape
    marks = {name: read(inputs[name].cpu(), shape) for name, read in _READERS.items() if inputs.get(name) is not None}
    live = padding_mask(inputs, shape)
    masks = block_masks(inputs)
    if masks:
        blocks_by_mask, live_by_mask = zip(*(_from_mask(mask, shape) for mask in masks), strict=True)
        blocks, live = torch.stack(blocks_by_mask).all(0), torch.stack(live_by_mask).all(0)
        if not marks and _only_padding(blocks, read_labels(inputs)[0]):
            return None
        marks["attention_mask"] = blocks
    positions = inputs.get("position_ids")
    if positions is not None and positions.shape[-1] == shape[1]:
        # Under a mask of the caller's, a branch may go back to the end of a shared prefix, and positions may run on.
        restarts = restarts_of(positions.cpu(), live, to_zero=bool(masks))
        if restarts[:, 1:].any() or not masks:
            marks["position_ids"] = restarts
    if not any(starts[:, 1:].any() for starts in marks.values()):
        return None
    (name, starts), *others = marks.items()
    for other_name, other_starts in others:
        if not torch.equal(starts[:, 1:], other_starts[:, 1:]):
            row, place = (starts != other_starts)[:, 1:].nonzero()[0].tolist()
            raise ValueError(
                f"{name} and {other_name} disagree on whether a sequence starts at token {place + 1} of row {row}; "
                "make them mark the same sequences, or pass only one of them."
            )
    return starts.index_fill(1, torch.tensor(0), True)


def packing_form(inputs: Inputs) -> tuple[Any, ...]:
    """The ways in which a call could mark packed sequences. It reads no values, so ranks with one collator agree."""
    names = [name for name in (*_READERS, "position_ids") if inputs.get(name) is not None]
    axes = inputs["position_ids"].shape[:-2] if "position_ids" in names else ()
    return (*names, *axes, *(getattr(mask, "dtype", "BlockMask") for mask in block_masks(inputs)))


def block_masks(inputs: Inputs) -> list[Any]:
    """The 4-D attention masks: one, or one for each type of layer. Each is a tensor or FlexAttention's BlockMask."""
    given = inputs.get("attention_mask")
    masks = given.values() if isinstance(given, Mapping) else [given]
    return [mask for mask in masks if len(getattr(mask, "shape", ())) == 4]


def padding_mask(inputs: Inputs, shape: torch.Size) -> Tensor:
    """The 2-D attention mask on the CPU, or ones if there is none."""
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return mask[:, -shape[1] :].cpu().bool()
    return torch.ones(shape, dtype=torch.bool)


def segments_of(starts: Tensor) -> Tensor:
    """Each token's sequence, numbered through the rows."""
    return starts.flatten().cumsum(0).view(starts.shape) - 1


def positions_of(starts: Tensor) -> Tensor:
    places = torch.arange(starts.shape[1])
    return places - (places * starts).cummax(1).values


def restarts_of(positions: Tensor, live: Tensor, to_zero: bool) -> Tensor:
    """A jump forwards, as under context parallelism, starts no sequence, and neither does padding."""
    if positions.dim() == 3 and len(positions) == 3:
        # Three axes stand still or go back inside an image, but are all 0 only at a start.
        positions, to_zero = positions.amax(0), True
    elif positions.dim() == 3:
        positions = positions[0]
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
    sees_any, first_seen = visible.view(torch.uint8).max(-1)
    first_seen = first_seen.masked_fill(sees_any == 0, length)
    first_seen_from_here = first_seen.flip(1).cummin(1).values.flip(1).cpu()
    live = visible.diagonal(dim1=1, dim2=2).cpu()
    return (first_seen_from_here == torch.arange(length)) & live & (live.cumsum(1) > 1), live


def _only_padding(blocks: Tensor, labels: Tensor) -> bool:
    """Whether the rows are single sequences, with padding that attends to itself and so looks like one-token blocks."""
    second_tokens = (positions_of(blocks) == 1).sum(1)
    padded = len(blocks) > 1 and labels.shape == blocks.shape and second_tokens.max() <= 1
    return bool(padded and (labels.cpu()[blocks] == IGNORED_ID).all())


_READERS = {"cu_seq_lens_q": _from_bounds, "cu_seqlens": _from_bounds, "seq_idx": _from_indices}
