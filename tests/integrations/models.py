"""Tiny models of real families, with logits large enough that a missed cap or scale shows."""

import pytest
import torch
import transformers

SIZES = dict(vocab_size=101, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=2, max_position_embeddings=64, pad_token_id=0, bos_token_id=1, eos_token_id=2)
EXPERTS = dict(num_experts_per_tok=2, output_router_logits=True, experts_implementation="eager")
SLIDING = dict(swa_num_attention_heads=4, swa_num_key_value_heads=2, swa_head_dim=8, rel_extent=16)
FAMILIES = {
    "llama": {},
    "mistral": {},
    "qwen2": dict(tie_word_embeddings=True),
    "qwen3": dict(head_dim=8),
    "gemma2": dict(head_dim=8, final_logit_softcapping=5.0),
    "gemma3_text": dict(head_dim=8, final_logit_softcapping=7.0),
    "granite": dict(logits_scaling=3.0),
    "cohere": dict(logit_scale=0.3),
    "hyperclovax": dict(logits_scaling=2.0),
    "minicpm3": dict(num_key_value_heads=4, q_lora_rank=8, kv_lora_rank=8, dim_model_base=16),
    "mpt": dict(logit_scale=0.5),
    "phi": {},
    "gptj": dict(rotary_dim=4),
    "gpt2": {},
    "gpt_neox": {},
    "opt": dict(ffn_dim=48, word_embed_proj_dim=16),
    "olmo2": {},
    "recurrent_gemma": dict(num_hidden_layers=3, lru_width=32, logits_soft_cap=6.0),
    "mixtral": dict(num_local_experts=4, **EXPERTS),
    "ergo": dict(first_dense_intermediate_size=48),
    "inkling_text": dict(unpadded_vocab_size=93, head_dim=8, mlp_layer_types=["dense"], **SLIDING),
    "qwen3_moe": dict(head_dim=8, num_experts=4, moe_intermediate_size=16, **EXPERTS),
}


def sharpened(model):
    with torch.no_grad():
        head = model.get_output_embeddings()
        head.weight.normal_(std=0.7)
        if head.bias is not None:
            head.bias.normal_()
    return model.eval()


def tiny(family="llama", seed=0, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    torch.manual_seed(seed)
    options = SIZES | FAMILIES[family] | changes
    implementation = {name: options.pop(name) for name in ["experts_implementation"] if name in options}
    config = transformers.AutoConfig.for_model(family, **options)
    return sharpened(transformers.AutoModelForCausalLM.from_config(config, **implementation))


def batch(seed=0, count=3, length=9):
    ids = torch.randint(3, 90, (count, length), generator=torch.Generator().manual_seed(seed))
    attention_mask = (torch.arange(length) < length - torch.arange(count)[:, None]).long()
    labels = ids.masked_fill((attention_mask == 0) | (torch.arange(length) < 3), -100)
    return dict(input_ids=ids, attention_mask=attention_mask, labels=labels)


def dense_logps(model, labels, **inputs):
    """The model's own log-probs, and the rest of its output."""
    output = model(**inputs)
    logps = output.logits[:, :-1].double().log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))[..., 0]
    return logps * (labels[:, 1:] != -100), output


def gradients(model, loss=None):
    if loss is not None:
        model.zero_grad()
        loss.backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def gradient_error(found, expected):
    """The worst parameter's relative L2 error. One whose gradient is only rounding is held to a part of the whole."""
    assert found.keys() == expected.keys() and expected
    floor = 0.01 * torch.cat([each.flatten() for each in expected.values()]).norm()
    return max(float((found[name] - each).norm() / each.norm().clamp(min=floor)) for name, each in expected.items())
