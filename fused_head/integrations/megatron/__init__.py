"""Our head in Megatron-core's `GPTModel` and `HybridModel`."""

from .acceleration import accelerate_model
from .processor import output_processor

__all__ = ["accelerate_model", "output_processor"]
