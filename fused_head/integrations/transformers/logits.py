"""What a model does to its head's output, found by handing it known logits. Configs spell this too many ways."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ... import Head

# Under any cap the first is on the straight part of the tanh, and the second on the flat part.
TINY, HUGE = 2.0**-20, 2.0**30


class Unreproducible(ValueError):
    """The model's logits are not those of a `Head`."""


def known_logits(vocabulary: int, like: Tensor) -> Tensor:
    """Four positions: one shows the scale, one the cap, and two ramps show anything else."""
    ramp = torch.linspace(-100, 100, vocabulary, device=like.device, dtype=torch.promote_types(like.dtype, torch.float))
    return torch.stack([torch.full_like(ramp, TINY), torch.full_like(ramp, HUGE), ramp, -ramp / 7])[None]


@dataclass(frozen=True)
class Transform:
    logit_scale: float
    softcap: float | None

    @classmethod
    def fit(cls, given: Tensor, logits: Tensor) -> "Transform":
        """The scale and the cap that turn the known logits `given` into the model's `logits`."""
        if logits.shape != given.shape:
            raise Unreproducible(
                f"it turns the head's output {tuple(given.shape)} into logits {tuple(logits.shape)}; if the head is "
                "a slice of the vocabulary, call the loss yourself with Head(slice, group=group)"
            )
        scale, top = logits[0, 0].median().item() / TINY, logits[0, 1].median().item()
        transform = cls(scale, top if top < scale * HUGE / 2 else None)
        if not scale > 0 or not transform.explains(given, logits):
            raise Unreproducible(
                "it changes the head's output by more than a scale and a soft cap, such as by masking tokens; remove "
                "the hook or wrapper that does so, or use the model's own logits"
            )
        return transform

    def explains(self, given: Tensor, logits: Tensor) -> bool:
        return logits.shape == given.shape and bool(self.matches(given, logits).all())

    def matches(self, given: Tensor, logits: Tensor) -> Tensor:
        expected = given.to(logits.device) * self.logit_scale
        if self.softcap is not None:
            expected = self.softcap * (expected / self.softcap).tanh()
        rtol = 8 * max(torch.finfo(logits.dtype).eps, 1e-7)
        return torch.isclose(logits.to(expected.dtype), expected, rtol=rtol, atol=0)

    def onto(self, head: Head) -> Head:
        return replace(head, logit_scale=self.logit_scale, softcap=self.softcap)
