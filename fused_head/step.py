"""One optimiser update, however it is split into micro-batches and ranks."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .inputs import IGNORED_ID, Boundaries, CompactLayout, FixedLayout, Layout
from .inputs.model_inputs import scored_tokens
from .inputs.samples import group_advantages, plan_micro_batches
from .inputs.transfers import on_device
from .losses import metrics
from .losses.terms import Denominators
from .output import DistillationOutput, LossOutput
from .utils.checks import check_count, check_flag, check_number, check_tensor
from .utils.ranks import from_every_rank
from .utils.tracing import has_fixed_shapes, untraceable

# With fixed shapes, a step's sequences are told apart by their lengths modulo this.
LENGTH_BINS = 256
REMEDY = (
    f"Give LogicalStep.from_masks the calls' own masks, with 0 where an id is {IGNORED_ID}, and their cu_seqlens or "
    "segment_ids. LogicalStep.from_batches reads the dicts that the model gets, and sees no mask or boundaries that "
    f"are bound to head_fn; with it, set the labels to {IGNORED_ID} in place of such a mask."
)


@dataclass(frozen=True)
class LogicalStep:
    """The counts of one optimiser update. With `step=`, each call returns its part of the single batch's loss.

    Build one with `from_batches` or `from_masks`. If your framework has counted the update already, on all its ranks,
    pass `num_tokens`, the live tokens, and `num_sequences`, the sequences that have one.

    After `from_masks`, `num_sequences` is None if a packed micro-batch came without its boundaries.
    """

    num_tokens: int
    num_sequences: int | None
    _: KW_ONLY
    # This rank's micro-batches, and those of all the ranks that have a live token. None if the counts were given.
    _micro_batches: int | None = field(default=None, repr=False)
    _pieces: Any = field(default=None, repr=False)
    _group: dist.ProcessGroup | None = field(default=None, repr=False)
    # The positions and the live tokens of each of this rank's masks.
    _masks: tuple[tuple[int, int], ...] = field(default=(), compare=False, repr=False)
    # How many sequences have each number of live tokens.
    _lengths: Mapping[int, int] | None = field(default=None, compare=False, repr=False)
    # The tokens, the pieces, and any sequences with their binned lengths, so that a trace depends on none of them.
    _on_device: Tensor | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self._micro_batches is None:
            for name in ("num_tokens", "num_sequences"):
                object.__setattr__(self, name, _whole_number(name, getattr(self, name)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_on_device"}

    @property
    def _has_sequences(self) -> bool:
        return self.num_sequences is not None if self._on_device is None else self._on_device.shape[0] > 2

    @classmethod
    def from_batches(
        cls, batches: Iterable[Mapping[str, Any]], group: dist.ProcessGroup | None = None
    ) -> "LogicalStep":
        """Count the tokens and sequences that an attached model will score in `batches`, padded or packed.

        Each batch is the dict of the model's arguments, with `labels`. With `group`, all its ranks make this call, and
        the step counts the batches of them all.
        """
        if isinstance(batches, Mapping):
            raise TypeError("batches must be a list with one dict for each micro-batch; for a single one pass [batch].")
        scored = [scored_tokens(batch) for batch in batches]
        return cls.from_masks([mask for mask, _ in scored], segment_ids=[ids for _, ids in scored], group=group)

    @classmethod
    def from_masks(
        cls,
        masks: Sequence[Tensor],
        *,
        cu_seqlens: Sequence[Boundaries | None] | None = None,
        segment_ids: Sequence[Tensor | None] | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> "LogicalStep":
        """Count this rank's micro-batches, and those of the other ranks of `group`, which all make this call.

        Each mask is 1 at the live tokens. `cu_seqlens` or `segment_ids` has an entry for each packed micro-batch.
        """
        if isinstance(masks, Tensor):
            raise TypeError("masks must be a list with one mask for each micro-batch; for a single one pass [mask].")
        masks = list(masks)
        bounds, segments = (
            _entry_per_mask("cu_seqlens", cu_seqlens, masks),
            _entry_per_mask("segment_ids", segment_ids, masks),
        )
        layouts: list[Any] = [_layout(*arguments) for arguments in zip(masks, bounds, segments, strict=True)]
        if layouts and isinstance(layouts[0], FixedLayout):
            return cls._counted_on_device(layouts, group)

        device = masks[0].device if masks else torch.device("cpu")
        own_pieces = [(layout.has_sequences, layout.sequences.counts) for layout in layouts if layout.count]
        pieces = [piece for rank in from_every_rank(own_pieces, group, device) for piece in rank]
        lengths = [length for _, counts in pieces for length in counts if length]
        has_sequences = all(known for known, _ in pieces)
        numbers = [sum(lengths), len(pieces)]
        if has_sequences:
            bins = np.bincount(np.array(lengths, int) % LENGTH_BINS, minlength=LENGTH_BINS)
            numbers += [len(lengths), *bins.tolist()]
        return cls(
            sum(lengths),
            len(lengths) if has_sequences else None,
            _micro_batches=len(masks),
            _pieces=len(pieces),
            _group=group,
            _masks=tuple((layout.shape.numel(), layout.count) for layout in layouts),
            _lengths=dict(Counter(lengths)) if has_sequences else None,
            _on_device=on_device(numbers, device),
        )

    @classmethod
    def _counted_on_device(cls, layouts: Sequence[FixedLayout], group: dist.ProcessGroup | None) -> "LogicalStep":
        """`num_tokens` and `num_sequences` are then 0-d tensors, which each replay of a graph counts again."""
        counts: Any = 0
        for layout in layouts:
            sequences = layout.sequences
            tokens = sequences.num_tokens + torch.where((layout.bad & layout.live).any(), torch.nan, 0)
            totals = torch.stack([tokens, tokens.sign(), sequences.num_nonempty])
            counts = counts + torch.cat([totals, _binned(sequences.lengths)])
        if group is not None:
            dist.all_reduce(counts, group=group)
        has_sequences = all(layout.has_sequences for layout in layouts)
        return cls(
            counts[0],
            counts[2] if has_sequences else None,
            _micro_batches=len(layouts),
            _pieces=counts[1],
            _group=group,
            _on_device=counts if has_sequences else counts[:2],
        )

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
            raise ValueError(
                "ranks=True, but this step has no group; pass group= to LogicalStep.from_batches or from_masks, or put "
                "the number of ranks in loss_scale."
            )
        if micro_batches and self._micro_batches is None:
            raise ValueError("micro_batches=True, but this step was given only counts; put their number in loss_scale.")
        if ranks and self._group is not None:
            loss_scale = loss_scale * dist.get_world_size(self._group)
        if micro_batches and self._micro_batches is not None:
            loss_scale = loss_scale * self._micro_batches
        return out.loss * loss_scale

    def merge_metrics(self, pieces: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """The step's metrics from `out.metrics` of each of this rank's micro-batches. Every rank makes this call."""
        merged = metrics.merge(pieces, self._group)
        if not self._masks:
            return merged
        ranks = 1 if self._group is None else dist.get_world_size(self._group)
        # Ranks outside the group may hold other parts of split sequences, and then the tokens prove nothing.
        if "num_tokens" in merged and (not dist.is_initialized() or dist.get_world_size() == ranks):
            unit, covered, expected = "tokens", round(merged["num_tokens"].item()), self.num_tokens
            # Beyond 2^24, a float32 count is rounded.
            wrong = abs(covered - expected) > expected // 2**24 * len(pieces) * ranks
        else:
            unit, covered, expected = "micro-batches", len(pieces), sum(count > 0 for _, count in self._masks)
            if covered > expected:
                # A masked micro-batch adds nothing, whether or not the step counted it.
                covered = max(
                    expected, sum(bool(piece.get("num_tokens", piece.get("new_logprobs"))) for piece in pieces)
                )
            wrong = expected > 1 and covered != expected
        if wrong:
            raise ValueError(
                f"pieces cover {covered} {unit}, but the step counted {expected}; pass out.metrics of each micro-batch "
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
        group: dist.ProcessGroup | None = None,
    ) -> list[list[int]]:
        """Micro-batches of at most `max_tokens`, as lists of the indices, or keys, of `lengths`.

        Samples with the same prompt id stay together. With `padded`, each sample costs its micro-batch's longest.

        With `group`, all its ranks make this call and get as many micro-batches, as FSDP and ZeRO-3 need. A rank with
        too few prompts for that gets empty lists at the end; run a wholly masked batch for each.
        """
        return plan_micro_batches(lengths, max_tokens, prompt_ids, padded, group)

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


def denominators_for(layout: Layout, step: LogicalStep | None, needs_sequences: bool) -> Denominators:
    """A call's denominators, once the step is seen to hold it."""
    if step is not None and not isinstance(step, LogicalStep):
        raise TypeError(f"step must be a LogicalStep, but is a {type(step).__name__}; use LogicalStep.from_batches.")
    if step is not None and not step._has_sequences and (needs_sequences or layout.has_sequences):
        raise ValueError("step was counted without sequences; give LogicalStep.from_masks cu_seqlens or segment_ids.")
    if isinstance(layout, FixedLayout):
        return _denominators_on_device(layout, step)
    assert isinstance(layout, CompactLayout)
    if step is None:
        return Denominators(max(_tokens_in(layout), 1), max(layout.sequences.num_nonempty, 1))
    # Without boundaries, the metrics take each micro-batch for one sequence.
    step_sequences = step._pieces if step.num_sequences is None else step.num_sequences
    _check_step_holds(step, step_sequences, layout)
    return Denominators(max(step.num_tokens, 1), max(step_sequences, 1))


