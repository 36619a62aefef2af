"""One of four gloo ranks that train a Megatron model with its own head, and again with ours. They share any GPU."""

import json
import os
import re
import sys
import time
import traceback
import warnings
from copy import copy
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state, utils
from megatron.core.inference.contexts import StaticInferenceContext
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fused_head import PolicyLoss, linear_cross_entropy, token_stats
from fused_head.integrations.megatron import accelerate_model, output_processor

from . import megatron_stand_ins as stand_ins
from .megatron_cases import CASES, RANKS
from .megatron_stand_ins import DEVICE
from .megatron_training import LENGTH, MICRO_BATCHES, Batch, batches_of, build, dense_loss, our_head, own_head, train

TOLERANCE = 2e-5


def errors(results, reference):
    assert results.keys() == reference.keys()
    found = {}
    for name, exact in reference.items():
        assert exact.norm() > 0, f"{name} is 0, and proves nothing"
        found[name] = ((results[name].double() - exact).norm() / exact.norm()).nan_to_num(torch.inf).item()
    return found


def worst(results, reference):
    name, error = max(errors(results, reference).items(), key=lambda item: item[1])
    return error, name


def matches_own_head(case):
    exact, ours = train(case, own_head), train(case, our_head, case.bf16)
    if case.bf16:
        return as_near_as_own_head(exact, ours, train(case, own_head, bf16=True))
    error, name = worst(ours, exact)
    assert error < TOLERANCE, f"{name} is off by {error:.1e}"
    return error


def forms_the_logits(case):
    with pytest.warns(match="fused_head formed the full logits"):
        return matches_own_head(case)


def other_calls_are_as_stock(case):
    """Any label, the likeliest ids, a loss of the model's own, and calls that return logits."""
    own, batch = build(case, bf16=False), Batch(case, seed=0)
    ours = accelerate_model(build(case, bf16=False), engine_options={"chunk_size": 32})
    labels = batch.labels.masked_fill(batch.mask == 0, -100)

    def both(work):
        results = [work(own), work(ours)]
        for model, result in zip((own, ours), results, strict=True):
            model.zero_grad()
            result.square().sum().backward()
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        grads = ({name: each.grad for name, each in model.named_parameters()} for model in (ours, own))
        error, name = worst(*grads)
        assert error < TOLERANCE, f"{name} is off by {error:.1e}"
        return error

    def own_loss(model):
        model.vocab_parallel_cross_entropy = lambda logits, *_, **__: logits.square().mean(-1)
        return batch.call(model, labels=labels)

    error = both(lambda model: batch.call(model, labels=labels))
    hidden = torch.randn(LENGTH, 3, own.config.hidden_size, generator=torch.manual_seed(0)).to(DEVICE)
    ids = [
        model.compute_language_model_loss(batch.labels, model.output_layer(hidden)[0], return_argmax=True)[1]
        for model in (own, ours)
    ]
    assert torch.equal(ids[1], own.output_layer(hidden, runtime_gather_output=True)[0].argmax(-1))
    assert ids[0] is None or torch.equal(*ids)
    with pytest.warns(match="fused_head formed the full logits"):
        both(lambda model: batch.call(model, runtime_gather_output=True))
        both(batch.call)
        both(own_loss)
    return error


def as_near_as_own_head(exact, ours, own):
    """Both heads are held to the float32 model, and ours may be no further off than 1.5 times Megatron's.

    Updates are rounded to the weights' coarse spacing, so they have their own bound. A loss near 0 has no relative
    error to speak of, so only float32 checks the losses.
    """
    ours, own = errors(ours, exact), errors(own, exact)
    gradients = [name for name in exact if name.startswith("step") and "losses" not in name]
    assert max(map(own.get, gradients)) < 0.2, own
    for names in filter(None, [gradients, [name for name in exact if name.startswith("update")]]):
        name, bound = max(names, key=ours.get), 1.5 * max(map(own.get, names))
        assert ours[name] < bound, f"{name} is off by {ours[name]:.1e}, and the bound is {bound:.1e}"
    return max(map(ours.get, gradients)) / max(map(own.get, gradients))


