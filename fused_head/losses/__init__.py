"""The losses, as plain PyTorch over per-token statistics. Nothing here sees the vocabulary axis."""

from . import objectives  # noqa: F401  (registers the built-in ones)
from .registry import objective
from .tokens import Tokens

__all__ = ["Tokens", "objective"]
