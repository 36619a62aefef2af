"""Batches and losses in verl's forms, and its engine on a model that is not sharded."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from verl.trainer.distillation.losses import distillation_ppo_loss
from verl.utils import tensordict_utils
from verl.utils.torch_functional import entropy_from_logits
from verl.workers.config import ActorConfig, DistillationLossConfig, PolicyLossConfig
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.utils.losses import ppo_loss

from fused_head.integrations.verl import engines

VOCABULARY, SEQUENCES, TOP_K, CHUNK = 104, 8, 5, 6


def rollouts(seed=0, teacher=None, temperatures=False):
    """Sequences of unequal lengths. Some call a tool, one is wholly masked, and one has a prompt of half a batch."""
    draw, rows = dict(generator=torch.Generator().manual_seed(seed)), []
    for index in range(SEQUENCES):
        prompt, length = 30 if index == 4 else 2 + index % 3, 3 + index % 4
        ids = torch.randint(90, (prompt + length,), **draw)
        old, ref, advantages, weights = torch.randn(4, length, **draw)
        mask = torch.full((length,), int(index != 5))
        mask[1 : 1 + index % 3] = 0
        row = dict(input_ids=ids, position_ids=torch.arange(len(ids)), prompts=ids[:prompt], responses=ids[prompt:])
        row |= dict(response_mask=mask, loss_mask=mask, advantages=advantages, rollout_is_weights=weights.sigmoid())
        row |= dict(old_log_probs=0.5 * old - 5, ref_log_prob=0.5 * ref - 5)
        if teacher:
            logps, top = (3 * torch.randn(len(ids), 90, **draw)).log_softmax(1).topk(teacher)
            row |= dict(teacher_logprobs=logps, teacher_ids=top.int())
        rows.append(row | {"temperature": torch.tensor(0.5 + index / 8 if temperatures else 0.75)})
    return rows


def batch_of(rows, form="nested", **settings):
    """`form` is "nested" as in verl's newer trainer, "padded" as in its older one, or "sft"."""

    def nested(values):
        return torch.nested.nested_tensor(values, layout=torch.jagged)

    def padded(values, side="right"):
        return torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_side=side)

    columns = {name: [row[name] for row in rows] for name in rows[0]}
    temperatures = torch.stack(columns.pop("temperature"))
    fields = {name: nested(values) for name, values in columns.items()}
    if form == "padded":
        whole = ("input_ids", "position_ids", "teacher_logprobs", "teacher_ids")
        fields |= {name: padded(values) for name, values in columns.items() if name not in whole}
        ones = [[torch.ones_like(ids) for ids in columns[name]] for name in ("prompts", "responses")]
        fields["attention_mask"] = torch.cat([padded(ones[0], "left"), padded(ones[1])], 1)
        fields["prompts"] = padded(columns["prompts"], "left")
    if form == "sft":
        masks = [torch.cat([torch.zeros_like(row["prompts"]), row["loss_mask"]]) for row in rows]
        fields = {name: fields[name] for name in ("input_ids", "position_ids")} | {"loss_mask": nested(masks)}
    if temperatures.unique().numel() > 1:
        fields["temperature"] = temperatures
    else:
        settings["temperature"] = temperatures[0].item()
    return tensordict_utils.get_tensordict(fields, dict(global_batch_size=SEQUENCES) | settings)


def scored(rows):
    """Flags of the packed positions whose next token is neither a prompt's nor a tool's."""
    masks = [torch.cat([torch.zeros_like(row["prompts"]), row["response_mask"]]) for row in rows]
    return torch.cat(masks).roll(-1).bool()


def loss_of(mode="vanilla", distillation=None, **options):
    options = dict(entropy_coeff=0.1, use_kl_loss=True, kl_loss_coef=0.05, strategy="fsdp") | options
    policy_loss = PolicyLossConfig(loss_mode=mode, kl_cov_ratio=0.2, dro_beta=0.3)
    actor = ActorConfig(rollout_n=1, ppo_micro_batch_size_per_gpu=1, policy_loss=policy_loss, **options)
    if distillation is None:
        return partial(ppo_loss, config=actor)
    config = DistillationLossConfig(topk=TOP_K, log_prob_min_clamp=-6.0, **distillation)
    return partial(distillation_ppo_loss, config=actor, distillation_config=SimpleNamespace(distillation_loss=config))


def bare_engine(model, fused):
    """verl's FSDP engine, with `model` in place of the one that it would load and shard."""
    engine = object.__new__(transformer_impl.FSDPEngineWithLMHead)
    engine.model_config = SimpleNamespace(use_fused_kernels=fused, model_type="language_model")
    engine.engine_config = SimpleNamespace(
        strategy="fsdp", entropy_checkpointing=False, entropy_from_logits_with_chunking=False
    )
    vars(engine).update(pad_to_length=False, use_ulysses_sp=False, _autocast_dtype=torch.float32)
    vars(engine).update(compute_entropy_from_logits=entropy_from_logits, get_data_parallel_group=lambda: None)
    engine.module = engines._build_module(lambda _: model, engine)
    return engine


def forward_step(engine, data, loss_function):
    """The loss, and the packed outputs with the metrics."""
    tensordict_utils.assign_non_tensor(data, dp_size=1, batch_num_tokens=int(data["loss_mask"].sum()))
    tensordict_utils.assign_non_tensor(data, use_fused_kernels=engine.model_config.use_fused_kernels)
    with (
        mock.patch.multiple(transformer_impl, get_device_id=lambda: "cpu", get_device_name=lambda: "cpu"),
        # verl's torch version, where FlashAttention's would need a GPU.
        mock.patch("verl.utils.torch_functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE", False),
        torch.set_grad_enabled(loss_function is not None),
    ):
        loss, output = engine.forward_step(data, loss_function, forward_only=loss_function is None)
    return loss, {name: values.values() for name, values in output["model_output"].items()}, output["metrics"]


class HeadMatmuls(TorchDispatchMode):
    """Adds up the tokens in each product with the vocabulary. In chunks of CHUNK, they are its smallest axis."""

    def __init__(self, vocabulary=VOCABULARY):
        super().__init__()
        self.vocabulary, self.tokens = vocabulary, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            tokens, width, vocabulary = sorted((*args[-2].shape, args[-1].shape[1]))
            # A narrower product sums a bias's gradient, and a square one reads a LoRA's weight through FSDP1.
            self.tokens += tokens if vocabulary == self.vocabulary and width >= 16 and tokens < width else 0
        return func(*args, **kwargs or {})
