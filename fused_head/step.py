"""One optimiser update, however it is split into micro-batches and ranks."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .inputs import IGNORED_ID, Boundaries, Layout
from .inputs.fixed_layout import FixedLayout
from .inputs.micro_batches import plan_micro_batches
from .inputs.sequences import on_device
from .losses import metrics
from .losses.advantages import group_advantages
from .losses.normalizers import Counts
from .output import DistillationOutput, LossOutput
from .utils.checks import check_flag, check_number, check_tensor
from .utils.ranks import from_every_rank
from .utils.tracing import has_fixed_shapes, untraceable


@dataclass(frozen=True)
class LogicalStep:
    """The counts of one optimiser update. With `step=`, each call returns its part of the single batch's loss.

    Build one with `from_masks`. `num_sequences` is None if a packed micro-batch came without its boundaries.
    """

    num_tokens: int
    num_sequences: int | None
    _micro_batches: int = 1
    _pieces: float = 1
    _group: dist.ProcessGroup | None = None
    # The positions and the live tokens of each of this rank's masks.
    _masks: tuple[tuple[int, int], ...] = field(default=(), compare=False)
    # `num_tokens`, `_pieces` and any `num_sequences` on the masks' device, so that a trace depends on none of them.
    _on_device: Tensor | None = field(default=None, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "_on_device"}

    @property
    def _has_sequences(self) -> bool:
        return self.num_sequences is not None if self._on_device is None else self._on_device.shape[0] == 3

    @classmethod
    def from_masks(
        cls,
        masks: Sequence[Tensor],
        *,
        cu_seqlens: Sequence[Boundaries] | None = None,
        segment_ids: Sequence[Tensor] | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> "LogicalStep":
        """Count this rank's micro-batches, and those of the other ranks of `group`, which all make this call.

        Each mask is 1 at the live tokens. `cu_seqlens` or `segment_ids` has an entry for each packed micro-batch.
        """
        if isinstance(masks, Tensor):
            raise TypeError("masks must be a list with one mask for each micro-batch; for a single one pass [mask].")
        masks = list(masks)
        bounds, segments = _one_each("cu_seqlens", cu_seqlens, masks), _one_each("segment_ids", segment_ids, masks)
        if masks and has_fixed_shapes(masks[0]):
            return cls._counted_on_device([_layout(*each) for each in zip(masks, bounds, segments, strict=True)], group)
        layouts = [_layout(*each) for each in zip(masks, bounds, segments, strict=True)]
        mine = [(each.count, len(each.sequences.counts) if each.has_sequences else None) for each in layouts]
        device = masks[0].device if masks else torch.device("cpu")
        pieces = [piece for rank in from_every_rank(mine, group, device) for piece in rank]
        sequences = [count for _, count in pieces if count is not None]
        total = sum(sequences) if len(sequences) == len(pieces) else None
        sizes = tuple((each.shape.numel(), each.count) for each in layouts)
        tokens = sum(count for count, _ in pieces)
        counts = on_device([tokens, len(pieces)] if total is None else [tokens, len(pieces), total], device)
        return cls(tokens, total, len(masks), len(pieces), group, sizes, counts)

    @classmethod
    def _counted_on_device(cls, layouts: Sequence[Any], group: dist.ProcessGroup | None) -> "LogicalStep":
        """`num_tokens` and `num_sequences` are then 0-d tensors, which each replay of a graph counts again."""
        counts: Any = 0
        for each in layouts:
            tokens = each.sequences.num_tokens + torch.where((each.bad & each.live).any(), torch.nan, 0)
            ones = torch.ones_like(tokens)
            counts = counts + torch.stack([tokens, ones, ones * each.sequences.number])
        if group is not None:
            dist.all_reduce(counts, group=group)
        if all(each.has_sequences for each in layouts):
            return cls(counts[0], counts[2], len(layouts), counts[1], group, (), counts)
        return cls(counts[0], None, len(layouts), counts[1], group, (), counts[:2])

    def scaled_loss(
        self,
        out: LossOutput | DistillationOutput,
        *,
        micro_batches: bool = False,
        ranks: bool = False,
        loss_scale: float | Tensor = 1.0,
    ) -> Tensor:
        """`out.loss` times what the framework will divide by. It takes the output, so it cannot be applied twice.

        micro_batches: the framework divides each loss by their number, as Megatron does.
        ranks: it averages gradients over the step's group, as DDP and FSDP do.
        loss_scale: a loss scale that no GradScaler applies already.
        """
        if not isinstance(out, LossOutput | DistillationOutput):
            raise TypeError(
                "scaled_loss takes the whole output of a loss, not its .loss, so that it is applied only once."
            )
        check_flag("micro_batches", micro_batches)
        check_flag("ranks", ranks)
        if not isinstance(loss_scale, Tensor):
            check_number("loss_scale", loss_scale, above=0)
        if ranks and self._group is None and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError("ranks=True, but this step counted one rank; pass group= to LogicalStep.from_masks.")
        world = dist.get_world_size(self._group) if ranks and self._group is not None else 1
        return out.loss * (loss_scale * world * (self._micro_batches if micro_batches else 1))

    def merge_metrics(self, pieces: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """The step's metrics from `out.metrics` of each of this rank's micro-batches. Every rank makes this call."""
        merged = metrics.merge(pieces, self._group)
        ranks = 1 if self._group is None else dist.get_world_size(self._group)
        # Ranks outside the group may hold other parts of split sequences, and then the tokens prove nothing.
        if "num_tokens" in merged and (not dist.is_initialized() or dist.get_world_size() == ranks):
            what, found, expected = "tokens", round(merged["num_tokens"].item()), self.num_tokens
            # Beyond 2^24, a float32 count is rounded.
            wrong = bool(self._masks) and abs(found - expected) > expected // 2**24 * len(pieces) * ranks
        else:
            what, found, expected = "micro-batches", len(pieces), len(self._masks)
            wrong = expected > 1 and found != expected
        if wrong:
            raise ValueError(
                f"pieces cover {found} {what}, but the step counted {expected}; pass out.metrics of each micro-batch "
                f"once, and build the step from masks that are 0 where a token's id is {IGNORED_ID}."
            )
        return merged

    @staticmethod
    def plan(
        lengths: Mapping[int, int] | Sequence[int] | Tensor,
        max_tokens: int,
        *,
        prompt_ids: Mapping[int, Hashable] | Sequence[Hashable] | Tensor | None = None,
        padded: bool = False,
    ) -> list[list[int]]:
        """Micro-batches of at most `max_tokens`, as lists of the indices, or keys, of `lengths`.

        Samples with the same prompt id stay together. With `padded`, each sample costs its micro-batch's longest.
        """
        return plan_micro_batches(lengths, max_tokens, prompt_ids, padded)

    @staticmethod
    def group_advantages(
        rewards: Tensor,
        prompt_ids: Mapping[int, Hashable] | Sequence[Hashable] | Tensor,
        *,
        scale: bool = True,
        eps: float = 1e-4,
        group: dist.ProcessGroup | None = None,
    ) -> Tensor:
        """Each reward less its prompt's mean and, with `scale`, over the prompt's sample deviation plus `eps`.

        A prompt's samples may lie in any order, and on any rank of `group`.
        """
        return group_advantages(rewards, prompt_ids, scale, eps, group)


def counts_for(layout: Layout, step: LogicalStep | None, needs_sequences: bool) -> Counts:
    """A call's denominators, once the step is seen to hold it."""
    if step is not None and not isinstance(step, LogicalStep):
        raise TypeError(f"step must be a LogicalStep, but is a {type(step).__name__}; use LogicalStep.from_masks.")
    if step is not None and not step._has_sequences and (needs_sequences or layout.has_sequences):
        raise ValueError("step was counted without sequences; give LogicalStep.from_masks cu_seqlens or segment_ids.")
    if isinstance(layout, FixedLayout):
        return _counts_on_device(layout, step)
    own = layout.sequences
    tokens, sequences = own.num_tokens if own.group is None else sum(own.totals), len(own.totals)
    if step is None:
        return Counts(max(tokens, 1), max(sequences, 1), max(tokens, 1))
    step_sequences = step._pieces if step.num_sequences is None else step.num_sequences
    if step.num_tokens < tokens or step_sequences < sequences:
        raise ValueError(
            f"step counts {step.num_tokens} tokens and {step_sequences} sequences, but this micro-batch alone has "
            f"{tokens} and {sequences}; build the step from the masks of all its micro-batches."
        )
    counted = {count for size, count in step._masks if size == layout.shape.numel() and own.group is None}
    is_this_mask = layout.unmasked in counted or len(step._masks) == len(counted) == 1
    if is_this_mask and layout.has_ignored_ids and layout.count not in counted:
        raise ValueError(
            f"step's mask counts tokens whose id is {IGNORED_ID}, and only {layout.count} of this micro-batch are "
            f"live; give LogicalStep.from_masks `mask & (token_ids != {IGNORED_ID})`."
        )
    return Counts(max(step.num_tokens, 1), max(step_sequences, 1), max(tokens, 1) * step._pieces)


