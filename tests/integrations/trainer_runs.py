"""Short runs of transformers' `Trainer`."""

import transformers

from ..cases import DEVICE
from .models import batch

DEFAULTS = dict(max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2, optim="sgd")
DEFAULTS |= dict(learning_rate=1e-2, max_grad_norm=0, use_cpu=DEVICE == "cpu", dataloader_pin_memory=False)
DEFAULTS |= dict(logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True)
SEVERAL_CHUNKS = {"chunk_size": 4}


def examples(count=16, unlabelled=()):
    """Rows with different numbers of labels, so that a mean of means differs from the mean."""
    rows = batch(count=count, length=count + 5)
    rows["labels"][list(unlabelled)] = -100
    return [{name: values[row] for name, values in rows.items()} for row in range(count)]


def trainer_of(model, folder, data=None, keywords=None, kind=transformers.Trainer, **options):
    """`options` go to its arguments, and `keywords` to its constructor."""
    args, data = transformers.TrainingArguments(str(folder), **DEFAULTS | options), data or examples()
    return kind(model, args, train_dataset=data, eval_dataset=data[:4], **keywords or {})


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
