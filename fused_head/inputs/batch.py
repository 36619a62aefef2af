"""A call's arguments, checked and flattened."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ..engine import EngineOptions, GradPrediction, Problem, Result, Shard, prepare_problem, run
from ..utils.checks import check_count, check_integers, check_number, check_tensor
from ..utils.tracing import has_fixed_shapes, untraceable
from ..utils.tuples import map_tensors
from .arguments import Arguments, check_shapes
from .fixed_layout import FixedLayout
from .layout import Layout
from .modules import as_head

PER_TOKEN = ("old_logps", "ref_logps", "gen_logps")
MAX_TOP_LOGPS = 1024
PER_TOKEN_OR_SEQUENCE = ("advantages", "rollout_weights")


class Batch:
    """Everything is checked here. `problem` is the engine's part, and `flat` gives the loss its vectors.

    looped: `hidden` has a leading axis of loops. A token's loops become adjacent rows.
    skip_zero_advantages: sequences without any advantage go last, where the engine can skip their gradient.
    fractional_mask: `mask` may weigh tokens.
    top_logps, logsumexp: further outputs, as in `token_stats`.
    score_name: the argument that holds the ids to be scored.
    """

    def __init__(
        self,
        arguments: Arguments,
        options: EngineOptions,
        *,
        looped: bool = False,
        skip_zero_advantages: bool = False,
        fractional_mask: bool = False,
        top_logps: int | None = None,
        logsumexp: bool = False,
        score_name: str = "score_ids",
    ) -> None:
        if not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
            raise RuntimeError("fused_head does not run under torch.func; use backward or torch.autograd.grad.")
        hidden, head = arguments.hidden, as_head(arguments.head)
        check_shapes(hidden, head.weight, arguments.token_ids, looped)
        self.arguments, self.head, self.loops = arguments, head, hidden.shape[0] if looped else 1
        self.fixed, self._score_name = has_fixed_shapes(hidden), score_name
        if self.fixed:
            self.layout: Layout = self._fixed_layout(looped)
        else:
            self.layout = Layout(
                arguments.token_ids,
                mask=arguments.mask,
                cu_seqlens=arguments.cu_seqlens,
                segment_ids=arguments.segment_ids,
                group=arguments.sequence_group,
                advantages=arguments.advantages if skip_zero_advantages and arguments.sequence_group is None else None,
                fractional_mask=fractional_mask,
            )
        layout = self.layout
        temperature, support_ids, score_ids = self._temperature(), self._ids("support_ids"), self._ids(score_name)
        shard = Shard.of(
            head,
            lambda: {
                "token_ids, mask, the sequences or their zero advantages": layout.checksum(),
                "temperature": temperature,
                "support_ids": support_ids,
                score_name: score_ids,
                "the options": (options, top_logps, head.logit_scale, head.softcap),
            },
        )
        layout.check_ids(shard.vocabulary)
        self.truncated = _check_truncation(options, shard, support_ids, self._each_loop(layout.ids))
        _check_top_logps(shard, top_logps, self.truncated)
        if score_ids is not None:
            inside = score_ids.clamp(-1, shard.vocabulary - 1)
            layout.refuse((inside != score_ids).any(1), f"{score_name} must hold ids from 0 to V - 1, padded with -1.")
            score_ids = inside
        flat = rearrange(hidden, "loop ... width -> (...) loop width") if looped else hidden.flatten(0, -2)
        rows = self.live_rows(flat)
        self.problem = prepare_problem(
            rows.flatten(0, -2),
            head,
            self._each_loop(layout.ids),
            temperature=temperature,
            support_ids=support_ids,
            score_ids=score_ids,
            top_size=int(top_logps or 0),
            logsumexp=logsumexp,
            options=options,
            shard=shard,
            copied_bytes=((looped or not hidden.is_contiguous()) + (rows is not flat))
            * hidden.numel()
            * hidden.element_size(),
        )
        for name in (*PER_TOKEN, *PER_TOKEN_OR_SEQUENCE):
            if (values := getattr(arguments, name)) is not None:
                (layout.check_per_token if name in PER_TOKEN else layout.is_per_token)(name, values)
        # These may have gradients, so they cannot wait to be flattened from inside the engine's autograd function.
        self.extras, self.constants = self._extras()

    def run(
        self, problem: Problem, prediction: GradPrediction, full_logps: bool = False, full_logps_grad: bool = True
    ) -> Result:
        """`engine.run`, for `problem` or one made from it."""
        if not isinstance(self.layout, FixedLayout):
            return run(problem, prediction, full_logps, full_logps_grad)
        # The check of a prediction would have to be read.
        problem = Problem(problem.inputs, replace(problem.spec, may_wait=False))
        result = run(problem, GradPrediction(other_grads=prediction.other_grads))
        return Result(map_tensors(self.layout.checked, result.stats), result.picked_ids, result.teacher_entropy)

    def live_rows(self, flat: Tensor) -> Tensor:
        if isinstance(self.layout, FixedLayout):
            return flat.masked_fill(~self.layout.live[:, None], 0)
        return flat if self.layout.index is None else _SelectRows.apply(flat, self.layout.index)

    def flat(self, name: str, dtype: torch.dtype) -> Tensor | None:
        """The argument `name` as a constant for each live token. Losses ask for it once the first matmul is running."""
        if (values := getattr(self.arguments, name)) is None:
            return None
        layout, values = self.layout, values.detach()
        return (layout.flatten_per_token(values) if name in PER_TOKEN else layout.flatten(name, values)).to(dtype)

    def logps_at_ids(self, name: str) -> Tensor:
        """The argument `name`, another model's log-probs at the scored ids: (n, K), in float64, -inf at padding."""
        given, ids = getattr(self.arguments, name), self.problem.inputs.score_ids
        assert ids is not None
        logps = self.layout.flatten_vectors(name, given)
        if logps is None or logps.shape != ids.shape or not given.is_floating_point():
            raise ValueError(
                f"{name} is {given.dtype} of shape {tuple(given.shape)}; pass a float for each of {self._score_name}, "
                f"which has shape {tuple(getattr(self.arguments, self._score_name).shape)}."
            )
        return logps.detach().double().masked_fill(ids < 0, -torch.inf)

    def _fixed_layout(self, looped: bool) -> FixedLayout:
        given = self.arguments
        for what, used in (
            ("a sharded vocabulary", self.head.group is not None),
            ("sequence_group", given.sequence_group is not None),
            ("support_ids", given.support_ids is not None),
            ("rltt", looped),
        ):
            if used:
                raise untraceable(what)
        return FixedLayout(given.token_ids, mask=given.mask, cu_seqlens=given.cu_seqlens, segment_ids=given.segment_ids)

    def _each_loop(self, values: Tensor) -> Tensor:
        return values if self.loops == 1 else values.repeat_interleave(self.loops, dim=0)

    def _temperature(self) -> float | Tensor:
        temperature = self.arguments.temperature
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
                return values.masked_fill(bad, 1) if self.fixed else self._each_loop(values)
            temperature = temperature.item()
        check_number("temperature", temperature, above=0)
        return temperature

    def _ids(self, name: str) -> Tensor | None:
        if (given := getattr(self.arguments, name)) is None:
            return None
        ids = self.layout.flatten_vectors(name, given)
        check_integers(name, given)
        if ids is None or ids.dim() != 2 or ids.shape[1] == 0:
            raise ValueError(
                f"{name} has shape {tuple(given.shape)}; pass {tuple(self.layout.shape)} and then an axis of each "
                "token's ids, padded with -1."
            )
        return self._each_loop(ids.long())

    def _extras(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The live entries of the tensors for each token or sequence, and whatever else there is."""
        layout, extras = self.layout, self.arguments.extras or {}
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras must be a dict of names to values, but is a {type(extras).__name__}.")
        constants = {name: each for name, each in extras.items() if not isinstance(each, Tensor) or each.dim() == 0}
        tensors = {}
        for name in (name for name in extras if name not in constants):
            label, values = f'extras["{name}"]', extras[name]
            vectors = None if layout.has_one_number_each(values) else layout.flatten_vectors(label, values)
            tensors[name] = layout.flatten(label, values) if vectors is None else vectors
        if (given := self.arguments.loop_weights) is not None:
            check_tensor("loop_weights", given, layout.device)
            shared = given.shape == (self.loops,)
            weights = given.expand(layout.count, -1) if shared else layout.flatten_vectors("loop_weights", given)
            if weights is None or weights.shape[1:] != (self.loops,):
                raise ValueError(
                    f"loop_weights has shape {tuple(given.shape)}, but hidden has {self.loops} loops; pass "
                    f"({self.loops},), or {(*layout.shape, self.loops)} for each token."
                )
            tensors["loop_weights"] = weights.to(self.problem.spec.sum_dtype)
        if self.arguments.gen_score_logps is not None:
            tensors["gen_score_logps"] = self.logps_at_ids("gen_score_logps")
        return tensors, constants


def _check_truncation(options: EngineOptions, shard: Shard, support_ids: Tensor | None, ids: Tensor) -> bool:
    """Whether the softmax is truncated."""
    if options.truncation(shard.vocabulary):
        if support_ids is not None:
            raise ValueError("support_ids already is the kept set; leave out top_k and top_p, or support_ids.")
        if shard.group is not None:
            raise ValueError(
                "top_k and top_p rank a whole row of logits, which no rank of a sharded head has; pass the sampler's "
                "kept set as support_ids."
            )
        return True
    if support_ids is None:
        return False
    outside, missing = (support_ids < -1) | (support_ids >= shard.vocabulary), (support_ids != ids[:, None]).all(1)
    any_outside, any_missing = torch.stack([outside.any(), missing.any()]).tolist()
    if any_outside:
        raise ValueError(f"support_ids must hold ids from 0 to {shard.vocabulary - 1}, padded with -1.")
    if any_missing:
        raise ValueError(
            f"support_ids lacks the sampled token at {int(missing.sum())} live positions, such as token "
            f"{int(ids[missing][0])}; shift it as token_ids is, or mask the tokens that were not sampled."
        )
    return True


def _check_top_logps(shard: Shard, top_logps: int | None, truncated: bool) -> None:
    if top_logps is None:
        return
    check_count("top_logps", top_logps)
    if top_logps > min(shard.vocabulary, MAX_TOP_LOGPS):
        raise ValueError(
            f"top_logps={top_logps}, but the vocabulary has {shard.vocabulary:,} ids and the limit is "
            f"{MAX_TOP_LOGPS:,}; ask for fewer."
        )
    if truncated:
        raise ValueError("top_logps ranks the whole vocabulary; leave out top_k, top_p and support_ids.")


class _SelectRows(torch.autograd.Function):
    """`index_select` of distinct rows, whose gradient is a copy where torch's own is an atomic sum."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.shape, ctx.index = rows.shape, index
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output.new_zeros(ctx.shape).index_copy_(0, ctx.index, grad_output), None
