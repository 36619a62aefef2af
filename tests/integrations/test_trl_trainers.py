"""TRL's real trainers, stock against ours: the same logs, and the same gradient at each optimiser step."""

from functools import partial

import pytest
import torch
import transformers

from fused_head import accelerate_model

from .. import dense
from ..cases import TOLERANCES
from .models import SIZES, sharpened, tiny
from .trl_runs import (
    LABELLED,
    PAIRS,
    TEXTS,
    ChunkedGRPOTrainer,
    accelerated,
    build,
    compare,
    datasets,
    rollouts,
    saved,
    train,
    trl,
    whole_error,
    with_inputs,
)

PRETRAINED = "distilbert/distilgpt2"


class Float64Head(trl.GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, logits_to_keep, *_, **__):
        hidden = model.base_model(input_ids, attention_mask=attention_mask)[0][:, -logits_to_keep - 1 : -1]
        logits, ids = dense.logits_of(hidden.double(), model.lm_head.weight.double()), input_ids[:, -logits_to_keep:]
        logps, entropy, _ = dense.stats(logits / self.temperature, ids, ids >= 0)
        return logps, entropy.detach(), None


@pytest.mark.slow
def test_three_steps_on_a_pretrained_model(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED, pad_token="<|endoftext|>")
    options = dict(max_steps=3, max_completion_length=4, learning_rate=2e-3, beta=0.05, disable_dropout=True)
    options |= dict(keywords=dict(processing_class=tokenizer))
    run = partial(train, config=trl.GRPOConfig, **rollouts(PRETRAINED, tmp_path, **options))
    # GPT-2's logits lie near -100, where float32 is coarse. So both heads are held to one in float64.
    exact, _ = run(Float64Head)
    (ours, our_logs), (stock, stock_logs) = (run(kind, follow=exact) for kind in (ChunkedGRPOTrainer, trl.GRPOTrainer))
    our_error, stock_error = (max(map(whole_error, each, exact)) for each in (ours, stock))
    assert len(ours) == len(exact) == 3 and our_error <= TOLERANCES[torch.float32]["times_dense"] * stock_error < 1e-3
    assert all(
        found == pytest.approx(each, rel=1e-4, abs=2e-5) for found, each in zip(our_logs, stock_logs, strict=True)
    )