def micro_batch_denominator(layout: Layout, step: LogicalStep) -> Any:
    """For a mean over the step's micro-batches of each one's own token mean."""
    if isinstance(layout, FixedLayout):
        tokens = layout.sequences.num_tokens
        counts = _counts_on_device(step, tokens)
        layout.refuse((counts[1] == 1) & (counts[0] != tokens))
        return (tokens * counts[1]).clamp(min=1)
    tokens = _tokens_in(layout)
    counted = [step.num_tokens] if step._pieces is None else [count for _, count in step._masks]
    if tokens and counted and tokens not in counted:
        raise ValueError(
            'loss_type="bnpo" is a mean over micro-batches, and step did not count this one as one of them. ' + REMEDY
        )
    return max(tokens * (step._pieces or 1), 1)


def _tokens_in(layout: Layout) -> Any:
    """On all the ranks that the sequences are split across."""
    return layout.sequences.num_tokens if layout.sequences.group is None else sum(layout.sequences.totals)


def _check_step_holds(step: LogicalStep, step_sequences: int, layout: CompactLayout) -> None:
    tokens, sequences = _tokens_in(layout), layout.sequences
    if not tokens:
        return
    if step.num_tokens < tokens or step_sequences < sequences.num_nonempty:
        raise ValueError(
            f"step counts {step.num_tokens} tokens and {step_sequences} sequences, but this micro-batch alone has "
            f"{tokens} and {sequences.num_nonempty}; count all the step's micro-batches. {REMEDY}"
        )
    # The calls may group and pad the step's sequences anew, so only the sequences' lengths prove a mismatch.
    if step._lengths is None or not layout.has_sequences:
        counted = {count for size, count in step._masks if size == layout.shape.numel() and sequences.group is None}
        if counted and layout.count not in counted and layout.has_ignored_ids:
            warnings.warn(
                f"fused_head: step's masks may count tokens whose id is {IGNORED_ID}, since none of this micro-batch's "
                f"size has as many live tokens. Unless you have split the step's tokens anew, that is wrong. {REMEDY}",
                stacklevel=1,
            )
        return
    for length, number in Counter(sequences.totals).items():
        if length and number > step._lengths.get(length, 0):
            raise ValueError(
                f"step was counted from other masks or boundaries than this call's, which has {number} "
                f"sequence{'s' * (number > 1)} of {length} live tokens where the step has "
                f"{step._lengths.get(length, 0)}. {REMEDY}"
            )


