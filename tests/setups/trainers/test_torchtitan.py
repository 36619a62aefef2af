"""torchtitan's own program on CPU ranks, with the manual's trainer and without it."""

import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from .runs import (
    ALL_LAZY,
    Run,
    assert_same_training,
    execute,
    noted_logits,
    paste,
    save_rows,
    texts,
    torchrun,
    word_tokenizer,
)

TENSOR_PARALLEL = dict(parallelism=dict(tensor_parallel_degree=2))
PIPELINE = dict(pipeline_parallel_degree=2, pipeline_parallel_schedule="1F1B", num_pp_microbatches=2)
COMPILED = "a function that is compiled with fullgraph=True"
ALL_REAL = {"real with gradient", "real without gradient"}
# The options, the function of torchtitan_recipe.py, and what is noted of the logits.
CASES = {
    "fsdp2": ({}, "ours", ALL_LAZY),
    "fsdp2_tied_resharded": (dict(tied=True, parallelism=dict(fsdp_reshard_after_forward="always")), "ours", ALL_LAZY),
    "fsdp2_bf16_compiled": (dict(dtype="bfloat16", compiled=["loss"]), "ours", ALL_LAZY),
    "fsdp2_tensor_parallel": (TENSOR_PARALLEL | dict(ranks=4), "ours_sharded", ALL_LAZY),
    "pipeline": (dict(parallelism=PIPELINE), "ours", ALL_LAZY),
    # Without some of the manual's lines, the result is still right.
    "stock_sharded_head": (TENSOR_PARALLEL, "ours", ALL_REAL | {"formed by the forward of the head"}),
    "compiled_loss": ({}, "ours_with_compiled_loss", ALL_LAZY | {f"formed by {COMPILED}"}),
    "inplace_wgrad": ({}, "ours_with_inplace_wgrad", ALL_LAZY | {"formed by cross_entropy"}),
}
METRICS = {"loss": "loss_metrics/global_avg_loss", "grad_norm": "grad_norm", "eval_loss": "validation_metrics/loss"}


def train(folder, options, config):
    folder.mkdir()
    word_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(dict(bos_token="<|im_start|>", eos_token="<|im_end|>")))
    save_rows(folder / "data.jsonl", [dict(text=text) for text in texts(200, 20, 100, seed=0)])
    (folder / "options.json").write_text(json.dumps(options))
    paste("torchtitan", folder)
    program = f"-m -- {__package__}.torchtitan_stand_ins --module {__package__}.torchtitan_recipe --config {config}"
    execute(f"{torchrun(options.get('ranks', 2))} {program}", folder, VOCABULARY="2048")

    (events,) = (folder / "output").glob("**/events.out.*")
    scalars = EventAccumulator(str(events)).Reload().Scalars
    logs = [{name: event.value} for name, tag in METRICS.items() for event in scalars(tag)]
    assert len(logs) == 3 + 3 + 2
    first, last = (weights(folder / f"output/checkpoint/step-{step}") for step in (1, 3))
    update = torch.cat([(last[name] - first[name]).flatten() for name in sorted(last)])
    return Run(logs, update.double(), noted_logits(folder))


def weights(checkpoint):
    dcp_to_torch_save(checkpoint, checkpoint / "whole.pt")
    return torch.load(checkpoint / "whole.pt", weights_only=False)


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_the_stock_model(case, tmp_path):
    options, config, logits = CASES[case]
    stock, ours = train(tmp_path / "stock", options, "stock"), train(tmp_path / "ours", options, config)
    assert_same_training(ours, stock, in_bf16="bf16" in case)
    assert ours.logits == logits