def _counts_on_device(layout: FixedLayout, step: LogicalStep | None) -> Counts:
    own: Any = layout.sequences
    tokens = own.num_tokens
    sequences, local = torch.ones_like(tokens) * own.number, tokens.clamp(min=1)
    if step is None:
        return Counts(local, sequences.clamp(min=1), local)
    if not torch.compiler.is_dynamo_compiling() and not isinstance(step.num_tokens, Tensor):
        raise untraceable("a step that was counted beforehand", "Call LogicalStep.from_masks inside the capture")
    given = step._on_device
    if given is None:
        given = torch.tensor([step.num_tokens, step._pieces, step.num_sequences or step._pieces])
    given = given.to(tokens)
    step_tokens, pieces, step_sequences = given[0], given[1], given[-1]
    layout.refuse(~((step_tokens >= tokens) & (step_sequences >= sequences)), "step does not hold this micro-batch.")
    return Counts(step_tokens.clamp(min=1), step_sequences.clamp(min=1), local * pieces)


def _one_each(name: str, values: Sequence[Any] | None, masks: Sequence[Tensor]) -> Sequence[Any]:
    if values is not None and (isinstance(values, Tensor) or len(values) != len(masks)):
        raise ValueError(f"{name} must be a list with an entry for each of the {len(masks)} masks.")
    return [None] * len(masks) if values is None else values


def _layout(mask: Tensor, cu_seqlens: Boundaries | None, segment_ids: Tensor | None) -> Layout:
    check_tensor("Each of masks", mask)
    if mask.dim() not in (1, 2):
        raise ValueError(f"Each of masks must be (B, T) or (N,), but one has shape {tuple(mask.shape)}.")
    kind = FixedLayout if has_fixed_shapes(mask) else Layout
    return kind(torch.zeros_like(mask, dtype=torch.long), mask=mask, cu_seqlens=cu_seqlens, segment_ids=segment_ids)
