"""However a step is split, it is the same step."""

import sys
from functools import partial

import pytest
import torch

from fused_head import LogicalStep, LossOutput, PolicyLoss

from .cases import DEVICE, assert_matches, check_loss, dense_loss, make_case, results

CASE = make_case(torch.float64, shape=(6, 8), vocabulary=50)
CASE.mask[0], CASE.mask[1], CASE.mask[4] = torch.arange(8) < 1, torch.arange(8) < 7, False
INPUTS = CASE.rollout("old", "ref", "gen") | dict(mask=CASE.mask)
OPTIONS = dict(beta=0.1, entropy_coef=0.05, chunk_size=8)
KINDS = ["grpo", "dapo", "dr_grpo", "cispo", "sapo", "gspo", "gspo_token", "luspo", "vespo", "gmpo", "reinforce"]


def update(loss_fn, pieces, packed=False, group=None):
    """The loss, gradients and metrics of the samples in `pieces`."""
    hidden, weight, _ = CASE.leaves()

    def part(tensor, piece):
        return tensor[piece].flatten(0, 1) if packed and tensor.dim() > 1 else tensor[piece]

    bounds = [list(range(0, 8 * len(piece) + 1, 8)) if packed else None for piece in pieces]
    masks = [part(CASE.mask, piece) for piece in pieces]
    step = LogicalStep.from_masks(masks, cu_seqlens=bounds if packed else None, group=group)
    outs = []
    for piece, cu_seqlens in zip(pieces, bounds, strict=True):
        inputs = {name: part(each, piece) for name, each in INPUTS.items()}
        outs.append(
            loss_fn(part(hidden, piece), weight, part(CASE.ids, piece), cu_seqlens=cu_seqlens, step=step, **inputs)
        )
        outs[-1].loss.backward()
    loss = sum(out.loss.detach() for out in outs)
    return loss, hidden.grad, weight.grad, step.merge_metrics([out.metrics for out in outs])


