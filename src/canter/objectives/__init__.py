"""Losses."""

from canter.objectives.common import LossModule, ValueEstimators
from canter.objectives.ppo import ClipPPOLoss

__all__ = ["ClipPPOLoss", "LossModule", "ValueEstimators"]
