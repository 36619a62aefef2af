"""An attached model under `torch.compile(fullgraph=True)`."""

import inspect
from functools import partial

import pytest
import torch
from transformers import DynamicCache

from fused_head import PolicyLoss, attach

from .models import batch, dense_logps, gradient_error, gradients, tiny


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def packed(cut):
    ids = batch(count=1)["input_ids"]
    positions = torch.cat([torch.arange(cut), torch.arange(ids.shape[1] - cut)])[None]
    return dict(input_ids=ids, labels=ids, position_ids=positions)


@pytest.mark.parametrize(
    ("family", "batches"),
    [
        ("gemma2", [batch(count=2), batch(count=2) | dict(labels=batch(count=2)["labels"].roll(1))]),
        ("granite", [packed(3), packed(5)]),
    ],
    ids=["padded", "packed"],
)
def test_it_gives_the_uncompiled_result(family, batches):
    model = attach(tiny(family, num_hidden_layers=1))
    graph, head_fn = compiled(model), partial(PolicyLoss("gspo"), advantages=torch.tensor([1.0, -2]))
    for later, inputs in enumerate(batches):
        with torch.compiler.set_stance("fail_on_recompile" if later else "default"):
            out, rest = graph(**inputs, head_fn=head_fn)
        found = gradients(model, out.loss)
        model.zero_grad()
        expected = model(**inputs, head_fn=head_fn)[0]
        assert gradient_error(found, gradients(model, expected.loss)) < 1e-5 and "logits" not in rest
        torch.testing.assert_close(out.logps, expected.logps)
        model.zero_grad()


def test_packed_sequences_that_would_see_each_other_give_nan():
    inputs, model = packed(3), compiled(attach(tiny(num_hidden_layers=1)))
    out, _ = model(**inputs, attention_mask=torch.ones_like(inputs["labels"]), head_fn=PolicyLoss("cross_entropy"))
    assert out.loss.isnan()


def test_padding_needs_no_advantage_and_a_cache_gives_nan():
    inputs, model = packed(6), attach(tiny("llama"))
    inputs["labels"] = inputs["labels"].masked_fill(torch.arange(9) >= 6, -100)
    head_fn = partial(PolicyLoss("reinforce", normalizer="sum"), advantages=torch.tensor([2.0]))
    exact = gradients(model, -2 * dense_logps(model, inputs["labels"], input_ids=inputs["input_ids"])[0].sum())
    assert gradient_error(gradients(model, compiled(model)(**inputs, head_fn=head_fn)[0].loss), exact) < 1e-5
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    with torch.no_grad():
        out, _ = compiled(model)(**inputs, **{name: DynamicCache()}, head_fn=head_fn)
    assert out.loss.isnan()


def test_a_backward_hook_on_the_head_is_named():
    model = attach(tiny())
    model.lm_head.register_full_backward_hook(lambda *_: None)
    with pytest.raises(Exception, match="its head has a backward hook"):
        compiled(model)(**batch(count=2), head_fn=PolicyLoss("cross_entropy"))


def test_another_way_to_pack_is_named():
    with pytest.raises(Exception, match="fused_head cannot run a batch that is packed"):
        compiled(attach(tiny()))(
            **packed(3), cu_seq_lens_q=torch.tensor([0, 3, 9]), head_fn=PolicyLoss("cross_entropy")
        )
