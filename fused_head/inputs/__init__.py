"""From a call's padded or packed arguments to flat rows of live tokens, and back."""

from .arguments import Arguments
from .batch import Batch
from .boundaries import Boundaries
from .layout import IGNORED_ID, Layout
from .modules import HeadLike
from .sequences import Sequences

__all__ = ["IGNORED_ID", "Arguments", "Batch", "Boundaries", "HeadLike", "Layout", "Sequences"]
