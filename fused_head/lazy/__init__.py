"""Logits that are computed only if something needs their entries. Nothing here knows a framework."""

from .heads import HeadSettings, ModelCall, make_lazy, restore
from .logits import run_on_logits
from .record import LazyOptions
from .traced import without_formed_logits

__all__ = [
    "HeadSettings",
    "LazyOptions",
    "ModelCall",
    "make_lazy",
    "restore",
    "run_on_logits",
    "without_formed_logits",
]