def single_batch(loss_fn):
    hidden, weight, _ = CASE.leaves()
    out = loss_fn(hidden, weight, CASE.ids, **INPUTS)
    out.loss.backward()
    return out.loss.detach(), hidden.grad, weight.grad, out.metrics


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_any_split_is_the_single_batch(kind, packed):
    extra = dict(max_completion_length=8) if kind == "dr_grpo" else {}
    loss_fn = PolicyLoss(
        kind, rollout_correction="sequence_truncate", off_policy_mask_threshold=0.0, **OPTIONS, **extra
    )
    found = update(loss_fn, [[0], [5, 1, 3], [4], [2]], packed)
    torch.testing.assert_close(found, single_batch(loss_fn), rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("kind", ["grpo", "dapo"])
def test_lengths_1_and_7_as_two_micro_batches(backend, kind):
    case = make_case(shape=(2, 8), vocabulary=50).but(mask=CASE.mask[:2])
    (hidden, weight, _), inputs = case.leaves(), case.rollout("old")
    loss_fn, step = PolicyLoss(kind, backend=backend, chunk_size=4), LogicalStep.from_masks(case.mask.split(1))

    def micro_batch(row):
        own = {name: each[row, None] for name, each in (inputs | dict(mask=case.mask)).items()}
        return loss_fn(hidden[row, None], weight, case.ids[row, None], step=step, **own)

    first, second = micro_batch(0), micro_batch(1)
    loss = first.loss + second.loss
    found = results(loss, [hidden, weight], loss=loss, logps=torch.cat([first.logps, second.logps]))
    assert_matches(found, lambda dtype: dense_loss(case, dtype, kind, inputs), torch.float32)


def test_bnpo_is_the_mean_of_its_micro_batches_means():
    loss_fn, pieces = PolicyLoss("bnpo"), [[0, 1], [2, 3, 5]]
    alone = [update(loss_fn, [piece])[0] for piece in pieces]
    torch.testing.assert_close(update(loss_fn, pieces)[0], sum(alone) / 2)


def test_adapters_apply_each_factor_once():
    step = LogicalStep.from_masks([CASE.mask] * 3)
    out = PolicyLoss()(CASE.hidden, CASE.weight, CASE.ids, step=step, **INPUTS)
    assert step.scaled_loss(out) == step.scaled_loss(out, ranks=True) == out.loss
    assert step.scaled_loss(out, micro_batches=True, loss_scale=8.0) == 24 * out.loss
    with pytest.raises(TypeError, match="only once"):
        step.scaled_loss(step.scaled_loss(out, loss_scale=8.0))


@pytest.mark.parametrize("padded", [False, True])
def test_a_plan_keeps_prompts_together_under_the_budget(padded):
    lengths = {100 + 3 * index: 1 + index * 7 % 11 for index in range(24)}
    prompts = {index: f"prompt {index % 8}" for index in lengths}
    plan = LogicalStep.plan(lengths, 70, prompt_ids=prompts, padded=padded)
    assert sorted(index for batch in plan for index in batch) == list(lengths) and len(plan) <= 4
    for batch in plan:
        sizes = [lengths[index] for index in batch]
        assert (max(sizes) * len(sizes) if padded else sum(sizes)) <= 70
        assert len(batch) == 3 * len({prompts[index] for index in batch})
    with pytest.raises(ValueError, match="max_tokens is 12; raise it"):
        LogicalStep.plan(lengths, 12, prompt_ids=prompts)


@pytest.mark.parametrize("scale", [False, True])
def test_group_advantages_in_any_order(scale):
    rewards, order = CASE.noise(0, (3, 4)).double(), torch.randperm(12, generator=torch.Generator().manual_seed(0))
    rewards[1] = 0.1
    expected = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4 if scale else 1)
    prompts = torch.tensor([70, 3, 12], device=DEVICE).repeat_interleave(4)[order]
    found = LogicalStep.group_advantages(rewards.flatten()[order], prompts, scale=scale)
    torch.testing.assert_close(found, expected.flatten()[order])
    assert not found[prompts == 3].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LogicalStep.from_masks(CASE.mask), r"pass \[mask\]"),
        (lambda: LogicalStep.from_batches({"labels": CASE.ids}), r"pass \[batch\]"),
        (lambda: LogicalStep.from_batches([CASE.ids]), "must be the dict of the model's arguments"),
        (lambda: LogicalStep(-1, 2), "num_tokens must be a whole number"),
        (lambda: LogicalStep(CASE.mask.sum(1), 2), "num_tokens must be a whole number"),
        (lambda: LogicalStep(9, 2.5), "num_sequences must be a whole number"),
        (lambda: LogicalStep(9, None), "num_sequences must be a whole number"),
        (lambda: halves(LogicalStep(5, 99)), "step counts 5 tokens and 99 sequences"),
        (lambda: halves(LogicalStep(99, 5), loss_type="bnpo"), "mean over micro-batches"),
        (lambda: halves(LogicalStep.from_masks([CASE.mask]), loss_type="bnpo"), "mean over micro-batches"),
        (lambda: LogicalStep(99, 5).scaled_loss(LossOutput(0, 0, 0, {}), micro_batches=True), "in loss_scale"),
        (lambda: LogicalStep.from_masks([CASE.mask * 2]), "other than 0 and 1"),
        (lambda: LogicalStep.from_masks([CASE.mask], cu_seqlens=[]), "an entry for each"),
        (lambda: LogicalStep.group_advantages(torch.tensor([1.0, torch.nan]), [0, 0]), "rewards holds nan"),
        (lambda: LogicalStep.group_advantages(torch.ones(3), [0, 0]), "give one for each"),
        (lambda: LogicalStep.group_advantages(torch.ones(2), torch.ones(2, 3)), "prompt_ids must hold one value"),
        (lambda: LogicalStep.group_advantages(torch.ones(2), {0: "a", 5: "a"}), "keys must be the indices"),
        (lambda: LogicalStep.plan([3, 4], 9, prompt_ids=[[1], [2]]), "prompt_ids must hold one value"),
        (lambda: LogicalStep.from_masks([CASE.mask]).merge_metrics([]), "one for each micro-batch"),
    ],
)
def test_bad_steps(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_group_advantages_reads_a_dict_by_key():
    found = LogicalStep.group_advantages(torch.tensor([1.0, 5.0, 3.0]), {1: "b", 2: "a", 0: "a"}, scale=False)
    assert found.tolist() == [-1, 0, 1]


@pytest.mark.parametrize("padded", [False, True])
def test_a_plan_is_first_fit_with_the_longest_first(padded):
    lengths, expected = torch.randint(0, 60, (300,), generator=torch.Generator().manual_seed(0)).tolist(), []

    def cost(batch):
        return max(lengths[each] for each in batch) * len(batch) if padded else sum(lengths[each] for each in batch)

    for index in sorted(range(300), key=lengths.__getitem__, reverse=True):
        if not any(cost([*batch, index]) <= 100 and not batch.append(index) for batch in expected):
            expected.append([index])
    assert LogicalStep.plan(lengths, 100, padded=padded) == expected


@pytest.mark.parametrize("padded", [False, True])
def test_a_plan_takes_near_linear_work(padded):
    def lines_run(count):
        lines, earlier = [], sys.gettrace()

        def trace(*_):
            lines.append(None)
            return trace

        sys.settrace(trace)
        try:
            LogicalStep.plan([60 + each % 7 for each in range(count)], 100, padded=padded)
        finally:
            sys.settrace(earlier)
        return len(lines)

    assert lines_run(1600) < 6 * lines_run(400)


def halves(step, ids=CASE.ids, **options):
    calls = [{name: each[rows] for name, each in INPUTS.items()} for rows in (slice(3), slice(3, 6))]
    pairs = zip(CASE.hidden.split(3), ids.split(3), calls, strict=True)
    return [PolicyLoss(**options)(hidden, CASE.weight, part, step=step, **call).metrics for hidden, part, call in pairs]


@pytest.mark.parametrize("metrics", ["basic", "none"])
@pytest.mark.parametrize("chosen", [[0], [0, 1, 1]], ids=str)
def test_merging_other_pieces_than_the_step_s_is_refused(metrics, chosen):
    step = LogicalStep.from_masks(CASE.mask.split(3))
    with pytest.raises(ValueError, match=r"but the step counted .*each micro-batch once"):
        step.merge_metrics([halves(step, metrics=metrics)[each] for each in chosen])


@pytest.mark.parametrize("metrics", ["basic", "none"])
def test_a_step_may_be_counted_whole_or_by_hand_and_run_in_pieces(metrics):
    expected = single_batch(PolicyLoss(metrics=metrics))[-1]
    for step in (
        LogicalStep.from_masks([CASE.mask]),
        LogicalStep(int(CASE.mask.sum()), 5),
        LogicalStep(CASE.mask.sum(), 5.0),
    ):
        torch.testing.assert_close(step.merge_metrics(halves(step, metrics=metrics)), expected)


def test_a_step_that_counts_ignored_ids_is_refused():
    ids, whole = CASE.ids.masked_fill(torch.arange(8, device=DEVICE) < 4, -100), LogicalStep.from_masks([CASE.mask])
    for step in (LogicalStep.from_masks(CASE.mask.split(3)), whole):
        with pytest.raises(ValueError, match="with 0 where an id is -100"):
            halves(step, ids)
    with pytest.raises(ValueError, match=r"with 0 where an id is -100.*from_batches .* sees no mask"):
        PolicyLoss()(CASE.hidden, CASE.weight, ids, step=whole, **INPUTS | dict(mask=CASE.mask & (ids >= 0)))
    step = LogicalStep.from_masks((CASE.mask & (ids >= 0)).split(3))
    assert step.merge_metrics(halves(step, ids))["num_tokens"] == step.num_tokens


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed without boundaries"])
@pytest.mark.parametrize("call_masks_them", [False, True])
def test_several_masks_that_count_ignored_ids_are_reported(packed, call_masks_them):
    masks = [torch.arange(8, device=DEVICE).expand(2, 8) < length for length in (6, 7)]
    hidden, ids = CASE.hidden[:2], CASE.ids[:2].masked_fill(torch.arange(8, device=DEVICE) < 3, -100)
    if packed:
        hidden, ids, masks = hidden.flatten(0, 1), ids.flatten(), [mask.flatten() for mask in masks]
    mask = masks[0] & (ids != -100) if call_masks_them else None
    # Without boundaries, the same call could be a right one.
    reported = partial(pytest.warns, UserWarning) if packed else partial(pytest.raises, ValueError)
    with reported(match="with 0 where an id is -100"):
        PolicyLoss("cross_entropy")(hidden, CASE.weight, ids, mask=mask, step=LogicalStep.from_masks(masks))


@pytest.mark.parametrize("with_mask", [False, True])
def test_padding_to_the_size_of_the_step_s_mask_is_no_mistake(with_mask):
    hidden, ids, loss_fn = CASE.hidden[:2, :6], CASE.ids[:2, :6].clone(), PolicyLoss("cross_entropy")
    ids[:, 3:], step = -100, LogicalStep.from_masks([torch.ones(2, 3, device=DEVICE)])
    masks = (ids >= 0).split(1) if with_mask else (None, None)
    calls = zip(hidden.split(1), ids.split(1), masks, strict=True)
    parts = [loss_fn(rows, CASE.weight, part, mask=mask, step=step).loss for rows, part, mask in calls]
    torch.testing.assert_close(sum(parts), loss_fn(hidden, CASE.weight, ids).loss)


def test_the_calls_may_group_a_step_s_sequences_anew():
    step, loss_fn = LogicalStep.from_masks([CASE.mask[[0, 2, 3]], CASE.mask[[1, 4, 5]]]), PolicyLoss()
    ids = CASE.ids.masked_fill(~CASE.mask, -100)
    torch.testing.assert_close(step.merge_metrics(halves(step, ids)), single_batch(loss_fn)[-1])


@pytest.mark.parametrize("option", ["entropy_coef", "z_loss_coef"])
def test_under_the_sum_normalizer_every_term_is_a_sum(option):
    inputs, options = CASE.rollout("old"), {option: 0.3, "chunk_size": 8}
    summed = check_loss(CASE, "grpo", inputs, normalizer="sum", **options)
    mean = check_loss(CASE, "grpo", inputs, normalizer="token_mean", **options)
    for name in ("loss", "d_hidden", "d_weight"):
        torch.testing.assert_close(summed[name] / CASE.mask.sum(), mean[name])
