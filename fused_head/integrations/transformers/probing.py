"""What a model does to its head's output, found by handing it known logits. Configs spell this too many ways."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...engine import Head
from ...engine.ranks import is_distributed
from ...stats import token_stats
from .interception import has_own_forward, instead_of_forward, local_problem

# Under any cap the first is on the straight part of the tanh, and the second on the flat part.
TINY, HUGE = 2.0**-20, 2.0**30
POSITIONS = 4


@dataclass(frozen=True)
class Transform:
    logit_scale: float
    softcap: float | None
    own_forward: bool  # whether the head had a replaced forward, which was then seen to be linear

    def onto(self, head: Head) -> Head:
        return replace(head, logit_scale=self.logit_scale, softcap=self.softcap)

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits * self.logit_scale
        return logits if self.softcap is None else self.softcap * (logits / self.softcap).tanh()


def probe(model: Any) -> Transform:
    """Raises, and leaves the model as it was, if a scale and a cap do not reproduce its logits."""
    module, given = model.get_output_embeddings(), []

    def known_logits(hidden: Tensor) -> Tensor:
        given.append(_pattern(_checked_output(module, real_forward, hidden)))
        return given[-1].clone()

    ids = torch.arange(POSITIONS, device=_input_device(model))[None]
    with torch.no_grad(), _evaluating(model), instead_of_forward(module, known_logits) as real_forward:
        logits = model(input_ids=ids, return_dict=True).logits
    if len(given) != 1:
        raise ValueError(f"it calls get_output_embeddings() {len(given)} times in a forward pass, and not once")
    if logits.shape != given[0].shape:
        raise ValueError(f"it turns the head's output {tuple(given[0].shape)} into logits {tuple(logits.shape)}")
    scale, top = logits[0, 0].median().item() / TINY, logits[0, 1].median().item()
    transform = Transform(scale, top if top < scale * HUGE / 2 else None, has_own_forward(module))
    expected, rounding = transform(given[0].to(logits.device)), max(torch.finfo(logits.dtype).eps, 1e-7)
    if not scale > 0 or not torch.allclose(logits.to(expected.dtype), expected, rtol=8 * rounding, atol=0):
        raise ValueError("it changes the head's output by more than a scale and a soft cap, such as by masking tokens")
    return transform


def _checked_output(module: nn.Module, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
    """The head's real output, on an input strong enough to show that we read the head rightly."""
    if is_distributed(hidden):
        raise ValueError("its head is tensor-parallel already; call attach before parallelize_module")
    if hidden.shape[:-1] != (1, POSITIONS):
        raise ValueError(f"its head takes {tuple(hidden.shape)} for input_ids of {(1, POSITIONS)}")
    noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(hidden)
    head, output = local_problem(module, noise)[1], forward(noise)
    ours = token_stats(noise, head, output.argmax(-1), backend="torch")
    theirs = output.float().log_softmax(-1).amax(-1)
    # The worst that 16-bit logits, or TF32, could do.
    if not (ours.logps - theirs).abs().max() <= 2**-6 * output.abs().max() + 1e-5:
        raise ValueError("the forward of its head is not the linear map of that head's weight")
    return output


def _pattern(like: Tensor) -> Tensor:
    logits = torch.empty_like(like, dtype=torch.promote_types(like.dtype, torch.float32))
    ramp = torch.linspace(-100, 100, like.shape[-1], device=like.device)
    logits[0, 0], logits[0, 1], logits[0, 2], logits[0, 3] = TINY, HUGE, ramp, -ramp / 7
    return logits


def _input_device(model: Any) -> torch.device:
    embeddings = model.get_input_embeddings()
    # accelerate moves the inputs of an offloaded module itself.
    if hasattr(embeddings, "_hf_hook"):
        return torch.device("cpu")
    if embeddings.weight.is_meta:
        raise ValueError("it is on the meta device; load its weights onto a real device first")
    return embeddings.weight.device


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
