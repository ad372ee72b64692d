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
    projected_distribution,
    quantile_huber_loss,
    sampled_kl,
    smoothed_action,
    soft_value,
    temperature_loss,
    truncated_atoms,
    weighted_cloning,
)
from canter.objectives._functional import distance_loss, hold_out_net
from canter.objectives.a2c import A2CLoss
from canter.objectives.bc import BCLoss
from canter.objectives.common import LossModule, ValueEstimators, default_value_kwargs
from canter.objectives.cql import CQLLoss
from canter.objectives.crossq import CrossQLoss
from canter.objectives.ddpg import DDPGLoss
from canter.objectives.discrete_cql import DiscreteCQLLoss
from canter.objectives.discrete_sac import DiscreteSACLoss
from canter.objectives.distributional import DistributionalDQNLoss
from canter.objectives.dqn import DQNLoss
from canter.objectives.iql import DiscreteIQLLoss, IQLLoss
from canter.objectives.ppo import ClipPPOLoss, KLPENPPOLoss, PPOLoss
from canter.objectives.q_regression import QRegressionLoss
from canter.objectives.qmix import QMixerLoss
from canter.objectives.quantile import QuantileDQNLoss
from canter.objectives.redq import REDQLoss
from canter.objectives.reinforce import ReinforceLoss
from canter.objectives.sac import SACLoss
from canter.objectives.td3 import TD3Loss
from canter.objectives.td3_bc import TD3BCLoss
from canter.objectives.tqc import TQCLoss
from canter.objectives.updaters import HardUpdate, SoftUpdate, group_optimizers

__all__ = [
    "A2CLoss",
    "BCLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "CrossQLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteCQLLoss",
    "DiscreteIQLLoss",
    "DiscreteSACLoss",
    "DistributionalDQNLoss",
    "HardUpdate",
    "IQLLoss",
    "KLPENPPOLoss",
    "LossModule",
    "PPOLoss",
    "QMixerLoss",
    "QRegressionLoss",
    "QuantileDQNLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "TD3BCLoss",
    "TD3Loss",
    "TQCLoss",
    "ValueEstimators",
    "adapted_kl_weight",
    "clipped_surrogate",
    "clipped_value_loss",
    "conservative_gap",
    "default_value_kwargs",
    "distance",
    "distance_loss",
    "expectation",
    "expected_soft_value",
    "expectile_loss",
    "greedy_value",
    "group_optimizers",
    "hold_out_net",
    "policy_gradient",
    "projected_distribution",
    "quantile_huber_loss",
    "sampled_kl",
    "smoothed_action",
    "soft_value",
    "temperature_loss",
    "truncated_atoms",
    "weighted_cloning",
]
