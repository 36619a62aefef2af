"""Drop-ins for Liger's fused losses. They do not import Liger."""

from .cross_entropy import LigerFusedLinearCrossEntropyLoss
from .grpo import LigerFusedLinearGRPOLoss
from .jsd import LigerFusedLinearJSDLoss

__all__ = ["LigerFusedLinearCrossEntropyLoss", "LigerFusedLinearGRPOLoss", "LigerFusedLinearJSDLoss"]
