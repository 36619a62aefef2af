"""The step that `token_stats` and `PolicyLoss` share: check a call's inputs, and hand its live rows to the engine."""

from dataclasses import replace

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor

from .engine import Forecast, Settings, Stats, head_stats, support_stats
from .engine.checks import check_number
from .heads import HeadLike, as_head
from .layout import Boundaries, Layout, check_integers, check_tensor

MAX_TOKENS, MAX_VOCABULARY, MAX_WIDTH = 2**24, 2**22, 2**16


class Scorer:
    """A checked call. With `looped`, `hidden` has a leading axis of loops, and a token's loops are adjacent rows."""

    def __init__(
        self,
        hidden: Tensor,
        head: HeadLike,
        token_ids: Tensor,
        *,
        mask: Tensor | None,
        cu_seqlens: Boundaries | None,
        segment_ids: Tensor | None,
        temperature: float | Tensor,
        support_ids: Tensor | None,
        settings: Settings,
        sequence_group: dist.ProcessGroup | None = None,
        looped: bool = False,
    ) -> None:
        self._head, self._settings = as_head(head), settings
        _check_shapes(hidden, self._head.weight, token_ids, looped)
        vocabulary = len(self._head.weight)
        self.loops = len(hidden) if looped else 1
        self.dtype = torch.float64 if torch.float64 in (hidden.dtype, self._head.weight.dtype) else torch.float32
        self.layout = layout = Layout(token_ids, vocabulary, mask, cu_seqlens, segment_ids, sequence_group)
        self._temperature = self._each_loop(self._checked_temperature(temperature))
        self._support = None if support_ids is None else self._each_loop(self._checked_support(support_ids, vocabulary))
        self.truncated = support_ids is not None or settings.truncation(vocabulary) is not None
        if looped:
            tokens = layout.take(hidden.movedim(0, -2).reshape(*layout.shape, self.loops, hidden.shape[-1]))
            self._hidden = rearrange(tokens, "token loop width -> (token loop) width")
        else:
            self._hidden = layout.take(hidden.reshape(*layout.shape, hidden.shape[-1]))

    def stats(self, forecast: Forecast, full_logps: bool, full_gradient: bool = True) -> Stats:
        """The rows' statistics. Under truncation, `full_logps` asks for the untruncated log-probs too."""
        inputs = (self._hidden, self._head, self._each_loop(self.layout.ids), self._temperature, self._settings)
        if self._support is None:
            return head_stats(*inputs, forecast)
        kept = support_stats(*inputs, self._support)
        if not full_logps:
            return kept
        with torch.set_grad_enabled(full_gradient and torch.is_grad_enabled()):
            return kept._replace(full_logps=head_stats(*inputs, _of_full_logps(forecast, kept)).logps)

    def _each_loop(self, values: Tensor) -> Tensor:
        return values if self.loops == 1 else values.repeat_interleave(self.loops, dim=0)

    def _checked_temperature(self, temperature: float | Tensor) -> Tensor:
        if isinstance(temperature, Tensor):
            if temperature.requires_grad:
                raise ValueError("temperature requires a gradient, which it would not get; pass temperature.detach().")
            if temperature.dim() > 0:
                values = self.layout.spread("temperature", temperature).to(self.dtype)
                if not ((values > 0) & values.isfinite()).all():
                    raise ValueError(
                        "temperature must be finite and above 0 at every live token; use 1 for greedy ones."
                    )
                return values
            temperature = temperature.item()
        check_number("temperature", temperature, above=0)
        return torch.full((self.layout.count,), temperature, dtype=self.dtype, device=self.layout.device)

    def _checked_support(self, support_ids: Tensor, vocabulary: int) -> Tensor:
        layout = self.layout
        check_tensor("support_ids", support_ids, layout.device)
        check_integers("support_ids", support_ids)
        if self._settings.truncation(vocabulary):
            raise ValueError("support_ids already is the kept set; leave out top_k and top_p, or support_ids.")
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
        return support


def _of_full_logps(forecast: Forecast, kept: Stats) -> Forecast:
    """`forecast` as the untruncated pass sees it: that pass's log-probs are the loss's `full_logps`."""
    slopes, terms = forecast.slopes, forecast.terms
    logps, entropy = kept.logps.detach(), None if kept.entropy is None else kept.entropy.detach()

    def full_slopes(chunk: slice, full: Stats) -> Stats:
        assert slopes is not None
        found = slopes(chunk, Stats(logps, entropy, full.logps)).full_logps
        assert found is not None
        return Stats(found)

    return replace(
        forecast,
        slopes=slopes and full_slopes,
        terms=terms and (lambda full: terms(Stats(logps, entropy, full.logps))),
        logps_only=True,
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
