"""Losses, the equations that they call, and updaters of their target networks."""

from canter.objectives._equations import (
    adapted_kl_weight,
    clipped_surrogate,
    clipped_value_loss,
    conservative_gap,
    distance,
    expectation,
    expected_soft_value,
    expectile_loss,
    greedy_value,
    policy_gradient,
    sampled_kl,
    smoothed_action,
    soft_value,
    temperature_loss,
    weighted_cloning,
)
from canter.objectives.a2c import A2CLoss
from canter.objectives.common import LossModule, ValueEstimators
from canter.objectives.cql import CQLLoss
from canter.objectives.ddpg import DDPGLoss
from canter.objectives.discrete_sac import DiscreteSACLoss
from canter.objectives.dqn import DQNLoss
from canter.objectives.iql import IQLLoss
from canter.objectives.ppo import ClipPPOLoss, KLPENPPOLoss, PPOLoss
from canter.objectives.redq import REDQLoss
from canter.objectives.reinforce import ReinforceLoss
from canter.objectives.sac import SACLoss
from canter.objectives.td3 import TD3Loss
from canter.objectives.updaters import HardUpdate, SoftUpdate, group_optimizers

__all__ = [
    "A2CLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteSACLoss",
    "HardUpdate",
    "IQLLoss",
    "KLPENPPOLoss",
    "LossModule",
    "PPOLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "TD3Loss",
    "ValueEstimators",
    "adapted_kl_weight",
    "clipped_surrogate",
    "clipped_value_loss",
    "conservative_gap",
    "distance",
    "expectation",
    "expected_soft_value",
    "expectile_loss",
    "greedy_value",
    "group_optimizers",
    "policy_gradient",
    "sampled_kl",
    "smoothed_action",
    "soft_value",
    "temperature_loss",
    "weighted_cloning",
]
