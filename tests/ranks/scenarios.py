"""What each rank runs. Every scenario compares with one process that has the whole batch and the whole head.

Usage: python -m tests.ranks.scenarios RANKS FOLDER [NAME ...]. Each rank writes its failures there.
"""

import copy
import json
import sys
import traceback
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from packaging.version import Version
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from fused_head import Head, LogicalStep, PolicyLoss, attach, token_stats
from fused_head.integrations import verl
from fused_head.integrations.liger import LigerFusedLinearGRPOLoss

from .. import dense, test_looped, test_own_metrics, test_step
from ..cases import dense_loss, dense_stats, make_case, our_loss, probe_loss, relative_error, results
from ..integrations.models import batch, dense_logps, gradient_error, gradients, tiny
from . import lazy, ulysses
from .distillation import fsdp2_distillation
from .slices import check_slices

SCENARIOS = {}
BOUND = 5e-6


def scenario(*variants):
    def register(function):
        for variant in variants or [{}]:
            SCENARIOS[" ".join([function.__name__, *(f"{name}={each}" for name, each in variant.items())])] = partial(
                function, **variant
            )

    return register


def everyone():
    return dist.get_rank(), dist.get_world_size(), dist.group.WORLD


def assert_close(found, exact):
    errors = {name: relative_error(each, exact[name]) for name, each in found.items()}
    assert all(error < BOUND for error in errors.values()), errors


def gathered(tensors):
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in tensors.items()}


def check_model(model, wrap, data_group):
    """Three updates of `wrap(model)` on this rank's part of the batch. The last data rank has no live token."""
    alone, inputs = copy.deepcopy(model), batch(count=8, length=12)
    place, parts = (0, 1) if data_group is None else (dist.get_rank(data_group), dist.get_world_size(data_group))
    if parts > 1:
        inputs["labels"][parts - 1 :: parts] = -100
    advantages, mask = torch.linspace(-1, 2, 8), inputs["labels"][:, 1:] != -100
    wrapped, mine = wrap(attach(model)), slice(place, None, parts)
    # One chunk, a single pass, and a recomputation, which reads the weight again in the backward pass.
    for chunk_size in (None, 12, 4):
        logps = dense_logps(alone, **inputs)[0]
        exact = gradients(alone, dense.loss("gspo", {}, logps, logps * 0, logps, mask, advantages))
        step = LogicalStep.from_masks([mask[mine]], group=data_group)
        head_fn = partial(
            PolicyLoss("gspo", chunk_size=chunk_size), advantages=advantages[mine], old_logps=logps[mine], step=step
        )
        model.zero_grad()
        out, _ = wrapped(**{name: each[mine] for name, each in inputs.items()}, head_fn=head_fn)
        found = gradients(model, step.scaled_loss(out, ranks=data_group is not None))
        whole = gathered(found)
        assert gradient_error(whole, exact) < BOUND, {name: relative_error(whole[name], exact[name]) for name in exact}
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        # Each update is compared at equal weights.
        alone.load_state_dict(gathered(model.state_dict()))


@scenario(dict(find_unused_parameters=False), dict(find_unused_parameters=True))
def ddp(**options):
    check_model(tiny("gemma2"), partial(DistributedDataParallel, **options), dist.group.WORLD)


@scenario(*(dict(unit=unit) for unit in ("root", "own", "with the norm", "tied in the root", "tied in its own")))
def fsdp2(unit):
    def wrap(model):
        shard = partial(fully_shard, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), reshard_after_forward=True)
        units = {"own": model.lm_head, "with the norm": [model.model.norm, model.lm_head]}
        units["tied in its own"] = [model.model.embed_tokens, model.lm_head]
        for each in [*model.model.layers, *([units[unit]] if unit in units else []), model]:
            shard(each)
        return model

    check_model(tiny("granite", tie_word_embeddings="tied" in unit), wrap, dist.group.WORLD)


scenario(dict(unit="root"), dict(unit="own"))(fsdp2_distillation)
scenario(dict(find_unused_parameters=False), dict(find_unused_parameters=True))(lazy.lazy_ddp)
scenario(*(dict(unit=unit) for unit in ("root", "own", "with the norm", "tied")))(lazy.lazy_fsdp2)
scenario(dict(unit="own", lora=True))(lazy.lazy_fsdp2)
scenario()(lazy.lazy_fsdp1)
scenario(*(dict(output=output) for output in ("gathered", "DTensor", "slice")))(lazy.lazy_tensor_parallel)


