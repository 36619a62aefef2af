"""What the engine is asked: a call's live rows and its head, as tensors and their `Spec`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.checks import check_choice, check_count, check_number
from ..utils.tuples import map_tensors
from .devices import Tiling, cdiv, has_16_bit_matmul, matmul_dtype, runs_kernels, tiling_on
from .entries import MAX_SLOTS
from .head import Head, LowRankHead
from .shards import Shard
from .stats import Acceptance, Divergence, Picks, RowStats, Softmax, Tail

# Beside the top k and the target, a row has slots for at least this many ties at the cutoff.
SPARE_SLOTS = 8


class Truncation(NamedTuple):
    top_k: int | None
    top_p: float | None


@dataclass(frozen=True)
class EngineOptions:
    top_k: int | None = None
    top_p: float | None = None
    chunk_size: int | None = None
    max_workspace: int | None = None
    backend: str = "auto"
    grad_samples: int | None = None

    def __post_init__(self) -> None:
        if self.top_k is not None:
            # Samplers spell "no top-k" as 0 or -1.
            check_count("top_k", self.top_k, least=-1)
        if self.top_p is not None:
            check_number("top_p", self.top_p, above=0, most=1)
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)
        if self.max_workspace is not None:
            check_number("max_workspace", self.max_workspace, above=0)
        check_choice("backend", self.backend, ("auto", "triton", "torch"))
        if self.grad_samples is not None:
            check_count("grad_samples", self.grad_samples, least=4)
            if self.grad_samples > MAX_SLOTS:
                raise ValueError(
                    f"grad_samples must be at most {MAX_SLOTS}, but is {self.grad_samples}; more would be no faster "
                    "than the exact gradient, which grad_samples=None gives."
                )

    def truncation(self, vocabulary: int) -> Truncation | None:
        top_k = int(self.top_k) if self.top_k is not None and 0 < self.top_k < vocabulary else None
        top_p = float(self.top_p) if self.top_p is not None and self.top_p < 1 else None
        return Truncation(top_k, top_p) if top_k or top_p else None


class Inputs(NamedTuple):
    """The matmul's weight is `frozen_weight` and then `weight`, side by side. `ids` count from this rank's slice."""

    weight: Tensor
    bias: Tensor | None
    frozen_weight: Tensor | None
    seed: Tensor | None  # of `grad_samples`
    class_weights: Tensor | None  # each id's weight in `mean_logits`
    # The rest have an entry for each row.
    hidden: Tensor
    ids: Tensor
    logit_multiplier: Tensor
    support_ids: Tensor | None = None
    score_ids: Tensor | None = None
    target_logits: Tensor | None = None  # a back end's own, if it finds them before the softmax
    jsd_beta: Tensor | None = None  # in float64
    lk_eta: Tensor | None = None
    untempered_multiplier: Tensor | None = None
    teacher: "Inputs | None" = None

    def at(self, rows: slice | Tensor) -> "Inputs":
        if isinstance(rows, slice) and rows == slice(0, self.ids.shape[0]):
            return self
        by_row = [None if values is None else values[rows] for values in self[FIRST_BY_ROW:-1]]
        return Inputs._make([*self[:FIRST_BY_ROW], *by_row, self.teacher and self.teacher.at(rows)])


FIRST_BY_ROW = Inputs._fields.index("hidden")


class GradDtypes(NamedTuple):
    """The dtype of each gradient, or None for one that is not needed."""

    hidden: torch.dtype | None = None
    weight: torch.dtype | None = None
    bias: torch.dtype | None = None

    @property
    def head(self) -> bool:
        return bool(self.weight or self.bias)


class Store(Enum):
    """What a chunk keeps for its gradient."""

    # exp(logit - base), which already is the log-prob's gradient but for one factor in each row.
    EXPONENTIALS = auto()
    # The logits, from which one more pass over the chunk forms any output's gradient.
    # In a 16-bit call they are float16, less each tile's maximum.
    LOGITS = auto()
    # The logits unrounded, to be ranked, summed again or compared with a teacher's.
    EXACT_LOGITS = auto()


@dataclass(kw_only=True)
class Spec:
    """A call's sizes, dtypes and options, without its tensors. Planning and counting memory need nothing else.

    It is never changed, but a frozen dataclass is slow to build.
    """

    rows: int
    width: int  # the hidden size, with the rank of an adapter
    trained_width: int  # how many of the weight's last columns may get a gradient
    shard: Shard
    has_bias: bool
    softcap_scale: float | None  # under a soft cap, the factor inside the tanh
    support_size: int  # how many ids each row's softmax is over; 0 for the whole vocabulary
    score_size: int  # how many `score_ids` a row has
    dtype: torch.dtype  # what the first matmul's inputs are rounded to
    split_weight: bool  # whether a float32 weight enters that matmul as two bf16 halves
    matrix_dtype: torch.dtype  # that of the other two matmuls' inputs
    hidden_dtype: torch.dtype
    grads: GradDtypes
    on_gpu: bool
    tiling: Tiling | None  # None on the torch back end
    options: EngineOptions
    held_bytes: int = 0  # the copies of its inputs that the call makes, and whatever else lives beside this pass
    outputs: frozenset[str] = frozenset()  # the fields of `Stats` that are computed only on request
    top_size: int = 0  # how many of a row's likeliest ids are wanted
    teacher: "Spec | None" = None
    divergence: str | None = None  # "forward_kl", "reverse_kl", "jsd", or one that `has_acceptance`
    may_wait: bool = True  # whether a value may be read from the device

    @property
    def sum_dtype(self) -> torch.dtype:
        return sum_dtype_of(self.dtype)

    @property
    def truncation(self) -> Truncation | None:
        return self.options.truncation(self.shard.vocabulary)

    @property
    def picks(self) -> int:
        return self.score_size + self.top_size

    @property
    def has_dense_mean(self) -> bool:
        """Whether the gradient of `mean_logits` is a term of each logit's, and not added to the finished dX and dW."""
        is_asked = "dense_mean" in self.outputs and not self.options.grad_samples
        return "mean_logits" in self.outputs and (self.softcap_scale is not None or is_asked)

    @property
    def has_acceptance(self) -> bool:
        return self.divergence in ("total_variation", "lk_alpha", "lk_lambda")

    @property
    def summed_divergence(self) -> str | None:
        """The one that a back end adds up over the vocabulary."""
        return "forward_kl" if self.has_acceptance else self.divergence

    @property
    def slots(self) -> int:
        """How many entries of a row the sparse schedule keeps, in each of `draws`."""
        if self.options.grad_samples:
            return min(int(self.options.grad_samples), self.shard.widest + 1)
        top_k = self.truncation.top_k if self.truncation else None
        return cdiv(top_k + 1 + SPARE_SLOTS, 16) * 16 if top_k else 0

    @property
    def draws(self) -> int:
        """Under truncation `full_logps` has another softmax, which `grad_samples` draws from too."""
        return 2 if self.options.grad_samples and self.truncation else 1

    def store(self, other_grads: frozenset[str]) -> Store:
        """`other_grads` names the outputs, besides the log-probs, that have a gradient."""
        if self.truncation or self.top_size or self.teacher or "tail_logps" in self.outputs or self.has_dense_mean:
            return Store.EXACT_LOGITS
        # Exponentials would overflow float16.
        needs_logits = self.dtype == torch.float16 or "entropy" in other_grads or self.options.grad_samples
        if self.tiling:
            return Store.LOGITS if needs_logits else Store.EXPONENTIALS
        plain = not (needs_logits or self.score_size or self.softcap_scale or self.shard.group is not None)
        return Store.EXPONENTIALS if plain and self.matrix_dtype == torch.bfloat16 else Store.EXACT_LOGITS

    def stored_dtype(self, store: Store) -> torch.dtype:
        if store is Store.EXPONENTIALS:
            return self.dtype
        return torch.float16 if store is Store.LOGITS and self.dtype.itemsize == 2 else self.sum_dtype

    def padded(self, columns: int) -> int:
        """The length of a stored row of that many logits."""
        multiple = self.tiling.columns if self.tiling else 8 if self.matrix_dtype.itemsize == 2 else 1
        return cdiv(columns, multiple) * multiple

    def matmul_writes(self, dtype: torch.dtype) -> bool:
        """Whether a matmul can write a finished gradient in `dtype`, with no float32 sums in between."""
        return dtype == self.sum_dtype or dtype == self.matrix_dtype == torch.bfloat16

    def with_known_top(self) -> "Spec":
        """Once the forward pass has found the likeliest ids, they are like any other `score_ids`."""
        return replace(self, score_size=self.picks, top_size=0) if self.top_size else self

    def holding(self, held_bytes: int) -> "Spec":
        return replace(self, held_bytes=self.held_bytes + held_bytes) if held_bytes else self

    def stats_like(self, vector: Tensor) -> RowStats:
        """The shapes and dtypes of the call's `RowStats`, for as many rows as `vector` has."""
        softmax = Softmax(*[vector] * len(Softmax._fields))
        table = vector.new_zeros(vector.shape[0], self.picks)
        untempered = softmax if "untempered_logps" in self.outputs else None
        acceptance = Acceptance(vector, vector, vector) if self.has_acceptance else None
        return RowStats(
            softmax,
            truncated=softmax if self.truncation else None,
            mean_logits=vector if "mean_logits" in self.outputs else None,
            picks=Picks(table.long(), table, table) if self.picks else None,
            tail=Tail(softmax, vector, vector) if "tail_logps" in self.outputs else None,
            teacher=softmax if self.teacher else None,
            divergence=Divergence(vector, vector, untempered, acceptance) if self.teacher else None,
        )


