import os
import sys
from collections import defaultdict
from functools import cache, wraps
from importlib.util import find_spec
from itertools import combinations

import numpy
import pytest
import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from fused_head.engine import devices, problem

# The first matmul's tiles: this card's for a wide head and for a narrow one, and that of cards before Hopper.
TILES = {
    "wide": lambda device, dtype: devices.tiling_on(device, dtype, 4096),
    "narrow": lambda device, dtype: devices.tiling_on(device, dtype, 64),
    "sm_80": lambda _, dtype: devices.tiling_for((8, 0), dtype, 4096),
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="without a GPU, also run the tests that are marked slow")


def pytest_configure():
    poison_buffers()
    mend_interpreter()


def poison_buffers():
    """The package's uninitialised tensors start as NaN or as rubbish, so that reading one too early fails a test."""

    def poisoning(allocate):
        @wraps(allocate)
        def poisoned(*args, **kwargs):
            buffer = allocate(*args, **kwargs)
            if torch.compiler.is_compiling() or not sys._getframe(1).f_globals["__name__"].startswith("fused_head"):
                return buffer
            return buffer.fill_(torch.nan if buffer.is_floating_point() else 101)

        return poisoned

    for owner, names in {torch: "empty empty_like empty_strided", torch.Tensor: "new_empty new_empty_strided"}.items():
        for name in names.split():
            setattr(owner, name, poisoning(getattr(owner, name)))


def mend_interpreter():
    if torch.cuda.is_available() or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    # A GPU's maximum and minimum skip a NaN. Those of Triton 3.6's interpreter return it.
    builder = interpreter.InterpreterBuilder
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, numpy.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, numpy.fmin)

    # It patches `triton.language` anew at each call inside a kernel, which takes 40% of its time.
    patch, launch = cache(interpreter._patch_lang), interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        # A launch undoes its patches when it ends.
        patch.cache_clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch, launch_afresh


def pytest_collection_modifyitems(items):
    """Of a grid with three axes or more, enough cases run to meet every pair of values. The others are slow."""
    grids = defaultdict(dict)
    for item in items:
        axes = item.callspec._idlist if hasattr(item, "callspec") else ()
        if len(axes) > 2 and not item.get_closest_marker("slow"):
            grids[item.parent, item.originalname][item] = set(combinations(enumerate(axes), 2))
    for pairs_of in grids.values():
        unmet = set().union(*pairs_of.values())
        while unmet:
            unmet -= pairs_of.pop(max(pairs_of, key=lambda item: len(pairs_of[item] & unmet)))
        for item in pairs_of:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not (torch.cuda.is_available() or item.config.getoption("--slow")):
        pytest.skip("needs --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_generate_tests(metafunc):
    """A test that takes `backend` runs on torch and on the wide tile. Under `every_tile` it runs on the others too,
    and on the CPU also as the torch back end does on a GPU."""
    if "backend" in metafunc.fixturenames:
        every = metafunc.definition.get_closest_marker("every_tile")
        marks = [pytest.mark.slow] if every and every.kwargs.get("slow") else []
        others = [pytest.param(f"triton {tile}", marks=marks) for tile in TILES if every and tile != "wide"]
        torch_too = ["torch", "torch 16-bit"] if every and not torch.cuda.is_available() else ["torch"]
        torch_too = [] if metafunc.definition.get_closest_marker("triton_only") else torch_too
        wide_marks = [pytest.mark.slow] if metafunc.definition.get_closest_marker("slow_on_triton") else []
        wide = pytest.param("triton wide", marks=wide_marks)
        metafunc.parametrize("backend", [*torch_too, wide, *others], indirect=True)


@pytest.fixture
def backend(request, monkeypatch):
    name, _, tile = request.param.partition(" ")
    if tile == "16-bit":
        monkeypatch.setattr(problem, "has_16_bit_matmul", lambda _, dtype: dtype.itemsize == 2)
    elif tile:
        pytest.importorskip("triton")
        monkeypatch.setattr(problem, "tiling_on", lambda device, dtype, _: TILES[tile](device, dtype))
    return name
