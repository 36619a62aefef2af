"""A program written for 0.4.0 gives the same numbers, and what it stored still opens."""

import pytest

from . import checks
from .checks import assert_same, opened, opened_loss
from .v0_4_0 import program

NUMBERS = checks.numbers_of(program)


@pytest.mark.filterwarnings("ignore:fused_head formed")
@pytest.mark.parametrize("part", program.FLOAT64_PARTS + program.FLOAT32_PARTS, ids=lambda part: part.__name__)
def test_the_program_gives_its_numbers(part, monkeypatch):
    checks.check_part(program, part, monkeypatch)


def test_the_stored_losses_and_step():
    assert_same(program.policy_loss(opened_loss(program, "policy_loss")), NUMBERS["policy_loss"])
    assert_same(program.draft_numbers(opened_loss(program, "draft_loss")), NUMBERS["draft_losses"]["stored"])
    assert_same(program.step(opened(program, "step")), NUMBERS["step"])


@pytest.mark.parametrize("name", ["head", "token_stats", "loss_output", "distillation_output"])
def test_a_stored_head_or_result(name):
    checks.check_head_or_result(program, name)


def test_the_files_open_in_a_process_that_has_imported_nothing():
    checks.check_files_open_in_a_new_process(program)