@pytest.mark.parametrize(
    "options",
    [dict(loss_type=kind) for kind in ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")]
    + [
        pytest.param(
            dict(beta=0.1, entropy_coef=0.05, importance_sampling_level="sequence", loss_type="grpo"),
            # TRL 1.17 weighs this KL by the sequence's ratio, so there the result is right and a warning is due.
            marks=[pytest.mark.filterwarnings("ignore:fused_head")] if trl.__version__.startswith("1.17.") else [],
        ),
        dict(entropy_coef=0.05, use_adaptive_entropy=True, num_iterations=1),
        dict(beta=-0.1),
        dict(cast_lm_head_to_fp32=True, beta=0.1),
        dict(epsilon_high=float("inf"), pad_to_multiple_of=16),
    ],
    ids=str,
)
def test_the_gradient_is_predicted(tmp_path, options):
    model = saved(tiny("gemma2", tie_word_embeddings=False), tmp_path)
    run = partial(train, config=trl.GRPOConfig, **rollouts(model, tmp_path, **options))
    compare(partial(run, ChunkedGRPOTrainer), partial(run, trl.GRPOTrainer))


def test_the_gradient_is_predicted_under_mixed_precision(tmp_path):
    options = rollouts(saved(tiny("granite"), tmp_path), tmp_path, beta=0.1)
    run = partial(train, config=trl.GRPOConfig, bf16=True, **options)
    # The stock head rounds its logits to bf16, and ours does not.
    assert whole_error(run(ChunkedGRPOTrainer)[0][0], run(trl.GRPOTrainer)[0][0]) < 4 * torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("rounding", [0, 2e-7])
def test_a_first_step_without_advantages_is_predicted(tmp_path, caplog, bf16, rounding):
    class Trainer(ChunkedGRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            batch["ref_per_token_logps"] *= 1 + rounding
            return batch | {"advantages": batch["advantages"] * 0}

    options = rollouts(saved(tiny(), tmp_path), tmp_path, beta=0.04, bf16=bf16, gradient_accumulation_steps=3)
    with caplog.at_level("DEBUG", "fused_head"):
        train(Trainer, config=trl.GRPOConfig, **options)
    # A recomputation would warn, and a warning fails a test.
    schedules = {each.getMessage().partition(",")[0] for each in caplog.records if each.name == "fused_head"}
    assert schedules == {"FORWARD_ONLY", "DENSE"}


def tool_mask(ids):
    return {"tool_mask": (ids % 3 > 0).long()}


def sampling_mask(ids):
    return {"sampling_mask": torch.stack([ids, ids * 0 + 5, ids * 0 - 1], -1)}


@pytest.mark.parametrize("add", [tool_mask, sampling_mask])
def test_masks_from_the_sampler(tmp_path, add):
    run = partial(train, config=trl.GRPOConfig, **rollouts(tiny(), tmp_path, entropy_coef=0.05))
    compare(partial(run, with_inputs(ChunkedGRPOTrainer, add)), partial(run, with_inputs(trl.GRPOTrainer, add)))


def squared(kind):
    class Trainer(kind):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            logps, *others = super()._get_per_token_logps_and_entropies(*args, **kwargs)
            return -logps.square() / 4, *others

    return Trainer


def without_ties(kind):
    """Completions that start alike have equal entropies there, and rounding picks their side of the quantile."""

    class Trainer(kind):
        def get_high_entropy_mask(self, entropies, mask, threshold):
            rows = torch.arange(len(entropies), device=entropies.device)[:, None]
            return super().get_high_entropy_mask(entropies + 1e-3 * rows, mask, threshold)

    return Trainer


@pytest.mark.parametrize(
    ("change", "options"),
    [(without_ties, dict(top_entropy_quantile=0.5)), (squared, {})],
    ids=["quantile", "subclass"],
)
def test_a_miss_is_right_and_told_once(tmp_path, change, options):
    run = partial(train, config=trl.GRPOConfig, **rollouts(saved(tiny(), tmp_path), tmp_path, **options))
    with pytest.warns(UserWarning, match="fused_head") as warned:
        compare(partial(run, change(ChunkedGRPOTrainer)), partial(run, change(trl.GRPOTrainer)))
    assert sum("top_entropy_quantile" in str(each.message) for each in warned) == 1


def test_grpo_with_lora_and_experts(tmp_path):
    config = pytest.importorskip("peft").LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    options = dict(beta=0.1, keywords=dict(peft_config=config))
    run = partial(
        train,
        trl.GRPOTrainer,
        trl.GRPOConfig,
        **rollouts(tiny("mixtral", output_router_logits=False), tmp_path, **options),
    )
    compare(partial(run, after=accelerated), run)


def test_rloo(tmp_path):
    model = saved(tiny("granite"), tmp_path)
    run = partial(train, trl.RLOOTrainer, trl.RLOOConfig, **rollouts(model, tmp_path, learning_rate=1e-4))
    compare(partial(run, after=accelerated), run)


@pytest.mark.parametrize("family", ["phi", "gemma2"])
def test_dpo(tmp_path, family):
    model, options = tiny(family), dict(use_weighting=family == "phi", keywords=dict(ref_model=tiny(family, seed=1)))
    run = partial(train, trl.DPOTrainer, trl.DPOConfig, model, tmp_path, PAIRS, **options)
    compare(partial(run, after=accelerated), run)


@pytest.mark.parametrize("options", [{}, dict(loss_type="dft")], ids=str)
def test_sft(tmp_path, options):
    run = partial(train, trl.SFTTrainer, trl.SFTConfig, tiny("cohere"), tmp_path, TEXTS, **options)
    logs = compare(partial(run, after=accelerated), run)
    assert logs[0]["mean_token_accuracy"] > 0


@pytest.mark.parametrize(
    ("method", "add", "options"),
    [
        ("PromptTuningConfig", lambda ids: {}, dict(beta=0.1, num_iterations=1)),
        ("PromptTuningConfig", tool_mask, {}),
        ("PromptTuningConfig", lambda ids: {"advantages": ids % 3 - 1.0}, {}),
        ("PrefixTuningConfig", tool_mask, dict(beta=0.1, gradient_checkpointing=False)),
    ],
    ids=["kl", "tool_mask", "token advantages", "prefix"],
)
def test_grpo_with_virtual_tokens(tmp_path, method, add, options):
    config = getattr(pytest.importorskip("peft"), method)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    options = rollouts(tiny(), tmp_path, keywords=dict(peft_config=config), **options)
    run = partial(train, config=trl.GRPOConfig, **options)
    compare(partial(run, with_inputs(ChunkedGRPOTrainer, add)), partial(run, with_inputs(trl.GRPOTrainer, add)))


ROUTED = dict(n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1, first_k_dense_replace=0)
LATENT = dict(
    q_lora_rank=8, kv_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8, num_key_value_heads=4
)


@pytest.mark.parametrize(
    ("family", "sizes"), [("deepseek_v3", LATENT), ("glm4_moe", dict(head_dim=8))], ids=["deepseek", "glm"]
)
def test_the_router_loss_of_a_model_that_has_none_of_its_own(tmp_path, family, sizes):
    config = transformers.AutoConfig.for_model(family, **SIZES | ROUTED | sizes, moe_intermediate_size=16)
    if not hasattr(config, "output_router_logits") or trl.__version__.startswith("1.17."):
        pytest.skip("stock TRL has no router loss for this family in these versions")
    torch.manual_seed(0)
    model = sharpened(transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager"))
    run = partial(train, config=trl.GRPOConfig, **rollouts(model, tmp_path, router_aux_loss_coef=0.01))
    logs = compare(partial(run, ChunkedGRPOTrainer), partial(run, trl.GRPOTrainer))
    assert logs[0]["aux_loss"] > 1


def test_accelerate_model_under_a_trainer_names_accelerate_trainer(tmp_path):
    trainer = build(trl.SFTTrainer, trl.SFTConfig, tiny(), tmp_path, TEXTS, max_steps=1)
    accelerate_model(trainer.model)
    with pytest.warns(match="saves neither memory nor time.*use accelerate_trainer"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_kto(tmp_path):
    options = dict(keywords=dict(ref_model=tiny(seed=1)))
    run = partial(train, trl.KTOTrainer, trl.KTOConfig, tiny(), tmp_path, LABELLED, **options)
    compare(partial(run, after=accelerated), run)


@pytest.mark.parametrize(("name", "data"), [("DPO", PAIRS), ("KTO", LABELLED)], ids=["DPO", "KTO"])
def test_one_head_scores_the_policy_and_its_precomputed_reference(tmp_path, name, data):
    held_out = datasets.Dataset.from_dict(data)
    options = dict(bf16=True, precompute_ref_log_probs=True, max_steps=1, per_device_eval_batch_size=4)
    options |= dict(keywords=dict(eval_dataset={"held_out": held_out}))
    trainer = build(getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config"), tiny(), tmp_path, data, **options)
    accelerated(trainer)
    trainer.evaluate()
    trainer.evaluate(held_out)
    logs = trainer.state.log_history.copy()
    trainer.train()
    margins = [
        value for log in logs + trainer.state.log_history for name, value in log.items() if "rewards/margins" in name
    ]
    assert margins == pytest.approx([0] * 3, abs=1e-6)
    with pytest.warns(UserWarning, match="call accelerate_trainer before train"):
        accelerated(trainer)
