"""How far a training pass's log-probs are from those of a bf16 sampler, with our head and with bf16 logits.

pytest -s bench/test_mismatch.py

It prints the figures so far after each prompt.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fused_head import token_stats

from .rollouts import MODEL, PROMPTS
from .workloads import DEVICE

COMPLETIONS, LENGTH = 2, 96


def at(logits, ids):
    return logits.double().log_softmax(-1).gather(-1, ids[..., None])[..., 0]


def mismatches(model, prompt):
    """Each completion's mean k3, with our head and with bf16 logits. Both get the same hidden states."""
    sampling = dict(do_sample=True, temperature=1.0, top_k=0, top_p=1.0, num_return_sequences=COMPLETIONS)
    # With no end token, every completion has the same length.
    sampled = model.generate(
        **prompt, **sampling, max_new_tokens=LENGTH, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )
    ids = sampled.sequences[:, -LENGTH:]
    gen_logps = at(torch.stack(sampled.logits, 1), ids)
    hidden = model.model(sampled.sequences[:, :-1], use_cache=False).last_hidden_state[:, -LENGTH:]
    gaps = torch.stack([token_stats(hidden, model.lm_head, ids).logps, at(model.lm_head(hidden), ids)]) - gen_logps
    return (gaps.expm1() - gaps).mean(-1)


@torch.no_grad()
def test_mismatch():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(DEVICE)
    torch.manual_seed(0)
    found = []
    for text in PROMPTS:
        # An empty system message keeps the template's own out, which would take much of a CPU's time.
        chat = [{"role": "system", "content": ""}, {"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        found.append(mismatches(model, prompt.to(DEVICE)))
        ours, rounded = torch.cat(found, 1)
        print(f"\nk3 on {len(ours) * LENGTH:,} tokens on {DEVICE}, with standard errors over {len(ours)} completions")
        for name, values in {"our head": ours, "bf16 logits": rounded, "difference": rounded - ours}.items():
            print(f"{name}: {values.mean():.5f} ± {values.std() / len(values) ** 0.5:.5f}", flush=True)
    # Log-probs of the wrong positions would be nats apart.
    assert max(ours.max(), rounded.max()) < 0.1
