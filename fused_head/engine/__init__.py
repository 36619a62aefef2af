"""Per-token statistics of a head's softmax, and their gradients. Nothing here knows a loss."""

from .core import run, sharing_budget
from .devices import autocast_dtype, matmul_dtype
from .handover import through_one_node
from .head import Head, LowRankHead
from .operators import traced_gradient
from .plan import Plan
from .prediction import GradPrediction, OwnLoss, WarnOnce
from .problem import EngineOptions, Problem, prepare_problem, with_teacher
from .shards import Shard
from .stats import Stats

__all__ = [
    "EngineOptions",
    "GradPrediction",
    "Head",
    "LowRankHead",
    "OwnLoss",
    "Plan",
    "Problem",
    "Shard",
    "Stats",
    "WarnOnce",
    "autocast_dtype",
    "matmul_dtype",
    "prepare_problem",
    "run",
    "sharing_budget",
    "through_one_node",
    "traced_gradient",
    "with_teacher",
]
