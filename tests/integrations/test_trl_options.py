"""What the TRL adapter is given takes effect, or is refused with its cause."""

from functools import partial
from importlib import import_module

import pytest
import torch
import transformers

from .models import batch, tiny
from .trl_runs import (
    LABELLED,
    PAIRS,
    TEXTS,
    GRPOTrainer,
    accelerate_trainer,
    build,
    compare,
    rollouts,
    saved,
    train,
    trl,
)


def sft(folder, kind=trl.SFTTrainer, **options):
    return build(kind, trl.SFTConfig, tiny(), folder, TEXTS, **options)


def score(trainer):
    inputs = {name: each.to(trainer.model.device) for name, each in batch().items()}
    return trainer.model(**inputs, fused_lm_head=True)


def test_engine_options_reach_the_engine(tmp_path):
    small = {"max_workspace": 1}
    ours = partial(GRPOTrainer, engine_options=small)
    for trainer in (
        build(ours, trl.GRPOConfig, **rollouts(tiny(), tmp_path)),
        accelerate_trainer(sft(tmp_path), engine_options=small, backend="torch"),
        accelerate_trainer(sft(tmp_path), engine_options={"backend": "torch"}, **small),
    ):
        with pytest.raises(ValueError, match="max_workspace=1 is too small"):
            score(trainer)


class StockTruncation(trl.GRPOTrainer):
    """Stock TRL, told the kept set that transformers' own `warper` finds in the full logits."""

    def __init__(self, *args, warper, **kwargs):
        super().__init__(*args, **kwargs)
        self.warper = warper

    def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, length, *args, **kwargs):
        with torch.no_grad():
            logits = model(input_ids, attention_mask).logits[:, -length - 1 : -1] / self.temperature
        kept = self.warper(None, logits.flatten(0, 1)).view_as(logits).isfinite()
        kept.scatter_(-1, input_ids[:, -length:, None], True)
        kwargs["sampling_mask"] = torch.where(kept, torch.arange(kept.shape[-1], device=kept.device), -1)
        return super()._get_per_token_logps_and_entropies(model, input_ids, attention_mask, length, *args, **kwargs)


@pytest.mark.parametrize(
    ("options", "warper"),
    [({"top_k": 3}, transformers.TopKLogitsWarper(3)), ({"top_p": 0.9}, transformers.TopPLogitsWarper(0.9))],
    ids=["top_k", "top_p"],
)
def test_truncation_equals_stock_trl_over_the_same_kept_set(tmp_path, options, warper):
    run = partial(train, config=trl.GRPOConfig, **rollouts(tiny(), tmp_path, entropy_coef=0.05, **options))
    ours = partial(GRPOTrainer, engine_options=options | {"chunk_size": 8})
    compare(partial(run, ours), partial(run, partial(StockTruncation, warper=warper)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(engine_options={"chunk": 8}), "no option 'chunk'"),
        (dict(engine_options={"chunk_size": 0}), "chunk_size"),
        (dict(engine_options={"backend": "torch"}, backend="triton"), "backend is given both"),
    ],
)
def test_bad_options_change_nothing(tmp_path, arguments, message):
    trainer = sft(tmp_path)
    before = dict(vars(trainer.model))
    with pytest.raises(ValueError, match=message):
        accelerate_trainer(trainer, **arguments)
    assert vars(trainer.model) == before


def test_bad_options_are_refused_before_the_model_is_loaded():
    with pytest.raises(ValueError, match="no option 'chunk'"):
        GRPOTrainer(None, engine_options={"chunk": 8})


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("name", ["GKD", "GOLD", "ORPO"])
def test_a_trainer_that_reads_full_logits_is_refused(tmp_path, name):
    # It has the state of an SFTTrainer, fused head included, as GKD and GOLD do.
    trainer = sft(tmp_path)
    trainer.__class__ = getattr(import_module(f"trl.experimental.{name.lower()}"), f"{name}Trainer")
    with pytest.raises(TypeError, match=f"{name}Trainer, whose loss does not use TRL's fused LM head"):
        accelerate_trainer(trainer)


