"""The verl plug-in, against verl's own heads and against its engine on full logits."""

import os
import subprocess
import sys
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fused_head.integrations import verl as plugin

from ..cases import DEVICE, dense_stats, make_case, probe_loss, relative_error, results
from .models import gradient_error, gradients, tiny

pytestmark = pytest.mark.skipif(find_spec("verl") is None, reason="needs verl")
if find_spec("verl") is not None:
    # Before another test imports a part of verl without the packages around it.
    import_module("verl")
BOTH = ("logps", "entropy")
MODES = ["vanilla", "dppo_tv", "dppo_kl", "sapo", "gpg", "dro", "cispo", "gspo", "geo_mean"]


@pytest.fixture
def heads(monkeypatch):
    """Both of verl's modules. Whatever a test patches in them is put back."""
    plain, kernel = import_module(plugin.TORCH_MODULE), import_module(plugin.TRITON_MODULE)
    monkeypatch.setattr(plain.FusedLinearForPPO, "forward", plain.FusedLinearForPPO.forward)
    monkeypatch.setattr(kernel, "linear_cross_entropy", kernel.linear_cross_entropy)
    yield plain, kernel
    plugin.ENGINE_OPTIONS.clear()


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


@pytest.fixture
def runs(heads, monkeypatch):
    pytest.importorskip("peft")
    runs = import_module("tests.integrations.verl_runs")
    plugin.enable(engine_options={"chunk_size": runs.CHUNK})
    monkeypatch.setattr(plugin.scoring.WARNING, "warned", False)
    return runs


def model_of(family="llama", **lora):
    model = tiny(family, vocab_size=104)
    with torch.no_grad():
        model.lm_head.weight /= 4
    if not lora:
        return model
    peft = import_module("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=16, init_lora_weights=False, **lora))


def check(runs, loss, matmuls, model=None, rows=None, **settings):
    """Our outputs, metrics and gradients in float32 are about as near to stock verl's in float64 as its own are."""
    model, rows = model or model_of(), rows or runs.rollouts()
    settings, live = {"calculate_entropy": True} | settings, runs.scored(rows)

    def run(engine):
        value, outputs, metrics = runs.forward_step(engine, runs.batch_of(rows, **settings), loss)
        found = {name: values[live].double() for name, values in outputs.items()}
        metrics = [getattr(metrics[name], "values", [metrics[name]])[0] for name in sorted(metrics)]
        found["metrics"] = torch.tensor([value.item(), *metrics], dtype=torch.float64)
        return found, loss and gradients(engine.module, value)

    exact, stock = (run(runs.bare_engine(deepcopy(model).to(dtype), False)) for dtype in (torch.float64, torch.float32))
    engine = runs.bare_engine(model, True)
    # The first call checks the head with a few products of its own.
    runs.forward_step(engine, runs.batch_of(runs.rollouts()), None)
    with runs.HeadMatmuls() as counted:
        ours = run(engine)
    assert counted.tokens == matmuls * live.sum() and ours[0].keys() == exact[0].keys()
    for name, expected in exact[0].items():
        bound = 4 * max((stock[0][name] - expected).norm(), 2**-24 * expected.norm())
        assert (ours[0][name] - expected).norm() <= bound, name
    if loss:
        assert gradient_error(ours[1], exact[1]) < 4 * gradient_error(stock[1], exact[1]) < 1e-4


@pytest.mark.parametrize("form", ["nested", "padded"])
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "in rows"])
@pytest.mark.parametrize("training", [True, False], ids=["training", "scoring"])
def test_prompts_and_tools_cost_no_matmul(runs, form, packed, training):
    settings = dict(form=form, use_remove_padding=packed, calculate_sum_pi_squared=True)
    rows = runs.rollouts(temperatures=True)
    check(runs, runs.loss_of() if training else None, 3 if training else 1, rows=rows, **settings)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in MODES),
        ("vanilla", dict(loss_agg_mode="seq-mean-token-mean", kl_loss_type="k3+")),
        ("vanilla", dict(loss_agg_mode="seq-mean-token-sum-norm", entropy_coeff=0)),
        ("vanilla", dict(clip_ratio_low=-0.1, clip_ratio_high=5.0, clip_ratio_c=1.5, kl_loss_type="abs")),
    ],
    ids=str,
)
def test_verl_s_losses_take_three_matmuls(runs, mode, options):
    check(runs, runs.loss_of(mode, **options), 3)


