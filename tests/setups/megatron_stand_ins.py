"""What Megatron lacks without a GPU, NCCL, Transformer Engine or Apex. As a program, it runs a script on the CPU."""

import contextlib
import os
import runpy
import sys
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.pipeline_parallel import p2p_communication
from megatron.core.transformer import multi_token_prediction

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def cpu_for_cuda(assign=setattr):
    """Megatron names CUDA wherever it makes a tensor or checks one."""

    def on_cpu(make, *args, **kwargs):
        return make(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))

    def type_as_on_cuda(tensor, *args, type_of=torch.Tensor.type):
        return type_of(tensor, *args) if args else type_of(tensor).replace("torch.", "torch.cuda.")

    for name in ("tensor", "zeros", "ones", "empty"):
        assign(torch, name, partial(on_cpu, getattr(torch, name)))
    assign(torch.Tensor, "type", type_as_on_cuda)
    assign(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor)
    assign(torch.nn.Module, "cuda", lambda module, *_: module)
    assign(torch.cuda, "current_device", lambda: "cpu")
    for name in ("set_device", "synchronize", "current_stream"):
        assign(torch.cuda, name, lambda *_: None)
    assign(torch.cuda, "is_current_stream_capturing", lambda: False)
    assign(tensor_parallel, "model_parallel_cuda_manual_seed", lambda _: None)
    assign(tensor_parallel, "get_cuda_rng_tracker", lambda: SimpleNamespace(fork=lambda *_: contextlib.nullcontext()))


def send_through_the_host(assign=setattr):
    """gloo sends only CPU tensors between pipeline stages."""

    def exchange(*, send=p2p_communication._batched_p2p_ops, **arguments):
        copies = {name: each.detach().cpu().clone() for name, each in arguments.items() if torch.is_tensor(each)}
        for request in send(**arguments | copies):
            request.wait()
        for name in copies.keys() & {"tensor_recv_prev", "tensor_recv_next"}:
            arguments[name].data.copy_(copies[name])
        return []

    assign(p2p_communication, "_batched_p2p_ops", exchange)


def slowest_collectives(assign=setattr):
    """DDP's collectives run only when it waits for them, so a weight that is read too early is always stale.

    gloo cannot coalesce CUDA tensors either.
    """
    batches = []

    def queue(collective, *args, async_op, **kwargs):
        batches[-1].append(partial(collective, *args, **kwargs))

    @contextlib.contextmanager
    def coalescing(group, async_ops):
        batches.append(batch := [])

        def wait():
            while batch:
                batch.pop(0)()

        yield SimpleNamespace(wait=wait)
        batches.pop()
        if not async_ops:
            wait()

    assign(param_and_grad_buffer, "_coalescing_manager", coalescing)
    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        assign(param_and_grad_buffer, name, partial(queue, getattr(param_and_grad_buffer, name)))


def apex_wgrad(assign=setattr):
    """The kernel of `gradient_accumulation_fusion`."""

    def accumulate(inputs, grad_output, main_grad):
        main_grad.add_(grad_output.T @ inputs)

    kernels = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
    tensor_parallel.layers.fused_weight_gradient_mlp_cuda = kernels
    assign(tensor_parallel.layers, "_grad_accum_fusion_available", True)


def mtp_without_transformer_engine(assign=setattr):
    """The classes that this looks for are no types then."""
    assign(multi_token_prediction, "is_inference_column_parallel_linear", lambda _: False)


class Norm(torch.nn.RMSNorm):
    """Megatron's wrapper of PyTorch's norms refuses sequence parallelism."""

    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel, self.returns_residual = config.sequence_parallel, False


def zigzag(bounds, rank, ranks):
    """A context-parallel rank's positions: of each sequence's 2 x `ranks` parts, one from each end."""
    parts = [torch.arange(bounds[each], bounds[each + 1]).chunk(2 * ranks) for each in range(len(bounds) - 1)]
    return torch.cat([each[index] for each in parts for index in (rank, -1 - rank)])


class Attention(torch.nn.Module):
    """Causal attention that takes packed rows and context parallelism, which Megatron's own does not."""

    def __init__(self, config, pg_collection, **_):
        super().__init__()
        self.ranks, self.group = config.context_parallel_size, pg_collection.cp

    def forward(self, query, key, value, attention_mask, packed_seq_params=None, **_):
        if packed_seq_params is not None:
            query, key, value = query[:, None], key[:, None], value[:, None]
        mask = None
        if packed_seq_params is not None or self.ranks > 1:
            mask = self.mask(len(query) * self.ranks, packed_seq_params).to(query.device)
        if self.ranks > 1:
            both = torch.stack([key, value], dim=1)
            key, value = tensor_parallel.gather_from_sequence_parallel_region(both, group=self.group).unbind(1)
        heads_first = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        mixed = F.scaled_dot_product_attention(*heads_first, mask, is_causal=mask is None, enable_gqa=True)
        return mixed.permute(2, 0, 1, 3).flatten(2)

    def mask(self, length, packed):
        bounds = [0, length] if packed is None else sorted({*packed.cu_seqlens_q_padded.tolist(), length})
        parts = [zigzag(bounds, rank, self.ranks) for rank in range(self.ranks)]
        queries, keys = parts[self.group.rank() if self.ranks > 1 else 0][:, None], torch.cat(parts)
        sequence = partial(torch.bucketize, boundaries=torch.tensor(bounds), right=True)
        return (keys <= queries) & (sequence(keys) == sequence(queries))


if __name__ == "__main__":
    cpu_for_cuda()
    runpy.run_path(sys.argv[1], run_name="__main__")
    # gloo's threads abort the process if they free a tensor while Python shuts down.
    sys.stdout.flush()
    os._exit(0)
