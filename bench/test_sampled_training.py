"""Does `grad_samples` train as well as the exact gradient? Paired seeds under AdamW, with a head that trains."""

import sysconfig
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from fused_head import token_stats

from . import rollouts, sampled_grpo
from .workloads import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
SOURCE = Path(".cache/python-source.pt")
TEXT_SEEDS, TEXT_STEPS, BATCH, LENGTH, VOCABULARY = 3, 700, 16, 256, 49_152


def dense_bf16(hidden, weight, ids):
    return (hidden.bfloat16() @ weight.bfloat16().T).float().log_softmax(-1).gather(-1, ids[..., None])[..., 0]


def fused(samples, *arguments):
    with torch.autocast(DEVICE, torch.bfloat16):
        return token_stats(*arguments, grad_samples=samples).logps


HEADS = {"exact": partial(fused, None), "dense bf16": dense_bf16} | {f"K = {k}": partial(fused, k) for k in (256, 32)}


def hidden_of(model, ids):
    with torch.autocast(DEVICE, torch.bfloat16):
        return model.base_model(input_ids=ids[:, :-1], use_cache=False).last_hidden_state


def update(model, optimizer, loss):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def outcome(model, start, rare, held_out):
    """`rare` marks the tokens that training never saw, and `start` is the head before it."""
    weight = model.lm_head.weight
    losses = -torch.cat([fused(None, hidden_of(model, ids), weight, ids[:, 1:]) for ids in held_out.split(BATCH)])
    moved = (weight - start).norm(dim=1)
    found = dict(held_out=losses, held_out_rare=losses[rare[held_out[:, 1:]]], rare_rows=moved[rare])
    return {name: each.mean().item() for name, each in (found | dict(other_rows=moved[~rare])).items()}


def python_source():
    """The standard library's modules, in rows of tokens."""
    if not SOURCE.exists():
        tokenizer = AutoTokenizer.from_pretrained(rollouts.MODEL)
        paths = sorted(Path(sysconfig.get_path("stdlib")).glob("**/*.py"))
        paths = [path for path in paths if not {"site-packages", "test", "tests", "encodings"} & set(path.parts)]
        ids = [each for path in paths for each in tokenizer(path.read_text(errors="ignore"), verbose=False).input_ids]
        SOURCE.parent.mkdir(exist_ok=True)
        torch.save(torch.tensor(ids).to(torch.uint16), SOURCE)
    return torch.load(SOURCE).long().unfold(0, LENGTH + 1, LENGTH)


def cross_entropy(tied, head, seed):
    """A two-layer model learns from scratch, which is the hard case: its softmax starts flat."""
    torch.manual_seed(seed)
    rows = python_source().to(DEVICE)
    train, held_out = rows[:-256], rows[-256:]
    sizes = dict(hidden_size=256, intermediate_size=768, num_hidden_layers=2, num_attention_heads=4)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=tied, **sizes)).to(DEVICE)
    optimizer, weight = torch.optim.AdamW(model.parameters(), 2e-3, (0.9, 0.95), fused=True), model.lm_head.weight
    start, order = weight.detach().clone(), torch.randperm(len(train)).repeat(2)[: TEXT_STEPS * BATCH]
    for step, ids in enumerate(train[order].split(BATCH)):
        optimizer.param_groups[0]["lr"] = 2e-3 * min((step + 1) / 50, 1 - step / TEXT_STEPS)
        update(model, optimizer, -HEADS[head](hidden_of(model, ids), weight, ids[:, 1:]).mean())
    return outcome(model, start, train[order].flatten().bincount(minlength=VOCABULARY) == 0, held_out)


def summarise(new_record, table, runs, judged, prefix):
    """Means over the seeds, and the paired difference of `judged` from the exact head's, with its standard error."""
    rows = {}
    for head in HEADS:
        own = [found for (name, _), found in runs.items() if name == head]
        rows[head] = new_record()
        rows[head].update({name: fmean(each[name] for each in own) for name in own[0]}, table=table, name=prefix + head)
        if head != "exact":
            gaps = [found[judged] - runs["exact", seed][judged] for (name, seed), found in runs.items() if name == head]
            rows[head].update(difference=fmean(gaps), difference_error=stdev(gaps) / len(gaps) ** 0.5)
    return rows


def test_grpo(new_record, request):
    rows = sampled_grpo.experiment(request.config.getoption("--model") or sampled_grpo.MODEL)
    for head, row in rows.items():
        new_record().update(table="sampled_grpo", name=head, **row)
    # The task must be learnt, and be far from solved, or the runs could not differ.
    assert 2 * rows["exact"]["reward_curve"][0] < rows["exact"]["reward"] < 0.8
    assert rows["K = 256"]["area_high"] >= 0 and rows["K = 32"]["area_high"] >= 0


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_cross_entropy(new_record, tied):
    python_source()
    cases = list(product(HEADS, range(TEXT_SEEDS)))
    # The CPU sets the pace of so small a model, so the runs go side by side.
    with ProcessPoolExecutor(len(cases), get_context("spawn")) as pool:
        runs = dict(zip(cases, pool.map(partial(cross_entropy, tied), *zip(*cases, strict=True)), strict=True))
    rows = summarise(new_record, "sampled_text", runs, "held_out", "tied: " if tied else "untied: ")
    assert rows["exact"]["held_out"] < 5
    assert all(row["difference"] <= 0.02 + 3 * row["difference_error"] for row in rows.values() if "difference" in row)
