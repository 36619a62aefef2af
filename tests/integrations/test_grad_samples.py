"""`grad_samples` reaches the engine through every adapter's `engine_options`. A warning would fail these tests."""

from functools import partial

import pytest

from fused_head.integrations import verl
from fused_head.integrations.liger import LigerFusedLinearGRPOLoss

from ..cases import GRADIENTS, make_case
from . import test_liger, test_verl
from .models import gradient_error, tiny
from .test_verl import heads  # noqa: F401
from .trl_runs import PAIRS, TEXTS, GRPOTrainer, accelerate_trainer, rollouts, train, trl

# More than any vocabulary here, and far fewer.
ALL, FEW = 128, 4


def check(gradients_under, exact):
    """`gradients_under` takes engine options."""
    whole, sampled = (gradients_under({"grad_samples": count, "chunk_size": 8}) for count in (ALL, FEW))
    assert gradient_error(whole, exact) < 1e-5
    assert 1e-3 < gradient_error(sampled, exact) < 1


def only_gradients(found):
    return {name: each for name, each in found.items() if name in GRADIENTS}


def test_our_grpo_trainer(tmp_path):
    # One step, since the draws move the generator that later rollouts come from.
    run = partial(train, config=trl.GRPOConfig, max_steps=1, **rollouts(tiny(), tmp_path, entropy_coef=0.05))
    check(lambda options: run(partial(GRPOTrainer, engine_options=options))[0][0], run(trl.GRPOTrainer)[0][0])


@pytest.mark.parametrize(("name", "data"), [("SFT", TEXTS), ("DPO", PAIRS)], ids=["SFT", "DPO"])
def test_accelerate_trainer(tmp_path, name, data):
    def run(**after):
        keywords = dict(ref_model=tiny(seed=1)) if name == "DPO" else {}
        kinds = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
        return train(*kinds, tiny(), tmp_path, data, keywords, max_steps=1, **after)[0][0]

    check(lambda options: run(after=partial(accelerate_trainer, engine_options=options)), run())


def test_liger_s_grpo_loss():
    def run(kind, **options):
        return only_gradients(test_liger.run(kind, options, test_liger.VARIANTS["ref_input"][1]))

    check(lambda options: run(LigerFusedLinearGRPOLoss, engine_options=options), run(test_liger.Theirs))


@test_verl.pytestmark
@pytest.mark.parametrize("name", ["FusedLinearForPPO", "linear_cross_entropy"])
def test_verl_s_heads(heads, name):  # noqa: F811
    case = make_case(vocabulary=70).but(temperature=0.7)

    def run(options):
        verl.enable(engine_options=options)
        head = heads[0].FusedLinearForPPO() if name == "FusedLinearForPPO" else heads[1].linear_cross_entropy
        return only_gradients(test_verl.run(head, case))

    check(run, only_gradients(test_verl.run(heads[0].FusedLinearForPPO(), case)))