def matches_one_process(case):
    """The factors that Megatron applies, and `scaled_loss`, leave the gradient of the whole batch's loss."""
    ours, alone = train(case, our_head), replace(case, cp=1)
    model = build(alone, bf16=False)
    batches = [each for rank in range(RANKS // case.cp) for each in batches_of(alone, 0, rank)]
    loss = sum(dense_loss(case, each, each.call(model)) for each in batches) / (3 * len(batches))
    loss.backward()
    del ours["step 0: losses"]
    error, name = worst(ours, {f"step 0: {name}": each.grad for name, each in model.named_parameters()})
    assert error < TOLERANCE, f"{name} is off by {error:.1e}"
    return error


def stale_weight_is_seen(case):
    """The control for the cases with `overlap`: without the adapter's wait, the second step is wrong."""
    exact = train(case, own_head, updates=False)
    with pytest.MonkeyPatch.context() as patch:
        # Megatron itself raises an error one step after a gather that nobody waited for, so the first step waits.
        waits = iter([utils.ensure_params_ready] * MICRO_BATCHES)
        patch.setattr(utils, "ensure_params_ready", lambda weights: next(waits, list)(weights))
        found = errors(train(case, our_head, updates=False), exact)
    assert found["step 0: output_layer.weight"] < TOLERANCE < 1e-3 < found["step 1: output_layer.weight"], found
    return found["step 1: output_layer.weight"]


def refusals(case):
    batch = Batch(case, seed=0)

    def refused(words, change=lambda model: None, head_fn=None, **keywords):
        change(model := build(case, bf16=False))
        with pytest.raises((TypeError, ValueError), match=words):
            keywords = {"labels": batch.mine(batch.labels), "output_processor": output_processor(head_fn)} | keywords
            batch.call(model, **keywords)

    class Lora(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.to_wrap, self.weight = inner, inner.weight

    def set_on(path, name, value):
        return lambda model: setattr(getattr(model, path) if path else model, name, value)

    def set_in_config(name, value=True):
        def change(model):
            # The decoder's layers share the config, and would act on it before the hook does.
            model.config = copy(model.config)
            setattr(model.config, name, value)

        return change

    def foreign_main_grad(model):
        model.output_layer.gradient_accumulation_fusion = True
        model.output_layer.weight.main_grad = torch.zeros_like(model.output_layer.weight)

    def fsdp2(model):
        fully_shard(model.output_layer, mesh=init_device_mesh(DEVICE, (RANKS,)))

    refused("labels is None", labels=None)
    refused("is a Lora", lambda model: setattr(model, "output_layer", Lora(model.output_layer)))
    refused("FSDP", fsdp2)
    refused("hooks other than", lambda model: model.output_layer.register_forward_hook(lambda *_: None))
    refused("replaced forward", set_on("output_layer", "forward", lambda *_: None))
    refused("gtp_weight_remat_size", set_on("output_layer", "gtp_remat_size", 2))
    refused("disable_grad_reduce", set_on("output_layer", "disable_grad_reduce", True))
    refused("gradient_accumulation_fusion", foreign_main_grad)
    refused("scale_logits", set_on("", "_scale_logits", lambda logits: 30 * (logits / 30).tanh()))
    for name in ("compute_language_model_loss", "vocab_parallel_cross_entropy"):
        refused(name, set_on("", name, lambda *_: None))
    for name in ("defer_embedding_wgrad_compute", "batch_invariant_mode"):
        refused(name, set_in_config(name))
    refused("sequence_group", head_fn=partial(PolicyLoss("gspo"), advantages=batch.advantages))
    refused("mask has shape", head_fn=partial(token_stats, mask=batch.mask[:, :1]))
    case = replace(case, packed=True)
    batch = Batch(case, seed=0)
    refused("linear_cp_layout", set_in_config("linear_cp_layout", "contiguous"), token_stats)
    return 0.0


def masks_are_combined(case):
    """A label of -100, `loss_mask` and a mask that is bound to `head_fn` each leave a token out."""
    model, batch = build(case, bf16=False), Batch(case, seed=0)
    ignored, bound = torch.rand(2, *batch.labels.shape, device=DEVICE) < 0.5
    exact, labels = batch.call(model, labels=batch.labels), batch.labels.masked_fill(ignored, -100)
    stats = batch.call(model, labels=labels, output_processor=output_processor(partial(token_stats, mask=bound)))
    torch.testing.assert_close(-stats.logps, exact * batch.mask * bound * ~ignored)
    torch.testing.assert_close(batch.call(model, labels=labels, output_processor=output_processor()), exact * ~ignored)
    padded = batch.labels.masked_fill(batch.mask == 0, -1)
    torch.testing.assert_close(
        batch.call(model, labels=padded, output_processor=output_processor()), exact * batch.mask
    )
    mean = batch.call(model, labels=padded, output_processor=output_processor(linear_cross_entropy))
    torch.testing.assert_close(mean, (exact * batch.mask).sum() / batch.mask.sum())
    return 0.0


def the_manual_runs(case):
    model, batch = build(case, bf16=False), Batch(case, seed=0)
    names = dict(vars(batch), model=model, attention_mask=None)
    exec("\n".join(re.findall(r"```python\n(.*?)```", Path("docs/megatron.md").read_text(), re.DOTALL)), names)
    torch.testing.assert_close(names["losses"], batch.call(model, labels=batch.labels))
    torch.testing.assert_close(names["old_logps"], -names["losses"] * batch.mask)
    torch.testing.assert_close(names["out"].loss, -batch.advantages.mean())
    return 0.0


def generation_is_refused(case):
    model, batch = build(case, bf16=False).eval(), Batch(case, seed=0)
    with torch.no_grad(), pytest.raises(ValueError, match="inference_context"):
        context = StaticInferenceContext(len(batch.ids), LENGTH)
        batch.call(model, labels=batch.labels, inference_context=context, output_processor=output_processor())
    return 0.0


def outcome_of(case):
    """The error that was measured (in bf16, over Megatron's own), or a traceback."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            stand_ins.send_through_the_host(patch.setattr)
            stand_ins.apex_wgrad(patch.setattr)
            stand_ins.mtp_without_transformer_engine(patch.setattr)
            if case.overlap != "gloo":
                stand_ins.slowest_collectives(patch.setattr)
            return globals()[case.check](case)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()


def run(rank, folder, names):
    warnings.filterwarnings("error", "fused_head")
    if DEVICE == "cpu":
        stand_ins.cpu_for_cuda()
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=5))
    outcomes, layout = {}, None
    for name in sorted(names, key=lambda name: CASES[name].layout):
        case, start = CASES[name], time.perf_counter()
        if case.layout != layout:
            parallel_state.destroy_model_parallel()
            parallel_state.initialize_model_parallel(
                case.tp, case.pp, context_parallel_size=case.cp, distributed_timeout_minutes=0.5
            )
        outcomes[name] = [None] * RANKS
        dist.all_gather_object(outcomes[name], outcome_of(case))
        failures = [each for each in outcomes[name] if isinstance(each, str)]
        # A failure may leave the groups out of step, so the next scenario gets new ones.
        layout = None if failures else case.layout
        if rank == 0:
            (folder / "outcomes.json").write_text(json.dumps(outcomes))
            shown = failures[0] if failures else f"{max(outcomes[name]):.1e}"
            print(f"{name} ({time.perf_counter() - start:.1f} s): {shown}", flush=True)
    dist.barrier()
    # gloo's threads abort the process if they free a tensor while Python shuts down.
    os._exit(0)


if __name__ == "__main__":
    run(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
