"""The step that `token_stats` and `PolicyLoss` share: check a call's inputs, and hand its live rows to the engine."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor

from .boundaries import Boundaries
from .engine import Forecast, Settings, Shard, Stats, beside_support, head_stats, pose, ranked_stats, support_stats
from .engine.checks import check_integers, check_number, check_tensor
from .heads import HeadLike, as_head
from .layout import Layout

MAX_TOKENS, MAX_VOCABULARY, MAX_WIDTH = 2**24, 2**22, 2**16


class Scorer:
    """A checked call. With `looped`, `hidden` has a leading axis of loops, and a token's loops are adjacent rows."""

    def __init__(
        self,
        hidden: Tensor,
        head: HeadLike,
        token_ids: Tensor,
        *,
        settings: Settings,
        mask: Tensor | None,
        temperature: float | Tensor,
        cu_seqlens: Boundaries | None = None,
        segment_ids: Tensor | None = None,
        support_ids: Tensor | None = None,
        sequence_group: dist.ProcessGroup | None = None,
        stakes: Tensor | None = None,
        looped: bool = False,
    ) -> None:
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError("fused_head does not run under torch.func; use backward or torch.autograd.grad.")
        head = as_head(head)
        _check_shapes(hidden, head.weight, token_ids, looped)
        self.loops = len(hidden) if looped else 1
        self.layout = layout = Layout(token_ids, mask, cu_seqlens, segment_ids, sequence_group, stakes)
        temperature = self._checked_temperature(temperature)
        shard = Shard.of(
            head,
            lambda: {
                "token_ids, mask, the sequences or their zero advantages": layout.checksum(),
                "temperature": temperature,
                "support_ids": None if support_ids is None else layout.take(support_ids),
                "the options": (settings, head.logit_scale, head.softcap),
            },
        )
        layout.check_ids(shard.vocabulary)
        truncated = settings.truncation(shard.vocabulary) is not None
        if truncated and support_ids is not None:
            raise ValueError("support_ids already is the kept set; leave out top_k and top_p, or support_ids.")
        self.truncated = truncated or support_ids is not None
        self._support = None if support_ids is None else self._checked_support(support_ids, shard.vocabulary)
        rows, copied = self._rows(hidden, looped)
        self._inputs, self._setup = pose(rows, head, self._each_loop(layout.ids), temperature, settings, shard, copied)
        self.dtype = self._inputs.gain.dtype

    def stats(self, forecast: Forecast, full_logps: bool, full_gradient: bool = True) -> Stats:
        """The rows' statistics. Under truncation, `full_logps` asks for the untruncated log-probs too."""
        if self._support is None:
            return head_stats(self._inputs, self._setup, forecast)
        if not full_logps:
            return support_stats(self._inputs, self._setup, self._support)
        tracked = full_gradient and torch.is_grad_enabled()
        with torch.set_grad_enabled(tracked):
            setup = beside_support(self._inputs, self._setup, self._support.shape[1])
        kept = support_stats(self._inputs, self._setup, self._support)
        with torch.set_grad_enabled(tracked):
            return kept._replace(full_logps=head_stats(self._inputs, setup, _of_full_logps(forecast, kept)).logps)

    def ranked_stats(self, forecast: Forecast) -> tuple[Stats, Tensor]:
        """The statistics over the whole vocabulary, and whether each target is the likeliest token."""
        return ranked_stats(self._inputs, self._setup, forecast)

    def _rows(self, hidden: Tensor, looped: bool) -> tuple[Tensor, int]:
        """The live rows, and a bound on the bytes that copies of `hidden` take on the way there and back."""
        flat = rearrange(hidden, "loop ... width -> (...) loop width") if looped else hidden.flatten(0, -2)
        rows = flat if self.layout.index is None else _Picked.apply(flat, self.layout.index)
        copies = (looped or not hidden.is_contiguous()) + (rows is not flat)
        return rows.flatten(0, -2), copies * hidden.nbytes

    def _each_loop(self, values: Tensor) -> Tensor:
        return values if self.loops == 1 else values.repeat_interleave(self.loops, dim=0)

    def _checked_temperature(self, temperature: float | Tensor) -> float | Tensor:
        if isinstance(temperature, Tensor):
            if temperature.requires_grad:
                raise ValueError("temperature requires a gradient, which it would not get; pass temperature.detach().")
            if temperature.dim() > 0:
                values = self.layout.spread("temperature", temperature)
                if not ((values > 0) & values.isfinite()).all():
                    raise ValueError(
                        "temperature must be finite and above 0 at every live token; use 1 for greedy ones."
                    )
                return self._each_loop(values)
            temperature = temperature.item()
        check_number("temperature", temperature, above=0)
        return temperature

    def _checked_support(self, support_ids: Tensor, vocabulary: int) -> Tensor:
        layout = self.layout
        check_tensor("support_ids", support_ids, layout.device)
        check_integers("support_ids", support_ids)
        if support_ids.shape[:-1] != layout.shape or support_ids.shape[-1] == 0:
            raise ValueError(
                f"support_ids has shape {tuple(support_ids.shape)}; pass {tuple(layout.shape)} and then an axis of "
                "each token's kept ids, padded with -1."
            )
        support = layout.take(support_ids).long()
        missing = (support != layout.ids[:, None]).all(1)
        outside, lacking = torch.stack([((support < -1) | (support >= vocabulary)).any(), missing.any()]).tolist()
        if outside:
            raise ValueError(f"support_ids must hold ids from 0 to {vocabulary - 1}, padded with -1.")
        if lacking:
            raise ValueError(
                f"support_ids lacks the sampled token at {int(missing.sum())} live positions, such as token "
                f"{int(layout.ids[missing][0])}; shift it as token_ids is, or mask the tokens that were not sampled."
            )
        return self._each_loop(support)


