"""`Backend.divergence` in plain PyTorch."""

import torch
from torch import Tensor

from ..spec import Teacher
from ..tiling import strips
from .base import ScorePair


def one_pass(pair: ScorePair, weights: Tensor | None, teacher: Teacher, capped: bool) -> Tensor:
    sums, columns = pair.table.new_zeros(4, len(pair.ids)), torch.arange(pair.columns, device=pair.ids.device)
    forward_kl = teacher.divergence == "forward_kl"
    for at in strips(len(pair.ids), pair.columns):
        z, table, is_target = pair.student[at], pair.table[:, at, None], columns == pair.ids[at, None]
        logq, not_q, own_logq = _logps(z, table[:5], is_target)
        logp, not_p, own_logp = _logps(pair.teacher[at], table[5:10], is_target)
        values, derivatives = _terms(logq, logp, teacher)
        own_value, own_derivative = _terms(own_logq, own_logp, teacher)
        sums[0, at], sums[1, at], sums[3, at] = values.sum(1), derivatives.sum(1), own_value[:, 0]
        if teacher.temperature:
            untempered = (z - table[11]).mul_(table[10]).exp_().masked_fill_(is_target, 0)
            sums[2, at] = untempered.sum(1)
        if weights is None:
            continue
        on_divergence, on_logp, on_untempered, rest, untempered_rest = weights[:, at, None]
        on_q = on_logp if forward_kl else on_logp + on_divergence * (rest + own_derivative)
        gradient = derivatives.mul_(on_divergence).sub_(logq.exp_().mul_(on_q))
        if teacher.temperature:
            gradient -= untempered.mul_(on_untempered)
        # The target's entry, in a form that stays accurate as its probability nears 1.
        if forward_kl:
            own = torch.where(not_q < 0.5, not_p - not_q, own_derivative)
        else:
            own = own_derivative * not_q - own_logq.exp() * rest
        own = on_divergence * own + on_logp * not_q + on_untempered * untempered_rest
        gradient = torch.where(is_target, own, gradient)
        z.copy_(gradient.mul_(1 - z.square()) if capped else gradient)
    return sums


def _logps(scores: Tensor, table: Tensor, is_target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probs with -inf at the target; and the target's 1 - p and log-prob."""
    multiplier, base, total, rest, own = table
    return (scores - base).mul_(multiplier).sub_(total.log()).masked_fill_(is_target, -torch.inf), rest / total, own


def _terms(logq: Tensor, logp: Tensor, teacher: Teacher) -> tuple[Tensor, Tensor]:
    """Each entry's part of the divergence, and its derivative with respect to `logq`.

    The KLs gain q - p, which sums to 0. Each part is then of second order in the gap, so that no large ones cancel.
    """
    q, p, gap = logq.exp(), logp.exp(), logq - logp
    if teacher.divergence == "forward_kl":
        return (q - p) - _times(p, gap), q - p
    if teacher.divergence == "reverse_kl":
        return (derivatives := _times(q, gap)) - (q - p), derivatives
    beta, gap = teacher.jsd_beta, gap.clamp_(-80, 80)
    derivatives = (beta - 1) * _times(q, (beta * (-gap).expm1()).log1p_())
    return derivatives - beta * _times(p, ((1 - beta) * gap.expm1()).log1p_()), derivatives


def _times(probabilities: Tensor, values: Tensor) -> Tensor:
    return (probabilities * values).masked_fill_(probabilities == 0, 0)
