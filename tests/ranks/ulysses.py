"""A packed row that the ranks split, and that DeepSpeed's Ulysses puts together again for attention.

FlashAttention's two kernels are plain PyTorch here, and transformers' way to them is real.
Usage, with DeepSpeed itself: python -m tests.ranks.ulysses FOLDER.
"""

import sys
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers.modeling_flash_attention_utils as flash
from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fused_head import PolicyLoss, attach, token_stats

from ..integrations.models import batch, dense_logps, gradient_error, gradients, tiny

FLASH, LENGTHS = "flash_attention_2", (5, 6, 5)


def dense_kernel(query, key, value, softmax_scale=None, **_):
    heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
    output = scaled_dot_product_attention(*heads_first, is_causal=True, scale=softmax_scale, enable_gqa=True)
    return output.transpose(1, 2).contiguous()


def varlen_kernel(query, key, value, cu_seqlens_q, softmax_scale=None, **_):
    output = torch.zeros_like(query)
    for start, stop in pairwise(cu_seqlens_q.tolist()):
        output[start:stop] = dense_kernel(*(x[None, start:stop] for x in (query, key, value)), softmax_scale)[0]
    return output


@contextmanager
def flash_attention():
    """The kernels are in place, and whatever replaces an attention function is undone afterwards."""
    load = flash.lazy_import_flash_attention

    def loaded(*args, **kwargs):
        functions = [dense_kernel, varlen_kernel, None, flash._pad_input, flash._unpad_input]
        with mock.patch.object(flash, "_lazy_imports", lambda *_, **__: functions):
            return load(*args, **kwargs)

    with (
        mock.patch.object(flash, "lazy_import_flash_attention", loaded),
        mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping),
    ):
        yield


def check(register):
    """`register(model, attention)` puts Ulysses in place."""
    model, ids = tiny(initializer_range=0.2), batch(count=1, length=16)["input_ids"]
    pieces = [dense_logps(model, piece, input_ids=piece)[0] for piece in ids.split(LENGTHS, 1)]
    logps = torch.cat([torch.nn.functional.pad(piece, (0, 1)) for piece in pieces], 1)
    exact = gradients(model, logps.sum())
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    whole = dict(input_ids=ids, position_ids=positions, shift_labels=ids.masked_fill(positions == 0, -100).roll(-1, 1))

    def mine(tensor):
        return tensor.chunk(dist.get_world_size(), 1)[dist.get_rank()].contiguous()

    inputs = {name: mine(tensor) for name, tensor in whole.items()}
    model.config._attn_implementation_internal = FLASH
    register(model, FLASH)
    stats, _ = attach(model.train())(**inputs, head_fn=token_stats)
    torch.testing.assert_close(stats.logps, mine(logps).float(), rtol=0, atol=2e-5)
    summed = gradients(model, stats.logps.sum())
    for gradient in summed.values():
        dist.all_reduce(gradient)
    assert gradient_error(summed, exact) < 5e-6
    return model, inputs


def gathering(model, attention):
    """What Ulysses computes when its length is fixed."""
    inner, mesh = ALL_ATTENTION_FUNCTIONS[attention], init_device_mesh("cpu", (dist.get_world_size(),))

    def gather(tensor, axis):
        return DTensor.from_local(tensor.contiguous(), mesh, [Shard(axis)]).full_tensor(grad_placements=[Partial()])

    def forward(module, query, key, value, _mask, position_ids, **options):
        assert query.shape[2] * dist.get_world_size() == 16
        whole = (gather(tensor, 2) for tensor in (query, key, value))
        output, _ = inner(module, *whole, None, position_ids=gather(position_ids, 1), **options)
        return output.chunk(dist.get_world_size(), 1)[dist.get_rank()], None

    forward.__module__ = "deepspeed.runtime.sequence_parallel.ulysses_sp"
    ALL_ATTENTION_FUNCTIONS[attention] = forward


def ulysses_stand_in():
    with flash_attention():
        model, inputs = check(gathering)
        packed = inputs | dict(position_ids=inputs["position_ids"] % 2)
        head_fn = partial(PolicyLoss("cross_entropy"), sequence_group=dist.group.WORLD)
        with pytest.raises(ValueError, match="bind segment_ids"):
            model(**packed, head_fn=head_fn)
        model.config._attn_implementation_internal = "sdpa"
        gathering(model, "sdpa")
        with pytest.raises(ValueError, match="Ulysses keeps packed sequences apart only with FlashAttention"):
            model(**packed, head_fn=token_stats)
    with flash_attention():
        # Any other library that splits rows would get one rank's boundaries.
        model.config._attn_implementation_internal = FLASH
        ids, positions = batch(count=1, length=5)["input_ids"], torch.tensor([[3, 4, 0, 1, 2]])
        inside = dict(input_ids=ids, shift_labels=ids, position_ids=positions, head_fn=token_stats)
        with pytest.raises(ValueError, match="start a row inside a sequence"):
            attach(model)(**inside)
        logps = model(**inside, cu_seq_lens_q=torch.tensor([0, 2, 5]))[0].logps
        alone = model(input_ids=ids[:, 2:], shift_labels=ids[:, 2:], head_fn=token_stats)[0].logps
        torch.testing.assert_close(logps[:, 2:], alone)


def with_deepspeed(rank, folder, options):
    import deepspeed
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/{[*options]}", 2), rank=rank, world_size=2)
    # It would compile a C++ extension.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)
    with flash_attention():
        sizes = dict(sequence_parallel_size=2, micro_batch_size=1, seq_length=16)
        check(partial(UlyssesSPAttentionHF.register_with_transformers, **sizes, **options))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    for options in ({}, dict(seq_length_is_variable=False), dict(disable_in_eval=True)):
        torch.multiprocessing.start_processes(with_deepspeed, (sys.argv[1], options), 2, start_method="fork")
