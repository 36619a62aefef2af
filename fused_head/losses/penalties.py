"""The KL penalty, the entropy bonus and the z-loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..utils.checks import check_choice, check_flag, check_number
from .tokens import limited


def k3(x: Tensor) -> Tensor:
    return _K3.apply(limited(x))


class _K3(torch.autograd.Function):
    """exp(x) - 1 - x. Autograd would form its derivative as exp(x) - 1, which near 0 is mostly rounding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(derivative := x.expm1())
        return derivative - x

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return grad_output * ctx.saved_tensors[0]


# Estimates of KL(p || q) from x = log q - log p at a sample of p.
ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {"k1": torch.neg, "k2": lambda x: x.square() / 2, "k3": k3}


@dataclass(frozen=True)
class Penalties:
    beta: float = 0.0
    kl_estimator: str = "k3"
    use_bias_correction_kl: bool = True
    entropy_coef: float = 0.0
    z_loss_coef: float = 0.0

    def __post_init__(self) -> None:
        check_number("beta", self.beta)
        check_choice("kl_estimator", self.kl_estimator, ESTIMATORS)
        check_flag("use_bias_correction_kl", self.use_bias_correction_kl)
        check_number("entropy_coef", self.entropy_coef)
        check_number("z_loss_coef", self.z_loss_coef, least=0)

    def kl(self, logps: Tensor, ref_logps: Tensor, ratio: Tensor) -> Tensor:
        estimate = ESTIMATORS[self.kl_estimator](ref_logps - logps)
        return estimate * ratio if self.use_bias_correction_kl else estimate
