"""300 steps of GRPO on a small transformer in bf16, through our head, bf16 logits and a float32 head."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import fmean, stdev

import pytest
import torch
from torch import nn

from fused_head import PolicyLoss

from .workloads import DEVICE

VOCABULARY, WIDTH, CLASSES = 1024, 128, 16
PROMPTS, SAMPLES, LENGTH = 16, 16, 3
STEPS, SEEDS, LAST = 300, 5, 20


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        options = dict(dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, **options) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.future = nn.Transformer.generate_square_subsequent_mask(LENGTH)

    @torch.autocast(DEVICE, torch.bfloat16)
    def forward(self, ids):
        x, future = self.tokens(ids) + self.positions[: ids.shape[1]], self.future[: ids.shape[1], : ids.shape[1]]
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        return self.norm(x).bfloat16()


def dense_loss(logits, ids, advantages):
    logps = logits.float().log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    return -((logps - logps.detach()).exp() * advantages[:, None]).mean()


LOSS = PolicyLoss("grpo", metrics="none", chunk_size=PROMPTS * SAMPLES * LENGTH // 2)
HEADS = {
    "float32 head": lambda x, w, ids, a: dense_loss(x.float() @ w.T, ids, a),
    "full bf16 logits": lambda x, w, ids, a: dense_loss(x @ w.bfloat16().T, ids, a),
    "fused_head": lambda x, w, ids, a: LOSS(x, w.bfloat16(), ids, advantages=a).loss,
}


def train(head, seed):
    """Each step's reward and entropy. A token is rewarded if its class is the prompt's plus its position."""
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        model, prompts = Model(), torch.arange(PROMPTS).repeat_interleave(SAMPLES)[:, None]
        wanted = (prompts + torch.arange(LENGTH)) % CLASSES
    optimizer, history = torch.optim.Adam(model.parameters(), lr=5e-4, fused=True), []
    for _ in range(STEPS):
        ids, entropy = prompts, 0
        with torch.no_grad():
            for _ in range(LENGTH):
                p = model.head(model(ids)[:, -1].float()).softmax(-1)
                ids = torch.cat([ids, (p / torch.empty_like(p).exponential_()).argmax(1, keepdim=True)], 1)
                entropy += torch.special.entr(p).sum() / wanted.numel()
        rewards = (ids[:, 1:] % CLASSES == wanted).float().mean(1).view(PROMPTS, SAMPLES)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        HEADS[head](model(ids[:, :-1]), model.head.weight, ids[:, 1:], advantages.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(torch.stack([rewards.mean(), entropy]))
    return torch.stack(history).tolist()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_learning(new_record):
    # The host sets the pace of so small a model, so the seeds run side by side.
    with ProcessPoolExecutor(SEEDS, get_context("spawn")) as pool:
        histories = {name: list(pool.map(partial(train, name), range(SEEDS))) for name in HEADS}
    rows = {}
    for name, history in histories.items():
        runs, rows[name] = torch.tensor(history), new_record()
        rows[name].update(table="learning", name=name)
        for measure, curves in zip(("reward", "entropy"), runs.unbind(2), strict=True):
            finals = curves[:, -LAST:].mean(1).tolist()
            rows[name] |= {measure: fmean(finals), f"{measure}_error": stdev(finals) / SEEDS**0.5}
            rows[name][f"{measure}_curve"] = [round(each, 4) for each in curves.mean(0).view(-1, 5).mean(1).tolist()]
    ours, exact = rows["fused_head"], rows["float32 head"]
    assert exact["reward"] > 4 / CLASSES
    for measure in ("reward", "entropy"):
        error = (ours[f"{measure}_error"] ** 2 + exact[f"{measure}_error"] ** 2) ** 0.5
        assert abs(ours[measure] - exact[measure]) <= 3 * error
