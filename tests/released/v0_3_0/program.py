"""A user's program for release 0.3.0, which uses the public names that it adds. It must keep running as it is.

It leaves out the adapters for verl and Megatron, which need ranks. `numbers.json` and the `.pt` files are what this
command wrote in the commit that added them:

    python -c "from tests.released.v0_3_0 import program; program.save()"
"""

import json
from functools import partial
from pathlib import Path

import torch

from fused_head import (
    DistillationLoss,
    DistillationOutput,
    Head,
    LogicalStep,
    LossOutput,
    PolicyLoss,
    Tokens,
    TokenStats,
    accelerate_model,
    attach,
    linear_cross_entropy,
    objective,
    token_stats,
)
from fused_head.integrations.liger import LigerFusedLinearCrossEntropyLoss

from ..v0_1_0.program import ADVANTAGES, BIAS, HIDDEN, IDS, MASK, OLD, WEIGHT, small_model, summary, wave
from ..v0_2_0.program import TEACHER_HIDDEN, TOP, WHOLE, distillation_numbers

FOLDER = Path(__file__).parent
LABELS, CLASS_WEIGHTS = IDS.masked_fill(~MASK, -100), wave(30, phase=9) + 1.5
ROLLOUT = dict(advantages=ADVANTAGES, old_logps=OLD)
# No live token has the student's last id, so that row stands for padding.
LONGER = dict(teacher_hidden=TEACHER_HIDDEN, teacher_head=wave(32, 12, phase=8))
VOCAB_SIZE = 29
PADDED_BATCH = dict(input_ids=IDS, labels=LABELS)
PACKED_BATCH = dict(input_ids=IDS.view(2, 12), labels=LABELS.view(2, 12), position_ids=torch.arange(6).repeat(2, 2))


@objective("released_0_3_0")
def gated(tokens: Tokens, beta=0.1):
    """Its `beta` is its own, and no KL to `ref_logps`."""
    return -tokens.advantages * tokens.ratio + beta * tokens.extras["gate"] * tokens.divergence


def leaves():
    return [each.clone().requires_grad_() for each in (HIDDEN, WEIGHT, BIAS)]


def policy_numbers(loss_fn, ids=IDS, **arguments):
    hidden, weight, _ = leaves()
    out = loss_fn(hidden, weight, ids, mask=MASK, **arguments)
    assert isinstance(out, LossOutput)
    d_hidden, d_weight = torch.autograd.grad(out.loss, [hidden, weight])
    values = dict(loss=out.loss, logps=out.logps, divergence=out.divergence, d_hidden=d_hidden, d_weight=d_weight)
    values |= {f"metric {name}": each for name, each in out.metrics.items()}
    return {name: summary(each)[0] for name, each in values.items() if each is not None}


CALLS = {
    "policy_loss": ROLLOUT | WHOLE,
    "own_loss": ROLLOUT | TOP | dict(extras={"gate": wave(4, 6, phase=10).abs()}),
    "cross_entropy_loss": dict(ids=torch.where(IDS % 2 == 0, IDS, (HIDDEN @ WEIGHT.T).argmax(-1))),
}


def policy_losses():
    objects = stored()
    padded = PolicyLoss("gspo", epsilon_low=0.2, epsilon_high=0.2, distillation="forward_kl", vocab_size=VOCAB_SIZE)
    return {
        **{name: policy_numbers(objects[name], **arguments) for name, arguments in CALLS.items()},
        "top_k": policy_numbers(PolicyLoss("dapo", distillation="reverse_kl", tail="renormalize"), **ROLLOUT, **TOP),
        "vocab_size": policy_numbers(padded, **ROLLOUT, **LONGER),
    }


def distillation(loss_fn=None):
    return distillation_numbers(loss_fn or stored()["distillation_loss"], LONGER)


def step_numbers(step):
    return [step.num_tokens, step.num_sequences, policy_numbers(PolicyLoss(), **ROLLOUT, step=step)]


def steps():
    return {name: step_numbers(each) for name, each in stored().items() if isinstance(each, LogicalStep)}


def stats():
    found = stored()["token_stats"]
    assert isinstance(found, TokenStats)
    return summary(found.is_top1, found.log_sum_sq_probs)