def _denominators_on_device(layout: FixedLayout, step: LogicalStep | None) -> Denominators:
    tokens, sequences = layout.sequences.num_tokens, layout.sequences.num_nonempty
    if step is None:
        return Denominators(tokens.clamp(min=1), sequences.clamp(min=1))
    if not torch.compiler.is_dynamo_compiling() and not isinstance(step.num_tokens, Tensor):
        raise untraceable("a step that was counted beforehand", "Call LogicalStep.from_masks inside the capture")
    counts = _counts_on_device(step, tokens)
    step_tokens, step_sequences = counts[0], counts[2 if step._has_sequences else 1]
    layout.refuse(~((step_tokens >= tokens) & (step_sequences >= sequences)))
    if counts.shape[0] > 3 and layout.has_sequences:
        layout.refuse((_binned(layout.sequences.lengths) > counts[3:]).any())
    return Denominators(step_tokens.clamp(min=1), step_sequences.clamp(min=1))


def _counts_on_device(step: LogicalStep, like: Tensor) -> Tensor:
    if step._on_device is not None:
        return step._on_device.to(like)
    pieces = 1 if step._pieces is None else step._pieces
    return torch.tensor([step.num_tokens, pieces, pieces if step.num_sequences is None else step.num_sequences]).to(
        like
    )


def _binned(lengths: Tensor) -> Tensor:
    return lengths.new_zeros(LENGTH_BINS).index_add(0, lengths.long() % LENGTH_BINS, lengths.sign())


def _whole_number(name: str, count: Any) -> int:
    """A framework's count is often a tensor, and after a sum over ranks it may be a float."""
    if isinstance(count, Tensor) and count.numel() == 1:
        if has_fixed_shapes(count):
            raise untraceable(f"LogicalStep with a tensor as {name}", "Build it outside, or use LogicalStep.from_masks")
        count = count.item()
    if isinstance(count, float) and count.is_integer():
        count = int(count)
    check_count(name, count, least=0)
    return int(count)


def _entry_per_mask(name: str, values: Sequence[Any] | None, masks: Sequence[Tensor]) -> Sequence[Any]:
    if values is not None and (isinstance(values, Tensor) or len(values) != len(masks)):
        raise ValueError(f"{name} must be a list with an entry for each of the {len(masks)} masks.")
    return [None] * len(masks) if values is None else values


def _layout(mask: Tensor, cu_seqlens: Boundaries | None, segment_ids: Tensor | None) -> Layout:
    check_tensor("Each of masks", mask)
    if mask.dim() not in (1, 2):
        raise ValueError(f"Each of masks must be (B, T) or (N,), but one has shape {tuple(mask.shape)}.")
    kind = FixedLayout if has_fixed_shapes(mask) else CompactLayout
    return kind(torch.zeros_like(mask, dtype=torch.long), mask=mask, cu_seqlens=cu_seqlens, segment_ids=segment_ids)
