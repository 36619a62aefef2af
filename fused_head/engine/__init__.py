"""Per-token statistics of a head's softmax, and their gradients. Nothing here knows a loss."""

from .head import Head, LowRankHead
from .options import EngineOptions
from .plan import Plan
from .prediction import GradPrediction, WarnOnce
from .problem import Problem, prepare_problem, with_teacher
from .run import Result, run, sharing_budget
from .shards import Shard
from .softmax import Stats

__all__ = [
    "EngineOptions",
    "GradPrediction",
    "Head",
    "LowRankHead",
    "Plan",
    "Problem",
    "Result",
    "Shard",
    "Stats",
    "WarnOnce",
    "prepare_problem",
    "run",
    "sharing_budget",
    "with_teacher",
]
