"""A user's program for release 0.4.0, which uses the public names that it adds. It must keep running as it is.

It leaves out Megatron's `accelerate_model`, which needs ranks. `numbers.json` and the `.pt` files are what this command
wrote in the commit that added them:

    python -c "from tests.released.v0_4_0 import program; program.save()"
"""

import json
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from fused_head import (
    DistillationLoss,
    Head,
    LogicalStep,
    PolicyLoss,
    accelerate_model,
    attach,
    linear_cross_entropy,
    token_stats,
)

from ..v0_1_0.program import ADVANTAGES, BIAS, HIDDEN, IDS, MASK, OLD, WEIGHT, small_model, summary
from ..v0_2_0.program import WHOLE
from ..v0_3_0.program import LABELS, PADDED_BATCH, policy_numbers, step_numbers

FOLDER = Path(__file__).parent
DECAY = 0.8 ** torch.arange(6.0, dtype=torch.float64).expand(4, 6)
DRAFT_CALL = dict(mask=MASK, token_weights=DECAY, **WHOLE)
POLICY_CALL = dict(advantages=ADVANTAGES, old_logps=OLD, **WHOLE)
# Without an option, so few rows would get real logits.
LAZY = dict(engine_options={"chunk_size": 7})


def draft_numbers(loss_fn):
    hidden, weight = (tensor.clone().requires_grad_() for tensor in (HIDDEN, WEIGHT))
    out = loss_fn(hidden, weight, **DRAFT_CALL)
    assert out.logps is None and out.device == hidden.device
    return summary(
        out.loss, out.divergence, out.metrics["acceptance"], *torch.autograd.grad(out.loss, [hidden, weight])
    )


def draft_losses():
    losses = {kind: DistillationLoss(kind) for kind in ("total_variation", "lk_alpha", "lk_lambda")}
    return {name: draft_numbers(loss_fn) for name, loss_fn in (losses | {"stored": stored()["draft_loss"]}).items()}


def policy_loss(loss_fn=None):
    return policy_numbers(loss_fn or stored()["policy_loss"], **POLICY_CALL)


def step(logical_step=None):
    return step_numbers(logical_step or stored()["step"])


def plain_module():
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(8, 30, dtype=torch.float64))
    model[1].load_state_dict({"weight": WEIGHT, "bias": BIAS})
    logits = accelerate_model(model, head=model[1], **LAZY)(HIDDEN) / 0.7
    logps = logits.log_softmax(-1).gather(-1, IDS[..., None])[..., 0]
    (loss := 0.01 * logits.logsumexp(-1).square().mean() - (logps * DECAY * MASK).sum()).backward()
    return summary(loss, logits.argmax(-1), logits.detach()[0, 0], model[1].weight.grad, model[1].bias.grad)


def weighted_loss():
    model = accelerate_model(small_model(), **LAZY)
    logits = model(input_ids=IDS).logits[:, :-1]
    losses = F.cross_entropy(logits.flatten(0, 1), LABELS[:, 1:].flatten(), reduction="none")
    (loss := (losses * DECAY[:, 1:].flatten().float()).mean()).backward()
    return summary(loss, model.lm_head.weight.grad)


@torch.no_grad()
def evaluation():
    out = accelerate_model(small_model(), label_smoothing=0.1, **LAZY).eval()(**PADDED_BATCH)
    return summary(out.loss, out.logits.argmax(-1))


def cross_entropy_as_head_fn():
    model = attach(small_model())
    (loss := model(**PADDED_BATCH, head_fn=partial(linear_cross_entropy, label_smoothing=0.1))[0]).backward()
    return summary(loss, model.lm_head.weight.grad)


def stored():
    head, draft_loss = Head(WEIGHT, bias=BIAS, logit_scale=1.5, softcap=6.0), DistillationLoss("lk_lambda")
    draft_loss.update(lk_eta=1.5, normalizer="sequence_mean", temperature=0.9)
    loss_fn = PolicyLoss("cispo", distillation="lk_lambda", distillation_coef=0.4, lk_eta=2.0, chunk_size=7)
    return {
        "policy_loss": loss_fn,
        "draft_loss": draft_loss,
        "head": head,
        "step": LogicalStep.from_masks([MASK, MASK[:3]]),
        "token_stats": token_stats(HIDDEN, head, IDS, mask=MASK, is_top1=True, top_logps=2),
        # Nothing has read its metrics yet.
        "loss_output": loss_fn(HIDDEN, head, IDS, mask=MASK, **POLICY_CALL),
        "distillation_output": draft_loss(HIDDEN, head, **DRAFT_CALL),
    }


FLOAT64_PARTS = draft_losses, policy_loss, step, plain_module
FLOAT32_PARTS = weighted_loss, evaluation, cross_entropy_as_head_fn


def save():
    numbers = {part.__name__: part() for part in FLOAT64_PARTS + FLOAT32_PARTS}
    (FOLDER / "numbers.json").write_text(json.dumps(numbers) + "\n")
    for name, value in stored().items():
        torch.save(value, FOLDER / f"{name}.pt")