def test_a_trainer_that_is_not_from_trl_is_refused(tmp_path):
    trainer = transformers.Trainer(tiny(), transformers.TrainingArguments(tmp_path, use_cpu=True))
    with pytest.raises(TypeError, match="whose loss does not use TRL's fused LM head"):
        accelerate_trainer(trainer)


class OwnLoss(trl.SFTTrainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


@pytest.mark.parametrize("options", [dict(kind=OwnLoss), dict(label_smoothing_factor=0.1)], ids=["own", "smoothing"])
def test_a_loss_that_goes_round_the_head_is_told_once(tmp_path, options):
    with pytest.warns(UserWarning, match="fused_head had no part") as warned:
        accelerate_trainer(sft(tmp_path, **options)).train()
    assert sum("fused_head" in str(each.message) for each in warned) == 1


def test_a_second_trainer_on_the_same_model_uses_our_head(tmp_path):
    first = accelerate_trainer(sft(tmp_path))

    def second(_, **keywords):
        return trl.DPOTrainer(first.model, ref_model=tiny(seed=1), **keywords)

    trainer = accelerate_trainer(build(second, trl.DPOConfig, None, tmp_path, PAIRS), max_workspace=1)
    with pytest.raises(ValueError, match="max_workspace=1 is too small"):
        score(trainer)


def test_a_precomputed_reference_that_is_gone_is_warned_of(tmp_path):
    trainer = build(trl.DPOTrainer, trl.DPOConfig, tiny(), tmp_path, PAIRS, precompute_ref_log_probs=True)
    trainer.is_fsdp_enabled = True
    with pytest.warns(UserWarning, match="give the trainer a ref_model"):
        accelerate_trainer(trainer)


@pytest.mark.parametrize("name", ["GRPO", "RLOO", "DPO", "KTO", "SFT"])
def test_each_model_gives_what_trl_asked_of_its_own_head(tmp_path, name):
    options = {
        "GRPO": rollouts(saved(tiny(), tmp_path), tmp_path, beta=0.1),
        "RLOO": rollouts(saved(tiny(), tmp_path), tmp_path, beta=0.1),
        "DPO": dict(data=PAIRS, use_weighting=True, keywords=dict(ref_model=tiny(seed=1))),
        "KTO": dict(data=LABELLED, keywords=dict(ref_model=tiny(seed=1))),
        "SFT": dict(data=TEXTS),
    }[name]
    options = dict(model=tiny(), folder=tmp_path) | options
    trainer = build(getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config"), **options)
    models = [trainer.model] if name == "SFT" else [trainer.model, trainer.ref_model]
    inputs = {key: values.to(trainer.model.device) for key, values in batch().items()}
    expected = [dict(model(**inputs, fused_lm_head=True)) for model in models]
    accelerate_trainer(trainer)
    ours = [dict(model(**inputs, fused_lm_head=True)) for model in models]
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_a_head_that_was_set_up_again_keeps_its_own_temperature(tmp_path):
    trainer = sft(tmp_path)
    inputs = {key: values.to(trainer.model.device) for key, values in batch().items()}
    del trainer.model.forward
    trl.trainer.utils.add_fused_lm_head(trainer.model, temperature=0.5)
    expected = trainer.model(**inputs, fused_lm_head=True).log_probs
    torch.testing.assert_close(accelerate_trainer(trainer).model(**inputs, fused_lm_head=True).log_probs, expected)


def test_a_changed_hook_is_named(tmp_path, monkeypatch):
    trainer = sft(tmp_path)
    del trainer.model.forward
    with pytest.raises(ImportError, match=r"add_fused_lm_head.*does not provide"):
        accelerate_trainer(trainer)
    monkeypatch.delattr(trl.GRPOTrainer, "_compute_loss")
    with pytest.raises(ImportError, match=r"GRPOTrainer\._compute_loss.*does not provide"):
        GRPOTrainer(None)
