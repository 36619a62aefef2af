"""Compile every kernel that the public API launches, for one GPU architecture, with no GPU. Prints JSON.

Usage: python -m tests.compile_kernels 90 [first | NAME ...]. With `first`, only the first variant of each kernel is
compiled, for each number of warps. Launches only compile, so the tensors hold rubbish.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from fused_head import DistillationLoss, Head, PolicyLoss, linear_cross_entropy, token_stats
from fused_head.engine import devices, problem
from fused_head.engine.backends import triton as triton_backend


def compile_only(architecture, names):
    """Turn launches into compilations. Returns what collects the kernels, and the keys of all variants."""
    kernels, variants, seen, run = {}, set(), set(), triton.JITFunction.run

    def is_skipped(key, fn, compile, **_):
        variants.add((fn.name, key))
        if names != ["first"]:
            return bool(names) and fn.name.rpartition(".")[2] not in names
        is_repeat = (fn.name, compile["num_warps"]) in seen
        seen.add((fn.name, compile["num_warps"]))
        return is_repeat

    def warm_up(self, *args, grid, warmup, **kwargs):
        if (kernel := run(self, *args, grid=grid, warmup=True, **kwargs)) is not None:
            kernels[kernel.hash] = kernel

    triton.knobs.runtime.jit_cache_hook = is_skipped
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    triton.JITFunction.run = warm_up
    # What a kernel would have written may be used as indices.
    torch.Tensor.new_empty = torch.Tensor.new_zeros
    problem.tiling_on = lambda _, *head: devices.tiling_for(divmod(architecture, 10), *head)
    # So that even these short calls cut their sums into pieces.
    triton_backend.PIECE = 8
    return kernels, variants


def exercise(count):
    def inputs(dtype, full=False, width=1088):
        hidden, weight = torch.randn(1, count, width, dtype=dtype), torch.randn(1000, width, dtype=dtype)
        head = Head(weight.requires_grad_(), **dict(bias=weight[:, 0], softcap=30.0) if full else {})
        return hidden.requires_grad_(), head, torch.zeros(1, count, dtype=torch.long)

    options = dict(backend="triton", chunk_size=5)
    PolicyLoss("cross_entropy", **options)(*inputs(torch.bfloat16)).loss.backward()
    PolicyLoss("cross_entropy", **options)(*inputs(torch.bfloat16, width=256)).loss.backward()
    token_stats(*inputs(torch.bfloat16, width=1100), **options)
    token_stats(*inputs(torch.bfloat16), **options).logps.sum().backward()
    token_stats(*inputs(torch.bfloat16, full=True), top_k=5, top_p=0.9, **options).entropy.sum().backward()
    support = torch.zeros(1, count, 3, dtype=torch.long)
    token_stats(*inputs(torch.bfloat16), support_ids=support, **options).logps.sum().backward()
    token_stats(*inputs(torch.bfloat16), grad_samples=64, score_ids=support, **options).logps.sum().backward()
    token_stats(*inputs(torch.bfloat16, full=True), top_p=0.9, grad_samples=64, **options).entropy.sum().backward()
    token_stats(*inputs(torch.bfloat16, full=True), top_logps=2, **options)
    token_stats(*inputs(torch.bfloat16), log_sum_sq_probs=True, **options)
    teacher = dict(zip(("teacher_hidden", "teacher_head"), inputs(torch.bfloat16, full=True), strict=False))
    for kind, more in dict(forward_kl={}, reverse_kl={}, jsd=dict(temperature=2.0, cross_entropy_coef=1.0)).items():
        DistillationLoss(kind, **more, **options)(*inputs(torch.bfloat16, full=True), **teacher)
    DistillationLoss("lk_lambda", **options)(*inputs(torch.bfloat16), **teacher)
    top = dict(teacher_ids=support + torch.arange(3), teacher_logps=torch.full(support.shape, -2.0))
    DistillationLoss(**options)(*inputs(torch.bfloat16), **top)
    PolicyLoss("cross_entropy", label_smoothing=0.1, **options)(*inputs(torch.bfloat16, full=True)).loss.backward()
    hidden, _, ids = inputs(torch.bfloat16)
    token_stats(hidden, inputs(torch.float32)[1], ids, **options)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        PolicyLoss("cross_entropy", **options)(*inputs(dtype, full=True)).loss.backward()


def usual_steps(count):
    """A call of one chunk takes other steps than one of several, with the same kernels."""
    hidden, weight = (torch.randn(rows, 1088, dtype=torch.bfloat16, requires_grad=True) for rows in (count, 1000))
    ids, options = torch.zeros(count, dtype=torch.long), dict(backend="triton", chunk_size=5)
    linear_cross_entropy(hidden, weight, ids, **options).backward()
    PolicyLoss(**options)(hidden[None], weight, ids[None], advantages=torch.ones(1)).loss.backward()


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    sizes = dict(shared=kernel.metadata.shared, warps=kernel.metadata.num_warps, registers=registers, stack=stack)
    loads = dict(narrow_loads=len(re.findall(r"ld\.global\S*\.b16", kernel.asm["ptx"])))
    loads["pipelined_loads"] = len(re.findall(r"cp\.async\.cg\.shared\.global.*0x10", kernel.asm["ptx"]))
    return dict(name=kernel.name, **sizes, **loads, serialised=serialised(kernel))


def serialised(kernel):
    """Whether ptxas gave up overlapping Hopper's matmul instructions, which it reports and Triton hides."""
    if "wgmma" not in kernel.asm["ptx"]:
        return False
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        return "serialized" in subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)


if __name__ == "__main__":
    kernels, variants = compile_only(int(sys.argv[1]), sys.argv[2:])
    recompiled = 0
    for calls, counts in ((usual_steps, (16, 5, 3)), (exercise, (16, 19, 37))):
        calls(17)
        first = len(variants)
        for count in counts:
            calls(count)
        recompiled += len(variants) - first
    json.dump({"recompiled": recompiled, "kernels": list(map(resources, kernels.values()))}, sys.stdout)
