"""Other libraries' ways to the same log-probs and gradients. They are only called."""

import logging
import math
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import torch

from .contenders import mean_cross_entropy, step_of, under_own_loss
from .jobs import inputs_for
from .workloads import DEVICE, data_for


def bare_import(name):
    """Import a module without running the packages around it, which load a whole training stack."""
    parts = name.split(".")
    parents = [".".join(parts[:depth]) for depth in range(1, len(parts))]
    for parent in parents:
        if parent not in sys.modules:
            if (spec := find_spec(parent)) is None:
                raise ModuleNotFoundError(name=parent)
            sys.modules[parent] = module_from_spec(spec)
    return import_module(name)


def _require(job, *, cap=False, cpu=False):
    if job.workload.softcap and not cap:
        raise NotImplementedError("has no soft cap")
    if DEVICE != "cuda" and not cpu:
        raise NotImplementedError("needs a GPU")


def _compiled(function):
    # Dynamo runs a function eagerly once it has met eight shapes.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def _full_logps(softcap):
    def logps(hidden, weight, ids):
        logits = (hidden @ weight.T).float()
        return (softcap * (logits / softcap).tanh() if softcap else logits).log_softmax(1).gather(1, ids[:, None])

    return logps


def full_logits(job):
    """Without the entropy, which would cost this contender and the next more time and memory."""
    return under_own_loss(job, _full_logps(job.workload.softcap))


def full_logits_compiled(job):
    return under_own_loss(job, _compiled(_full_logps(job.workload.softcap)))


def torch_linear_cross_entropy(job):
    _require(job, cpu=True)
    if not hasattr(torch.nn.functional, "linear_cross_entropy"):
        raise NotImplementedError(f"not in torch {torch.__version__.partition('+')[0]}")
    options = dict(reduction="none", options=torch.nn.LinearCrossEntropyOptions())
    return under_own_loss(job, lambda *arguments: -torch.nn.functional.linear_cross_entropy(*arguments, **options))


def trl(job):
    from trl.kernels import ChunkedLogProbFunction

    def logps(hidden, weight, ids):
        cap = job.workload.softcap
        return ChunkedLogProbFunction.apply(hidden, weight, None, ids, 1.0, 32_768, cap, 1.0, ("entropy",))[0]

    return under_own_loss(job, logps)


def liger_grpo(job):
    _require(job, cpu=True)
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    data, inputs = data_for(job.workload), inputs_for(job)
    loss_fn = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, loss_type="grpo")
    arguments = data.ids, data.mask.float(), inputs["advantages"]
    return step_of(job, lambda *head: (loss_fn(*head, *arguments, old_per_token_logps=inputs["old_logps"])[0], None))


def liger_scaled_cross_entropy(job):
    _require(job)
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Function

    return under_own_loss(job, lambda *arguments: -Function.apply(*arguments, 1.0, -100, 1, True)[0])


def verl(job):
    """Its Triton kernel on a GPU, and its torch head elsewhere."""
    _require(job, cpu=True)
    if DEVICE == "cuda":
        head = bare_import("verl.utils.kernel.linear_cross_entropy").linear_cross_entropy
        return under_own_loss(job, lambda *arguments: head(*arguments, 1.0, "none")[0])
    head = bare_import("verl.utils.experimental.torch_functional").FusedLinearForPPO()
    return under_own_loss(job, lambda *arguments: head(*arguments)[0])


def cut_cross_entropy(job):
    """With its default filter, which drops small terms of the gradient."""
    _require(job, cap=True)
    from cut_cross_entropy import linear_cross_entropy

    options = dict(reduction="none", softcap=job.workload.softcap)
    return under_own_loss(job, lambda *arguments: -linear_cross_entropy(*arguments, **options))


def _full_cross_entropy(hidden, weight, ids):
    return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), ids)


def full_cross_entropy(job):
    _require(job, cpu=True)
    return mean_cross_entropy(job, _full_cross_entropy)


def full_cross_entropy_compiled(job):
    return mean_cross_entropy(job, _compiled(_full_cross_entropy))


def quack(job):
    """Without its autotuning."""
    _require(job)
    # What quack 0.6.5 asks for under nvidia-cutlass-dsl 4.7.0.
    logging.Logger.__quack_semantic_key__ = lambda self: self.name
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return mean_cross_entropy(job, lambda *arguments: chunked_linear_cross_entropy(*arguments, tuned=False))


def liger_cross_entropy(job):
    _require(job)
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss_fn = LigerFusedLinearCrossEntropyLoss()
    return mean_cross_entropy(job, lambda hidden, weight, ids: loss_fn(weight, hidden, ids))


def cut_cross_entropy_mean(job):
    _require(job)
    from cut_cross_entropy import linear_cross_entropy

    return mean_cross_entropy(job, linear_cross_entropy)


def _under_teacher(job, divergence):
    """`divergence` takes the student's flat hidden states and weight, the teacher's, and the peers' beta."""
    hidden, weight = data_for(job.workload).teacher
    beta = {"forward_kl": 0.0, "jsd": 0.5, "reverse_kl": 1.0}[job.loss_type]
    return step_of(job, lambda x, w: (divergence(x.flatten(0, 1), w, hidden.flatten(0, 1), weight, beta), None))


def _full_divergence(hidden, weight, teacher_hidden, teacher_weight, beta):
    logq, logp = ((x @ w.T).float().log_softmax(1) for x, w in ((hidden, weight), (teacher_hidden, teacher_weight)))

    def kl(first, second):
        return (first.exp() * (first - second)).sum(1).mean()

    if beta in (0, 1):
        return kl(logq, logp) if beta else kl(logp, logq)
    mixture = torch.logaddexp(logp + math.log(beta), logq + math.log(1 - beta))
    return beta * kl(logp, mixture) + (1 - beta) * kl(logq, mixture)


def full_divergence_compiled(job):
    _require(job)
    return _under_teacher(job, _compiled(_full_divergence))


def _full_draft_loss(hidden, weight, teacher_hidden, teacher_weight, kind):
    logq, logp = ((x @ w.T).float().log_softmax(1) for x, w in ((hidden, weight), (teacher_hidden, teacher_weight)))
    acceptance = torch.minimum(logq, logp).exp().sum(1)
    if kind != "lk_lambda":
        return (-acceptance.log() if kind == "lk_alpha" else 1 - acceptance).mean()
    return torch.lerp(1 - acceptance, (logp.exp() * (logp - logq)).sum(1), (-3 * acceptance.detach()).exp()).mean()


def full_draft_loss_compiled(job):
    _require(job)
    (hidden, weight), loss = data_for(job.workload).teacher, _compiled(_full_draft_loss)
    return step_of(job, lambda x, w: (loss(x.flatten(0, 1), w, hidden.flatten(0, 1), weight, job.loss_type), None))


def trl_divergence(job):
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    return _under_teacher(
        job, lambda x, w, tx, tw, beta: ChunkedDivergenceFunction.apply(x, w, None, tx, tw, None, beta)[0].mean()
    )


def liger_divergence(job):
    _require(job)
    from liger_kernel.transformers import LigerFusedLinearJSD

    return _under_teacher(job, lambda *tensors: LigerFusedLinearJSD(jsd_beta=tensors[4])(*tensors[:4], None))
