"""The head and verl's own PPO loss, forward and backward, on one packed micro-batch.

With `--against`, the plug-in of an earlier release, from 0.3.0 on, takes turns with this one.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from statistics import median
from unittest import mock

import pytest
import torch

import fused_head
from fused_head.profile.peak import with_peak

from . import earlier, measure
from .test_steps import OUR_BOUNDS, PEER_BOUNDS, floor_for
from .workloads import DEVICE, Workload, data_for

ROUNDS = 21 if DEVICE == "cuda" else 1
OURS, LOSS_ALONE = "the plug-in", "verl's loss alone"


@pytest.fixture(scope="module")
def verl():
    # verl imports these, and its losses do not use them.
    for name in ("ray", "datasets"):
        if find_spec(name) is None:
            sys.modules[name] = mock.MagicMock(__spec__=ModuleSpec(name, None))
    verl = pytest.importorskip("verl")
    for name in ("workers.utils.losses", "utils.kernel.linear_cross_entropy", "utils.experimental.torch_functional"):
        import_module(f"verl.{name}")
    return verl


def nested(rows):
    """As verl's micro-batches are made, from a list."""
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def micro_batch(verl, data, prompt, logps):
    """`logps` are the responses'. The old ones are near them."""
    input_ids = data.ids.flatten().roll(1).view_as(data.ids)
    noise = torch.randn(logps.shape, generator=torch.Generator(DEVICE).manual_seed(1), device=DEVICE)
    mask = torch.ones_like(logps, dtype=torch.long)
    fields = dict(input_ids=input_ids, prompts=input_ids[:, :prompt], responses=input_ids[:, prompt:])
    fields |= dict(response_mask=mask, loss_mask=mask, advantages=data.advantages[:, None] * mask)
    fields["old_log_probs"] = logps.float() + 0.05 * noise
    settings = dict(temperature=1.0, dp_size=1, batch_num_tokens=mask.numel(), global_batch_size=len(mask))
    return verl.utils.tensordict_utils.get_tensordict({name: nested(rows) for name, rows in fields.items()}, settings)


def response_logps(hidden, weight, data, responses):
    """In float64, a sequence at a time."""
    for rows, ids in zip(hidden[:, responses], data.ids[:, responses], strict=True):
        yield (rows @ weight.T).log_softmax(1).gather(1, ids[:, None])[:, 0]


def all_token_heads(verl):
    """What scores every packed token, by name."""
    if DEVICE == "cuda":
        kernel = verl.utils.kernel.linear_cross_entropy.linear_cross_entropy
        heads = {"verl's kernel": lambda *arguments: kernel(*arguments, 1.0, "none")[0]}
    else:
        torch_head = verl.utils.experimental.torch_functional.FusedLinearForPPO()
        heads = {"verl's torch head": lambda *arguments: torch_head(*arguments)[0]}
    return heads


@pytest.mark.parametrize("share", [0.6, 0.0], ids=["60% prompts", "one-token prompts"])
def test_verl(verl, new_record, share, request):
    data = data_for(Workload())
    prompt = max(round(share * data.ids.shape[1]), 1)
    responses = slice(prompt - 1, -1)
    actor = verl.workers.config.ActorConfig(strategy="fsdp2", rollout_n=1, ppo_micro_batch_size_per_gpu=1)
    loss_function = partial(verl.workers.utils.losses.ppo_loss, config=actor)

    exact_hidden, exact_weight = (tensor.double().requires_grad_() for tensor in (data.hidden, data.weight))
    with torch.no_grad():
        exact_logps = torch.stack(list(response_logps(exact_hidden, exact_weight, data, responses)))
    batch = micro_batch(verl, data, prompt, exact_logps)

    def backward(logps, loss_function=loss_function):
        output = {"log_probs": torch.nested.nested_tensor_from_jagged(logps, batch["input_ids"].offsets())}
        loss_function(model_output=output, data=batch)[0].backward()

    packed = torch.nn.functional.pad(exact_logps, (prompt - 1, 1)).requires_grad_()
    backward(packed.flatten())
    sequences = response_logps(exact_hidden, exact_weight, data, responses)
    for logps, gradient in zip(sequences, packed.grad[:, responses], strict=True):
        logps.backward(gradient)
    exact = exact_logps, exact_hidden.grad.flatten(0, 1), exact_weight.grad

    hidden, weight = (tensor.detach().requires_grad_() for tensor in (data.hidden.flatten(0, 1), data.weight))

    def plug_in(package):
        tokens = import_module(f"{package.__name__}.integrations.verl.scoring").MicroBatch(batch, loss_function)
        logps = tokens.score(hidden[None], package.Head(weight), tokens.positions[None])["log_probs"][0]
        # 0.3.0 leaves verl's loss as it is.
        return step(logps, tokens.loss.for_verl() if hasattr(tokens.loss, "for_verl") else loss_function)

    def on_all_tokens(head):
        return step(head(hidden, weight, data.ids.flatten()), loss_function)

    def step(logps, loss_function):
        backward(logps := logps.float(), loss_function)
        gradients, hidden.grad, weight.grad = (hidden.grad, weight.grad), None, None
        return logps.detach().view_as(data.ids)[:, responses], *gradients

    heads = all_token_heads(verl) if share else {}
    steps, found = {OURS: partial(plug_in, fused_head)}, {}
    steps |= {name: partial(on_all_tokens, head) for name, head in heads.items()}
    if package := earlier.package():
        steps["earlier"] = partial(plug_in, package)
    for name, run in steps.items():
        errors = measure.errors(run(), exact)
        bounds = OUR_BOUNDS[data.hidden.dtype] if name == OURS else PEER_BOUNDS
        assert all(map(float.__le__, map(errors.get, ("logp", "d_hidden", "d_weight")), bounds)), (name, errors)
        found[name] = dict(errors=errors)
        # The CPU's count of memory cannot see into nested tensors.
        if DEVICE == "cuda":
            found[name]["peak_gib"] = with_peak(run, DEVICE)[1] / 2**30

    leaf = packed.detach().flatten().float().requires_grad_()
    steps |= {LOSS_ALONE: partial(backward, leaf), "floor": floor_for(Workload(), False)}
    times = measure.in_turns(steps, ROUNDS, {name: measure.device_seconds(run) for name, run in steps.items()})
    if package:
        found[OURS]["earlier_ratio"] = measure.median_ratio(times[OURS], times["earlier"])
    for name in (OURS, *heads, LOSS_ALONE):
        new_record().update(
            found.get(name, {}),
            table="verl",
            name=f"{request.node.callspec.id}: {name}",
            ours=name == OURS,
            tokens=data.ids.numel(),
            ms=1e3 * median(times[name]),
            baseline_ms=1e3 * median(times["floor"]),
            ratio=measure.median_ratio(times[name], times["floor"]),
        )
