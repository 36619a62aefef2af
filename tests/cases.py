"""A batch to test on, ways to run it through the package and the oracle, and the comparison of the two."""

from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch

from fused_head import Head, PolicyLoss, token_stats

from . import dense

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRUNCATION = ("top_k", "top_p", "support_ids")
GRADIENTS = ("d_hidden", "d_weight", "d_bias")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Each gives the same values in another layout.
VIEWS = {
    "sliced": lambda t: torch.cat([t, t], 1)[:, : t.shape[1]],
    "strided": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda t: t.mT.contiguous().mT,
    "odd offset": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view_as(t),
}


@dataclass(frozen=True)
class Case:
    hidden: torch.Tensor
    weight: torch.Tensor
    ids: torch.Tensor
    mask: torch.Tensor
    bias: torch.Tensor | None = None
    transform: dict = field(default_factory=dict)
    temperature: float | torch.Tensor = 1.0
    skew: float = 1.0  # moves a factor from the oracle's weight to its hidden states, which changes only the rounding

    def but(self, **changes):
        return replace(self, **changes)

    def leaves(self, dtype=None):
        tensors = (self.hidden, self.weight, self.bias)
        return [None if t is None else t.detach().to(dtype or t.dtype).requires_grad_() for t in tensors]

    def logits(self, leaves=None):
        hidden, weight, *bias = leaves or self.leaves(torch.float64)
        return dense.logits_of(
            hidden * self.skew, weight / self.skew, *bias, **self.transform, temperature=self.temperature
        )

    def noise(self, seed, shape=None):
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(shape or self.ids.shape, generator=generator).to(DEVICE)

    def rollout(self, *names):
        """A loss call's tensors: advantages for each sequence, and the named log-probs, near the policy's own."""
        logps = dense.stats(self.logits(), self.ids, self.mask)[0].detach().float()
        signs = torch.tensor([1.0, -1.0], device=DEVICE).repeat(len(logps))[: len(logps)]
        tensors = {f"{name}_logps": logps + 0.3 * self.noise(sum(name.encode())) for name in names}
        return {"advantages": signs * (0.5 + self.noise(1, (len(logps),)).abs()), **tensors}

    def sampler(self, count=6):
        """What `score_centering` takes, from a sampler whose logits are the policy's plus noise. Some ids are -1."""
        logits = self.logits().detach()
        logps = (logits + self.noise(6, logits.shape)).log_softmax(-1).float()
        best, ids = logps.topk(count)
        ids[:, ::2, -2:], best[:, ::2, -2:] = -1, 0
        return dict(gen_logps=logps.gather(-1, self.ids[..., None])[..., 0], score_ids=ids, gen_score_logps=best)


def make_case(dtype=torch.float32, shape=(4, 9), width=40, vocabulary=300, spread=2.5, bias=False, seed=0, **transform):
    """Targets are sampled from the softmax, and about a fifth of the positions are masked."""
    generator = torch.Generator().manual_seed(seed)
    hidden = (spread * torch.randn(*shape, width, generator=generator)).to(dtype)
    weight = (torch.randn(vocabulary, width, generator=generator) / width**0.5).to(dtype)
    offsets = torch.randn(vocabulary, generator=generator).to(dtype) if bias else None
    # Small cases are the same on every device. Large ones would take too long to draw on the CPU.
    place = DEVICE if hidden[..., 0].numel() * vocabulary > 2**22 else "cpu"
    probabilities = (hidden.to(place).float() @ weight.to(place).float().T).softmax(-1).flatten(0, -2)
    sampler = generator if place == "cpu" else torch.Generator(place).manual_seed(seed)
    ids = torch.multinomial(probabilities, 1, generator=sampler).view(shape)
    mask = torch.rand(shape, generator=generator) < 0.8
    return Case(*(None if t is None else t.to(DEVICE) for t in (hidden, weight, ids, mask, offsets)), transform)


def results(loss, leaves, /, **values):
    gradients = torch.autograd.grad(loss, [leaf for leaf in leaves if leaf is not None])
    # An output that is None fails here.
    values = {name: value.detach() for name, value in values.items()}
    return values | dict(zip(GRADIENTS, gradients, strict=False))


def probe_loss(case, outputs, stats):
    """A loss with a different gradient at each token, for the outputs that `outputs` names."""
    return sum((stats[name] * case.noise(len(name))).sum() for name in outputs)


def our_stats(case, outputs=("logps",), **options):
    hidden, weight, bias = leaves = case.leaves()
    head = Head(weight, bias=bias, **case.transform)
    options = {"mask": case.mask, "temperature": case.temperature, "full_logps": True} | options
    found = token_stats(hidden, head, case.ids, **options)
    stats = {name: getattr(found, name) for name in ("logps", "entropy", *["full_logps"] * options["full_logps"])}
    return results(probe_loss(case, outputs, stats), leaves, **stats)


