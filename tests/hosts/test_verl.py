"""The verl plug-in, against verl's own heads."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from bench.peers import bare_import
from fused_head.integrations import verl as plugin

from ..cases import DEVICE, dense_stats, make_case, probe_loss, relative_error, results

pytestmark = pytest.mark.skipif(find_spec("verl") is None, reason="needs verl")
BOTH = ("logps", "entropy")


@pytest.fixture
def seams(monkeypatch):
    """Both of verl's modules. Whatever a test patches in them is put back."""
    plain, kernel = bare_import(plugin.TORCH_SEAM), bare_import(plugin.TRITON_SEAM)
    monkeypatch.setattr(plain.FusedLinearForPPO, "forward", plain.FusedLinearForPPO.forward)
    monkeypatch.setattr(kernel, "linear_cross_entropy", kernel.linear_cross_entropy)
    return plain, kernel


def run(head, case, *arguments):
    hidden, weight, _ = leaves = case.leaves()
    logps, entropy = head(hidden, weight, case.ids, case.temperature, *arguments)
    stats = dict(
        logps=logps.expand(case.ids.shape) if logps.dim() == 0 else logps.view_as(case.ids),
        entropy=entropy.view_as(case.ids),
    )
    return results(probe_loss(case, BOTH, stats), leaves, logps=logps, entropy=entropy)


@pytest.mark.parametrize("shape", [(3, 7), (21,)], ids=str)
def test_the_torch_head(seams, shape):
    case, head = make_case(shape=shape).but(temperature=0.7), seams[0].FusedLinearForPPO()
    expected = run(head, case)
    plugin.enable()
    assert head.forward.__module__ == plugin.__name__
    torch.testing.assert_close(run(head, case), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_triton_head(seams, reduction):
    case = make_case(torch.bfloat16, width=128, vocabulary=2048).but(temperature=0.7)
    case = case.but(mask=case.mask | True)
    theirs = seams[1].linear_cross_entropy
    plugin.enable()
    found, exact = run(seams[1].linear_cross_entropy, case, reduction), dense_stats(case, torch.float64, BOTH)
    reduced = exact["logps"].flatten() if reduction == "none" else getattr(exact["logps"], reduction)()
    torch.testing.assert_close(found["logps"], reduced.float())
    # verl's kernel runs only on a GPU, and adds its reductions to memory that it has not cleared.
    for name, expected in run(theirs, case, reduction).items() if (DEVICE, reduction) == ("cuda", "none") else ():
        assert found[name].shape == expected.shape and relative_error(found[name], expected.double()) < 1e-2, name


def test_a_missing_seam_names_the_range_and_changes_nothing(seams, monkeypatch):
    monkeypatch.delattr(seams[1], "linear_cross_entropy")
    with pytest.raises(ImportError, match=r"verl>=0\.9\.1,<0\.10"):
        plugin.enable()
    assert seams[0].FusedLinearForPPO.forward.__module__ == plugin.TORCH_SEAM


@pytest.mark.skipif(find_spec("ray") is None, reason="importing verl needs ray")
@pytest.mark.parametrize(("switch", "owner"), [("", plugin.TORCH_SEAM), ("1", plugin.__name__)], ids=["off", "on"])
def test_verl_loads_the_plug_in_only_on_request(switch, owner):
    code = f"from {plugin.TORCH_SEAM} import FusedLinearForPPO as head; print(head.forward.__module__)"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"FUSED_HEAD_VERL": switch}, text=True
    )
    assert output.split()[-1] == owner
