"""A student and a teacher that are both attached and sharded by FSDP."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from fused_head import attach

from ..integrations.models import batch, gradient_error, gradients
from ..integrations.test_attach_distillation import dense_divergence, distil, models, sequence_means, teacher_arguments


def fsdp2_distillation(unit):
    """`unit` says whether each head is in the "root" unit or in its "own"."""
    for lora in (False, True):
        check_distillation(unit, lora)
    check_fsdp1_teacher(unit)


def check_fsdp1_teacher(unit):
    (student, alone), teacher, inputs = map(attach, models(lora=True)), attach(models(lora=True)[1]), batch()
    sharded = FullyShardedDataParallel(
        teacher,
        auto_wrap_policy=lambda module, recurse, **_: recurse or (unit == "own" and module is teacher.lm_head),
        device_id=torch.device("cpu"),
        use_orig_params=True,
    )
    found, exact = (distil(student, teacher_arguments(model, "whole", inputs), inputs) for model in (sharded, alone))
    torch.testing.assert_close(found.divergence, exact.divergence)


def check_distillation(unit, lora):
    ranks = dist.get_world_size()
    inputs, mesh = batch(count=ranks, length=12), init_device_mesh("cpu", (ranks,))
    mine = {name: each[dist.get_rank(), None] for name, each in inputs.items()}
    student, teacher = map(attach, models(lora))
    for model in (student, teacher):
        for each in (*model.model.layers, *[model.lm_head] * (unit == "own"), model):
            fully_shard(each, mesh=mesh, reshard_after_forward=True)

    def check(form, chunk_size, weigh=lambda out: out.loss, by_token=sequence_means):
        alone = models(lora)
        exact = gradients(alone[0], by_token(*dense_divergence(*alone, form, **inputs)).mean())
        out = distil(student, teacher_arguments(teacher, form, mine), mine, chunk_size)
        found = {name: each.full_tensor() for name, each in gradients(student, weigh(out)).items()}
        assert gradient_error(found, exact) < 5e-6

    for form, chunk_size in [("whole", None), ("whole", 2), ("top", 2)]:
        check(form, chunk_size)
    # A recomputation reads both weights in the backward pass.
    with pytest.warns(match="recomputing"):
        check("whole", 2, lambda out: out.divergence.square().mean(), lambda divergence, _: divergence.square())
    # In the root unit, a head that is being trained is not copied.
    (hidden, head), _ = teacher(**mine, head_fn=lambda hidden, head, *_, **__: (hidden, head))
    with pytest.raises(RuntimeError, match=r"freed|DTensor") if unit == "root" else nullcontext():
        distil(student, dict(teacher_hidden=hidden, teacher_head=head), mine)
