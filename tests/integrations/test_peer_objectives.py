"""The objectives that come from verl and from TRL's asynchronous trainer, against their own code."""

from collections import defaultdict
from importlib import import_module, reload
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from bench.peers import bare_import
from fused_head import PolicyLoss

from .. import dense
from ..cases import make_case, our_loss, results

CASE = make_case(torch.float64, shape=(6, 9), vocabulary=50)


def assert_equal(kind, inputs, options, loss, leaves):
    found = our_loss(CASE, kind, inputs, chunk_size=20, **options)
    for name, expected in results(loss, leaves, loss=loss).items():
        assert (found[name] - expected).norm() <= 1e-6 * expected.norm(), name
    return PolicyLoss(kind, **options)(CASE.hidden, CASE.weight, CASE.ids, mask=CASE.mask, **inputs).metrics


@pytest.fixture(scope="module")
def algorithms():
    # Other tests leave `verl.utils` imported without its `__init__`, whose names the objectives need.
    reload(bare_import("verl.utils"))
    return import_module("verl.trainer.ppo.core_algos")


@pytest.mark.skipif(not (find_spec("verl") and find_spec("ray")), reason="needs verl and ray")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dppo_tv", {}),
        ("dppo_tv", dict(epsilon_low=0.02, epsilon_high=0.05, delta=1.2)),
        ("dppo_kl", {}),
        ("dppo_kl", dict(epsilon_low=0.002, epsilon_high=0.01, delta=1.2)),
        ("dro", dict(dro_beta=0.4)),
    ],
    ids=str,
)
def test_verl(algorithms, kind, options):
    omegaconf = import_module("omegaconf")
    config = dict(
        clip_ratio=0.2, clip_ratio_low=options.get("epsilon_low"), clip_ratio_high=options.get("epsilon_high")
    )
    config |= dict(clip_ratio_c=options["delta"]) if "delta" in options else {}
    config = omegaconf.OmegaConf.create(config | dict(policy_loss=options, global_batch_info={}))
    inputs, leaves = CASE.rollout("old") | dict(rollout_weights=1 + CASE.noise(2).abs()), CASE.leaves()
    old, advantages = inputs["old_logps"].clamp_(max=-1e-3).double(), inputs["advantages"][:, None].double()
    logps = dense.stats(CASE.logits(leaves), CASE.ids, CASE.mask)[0]
    loss, theirs = algorithms.get_policy_loss_fn(kind)(
        old, logps, advantages, CASE.mask, config=config, rollout_is_weights=inputs["rollout_weights"]
    )
    metrics = assert_equal(kind, inputs, options, loss, leaves)
    assert metrics["clip_ratio"].item() == pytest.approx(theirs.get("actor/pg_clipfrac", 0))
    assert metrics["clip_ratio"] > 0 or "delta" not in options


@pytest.mark.parametrize("bounds", [{}, dict(score_centering_min=0.8, score_centering_max=1.5)], ids=str)
def test_trl_s_score_centering(bounds):
    module = pytest.importorskip("trl.trainer.async_grpo_trainer")
    inputs, leaves, mask = CASE.rollout() | CASE.sampler(), CASE.leaves(), CASE.mask
    logps, entropy, _ = dense.stats(logits := CASE.logits(leaves), CASE.ids, mask)
    scored = dense.more_stats(logits, CASE.ids, mask, inputs["score_ids"], 1)[0]
    outputs = SimpleNamespace(log_probs=logps[mask], entropy=entropy[mask], score_log_probs=scored[mask][None])

    defaults, trainer = module.AsyncGRPOConfig, mock.MagicMock(aux_loss_enabled=False, epsilon_low=0, epsilon_high=0)
    trainer.args = SimpleNamespace(
        score_centering=defaults.score_centering,
        vllm_importance_sampling_clip_min=bounds.get("score_centering_min", defaults.vllm_importance_sampling_clip_min),
        vllm_importance_sampling_clip_max=bounds.get("score_centering_max", defaults.vllm_importance_sampling_clip_max),
    )
    same = dict.fromkeys(["gather", "reduce"], lambda value, **_: value)
    trainer.accelerator, trainer._metrics = SimpleNamespace(**same, num_processes=1), {"train": defaultdict(list)}
    segments = mask.nonzero()[:, 0]
    batch = defaultdict(
        lambda: torch.ones_like(segments),
        token_index=torch.arange(len(segments), device=mask.device),
        segment_id=segments,
        sampling_mask_counts=0 * segments,
        advantages=inputs["advantages"][segments].double(),
        old_log_probs=inputs["gen_logps"][mask].double(),
        sampler_log_probs=inputs["gen_score_logps"].masked_fill(inputs["score_ids"] < 0, -torch.inf)[mask].double(),
    )
    with mock.patch.object(module, "unpad_tree", lambda _: {}):
        loss = module.AsyncGRPOTrainer.compute_loss(trainer, lambda **_: outputs, batch, False, mask.sum().double())
    assert assert_equal("score_centering", inputs, bounds, loss, leaves)["clipped_ratio_fraction"] > 0