def dense_stats(case, dtype, outputs=("logps",), **options):
    leaves = case.leaves(dtype)
    truncation = {name: options.get(name) for name in TRUNCATION}
    values = dense.stats(case.logits(leaves), case.ids, case.mask, **truncation)
    stats = dict(zip(("logps", "entropy", "full_logps"), values, strict=True))
    return results(probe_loss(case, outputs, stats), leaves, **stats)


def our_loss(case, kind, inputs, scale=1.0, **options):
    hidden, weight, bias = leaves = case.leaves()
    head = Head(weight, bias=bias, **case.transform)
    inputs = {"mask": case.mask, "temperature": case.temperature} | inputs
    out = PolicyLoss(kind, **options)(hidden, head, case.ids, **inputs)
    entropy = {} if options.get("metrics") == "none" else {"entropy": out.entropy}
    return results(out.loss * scale, leaves, loss=out.loss, logps=out.logps, **entropy)


def dense_loss(case, dtype, kind, inputs, scale=1.0, **options):
    leaves = case.leaves(dtype)
    truncation = {name: (options | inputs).get(name) for name in TRUNCATION}
    stats, more = dense.stats(logits := case.logits(leaves), case.ids, case.mask, **truncation), {}
    if kind == "score_centering" or "z_loss_coef" in options:
        ids = inputs.get("score_ids", case.ids[..., None])
        scored, _, more["logsumexp"] = dense.more_stats(logits, case.ids, case.mask, ids, 1, **truncation)
    if kind == "score_centering":
        sampler = (inputs[name] for name in ("gen_logps", "score_ids", "gen_score_logps"))
        more["policy"] = dense.score_centering(options, stats[0], scored, inputs["advantages"][:, None], *sampler)
    loss = dense.loss(kind, options, *stats, case.mask, **inputs, **more)
    return results(loss * scale, leaves, loss=loss, logps=stats[0], entropy=stats[1])


def relative_error(found, exact):
    return float((found.double() - exact).norm() / exact.norm().clamp(min=1e-300))


# An error may be this many times dense PyTorch's own, or this many machine epsilons, since dense PyTorch can be lucky
# on a small problem. In 16 bits we round three times. In 32 and 64 the error is that of the logits, whose sums run in
# another order; in 64 the oracle is as far from the truth as we are.
TOLERANCES = {
    torch.bfloat16: dict(times_dense=1.25, epsilons=0.75),
    torch.float16: dict(times_dense=1.25, epsilons=0.75),
    torch.float32: dict(times_dense=4, epsilons=16),
    torch.float64: dict(times_dense=8, epsilons=16),
}


def size_of(name, exact):
    """What an epsilon is relative to. The loss and the entropy are differences of terms the size of a log-prob."""
    terms = {"loss": lambda: exact["logps"].abs().max(), "entropy": lambda: exact["logps"].norm() / 8}
    return max(exact[name].norm(), terms[name]()) if name in terms else exact[name].norm()


def dense_error(name, exact, runs, dtype):
    """The worst of dense PyTorch's L2 errors. That in float64 is float32's, scaled by the two precisions."""
    measured = torch.float32 if dtype == torch.float64 else dtype
    error = max((run[name].double() - exact[name]).norm() for run in runs(measured))
    return error * torch.finfo(dtype).eps / torch.finfo(measured).eps


def assert_matches(ours, oracle, dtype, twins=()):
    """Hold `ours` to TOLERANCES against float64. `oracle` runs dense PyTorch in a given dtype, and so do `twins`.

    Values must be as good as float32's whatever the inputs, and gradients as good as those of the inputs' dtype.
    """
    exact, runs = oracle(torch.float64), cache(lambda each: [run(each) for run in (oracle, *twins)])
    assert ours
    for name, found in ours.items():
        within = dtype if name.startswith("d_") else torch.promote_types(dtype, torch.float32)
        bound = max(
            TOLERANCES[within]["times_dense"] * dense_error(name, exact, runs, within),
            TOLERANCES[within]["epsilons"] * torch.finfo(within).eps * size_of(name, exact),
        )
        error = (found.double() - exact[name]).norm()
        assert found.shape == exact[name].shape and error <= bound, f"{name}: error {error:.2e}, bound {bound:.2e}"


def check_stats(case, outputs=("logps",), **options):
    ours = our_stats(case, outputs, **options)
    assert_matches(ours, lambda dtype: dense_stats(case, dtype, outputs, **options), case.hidden.dtype)
    return ours


def check_loss(case, kind, inputs, skews=(), **options):
    ours = our_loss(case, kind, inputs, **options)
    oracle, *twins = (
        partial(dense_loss, case.but(skew=each), kind=kind, inputs=inputs, **options) for each in (1.0, *skews)
    )
    assert_matches(ours, oracle, case.hidden.dtype, twins)
    return ours


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        assert torch.equal(found[name], expected[name]), name
