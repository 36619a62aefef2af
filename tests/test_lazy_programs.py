"""Random programs of tensor operations give the same values and gradients on lazy and on real logits."""

import random
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from .cases import DEVICE
from .lazy_cases import formations, outcome, pair


class Reversed(torch.autograd.Function):
    """The logits as they are, in one of four ways, with another gradient."""

    @staticmethod
    def forward(ctx, logits, way):
        return [lambda: logits, logits.clone, logits.detach().clone, lambda: logits * 1][way]()

    @staticmethod
    def backward(ctx, grad_output):
        return -2 * grad_output, None


class Squares(torch.autograd.Function):
    """It saves the logits, and reads them in both passes."""

    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().mean(-1)

    @staticmethod
    def backward(ctx, grad_output):
        (logits,) = ctx.saved_tensors
        return 2 * logits * grad_output[..., None] / logits.shape[-1]


def ids_for(z):
    return (torch.arange(z.shape[:-1].numel(), device=z.device) * 7 % z.shape[-1]).view(z.shape[:-1])


def cross_entropy(z, **options):
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), ids_for(z).flatten(), **options)


def set_first_column(z):
    z[..., 0] = 0.5


# Each takes the model and some logits.
DERIVED = {
    "first rows": lambda _, z: z[: len(z) // 2 + 1] if z.dim() > 1 else z[None],
    "masked": lambda _, z: z[ids_for(z) % 2 == 0] if z.dim() > 1 else z[:],
    "flat": lambda _, z: z.reshape(-1, z.shape[-1]),
    "swapped": lambda _, z: z.transpose(0, max(z.dim() - 2, 0)),
    "prefix": lambda _, z: z[..., : max(z.shape[-1] - 2, 3)],
    "suffix": lambda _, z: z[..., -max(z.shape[-1] - 1, 3) :],
    "other view": lambda _, z: z.movedim(0, 0),
    "scaled": lambda _, z: z * 0.7,
    "capped": lambda _, z: 3 * (z / 3).tanh(),
    "biased": lambda m, z: z + m.offset[: z.shape[-1]],
    "log-probs": lambda _, z: z.log_softmax(-1),
    "negated": lambda _, z: -z,
    "clone": lambda _, z: z.clone(),
    "contiguous": lambda _, z: z.contiguous(),
    "cast": lambda _, z: z.to(torch.float64, copy=True),
    "detach": lambda _, z: z.detach(),
    "leaf": lambda _, z: z.detach().clone().requires_grad_(),
    "checkpoint": lambda _, z: checkpoint(lambda each: (each * 2).tanh(), z, use_reentrant=False),
    **{f"function {way}": lambda _, z, way=way: Reversed.apply(z, way) for way in range(4)},
}
EDITS = {
    "mul_": lambda _, z: z.mul_(1.5),
    "add_": lambda m, z: z.add_(m.offset[: z.shape[-1]]),
    "tanh_": lambda _, z: z.tanh_(),
    "clamp_": lambda _, z: z.clamp_(max=1),
    "setitem": lambda _, z: set_first_column(z),
    "unsqueeze_": lambda _, z: z.unsqueeze_(0),
}
READS = {
    "cross_entropy": cross_entropy,
    "unreduced": lambda z: cross_entropy(z, reduction="none", label_smoothing=0.1),
    "gather": lambda z: z.gather(-1, ids_for(z)[..., None]),
    "logsumexp": lambda z: z.logsumexp(-1),
    "sum": lambda z: z.log_softmax(-1).sum(-1),
    "largest": lambda z: z.detach().gather(-1, z.argmax(-1, keepdim=True)),
    "real": lambda z: z.softmax(-1)[..., 0],
    "function": Squares.apply,
    "checkpoint": lambda z: checkpoint(cross_entropy, z, use_reentrant=False),
    "reentrant": lambda z: checkpoint(cross_entropy, z, use_reentrant=True) if z.requires_grad else z.mean(),
}
KINDS = [DERIVED] * 4 + [READS] * 3 + [EDITS, {"hook": None, "retain_grad": None}]


def draw(seed):
    chance = random.Random(seed)
    kinds = [*(chance.choice(KINDS) for _ in range(chance.randint(2, 8))), READS]
    return [(kind, chance.choice(list(kind)), chance.randrange(99), chance.random() < 0.12) for kind in kinds]


def run(model, inputs, steps, autocast, before_reading_all=lambda: None):
    """The results, the parameters' gradients, and the gradients that hooks and `retain_grad` saw."""
    results, seen, retained = [], {}, []

    def hook(place):
        return lambda grad: None if grad is None else 3 * seen.setdefault(place, grad.clone())

    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        # A linear layer's own output may be a view, and autograd drops the hooks of a view that is edited.
        logits = [model(inputs).clone()]
        for place, (kind, name, choice, without_grad) in enumerate(steps):
            z = logits[-1 - choice % min(len(logits), 3)]
            with torch.no_grad() if without_grad else nullcontext():
                if kind is DERIVED:
                    logits.append(kind[name](model, z))
                elif kind is READS:
                    results.append(kind[name](z))
                elif kind is EDITS:
                    kind[name](model, z)
                elif z.grad_fn and name == "hook":
                    z.register_hook(hook(place))
                elif z.requires_grad:
                    retained.append(z.retain_grad() or z)
    values, gradients = outcome(model, results)
    before_reading_all()
    watched = [seen[place] for place in sorted(seen)] + [z.grad for z in retained if z.grad is not None]
    return values, gradients, watched, [z.detach() + 0 for z in logits]


def compare(seed, autocast):
    """Whether ours ran the program with no logits. None if it is no valid program, or is rightly refused."""
    steps, (stock, ours, inputs, _) = draw(seed), pair(torch.float32 if autocast else torch.float64)
    try:
        expected = run(stock, inputs, steps, autocast)
    except RuntimeError:
        return None
    try:
        with formations() as formed:
            found = run(ours, inputs, steps, autocast, lambda: formed.append(None))
    except RuntimeError as error:
        assert "cannot change their shape in place" in str(error) and "unsqueeze_" in [step[1] for step in steps]
        return None
    story = f"seed {seed}: {[step[1:] for step in steps]}"
    if not autocast:
        torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-9, msg=lambda text: f"{story}\n{text}")
    else:
        exact = run(pair()[0], inputs.double(), steps, autocast=False)
        for own, theirs, truth in zip(found, expected, exact, strict=True):
            assert [each.dtype for each in own] == [each.dtype for each in theirs], story
            own, theirs, truth = (
                torch.cat([each.flatten().double() for each in [*part, inputs[0, 0]]]) for part in (own, theirs, truth)
            )
            assert (own - truth).norm() <= 3 * (theirs - truth).norm() + 2**-7 * truth.norm(), story
    return formed[0] is None


@pytest.mark.parametrize(
    ("autocast", "seeds"),
    [(False, range(400)), (True, range(80)), pytest.param(False, range(400, 8000), marks=pytest.mark.slow)],
    ids=["float64", "autocast", "many"],
)
def test_random_programs(autocast, seeds, monkeypatch):
    # Another test's import would leave only the path for pipelines tested.
    monkeypatch.delitem(sys.modules, "torch.distributed.pipelining", raising=False)
    outcomes = [compare(seed, autocast) for seed in seeds]
    assert outcomes.count(None) < len(seeds) / 3 and outcomes.count(True) > len(seeds) / 20
