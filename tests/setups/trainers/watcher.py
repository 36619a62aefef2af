"""Imported before a manual's lines. It notes whether each head call was lazy, and every forming of lazy logits."""

import os

import torch

from fused_head.lazy.heads import FEW_ROWS
from fused_head.lazy.record import HeadCall


def note(event):
    with open("logits.txt", "a") as file:
        print(event, file=file)


def note_head_call(module, _, output):
    is_head = isinstance(module, torch.nn.Linear) and module.out_features == int(os.environ["VOCABULARY"])
    # The first packed call tries the model on a few tokens, to see that it keeps sequences apart.
    if is_head and output.shape[:-1].numel() > FEW_ROWS:
        kind = "real" if type(output) is torch.Tensor else "lazy"
        note(f"{kind} {'with' if output.requires_grad else 'without'} gradient")


torch.nn.modules.module.register_module_forward_hook(note_head_call)
HeadCall.warn_of_full_logits = lambda call, *_: note(f"formed by {call.operation.split(',')[0]}")
