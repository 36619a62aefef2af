"""A step counts what an attached model scores, and each adapter keeps its framework's count."""

from functools import partial

import pytest
import torch

from fused_head import LogicalStep, PolicyLoss, attach
from fused_head.engine import WarnOnce
from fused_head.integrations.liger import LigerFusedLinearGRPOLoss

from .. import dense
from ..cases import make_case, relative_error, results
from ..test_work import matmuls  # noqa: F401
from .models import batch, tiny

LENGTHS = [4, 3, 5]


def packed_row(seed, padding=()):
    """`padding` is the positions of a row's trailing padding."""
    positions = torch.tensor([[*(place for length in LENGTHS for place in range(length)), *padding]])
    ids = torch.randint(3, 90, positions.shape, generator=torch.Generator().manual_seed(seed))
    labels = ids.masked_fill((positions == 0) | (torch.arange(ids.shape[1]) >= sum(LENGTHS)), -100)
    return dict(input_ids=ids, position_ids=positions, labels=labels, use_cache=False)


def unit_loss(batches, step, sequences=3):
    """On policy, with every advantage 1, it is -1."""
    head_fn, model = partial(PolicyLoss(), advantages=torch.ones(sequences), step=step), attach(tiny())
    return sum(model(**inputs, head_fn=head_fn)[0].loss.item() for inputs in batches)


def test_from_batches_counts_packed_and_padded_batches():
    batches = [*map(packed_row, range(8)), batch()]
    step = LogicalStep.from_batches(iter(batches))
    assert (step.num_tokens, step.num_sequences) == (8 * 9 + 15, 27)
    assert unit_loss(batches, step) == pytest.approx(-1)


@pytest.mark.parametrize("whole", [False, True], ids=["a mask for each", "one mask"])
def test_masks_that_take_a_packed_row_for_one_sequence_are_refused(whole):
    batches = list(map(packed_row, range(8)))
    masks = [inputs["labels"][:, 1:] != -100 for inputs in batches]
    with pytest.raises(ValueError, match=r"other masks or boundaries.*from_batches"):
        unit_loss(batches, LogicalStep.from_masks([torch.cat(masks)] if whole else masks))


@pytest.mark.parametrize(("padding", "sequences"), [(range(6), 3), (range(6), 4), ([0] * 6, 3), ([0] * 6, 9)], ids=str)
def test_a_packed_row_s_padding_is_no_sequence(padding, sequences):
    batches = [packed_row(0, padding)]
    for step in (None, LogicalStep.from_batches(batches)):
        assert unit_loss(batches, step, sequences) == pytest.approx(-1)


CASE = make_case(shape=(4, 12), vocabulary=50)
CASE.mask[1] = False
KINDS = ["grpo", "sapo", "dr_grpo", "luspo"]


@pytest.mark.parametrize("kind", KINDS)
def test_liger_s_class_counts_a_masked_row_in_three_matmuls(kind, backend, matmuls):  # noqa: F811
    theirs = pytest.importorskip("liger_kernel.chunked_loss").LigerFusedLinearGRPOLoss
    inputs, options = CASE.rollout("ref"), dict(loss_type=kind, max_completion_length=12, compiled=False)
    # Liger lets a live row's padding into luspo.
    mask = CASE.mask.any(1, keepdim=True).expand_as(CASE.mask)

    def run(loss_fn):
        hidden, weight, _ = leaves = CASE.leaves()
        loss, _ = loss_fn(hidden, weight, CASE.ids, mask.float(), inputs["advantages"], None, inputs["ref_logps"])
        return results(loss, leaves, loss=loss)

    found = run(LigerFusedLinearGRPOLoss(**options, engine_options=dict(chunk_size=12, backend=backend)))
    assert sum(matmuls) == 3 * mask.sum() * CASE.weight.numel()
    for name, expected in run(theirs(**options)).items():
        assert relative_error(found[name], expected.double()) < 1e-5, name


@pytest.mark.parametrize("kind", KINDS)
def test_trl_s_trainer_counts_a_masked_row_in_three_matmuls(kind, backend, matmuls):  # noqa: F811
    from fused_head.integrations.trl.grpo import expectation_of, in_float64

    from .test_trl_loss import bare_trainer, options_for, trl_inputs, trl_loss

    # The bonus is a token mean, so with it no one factor makes up for another count of sequences.
    trainer = bare_trainer(kind, options_for(kind, dict(entropy_coef=0.1)))
    inputs = in_float64(trl_inputs(CASE, CASE.rollout("old"), CASE.mask.sum()))
    expectation = expectation_of(trainer, inputs, dict(chunk_size=12, backend=backend), WarnOnce(""))
    leaves, exact_leaves = CASE.leaves(), CASE.leaves(torch.float64)
    stats = expectation.loss(*leaves[:2], CASE.ids, mask=CASE.mask, **expectation.arguments)
    found = results(trl_loss(trainer, inputs, stats.logps.double(), stats.entropy), leaves)
    assert sum(matmuls) == 3 * CASE.mask.sum() * CASE.weight.numel()
    logps, entropy, _ = dense.stats(CASE.logits(exact_leaves), CASE.ids, CASE.mask)
    for name, expected in results(trl_loss(trainer, inputs, logps, entropy), exact_leaves).items():
        assert relative_error(found[name], expected) < 1e-5, name
