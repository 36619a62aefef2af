"""The verl plug-in, against verl's own heads."""

import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec, module_from_spec
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

from bench.peers import bare_import
from fused_head.integrations import verl as plugin

from ..cases import DEVICE, dense_stats, make_case, probe_loss, relative_error, results
from .models import batch, dense_logps, gradient_error, gradients, tiny

pytestmark = pytest.mark.skipif(find_spec("verl") is None, reason="needs verl")
BOTH = ("logps", "entropy")


@pytest.fixture
def heads(monkeypatch):
    """Both of verl's modules. Whatever a test patches in them is put back."""
    plain, kernel = bare_import(plugin.TORCH_MODULE), bare_import(plugin.TRITON_MODULE)
    monkeypatch.setattr(plain.FusedLinearForPPO, "forward", plain.FusedLinearForPPO.forward)
    monkeypatch.setattr(kernel, "linear_cross_entropy", kernel.linear_cross_entropy)
    monkeypatch.setattr(plugin, "_options", {})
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
def test_the_torch_head(heads, shape):
    case, head = make_case(shape=shape).but(temperature=0.7), heads[0].FusedLinearForPPO()
    expected = run(head, case)
    plugin.enable()
    assert head.forward.__module__ == plugin.__name__
    torch.testing.assert_close(run(head, case), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_triton_head(heads, reduction):
    case = make_case(torch.bfloat16, width=128, vocabulary=2048).but(temperature=0.7)
    case = case.but(mask=case.mask | True)
    theirs = heads[1].linear_cross_entropy
    plugin.enable()
    found, exact = run(heads[1].linear_cross_entropy, case, reduction), dense_stats(case, torch.float64, BOTH)
    reduced = exact["logps"].flatten() if reduction == "none" else getattr(exact["logps"], reduction)()
    torch.testing.assert_close(found["logps"], reduced.float())
    # verl's kernel runs only on a GPU, and adds its reductions to memory that it has not cleared.
    for name, expected in run(theirs, case, reduction).items() if (DEVICE, reduction) == ("cuda", "none") else ():
        assert found[name].shape == expected.shape and relative_error(found[name], expected.double()) < 1e-2, name


def fused_forward(model, head):
    """verl's own replacement for the model's forward."""
    plugin.enable()
    forward = getattr(bare_import("verl.models.transformers.dense_common"), f"forward_with_{head}_backend")
    return forward(model, batch()["input_ids"], use_cache=False, return_dict=True).log_probs.view(3, -1)[:, :-1]


def adapted(**on_head):
    peft, model = pytest.importorskip("peft"), tiny()
    peft.get_peft_model(model, peft.LoraConfig(**dict(target_modules=["q_proj"]) | on_head))
    return model


@pytest.mark.parametrize("head", ["torch", "triton"])
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (partial(tiny, "gemma2"), "final_logit_softcapping=5"),
        (partial(tiny, "granite"), "logits_scaling=3"),
        (partial(tiny, "cohere"), "logit_scale=0.3"),
        (partial(tiny, "minicpm3"), "logits_scaling=2"),
        (partial(tiny, "inkling_text"), "unpadded_vocab_size=93"),
        (partial(tiny, "phi"), "the head's bias"),
        (partial(adapted, target_modules=["lm_head"]), "peft.tuners.lora"),
        (partial(adapted, trainable_token_indices={"lm_head": [5]}), "peft.tuners.trainable_tokens"),
    ],
)
def test_a_head_that_is_more_than_its_weight_is_refused(heads, head, model, cause):
    with pytest.raises(ValueError, match=f"leaves out .*{cause}.*use_fused_kernels=False"):
        fused_forward(model(), head)


@pytest.mark.parametrize(
    "model", [tiny, partial(tiny, "granite", logits_scaling=1.0), partial(adapted, modules_to_save=["lm_head"])]
)
def test_a_head_that_is_only_its_weight_gives_the_model_s_gradients(heads, model):
    model, ids = model(), batch()["input_ids"]
    exact = gradients(model, dense_logps(model, ids, input_ids=ids)[0].sum())
    assert gradient_error(gradients(model, fused_forward(model, "torch").sum()), exact) < 5e-6


def test_a_missing_hook_is_named_and_changes_nothing(heads, monkeypatch):
    monkeypatch.delattr(heads[1], "linear_cross_entropy")
    with pytest.raises(ImportError, match=r"linear_cross_entropy, but the installed verl \d.* does not provide it"):
        plugin.enable()
    assert heads[0].FusedLinearForPPO.forward.__module__ == plugin.TORCH_MODULE


def test_a_module_that_has_imported_the_triton_head_gets_ours(heads, monkeypatch):
    monkeypatch.setitem(sys.modules, "verl.caller", caller := ModuleType("verl.caller"))
    caller.linear_cross_entropy = heads[1].linear_cross_entropy
    plugin.enable()
    assert caller.linear_cross_entropy.__module__ == plugin.__name__


def test_a_tensor_parallel_caller_of_an_unknown_kind_is_refused():
    frame = SimpleNamespace(f_globals={"__name__": "verl.new"}, f_locals={"x": 1}, f_code=mock.Mock(co_name="head"))
    with pytest.raises(ImportError, match=r"config\.sequence_parallel in head"):
        plugin._sums_gradient_over_ranks(frame)


@pytest.mark.parametrize("given", [{"backend": "torch", "chunk_size": 5}, {}, None], ids=str)
def test_engine_options_reach_both_heads(heads, given, monkeypatch):
    monkeypatch.setenv(plugin.OPTIONS_VARIABLE, '{"chunk_size": 7}')
    monkeypatch.setattr(plugin, "token_stats", calls := mock.Mock(wraps=plugin.token_stats))
    plugin.enable(engine_options=given)
    for head in (heads[0].FusedLinearForPPO(), heads[1].linear_cross_entropy):
        run(head, make_case().but(temperature=0.7))
    expected = {"temperature": 0.7} | ({"chunk_size": 7} if given is None else given)
    assert [call.kwargs for call in calls.call_args_list] == [expected, expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("backend=torch", "is not JSON"),
        ('"torch"', "pass a dict"),
        ('{"back_end": "torch"}', "no option 'back_end'; it takes .*backend"),
        ('{"temperature": 0.7}', "belongs to the framework"),
        ('{"chunk_size": 0}', "chunk_size must be a whole number"),
    ],
)
def test_bad_engine_options_change_nothing_and_stop_a_worker(heads, text, message, monkeypatch):
    monkeypatch.setenv(plugin.OPTIONS_VARIABLE, text)
    with pytest.raises(ValueError, match=f"{plugin.OPTIONS_VARIABLE}.*{message}"):
        plugin.enable()
    monkeypatch.setenv("FUSED_HEAD_VERL", "1")
    with pytest.raises(SystemExit, match=message):
        plugin.__spec__.loader.exec_module(module_from_spec(plugin.__spec__))
    assert heads[0].FusedLinearForPPO.forward.__module__ == plugin.TORCH_MODULE


@pytest.mark.skipif(find_spec("ray") is None, reason="importing verl needs ray")
@pytest.mark.parametrize(("switch", "owner"), [("", plugin.TORCH_MODULE), ("1", plugin.__name__)], ids=["off", "on"])
def test_verl_loads_the_plug_in_only_on_request(switch, owner):
    code = f"from {plugin.TORCH_MODULE} import FusedLinearForPPO as head; print(head.forward.__module__)"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"FUSED_HEAD_VERL": switch}, text=True
    )
    assert output.split()[-1] == owner
