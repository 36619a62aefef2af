"""The map from hidden states to logits."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from .checks import check_number


@dataclass(frozen=True, eq=False)
class Head:
    """A head whose logits are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`.

    Without `softcap` they are `logit_scale * (hidden @ weight.T + bias)`. The temperature divides them afterwards.
    """

    weight: Tensor
    _: KW_ONLY
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None

    def __post_init__(self) -> None:
        _check_parameter("weight", self.weight)
        if self.weight.dim() != 2:
            raise ValueError(f"The head's weight must be (V, H), but has shape {tuple(self.weight.shape)}.")
        if self.bias is not None:
            _check_parameter("bias", self.bias)
            if self.bias.shape != self.weight.shape[:1] or self.bias.device != self.weight.device:
                raise ValueError(
                    f"The head's bias is {tuple(self.bias.shape)} on {self.bias.device}, but its weight is "
                    f"{tuple(self.weight.shape)} on {self.weight.device}; give one bias for each row, on that device."
                )
        check_number("logit_scale", self.logit_scale, above=0)
        if self.softcap is not None:
            check_number("softcap", self.softcap, above=0)


def _check_parameter(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"The head's {name} must be a tensor, but is a {type(value).__name__}.")
    if hasattr(value, "device_mesh"):
        raise TypeError(
            f"The head's {name} is a DTensor, and an FSDP2 shard looks like a vocabulary shard. Call "
            "attach(model) before sharding, or pass this rank's slice of the vocabulary as Head(slice, group=group)."
        )
    if value.is_meta:
        raise ValueError(f"The head's {name} is on the meta device; load the model's weights onto a real device.")
    if value.numel() == 0:
        raise ValueError(
            f"The head's {name} is empty, as under ZeRO-3 outside the head's forward. Call attach(model), which "
            "computes inside that forward, where the parameter is gathered."
        )
    if not value.is_floating_point() or value.element_size() < 2:
        raise TypeError(f"The head's {name} is {value.dtype}; keep the head unquantised, in 16, 32 or 64-bit floats.")
