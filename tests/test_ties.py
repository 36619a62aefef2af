"""A target that only ties for the largest logit is not the likeliest id, whoever asks."""

import pytest
import torch

from fused_head import Head, PolicyLoss, token_stats
from fused_head.integrations.liger import LigerFusedLinearCrossEntropyLoss

from .cases import DEVICE, DTYPES, make_case


def tied(dtype):
    """A case, and its `is_top1`. Rows 3 and 4 are equal, and so are 7 and 290. Sums of small integers are exact."""
    case = make_case(dtype, shape=(1, 7))
    weight = (case.weight * 8).round() / 8
    weight[4], weight[290] = weight[3], weight[7]
    likeliest, ids = (
        torch.tensor([each], device=DEVICE) for each in ([3, 3, 7, 7, 9, 299, 9], [3, 4, 7, 290, 9, 299, 8])
    )
    case = case.but(hidden=4 * weight[likeliest], weight=weight, ids=ids)
    is_top1 = torch.tensor([[False] * 4 + [True, True, False]], device=DEVICE)
    return case, is_top1


@pytest.mark.every_tile(slow=True)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_two_equal_rows(backend, dtype):
    case, is_top1 = tied(dtype)
    found = token_stats(case.hidden, case.weight, case.ids, is_top1=True, backend=backend)
    assert torch.equal(found.is_top1, is_top1)
    assert torch.equal(found.logps, token_stats(case.hidden, case.weight, case.ids, backend=backend).logps)


@pytest.mark.slow_on_triton
@pytest.mark.every_tile(slow=True)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [40, 1088])
def test_two_equal_rows_whose_sums_are_rounded(backend, dtype, width):
    case = make_case(dtype, shape=(1, 8), width=width, vocabulary=512, bias=True)
    ids = torch.arange(8, device=DEVICE)[None] * 61
    case.weight[256:], case.bias[256:] = case.weight[:256], case.bias[:256]
    head = Head(case.weight, bias=case.bias)
    found = token_stats(case.hidden + 30 * case.weight[ids], head, ids, is_top1=True, backend=backend)
    assert (found.logps.exp() > 0.4).any() and not found.is_top1.any()


@pytest.mark.parametrize("options", [{}, dict(chunk_size=4), dict(top_k=5), dict(grad_samples=16)], ids=str)
def test_the_accuracy_in_training(backend, options):
    case, is_top1 = tied(torch.bfloat16)
    hidden, weight, _ = case.leaves()
    out = PolicyLoss("cross_entropy", backend=backend, **options)(hidden, Head(weight, softcap=30.0), case.ids)
    torch.testing.assert_close(out.metrics["accuracy"], is_top1.float().mean())


def test_the_accuracy_under_fullgraph():
    case, is_top1 = tied(torch.float32)
    loss_fn = torch.compile(PolicyLoss("cross_entropy"), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(loss_fn(case.hidden, case.weight, case.ids).metrics["accuracy"], is_top1.float().mean())


def test_a_tie_with_a_row_past_vocab_size(backend):
    case, _ = tied(torch.float32)
    ids = torch.tensor([[7] * 6 + [9]], device=DEVICE)
    hidden = case.weight[ids] * torch.arange(2, 9, device=DEVICE)[:, None]
    loss_fn = PolicyLoss("cross_entropy", distillation="jsd", vocab_size=280, backend=backend)
    out = loss_fn(hidden, case.weight, ids, teacher_hidden=hidden, teacher_head=case.weight)
    assert out.metrics["accuracy"].item() == pytest.approx(1 / 7)


def test_a_head_of_zeros(backend):
    case = make_case(torch.bfloat16, shape=(8,))
    loss_fn = LigerFusedLinearCrossEntropyLoss(return_token_accuracy=True, engine_options=dict(backend=backend))
    assert loss_fn(0 * case.weight, case.hidden, case.ids % 3).token_accuracy == 0


def test_the_only_id_is_the_likeliest(backend):
    case = make_case(vocabulary=1, shape=(3,))
    assert token_stats(case.hidden, case.weight, case.ids, is_top1=True, backend=backend).is_top1.all()


def test_the_accuracy_under_support_ids():
    case, is_top1 = tied(torch.float32)
    support_ids = torch.tensor([3, 4, 7, 8, 9, 9, 290, 299, -1], device=DEVICE).expand(1, 7, -1)
    out = PolicyLoss("cross_entropy")(case.hidden, case.weight, case.ids, support_ids=support_ids)
    torch.testing.assert_close(out.metrics["accuracy"], is_top1.float().mean())
