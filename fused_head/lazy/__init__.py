"""Logits that are computed only if something needs their entries. Nothing here knows a framework."""

from .heads import HeadSettings, ModelCall, make_lazy, restore, vocabulary_slice
from .logits import run_on_logits
from .record import HeadCall, LazyOptions
from .traced import without_formed_logits

__all__ = [
    "HeadCall",
    "HeadSettings",
    "LazyOptions",
    "ModelCall",
    "make_lazy",
    "restore",
    "run_on_logits",
    "vocabulary_slice",
    "without_formed_logits",
]
