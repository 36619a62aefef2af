"""Running a trainer's own program on a tiny model, with the lines of docs/trainers.md and without them."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).parents[3]
VOCABULARY = 212
SPECIAL = ["<unk>", "<pad>", "<|im_start|>", "<|im_end|>"]
WORDS = [f"w{index}" for index in range(VOCABULARY - len(SPECIAL))]
ENVIRONMENT = dict(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", VOCABULARY=str(VOCABULARY))
ENVIRONMENT |= dict(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
# No telemetry, and no check for updates.
ENVIRONMENT |= dict(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", WANDB_MODE="disabled")
ALL_LAZY = {"lazy with gradient", "lazy without gradient"}
# DFT's gradient is small, and an update must stand well above the rounding of the weights that it is added to.
DFT_RATE = 5.0
# DPO subtracts sums of hundreds of log-probs, and beta scales their rounding.
DPO_BETA = 0.01


class Run(NamedTuple):
    logs: list[dict[str, float]]
    # What training added to the weights, flat.
    update: torch.Tensor
    # What watcher.py noted.
    logits: set[str]


def manual(trainer, language):
    """The code in that language under the trainer's heading."""
    section = (ROOT / "docs/trainers.md").read_text().split(f"\n## {trainer}\n")[1].split("\n## ")[0]
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL))


def paste(trainer, folder):
    """Save the manual's Python under the name that its first line gives."""
    code = manual(trainer, "python")
    (folder / code.splitlines()[0].removeprefix("# ")).write_text(f"import {__package__}.watcher\n{code}")


def execute(command, folder, **environment):
    paths = dict(PYTHONPATH=str(ROOT), PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    caches = dict(HF_HOME=str(folder / "cache"), MODELSCOPE_CACHE=str(folder / "cache"))
    environment = os.environ | ENVIRONMENT | paths | caches | environment
    subprocess.run(command, shell=True, cwd=folder, env=environment, timeout=900, check=True)


def torchrun(ranks):
    return f"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}"


def noted_logits(folder):
    return set(path.read_text().splitlines()) if (path := folder / "logits.txt").exists() else set()


def word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(SPECIAL + WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def texts(count, shortest, longest, seed):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(shortest, longest))) for _ in range(count)]


def conversations():
    """A prompt and two answers. Each answer is too long for a head call to return real logits because it is small."""
    return zip(texts(16, 5, 30, seed=0), texts(16, 260, 300, seed=1), texts(16, 260, 300, seed=2), strict=True)


def save_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def save_model(folder):
    import transformers

    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    tokens = dict(vocab_size=VOCABULARY, pad_token_id=1, bos_token_id=2, eos_token_id=3)
    config = transformers.LlamaConfig(**sizes, **tokens, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    names = dict(unk_token="<unk>", pad_token="<pad>", bos_token="<|im_start|>", eos_token="<|im_end|>")
    transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer(), **names).save_pretrained(folder)


def read_run(folder):
    """Of a trainer that is built on transformers' own, from the checkpoint of its last step."""
    from safetensors.torch import load_file

    (checkpoint,) = (folder / "output").glob("checkpoint-*")
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    logs = [
        {key: value for key, value in log.items() if not re.search("time|second|speed|sec_|memory", key)}
        for log in history
    ]
    assert sum("loss" in log for log in logs) == 3 and any("eval_loss" in log for log in logs)
    if (adapter := checkpoint / "adapter_model.safetensors").exists():
        # LoRA's B starts at zero.
        updates = [weight for name, weight in sorted(load_file(adapter).items()) if "lora_B" in name]
    else:
        before, after = (load_file(model / "model.safetensors") for model in (folder / "model", checkpoint))
        updates = [after[name] - before[name] for name in sorted(before)]
    return Run(logs, torch.cat([update.flatten() for update in updates]).double(), noted_logits(folder))


def assert_same_training(ours, stock, in_bf16=False):
    """With the bounds of the other trainers' tests."""
    error = ((ours.update - stock.update).norm() / stock.update.norm()).item()
    print(f"The weights' update differs by {error:.1e}.")
    rounding = 4 * torch.finfo(torch.bfloat16).eps
    assert error < (rounding if in_bf16 else 1e-5)
    for found, expected in zip(ours.logs, stock.logs, strict=True):
        if in_bf16:
            # The other metrics of DPO are small differences of large sums.
            found, expected = (
                {key: log[key] for key in log.keys() & {"loss", "eval_loss"}} for log in (found, expected)
            )
        assert found == pytest.approx(expected, rel=rounding if in_bf16 else 1e-4, abs=2e-5)
