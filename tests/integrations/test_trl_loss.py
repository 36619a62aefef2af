"""TRL's own loss code on bare tensors: `PolicyLoss` equals it, and we predict its gradient."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from fused_head import token_stats
from fused_head.engine import WarnOnce
from fused_head.losses.registry import find

from .. import dense
from ..cases import DEVICE, make_case, our_loss, relative_error, results

trl = pytest.importorskip("trl")
pytest.importorskip("datasets")
KINDS = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
TIS = dict(truncated_importance_sampling_ratio=1.3, truncated_importance_sampling_ratio_min=0.7)
MODES = [f"{level}_{rule}" for level in ("token", "sequence") for rule in ("truncate", "mask")]
VARIANTS = [
    {},
    dict(beta=0.1),
    dict(beta=0.1, use_bias_correction_kl=False, delta=1.3, epsilon_low=0.1, sapo_temperature_pos=2.0, vespo_k_neg=1.0),
    dict(beta=0.1, importance_sampling_level="sequence", epsilon_low=0.03),
    dict(entropy_coef=0.1, beta=0.1),
    dict(off_policy_mask_threshold=0.0),
    *(dict(rollout_correction=mode, beta=0.1, **TIS) for mode in MODES),
]


def options_for(kind, variant):
    """Our options, without those of other loss types."""
    others = {name for each in KINDS for name in find(each).options} - find(kind).options.keys()
    options = {"importance_sampling_level": "token"} | {
        name: each for name, each in variant.items() if name not in others
    }
    options |= dict(importance_sampling_level="token") if kind == "vespo" else {}
    by_sequence = options["importance_sampling_level"] == "sequence"
    if trl.__version__.startswith("1.17.") and (by_sequence or "rollout_correction" in options):
        pytest.skip("TRL 1.17 weighs the KL by the sequence's ratio, and finds the vLLM correction outside its loss")
    return options | (dict(max_completion_length=12) if kind == "dr_grpo" else {})


def bare_trainer(kind, options, steps=1):
    trainer, own = object.__new__(trl.GRPOTrainer), {name: each.default for name, each in find(kind).options.items()}
    own |= {name: options[name] for name in own.keys() & options.keys()}
    trainer.args = SimpleNamespace(**{"delta": None} | own, steps_per_generation=2 * steps - 1)
    trainer.args.use_bias_correction_kl = options.get("use_bias_correction_kl", True)
    same = dict.fromkeys(["gather", "gather_for_metrics", "reduce", "pad_across_processes"], lambda value, **_: value)
    vars(trainer).update(
        dict(beta=0.0, entropy_coef=0.0, top_entropy_quantile=1.0, off_policy_mask_threshold=None) | options,
        loss_type=kind,
        epsilon_low=own.get("epsilon_low"),
        epsilon_high=own.get("epsilon_high") or own.get("epsilon_low"),
        use_vllm="rollout_correction" in options,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode=options.get("rollout_correction"),
        vllm_importance_sampling_clip_min=options.get("truncated_importance_sampling_ratio_min"),
        vllm_importance_sampling_clip_max=options.get("truncated_importance_sampling_ratio"),
        _entropy_bonus_enabled="entropy_coef" in options,
        use_adaptive_entropy=False,
        aux_loss_enabled=False,
        current_gradient_accumulation_steps=steps,
        model=SimpleNamespace(training=True),
        accelerator=SimpleNamespace(**same, num_processes=1, sync_gradients=True, device=DEVICE),
        _metrics={"train": defaultdict(list)},
    )
    return trainer


def trl_inputs(case, inputs, items):
    names = dict(old_logps="old_per_token_logps", ref_logps="ref_per_token_logps", gen_logps="sampling_per_token_logps")
    batch = {names.get(name, name): each.to(case.hidden.dtype) for name, each in inputs.items()}
    prompts = dict(prompt_ids=case.ids[:, :1], prompt_mask=case.ids[:, :1] * 0 + 1, num_items_in_batch=items)
    return batch | prompts | dict(completion_ids=case.ids, completion_mask=case.mask.long())


def trl_loss(trainer, batch, logps, entropy):
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logps, entropy, None)
    return trainer._compute_loss(None, batch)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("variant", [*VARIANTS, dict(top_entropy_quantile=0.4, entropy_coef=0.1)], ids=str)
def test_policy_loss_equals_trl(kind, variant):
    case, options = make_case(torch.float64, shape=(6, 9), vocabulary=50), options_for(kind, variant)
    for given in (("ref", "gen"), ("ref", "gen", "old")):
        inputs, leaves = case.rollout(*given), case.leaves()
        logps, entropy, _ = dense.stats(case.logits(leaves), case.ids, case.mask)
        loss = trl_loss(bare_trainer(kind, options), trl_inputs(case, inputs, case.mask.sum().double()), logps, entropy)
        found = our_loss(case, kind, inputs, chunk_size=20, **options)
        for name, expected in results(loss, leaves, loss=loss).items():
            assert (found[name] - expected).norm() <= 1e-6 * expected.norm() + 1e-14, name


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_gradient_is_predicted_on_long_sequences(kind, variant):
    from fused_head.integrations.trl.grpo import expectation_of, in_float64

    case, options = make_case(shape=(4, 1500), width=8, vocabulary=12), options_for(kind, variant)
    # TRL counts a wholly masked row as a sequence.
    case.mask[3] = False
    own = dense.stats(case.logits(), case.ids, case.mask)[0].detach().float()
    for given, drift in ((("ref", "gen"), 0.03), (("ref", "gen", "old"), 0.03), (("ref", "gen"), 0.0)):
        inputs, leaves = case.rollout(*given), case.leaves()
        inputs |= {name: own.lerp(each, drift) for name, each in inputs.items() if name.endswith("logps")}
        # Without drift this is the first step of a run, where no sequence has an advantage.
        inputs["advantages"][1 if drift else ...] = 0
        trainer, warning = bare_trainer(kind, options, steps=3), WarnOnce("")
        batch = trl_inputs(case, inputs, 4.3 * case.mask.sum())
        expectation, gradients = expectation_of(trainer, batch, dict(chunk_size=1500), warning), []
        call = dict(hidden=leaves[0], head=leaves[1], token_ids=case.ids, mask=case.mask, temperature=1.0)
        for stats in (expectation.loss(**call, **expectation.arguments), token_stats(**call, chunk_size=1500)):
            gradients.append(results(trl_loss(trainer, in_float64(batch), stats.logps.double(), stats.entropy), leaves))
        found, expected = gradients
        assert not warning.warned
        assert all(relative_error(found[name], expected[name].double()) < 5e-6 for name in found)
