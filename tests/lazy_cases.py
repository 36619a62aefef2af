"""A model that is little more than its head, with lazy logits and with real ones."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import nn

from fused_head import accelerate_model
from fused_head.lazy.record import HeadCall

from .cases import DEVICE

ROWS, LENGTH, WIDTH, VOCABULARY = 3, 5, 8, 23


class Model(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.trunk, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=bias)
        self.offset = nn.Parameter(torch.randn(VOCABULARY))

    def forward(self, inputs):
        return self.head(3 * self.trunk(inputs))


def pair(dtype=torch.float64, chunk_size=1000, backend="auto", **options):
    """The stock model, its accelerated copy, their input, and ids. Under this `chunk_size`, nothing warns."""
    torch.manual_seed(0)
    stock = Model().to(DEVICE, dtype)
    ours = copy.deepcopy(stock)
    accelerate_model(ours, head=ours.head, engine_options=dict(chunk_size=chunk_size, backend=backend), **options)
    inputs = torch.randn(ROWS, LENGTH, WIDTH).to(DEVICE, dtype)
    return stock, ours, inputs, torch.randint(VOCABULARY - 3, (ROWS, LENGTH)).to(DEVICE)


@contextmanager
def formations():
    """A list that gets the operation's name whenever a head's logits are formed."""
    names = []
    with patch.object(HeadCall, "warn_of_full_logits", lambda call, *_: names.append(call.operation)):
        yield names


def outcome(model, results):
    """`results`, and every parameter's gradient of a weighted sum of them."""
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    terms = [
        (values * torch.linspace(1, 2, values.numel(), device=values.device).view(values.shape)).sum()
        for values in results
        if values.requires_grad
    ]
    model.zero_grad()
    if terms:
        sum(terms).backward()
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in model.parameters()]
    return [values.detach() for values in results], gradients


def check(program, fused=True):
    """`program(model, logits, ids)` gives the same on both models. If `fused`, ours forms no logits."""
    stock, ours, inputs, ids = pair()
    with formations() as formed:
        found = outcome(ours, program(ours, ours(inputs), ids))
    torch.testing.assert_close(found, outcome(stock, program(stock, stock(inputs), ids)), rtol=1e-9, atol=1e-10)
    assert (not formed) == fused, formed
    return formed
