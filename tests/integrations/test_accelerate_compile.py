"""`accelerate_model` under `torch.compile`, against the stock model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from fused_head import accelerate_model

from ..lazy_cases import VOCABULARY, formations, outcome, pair
from ..test_lazy_programs import Reversed, Squares
from .models import batch, tiny
from .test_accelerate_model import accelerated, assert_same, with_lora


def compiled(function, vocabulary, fullgraph=True):
    """The function, and a list that gets the shape of any logits that its graphs compute."""
    shapes = []

    def note_logits(graph, _):
        for node in graph.graph.nodes:
            shape = getattr(node.meta.get("val"), "shape", ())
            if node.target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and shape[-1] == vocabulary:
                shapes.append(shape)
        return graph

    torch.compiler.reset()
    return torch.compile(function, backend=aot_autograd(fw_compiler=note_logits), fullgraph=fullgraph), shapes


@pytest.mark.parametrize(
    ("kind", "fullgraph"), [("gemma2", True), ("granite", False), pytest.param("lora", True, marks=pytest.mark.slow)]
)
def test_the_models_own_loss(kind, fullgraph):
    stock = (with_lora(tiny()) if kind == "lora" else tiny(kind)).train()
    ours = accelerated(stock)
    graph, shapes = compiled(ours, 101, fullgraph)
    for seed, count in enumerate([40, 25]):
        inputs = batch(seed) | dict(num_items_in_batch=torch.tensor(count))
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            found, expected = graph(**inputs), stock(**inputs)
        assert_same(ours, found.loss, stock, expected.loss)
        assert torch.equal(found.logits.argmax(-1), expected.logits.argmax(-1)) and not shapes


def loss_of(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


def edited(logits, ids):
    earlier = logits[:, 1:]
    logits[..., 3] = -4.0
    return loss_of(earlier, ids[:, 1:])


def edited_as_data(logits, ids):
    logits.data[..., 3] = -4.0
    return loss_of(logits, ids)


def hooked(logits, ids):
    logits.register_hook(lambda grad: 3 * grad)
    return loss_of(logits, ids)


@pytest.mark.parametrize(
    ("loss", "fused"),
    [
        (lambda logits, ids: (logits[:, 1:] / 0.7).log_softmax(-1).gather(-1, ids[:, 1:, None]), True),
        (lambda logits, ids: (1 - logits.split(2)[0].unflatten(0, (1, 2)).norm(dim=-1), logits**2, 2 / logits), False),
        (edited, False),
        (edited_as_data, False),
        (lambda logits, ids: loss_of(Reversed.apply(logits, 0), ids), False),
        (lambda logits, ids: loss_of(Reversed.apply(logits, 1) * 2, ids), False),
        (lambda logits, ids: (Squares.apply(logits), checkpoint(loss_of, logits, ids, use_reentrant=False)), False),
        pytest.param(
            hooked, False, marks=pytest.mark.skipif(torch.__version__ < "2.11", reason="nor can real logits be hooked")
        ),
    ],
    ids=[
        "log-probs",
        "methods in Python",
        "edited",
        "edited as data",
        "returned by a function",
        "copied by a function",
        "read in a subgraph",
        "hooked",
    ],
)
def test_a_loss_outside_the_model_and_inside_the_graph(loss, fused):
    stock, ours, inputs, ids = pair()
    graph, shapes = compiled(lambda inputs: loss(ours(inputs), ids), VOCABULARY)
    torch.testing.assert_close(outcome(ours, graph(inputs)), outcome(stock, loss(stock(inputs), ids)))
    assert (not shapes) == fused


def test_operators_in_place_where_the_graph_may_break():
    def loss(logits):
        logits *= 3
        logits /= 0.7
        logits[0] += 1
        logits[..., :3] -= 2
        logits %= 5
        return loss_of(logits, ids)

    stock, ours, inputs, ids = pair()
    graph = compiled(lambda inputs: loss(ours(inputs)), VOCABULARY, fullgraph=False)[0]
    torch.testing.assert_close(outcome(ours, graph(inputs)), outcome(stock, loss(stock(inputs))))


@pytest.mark.parametrize("what", ["model", "loss"])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_only_one_of_the_model_and_the_loss_is_compiled(what, fullgraph):
    stock, ours, inputs, ids = pair()
    model = compiled(ours, VOCABULARY, fullgraph)[0] if what == "model" else ours
    loss = compiled(loss_of, VOCABULARY, fullgraph)[0] if what == "loss" else loss_of
    for scale in (1, 2):
        with formations() as formed, torch.compiler.set_stance("default" if scale == 1 else "fail_on_recompile"):
            found = outcome(ours, loss(model(scale * inputs), ids))
        torch.testing.assert_close(found, outcome(stock, loss_of(stock(scale * inputs), ids)))
        assert bool(formed) == fullgraph


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_reads_a_view_of_lazy_logits(dynamic):
    def loss(logits):
        return (1 - logits.split(2)[0]) ** 2, logits.logsumexp(-1)

    torch.compiler.reset()
    (stock, ours, inputs, _), graph = pair(), torch.compile(loss, fullgraph=True, dynamic=dynamic)
    for scale in (1, 2):
        found, expected = graph(ours(scale * inputs)[:, 1:]), loss(stock(scale * inputs)[:, 1:])
        torch.testing.assert_close(outcome(ours, found), outcome(stock, expected))


class WithLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs, ids):
        logits = (self.model(inputs) * 2).tanh() * 3
        return loss_of(logits, ids), logits


def test_the_logits_that_a_whole_graph_returns_beside_its_loss():
    stock, _, inputs, ids = pair()
    stock = WithLoss(stock)
    ours = copy.deepcopy(stock)
    graph, shapes = compiled(accelerate_model(ours, head=ours.model.head), VOCABULARY)
    found, expected = ([loss, logits.sin()] for loss, logits in (graph(inputs, ids), stock(inputs, ids)))
    torch.testing.assert_close(outcome(ours, found), outcome(stock, expected))
    assert not shapes
    with pytest.raises(RuntimeError, match="An autograd function cannot take the logits"):
        Reversed.apply(graph(inputs, ids)[1], 1)
    second = torch.compile(lambda logits: logits.sin(), backend="eager")
    with pytest.raises(Exception, match=r"Pass it logits.clone\(\)"):
        second(graph(inputs, ids)[1])
    torch.testing.assert_close(second(graph(inputs, ids)[1].clone()), stock(inputs, ids)[1].sin())
    _, logits = graph(inputs, ids)
    torch.optim.SGD(ours.parameters(), lr=1.0).step()
    with pytest.raises(RuntimeError, match="weight has changed"):
        logits.argmax(-1)
