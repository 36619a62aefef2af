"""Every row of the benchmark, by table. Rows that share a workload are adjacent, so that it is built once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from . import contenders, peers
from .jobs import Job, job
from .workloads import Workload

FOUR = ("grpo", "cispo", "sapo", "gspo")
PEERS = {
    "full logits, eager": peers.full_logits,
    "full logits, compiled": peers.full_logits_compiled,
    "torch linear_cross_entropy": peers.torch_linear_cross_entropy,
    "TRL": peers.trl,
    "Liger scaled cross-entropy": peers.liger_scaled_cross_entropy,
    "Liger GRPO": peers.liger_grpo,
    "verl": peers.verl,
    "cut-cross-entropy": peers.cut_cross_entropy,
}
HEADS = {
    "Qwen2.5-0.5B": Workload(width=896),
    "Llama-3-8B": Workload(width=4096, vocabulary=128_256),
    "Gemma-2-2B": Workload(width=2304, vocabulary=256_000, softcap=30.0),
    "GPT-2": Workload(width=768, vocabulary=50_257),
}
RECIPE = dict(beta=0.04, rollout_correction="token_truncate", truncated_importance_sampling_ratio=2.0)
RECIPE["given"] = ("old", "ref", "gen")


@dataclass(frozen=True)
class Row:
    """`baseline` makes the step that the row is timed beside, where that is not the floor.

    `lead` is how many untimed steps of its own go before each timed step, and before each timed baseline.
    """

    table: str
    name: str
    job: Job
    contender: Callable = contenders.policy_loss
    baseline: Callable | None = None
    lead: int = 0

    @property
    def ours(self):
        return self.contender.__module__ == contenders.__name__


def reference():
    yield "fused_head", job()
    yield from ((name, job(), peer) for name, peer in PEERS.items())


def modes():
    yield "token_stats under the caller's loss", job(), contenders.token_stats
    yield from ((kind, job(kind)) for kind in FOUR[1:])
    yield "one chunk, by chunk_size=16384", job(chunk_size=16_384)
    yield "frozen head", job(mode="frozen")
    yield "no gradient", job(mode="score")
    yield "the first matmul of cards before Hopper", job(), contenders.before_hopper


def budgets():
    yield from ((f"{size} MiB", job(max_workspace=size * 2**20)) for size in (192, 256, 512, 1024, 1536))


def recipes():
    kinds = "grpo dapo bnpo cispo sapo reinforce cross_entropy gspo gspo_token luspo vespo gmpo"
    yield from ((kind, job(kind, **RECIPE)) for kind in kinds.split())
    yield "dr_grpo", job("dr_grpo", **RECIPE, max_completion_length=2048)
    yield "grpo, on-policy TIS", job(given=("ref", "gen"), beta=0.04, force_on_policy_tis=True)
    yield "grpo, entropy bonus", job(**RECIPE, entropy_coef=0.01)
    yield "top_entropy_quantile", job(**RECIPE, top_entropy_quantile=0.2)
    yield "clip_cov", job("clip_cov", **RECIPE, clip_cov_ratio=1.0)
    yield "kl_cov", job("kl_cov", **RECIPE)
    yield "rltt, 4 loops, against 4 floors", job("rltt", loops=4, given=("ref",), beta=0.04)
    yield "top_k=50", job(**RECIPE, top_k=50)
    yield "top_p=0.95", job(**RECIPE, top_p=0.95)
    yield "support_ids of 64, no KL", job(**RECIPE | dict(beta=0.0, given=("old", "gen")), support=64)


def duels():
    def without_metrics(_):
        return contenders.policy_loss(job(**RECIPE, metrics="none"))

    yield "basic metrics, against none", job(**RECIPE), contenders.policy_loss, without_metrics


def shapes():
    yield "ragged, against the unmasked floor", job(on=Workload(ragged=True))
    yield "H = 4096", job(on=Workload(width=4096))
    yield "H = 1024", job(on=Workload(width=1024))
    yield "float16, loss scale 65,536", job(on=Workload(dtype=torch.float16), loss_scale=65_536.0)
    yield "float32", job(on=Workload(dtype=torch.float32))
    # Wide bounds, since a clipped sequence would have no gradient to compute.
    long = dict(on=Workload(sequences=1, length=32_768), epsilon_low=0.2, epsilon_high=0.2)
    yield "gspo, one sequence of 32,768, off-policy", job("gspo", **long)
    yield "gspo, one sequence of 32,768, on-policy", job("gspo", **long, given=())


def steady():
    """On a card that is limited by its power, single steps that alternate change each other's time."""
    workloads = {"ragged": Workload(ragged=True), "Llama-3-8B": HEADS["Llama-3-8B"], "reference": Workload()}
    yield from ((name, job(on=workload), contenders.policy_loss, None, 3) for name, workload in workloads.items())


