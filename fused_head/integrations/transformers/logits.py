"""What a model does to its head's output, found by handing it known logits. Configs spell this too many ways."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ... import Head

# Under any cap the first is on the straight part of the tanh, and the second on the flat part.
TINY, HUGE = 2.0**-20, 2.0**30
SCALE_SETTINGS = (
    "logit_scale",
    "logits_scaling",
    "lm_head_multiplier",
    "output_multiplier",
    "logits_mup_width_multiplier",
)
CAP_SETTINGS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


class Unreproducible(ValueError):
    """The model's logits are not those of a `Head`."""


def known_logits(vocabulary: int, like: Tensor) -> Tensor:
    """Four positions: one shows the scale, one the cap, and two ramps show anything else."""
    ramp = torch.linspace(-100, 100, vocabulary, device=like.device, dtype=torch.promote_types(like.dtype, torch.float))
    return torch.stack([torch.full_like(ramp, TINY), torch.full_like(ramp, HUGE), ramp, -ramp / 7])[None]


def logit_settings(config: Any) -> list[str]:
    """The settings by which transformers' own families change their logits, for a model that cannot be probed."""
    config = config.get_text_config()
    neutral = dict.fromkeys(SCALE_SETTINGS, 1) | dict.fromkeys(CAP_SETTINGS, 0)
    neutral["unpadded_vocab_size"] = getattr(config, "vocab_size", 0)
    values = {name: getattr(config, name, None) for name in neutral}
    return [f"{name}={value}" for name, value in values.items() if isinstance(value, Real) and value != neutral[name]]


@dataclass(frozen=True)
class Transform:
    """`vocab_size` is set if the model keeps only that many logits, and drops those of its head's padding."""

    logit_scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items() if value is not None)

    @classmethod
    def fit(cls, given: Tensor, logits: Tensor) -> "Transform":
        """What turns the known logits `given` into the model's `logits`."""
        if logits.shape[:-1] != given.shape[:-1] or logits.shape[-1] > given.shape[-1]:
            raise Unreproducible(
                f"it turns the head's output {tuple(given.shape)} into logits {tuple(logits.shape)}; if the head is "
                "one rank's slice of the vocabulary, call the loss yourself with Head(slice, group=group), and "
                "otherwise use the model's own logits"
            )
        scale, top = logits[0, 0].median().item() / TINY, logits[0, 1].median().item()
        softcap = top if top < scale * HUGE / 2 else None
        transform = cls(scale, softcap, None if logits.shape == given.shape else logits.shape[-1])
        if not scale > 0 or not transform.explains(given, logits):
            raise Unreproducible(
                "it changes the head's output by more than a scale and a soft cap, such as by masking tokens; remove "
                "the hook or wrapper that does so, or use the model's own logits"
            )
        return transform

    def explains(self, given: Tensor, logits: Tensor) -> bool:
        return logits.shape == given[..., : self.vocab_size].shape and bool(self.matches(given, logits).all())

    def matches(self, given: Tensor, logits: Tensor) -> Tensor:
        expected = given[..., : self.vocab_size].to(logits.device) * self.logit_scale
        if self.softcap is not None:
            expected = self.softcap * (expected / self.softcap).tanh()
        rtol = 8 * max(torch.finfo(logits.dtype).eps, 1e-7)
        return torch.isclose(logits.to(expected.dtype), expected, rtol=rtol, atol=0)

    def onto(self, head: Head) -> Head:
        head = replace(head, logit_scale=self.logit_scale, softcap=self.softcap)
        if self.vocab_size is None:
            return head
        if head.group is not None:
            raise Unreproducible("it drops the padding of a tensor-parallel head; leave the head out of the plan")
        return head.split(self.vocab_size)[0]
