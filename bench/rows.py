"""Every row of the benchmark, by table."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from . import contenders, peers
from .jobs import Job, job
from .workloads import Workload

MIB = 2**20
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
CROSS_ENTROPY_PEERS = {
    "quack": peers.quack,
    "full logits, compiled": peers.full_cross_entropy_compiled,
    "Liger": peers.liger_cross_entropy,
    "cut-cross-entropy": peers.cut_cross_entropy_mean,
}
REAL, QWEN = Workload(real=True), Workload(width=896)
KL = dict(beta=0.04, given=("old", "ref"))
# A clipped sequence would have no gradient to compute.
WIDE = dict(epsilon_low=0.2, epsilon_high=0.2)
# The rounds of a row that must tell a few percent apart.
MANY = 7


@dataclass(frozen=True)
class Row:
    """`rounds` is the least number of timed steps. `rival` is a peer that takes turns with the row.

    A timed step is that many `calls` back to back, so that the CPU's work on one overlaps the GPU's on another.
    """

    table: str
    name: str
    job: Job
    contender: Callable = contenders.policy_loss
    rounds: int = 3
    rival: Callable | None = None
    calls: int = 1

    @property
    def ours(self):
        return self.contender.__module__ == contenders.__name__


def reference():
    yield "fused_head", job(), contenders.policy_loss, 2 * MANY + 1
    yield from ((name, job(), peer) for name, peer in PEERS.items())


def cross_entropy():
    for sequences in (8, 2):
        on, tokens = Workload(sequences=sequences), f"{2048 * sequences:,} tokens"
        plain, ours = job("cross_entropy", on=on), contenders.linear_cross_entropy
        yield f"{tokens}: fused_head", plain, ours, 2 * MANY + 1, peers.quack
        yield (
            f"{tokens}: fused_head, label smoothing",
            job("cross_entropy", on=on, label_smoothing=0.1),
            ours,
            2 * MANY + 1,
        )
        yield from ((f"{tokens}: {name}", plain, peer) for name, peer in CROSS_ENTROPY_PEERS.items())


def graphs():
    plain, ours = job("cross_entropy"), contenders.compiled_policy_loss
    yield "cross-entropy, fullgraph", plain, contenders.compiled_cross_entropy, MANY, peers.quack
    yield "cross-entropy, CUDA graph", plain, contenders.captured, MANY
    yield "grpo, fullgraph", job(), ours, MANY
    yield "grpo, CUDA graph", job(), contenders.captured, MANY
    # dapo, bnpo and dr_grpo have grpo's formula.
    for kind in ("cispo", "sapo", "dppo_tv", "dppo_kl", "reinforce"):
        yield f"{kind}, fullgraph", job(kind), ours, MANY
    yield "dro, fullgraph", job("dro", dro_beta=0.5), ours, MANY
    yield "score_centering, top 8, fullgraph", job("score_centering", given=("gen",)), ours, MANY


def sampled():
    yield "real rows", job(on=REAL, grad_samples=256), contenders.policy_loss, MANY
    yield from ((f"real rows, K = {size}", job(on=REAL, grad_samples=size)) for size in (64, 1024))
    yield "real rows, exact", job(on=REAL)
    yield "real rows, full logits, compiled", job(on=REAL), peers.full_logits_compiled
    yield "real rows, cut-cross-entropy", job(on=REAL), peers.cut_cross_entropy
    yield "reference", job(grad_samples=256)


def distillation():
    on, ours = Workload(teacher_width=4096), contenders.distillation_loss
    yield from ((f"{kind}: fused_head", job(kind, on=on), ours) for kind in ("forward_kl", "jsd", "reverse_kl"))
    yield "reverse_kl: fused_head, within 464 MiB", job("reverse_kl", on=on, max_workspace=464 * MIB), ours
    yield "reverse_kl: full logits, compiled", job("reverse_kl", on=on), peers.full_divergence_compiled
    yield "reverse_kl: Liger", job("reverse_kl", on=on), peers.liger_divergence
    yield "reverse_kl: TRL", job("reverse_kl", on=on), peers.trl_divergence
    yield "grpo and reverse_kl: fused_head", job(on=on, distillation="reverse_kl"), contenders.policy_loss, 5
    for kind in ("total_variation", "lk_alpha", "lk_lambda"):
        yield f"{kind}: fused_head", job(kind, on=on), ours, 5
        yield f"{kind}: full logits, compiled", job(kind, on=on), peers.full_draft_loss_compiled


def teachers_top():
    top = job("forward_kl", on=Workload(teacher_width=4096), top=64)
    yield "forward_kl to a top 64, with the bucket", top, contenders.distillation_loss, 2 * MANY + 1
    yield "top_logps=64, no gradient", job(mode="score", top_logps=64), contenders.token_stats


def budgets():
    yield "192 MiB", job(max_workspace=192 * MIB)
    yield "384 MiB", job(max_workspace=384 * MIB), contenders.policy_loss, MANY
    yield "384 MiB, on the real rows", job(on=REAL, max_workspace=384 * MIB)
    plain = job("cross_entropy", on=REAL, given=(), max_workspace=384 * MIB)
    yield "384 MiB, cross-entropy on the real rows", plain, contenders.policy_loss, 2 * MANY + 1


def modes():
    yield "token_stats under the caller's loss", job(), contenders.token_stats, MANY
    yield "the loss divided by 3", job(loss_scale=1 / 3), contenders.policy_loss, 2 * MANY + 1
    yield "frozen head", job(mode="frozen"), contenders.policy_loss, 2 * MANY + 1
    yield "no gradient", job(mode="score")
    yield 'backend="torch"', job(backend="torch"), contenders.policy_loss, MANY
    yield "the first matmul of cards before Hopper", job(), contenders.before_hopper


def recipes():
    correction = dict(rollout_correction="token_truncate", truncated_importance_sampling_ratio=2.0)
    yield "grpo with a KL and a correction", job(beta=0.04, given=("old", "ref", "gen"), **correction)
    yield "gspo with a KL, sequences of 2,048", job("gspo", **KL, **WIDE)
    for name, on in (
        ("two sequences of 8,192", Workload(sequences=2, length=8192)),
        ("sequences of 900 to 6,100", Workload(sequences=4, length=6100, lengths=(6100, 900, 5300, 4084))),
    ):
        yield f"gspo, {name}", job("gspo", on=on, **WIDE), contenders.policy_loss, 5
    yield "an entropy bonus", job(entropy_coef=0.01)
    yield "top_entropy_quantile=0.2", job(top_entropy_quantile=0.2)
    yield "rltt, 4 loops, against 4 floors", job("rltt", loops=4, given=())
    yield "top_k=50, no KL", job(top_k=50)
    yield "top_p=0.95, no KL", job(top_p=0.95)
    yield "support_ids of 64, no KL", job(support=64)


def shapes():
    yield "ragged, against the unmasked floor", job(on=Workload(ragged=True)), contenders.policy_loss, MANY
    yield "float32 head, bf16 hidden states", job(on=Workload(head_dtype=torch.float32))
    yield "float16, loss scale 65,536", job(on=Workload(dtype=torch.float16), loss_scale=65_536.0)
    yield "float32", job(on=Workload(dtype=torch.float32))


def scaling():
    """On the real rows, whose dW is the hardest to sum. 40,960 tokens is the longest call that adds it in bf16."""
    for sequences in (2, 20, 32):
        on, tokens = replace(REAL, sequences=sequences), f"{2048 * sequences:,} tokens"
        yield f"{tokens}: fused_head", job(on=on)
        if sequences == 20:
            yield f"{tokens}: fused_head, cross-entropy", job("cross_entropy", on=on, given=())
        else:
            yield from ((f"{tokens}: {name}", job(on=on), PEERS[name]) for name in ("full logits, eager", "TRL"))


def heads():
    for model, on in (("H = 4,096", Workload(width=4096)), ("Qwen2.5-0.5B", QWEN)):
        yield f"{model}: fused_head", job(on=on), contenders.policy_loss, MANY
        yield from ((f"{model}: {name}", job(on=on), PEERS[name]) for name in ("full logits, compiled", "TRL"))
    yield "Gemma-2-2B: fused_head", job(on=Workload(width=2304, vocabulary=256_000, softcap=30.0))
    yield "GPT-2: fused_head", job(on=Workload(width=768, vocabulary=50_257)), contenders.policy_loss, 41


def small():
    for name, on in (
        ("SmolLM2's shape", Workload(length=512, width=576, vocabulary=49_152)),
        ("1,024 tokens", Workload(length=128, width=1024)),
    ):
        yield f"{name}: fused_head", job(on=on)
        yield f"{name}: fused_head in a CUDA graph", job(on=on), contenders.captured
        yield from ((f"{name}: {peer}", job(on=on), PEERS[peer]) for peer in list(PEERS)[:2])


def short():
    on, plain = Workload(sequences=1, length=512, width=1024), contenders.linear_cross_entropy
    for kind, ours, peer in (
        ("cross_entropy", plain, peers.full_cross_entropy),
        ("dapo", contenders.policy_loss, peers.full_logits),
    ):
        for name, contender in (
            ("fused_head", ours),
            ("fused_head in a CUDA graph", contenders.captured),
            ("full logits, eager", peer),
        ):
            yield f"{kind}: {name}", job(kind, on=on), contender, 2 * MANY + 1, None, 20


def in_running_order(rows):
    """Rows that share a workload are adjacent, and so are those that share an answer, so each is built once."""
    workloads, questions = [row.job.workload for row in rows], [row.job.question for row in rows]
    return sorted(rows, key=lambda row: (workloads.index(row.job.workload), questions.index(row.job.question)))


TABLES = (reference, cross_entropy, graphs, sampled, distillation, teachers_top, budgets, modes, recipes, shapes)
TABLES += (scaling, heads, small, short)
ROWS = [Row(table.__name__, *row) for table in TABLES for row in table()]
PLACES = {(row.table, row.name): index for index, row in enumerate(ROWS)}


def in_table_order(records):
    """The results of other benchmarks follow, in the order that they have."""
    return sorted(records, key=lambda record: PLACES.get((record["table"], record["name"]), len(PLACES)))
