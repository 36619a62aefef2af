"""TRL's and Liger's `beta`, which names a divergence over the whole vocabulary, as a `DistillationLoss`."""

from collections.abc import Mapping
from typing import Any

from .. import DistillationLoss
from ..utils.checks import check_number


def divergence_loss(beta: float, engine_options: Mapping[str, Any], **options: Any) -> DistillationLoss:
    """`beta` is 0 for the forward KL, 1 for the reverse KL, and otherwise the JSD's own."""
    check_number("beta", beta, least=0, most=1)
    in_effect = {
        "top_k": (engine_options.get("top_k") or 0) > 0,
        "top_p": (engine_options.get("top_p") or 1) < 1,
        "grad_samples": engine_options.get("grad_samples") is not None,
    }
    if refused := [name for name, each in in_effect.items() if each]:
        raise ValueError(
            f"engine_options has {refused[0]}, which does not apply to a divergence over the whole vocabulary; leave "
            "it out."
        )
    if beta in (0, 1):
        return DistillationLoss("reverse_kl" if beta else "forward_kl", **options, **engine_options)
    return DistillationLoss("jsd", jsd_beta=beta, **options, **engine_options)