class Problem(NamedTuple):
    inputs: Inputs
    spec: Spec

    def asking(self, *outputs: str) -> "Problem":
        """The same with more of the outputs that are computed only on request."""
        return Problem(self.inputs, replace(self.spec, outputs=self.spec.outputs | frozenset(outputs)))


def sum_dtype_of(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def prepare_problem(
    hidden: Tensor,
    head: Head,
    ids: Tensor,
    *,
    temperature: float | Tensor,
    options: EngineOptions,
    shard: Shard,
    copied_bytes: int,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    top_size: int = 0,
    outputs: Collection[str] = (),
    class_weights: Tensor | None = None,
    may_wait: bool = True,
) -> Problem:
    """From (n, H) rows that are all live, with valid ids and positive temperatures.

    `class_weights` are those of the whole vocabulary in `mean_logits`, and all 1 by default.
    """
    dtype, height = matmul_dtype(hidden, head.weight), head.softcap or head.logit_scale
    if isinstance(temperature, Tensor):
        multiplier = height / temperature.to(sum_dtype_of(dtype))
    else:
        multiplier = ids.new_full(ids.shape, height / temperature, dtype=sum_dtype_of(dtype))

    weight, frozen = head.weight, None
    if isinstance(head, LowRankHead):
        hidden, frozen, weight = head.widened(hidden)
        copied_bytes += 2 * hidden.numel() * hidden.element_size() + 3 * weight.numel() * weight.element_size()
    ids = shard.local(ids).contiguous()
    shares = None
    if "mean_logits" in outputs:
        shares = multiplier.new_full(weight.shape[:1], 1 / shard.vocabulary)
        shares = shares if class_weights is None else shares * class_weights[shard.start :][: len(shares)].to(shares)
    inputs = Inputs(weight, head.bias, frozen, None, shares, hidden, ids, multiplier, support_ids, score_ids)
    leaves = hidden, weight, head.bias
    needs_grad = [torch.is_grad_enabled() and leaf is not None and leaf.requires_grad for leaf in leaves]
    softcap_scale = head.softcap and head.logit_scale / height
    fields = dict(held_bytes=copied_bytes, outputs=frozenset(outputs), top_size=top_size, may_wait=may_wait)
    spec = spec_of(inputs, dtype, softcap_scale, needs_grad, options, shard, **fields)
    return Problem(inputs, spec if torch.compiler.is_dynamo_compiling() else spec.holding(operand_copies(inputs, spec)))


def spec_of(
    inputs: Inputs,
    dtype: torch.dtype,
    softcap_scale: float | None,
    needs_grad: Sequence[bool],
    options: EngineOptions,
    shard: Shard,
    **fields: Any,
) -> Spec:
    """`needs_grad` has a flag for the hidden states, the weight and the bias."""
    hidden = inputs.hidden
    leaves = zip((hidden, inputs.weight, inputs.bias), needs_grad, strict=True)
    grads = GradDtypes(*(leaf.dtype if needed and leaf is not None else None for leaf, needed in leaves))
    if grads.hidden and shard.group is not None:
        # The ranks' parts of dX cancel, so they are added before they are rounded.
        grads = grads._replace(hidden=sum_dtype_of(dtype))
    # A trace plans nothing: its operator makes a spec of its own when it runs.
    traced = torch.compiler.is_dynamo_compiling()
    arithmetic = _arithmetic(dtype) if traced else _arithmetic_on(hidden, dtype, options.backend)
    return Spec(
        rows=hidden.shape[0],
        width=hidden.shape[1],
        trained_width=inputs.weight.shape[1],
        shard=shard,
        has_bias=inputs.bias is not None,
        softcap_scale=softcap_scale,
        support_size=0 if inputs.support_ids is None else inputs.support_ids.shape[1],
        score_size=0 if inputs.score_ids is None else inputs.score_ids.shape[1],
        hidden_dtype=hidden.dtype,
        grads=grads,
        on_gpu=not hidden.is_cpu,
        options=options,
        **arithmetic,
        **fields,
    )


def _arithmetic(dtype: torch.dtype) -> dict[str, Any]:
    return dict(dtype=dtype, split_weight=False, matrix_dtype=sum_dtype_of(dtype), tiling=None)


def _arithmetic_on(hidden: Tensor, dtype: torch.dtype, backend: str) -> dict[str, Any]:
    """The fields of a `Spec` that depend on the device."""
    device = hidden.device
    kernels = backend == "triton" or (backend == "auto" and dtype != torch.float64 and runs_kernels(device))
    split = (hidden.dtype, dtype) == (torch.bfloat16, torch.float32)
    narrow = torch.bfloat16 if split else dtype
    if not kernels and not has_16_bit_matmul(device, narrow):
        return _arithmetic(dtype)
    tiling = tiling_on(device, narrow, int(hidden.shape[1]) * (1 + split)) if kernels else None
    return dict(dtype=narrow, split_weight=split, matrix_dtype=narrow, tiling=tiling)


def with_teacher(
    student: Problem,
    teacher: Problem,
    divergence: str,
    jsd_beta: float | Tensor,
    lk_eta: float | Tensor,
    temperature: float | Tensor | None,
) -> Problem:
    """Both have the same rows, back end and shard. With `temperature`, `untempered_logps` is an output too.

    Beside a teacher, the entropy has a gradient only if it is asked for as an output.
    """
    multiplier = student.inputs.logit_multiplier
    inputs = student.inputs._replace(
        teacher=map_tensors(lambda tensor: tensor.detach(), teacher.inputs),
        jsd_beta=torch.ones_like(multiplier, dtype=torch.float64) * jsd_beta if divergence == "jsd" else None,
        lk_eta=torch.ones_like(multiplier) * lk_eta if divergence == "lk_lambda" else None,
        untempered_multiplier=None if temperature is None else multiplier * temperature,
    )
    spec = replace(student.spec, teacher=teacher.spec, divergence=divergence).holding(teacher.spec.held_bytes)
    return Problem(inputs, spec) if temperature is None else Problem(inputs, spec).asking("untempered_logps")


def operand_copies(inputs: Inputs, spec: Spec) -> int:
    """The bytes of the copies that a back end makes of the hidden states and the weight."""
    hidden = spec.split_weight or needs_copy(inputs.hidden, spec.dtype)
    weight = inputs.frozen_weight is not None or needs_copy(inputs.weight, spec.dtype)
    return copy_bytes(spec, spec.rows * hidden + spec.shard.widest * weight)


def copy_bytes(spec: Spec, rows: int) -> int:
    return rows * (spec.width + -spec.width % 8) * spec.dtype.itemsize * (1 + spec.split_weight)


def needs_copy(matrix: Tensor, dtype: torch.dtype) -> bool:
    """Tensor descriptors and fast matmuls need contiguous rows that start on 16 bytes."""
    width = matrix.shape[1]
    return (matrix.dtype, matrix.stride(), width % 8, matrix.data_ptr() % 16) != (dtype, (width, 1), 0, 0)