class _Picked(torch.autograd.Function):
    """`index_select` of distinct rows, whose gradient is a copy where torch's own is an atomic sum."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.shape, ctx.index = rows.shape, index
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None]:
        return slopes.new_zeros(ctx.shape).index_copy_(0, ctx.index, slopes), None


def _of_full_logps(forecast: Forecast, kept: Stats) -> Forecast:
    """`forecast` as the untruncated pass sees it: that pass's log-probs are the loss's `full_logps`."""
    slopes = forecast.slopes
    logps, entropy = kept.logps.detach(), None if kept.entropy is None else kept.entropy.detach()

    def full_slopes(chunk: slice, full: Stats) -> Stats:
        assert slopes is not None
        found = slopes(chunk, Stats(logps, entropy, full.logps)).full_logps
        assert found is not None
        return Stats(found)

    return replace(
        forecast,
        slopes=slopes and full_slopes,
        logps_only=True,
        idle=0,
    )


def _check_shapes(hidden: Tensor, weight: Tensor, token_ids: Tensor, looped: bool) -> None:
    check_tensor("hidden", hidden)
    check_tensor("token_ids", token_ids, hidden.device)
    check_tensor("head", weight, hidden.device)
    if not hidden.is_floating_point() or hidden.element_size() < 2:
        raise TypeError(f"hidden is {hidden.dtype}; pass the last hidden states, in 16, 32 or 64-bit floats.")
    positions, tokens = tuple(hidden.shape[looped:-1]), tuple(token_ids.shape)
    if len(positions) not in (1, 2) or len(tokens) not in (1, 2) or (1, *positions)[-2:] != (1, *tokens)[-2:]:
        advice = "Pass hidden as (B, T, H) with token_ids (B, T), or packed as (N, H) with (N,)."
        if looped:
            advice = "This loss takes the hidden states of K loops stacked in front: (K, B, T, H) or (K, N, H)."
        elif positions and tokens and abs(positions[-1] - tokens[-1]) == 1:
            advice = "hidden[..., t, :] must predict token_ids[..., t]: pass hidden[:, :-1] and input_ids[:, 1:]."
        raise ValueError(f"hidden has shape {tuple(hidden.shape)}, but token_ids has {tokens}. {advice}")
    if hidden.shape[-1] != weight.shape[1]:
        transposed = hidden.shape[-1] == weight.shape[0]
        advice = "It looks transposed: pass weight.T." if transposed else "Pass the hidden states that this head takes."
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)}, but the head's weight is {tuple(weight.shape)}. {advice}"
        )
    if looped and len(hidden) == 0:
        raise ValueError("hidden has no loop on its first axis; stack at least one.")
    for what, size, limit in (
        ("hidden has {:,} tokens", hidden.shape[:-1].numel(), MAX_TOKENS),
        ("head has a vocabulary of {:,}", weight.shape[0], MAX_VOCABULARY),
        ("head has a hidden size of {:,}", weight.shape[1], MAX_WIDTH),
    ):
        if size > limit:
            raise ValueError(f"{what.format(size)}, and the limit for one call is {limit:,}; split it.")
