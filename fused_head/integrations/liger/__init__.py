"""Drop-ins for Liger's fused losses. They do not import Liger."""

from .grpo import LigerFusedLinearGRPOLoss
from .jsd import LigerFusedLinearJSDLoss

__all__ = ["LigerFusedLinearGRPOLoss", "LigerFusedLinearJSDLoss"]
