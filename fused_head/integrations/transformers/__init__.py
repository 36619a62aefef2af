"""`attach` and `detach`. They use a model's own forward, and import nothing from transformers."""

from .attachment import attach, detach

__all__ = ["attach", "detach"]