def check_sharded(alone, wrapped, whole_gradients):
    """Two calls of an attached, sharded copy of `alone`. The second comes after the first has verified the model."""
    rank, ranks, _ = everyone()
    inputs = batch(count=ranks)
    logps = dense_logps(alone, **inputs)[0]
    exact = gradients(alone, logps.sum() / ranks)
    for chunk_size in (2, None):
        wrapped.zero_grad()
        mine = {name: each[rank, None] for name, each in inputs.items()}
        stats, _ = wrapped(**mine, head_fn=partial(token_stats, chunk_size=chunk_size))
        torch.testing.assert_close(stats.logps, logps[rank, None].float())
        stats.logps.sum().backward()
        assert gradient_error(whole_gradients(), exact) < BOUND


@scenario(*(dict(own_unit=own, attach_first=first) for own in (False, True) for first in (False, True)))
def fsdp1(own_unit, attach_first):
    alone, model = tiny("granite"), tiny("granite")
    units = [*model.model.layers, *([model.lm_head] if own_unit else [])]
    wrapped = FullyShardedDataParallel(
        attach(model) if attach_first else model,
        auto_wrap_policy=lambda module, recurse, **_: recurse or module in units,
        device_id=torch.device("cpu"),
        use_orig_params=True,
    )
    if not attach_first:
        attach(model)

    def whole_gradients():
        with FullyShardedDataParallel.summon_full_params(wrapped, with_grads=True):
            return gradients(wrapped)

    check_sharded(alone, wrapped, whole_gradients)


@scenario()
def weights_on_the_first_rank_only():
    alone = tiny("gemma2", tie_word_embeddings=False)
    model = attach(copy.deepcopy(alone).to("meta" if dist.get_rank() else "cpu"))
    model.load_state_dict(copy.deepcopy(alone.state_dict()), assign=True)
    for name, buffer in alone.named_buffers():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)
    for each in (*model.model.layers, model):
        fully_shard(each, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    check_sharded(alone, model, lambda: gathered(gradients(model)))


@scenario()
def packed_on_the_first_rank_only():
    alone, model, ids = tiny(), attach(tiny()), batch(count=1)["input_ids"]
    for each in (*model.model.layers, model):
        fully_shard(each, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    pieces = ids.split(9 if dist.get_rank() else 5, dim=1)
    positions = torch.cat([torch.arange(each.shape[1]) for each in pieces])[None]
    logps = model(ids, labels=ids, position_ids=positions, head_fn=token_stats)[0].logps
    logps.sum().backward()
    expected = torch.cat([dense_logps(alone, each, input_ids=each)[0] for each in pieces], 1)
    torch.testing.assert_close(logps[logps != 0], expected[0].float())


@scenario(dict(unit="head"), dict(unit="root"))
def fsdp2_output_dtype(unit):
    model, mesh = attach(tiny("granite")), init_device_mesh("cpu", (dist.get_world_size(),))
    for name, module in (("head", model.lm_head), ("root", model)):
        policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16 if name == unit else None)
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    check_sharded(tiny("granite"), model, lambda: gathered(gradients(model)))


@scenario()
def more_outputs_and_distillation_on_slices():
    rows = my_slice(300)
    check_slices(rows.start, rows.stop, torch.float32, "torch")


@scenario(dict(gathered=False), dict(gathered=True))
def tensor_parallel(gathered):
    def wrap(model):
        style = ColwiseParallel(output_layouts=Replicate() if gathered else None)
        return parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), {"lm_head": style})

    check_model(tiny("phi"), wrap, None)


@scenario()
def tensor_parallel_under_fsdp2():
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))

    def wrap(model):
        parallelize_module(model, mesh["tensor"], {"lm_head": ColwiseParallel()})
        fully_shard(model.lm_head, mesh=mesh["data"])
        return fully_shard(model, mesh=mesh["data"])

    check_model(tiny(vocab_size=104), wrap, mesh["data"].get_group())


