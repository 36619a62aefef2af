"""Per-token statistics of a head's softmax, and their gradients. Nothing here knows an objective."""

from .autograd import head_stats, ranked_stats
from .forecast import Forecast, Notice
from .head import Head, LowRankHead
from .problem import pose
from .settings import Settings
from .shards import Shard
from .softmax import Stats
from .support import beside_support, support_stats

__all__ = [
    "Forecast",
    "Head",
    "LowRankHead",
    "Notice",
    "Settings",
    "Shard",
    "Stats",
    "beside_support",
    "head_stats",
    "pose",
    "ranked_stats",
    "support_stats",
]
