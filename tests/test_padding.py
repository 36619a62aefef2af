"""Adding masked positions, masked rows or masked micro-batches changes no loss, gradient or metric."""

import random
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, product

import pytest
import torch

from fused_head import DistillationLoss, LogicalStep, PolicyLoss, objective
from fused_head.losses.registry import BUILT_IN
from fused_head.losses.terms import NORMALIZERS

from . import test_distillation
from .cases import DEVICE, assert_matches, dense_loss
from .test_compile import fixed_shapes

CASE, TEACHER = test_distillation.pair(torch.float64, shape=(4, 5), vocabulary=30)
CASE.mask[:] = torch.arange(5, device=DEVICE) < torch.tensor([[5], [1], [3], [4]], device=DEVICE)
ROLLOUT = CASE.rollout("old", "ref", "gen")
ROLLOUT["advantages"][2] = 0
# The live tokens, each as its row and column.
SEQUENCES = [[(row, column) for column in range(int(CASE.mask[row].sum()))] for row in range(4)]
# These depend on what else is in the micro-batch. All but the first cannot run with fixed shapes.
BY_MICRO_BATCH = ("bnpo", "clip_cov", "kl_cov")
OWN_OPTIONS = dict(clip_cov=dict(clip_cov_ratio=1.0, clip_cov_lb=0.1), dro=dict(dro_beta=0.3))


@objective("padded", needs="sequence")
def own(tokens):
    return -tokens.advantages * tokens.sequence_mean(tokens.ratio), {"ratio": tokens.ratio}


def loss_and_inputs(kind, normalizer):
    options = dict(normalizer=normalizer, max_completion_length=7 if normalizer == "constant_length" else None)
    if kind == "jsd":
        return DistillationLoss(kind, cross_entropy_coef=0.2, **options), test_distillation.top(TEACHER)
    if kind in test_distillation.KINDS:
        return DistillationLoss(kind, **options), dict(teacher_hidden=TEACHER.hidden)
    inputs = ROLLOUT | (CASE.sampler() if kind == "score_centering" else {})
    if kind == "cross_entropy":
        del inputs["advantages"]
    if normalizer != "token_mean":
        options |= dict(beta=0.1, entropy_coef=0.1, z_loss_coef=0.01)
    return PolicyLoss(kind, chunk_size=10, **options, **OWN_OPTIONS.get(kind, {})), inputs


def laid_out(sequences, packing, rng):
    """Rows of sequences of slots. A slot is a live token, or None. Masked slots and sequences go anywhere."""
    sequences = [list(sequence) for sequence in sequences]
    for sequence in sequences:
        for _ in range(rng.randrange(3)):
            sequence.insert(rng.randint(0, len(sequence)), None)
    for _ in range(rng.randint(1, 2)):
        sequences.insert(rng.randint(0, len(sequences)), [None] * rng.randint(1, 2))
    half = len(sequences) // 2
    rows = {
        "padded": [[sequence] for sequence in sequences],
        "cu_seqlens": [sequences],
        "segment_ids": [row for row in (sequences[:half], sequences[half:]) if row],
    }[packing]
    width = max(sum(map(len, row)) for row in rows) + 2
    for row in rows:
        spare = [None] * (width - sum(map(len, row)))
        if packing == "padded":
            row[0] += spare
        else:
            row += [spare[:1], spare[1:]]
    return rows


