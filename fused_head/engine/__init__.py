"""Per-token statistics of a head's softmax, and their gradients. Nothing here knows an objective."""

from .autograd import head_stats
from .backend import Stats
from .forecast import Forecast
from .head import Head
from .plan import Settings
from .support import support_stats

__all__ = ["Forecast", "Head", "Settings", "Stats", "head_stats", "support_stats"]
