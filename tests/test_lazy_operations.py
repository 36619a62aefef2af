"""Each operation that lazy logits record or answer, and its near misses, against real logits in float64."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from fused_head.lazy import reads

from .lazy_cases import VOCABULARY, check, formations, pair


def mean_loss(logits, ids):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), ids.reshape(-1))


def ignoring(ids):
    return ids.masked_fill(ids % 3 == 0, -100)


# Each is an expression in the logits z and the ids y, with the model m.
RECORDED = [
    "z[:, :-1], y[:, 1:]",
    "z[..., :-1, :].contiguous(), y[:, 1:]",
    "z[y > 5], y[y > 5]",
    "z[:, torch.tensor([3, 1])], y[:, :2]",
    "z[[2, 0], -1], y[0, :2]",
    "z[None, 1], y[1]",
    "z[...], y",
    "z.view(-1, V), y",
    "z.flatten(0, 1).unflatten(0, (5, 3)).unsqueeze(0).squeeze(0), y",
    "z.narrow(1, 1, 2).select(0, 1), y[0, :2]",
    "z.index_select(0, y[0, :2] % 3), y[:2]",
    "z.chunk(2, dim=1)[1], y[:, :2]",
    "torch.split(z, 2)[0], y[:2]",
    "list(z)[1], y[1]",
    "z.transpose(0, 1), y",
    "z.permute(2, 0, 1).permute((2, 1, 0)), y",
    "z.to(torch.float64, copy=True).clone().to(z.device), y",
    "z * 2 / 3, y",
    "torch.mul(0.5, z) / torch.tensor(0.7, dtype=z.dtype), y",
    "z.mul_(2).div_(3), y",
    "torch.tanh(z / 4) * 4, y",
    "(2 * z).tanh() * 5 / 0.7, y",
    "z[..., :20], y",
    "z[:, 1:, : V - 2] * 2, y[:, 1:]",
    "z * 2 + m.offset, y",
    "m.offset[None] + z, y",
    "z.add_(m.offset, alpha=2)[..., :20], y",
    "z.log_softmax(-1), y",
    "-(-F.log_softmax(z, dim=2)), y",
]
NOT_RECORDED = [
    "z[..., 1:], y",
    "z[..., ::1, :][..., torch.arange(V).flip(0)], y",
    "z[True], y",
    "z.view(15, 1, V, 1)[..., 0], y",
    "z.reshape(V, 15), y.new_zeros(V)",
    "z.narrow(-1, 1, 21), y",
    "z.transpose(1, 2), y.new_zeros(3, V)",
    "z * -1, y",
    "z * 0, y",
    "z * m.offset[0], y",
    "z * m.offset, y",
    "z.div(2, rounding_mode='floor'), y",
    "2 / z, y",
    "z + 1, y",
    "z + z, y",
    "z.add(2, m.offset), y",
    "z + m.offset[:5, None], y",
    "z.tanh() + m.offset, y",
    "z.tanh().tanh(), y",
    "z.log_softmax(1), y",
    "z.log_softmax(-1)[..., :20], y",
    "z.log_softmax(-1) * 2, y",
    "z.log_softmax(-1).tanh(), y",
    "z.long().double(), y",
]
ANSWERED = [
    *(f"F.cross_entropy(z.flatten(0, 1), ignoring(y).flatten(), reduction='{how}')" for how in ("mean", "sum", "none")),
    "F.cross_entropy(z.transpose(1, 2), y, m.offset.detach().abs(), reduction='none', label_smoothing=0.2)",
    "torch.nn.CrossEntropyLoss(ignore_index=3)(z[0], y[0])",
    "F.cross_entropy(z[0, 0], y[0, 0])",
    "F.nll_loss(z.log_softmax(-1).view(-1, V), ignoring(y).view(-1))",
    "F.nll_loss(z.transpose(1, 2).log_softmax(1), y)",
    "z.gather(-1, y[..., None])",
    "torch.gather(z.log_softmax(-1), dim=2, index=y[..., None])",
    "torch.take_along_dim(-z.log_softmax(-1), y[..., None] - 5, dim=-1)",
    "z.transpose(1, 2).gather(1, y[:, None])",
    "z.logsumexp(-1), torch.logsumexp(z.tanh(), dim=[2], keepdim=True)",
    "z.gather(2, y[..., None])[..., 0] - z.logsumexp(2)",
    "z.detach().max(-1)[0], z.detach().max(-1).indices, torch.max((z / 2).detach(), dim=2, keepdim=True).indices",
    "z.argmax(-1), torch.argmax(z.detach().log_softmax(-1), dim=2, keepdim=True)",
    "(2 * z).log_softmax(-1).sum(-1), (-z.log_softmax(-1)).mean(dim=-1, keepdim=True)",
    "z.tanh().log_softmax(-1).sum(dim=-1, keepdim=True, dtype=torch.float64)",
    "z.detach().logsumexp(-1), z.logsumexp(-1)",
    "z.mean(-1), (z * 2 + m.offset)[..., :20].sum(2, keepdim=True), z.transpose(1, 2).mean(1)",
    "(z.tanh() * 3).mean(-1), z.tanh().sum(-1)",
    "z.split(2)[1].mean(), torch.mean(z.tanh()), z.log_softmax(-1).mean()",
    "(z.logsumexp(-1), *(part.logsumexp(-1) for part in [*z.chunk(2, dim=1), *z.unbind(-2), 2 * list(z)[1]]))",
]
NOT_ANSWERED = [
    "F.cross_entropy(z[0], y[0, :, None].expand(5, V).double().softmax(-1))",
    "F.cross_entropy(z, y.new_zeros(3, V))",
    "F.nll_loss(z[0], y[0])",
    "F.nll_loss(-z[0].log_softmax(-1), y[0])",
    "z.gather(-1, torch.stack([y, y], -1))",
    "z.gather(-1, y[:2, :, None])",
    "z.gather(1, y[..., None] % 5)",
    "z.logsumexp(1), z.logsumexp((1, 2))",
    "z.log_softmax(-1).logsumexp(-1)",
    "z.argmax(), z.argmax(1)",
    "z.max(-1).values",
    "z.detach().max(), z.detach().max(1).values, z.detach().max(z.detach() * 2)",
    "(-z.log_softmax(-1)).argmax(-1)",
    "z.log_softmax(-1).sum()",
    "z.sum(1)",
    "z.mean((0, 2))",
    "z.mean(None, keepdim=True)",
    "z.logsumexp(-1) * torch.tensor([z.detach()[0, 0, 1], z.detach()[1, 2, 3]], dtype=z.dtype).sum().item()",
]


def program(text, then=lambda *results: results):
    def run(m, z, y):
        results = eval(text, dict(torch=torch, F=F, V=VOCABULARY, ignoring=ignoring, m=m, z=z, y=y))
        return then(*results if isinstance(results, tuple) else [results])

    return run


@pytest.mark.parametrize("text", RECORDED + NOT_RECORDED)
def test_a_loss_after_an_operation(text):
    check(program(text, mean_loss), fused=text in RECORDED)


@pytest.mark.parametrize("text", RECORDED)
def test_a_recorded_operation_gives_real_entries_too(text):
    check(program(text, lambda logits, _: logits.sin()), fused=False)


@pytest.mark.parametrize("text", ANSWERED + NOT_ANSWERED)
def test_a_read(text):
    check(program(text), fused=text in ANSWERED)


@pytest.mark.parametrize(
    "text", ["z.data * 2", "z.data.sin()", "z.data.repeat(2, 1, 1)[3:].flip(1)[:]", "z.data.clone()"]
)
def test_new_data_replaces_the_entries_but_not_an_earlier_view(text):
    def run(m, z, y):
        earlier = z.detach()[1:]
        z.data = eval(text)
        return mean_loss(z, y), earlier.sin()

    check(run, fused=False)


def test_trls_log_probs_and_the_mean_logit_take_one_pass():
    text = "z.mean(-1), z.gather(-1, y[..., None])[..., 0] - torch.stack([row.logsumexp(-1) for row in z])"
    with patch.object(reads, "token_stats", wraps=reads.token_stats) as passes:
        check(program(text))
    assert passes.call_count == 1


def test_the_full_tensor_of_a_sharded_head_is_lazy():
    stock, ours, inputs, ids = pair()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallelize_module(ours.cpu().head, DeviceMesh("cpu", [0]), ColwiseParallel(use_local_output=False))
        with formations() as formed:
            found = mean_loss(ours(inputs.cpu()).full_tensor(), ids.cpu())
            found.backward()
        gradients = [ours.trunk.weight.grad, ours.head.weight.grad.to_local()]
    finally:
        dist.destroy_process_group()
    (expected := mean_loss(stock(inputs), ids)).backward()
    expected_gradients = [stock.trunk.weight.grad, stock.head.weight.grad]
    torch.testing.assert_close((found, gradients), (expected, expected_gradients), check_device=False)
    assert not formed


def test_an_id_out_of_range_is_refused():
    with pytest.raises(ValueError, match="holds -1 at a live position"):
        check(program("z.gather(-1, ignoring(y)[..., None])"))