def arguments_of(rows, packing, inputs, hidden, rng):
    """Masked slots hold rubbish."""
    sequences = [sequence for row in rows for sequence in row]
    slots = [[slot for sequence in row for slot in sequence] for row in rows]
    mask = torch.tensor([[slot is not None for slot in row] for row in slots], device=DEVICE)
    index = torch.tensor([[slot or (0, 0) for slot in row] for row in slots], device=DEVICE).unbind(-1)

    def by_token(values):
        rubbish = torch.nan if values.is_floating_point() else 999
        return values[index].masked_fill(~mask[(..., *[None] * (values.dim() - 2))], rubbish)

    arguments = {name: by_token(values) for name, values in inputs.items() if name != "advantages"}
    arguments |= dict(hidden=by_token(hidden), token_ids=by_token(CASE.ids), mask=mask)
    if "advantages" in inputs:
        if packing != "padded" and any(map(any, sequences)) and rng.random() < 0.5:
            # None for the sequences after a row's last live token.
            sequences_held = [s for row in rows for place, s in enumerate(row) if any(map(any, row[place:]))]
        else:
            sequences_held = sequences
        owners = [next((slot[0] for slot in sequence if slot), -1) for sequence in sequences_held]
        arguments["advantages"] = torch.cat([inputs["advantages"], inputs["advantages"][:1] * torch.nan])[owners]
    lengths = [len(sequence) for sequence in sequences]
    if packing == "cu_seqlens":
        arguments["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], device=DEVICE)
    if packing == "segment_ids":
        arguments["segment_ids"] = torch.repeat_interleave(torch.tensor(lengths)).view(mask.shape).to(DEVICE)
    return arguments


def call(loss_fn, arguments, weight, step=None):
    if "teacher_hidden" in arguments:
        arguments = arguments | dict(teacher_head=TEACHER.weight)
    if loss_fn.loss_type == "rltt":
        arguments = arguments | dict(hidden=torch.stack([arguments["hidden"] / 2, arguments["hidden"]]))
    return loss_fn(head=weight, step=step, **arguments)


def outcome(outs, leaves, metrics):
    loss = sum(out.loss for out in outs)
    d_hidden, d_weight = torch.autograd.grad(loss, leaves)
    return dict(loss=loss.detach(), d_hidden=d_hidden, d_weight=d_weight, metrics=metrics)


def plain(loss_fn, inputs):
    hidden, weight, _ = CASE.leaves()
    out = call(loss_fn, dict(hidden=hidden, token_ids=CASE.ids, mask=CASE.mask, **inputs), weight)
    return outcome([out], [hidden, weight], out.metrics)


def with_padding(loss_fn, inputs, packing, with_step, rng, call=call):
    hidden, weight, _ = CASE.leaves()
    pieces = [SEQUENCES]
    if with_step:
        pieces = [SEQUENCES, []] if loss_fn.loss_type in BY_MICRO_BATCH else [SEQUENCES[:1], [], SEQUENCES[1:]]
    calls = [arguments_of(laid_out(piece, packing, rng), packing, inputs, hidden, rng) for piece in pieces]
    if not with_step:
        out = call(loss_fn, calls[0], weight)
        return outcome([out], [hidden, weight], out.metrics)
    # The step may or may not count the masked micro-batch.
    counted = [arguments for arguments, piece in zip(calls, pieces, strict=True) if piece or rng.random() < 0.5]
    boundaries = {} if packing == "padded" else {packing: [arguments[packing] for arguments in counted]}
    step = LogicalStep.from_masks([arguments["mask"] for arguments in counted], **boundaries)
    outs = [call(loss_fn, arguments, weight, step) for arguments in calls]
    return outcome(outs, [hidden, weight], step.merge_metrics([out.metrics for out in outs]))


assert_same = partial(torch.testing.assert_close, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("kind", [*BUILT_IN, "padded", *test_distillation.KINDS])
def test_padding_changes_nothing(kind):
    rng = random.Random(kind)
    ways = list(product(["padded", "cu_seqlens", "segment_ids"], [False, True], [False, True]))
    rng.shuffle(ways)
    for place, normalizer in enumerate(NORMALIZERS):
        loss_fn, inputs = loss_and_inputs(kind, normalizer)
        expected = plain(loss_fn, inputs)
        # Each loss meets every way, and over the losses so does each normaliser.
        for packing, with_step, fixed in ways[place :: len(NORMALIZERS)]:
            with fixed_shapes(may_read=True) if fixed and kind not in (*BY_MICRO_BATCH[1:], "rltt") else nullcontext():
                assert_same(with_padding(loss_fn, inputs, packing, with_step, rng), expected)


@pytest.mark.parametrize("normalizer", NORMALIZERS)
def test_the_unpadded_result_is_the_oracle_s(normalizer):
    loss_fn, inputs = loss_and_inputs("grpo", normalizer)
    options = {name: value for name, value in loss_fn._config.options.items() if value is not None}
    found = {name: value for name, value in plain(loss_fn, inputs).items() if name != "metrics"}
    assert_matches(found, partial(dense_loss, CASE, kind="grpo", inputs=inputs, **options), torch.float64)


@pytest.mark.parametrize(("kind", "packing"), [("bnpo", "cu_seqlens"), ("gspo", "segment_ids")])
def test_nor_does_it_in_a_compiled_graph(kind, packing):
    torch.compiler.reset()
    loss_fn, inputs = loss_and_inputs(kind, BUILT_IN[kind].normalizer)
    traced = torch.compile(loss_fn, fullgraph=True, backend="eager")
    found = with_padding(loss_fn, inputs, packing, True, random.Random(0), lambda _, *rest: call(traced, *rest))
    assert_same(found, plain(loss_fn, inputs))


@pytest.mark.parametrize("counted", [False, True])
def test_a_masked_micro_batch_without_metrics(counted):
    masks = [CASE.mask[:2], CASE.mask[2:], CASE.mask[:2] & False]
    step, loss_fn = LogicalStep.from_masks(masks[: 2 + counted]), PolicyLoss("cross_entropy", metrics="none")
    parts = zip((slice(2), slice(2, 4), slice(2)), masks, strict=True)
    pieces = [loss_fn(CASE.hidden[rows], CASE.weight, CASE.ids[rows], mask=m, step=step).metrics for rows, m in parts]
    for given in (pieces, pieces[:2]):
        assert_same(step.merge_metrics(given), plain(loss_fn, {})["metrics"])


@pytest.mark.parametrize("fixed", [False, True], ids=["uncompiled", "fixed shapes"])
@pytest.mark.parametrize(
    ("segments", "count", "owners"),
    [
        # A capital is a sequence with a live token. The others may be padding, or real sequences that are masked.
        (["AbCde"], 3, [0, 2]),
        (["AbCde"], 4, [0, 2]),
        (["AbCde"], 2, None),
        (["AbCde"], 6, None),
        (["Abccc", "Defff"], 2, [0, 1]),
        (["Abccc", "Defff"], 6, [0, 3]),
        (["Abccc", "Defff"], 4, None),
        (["AAAAB", "Cdddd", "eeeee"], 4, [0, 1, 2]),
    ],
    ids=str,
)
def test_advantages_may_leave_out_trailing_padding_where_that_is_unambiguous(segments, count, owners, fixed):
    segment_ids = torch.tensor([[ord(slot.lower()) - ord("a") for slot in row] for row in segments], device=DEVICE)
    mask = torch.tensor([[slot.isupper() for slot in row] for row in segments], device=DEVICE)
    advantages, rows = 2.0 ** torch.arange(count, device=DEVICE).double(), slice(len(segments))
    arguments = dict(mask=mask, segment_ids=segment_ids, advantages=advantages)

    def loss():
        with fixed_shapes() if fixed else nullcontext():
            return PolicyLoss()(CASE.hidden[rows], CASE.weight, CASE.ids[rows], **arguments).loss

    if owners is not None:
        assert_same(loss(), -advantages[owners].mean())
    elif fixed and count <= mask.numel():
        assert loss().isnan()
    else:
        with pytest.raises(ValueError, match=rf"advantages has shape \({count},\)"):
            loss()


def test_a_padded_batch_needs_an_advantage_for_every_row():
    mask = CASE.mask & (torch.arange(4, device=DEVICE) < 3)[:, None]
    with pytest.raises(ValueError, match=r"or \(4,\) for each sequence"):
        PolicyLoss()(CASE.hidden, CASE.weight, CASE.ids, mask=mask, advantages=ROLLOUT["advantages"][:3])


def test_counts_that_include_the_masked_rows_give_a_framework_s_numbers():
    mask, ones = CASE.mask & (torch.arange(4, device=DEVICE) < 3)[:, None], torch.ones(4, device=DEVICE)
    loss = partial(PolicyLoss(), CASE.hidden, CASE.weight, CASE.ids, mask=mask, advantages=ones)
    assert_same([loss().loss.item(), loss(step=LogicalStep(mask.sum(), len(mask))).loss.item()], [-1.0, -0.75])
