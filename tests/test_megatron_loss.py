"""The loss that `output_processor()` gives a Megatron model. tests/setups runs it inside Megatron itself."""

import pytest
import torch

from fused_head import Head
from fused_head.integrations.megatron import processor

from .cases import assert_matches, make_case, results
from .test_work import matmuls  # noqa: F401

CASE = make_case(shape=(3, 8), vocabulary=50)
CASE.mask[1] = False


def check(weights, **options):
    def oracle(dtype):
        leaves = CASE.leaves(dtype)
        losses = torch.nn.functional.cross_entropy(CASE.logits(leaves).mT, CASE.ids, reduction="none")
        losses = losses * (labels >= 0)
        return results((losses * weights).sum(), leaves, losses=losses)

    labels, (hidden, weight, _) = CASE.ids.masked_fill(~CASE.mask & (CASE.ids % 2 == 0), -1), CASE.leaves()
    losses = processor._cross_entropy(hidden, Head(weight), labels, CASE.mask.float(), chunk_size=4, **options)
    assert_matches(results((losses * weights).sum(), [hidden, weight], losses=losses), oracle, torch.float32)
    return (labels >= 0).sum() * weight.numel()


def test_a_sum_under_the_loss_mask_takes_three_matmuls(backend, matmuls):  # noqa: F811
    size = check(CASE.mask / 7, backend=backend)
    assert 2 * size < sum(matmuls) < 3 * size


@pytest.mark.slow_on_triton
def test_another_loss_warns_once_and_then_takes_four(backend, matmuls, monkeypatch):  # noqa: F811
    monkeypatch.setattr(processor.OTHER_LOSS, "warned", False)
    with pytest.warns(UserWarning, match="summed under loss_mask"):
        check(CASE.noise(1), backend=backend)
    matmuls.clear()
    assert check(CASE.noise(1), backend=backend) * 4 == sum(matmuls)
