"""Distil gpt2 into distilgpt2 on the teacher's own reviews. It takes a minute or two on two cores."""

import argparse
from functools import partial

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from fused_head import DistillationLoss, attach

STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
PROMPTS = ["The movie was", "The food was", "The book is", "The show was"]
BATCH_SIZE, NEW_TOKENS, HELD_OUT, EVALUATE_EVERY = 8, 16, 32, 4


def sample(teacher, tokenizer, count):
    """`count` of the teacher's continuations, with labels that leave out the prompts."""
    prompts = tokenizer([PROMPTS[row % len(PROMPTS)] for row in range(count)], return_tensors="pt").to(teacher.device)
    lengths = dict(min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    ids = teacher.generate(**prompts, do_sample=True, pad_token_id=tokenizer.eos_token_id, **lengths)
    labels = ids.clone()
    labels[:, :-NEW_TOKENS] = -100
    return dict(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels)


def distil(student, teacher, loss_fn, batch):
    with torch.no_grad():
        (hidden, head), _ = teacher(**batch, head_fn=lambda hidden, head, *_, **__: (hidden, head))
    out, _ = student(**batch, head_fn=partial(loss_fn, teacher_hidden=hidden, teacher_head=head))
    return out


def train(steps=12, loss_type="forward_kl", seed=0):
    """The divergence on held-out text, by the number of steps taken."""
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    # In eval mode there is no dropout.
    student, teacher = (
        attach(AutoModelForCausalLM.from_pretrained(name).to(device).eval()) for name in (STUDENT, TEACHER)
    )
    optimizer = torch.optim.AdamW(student.parameters(), lr=5e-5, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    loss_of = partial(distil, student, teacher, DistillationLoss(loss_type))
    held_out = sample(teacher, tokenizer, HELD_OUT)

    @torch.no_grad()
    def evaluate():
        return loss_of(held_out).metrics["divergence"].item()

    history = {0: evaluate()}
    for step in (bar := tqdm(range(1, steps + 1), desc=f"{loss_type} on {device}")):
        out = loss_of(sample(teacher, tokenizer, BATCH_SIZE))
        out.loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % EVALUATE_EVERY == 0 or step == steps:
            history[step] = evaluate()
        bar.set_postfix(train=out.loss.item(), held_out=history[max(history)])
    print("Held-out divergence, in nats a token:")
    print(*(f"  step {step:3}  {value:.3f}" for step, value in history.items()), sep="\n")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12, choices=range(1, 1001), metavar="N")
    parser.add_argument("--loss-type", default="forward_kl", choices=["forward_kl", "reverse_kl", "jsd"])
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
