"""A user's program for release 0.1.0, which uses every public name. It must keep running as it stands.

`numbers.json` and the `.pt` files are what this command wrote with that release, `ef8fe94`, on the path:

    python -c "from tests.released.v0_1_0 import program; program.save()"
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import torch

from fused_head import Head, LogicalStep, PolicyLoss, Tokens, attach, detach, objective, token_stats

FOLDER = Path(__file__).parent
LOSS_TYPES = "grpo dapo bnpo luspo gspo gspo_token cispo sapo vespo gmpo kl_cov reinforce"


def wave(*shape, phase=0.0):
    """Numbers that no random generator's version can change."""
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square() * 0.7 + phase).sin().view(shape)


HIDDEN, WEIGHT, BIAS = wave(4, 6, 8), wave(30, 8, phase=1), wave(30, phase=2)
IDS, MASK = torch.arange(24).view(4, 6) * 7 % 30, torch.arange(6) < torch.tensor([[6], [2], [4], [5]])
ADVANTAGES = torch.tensor([1.0, -0.5, 0.0, 2.0], dtype=torch.float64)
LOGPS = (HIDDEN @ WEIGHT.T).log_softmax(-1).gather(-1, IDS[..., None])[..., 0]
OLD, REF, GEN = (LOGPS + 0.3 * wave(4, 6, phase=each) for each in (3, 4, 5))
ROLLOUT = dict(advantages=ADVANTAGES, mask=MASK, old_logps=OLD, ref_logps=REF, gen_logps=GEN)


@objective("released_0_1_0", normalizer="sequence_mean", needs="sequence", entropy_gradient=True)
def soft_gate(tokens: Tokens, width=0.1):
    drift = tokens.sequence_mean(tokens.log_ratio) + tokens.sequence_sum(tokens.logps) / 100
    return -tokens.advantages * tokens.ratio * (drift / width).tanh() - tokens.extras.get("bonus", 0.1) * tokens.entropy


def summary(*tensors):
    """One number for each tensor, which moves with any of its entries."""
    return [float((each.detach().flatten() * wave(each.numel(), phase=6)).sum()) for each in tensors]


def loss_numbers(loss_fn, hidden=HIDDEN, ids=IDS, **arguments):
    leaves = [each.clone().requires_grad_() for each in (hidden, WEIGHT)]
    out = loss_fn(*leaves, ids, **ROLLOUT | arguments)
    names = ("loss", "logps", "d_hidden", "d_weight", *out.metrics)
    values = summary(out.loss, out.logps, *torch.autograd.grad(out.loss, leaves), *out.metrics.values())
    return dict(zip(names, values, strict=True))


