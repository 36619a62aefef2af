"""`accelerate_model` gives the stock loss and gradients on any model of transformers."""

import pytest

from .sweep import CLASSES, outcome

# It makes its logits without calling its head.
ON_FULL_LOGITS = {"MobileBertForMaskedLM"}
SAMPLE = ON_FULL_LOGITS | {
    *("T5ForConditionalGeneration", "BartForConditionalGeneration", "ProphetNetForConditionalGeneration"),
    *("BertForMaskedLM", "EsmForMaskedLM", "WhisperForConditionalGeneration", "GitForCausalLM", "BambaForCausalLM"),
    *("Blip2ForConditionalGeneration", "BlipForConditionalGeneration", "Qwen2AudioForConditionalGeneration"),
    *("GraniteSpeechForConditionalGeneration", "Gemma3ForConditionalGeneration"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in SAMPLE)) for name in CLASSES]
)
def test_model(name):
    kind, reason = outcome(name)
    if kind == "not built" and name not in SAMPLE:
        pytest.skip("no tiny model of this class runs")
    assert kind != "different", reason
    if name in SAMPLE:
        assert kind == ("right on full logits" if name in ON_FULL_LOGITS else "fused"), reason
