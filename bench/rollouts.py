"""A trained head, and the hidden states that it saw while its model sampled completions at temperature 1."""

from pathlib import Path

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(".cache/smollm2-135m-instruct-rollouts.pt")
PROMPTS = [
    "A train travels 120 km in 1.5 hours. What is its speed? Think step by step.",
    "Solve 3x + 7 = 25 and explain each step.",
    "Write a Python function that returns the n-th Fibonacci number.",
    "Why is the sky blue?",
    "Tom has 14 apples and gives away 5, then buys twice as many as he has. How many now?",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that checks whether a string is a palindrome, with tests.",
    "Give three tips for a job interview.",
]


def rollouts():
    """The hidden states (n, H) and the head's weight (V, H), in bf16 on the CPU."""
    if not CACHE.exists():
        CACHE.parent.mkdir(exist_ok=True)
        torch.save(_generate(), CACHE)
    return torch.load(CACHE)


@torch.no_grad()
def _generate(completions=4, length=128):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS for _ in range(completions)]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    seen = []
    model.lm_head.register_forward_hook(lambda module, args, out: seen.append(args[0][:, -1]))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        ids = model.generate(**batch, do_sample=True, temperature=1.0, top_k=0, top_p=1.0, max_new_tokens=length)
    ends = (ids[:, batch["input_ids"].shape[1] :] == tokenizer.eos_token_id).long()
    return torch.stack(seen, 1)[ends.cumsum(1) == ends].bfloat16(), model.lm_head.weight.bfloat16()
