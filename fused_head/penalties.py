"""The KL penalty and the entropy bonus."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .engine.checks import check_choice, check_flag, check_number
from .tokens import limited, ratio_of


def k3(x: Tensor) -> Tensor:
    x = limited(x)
    return x.expm1() - x


# Estimates of KL(p || q) from x = log q - log p at a sample of p.
ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {"k1": torch.neg, "k2": lambda x: x.square() / 2, "k3": k3}


@dataclass(frozen=True)
class Penalties:
    beta: float = 0.0
    kl_estimator: str = "k3"
    use_bias_correction_kl: bool = True
    entropy_coef: float = 0.0

    def __post_init__(self) -> None:
        check_number("beta", self.beta, least=0)
        check_choice("kl_estimator", self.kl_estimator, ESTIMATORS)
        check_flag("use_bias_correction_kl", self.use_bias_correction_kl)
        check_number("entropy_coef", self.entropy_coef)

    def kl(self, logps: Tensor, ref_logps: Tensor, ratio: Tensor) -> Tensor:
        estimate = ESTIMATORS[self.kl_estimator](ref_logps - logps)
        return estimate * ratio if self.use_bias_correction_kl else estimate

    def kl_slope_terms(self, logps: Tensor, ref_logps: Tensor, log_ratio: Tensor) -> Tensor:
        """A bound on the terms of the penalty's slope, which cancel when the policies are close."""
        x = ref_logps - logps
        terms = self.beta * (1 + x.square() + ratio_of(x))
        return terms * ratio_of(log_ratio) if self.use_bias_correction_kl else terms
