"""Every row of the benchmark, by table."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from . import contenders
from .jobs import Job, job
from .workloads import Workload

FOUR = ("grpo", "cispo", "sapo", "gspo")
PEERS = {
    "full logits, eager": contenders.full_logits,
    "full logits, compiled": contenders.full_logits_compiled,
    "TRL": contenders.trl,
    "Liger GRPO": contenders.liger_grpo,
}


@dataclass(frozen=True)
class Row:
    table: str
    name: str
    job: Job
    contender: Callable = contenders.policy_loss

    @property
    def ours(self):
        return self.contender not in PEERS.values()


def core():
    yield "fused_head", job()
    yield "token_stats under the caller's loss", job(), contenders.token_stats
    yield from ((name, job(), peer) for name, peer in PEERS.items())
    yield from ((kind, job(kind)) for kind in FOUR[1:])
    yield "frozen head", job(mode="frozen")
    yield "no gradient", job(mode="score")


def shapes():
    yield "H = 4096", job(on=Workload(width=4096))
    yield "H = 1024", job(on=Workload(width=1024))
    yield "ten times the tokens", job(on=Workload(sequences=80))
    yield "float32", job(on=Workload(dtype=torch.float32))
    yield "float16, loss scale 65,536", job(on=Workload(dtype=torch.float16), loss_scale=65_536.0)


def real():
    yield from ((kind, job(kind, on=Workload(real=True))) for kind in FOUR)
    yield "full logits, eager", job(on=Workload(real=True)), contenders.full_logits


def recipes():
    full = dict(beta=0.04, rollout_correction="token_truncate", truncated_importance_sampling_ratio=2.0)
    full["given"] = ("old", "ref", "gen")
    yield "grpo", job(**full)
    yield "grpo, no metrics", job(**full, metrics="none")
    for kind in (
        "dapo",
        "bnpo",
        "cispo",
        "sapo",
        "reinforce",
        "cross_entropy",
        "gspo",
        "gspo_token",
        "luspo",
        "vespo",
        "gmpo",
    ):
        yield kind, job(kind, **full)
    yield "dr_grpo", job("dr_grpo", **full, max_completion_length=2048)
    yield "grpo, on-policy TIS", job(given=("ref", "gen"), beta=0.04, force_on_policy_tis=True)
    yield "grpo, entropy bonus", job(**full, entropy_coef=0.01)
    yield "top_entropy_quantile", job(**full, top_entropy_quantile=0.2)
    yield "clip_cov", job("clip_cov", **full, clip_cov_ratio=1.0)
    yield "kl_cov", job("kl_cov", **full)
    yield "rltt, 4 loops", job("rltt", loops=4, given=("ref",), beta=0.04)
    yield "top_k=50", job(**full, top_k=50)
    yield "top_p=0.95", job(**full, top_p=0.95)
    yield "support_ids of 64, no KL", job(**full | dict(beta=0.0, given=("old", "gen")), support=64)


ROWS = [Row(table.__name__, *row) for table in (core, recipes, shapes, real) for row in table()]
