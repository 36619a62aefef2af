"""What one GPU can show of several ranks. Usage: python -m tests.ranks.on_gpu gloo|nccl FOLDER."""

import os
import sys
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fused_head import LogicalStep, PolicyLoss, attach

from ..cases import assert_matches, dense_loss, make_case, our_loss
from .slices import check_slices


def sharded_vocabulary(rank):
    """Uneven slices on the Triton back end, in each schedule."""
    rows = (slice(0, 1203), slice(1203, 3000))[rank]
    case = make_case(torch.bfloat16, shape=(4, 150), width=64, vocabulary=3000, bias=True)
    part = case.but(weight=case.weight[rows], bias=case.bias[rows], transform={"group": dist.group.WORLD})
    support = dict(support_ids=torch.cat([case.logits().topk(5).indices, case.ids[..., None]], -1))
    for more, options in [
        ({}, {}),
        ({}, dict(chunk_size=200)),
        ({}, dict(chunk_size=200, entropy_coef=0.1)),
        ({}, dict(chunk_size=200, top_entropy_quantile=1 - 1e-9)),
        (support, {}),
    ]:
        inputs = case.rollout("old", "ref") | more

        def oracle(dtype, inputs=inputs, options=options):
            exact = dense_loss(case, dtype, "sapo", inputs, beta=0.1, **options)
            return exact | {name: exact[name][rows] for name in ("d_weight", "d_bias")}

        assert_matches(our_loss(part, "sapo", inputs, beta=0.1, backend="triton", **options), oracle, torch.bfloat16)
    check_slices(rows.start * 300 // 3000, rows.stop * 300 // 3000, torch.bfloat16, "triton")


def fsdp2(_):
    """The head as its own unit, in float32 and in mixed precision, without `torch.cuda.set_device`."""
    from ..integrations.models import batch, dense_logps, gradient_error, gradients, tiny

    inputs, advantages = {name: each.cuda() for name, each in batch().items()}, torch.tensor([1.0, -2, 0.5]).cuda()
    step = LogicalStep.from_masks([inputs["labels"][:, 1:] != -100], group=dist.group.WORLD)

    def dense(dtype):
        model = tiny("granite").to("cuda", dtype)
        return gradients(model, -(advantages[:, None] * dense_logps(model, **inputs)[0]).sum() / step.num_tokens)

    exact = dense(torch.float64)
    for dtype, chunk_size in [(torch.float32, 4), (torch.bfloat16, 4), (torch.bfloat16, None)]:
        model = attach(tiny("granite").cuda())
        for unit in (*model.model.layers, model.lm_head, model):
            fully_shard(unit, reshard_after_forward=True, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
        head_fn = partial(PolicyLoss("dapo", chunk_size=chunk_size), advantages=advantages, step=step)
        out, _ = model(**inputs, head_fn=head_fn)
        found = {name: each.full_tensor() for name, each in gradients(model, step.scaled_loss(out, ranks=True)).items()}
        assert gradient_error(found, exact) < 4 * max(gradient_error(dense(dtype), exact), 4 * torch.finfo().eps)
        assert step.merge_metrics([out.metrics])["num_tokens"] == step.num_tokens


# NCCL refuses two ranks on one card.
RUNS = {"gloo": (2, sharded_vocabulary), "nccl": (1, fsdp2)}


def run(rank, backend, folder):
    warnings.filterwarnings("error", "fused_head")
    ranks, scenario = RUNS[backend]
    dist.init_process_group(backend, store=dist.FileStore(f"{folder}/store", ranks), rank=rank, world_size=ranks)
    scenario(rank)
    dist.barrier()
    dist.destroy_process_group()
    # As a forked rank does: gloo's threads abort the process if they free a tensor while Python shuts down.
    os._exit(0)


if __name__ == "__main__":
    torch.multiprocessing.spawn(run, tuple(sys.argv[1:]), RUNS[sys.argv[1]][0])
