"""A student and a teacher that are both attached and sharded by FSDP2."""

from dataclasses import replace

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fused_head import attach

from ..integrations.models import batch, gradient_error, gradients
from ..integrations.test_attach_distillation import dense_divergence, distil, models, sequence_means, teacher_arguments


def copied(head):
    return replace(head, weight=head.weight.clone(), bias=None if head.bias is None else head.bias.clone())


def fsdp2_distillation(unit):
    """`unit` says whether each head is in the "root" unit or in its "own"."""
    ranks = dist.get_world_size()
    inputs, mesh = batch(count=ranks, length=12), init_device_mesh("cpu", (ranks,))
    mine = {name: each[dist.get_rank(), None] for name, each in inputs.items()}
    student, teacher = map(attach, models())
    for model in (student, teacher):
        for each in (*model.model.layers, *[model.lm_head] * (unit == "own"), model):
            fully_shard(each, mesh=mesh, reshard_after_forward=True)

    def check(form, chunk_size, weigh=lambda out: out.loss, by_token=sequence_means):
        alone = models()
        exact = gradients(alone[0], by_token(*dense_divergence(*alone, form, **inputs)).mean())
        out = distil(student, teacher_arguments(teacher, form, mine, copied), mine, chunk_size)
        found = {name: each.full_tensor() for name, each in gradients(student, weigh(out)).items()}
        assert gradient_error(found, exact) < 5e-6

    for form, chunk_size in [("whole", None), ("whole", 2), ("top", 2)]:
        check(form, chunk_size)
    # A recomputation reads both weights in the backward pass.
    with pytest.warns(match="recomputing"):
        check("whole", 2, lambda out: out.divergence.square().mean(), lambda divergence, _: divergence.square())
    with pytest.raises(RuntimeError, match="pass a copy of them"):
        distil(student, teacher_arguments(teacher, "whole", mine), mine)