def real():
    yield from ((kind, job(kind, on=Workload(real=True))) for kind in FOUR)
    yield "full logits, eager", job(on=Workload(real=True)), peers.full_logits


def small():
    shapes = {
        "SmolLM2's shape": Workload(length=512, width=576, vocabulary=49_152),
        "1,024 tokens": Workload(length=128, width=1024),
    }
    for name, workload in shapes.items():
        yield f"{name}: fused_head", job(on=workload)
        yield f"{name}: fused_head in a CUDA graph", job(on=workload), contenders.captured
        yield from ((f"{name}: {peer}", job(on=workload), PEERS[peer]) for peer in list(PEERS)[:2])


def sampled():
    rollouts = Workload(rollouts=True)
    yield "real rows", job(on=rollouts, grad_samples=256)
    yield "real rows, token_stats", job(on=rollouts, grad_samples=256), contenders.token_stats
    yield "real rows, entropy bonus", job(on=rollouts, grad_samples=256, entropy_coef=0.01)
    yield from ((f"real rows, K = {size}", job(on=rollouts, grad_samples=size)) for size in (64, 1024))
    yield "real rows, exact", job(on=rollouts)
    yield "real rows, full logits, compiled", job(on=rollouts), peers.full_logits_compiled
    yield "real rows, cut-cross-entropy", job(on=rollouts), peers.cut_cross_entropy
    yield "real rows, top_k=50, exact", job(on=rollouts, top_k=50)
    yield "reference", job(grad_samples=256)
    yield "reference, top_k=50, exact", job(top_k=50)
    yield "Qwen2.5-0.5B's shape", job(on=HEADS["Qwen2.5-0.5B"], grad_samples=256)


def distillation():
    on, ours = Workload(teacher_width=4096), contenders.distillation_loss
    for kind in ("forward_kl", "reverse_kl", "jsd"):
        yield f"{kind}: fused_head", job(kind, on=on), ours
        yield f"{kind}: fused_head, within 464 MiB", job(kind, on=on, max_workspace=464 * 2**20), ours
        yield f"{kind}: full logits, compiled", job(kind, on=on), peers.full_divergence_compiled
        yield f"{kind}: Liger", job(kind, on=on), peers.liger_divergence
        yield f"{kind}: TRL", job(kind, on=on), peers.trl_divergence


def teachers_top():
    on, ours = Workload(teacher_width=4096), contenders.distillation_loss
    yield "forward_kl to a top 64, with the bucket", job("forward_kl", on=on, top=64), ours
    yield "the same with grad_samples=256", job("forward_kl", on=on, top=64, grad_samples=256), ours
    yield "top_logps=64, no gradient", job(mode="score", top_logps=64), contenders.token_stats


def scaling():
    for sequences in (2, 4, 32, 80, 128):
        sized, tokens = job(on=Workload(sequences=sequences)), f"{2048 * sequences:,} tokens"
        yield f"{tokens}: fused_head", sized
        for name in ("full logits, eager", "TRL") if sequences < 80 else ():
            yield f"{tokens}: {name}", sized, PEERS[name]


def heads():
    for model, workload in HEADS.items():
        yield f"{model}: fused_head", job(on=workload)
        yield from ((f"{model}: {name}", job(on=workload), peer) for name, peer in PEERS.items())


TABLES = (
    steady,
    reference,
    modes,
    budgets,
    recipes,
    duels,
    shapes,
    real,
    small,
    sampled,
    distillation,
    teachers_top,
    scaling,
    heads,
)
ROWS = [Row(table.__name__, *row) for table in TABLES for row in table()]
