"""Metrics that a user's objective returns beside its losses."""

import pytest
import torch

from fused_head import LogicalStep, PolicyLoss, objective
from fused_head.losses.user_objectives import METRIC_NAMES

from . import dense
from .cases import assert_same_bits, make_case, our_loss
from .test_compile import fixed_shapes

CASE = make_case(torch.float64, shape=(6, 9), vocabulary=50)
INPUTS = CASE.rollout("old", "ref", "gen")


@objective("reporting", normalizer="sequence_mean")
def reporting(tokens, metrics_of=lambda tokens: {"probability": tokens.logps.exp(), "likely": tokens.logps > -1}):
    return -tokens.advantages * tokens.logps, metrics_of(tokens)


def metrics(loss_fn, rows=slice(None), **more):
    inputs = {name: each[rows] for name, each in INPUTS.items()}
    hidden, weight, _ = CASE.leaves()
    return loss_fn(hidden[rows], weight, CASE.ids[rows], mask=CASE.mask[rows], **inputs, **more).metrics


def assert_token_means(found):
    logps = dense.stats(CASE.logits().detach(), CASE.ids, CASE.mask)[0][CASE.mask]
    expected = dict(probability=logps.exp().mean(), likely=(logps > -1).double().mean())
    torch.testing.assert_close({name: found[name] for name in expected}, expected)
    assert not found["probability"].requires_grad


@pytest.mark.parametrize("options", [{}, dict(chunk_size=7), dict(metrics="none")], ids=str)
def test_each_is_a_token_mean(options):
    assert_token_means(metrics(PolicyLoss("reporting", **options)))
    reinforce = our_loss(CASE, "reinforce", INPUTS, normalizer="sequence_mean", **options)
    found = our_loss(CASE, "reporting", INPUTS, **options)
    torch.testing.assert_close(found, reinforce)


def test_they_merge_across_micro_batches_and_an_empty_one():
    parts = slice(0, 1), slice(1, 6), slice(0, 0)
    step, loss_fn = LogicalStep.from_masks([CASE.mask[rows] for rows in parts]), PolicyLoss("reporting")
    assert_token_means(step.merge_metrics([metrics(loss_fn, rows, step=step) for rows in parts]))


def test_with_fixed_shapes_masked_tokens_never_count():
    centred = PolicyLoss("reporting", metrics_of=lambda tokens: {"spread": (tokens.logps - tokens.logps.mean()).abs()})
    with fixed_shapes():
        found = metrics(PolicyLoss("reporting"))
        with pytest.raises(ValueError, match="depends on other tokens than it declares"):
            metrics(centred)
    assert_token_means(found)


def test_they_change_none_of_ours():
    found, plain = metrics(PolicyLoss("reporting")), metrics(PolicyLoss("reporting", metrics_of=lambda _: {}))
    assert_same_bits({name: found[name] for name in plain}, plain)


def test_each_name_of_ours_is_refused():
    ours = metrics(PolicyLoss("gspo"))
    assert ours.keys() == {*METRIC_NAMES, "max_advantage", "min_advantage"}
    for name in (*ours, "max_ratio"):
        with pytest.raises(ValueError, match=f'a metric "{name}", but PolicyLoss keeps'):
            metrics(PolicyLoss("reporting", metrics="none", metrics_of=lambda tokens, name=name: {name: tokens.logps}))


@pytest.mark.parametrize(
    ("metrics_of", "message"),
    [
        (lambda tokens: {"mean": tokens.logps.mean()}, r'shape \(\) as the metric "mean"'),
        (lambda _: {"number": 1.0}, 'a float as the metric "number"'),
        (lambda tokens: {3: tokens.logps}, "name it with a string"),
        (lambda tokens: tokens.logps, "returned a tuple"),
    ],
)
def test_a_metric_that_is_no_value_by_token_is_refused(metrics_of, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metrics(PolicyLoss("reporting", metrics_of=metrics_of))
