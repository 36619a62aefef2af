"""From a call's padded or packed arguments to flat rows of live tokens, and back."""

from .arguments import Arguments
from .batch import Batch, enter
from .fixed_layout import FixedLayout
from .layout import IGNORED_ID, Boundaries, CompactLayout, Layout, TokenIds
from .modules import HeadLike
from .sequences import Sequences, UnfinishedSequence

__all__ = [
    "IGNORED_ID",
    "Arguments",
    "Batch",
    "Boundaries",
    "CompactLayout",
    "FixedLayout",
    "HeadLike",
    "Layout",
    "Sequences",
    "TokenIds",
    "UnfinishedSequence",
    "enter",
]