def cross_entropy():
    def numbers(reduction):
        hidden, weight, bias = inputs = leaves()
        options = dict(weight=CLASS_WEIGHTS, ignore_index=-1, label_smoothing=0.1, z_loss_coef=0.01, chunk_size=7)
        target = IDS.masked_fill(~MASK, -1)
        loss = linear_cross_entropy(hidden, weight, target, linear_bias=bias, reduction=reduction, **options)
        return summary(loss, *torch.autograd.grad(loss.sum(), inputs))

    capped = linear_cross_entropy(HIDDEN, stored()["head"], LABELS)
    return {"head": summary(capped), **{reduction: numbers(reduction) for reduction in ("mean", "sum", "none")}}


def liger_cross_entropy(loss_fn=None):
    (hidden, weight, bias), loss_fn = leaves(), loss_fn or stored()["liger_cross_entropy_loss"]
    out = loss_fn(weight, hidden.flatten(0, 1), LABELS.flatten(), bias)
    return summary(out.loss, out.z_loss, out.predicted_tokens, *torch.autograd.grad(out.loss, [hidden, weight, bias]))


def attached():
    model, batches = attach(small_model()), [PADDED_BATCH, PACKED_BATCH]
    step = LogicalStep.from_batches(batches, group=None)
    head_fn = partial(PolicyLoss("sapo"), advantages=ADVANTAGES.float()[:, None], step=step)
    outs = [model(**batch, head_fn=head_fn)[0] for batch in batches]
    (loss := sum(out.loss for out in outs)).backward()
    return summary(loss, step.merge_metrics([out.metrics for out in outs])["entropy"], model.lm_head.weight.grad)


def accelerated():
    model = accelerate_model(small_model(), label_smoothing=0.1, z_loss_coef=0.01, engine_options={"chunk_size": 7})
    (loss := model.train()(**PADDED_BATCH, num_items_in_batch=20).loss).backward()
    return summary(loss, model(**PADDED_BATCH, skip_logits=False).loss, model.lm_head.weight.grad)


def stored():
    head, updated = Head(WEIGHT, bias=BIAS, logit_scale=1.5, softcap=6.0), PolicyLoss("sapo", sapo_temperature_pos=2.0)
    updated.update(loss_type="dapo", sapo_temperature_pos=None, epsilon_high=0.3, temperature=0.9, chunk_size=7)
    updated.update(distillation="jsd", distillation_coef=0.4, jsd_beta=0.3)
    distillation_loss = DistillationLoss("jsd", jsd_beta=0.3)
    distillation_loss.update(loss_type="reverse_kl", jsd_beta=None, vocab_size=VOCAB_SIZE, cross_entropy_coef=0.2)
    distillation_output = distillation_loss(HIDDEN, head, IDS, mask=MASK, **LONGER)
    assert isinstance(distillation_output, DistillationOutput)
    liger = dict(lse_square_scale=0.01, label_smoothing=0.1, return_z_loss=True, return_predicted_tokens=True)
    return {
        "policy_loss": updated,
        "own_loss": PolicyLoss(gated, beta=0.2, distillation="forward_kl", distillation_coef=0).eval(),
        "cross_entropy_loss": PolicyLoss("cross_entropy", label_smoothing=0.1, normalizer="sequence_mean"),
        "distillation_loss": distillation_loss,
        "liger_cross_entropy_loss": LigerFusedLinearCrossEntropyLoss(CLASS_WEIGHTS, softcap=6.0, **liger),
        "head": head,
        "step": LogicalStep.from_masks([MASK, MASK & False, MASK[:2]]),
        "step_from_batches": LogicalStep.from_batches([dict(input_ids=IDS, shift_labels=LABELS), PACKED_BATCH]),
        "step_from_counts": LogicalStep(num_tokens=torch.tensor(40), num_sequences=9),
        "token_stats": token_stats(HIDDEN, head, IDS, mask=MASK, is_top1=True, log_sum_sq_probs=True),
        "loss_output": updated(HIDDEN, head, IDS, mask=MASK, **ROLLOUT, **WHOLE),
        "distillation_output": distillation_output,
    }


FLOAT64_PARTS = policy_losses, distillation, steps, stats, cross_entropy, liger_cross_entropy
FLOAT32_PARTS = attached, accelerated


def save():
    numbers = {part.__name__: part() for part in FLOAT64_PARTS + FLOAT32_PARTS}
    (FOLDER / "numbers.json").write_text(json.dumps(numbers) + "\n")
    for name, value in stored().items():
        torch.save(value, FOLDER / f"{name}.pt")
