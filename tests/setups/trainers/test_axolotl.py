"""axolotl's own program, with the manual's plug-in and without it."""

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
)

ANSWERS = dict(path="data.jsonl", type=dict(field_instruction="prompt", field_output="chosen", format="{instruction}"))
PAIRS = dict(path="data.jsonl", type="chatml.prompt_pairs")
CONFIG = dict(base_model="model", datasets=[ANSWERS], val_set_size=0.25, sequence_len=1024, dataset_num_proc=1)
CONFIG |= dict(bf16=False, fp16=False, float32=True, optimizer="sgd", learning_rate=0.1, warmup_steps=0, max_steps=3)
CONFIG |= dict(micro_batch_size=2, eval_batch_size=2, gradient_accumulation_steps=2, seed=0)
CONFIG |= dict(output_dir="output", logging_steps=1, eval_steps=3, save_steps=3)
DPO = dict(rl="dpo", datasets=[PAIRS], rl_beta=DPO_BETA)
CASES = {
    "plain": {},
    "dft": dict(use_dft=True, learning_rate=DFT_RATE),
    "packing": dict(sample_packing=True, eval_sample_packing=False, micro_batch_size=1, eval_batch_size=1),
    "dpo": DPO,
}


def train(folder, options, accelerated):
    save_model(folder / "model")
    save_rows(
        folder / "data.jsonl",
        [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in conversations()],
    )
    config = yaml.safe_dump(CONFIG | options)
    if accelerated:
        paste("axolotl", folder)
        config += manual("axolotl", "yaml")
    (folder / "config.yaml").write_text(config)
    execute(manual("axolotl", "sh"), folder)
    return read_run(folder)


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_the_stock_model(case, tmp_path):
    stock, ours = train(tmp_path / "stock", CASES[case], False), train(tmp_path / "ours", CASES[case], True)
    assert_same_training(ours, stock, in_bf16="bf16" in case)
    # TRL logs the entropy.
    assert ours.logits == ALL_LAZY | ({"formed by exp"} if case == "dpo" else set())
