"""`accelerate_model` against the stock model, on one layer of Qwen3-0.6B, so that the head is most of the work."""

import warnings
from copy import deepcopy
from functools import partial
from statistics import median

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.trainer_pt_utils import LabelSmoother

import fused_head
from fused_head.profile.peak import with_peak

from . import earlier, measure
from .test_models import GRADIENT_BOUND, LOSS_BOUND, QWEN3, arguments
from .workloads import DEVICE

LENGTH, ROUNDS = (2048, 9) if DEVICE == "cuda" else (160, 1)


def one_layer(layers=1):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = transformers.Qwen3Config(**QWEN3 | dict(num_hidden_layers=layers))
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def own_loss(model, ids, labels):
    return model(input_ids=ids, labels=labels).loss


@torch.no_grad()
def evaluation(model, ids, labels):
    return own_loss(model.eval(), ids, labels)


def weighted(outputs, labels):
    """Later tokens weigh more."""
    logits, labels = outputs.logits[:, :-1].float(), labels[:, 1:]
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
    weights = torch.linspace(0.5, 1.5, labels.shape[1], device=labels.device) * (labels != -100)
    return (losses * weights).sum() / weights.sum()


def outside(model, ids, labels):
    return weighted(model(input_ids=ids), labels)


def smoothed(model, ids, labels):
    return LabelSmoother(0.1)(model(input_ids=ids), labels, shift_labels=True)


# The loss, the batch's shape, and the share of each row that is a masked prompt.
CASES = {
    "the model's own loss": (own_loss, (4, LENGTH), 0),
    "evaluation": (evaluation, (4, LENGTH), 0),
    "a loss outside the model, weighted by token": (outside, (4, LENGTH), 0),
    "label_smoothing_factor": (smoothed, (4, LENGTH), 0),
    "the model's own loss, one row of 1,024 tokens": (own_loss, (1, LENGTH // 2), 1 / 4),
}


@pytest.mark.parametrize("case", CASES)
def test_step(new_record, case):
    loss_of, shape, prompt = CASES[case]
    stock = one_layer()

    def copy():
        return deepcopy(stock, {id(weight): weight for weight in stock.parameters()})

    models = {"stock": stock, "fused_head": fused_head.accelerate_model(copy())}
    if package := earlier.package():
        models["earlier"] = package.accelerate_model(copy())
    ids = torch.randint(QWEN3["vocab_size"], shape, device=DEVICE)
    labels = ids.masked_fill(torch.arange(shape[1], device=DEVICE) < prompt * shape[1], -100)

    def step(model):
        if (loss := loss_of(model, ids, labels)).requires_grad:
            loss.backward()
        gradients = [weight.grad for weight in stock.parameters() if weight.grad is not None]
        stock.zero_grad()
        return loss.detach(), gradients

    steps = {name: partial(step, model) for name, model in models.items()}
    (loss, gradients), (stock_loss, stock_gradients) = steps["fused_head"](), steps["stock"]()
    errors = {"loss": abs(loss.item() / stock_loss.item() - 1)}
    if gradients:
        ours, theirs = (torch.cat([each.flatten() for each in side]).float() for side in (gradients, stock_gradients))
        errors["gradient"] = ((ours - theirs).norm() / theirs.norm()).item()
        del ours, theirs
    del gradients, stock_gradients
    peaks = {name: with_peak(each, DEVICE)[1] / 2**30 for name, each in steps.items()}
    times = measure.in_turns(steps, ROUNDS * (1 + 4 * bool(prompt)), dict.fromkeys(steps, 0))
    for name in ("stock", "fused_head"):
        row = new_record()
        row.update(table="lazy_logits", name=f"{case}: {name}", peak_gib=peaks[name], ms=1e3 * median(times[name]))
        row.update(ratio=measure.median_ratio(times[name], times["stock"]), launch_us=1e6 * measure.launch_seconds())
    row["errors"] = errors
    if "earlier" in steps:
        row.update(earlier_ratio=measure.median_ratio(times["fused_head"], times["earlier"]))
        row.update(earlier_peak_gib=peaks["earlier"])
    assert errors["loss"] <= LOSS_BOUND and errors.get("gradient", 0) <= GRADIENT_BOUND, errors


class WeightingTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"])
        loss = weighted(outputs, inputs["labels"])
        return (loss, outputs) if return_outputs else loss


def test_trainer_fine_tunes_and_evaluates(new_record, tmp_path):
    """Twenty steps of four layers on rows that count upwards, under a `compute_loss` of the user's own."""
    starts = torch.randint(200, (96, 1), generator=torch.Generator().manual_seed(0))
    rows = [dict(input_ids=ids, labels=ids) for ids in (starts + torch.arange(LENGTH)) % 500]
    options = dict(max_steps=20, learning_rate=3e-4, per_device_train_batch_size=4, per_device_eval_batch_size=4)
    options |= dict(logging_steps=1, save_strategy="no", disable_tqdm=True, bf16=DEVICE == "cuda")

    def accuracy(prediction):
        return {"accuracy": (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]).mean()}

    def run(model):
        trainer = WeightingTrainer(
            model,
            transformers.TrainingArguments(**arguments(tmp_path) | options),
            train_dataset=rows[:80],
            eval_dataset=rows[80:],
            compute_metrics=accuracy,
            preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        (_, metrics), peak = with_peak(lambda: (trainer.train(), trainer.evaluate()), DEVICE)
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]), metrics, peak

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fused_head")
        runs = {
            "stock": run(one_layer(4).float()),
            "fused_head": run(fused_head.accelerate_model(one_layer(4).float())),
        }
    for name, (losses, metrics, peak) in runs.items():
        row = new_record()
        row.update(table="fine_tuning", name=name, peak_gib=peak / 2**30, held_out=metrics["eval_loss"])
        row.update(accuracy=metrics["eval_accuracy"], first_loss=losses[0].item(), last_loss=losses[-1].item())
    row["errors"] = {"loss": (losses / runs["stock"][0] - 1).abs().max().item()}
    assert (
        row["errors"]["loss"] <= LOSS_BOUND and abs(row["held_out"] / runs["stock"][1]["eval_loss"] - 1) <= LOSS_BOUND
    )
