"""ms-swift's own program, with the manual's plug-in and without it."""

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

CONFIG = dict(model="model", model_type="llama", template="chatml", check_model=False, tuner_type="full")
CONFIG |= dict(
    dataset="data.jsonl", split_dataset_ratio=0.25, dataloader_num_workers=0, max_length=1024, weight_decay=0.0
)
CONFIG |= dict(use_cpu=True, torch_dtype="float32", bf16=False, fp16=False, optim="sgd", learning_rate=0.1)
CONFIG |= dict(per_device_train_batch_size=2, per_device_eval_batch_size=2, gradient_accumulation_steps=2, max_steps=3)
CONFIG |= dict(output_dir="output", add_version=False, report_to="none", logging_steps=1, eval_steps=3, save_steps=3)
DPO = dict(rlhf_type="dpo", beta=DPO_BETA)
CASES = {
    "plain": {},
    "dft": dict(enable_dft_loss=True, learning_rate=DFT_RATE),
    "loss_scale": dict(loss_scale="default+react", enable_channel_loss=True),
    "packing": dict(packing=True, attn_impl="sdpa", custom_register_path=["any_attention.py"]),
    "dpo": DPO,
    "dpo_lora_bf16": DPO | dict(tuner_type="lora", torch_dtype="bfloat16", bf16=True),
}
# ms-swift packs only under FlashAttention, which needs a GPU. transformers keeps sequences apart under SDPA too.
ANY_ATTENTION = """
from swift.arguments import SftArguments

SftArguments._check_padding_free = lambda self: setattr(self, "padding_free", self.packing)
"""


def train(folder, options, accelerated):
    save_model(folder / "model")
    rows = []
    for prompt, chosen, rejected in conversations():
        # These words set the weights of loss_scale=react.
        answer = f"Thought: {prompt} Action: {chosen}"
        messages = [dict(role="user", content=prompt), dict(role="assistant", content=answer)]
        rows.append(dict(messages=messages) | (dict(rejected_response=rejected) if "rlhf_type" in options else {}))
    save_rows(folder / "data.jsonl", rows)
    (folder / "any_attention.py").write_text(ANY_ATTENTION)
    config = yaml.safe_dump(CONFIG | options)
    if accelerated:
        paste("ms-swift", folder)
        config += manual("ms-swift", "yaml")
    (folder / "config.yaml").write_text(config)
    execute(f"swift {'rlhf' if 'rlhf_type' in options else 'sft'} config.yaml", folder)
    return read_run(folder)


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_the_stock_model(case, tmp_path):
    stock, ours = train(tmp_path / "stock", CASES[case], False), train(tmp_path / "ours", CASES[case], True)
    assert_same_training(ours, stock, in_bf16="bf16" in case)
    assert ours.logits == ALL_LAZY
