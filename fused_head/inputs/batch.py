"""A call's arguments, checked and flattened."""

from collections.abc import Mapping
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from ..engine import EngineOptions, Shard, prepare_problem
from ..utils.checks import check_count, check_integers, check_number, check_tensor
from .arguments import Arguments, check_shapes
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
        if torch._C._are_functorch_transforms_active():
            raise RuntimeError("fused_head does not run under torch.func; use backward or torch.autograd.grad.")
        hidden, head = arguments.hidden, as_head(arguments.head)
        check_shapes(hidden, head.weight, arguments.token_ids, looped)
        self.arguments, self.head, self.loops = arguments, head, len(hidden) if looped else 1
        self.layout = layout = Layout(
            arguments.token_ids,
            mask=arguments.mask,
            cu_seqlens=arguments.cu_seqlens,
            segment_ids=arguments.segment_ids,
            group=arguments.sequence_group,
            advantages=arguments.advantages if skip_zero_advantages and arguments.sequence_group is None else None,
            fractional_mask=fractional_mask,
        )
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
        _check_picks(shard, score_name, score_ids, top_logps, self.truncated)
        flat = rearrange(hidden, "loop ... width -> (...) loop width") if looped else hidden.flatten(0, -2)
        rows = flat if layout.index is None else _SelectRows.apply(flat, layout.index)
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
            copied_bytes=((looped or not hidden.is_contiguous()) + (rows is not flat)) * hidden.nbytes,
        )
        for name in (*PER_TOKEN, *PER_TOKEN_OR_SEQUENCE):
            if (values := getattr(arguments, name)) is not None:
                (layout.check_per_token if name in PER_TOKEN else layout.is_per_token)(name, values)
        # These may have gradients, so they cannot wait to be flattened from inside the engine's autograd function.
        self.extras, self.constants = self._extras()

    def flat(self, name: str, dtype: torch.dtype) -> Tensor | None:
        """The argument `name` as a constant for each live token. Losses ask for it once the first matmul is running."""
        if (values := getattr(self.arguments, name)) is None:
            return None
        layout, values = self.layout, values.detach()
        return (layout.flatten_per_token(values) if name in PER_TOKEN else layout.flatten(name, values)).to(dtype)

    def _each_loop(self, values: Tensor) -> Tensor:
        return values if self.loops == 1 else values.repeat_interleave(self.loops, dim=0)

    def _temperature(self) -> float | Tensor:
        temperature = self.arguments.temperature
        if isinstance(temperature, Tensor):
            if temperature.requires_grad:
                raise ValueError("temperature requires a gradient, which it would not get; pass temperature.detach().")
            if temperature.dim() > 0:
                values = self.layout.flatten("temperature", temperature)
                if not ((values > 0) & values.isfinite()).all():
                    raise ValueError(
                        "temperature must be finite and above 0 at every live token; use 1 for greedy ones."
                    )
                return self._each_loop(values)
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


def _check_picks(shard: Shard, name: str, ids: Tensor | None, top_logps: int | None, truncated: bool) -> None:
    if ids is not None and ((ids < -1) | (ids >= shard.vocabulary)).any():
        raise ValueError(f"{name} must hold ids from 0 to {shard.vocabulary - 1}, padded with -1.")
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