def losses():
    found = {kind: loss_numbers(PolicyLoss(kind, beta=0.1, chunk_size=7)) for kind in LOSS_TYPES.split()}
    packed = {name: each if name == "advantages" else each.flatten() for name, each in ROLLOUT.items()}
    packed |= dict(hidden=HIDDEN.flatten(0, 1), ids=IDS.flatten())
    return found | {
        "dr_grpo": loss_numbers(PolicyLoss("dr_grpo", max_completion_length=9), rollout_weights=ADVANTAGES.abs()),
        "clip_cov": loss_numbers(PolicyLoss("clip_cov", clip_cov_ratio=1.0, clip_cov_lb=0.5, clip_cov_ub=3.0)),
        "cross_entropy": loss_numbers(PolicyLoss("cross_entropy", pipeline_parallel=2), advantages=None),
        "rltt": loss_numbers(PolicyLoss("rltt"), torch.stack([HIDDEN / 2, HIDDEN]), loop_weights=wave(2, phase=1)),
        "own": loss_numbers(PolicyLoss(soft_gate, width=0.3), extras={"bonus": wave(4, 6)}),
        "cu_seqlens": loss_numbers(PolicyLoss("gspo"), **packed, cu_seqlens=[0, 6, 12, 18, 24], temperature=0.7),
        "segment_ids": loss_numbers(PolicyLoss(), **packed, segment_ids=torch.arange(24) % 4),
        "support_ids": loss_numbers(PolicyLoss(beta=0.1), support_ids=torch.stack([IDS, IDS // 2, IDS * 0 - 1], -1)),
        "force_on_policy_tis": loss_numbers(PolicyLoss(force_on_policy_tis=True), old_logps=None),
        **{name: loss_numbers(each) for name, each in stored().items() if isinstance(each, PolicyLoss)},
    }


def stats():
    leaves = [each.clone().requires_grad_() for each in (HIDDEN, WEIGHT, BIAS)]
    head = Head(leaves[1], bias=leaves[2], logit_scale=1.5, softcap=6.0, group=None)
    options = dict(temperature=0.8, top_k=9, top_p=0.95, chunk_size=5, max_workspace=2**30, backend="torch")
    found = token_stats(leaves[0], head, IDS, mask=MASK, entropy=True, full_logps=True, **options)
    values = found.logps, found.entropy, found.full_logps
    return summary(*values, *torch.autograd.grad(sum(values).sum(), leaves))


def logical_step():
    prompts = ["a", "b", "a", "b"]
    advantages = LogicalStep.group_advantages(wave(4, phase=1), prompts, scale=True, eps=1e-3, group=None)
    batches = LogicalStep.plan(MASK.sum(1), 12, prompt_ids=prompts, padded=True)
    step = LogicalStep.from_masks([MASK[rows] for rows in batches])
    call = partial(PolicyLoss("dapo"), step=step)
    outs = [call(HIDDEN[rows], WEIGHT, IDS[rows], mask=MASK[rows], advantages=advantages[rows]) for rows in batches]
    scaled = [step.scaled_loss(out, micro_batches=True, ranks=False, loss_scale=3.0) for out in outs]
    entropy = step.merge_metrics([out.metrics for out in outs])["entropy"]
    return [*batches[0], *batches[1], step.num_tokens, step.num_sequences, *summary(advantages, entropy, *scaled)]


def small_model():
    import transformers

    sizes = dict(vocab_size=30, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.GraniteForCausalLM(transformers.GraniteConfig(**sizes, logits_scaling=3.0))
    for phase, (_, parameter) in enumerate(sorted(model.named_parameters())):
        parameter.data.copy_(wave(*parameter.shape, phase=phase))
    return model


def attached():
    model, head_fn = attach(small_model()), partial(PolicyLoss("sapo"), advantages=ADVANTAGES.float())
    out, _ = model(input_ids=IDS, labels=IDS.masked_fill(~MASK, -100), head_fn=head_fn)
    out.loss.backward()
    return summary(out.loss, out.logps, out.entropy, detach(model).lm_head.weight.grad)


def trl_trainers():
    import datasets
    import tokenizers
    import transformers
    import trl

    from fused_head.integrations.trl import GRPOTrainer, accelerate_trainer

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{each}": each for each in range(30)}, "w1"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0", eos_token="w2")
    options = dict(max_steps=1, per_device_train_batch_size=4, optim="sgd", learning_rate=1.0, use_cpu=True, bf16=False)
    options |= dict(save_strategy="no", report_to=[], disable_tqdm=True)

    def trained(make, config, data, **keywords):
        model = small_model()
        model.generate = lambda input_ids, **_: torch.cat([input_ids, IDS.clamp(min=3)], 1)
        before, dataset = model.lm_head.weight.detach().clone(), datasets.Dataset.from_dict(data)
        with tempfile.TemporaryDirectory() as folder:
            args = config(folder, **options)
            make(model, args=args, train_dataset=dataset, processing_class=tokenizer, **keywords).train()
        return model.lm_head.weight - before

    def supervised(*args, **kwargs):
        return accelerate_trainer(trl.SFTTrainer(*args, **kwargs), max_workspace=2**30, backend="torch")

    def reward(completion_ids, **_):
        return [float(sum(ids) % 5) for ids in completion_ids]

    grpo = partial(trl.GRPOConfig, num_generations=4, max_completion_length=6)
    return summary(
        trained(GRPOTrainer, grpo, {"prompt": ["w3 w4"]}, reward_funcs=reward),
        trained(supervised, trl.SFTConfig, {"text": ["w3 w4 w9", "w5 w7 w8"] * 2}),
    )


def liger(loss_fn=None):
    hidden, loss_fn = HIDDEN.clone().requires_grad_(), loss_fn or stored()["liger_loss"]
    loss, metrics = loss_fn(hidden, WEIGHT, IDS, MASK, ADVANTAGES, BIAS, REF, OLD, num_items_in_batch=40)
    return summary(loss, *metrics, *torch.autograd.grad(loss, hidden))


def verl():
    """It patches verl for good."""
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    from fused_head.integrations.verl import enable

    enable()
    return summary(*FusedLinearForPPO()(HIDDEN, WEIGHT, IDS, 0.7))


def stored():
    from fused_head.integrations.liger import LigerFusedLinearGRPOLoss

    options = dict(epsilon_low=0.1, epsilon_high=0.3, delta=1.2, normalizer="sequence_sum", temperature=0.9)
    options |= dict(beta=0.1, kl_estimator="k2", use_bias_correction_kl=False, entropy_coef=0.05, metrics="basic")
    options |= dict(top_entropy_quantile=0.8, off_policy_mask_threshold=0.1, importance_sampling_level="sequence")
    options |= dict(rollout_correction="token_truncate", truncated_importance_sampling_ratio=1.1, top_k=20)
    options |= dict(truncated_importance_sampling_ratio_min=0.9, chunk_size=9, max_workspace=2**30, backend="torch")
    head = Head(WEIGHT, bias=BIAS, logit_scale=1.5, softcap=6.0)
    return {
        "policy_loss": PolicyLoss("dapo", **options),
        "function_loss": PolicyLoss("reinforce").eval(),
        "own_loss": PolicyLoss("released_0_1_0", width=0.2),
        "liger_loss": LigerFusedLinearGRPOLoss(loss_type="grpo", temperature=0.8, entropy_coef=0.1),
        "head": head,
        "step": LogicalStep.from_masks([MASK, MASK[:2]]),
        "token_stats": token_stats(HIDDEN, head, IDS, mask=MASK, full_logps=True),
        "loss_output": PolicyLoss()(HIDDEN, head, IDS, **ROLLOUT),
    }


FLOAT64_PARTS, FLOAT32_PARTS = (losses, stats, logical_step, liger, verl), (attached, trl_trainers)


def save():
    numbers = {part.__name__: part() for part in FLOAT64_PARTS + FLOAT32_PARTS}
    (FOLDER / "numbers.json").write_text(json.dumps(numbers) + "\n")
    for name, value in stored().items():
        torch.save(value, FOLDER / f"{name}.pt")
