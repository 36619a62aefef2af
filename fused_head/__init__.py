"""A language model's head and its RL loss in one call, without full logits."""

from .cross_entropy import linear_cross_entropy
from .distillation_loss import DistillationLoss
from .engine import Head
from .integrations.transformers import accelerate_model, attach, detach
from .losses import Tokens, objective
from .output import DistillationOutput, LossOutput, TokenStats
from .policy_loss import PolicyLoss
from .stats import token_stats
from .step import LogicalStep

__version__ = "0.4.0"
__all__ = [
    "DistillationLoss",
    "DistillationOutput",
    "Head",
    "LogicalStep",
    "LossOutput",
    "PolicyLoss",
    "TokenStats",
    "Tokens",
    "accelerate_model",
    "attach",
    "detach",
    "linear_cross_entropy",
    "objective",
    "token_stats",
]
