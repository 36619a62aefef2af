"""A call's arguments, checked and flattened."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
from einops import rearrange
from torch import Tensor

from ..engine import EngineOptions, GradPrediction, Head, Problem, Shard, Stats, prepare_problem, run
from ..utils.checks import check_integers, check_number, check_tensor
from ..utils.tracing import has_fixed_shapes, untraceable
from ..utils.tuples import map_tensors
from .arguments import Arguments, check_shapes, check_smoothing, check_top_logps, check_truncation
from .fixed_layout import FixedLayout
from .layout import TOKEN_IDS, CompactLayout, Layout, TokenIds, saveable
from .modules import as_head

# Integers of each size, as which a float's bits can be added exactly.
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}

Result = TypeVar("Result")


def enter(compute: Callable[..., Result], hidden: Tensor, *arguments: Any) -> Result:
    """`compute(*arguments)`, for a public call on `hidden`. A graph breaks round it unless shapes are fixed."""
    return compute(*arguments) if has_fixed_shapes(hidden) else _outside_the_graph(compute, *arguments)


@torch.compiler.disable
def _outside_the_graph(compute: Callable[..., Any], *arguments: Any) -> Any:
    return compute(*arguments)


class Batch:
    """Everything is checked here. `problem` is the engine's part, and `flat` gives the loss its vectors.

    temperature: the loss's own, for a call that has none.
    looped: `hidden` has a leading axis of loops. A token's loops become adjacent rows.
    skip_zero_advantages: sequences without any advantage go last, where the engine can skip their gradient.
    fractional_mask: `mask` may weigh tokens.
    top_logps: as in `token_stats`.
    outputs: the fields of `Stats` that the engine computes only on request.
    class_weights: the argument `weight` of `linear_cross_entropy`.
    vocab_size: how many of the head's rows are `head`. Any after those are `other_rows`.
    """

    def __init__(
        self,
        arguments: Arguments,
        options: EngineOptions,
        *,
        temperature: float | Tensor | None = None,
        looped: bool = False,
        skip_zero_advantages: bool = False,
        fractional_mask: bool = False,
        top_logps: int | None = None,
        outputs: Collection[str] = (),
        class_weights: Tensor | None = None,
        token_ids: TokenIds = TOKEN_IDS,
        vocab_size: int | None = None,
    ) -> None:
        if not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
            raise RuntimeError("fused_head does not run under torch.func; use backward or torch.autograd.grad.")
        hidden, head = arguments.hidden, as_head(arguments.head)
        check_shapes(hidden, head.weight, arguments.token_ids, looped)
        self.arguments, self.options = arguments, options
        self.head, self.other_rows = head.split(vocab_size)
        self.loops = hidden.shape[0] if looped else 1
        self.fixed = has_fixed_shapes(hidden)
        self.layout = layout = self._layout(token_ids, looped, skip_zero_advantages, fractional_mask)
        self._check_rollout()
        self.temperature = self._temperature(temperature if arguments.temperature is None else arguments.temperature)
        given = dict(
            support_ids=arguments.support_ids, score_ids=arguments.score_ids, teacher_ids=arguments.teacher_ids
        )
        self.scored = {name: self._ids(name, ids) for name, ids in given.items() if ids is not None}
        flat = rearrange(hidden, "loop ... width -> (...) loop width") if looped else hidden.flatten(0, -2)
        rows = layout.select(flat)

        def same_on_every_shard() -> dict[str, Any]:
            assert isinstance(layout, CompactLayout)
            return {
                "token_ids, mask, the sequences or their zero advantages": layout.checksum(),
                "temperature": self.temperature,
                **{name: self.scored.get(name) for name in given},
                "the options": (options, top_logps, sorted(outputs), head.logit_scale, head.softcap),
                "weight": class_weights,
                "token_weights": self.flat(arguments.token_weights, torch.float64),
                "hidden": checksum(rows),
                "advantages, rollout_weights or the old, ref or gen log-probs": self._live_rollout(),
            }

        shard = Shard.of(self.head, same_on_every_shard)
        layout.check_ids(shard.vocabulary)
        self.truncated = check_truncation(options, shard, self.scored.get("support_ids"), layout.ids)
        check_top_logps(shard, top_logps, self.truncated)
        check_smoothing(shard, class_weights, layout.device, self.truncated and "mean_logits" in outputs)
        for name in ("score_ids", "teacher_ids"):
            if (ids := self.scored.get(name)) is not None:
                self.scored[name] = inside = ids.clamp(-1, shard.vocabulary - 1)
                layout.refuse((inside != ids).any(1), f"{name} must hold ids from 0 to V - 1, padded with -1.")
        self.rows = rows.flatten(0, 1) if looped else rows
        copies = (looped or not hidden.is_contiguous()) + (rows is not flat)
        self.problem = self.problem_of(
            self.rows,
            self.head,
            layout.ids,
            shard,
            copied_bytes=copies * hidden.numel() * hidden.element_size(),
            top_size=int(top_logps or 0),
            outputs=outputs,
            class_weights=class_weights,
            **{name: self.repeat_for_loops(ids) for name, ids in self.scored.items() if name != "teacher_ids"},
        )
        # These may have gradients, so they cannot wait to be flattened from inside the engine's autograd function.
        self.extras, self.constants = self._extras()

    def problem_of(
        self, rows: Tensor, head: Head, ids: Tensor, shard: Shard, copied_bytes: int, **keywords: Any
    ) -> Problem:
        """For any head, with this call's temperature and options. `ids` has an entry for each token."""
        keywords |= dict(temperature=self.temperature, options=self.options, shard=shard, copied_bytes=copied_bytes)
        return prepare_problem(rows, head, self.repeat_for_loops(ids), may_wait=not self.fixed, **keywords)

    def run(
        self, problem: Problem, prediction: GradPrediction, full_logps: bool = False, full_logps_grad: bool = True
    ) -> Stats:
        """`engine.run`, for `problem` or one made from it."""
        stats = run(problem, prediction, full_logps, full_logps_grad)
        if not isinstance(layout := self.layout, FixedLayout):
            return stats
        return map_tensors(lambda values: layout.checked(values) if values.is_floating_point() else values, stats)

    def flat(self, values: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        """A checked argument as a constant for each row. Losses ask for it once the first matmul is running."""
        return None if values is None else self._own(self.layout.flatten("", _constant(values, dtype)), values)

    def flat_logps(self, logps: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        """The same, for an argument that is always by token."""
        return None if logps is None else self._own(self.layout.select(_constant(logps, dtype).flatten()), logps)

    def _own(self, rows: Tensor, given: Tensor) -> Tensor:
        """The metrics may be read after the user has changed what was given."""
        return rows.clone() if not self.fixed and rows.data_ptr() == given.data_ptr() else rows

    def logps_at_ids(self, name: str, ids_name: str) -> Tensor:
        """The argument `name`, another model's log-probs at `ids_name`: (n, K), in float64, and -inf at padding.

        An entry is padding if its id is -1, if its log-prob is -inf or NaN, or if it repeats an earlier one.
        """
        given, ids = getattr(self.arguments, name), self.scored[ids_name]
        logps = self.layout.flatten_vectors(name, given)
        if logps is None or logps.shape != ids.shape or not given.is_floating_point():
            raise ValueError(
                f"{name} is {given.dtype} of shape {tuple(given.shape)}; pass a float for each of {ids_name}, "
                f"which has shape {tuple(getattr(self.arguments, ids_name).shape)}."
            )
        logps = logps.detach().double()
        Shard.of(self.head, lambda: {name: logps})
        padding = (ids < 0) | ~(logps > -torch.inf)
        sorted_ids, order = ids.masked_fill(padding, -1).sort(dim=1, stable=True)
        sorted_logps = logps.gather(1, order)
        repeats = (sorted_ids[:, 1:] == sorted_ids[:, :-1]) & (sorted_ids[:, 1:] >= 0)
        self.layout.refuse(
            (repeats & (sorted_logps[:, 1:] != sorted_logps[:, :-1])).any(1),
            f"{ids_name} repeats an id at a live position, with two different values in {name}; pad with -1.",
        )
        padding = padding | torch.zeros_like(padding).scatter(1, order[:, 1:], repeats)
        return logps.masked_fill(padding, -torch.inf)

    def _layout(self, naming: TokenIds, looped: bool, skip_zero_advantages: bool, fractional_mask: bool) -> Layout:
        given = self.arguments
        if not self.fixed:
            return CompactLayout(
                given.token_ids,
                naming,
                mask=given.mask,
                cu_seqlens=given.cu_seqlens,
                segment_ids=given.segment_ids,
                group=given.sequence_group,
                advantages=given.advantages if skip_zero_advantages and given.sequence_group is None else None,
                fractional_mask=fractional_mask,
            )
        for what, used in (
            ("a sharded vocabulary", self.head.group is not None),
            ("sequence_group", given.sequence_group is not None),
            ("support_ids", given.support_ids is not None),
            ("rltt", looped),
        ):
            if used:
                raise untraceable(what)
        return FixedLayout(
            given.token_ids, naming, mask=given.mask, cu_seqlens=given.cu_seqlens, segment_ids=given.segment_ids
        )

    def _check_rollout(self) -> None:
        given = self.arguments
        by_token = dict(old_logps=given.old_logps, ref_logps=given.ref_logps, gen_logps=given.gen_logps)
        for name, values in by_token.items():
            if values is not None:
                self.layout.check_per_token(name, values)
        for name, values in dict(advantages=given.advantages, rollout_weights=given.rollout_weights).items():
            if values is not None:
                self.layout.is_per_token(name, values)
        if (weights := given.token_weights) is not None and not self.layout.is_per_token("token_weights", weights):
            rows, length = self.layout.batch_size, self.layout.shape[-1]
            if weights.dim() == 1 and weights.shape[0] == length > 1:
                raise ValueError(
                    f"token_weights has {length} entries, which could be one for each sequence or for each position; "
                    f"pass ({length}, 1) for the first, or expand it to ({rows}, {length}) for the second."
                )

    def _live_rollout(self) -> Tensor | None:
        given, dtype = self.arguments, torch.float64
        vectors = [self.flat(values, dtype) for values in (given.advantages, given.rollout_weights)]
        vectors += [self.flat_logps(logps, dtype) for logps in (given.old_logps, given.ref_logps, given.gen_logps)]
        present = [vector for vector in vectors if vector is not None]
        return torch.cat(present) if present else None

    def repeat_for_loops(self, values: Tensor) -> Tensor:
        return values if self.loops == 1 else values.repeat_interleave(self.loops, dim=0)

    def _temperature(self, temperature: Any) -> float | Tensor:
        if isinstance(temperature, Tensor):
            if temperature.requires_grad:
                raise ValueError("temperature requires a gradient, which it would not get; pass temperature.detach().")
            if temperature.dim() > 0 or self.fixed:
                given = temperature if temperature.dim() > 0 else temperature.expand(self.layout.shape)
                values = self.layout.flatten("temperature", given)
                bad = ~((values > 0) & values.isfinite())
                self.layout.refuse(
                    bad, "temperature must be finite and above 0 at every live token; use 1 for greedy ones."
                )
                return values.masked_fill(bad, 1) if self.fixed else self.repeat_for_loops(values)
            temperature = temperature.item()
        check_number("temperature", temperature, above=0)
        # A graph takes a number that changes as an input, but only where it meets a tensor.
        return torch.ones_like(self.layout.ids, dtype=torch.float64) * temperature if self.fixed else temperature

    def _ids(self, name: str, given: Tensor) -> Tensor:
        ids = self.layout.flatten_vectors(name, given)
        check_integers(name, given)
        if ids is None or ids.dim() != 2 or ids.shape[1] == 0:
            raise ValueError(
                f"{name} has shape {tuple(given.shape)}; pass {tuple(self.layout.shape)} and then an axis of each "
                "token's ids, padded with -1."
            )
        return ids.long()

    def _extras(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The rows' entries of the tensors for each token or sequence, and whatever else there is."""
        layout, extras = self.layout, self.arguments.extras or {}
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras must be a dict of names to values, but is a {type(extras).__name__}.")
        tensors, constants = {}, {}
        for name, value in extras.items():
            if not isinstance(value, Tensor):
                constants[name] = value
            elif value.dim() == 0:
                constants[name] = value if self.fixed else saveable(value)
            else:
                label = f'extras["{name}"]'
                vectors = None if layout.has_one_number_each(value) else layout.flatten_vectors(label, value)
                tensors[name] = layout.flatten(label, value) if vectors is None else vectors
        if self.arguments.loop_weights is not None:
            tensors["loop_weights"] = self._loop_weights(self.arguments.loop_weights)
        if self.arguments.gen_score_logps is not None:
            tensors["gen_score_logps"] = self.logps_at_ids("gen_score_logps", "score_ids")
        return tensors, constants

    def _loop_weights(self, given: Tensor) -> Tensor:
        layout = self.layout
        check_tensor("loop_weights", given, layout.device)
        if given.shape == (self.loops,):
            weights: Tensor | None = saveable(given).expand(len(layout.ids), -1)
        else:
            weights = layout.flatten_vectors("loop_weights", given)
        if weights is None or weights.shape[1:] != (self.loops,):
            raise ValueError(
                f"loop_weights has shape {tuple(given.shape)}, but hidden has {self.loops} loops; pass "
                f"({self.loops},), or {(*layout.shape, self.loops)} for each token."
            )
        return weights.to(self.problem.spec.sum_dtype)


def _constant(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.dtype == dtype and not values.requires_grad else values.detach().to(dtype)


def checksum(rows: Tensor) -> Tensor:
    """A few integers for each row and column, equal where the bits are. The sums wrap, so nothing is widened."""
    bits = rows.detach().flatten(0, -2).view(INTEGERS[rows.element_size()])
    # An even number of flipped signs leaves a sum as it was, but not a maximum.
    parts = torch.cat([bits.sum(1, dtype=bits.dtype), bits.amax(1), bits.sum(0, dtype=bits.dtype)])
    # The ranks compare doubles, which hold only 53 bits.
    return parts.view(torch.int16)
