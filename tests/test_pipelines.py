"""PyTorch's zero-bubble pipeline schedules, which run one backward pass for the inputs and another for the weights."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleZBVZeroBubble
from torch.distributed.tensor import DTensor

from fused_head import PolicyLoss, accelerate_model, linear_cross_entropy, token_stats

from . import dense
from .cases import make_case
from .test_work import count_matmuls

CASE = make_case(torch.float64, shape=(4, 8), width=16, vocabulary=50)


def with_entropy(hidden, weight, ids, **options):
    return PolicyLoss("cross_entropy", entropy_coef=0.3, z_loss_coef=0.1, **options)(hidden, weight, ids).loss


def with_score_ids(hidden, weight, ids, **options):
    stats = token_stats(hidden, weight, ids, score_ids=ids[..., None] // 2, **options)
    return stats.logps.mean() + stats.score_logps.mean()


def dense_with_entropy(logits, ids):
    logps, entropy, _ = dense.stats(logits, ids, ids >= 0)
    return (0.1 * logits.logsumexp(-1).square() - logps - 0.3 * entropy).mean()


# Our loss, the same from full logits, and the matmuls that several chunks take.
LOSSES = {
    "an entropy bonus": (with_entropy, dense_with_entropy, 3),
    "smoothing": (
        partial(linear_cross_entropy, label_smoothing=0.2),
        lambda logits, ids: nn.functional.cross_entropy(logits.mT, ids, label_smoothing=0.2),
        3,
    ),
    "score_ids": (
        with_score_ids,
        lambda logits, ids: 2 * logits.log_softmax(-1).gather(-1, torch.stack([ids, ids // 2], -1)).mean(),
        4,
    ),
    "support_ids": (
        lambda *call, **_: token_stats(*call, support_ids=torch.stack([call[2], 49 - call[2]], -1)).logps.mean(),
        lambda logits, ids: logits.gather(-1, torch.stack([ids, 49 - ids], -1)).log_softmax(-1)[..., 0].mean(),
        0,
    ),
}


class LastStage(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(CASE.weight.clone())

    def forward(self, hidden):
        return hidden.tanh()


@pytest.fixture
def matmuls(monkeypatch):
    return count_matmuls("torch", monkeypatch)


@pytest.fixture
def one_rank(monkeypatch):
    # Older schedules begin by greeting their neighbours, and gloo cannot send to itself.
    monkeypatch.setattr(PipelineStage, "_get_init_p2p_neighbors_ops", lambda _: [], raising=False)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_a_real_schedule(one_rank, matmuls, name, chunk_size):
    """One rank holds both stages of the V."""
    (ours, reference, count), first, last = LOSSES[name], nn.Linear(16, 16).to(CASE.weight), LastStage()
    expected = reference(last(first(CASE.hidden)) @ last.weight.T, CASE.ids)
    expected = torch.autograd.grad(expected, [first.weight, last.weight])
    example = CASE.hidden[:1].clone().requires_grad_()
    stages = [
        PipelineStage(module, index, 2, example.device, input_args=example, output_args=example)
        for index, module in enumerate((first, last))
    ]

    def loss_fn(hidden, ids):
        return ours(hidden, last.weight, ids, chunk_size=chunk_size)

    ScheduleZBVZeroBubble(stages, 4, loss_fn).step(CASE.hidden, target=CASE.ids, losses=[])
    torch.testing.assert_close((first.weight.grad, last.weight.grad), expected)
    assert sum(matmuls) == (count if chunk_size else min(count, 3)) * CASE.ids.numel() * CASE.weight.numel()


def mean_loss(logits, ids):
    return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


def of_log_probs(logits, ids):
    return logits.logsumexp(-1).square().mean() - logits.log_softmax(-1).gather(-1, ids[..., None]).mean()


ON_LOGITS = {
    "cross-entropy": mean_loss,
    "log-probs": of_log_probs,
    "smoothing": lambda logits, ids: mean_loss(logits, ids) - logits.log_softmax(-1).mean(),
    "real logits": lambda logits, ids: logits.square().mean(),
    "both": lambda logits, ids: mean_loss(logits, ids) + logits.square().mean(),
}


class HeadStage(nn.Module):
    def __init__(self, bias, offsets):
        super().__init__()
        self.head, self.offsets = nn.Linear(16, 50, bias), nn.ParameterList([*torch.randn(offsets, 50)])

    def forward(self, hidden):
        return sum(self.offsets, self.head(hidden.tanh()))


@pytest.mark.filterwarnings("ignore:fused_head formed")
@pytest.mark.parametrize("name", ON_LOGITS)
@pytest.mark.parametrize(("bias", "offsets"), [(False, 0), (True, 0), (False, 1), (True, 2)])
def test_lazy_logits_under_a_real_schedule(one_rank, name, bias, offsets):
    first, last = nn.Linear(16, 16).to(CASE.weight), HeadStage(bias, offsets).to(CASE.weight)
    weights = [first.weight, *last.parameters()]
    expected = torch.autograd.grad(ON_LOGITS[name](last(first(CASE.hidden)), CASE.ids), weights)
    example = CASE.hidden[:1].clone().requires_grad_()
    stages = [
        PipelineStage(module, index, 2, example.device, input_args=example, output_args=module(example))
        for index, module in enumerate((first, last))
    ]
    accelerate_model(last, head=last.head, engine_options={"chunk_size": 3})
    ScheduleZBVZeroBubble(stages, 4, ON_LOGITS[name]).step(
        CASE.hidden, target=CASE.ids, losses=[], return_outputs=False
    )
    torch.testing.assert_close(tuple(weight.grad for weight in weights), expected)


def reaches(node, leaf):
    children = [child for child, _ in node.next_functions if child is not None]
    return getattr(node, "variable", None) is leaf or any(reaches(child, leaf) for child in children)


def where_they_meet(node, *leaves):
    for child, _ in node.next_functions:
        if child is not None and all(reaches(child, leaf) for leaf in leaves):
            return where_they_meet(child, *leaves)
    return node


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("chunk_size", [None, 12])
def test_the_two_passes_as_torch_2_10_runs_them(one_rank, matmuls, name, chunk_size):
    """The second starts at the node where the two meet, with all its output gradients added into the first."""
    (ours, reference, count), (hidden, weight, _) = LOSSES[name], CASE.leaves()
    expected = torch.autograd.grad(reference(hidden @ weight.T, CASE.ids), [hidden, weight])
    loss, arrived = ours(hidden, weight, CASE.ids, chunk_size=chunk_size), []
    node = where_they_meet(loss.grad_fn, hidden, weight)
    assert not isinstance(node, BackwardCFunction), "torch 2.10 would free it between the passes"
    node.register_prehook(arrived.append)
    found = torch.autograd.grad(loss, hidden, retain_graph=True)
    summed = sum(each for each in arrived[0] if each is not None)
    found += torch.autograd.grad([GradientEdge(node, 0)], weight, [summed])
    torch.testing.assert_close(found, expected)
    assert sum(matmuls) == (count if chunk_size else min(count, 3)) * CASE.ids.numel() * CASE.weight.numel()


@pytest.mark.parametrize("name", ["input", "target"])
def test_a_dtensor_is_refused_with_a_remedy_that_works(one_rank, name):
    given = dict(input=CASE.hidden, linear_weight=CASE.weight, target=CASE.ids)
    distributed = DTensor.from_local(given[name], init_device_mesh(CASE.ids.device.type, (1,)))
    with pytest.raises(TypeError, match=rf"{name} is a DTensor; pass {name}.full_tensor\(\)"):
        linear_cross_entropy(**given | {name: distributed})
    assert linear_cross_entropy(**given | {name: distributed.full_tensor()}) == linear_cross_entropy(**given)
