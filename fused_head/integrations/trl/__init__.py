"""Our head under TRL's trainers. Importing this module imports TRL."""

from .grpo import GRPOTrainer
from .trainers import accelerate_trainer

__all__ = ["GRPOTrainer", "accelerate_trainer"]
