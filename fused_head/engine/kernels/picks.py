"""The kernels behind `score_ids` and `top_logps`."""

import triton
import triton.language as tl

from .common import dot, tanh


@triton.jit(do_not_specialize=["picks", "vocabulary"], do_not_specialize_on_alignment=["ids"])
def scores_at_ids(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    picks: int,
    vocabulary: int,
    width: int,
    stride: int,
    softcap_scale: float,
    CAPPED: tl.constexpr,
    PICKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each row's scores at its ids, or 0 outside the vocabulary.

    They are one column of a small matmul, so that they round as the scores in the softmax's sum do.
    """
    groups = tl.cdiv(picks, PICKS)
    row = (tl.program_id(0) // groups).to(tl.int64)
    places, lanes = tl.program_id(0) % groups * PICKS + tl.arange(0, PICKS), tl.arange(0, 16)
    column = tl.load(ids + row * picks + places, places < picks, -1)
    present = (column >= 0) & (column < vocabulary)
    sums = tl.zeros((PICKS, 16), tl.float32)
    for start in range(0, width, DEPTH):
        inner = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(hidden + (row + lanes[:, None]) * stride + inner, (lanes[:, None] == 0) & (inner < width), 0.0)
        w = tl.load(weight + column[:, None] * stride + inner, present[:, None] & (inner < width), 0.0)
        sums = dot(w, x.T, sums)
    z = tl.sum(tl.where(lanes[None, :] == 0, sums, 0.0), 1)
    if bias is not None:
        z += tl.load(bias + column, present, 0.0)
    if CAPPED:
        z = tanh(z * softcap_scale)
    tl.store(out + row * picks + places, tl.where(present, z, 0.0), places < picks)


@triton.jit(do_not_specialize=["picks", "vocabulary"], do_not_specialize_on_alignment=["ids"])
def group_peaks(
    scores: tl.tensor,
    tiles: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    picks: int,
    vocabulary: int,
    stride: int,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """The best score, besides the target's, in each group of columns of a row's `picks` chosen `tiles`."""
    row = tl.program_id(0).to(tl.int64)
    GROUPS: tl.constexpr = COLUMNS // GROUP
    groups = tl.program_id(1) * TILES * GROUPS + tl.arange(0, TILES * GROUPS)
    live = groups < picks * GROUPS
    first = tl.load(tiles + row * picks + groups // GROUPS, live, 0).to(tl.int32) * COLUMNS + groups % GROUPS * GROUP
    columns = first[:, None] + tl.arange(0, GROUP)[None, :]
    z = tl.load(scores + row * stride + columns, live[:, None])
    z = tl.where((columns < vocabulary) & (columns != tl.load(ids + row)), z, float("-inf"))
    tl.store(out + row * picks * GROUPS + groups, tl.max(z, 1), live)
