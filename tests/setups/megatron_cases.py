"""What is run on Megatron's four ranks."""

from dataclasses import dataclass, field, replace

RANKS = 4


@dataclass(frozen=True)
class Case:
    """The ranks that `tp`, `pp` and `cp` leave over are data-parallel. `config` has more of Megatron's options."""

    loss: str = "grpo"
    tp: int = 1
    pp: int = 1
    cp: int = 1
    tied: bool = False
    packed: bool = False
    hybrid: bool = False
    # Whether `accelerate_model` is called. A drop-in's loss then comes from the model's ordinary call.
    accelerated: bool = False
    bias: bool = False
    frozen_head: bool = False
    bf16: bool = False
    # Two steps of the distributed optimiser with overlap_param_gather, on "gloo"'s collectives or on the "slowest".
    overlap: str | None = None
    config: dict = field(default_factory=dict)
    # One micro-batch of one rank has every token masked.
    idle: bool = False
    # The function of megatron_worker.py that runs the case.
    check: str = "matches_own_head"

    @property
    def layout(self):
        return self.tp, self.pp, self.cp


SP = {"sequence_parallel": True}
MUP = {"use_mup": True, "mup_base_hidden_size": 16}
FUSION = {"gradient_accumulation_fusion": True}
MTP = {"mtp_num_layers": 1}
PER_TOKEN = {"calculate_per_token_loss": True}
CASES = {
    "drop-in": Case("drop-in"),
    "grpo": Case(),
    "two steps, overlap_param_gather": Case(overlap="slowest"),
    "two steps, overlap_param_gather, gloo's own collectives": Case(overlap="gloo"),
    "two steps, overlap_param_gather, bf16": Case(overlap="slowest", bf16=True),
    "two steps, overlap_param_gather, tied, a bias": Case(overlap="slowest", tied=True, bias=True),
    "TP, drop-in": Case("drop-in", tp=2),
    "TP, grpo": Case(tp=2),
    "TP, tied": Case(tp=2, tied=True),
    "TP, SP, drop-in": Case("drop-in", tp=2, config=SP),
    "TP, SP, grpo": Case(tp=2, config=SP),
    "TP, SP, tied, bf16": Case(tp=2, tied=True, bf16=True, config=SP),
    "TP, SP, token_stats": Case("token_stats", tp=2, config=SP),
    "TP, SP, distillation": Case("distillation", tp=2, config=SP),
    "TP, SP, a frozen head": Case(tp=2, frozen_head=True, config=SP),
    "TP, SP, muP, a bias": Case(tp=2, bias=True, config=SP | MUP),
    "TP, muP, drop-in": Case("drop-in", tp=2, tied=True, config=MUP),
    "TP, SP, packed, gspo": Case("gspo", tp=2, packed=True, config=SP),
    "TP, SP, HybridModel": Case(tp=2, hybrid=True, config=SP),
    "TP, HybridModel, tied, drop-in": Case("drop-in", tp=2, hybrid=True, tied=True),
    "TP, fusion": Case(tp=2, config=FUSION),
    "TP, fusion, tied": Case(tp=2, tied=True, config=FUSION),
    "TP, MTP, tied, drop-in": Case("drop-in", tp=2, tied=True, config=MTP),
    "TP, MTP, fusion": Case(tp=2, config=MTP | FUSION),
    "TP, SP, two steps, overlap_param_gather": Case(tp=2, overlap="slowest", config=SP),
    "PP, TP, SP, grpo": Case(tp=2, pp=2, config=SP | {"deallocate_pipeline_outputs": True}),
    "PP, TP, tied, fusion, drop-in": Case("drop-in", tp=2, pp=2, tied=True, config=FUSION),
    "PP, tied, two steps, overlap_param_gather": Case(pp=2, tied=True, overlap="slowest"),
    "CP, TP, SP, packed, gspo": Case("gspo", tp=2, cp=2, packed=True, config=SP),
    "CP, drop-in": Case("drop-in", cp=2),
    "CP, gspo": Case("gspo", cp=2),
    "CP, packed, grpo": Case(cp=2, packed=True),
    "CP, packed, token_stats": Case("token_stats", cp=2, packed=True),
    "two steps, a micro-batch all masked": Case("token_stats", overlap="slowest", idle=True),
    "TP, SP, bf16, drop-in": Case("drop-in", tp=2, bf16=True, config=SP),
    "CP, packed, gspo, against one process": Case("gspo", cp=2, packed=True, check="matches_one_process"),
    "CP, per-token loss, against one process": Case("gspo", cp=2, config=PER_TOKEN, check="matches_one_process"),
    "a stale weight would be seen": Case(overlap="slowest", check="stale_weight_is_seen"),
    "masks": Case(check="masks_are_combined"),
    "the manual's code": Case(check="the_manual_runs"),
    "refusals": Case(cp=2, check="refusals"),
    "generation is refused": Case(check="generation_is_refused"),
}
TWO_DEPTHS = {"mtp_num_layers": 2}
ACCELERATED = {
    "plain": Case("drop-in"),
    "MTP": Case("drop-in", config=TWO_DEPTHS),
    "MTP, tied, bf16": Case("drop-in", tied=True, bf16=True, config=MTP),
    "MTP, detached heads": Case("drop-in", config=MTP | {"mtp_detach_heads": True}),
    "MTP, early backward": Case("drop-in", config=TWO_DEPTHS | {"mtp_loss_early_backward": True}),
    "MTP, two steps, overlap_param_gather": Case("drop-in", overlap="slowest", config=MTP),
    "TP, MTP, tied": Case("drop-in", tp=2, tied=True, config=TWO_DEPTHS),
    "TP, MTP, fusion": Case("drop-in", tp=2, config=MTP | FUSION),
    "TP, MTP, beside output_processor": Case(tp=2, config=MTP),
    "TP, SP, MTP, muP, a bias": Case("drop-in", tp=2, bias=True, config=SP | MTP | MUP),
    "TP, SP, a frozen head": Case("drop-in", tp=2, frozen_head=True, config=SP),
    "TP, SP, HybridModel": Case("drop-in", tp=2, hybrid=True, config=SP),
    "PP, TP, MTP": Case("drop-in", tp=2, pp=2, config=MTP | {"deallocate_pipeline_outputs": True}),
    "CP, packed, MTP, per-token loss": Case("drop-in", cp=2, packed=True, config=MTP | PER_TOKEN),
    "TP, MTP with a KL": Case("drop-in", tp=2, config=MTP | {"mtp_kl_loss_weight": 0.5}, check="forms_the_logits"),
    "TP, whole logits": Case(tp=2, check="other_calls_are_as_stock"),
}
CASES |= {f"accelerated: {name}": replace(case, accelerated=True) for name, case in ACCELERATED.items()}
# Each list has four processes of its own, since compiling the kernels takes most of the time.
ON_A_GPU = [
    ["two steps, overlap_param_gather", "a stale weight would be seen", "PP, tied, two steps, overlap_param_gather"],
    ["two steps, overlap_param_gather, bf16", "TP, SP, tied, bf16", "TP, SP, bf16, drop-in"],
    ["TP, fusion, tied", "TP, MTP, fusion", "CP, TP, SP, packed, gspo"],
    ["accelerated: MTP, tied, bf16", "accelerated: TP, MTP, tied", "accelerated: TP, MTP, beside output_processor"],
]