def transformers_tp_plan(tied):
    alone = tiny("granite", tie_word_embeddings=tied, num_key_value_heads=4, vocab_size=104 if tied else 101)
    config = transformers.distributed.DistributedConfig(tp_size=dist.get_world_size())
    weights = copy.deepcopy(alone.state_dict())
    model = type(alone).from_pretrained(
        None, config=copy.deepcopy(alone.config), state_dict=weights, distributed_config=config
    )
    attach(model)
    assert isinstance(model.lm_head.weight, DTensor)
    logps = dense_logps(alone, **batch())[0]
    stats, _ = model(**batch(), head_fn=partial(token_stats, chunk_size=4))
    torch.testing.assert_close(stats.logps, logps.float())
    assert gradient_error(gathered(gradients(model, stats.logps.sum())), gradients(alone, logps.sum())) < BOUND
    with torch.no_grad():
        torch.testing.assert_close(model(**batch(), head_fn=token_stats)[0].logps, logps.float())
    parallel_forward = model.lm_head.forward
    model.lm_head.forward = lambda hidden: parallel_forward(hidden).relu()
    with pytest.raises(ValueError, match="it applies relu"):
        model(**batch(), head_fn=token_stats)


# Both reach into transformers, whose tensor parallelism and loading of FlashAttention were different before.
if Version(transformers.__version__) >= Version("5.27"):
    scenario(dict(tied=False), dict(tied=True))(transformers_tp_plan)
    scenario()(lazy.lazy_tp_plan)
    scenario()(ulysses.ulysses_stand_in)


