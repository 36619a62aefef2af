"""LLaMA-Factory's own program, against the manual's script."""

import json

import pytest
import yaml

from .runs import (
    ALL_LAZY,
    DFT_RATE,
    DPO_BETA,
    assert_same_training,
    conversations,
    execute,
    manual,
    paste,
    read_run,
    save_model,
    save_rows,
    torchrun,
)

CONFIG = dict(model_name_or_path="model", template="chatml", stage="sft", do_train=True, finetuning_type="full")
CONFIG |= dict(dataset_dir=".", dataset="answers", val_size=0.25, cutoff_len=1024)
CONFIG |= dict(use_cpu=True, optim="sgd", learning_rate=0.1, max_steps=3, gradient_accumulation_steps=2)
CONFIG |= dict(per_device_train_batch_size=2, per_device_eval_batch_size=2, eval_strategy="steps", eval_steps=3)
CONFIG |= dict(output_dir="output", report_to="none", logging_steps=1, save_steps=3)
DATASETS = dict(
    answers=dict(file_name="data.jsonl", columns=dict(prompt="prompt", query=None, response="chosen")),
    pairs=dict(
        file_name="data.jsonl",
        ranking=True,
        columns=dict(prompt="prompt", query=None, chosen="chosen", rejected="rejected"),
    ),
)
# What llamafactory-cli hands to torchrun.
LAUNCHER = "-m llamafactory.launcher"
DPO = dict(stage="dpo", dataset="pairs", pref_beta=DPO_BETA)
# The options, and what is noted of the logits besides lazy calls.
CASES = {
    "plain": (dict(compute_accuracy=True), set()),
    "dft": (dict(use_dft_loss=True, learning_rate=DFT_RATE), set()),
    "dft_two_ranks": (
        dict(use_dft_loss=True, learning_rate=DFT_RATE, compute_accuracy=True, ddp_backend="gloo"),
        set(),
    ),
    "packing": (dict(packing=True), set()),
    "neat_packing": (dict(neat_packing=True), set()),
    "dpo_lora": (DPO | dict(finetuning_type="lora"), set()),
    "dpo_lora_bf16": (DPO | dict(finetuning_type="lora", bf16=True), set()),
    # No callback is given the reference model.
    "dpo": (DPO, {"real without gradient"}),
    "eaft": (dict(use_eaft_loss=True), {"formed by topk"}),
}


def train(folder, options, accelerated):
    save_model(folder / "model")
    save_rows(
        folder / "data.jsonl",
        [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in conversations()],
    )
    (folder / "dataset_info.json").write_text(json.dumps(DATASETS))
    (folder / "config.yaml").write_text(yaml.safe_dump(CONFIG | options))
    if accelerated:
        paste("LLaMA-Factory", folder)
    command = manual("LLaMA-Factory", "sh") if accelerated else "llamafactory-cli train config.yaml"
    if "ddp_backend" in options:
        command = command.replace("python", torchrun(2)) if accelerated else f"{torchrun(2)} {LAUNCHER} config.yaml"
    execute(command, folder)
    return read_run(folder)


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_the_stock_model(case, tmp_path):
    options, other_logits = CASES[case]
    stock, ours = train(tmp_path / "stock", options, False), train(tmp_path / "ours", options, True)
    assert_same_training(ours, stock, in_bf16="bf16" in case)
    assert ours.logits == ALL_LAZY | other_logits