@pytest.mark.parametrize("mode", ["sapo", "geo_mean", "gspo"])
@pytest.mark.parametrize("aggregation", ["token-sum", "seq-mean-token-sum", "seq-mean-token-sum-norm"])
def test_the_policy_loss_and_the_penalties_keep_their_own_weights(runs, mode, aggregation):
    check(runs, runs.loss_of(mode, loss_agg_mode=aggregation), 3)


@pytest.mark.parametrize("mode", MODES)
def test_zero_advantages_and_tokens_that_only_loss_mask_marks(runs, mode):
    rows = runs.rollouts()
    for row in rows:
        row["loss_mask"] = torch.ones_like(row["loss_mask"])
        row["advantages"][-1] = 0
        del row["rollout_is_weights"]
    matmuls = runs.HeadMatmuls()
    engine = runs.bare_engine(model_of(), True)
    runs.forward_step(engine, runs.batch_of(rows), None)
    with matmuls:
        runs.forward_step(engine, runs.batch_of(rows, calculate_entropy=True), runs.loss_of(mode))[0].backward()
    assert matmuls.tokens == 3 * sum(len(row["loss_mask"]) for row in rows)


@pytest.mark.parametrize("rounding", [0, 2e-7, 1e-4])
def test_a_first_step_without_advantages_is_predicted(runs, rounding):
    rows, engine = runs.rollouts(), runs.bare_engine(model_of(), True)
    logps = runs.forward_step(engine, runs.batch_of(rows), None)[1]["log_probs"]
    for row, own in zip(rows, logps.split([len(row["input_ids"]) for row in rows]), strict=True):
        own = own[len(row["prompts"]) - 1 : -1]
        row.update(advantages=0 * own, old_log_probs=own, ref_log_prob=own * (1 + rounding))
    with runs.HeadMatmuls() as matmuls:
        loss, outputs, _ = runs.forward_step(engine, runs.batch_of(rows), runs.loss_of())
        loss.backward()
    assert matmuls.tokens <= 3 * runs.scored(rows).sum()
    assert loss.dtype == outputs["log_probs"].dtype == torch.float32


class NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero"), func
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("mode", MODES)
def test_verl_s_loss_runs_once_and_its_prediction_never_waits_for_the_device(runs, mode, monkeypatch):
    token_losses, chunks = plugin.losses.Loss.token_losses, []

    def without_waiting(loss, tokens):
        chunks.append(len(tokens.logps))
        with NoWaiting():
            return token_losses(loss, tokens)

    monkeypatch.setattr(plugin.losses.Loss, "token_losses", without_waiting)
    verl_losses = import_module("verl.workers.utils.losses")
    monkeypatch.setattr(verl_losses, "kl_penalty", calls := mock.Mock(wraps=verl_losses.kl_penalty))
    data = runs.batch_of(runs.rollouts(), calculate_entropy=True)
    runs.forward_step(runs.bare_engine(model_of(), True), data, runs.loss_of(mode))
    assert len(chunks) > 1 and calls.call_count == 1


@pytest.mark.parametrize("mode", ["vanilla", "gspo"])
def test_the_first_matmul_does_not_wait_for_what_only_the_loss_reads(runs, mode, monkeypatch):
    engine, packed, before = runs.bare_engine(model_of(), True), plugin.scoring.MicroBatch._packed, []
    runs.forward_step(engine, runs.batch_of(runs.rollouts()), None)

    def watched(micro_batch, name):
        before.extend([] if matmuls.tokens else [name])
        return packed(micro_batch, name)

    monkeypatch.setattr(plugin.scoring.MicroBatch, "_packed", watched)
    with runs.HeadMatmuls() as matmuls:
        runs.forward_step(engine, runs.batch_of(runs.rollouts()), runs.loss_of(mode))
    assert before == ["loss_mask", "response_mask"]


def test_sft(runs):
    check(runs, partial(import_module("verl.workers.utils.losses").sft_loss, config=None), 3, form="sft")


