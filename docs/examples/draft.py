"""Train a small draft head to guess two tokens ahead of distilgpt2. It takes about a minute on one core."""

import argparse

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from fused_head import DistillationLoss

MODEL = "distilbert/distilgpt2"
# GPT-2's first ids are about its most frequent. The draft proposes only those.
DRAFT_VOCABULARY = 2048
SEQUENCES, HELD_OUT, LENGTH, BATCH_SIZE, EVALUATE_EVERY = 144, 16, 24, 16, 20


class Draft(nn.Module):
    """From a hidden state and the embedding of the token that follows it, to the next hidden state."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * width, 256), nn.GELU(), nn.Linear(256, width))

    def forward(self, hidden, embedding):
        return self.layers(torch.cat([nn.functional.rms_norm(x, x.shape[-1:]) for x in (hidden, embedding)], -1))


@torch.no_grad()
def sample(model):
    """The hidden states and the embeddings of the model's own text."""
    start = torch.full((SEQUENCES, 1), model.config.bos_token_id)
    ids = model.generate(start, do_sample=True, min_new_tokens=LENGTH, max_new_tokens=LENGTH, pad_token_id=0)[:, 1:]
    return model.base_model(ids).last_hidden_state, model.get_input_embeddings()(ids)


def train(steps=60, loss_type="lk_lambda", seed=0):
    """The acceptance rate on held-out text, by the number of steps taken."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    hidden, embeddings = sample(model)
    head = model.lm_head.weight.detach()[:DRAFT_VOCABULARY]
    draft, loss_fn = Draft(head.shape[1]), DistillationLoss(loss_type)
    optimizer = torch.optim.AdamW(draft.parameters(), lr=3e-3)

    def loss_of(rows):
        first = draft(hidden[rows, :-2], embeddings[rows, 1:-1])
        second = draft(first, embeddings[rows, 2:])
        # One row of the batch for each position ahead. The second counts for less.
        guesses = torch.stack([first, second]).flatten(1, 2)
        targets = torch.stack([hidden[rows, 1:-1], hidden[rows, 2:]]).flatten(1, 2)
        decay = torch.tensor([[1.0], [0.8]])
        return loss_fn(guesses, head, teacher_hidden=targets, teacher_head=head, token_weights=decay)

    history = {}
    for step in range(steps + 1):
        if step:
            loss_of(torch.randint(HELD_OUT, SEQUENCES, (BATCH_SIZE,))).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if step % EVALUATE_EVERY == 0 or step == steps:
            with torch.no_grad():
                history[step] = loss_of(slice(HELD_OUT)).metrics["acceptance"].item()
            print(f"Step {step:3}: held-out acceptance {history[step]:.3f}")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, choices=range(1, 1001), metavar="N")
    parser.add_argument("--loss-type", default="lk_lambda", choices=["total_variation", "lk_alpha", "lk_lambda"])
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
