"""TRL's `DistillationTrainer` and its divergence, stock against ours."""

from functools import partial
from importlib import import_module

import pytest
import torch

from fused_head.integrations.trl.distillation import FUNCTION, MODULE, DivergenceCall

from ..cases import relative_error, results
from ..test_distillation import pair
from .models import tiny
from .trl_runs import PROMPTS, SEVERAL_CHUNKS, accelerate_trainer, accelerated, build, compare, train, trl

theirs = import_module(MODULE)
CASE, TEACHER = pair(shape=(3, 7), vocabulary=70, bias=True)
CASE = CASE.but(mask=CASE.noise(2) > -0.5)
HEADS = dict(student_logit_scale=0.7, teacher_logit_scale=1.3, temperature=1.5)
HEADS |= dict(student_final_logit_softcapping=6.0, teacher_final_logit_softcapping=9.0)


def run(function, case, beta, **options):
    hidden, weight, bias = leaves = case.leaves()
    loss, entropy, count = function(
        hidden, TEACHER.hidden, weight, TEACHER.weight, case.mask.long(), beta, student_lm_head_bias=bias, **options
    )
    return results(loss / 3, leaves, loss=loss, entropy=entropy, count=count)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (CASE.but(bias=None), {}),
        (CASE, dict(HEADS, teacher_lm_head_bias=TEACHER.bias.flip(0), num_items_in_batch=torch.tensor(40.0))),
        (CASE.but(mask=CASE.mask & False), dict(num_items_in_batch=7)),
    ],
    ids=["plain", "scaled and capped", "no live token"],
)
def test_trl_s_divergence(case, beta, options):
    found = run(DivergenceCall(SEVERAL_CHUNKS), case, beta, **options)
    for name, each in run(getattr(theirs, FUNCTION), case, beta, **options).items():
        assert (found[name].shape, found[name].dtype) == (each.shape, each.dtype), name
        assert relative_error(found[name], each.double()) < 1e-5, name


def distillation(folder, teacher=None, **options):
    teacher = teacher or tiny("gemma2", seed=1, hidden_size=48, tie_word_embeddings=False)
    options |= dict(max_completion_length=6, temperature=0.9, keywords=dict(teacher_model=teacher))
    return dict(config=trl.DistillationConfig, model=tiny("granite"), folder=folder, **options)


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_two_accumulated_steps_in_four_matmuls(tmp_path, torch_matmuls, beta):
    counts = []

    class Counting(trl.DistillationTrainer):
        def _compute_loss(self, student, inputs, *others):
            counts.append(int(inputs["completion_mask"].sum()))
            return super()._compute_loss(student, inputs, *others)

    run = partial(train, **distillation(tmp_path, beta=beta))
    ours = partial(run, Counting, after=partial(accelerated, backend="torch"))
    compare(ours, partial(run, trl.DistillationTrainer))
    assert len(counts) == 4 and min(counts) > SEVERAL_CHUNKS["chunk_size"]
    assert sum(torch_matmuls) == sum(counts) * 101 * (3 * 32 + 48)


@pytest.mark.skipif(trl.__version__.startswith("1.17."), reason="TRL 1.17 takes one teacher")
def test_several_teachers(tmp_path):
    teachers, data = dict(a=tiny("phi", seed=1), b=tiny("cohere", seed=2)), dict(teacher_id=["a", "b", "a", "a"] * 2)
    options = distillation(tmp_path, teachers, data=data | dict(prompt=PROMPTS))
    run = partial(train, trl.DistillationTrainer, **options)
    assert compare(partial(run, after=accelerated), run)[0]["teacher/b/jsd"] > 0


def test_only_that_trainer_changes_and_the_latest_options_count(tmp_path):
    function = getattr(theirs, FUNCTION)
    first, second = (build(trl.DistillationTrainer, **distillation(tmp_path, max_steps=1)) for _ in range(2))
    with pytest.raises(ValueError, match="max_workspace=1 is too small"):
        accelerate_trainer(accelerate_trainer(first), max_workspace=1).train()
    assert getattr(theirs, FUNCTION) is function and type(first).__name__ == "DistillationTrainer"
    second.train()
    accelerate_trainer(first).train()


def test_a_loss_that_goes_round_the_divergence_is_told(tmp_path):
    class OwnLoss(trl.DistillationTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["completion_ids"]).logits.mean()

    with pytest.warns(UserWarning, match="fused_head had no part.*DistillationTrainer's own _compute_loss"):
        accelerate_trainer(build(OwnLoss, **distillation(tmp_path, max_steps=1))).train()


def test_what_cannot_take_effect_is_refused_and_changes_nothing(tmp_path, monkeypatch):
    trainer = build(trl.DistillationTrainer, **distillation(tmp_path))
    for name, value in dict(top_k=5, top_p=0.9, grad_samples=8).items():
        with pytest.raises(ValueError, match=f"engine_options has {name}"):
            accelerate_trainer(trainer, engine_options={name: value})
    monkeypatch.setattr(theirs, FUNCTION, lambda student, teacher: None)
    with pytest.raises(ImportError, match=rf"{FUNCTION}\(student_hidden_states.*does not provide"):
        accelerate_trainer(trainer)
    monkeypatch.delattr(theirs, FUNCTION)
    with pytest.raises(ImportError, match=f"{FUNCTION}, but.*does not provide"):
        accelerate_trainer(trainer)
    assert type(trainer) is trl.DistillationTrainer