@pytest.mark.parametrize(
    ("options", "only"),
    [
        (dict(loss_mode="forward_kl_topk", use_policy_gradient=False), False),
        (dict(loss_mode="forward_kl_topk", use_policy_gradient=False, use_task_rewards=False), True),
        (dict(loss_mode="forward_kl_topk", use_policy_gradient=True), False),
        (dict(loss_mode="k1", use_policy_gradient=True), False),
        (dict(loss_mode="k3", use_policy_gradient=False), False),
        (dict(loss_mode="k2", use_policy_gradient=True, use_task_rewards=False), False),
        (dict(loss_mode="k2", use_policy_gradient=False, distillation_loss_coef=0.3, loss_max_clamp=None), False),
    ],
    ids=str,
)
def test_distillation(runs, options, only):
    top_k = options["loss_mode"] == "forward_kl_topk"
    rows = runs.rollouts(teacher=runs.TOP_K if top_k else 1, temperatures=True)
    # verl's policy gradient fails on nested rollout_is_weights.
    form = "padded" if options["use_policy_gradient"] else "nested"
    settings = dict(form=form, distillation_use_topk=top_k, distillation_only=only)
    check(runs, runs.loss_of(distillation=options), 3, rows=rows, **settings)


@pytest.mark.parametrize(
    "model",
    [
        *(partial(model_of, family) for family in ("gemma2", "granite", "cohere", "minicpm3", "phi")),
        partial(model_of, "gemma2", target_modules=["q_proj", "lm_head"]),
    ],
    ids=["soft cap", "divisor", "scale", "scaled hidden states", "bias", "LoRA"],
)
def test_the_whole_head_is_honoured(runs, model):
    check(runs, runs.loss_of(), 3, model())


@pytest.mark.parametrize("own", [False, True], ids=["kl_cov", "own"])
def test_a_loss_that_is_not_predicted_runs_once_and_warns(runs, own):
    loss = mock.Mock(wraps=runs.loss_of()) if own else runs.loss_of("kl_cov")
    with pytest.warns(UserWarning, match="fused_head is recomputing"):
        check(runs, loss, 4)
    assert not own or loss.call_count == 3


@pytest.mark.filterwarnings("ignore:fused_head")
@pytest.mark.parametrize("marked", [False, True])
def test_a_loss_on_prompt_tokens_must_mark_them(runs, marked):
    def loss(model_output, **_):
        return model_output["log_probs"].values()[0], {}

    rows = [row | {"loss_mask": torch.ones_like(row["input_ids"])} if marked else row for row in runs.rollouts()]
    value = runs.forward_step(runs.bare_engine(model_of(), True), runs.batch_of(rows), loss)[0]
    with nullcontext() if marked else pytest.raises(RuntimeError, match="log_probs at tokens outside loss_mask"):
        value.backward()
    assert (value != 0) == marked


def test_a_top_k_loss_of_the_user_s_own_is_refused(runs):
    data = runs.batch_of(runs.rollouts(teacher=runs.TOP_K), distillation_use_topk=True)
    with pytest.raises(ValueError, match="distillation_use_topk hands the logits"):
        runs.forward_step(runs.bare_engine(model_of(), True), data, None)


def test_an_engine_that_was_built_too_early_is_refused(runs):
    engine = runs.bare_engine(model_of(), False)
    engine.model_config.use_fused_kernels = True
    with pytest.raises(RuntimeError, match=r"built before fused_head's enable\(\)"):
        runs.forward_step(engine, runs.batch_of(runs.rollouts()), None)


def test_an_engine_that_has_moved_is_named(heads, monkeypatch):
    monkeypatch.setattr(plugin, "PATCHES", {"verl.workers.engine.moved": None})
    with pytest.raises(ImportError, match=r"verl\.workers\.engine\.moved, but the installed verl"):
        plugin.enable()


def test_a_missing_hook_is_named_and_changes_nothing(heads, monkeypatch):
    monkeypatch.delattr(heads[1], "linear_cross_entropy")
    with pytest.raises(ImportError, match=r"linear_cross_entropy, but the installed verl \d.* does not provide it"):
        plugin.enable()
    assert heads[0].FusedLinearForPPO.forward.__module__ == plugin.TORCH_MODULE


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
        ('{"back_end": "torch"}', "no option 'back_end'; .*backend"),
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


@pytest.mark.parametrize(("switch", "owner"), [("", plugin.TORCH_MODULE), ("1", plugin.__name__)], ids=["off", "on"])
def test_verl_loads_the_plug_in_only_on_request(switch, owner):
    code = f"from {plugin.TORCH_MODULE} import FusedLinearForPPO as head; print(head.forward.__module__)"
    # An engine that was imported with the plug-in would fix its device before the user could.
    code += "; import sys; assert 'verl.workers.engine' not in sys.modules"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"FUSED_HEAD_VERL": switch}, text=True
    )
    assert output.split()[-1] == owner
