"""A program written for 0.1.0 gives the same numbers, and what it stored still opens."""

import json
import subprocess
import sys

import pytest
import torch

from fused_head import Head, LogicalStep, PolicyLoss

from .v0_1_0 import program

NUMBERS = json.loads((program.FOLDER / "numbers.json").read_text())


def opened(name):
    return torch.load(program.FOLDER / f"{name}.pt", weights_only=False)


def assert_same(found, expected, dtype=torch.float64):
    """To a thousand roundings, since each number is a sum whose order may change."""
    tolerance = 1000 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("part", program.FLOAT64_PARTS + program.FLOAT32_PARTS, ids=lambda part: part.__name__)
def test_the_program_gives_its_numbers(part, monkeypatch):
    if part is program.trl_trainers:
        pytest.importorskip("trl")
        pytest.importorskip("datasets")
    if part is program.verl:
        pytest.importorskip("verl")
        from verl.utils.experimental.torch_functional import FusedLinearForPPO
        from verl.utils.kernel import linear_cross_entropy as kernel

        # So that they are put back.
        monkeypatch.setattr(FusedLinearForPPO, "forward", FusedLinearForPPO.forward)
        monkeypatch.setattr(kernel, "linear_cross_entropy", kernel.linear_cross_entropy)
    assert_same(part(), NUMBERS[part.__name__], torch.float32 if part in program.FLOAT32_PARTS else torch.float64)


@pytest.mark.parametrize("name", ["policy_loss", "function_loss", "own_loss"])
def test_a_stored_loss(name):
    loss_fn, new = opened(name), program.stored()[name]
    assert (type(loss_fn), repr(loss_fn), loss_fn.training) == (PolicyLoss, repr(new), new.training)
    assert_same(program.loss_numbers(loss_fn), NUMBERS["losses"][name])


def test_the_stored_liger_loss():
    assert_same(program.liger(opened("liger_loss")), NUMBERS["liger"])


@pytest.mark.parametrize("name", ["head", "token_stats", "loss_output"])
def test_a_stored_head_or_result(name):
    new = program.stored()[name]
    with torch.serialization.safe_globals([type(new)]):
        found = torch.load(program.FOLDER / f"{name}.pt", weights_only=True)
    assert type(found) is type(new)
    assert_same(*({key: each for key, each in vars(one).items() if each is not None} for one in (found, new)))


def test_the_stored_step():
    step, new = opened("step"), program.stored()["step"]
    assert (type(step), step.num_tokens, step.num_sequences) == (LogicalStep, 25, 6)
    for kind in ("grpo", "bnpo"):
        assert_same(*(program.loss_numbers(PolicyLoss(kind), step=each) for each in (step, new)))
    out = PolicyLoss()(program.HIDDEN, Head(program.WEIGHT), program.IDS, **program.ROLLOUT, step=step)
    assert step.scaled_loss(out, micro_batches=True) == 2 * out.loss


def test_the_files_open_in_a_process_that_has_imported_nothing():
    code = "import sys, torch; print(*(type(torch.load(each, weights_only=False)).__name__ for each in sys.argv[1:]))"
    files = sorted(program.FOLDER.glob("*.pt"), reverse=True)
    found = subprocess.check_output([sys.executable, "-c", code, *files], text=True).split()
    assert found == [type(program.stored()[each.stem]).__name__ for each in files]