def my_slice(size):
    """Uneven parts, one of them tiny."""
    rank, ranks, _ = everyone()
    cuts = [0, *(3 + size * each // ranks for each in range(ranks - 1)), size]
    return slice(cuts[rank], cuts[rank + 1])


@scenario(
    *(dict(backend=name, chunk_size=size) for name in ("torch", "triton") for size in (None, 16)),
    dict(chunk_size=16, entropy_coef=0.1),
    dict(chunk_size=16, top_entropy_quantile=0.5),
    dict(support=True),
    *(dict(backend=name, entropy_coef=0.1, grad_samples=300) for name in ("torch", "triton")),
)
def vocabulary_slices(support=False, **options):
    case, rows = make_case(bias=True, softcap=9.0, logit_scale=1.5).but(temperature=0.8), my_slice(300)
    inputs = case.rollout("old", "ref")
    if support:
        inputs["support_ids"] = torch.cat([case.logits().topk(5).indices, case.ids[..., None]], -1)
    part = case.but(
        weight=case.weight[rows], bias=case.bias[rows], transform=case.transform | {"group": dist.group.WORLD}
    )
    exact = dense_loss(case, torch.float64, "sapo", inputs, beta=0.1, **options)
    exact |= {name: exact[name][rows] for name in ("d_weight", "d_bias")}
    assert_close(our_loss(part, "sapo", inputs, beta=0.1, **options), exact)


@scenario()
def verl_leaves_each_rank_a_part_of_dx():
    case, rows = make_case(), my_slice(300)
    case = case.but(mask=case.mask | True)
    hidden, weight, _ = leaves = case.but(weight=case.weight[rows]).leaves()
    logps, _ = verl._linear_cross_entropy(hidden, weight, case.ids, 1.0, "none", dist.group.WORLD)
    found, exact = (
        results(probe_loss(case, ["logps"], {"logps": logps.view(4, 9)}), leaves),
        dense_stats(case, torch.float64),
    )
    dist.all_reduce(found["d_hidden"])
    assert_close(found, exact | {"d_weight": exact["d_weight"][rows]})


@scenario(*(dict(kind=kind, packed=packed) for kind in ("gspo", "grpo", "vespo") for packed in (False, True)))
def split_sequences(kind, packed):
    rank, ranks, group = everyone()
    case = make_case(shape=(3, 16))
    case.mask[:, -16 // ranks :] = False
    inputs, options = case.rollout("old", "ref"), dict(beta=0.1, entropy_coef=0.1)
    options |= dict(epsilon_low=0.3, epsilon_high=0.3) if kind == "gspo" else {}
    exact = dense_loss(case, torch.float64, kind, inputs, **options)

    def mine(each):
        return each.flatten(0, 1).chunk(ranks)[rank] if packed else each.chunk(ranks, 1)[rank]

    inputs = {name: each if name == "advantages" else mine(each) for name, each in inputs.items()}
    inputs |= dict(segment_ids=mine(torch.arange(3)[:, None].expand(3, 16))) if packed else {}
    part = case.but(hidden=mine(case.hidden), ids=mine(case.ids), mask=mine(case.mask))
    found = our_loss(part, kind, inputs | dict(sequence_group=group), chunk_size=4, **options)
    for name in ("loss", "d_weight"):
        dist.all_reduce(found[name])
    assert_close(found, exact | {name: mine(exact[name]) for name in ("logps", "entropy", "d_hidden")})


@scenario(dict(kind="dapo"), dict(kind="gspo"), dict(kind=test_own_metrics.reporting.__name__))
def logical_step(kind):
    rank, ranks, group = everyone()
    loss_fn = PolicyLoss(kind, **test_step.OPTIONS)
    *sums, metrics = test_step.update(loss_fn, [[each] for each in range(rank, 6, ranks)], group=group)
    for each in sums:
        dist.all_reduce(each)
    torch.testing.assert_close((*sums, metrics), test_step.single_batch(loss_fn))


@scenario(dict(dtype=torch.float32), dict(dtype=torch.bfloat16))
def looped_model(dtype):
    found = test_looped.errors(dtype, group=dist.group.WORLD)
    assert all(error <= bound for error, bound in found), found


@scenario()
def liger_averages_the_token_count_over_ranks():
    rank, ranks, _ = everyone()
    case, loss_fn = make_case(), LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False)
    hidden, ids, mask, advantages = (
        each[rank::ranks] for each in (case.hidden, case.ids, case.mask, case.rollout()["advantages"])
    )
    loss = loss_fn(hidden, case.weight, ids, mask, advantages)[0] / ranks
    dist.all_reduce(loss)
    assert_close({"loss": loss}, dense_loss(case, torch.float64, "dapo", case.rollout()))


@scenario()
def refusals():
    rank, ranks, group = everyone()
    case = make_case()
    sharded = distribute_tensor(case.weight, init_device_mesh("cpu", (ranks,)), [Shard(0)])
    with pytest.raises(TypeError, match=r"attach\(model\).*Head\(slice, group=group\)"):
        token_stats(case.hidden, sharded, case.ids)
    call = dict(hidden=case.hidden, head=Head(case.weight, group=group), token_ids=case.ids, **case.rollout())
    for name, options, differing in [
        ("token_ids", {}, dict(token_ids=case.ids + rank)),
        ("mask", {}, dict(token_ids=case.ids * 0, mask=case.mask.roll(rank, 1))),
        ("zero advantages", {}, dict(advantages=1 - torch.eye(4)[rank])),
        ("temperature", {}, dict(temperature=1.0 + rank)),
        ("support_ids", {}, dict(support_ids=torch.stack([case.ids, case.ids * 0 + rank], -1))),
        ("options", dict(chunk_size=5 + rank), {}),
    ]:
        with pytest.raises(ValueError, match=f"must all score the same tokens alike, but differ in .*{name}"):
            PolicyLoss(**options)(**call | differing)
    # What a masked slot holds is each rank's own affair.
    PolicyLoss()(**call | dict(token_ids=case.ids.masked_fill(~case.mask, rank), mask=case.mask))
    with pytest.raises(ValueError, match="support_ids"):
        token_stats(case.hidden, Head(case.weight, group=group), case.ids, top_k=5)


def run(rank, ranks, folder, names):
    warnings.filterwarnings("error", "fused_head")
    store = dist.FileStore(str(folder / f"{ranks}.store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    outcomes = {}
    for name in names:
        try:
            outcomes[name] = SCENARIOS[name]()
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    (folder / f"{ranks}-{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share the imports, which take longer than the scenarios.
    tiny()
    ranks, folder, *names = sys.argv[1:]
    torch.multiprocessing.start_processes(
        run, (int(ranks), Path(folder), names or SCENARIOS), int(ranks), start_method="fork"
    )
