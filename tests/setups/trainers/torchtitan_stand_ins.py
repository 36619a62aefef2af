"""What torchtitan lacks without a GPU. As a program, it runs `torchtitan.train` on the CPU."""

import runpy
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import create_block_mask, create_mask


def cpu_for_cuda():
    torch._utils._get_available_device_type = lambda: "cpu"
    torch.cpu.get_device_name = lambda *_: "CPU"
    torch.cpu.get_device_properties = lambda *_: SimpleNamespace(total_memory=2**30)
    torch.cpu.memory_stats = lambda *_: {}
    torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_for_gloo(module, factor):
        module.set_force_sum_reduction_for_comms(True)
        set_factor(module, factor)

    FSDPModule.set_gradient_divide_factor = set_factor_for_gloo


def dense_attention(query, key, value, *, block_mask, scale, enable_gqa, **_):
    """FlexAttention has no backward pass on a CPU."""
    mask = create_mask(block_mask.mask_mod, 1, 1, query.shape[2], key.shape[2], device="cpu")
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, mask, scale=scale, enable_gqa=enable_gqa), None


if __name__ == "__main__":
    cpu_for_cuda()
    from torchtitan.models.common.attention import attention

    attention.FlexInnerAttention._compiled_flex_attn = dense_attention
    attention._compiled_create_block_mask = create_block_mask
    runpy.run_module("torchtitan.train", run_name="__main__")
