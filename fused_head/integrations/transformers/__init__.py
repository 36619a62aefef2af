"""`attach`, `accelerate_model` and `detach`. They use a model's own forward, and need no import of transformers."""

from .wrapping import accelerate_model, attach, detach

__all__ = ["accelerate_model", "attach", "detach"]
