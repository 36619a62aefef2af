"""A program written for 0.3.0 gives the same numbers, and what it stored still opens."""

import pytest

from . import checks
from .checks import assert_same, opened, opened_loss
from .v0_3_0 import program

NUMBERS = checks.numbers_of(program)


@pytest.mark.parametrize("part", program.FLOAT64_PARTS + program.FLOAT32_PARTS, ids=lambda part: part.__name__)
def test_the_program_gives_its_numbers(part, monkeypatch):
    checks.check_part(program, part, monkeypatch)


@pytest.mark.parametrize("name", program.CALLS)
def test_a_stored_policy_loss(name):
    found = program.policy_numbers(opened_loss(program, name), **program.CALLS[name])
    assert_same(found, NUMBERS["policy_losses"][name])


@pytest.mark.parametrize("name", ["distillation", "liger_cross_entropy"])
def test_another_stored_loss(name):
    assert_same(getattr(program, name)(opened_loss(program, f"{name}_loss")), NUMBERS[name])


@pytest.mark.parametrize("name", ["head", "token_stats", "loss_output", "distillation_output"])
def test_a_stored_head_or_result(name):
    checks.check_head_or_result(program, name)


@pytest.mark.parametrize("name", NUMBERS["steps"])
def test_a_stored_step(name):
    assert_same(program.step_numbers(opened(program, name)), NUMBERS["steps"][name])


def test_the_files_open_in_a_process_that_has_imported_nothing():
    checks.check_files_open_in_a_new_process(program)
