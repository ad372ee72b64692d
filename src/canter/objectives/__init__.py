"""Losses, and updaters of their target networks."""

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
    "group_optimizers",
]
