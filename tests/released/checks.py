"""What is asked of each release's program and stored files."""

import json
import subprocess
import sys
from dataclasses import fields

import pytest
import torch


def numbers_of(program):
    return json.loads((program.FOLDER / "numbers.json").read_text())


def opened(program, name):
    return torch.load(program.FOLDER / f"{name}.pt", weights_only=False)


def assert_same(found, expected, dtype=torch.float64):
    """To a thousand roundings, since each number is a sum whose order may change."""
    tolerance = 1000 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def check_part(program, part, monkeypatch):
    if part.__name__ == "trl_trainers":
        pytest.importorskip("trl")
        pytest.importorskip("datasets")
    if part.__name__ == "verl":
        pytest.importorskip("verl")
        from verl.utils.experimental.torch_functional import FusedLinearForPPO
        from verl.utils.kernel import linear_cross_entropy as kernel

        # So that they are put back.
        monkeypatch.setattr(FusedLinearForPPO, "forward", FusedLinearForPPO.forward)
        monkeypatch.setattr(kernel, "linear_cross_entropy", kernel.linear_cross_entropy)
    torch.compiler.reset()
    dtype = torch.float32 if part in program.FLOAT32_PARTS else torch.float64
    assert_same(part(), numbers_of(program)[part.__name__], dtype)


def opened_loss(program, name):
    loss_fn, new = opened(program, name), program.stored()[name]
    assert (type(loss_fn), repr(loss_fn), loss_fn.training) == (type(new), repr(new), new.training)
    return loss_fn


def check_head_or_result(program, name):
    new = program.stored()[name]
    with torch.serialization.safe_globals([type(new)]):
        found = torch.load(program.FOLDER / f"{name}.pt", weights_only=True)
    assert type(found) is type(new)
    values = [{field.name: getattr(one, field.name) for field in fields(one)} for one in (found, new)]
    assert_same(*({key: each for key, each in one.items() if each is not None} for one in values))


def check_files_open_in_a_new_process(program):
    code = "import sys, torch; print(*(type(torch.load(each, weights_only=False)).__name__ for each in sys.argv[1:]))"
    files, stored = sorted(program.FOLDER.glob("*.pt"), reverse=True), program.stored()
    found = subprocess.check_output([sys.executable, "-c", code, *files], text=True).split()
    assert found == [type(stored[each.stem]).__name__ for each in files] and len(files) == len(stored)
