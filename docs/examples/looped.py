"""RLTT on a small looped model. Each shared prompt runs once, and its suffixes run in waves behind it."""

from dataclasses import dataclass

import torch
from torch import nn

from fused_head import LogicalStep, PolicyLoss


class LoopedModel(nn.Module):
    """One attention block, applied `loops` times. Every loop's hidden states go through the same head."""

    def __init__(self, vocabulary=96, width=32, loops=3, positions=64):
        super().__init__()
        self.loops = loops
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        self.attention, self.mix = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids, prefix=None):
        """Hidden states (loops, B, T, H), and keys and values (loops, B, T, 2 H). `prefix` holds earlier ones."""
        start = 0 if prefix is None else prefix.shape[2]
        places = torch.arange(start + ids.shape[1], device=ids.device)
        x, hidden, memory = self.tokens(ids) + self.positions(places[start:]), [], []
        for loop in range(self.loops):
            query, own = self.attention(self.norm(x)).tensor_split([x.shape[-1]], dim=-1)
            seen = own if prefix is None else torch.cat([prefix[loop].to(own.dtype), own], dim=1)
            key, value = seen.chunk(2, dim=-1)
            scores = (query @ key.mT / key.shape[-1] ** 0.5).masked_fill(places > places[start:, None], -torch.inf)
            x = x + self.mix(scores.softmax(-1) @ value).tanh()
            hidden.append(self.norm(x))
            memory.append(own)
        return torch.stack(hidden), torch.stack(memory)


@dataclass
class Rollouts:
    """Sample i continues `prompts[prompt_ids[i]]` with `suffixes[i]`, where `mask[i]` is true."""

    prompts: torch.Tensor
    prompt_ids: torch.Tensor
    suffixes: torch.Tensor
    mask: torch.Tensor
    rewards: torch.Tensor


def accumulate(model, rollouts, loss_fn, wave_tokens, group=None, loss_scale=1.0):
    """Add this rank's part of one update's gradient to the model's, and return the update's metrics."""
    advantages = LogicalStep.group_advantages(rollouts.rewards, rollouts.prompt_ids, group=group)
    waves = {}
    for prompt in rollouts.prompt_ids.unique().tolist():
        samples = (rollouts.prompt_ids == prompt).nonzero().flatten().tolist()
        waves[prompt] = LogicalStep.plan(dict.fromkeys(samples, rollouts.suffixes.shape[1]), wave_tokens)
    step = LogicalStep.from_masks([rollouts.mask[wave] for each in waves.values() for wave in each], group=group)

    # The waves' gradients add up in float32 at least: in the parameters, and at the boundary below.
    for each in model.parameters():
        each.grad_dtype = torch.promote_types(each.dtype, torch.float32)

    metrics = []
    for prompt, its_waves in waves.items():
        # The prompt's last token predicts a suffix's first, so it runs with the suffixes.
        _, memory = model(rollouts.prompts[None, prompt, :-1])
        boundary = memory.detach().to(torch.promote_types(memory.dtype, torch.float32)).requires_grad_()
        for wave in its_waves:
            suffixes, last = rollouts.suffixes[wave], rollouts.prompts[prompt, -1].expand(len(wave), 1)
            hidden, _ = model(torch.cat([last, suffixes[:, :-1]], dim=1), boundary.expand(-1, len(wave), -1, -1))
            out = loss_fn(
                hidden, model.head, suffixes, mask=rollouts.mask[wave], advantages=advantages[wave], step=step
            )
            step.scaled_loss(out, loss_scale=loss_scale).backward()
            metrics.append(out.metrics)
        # This gradient holds the loss scale already.
        memory.backward(boundary.grad.to(memory.dtype))
    return step.merge_metrics(metrics)


def random_rollouts(seed, prompts=3, samples=12, length=10, vocabulary=96):
    draw = {"generator": torch.Generator().manual_seed(seed)}
    return Rollouts(
        prompts=torch.randint(vocabulary, (prompts, 6), **draw),
        prompt_ids=torch.randperm(samples, **draw) % prompts,
        suffixes=torch.randint(vocabulary, (samples, length), **draw),
        mask=torch.arange(length) < torch.randint(1, length + 1, (samples, 1), **draw),
        rewards=torch.rand(samples, **draw),
    )


if __name__ == "__main__":
    model = LoopedModel()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for update in range(2):
        metrics = accumulate(model, random_rollouts(update), PolicyLoss("rltt", loop_weight_exponent=1), wave_tokens=30)
        optimizer.step()
        optimizer.zero_grad()
        print(f"update {update}: {metrics['num_tokens']:.0f} tokens, entropy {metrics['entropy']:.3f}")
