"""`score_ids` in TRL's call of a model, against TRL's own head."""

import copy

import pytest
import torch

from fused_head import attach
from fused_head.integrations.transformers.attachment import attachment_of
from fused_head.integrations.trl.scoring import FusedCall

from .models import batch, gradient_error, gradients, tiny
from .trl_runs import SEVERAL_CHUNKS, trl

TEMPERATURE, OUTPUTS = 0.8, ("log_probs", "entropy")
INPUTS = batch()
IDS = INPUTS["input_ids"]
# The target, a repeat, padding, and ids on both sides of the support.
SCORE_IDS = torch.stack([IDS, IDS + 1, IDS + 1, IDS * 0 - 1, IDS + 5, IDS + 7], -1)
SUPPORT_IDS = torch.stack([IDS + 1, IDS, IDS + 2, IDS * 0 - 1], -1)


def heads(outputs=OUTPUTS, **engine_options):
    stock = tiny("gemma2", tie_word_embeddings=False)
    ours = attach(copy.deepcopy(stock))
    trl.trainer.utils.add_fused_lm_head(stock, temperature=TEMPERATURE, outputs=outputs)
    attachment_of(ours).routes["fused_lm_head"] = FusedCall(
        TEMPERATURE, False, outputs, SEVERAL_CHUNKS | engine_options
    )
    return ours, stock


def run(model, **inputs):
    out = model(**inputs, score_ids=SCORE_IDS, fused_lm_head=True)
    weights = torch.randn(out.score_log_probs.shape, generator=torch.Generator().manual_seed(0))
    values = {name: out.get(name) for name in (*OUTPUTS, "score_log_probs")}
    return values, gradients(model, out.loss + (weights * out.score_log_probs).mean())


def assert_same(found, expected):
    assert found[0]["score_log_probs"].isfinite().all()
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=1e-5)
    assert gradient_error(found[1], expected[1]) < 1e-5


@pytest.mark.parametrize("support_ids", [None, SUPPORT_IDS, SCORE_IDS], ids=["whole", "some outside", "all inside"])
@pytest.mark.parametrize("outputs", [OUTPUTS, OUTPUTS[:1]], ids=["entropy", "no entropy"])
def test_labels(support_ids, outputs):
    assert_same(*(run(model, **INPUTS, support_ids=support_ids) for model in heads(outputs)))


@pytest.mark.parametrize("support_ids", [None, SUPPORT_IDS], ids=["whole", "some outside"])
def test_shifted_labels_as_the_async_trainer_gives_them(support_ids):
    inputs = dict(input_ids=IDS.roll(1, 1), shift_labels=INPUTS["labels"], support_ids=support_ids)
    assert_same(*(run(model, **inputs) for model in heads()))


def test_top_k_is_like_that_support():
    ours, stock = heads(top_k=30)
    with torch.no_grad():
        likeliest = stock(IDS, INPUTS["attention_mask"]).logits.topk(30).indices.roll(1, 1)
    assert_same(run(ours, **INPUTS), run(stock, **INPUTS, support_ids=torch.cat([likeliest, IDS[..., None]], -1)))
