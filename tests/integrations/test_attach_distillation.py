"""`DistillationLoss` with `attach` on both models, against the models' own logits."""

from functools import partial

import pytest
import torch

from fused_head import DistillationLoss, attach, token_stats

from .. import dense
from .models import batch, gradient_error, gradients, tiny

TEMPERATURE, TOP, LENGTHS = 1.5, 6, [4, 2, 5]


def models(lora=False):
    """A student with a logit scale, and a wider teacher with a soft cap, or with a bias and LoRA on its head."""
    if not lora:
        return tiny("granite"), tiny("gemma2", seed=1, hidden_size=48, tie_word_embeddings=False)
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, lora_alpha=5, lora_dropout=0.5, target_modules=["lm_head"], init_lora_weights=False)
    return tiny("granite"), peft.inject_adapter_in_model(config, tiny("phi", seed=1, hidden_size=48)).eval()


def dense_divergence(student, teacher, form, labels, **inputs):
    """The JSD at each position, and whether that position is live."""
    logq, logp = ((each(**inputs).logits[:, :-1].double() / TEMPERATURE).log_softmax(-1) for each in (student, teacher))
    logp, live = logp.detach(), labels[:, 1:] != -100
    if form == "top":
        best, ids = logp.topk(TOP)
        logq, logp = dense.top_k_outcomes(logq, ids, best, "bucket")
    return dense.divergence("jsd", logq, logp, 0.5) * live, live


def teacher_arguments(teacher, form, inputs):
    with torch.no_grad():
        if form == "top":
            stats, _ = teacher(**inputs, head_fn=partial(token_stats, top_logps=TOP, temperature=TEMPERATURE))
            return dict(teacher_ids=stats.top_ids, teacher_logps=stats.top_logps)
        (hidden, head), _ = teacher(**inputs, head_fn=lambda hidden, head, *_, **__: (hidden, head))
    return dict(teacher_hidden=hidden, teacher_head=head)


def distil(student, given, inputs, chunk_size=4):
    loss_fn = DistillationLoss("jsd", temperature=TEMPERATURE, normalizer="sequence_mean", chunk_size=chunk_size)
    return student(**inputs, head_fn=partial(loss_fn, **given))[0]


def sequence_means(divergence, live):
    return divergence.sum(1) / live.sum(1)


@pytest.mark.parametrize("form", ["whole", "top"])
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_both_models_attached(form, packed):
    student, teacher = models()
    inputs = batch()
    pieces = [inputs]
    if packed:
        ids = batch(count=1, length=sum(LENGTHS))["input_ids"]
        inputs = dict(input_ids=ids, labels=ids, position_ids=torch.cat(list(map(torch.arange, LENGTHS)))[None])
        pieces = [dict(input_ids=each, labels=each) for each in ids.split(LENGTHS, 1)]
    found = [dense_divergence(student, teacher, form, **each) for each in pieces]
    loss = torch.cat([sequence_means(*each) for each in found]).mean()
    exact = gradients(student, loss)

    out = distil(attach(student), teacher_arguments(attach(teacher), form, inputs), inputs)
    by_token = torch.cat([divergence[live] for divergence, live in found])
    torch.testing.assert_close(out.divergence[out.divergence != 0], by_token.float())
    torch.testing.assert_close(out.loss, loss.float())
    assert gradient_error(gradients(student, out.loss), exact) < 5e-6
    assert not gradients(teacher)


def test_a_head_that_is_not_sharded_is_not_copied():
    teacher = attach(models()[1])
    assert teacher_arguments(teacher, "whole", batch())["teacher_head"].weight is teacher.lm_head.weight
