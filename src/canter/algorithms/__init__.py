"""The algorithms, and the parts for writing your own. `canter.trainers.Trainer` runs them."""

from canter.algorithms._advantages import Advantages
from canter.algorithms._configs import (
    AlgorithmConfig,
    EntropyKeys,
    OfflineConfig,
    OffPolicyConfig,
    OnPolicyConfig,
    RecurrentKeys,
    ReplayConfig,
    Schedule,
)
from canter.algorithms._data.dataset import Dataset
from canter.algorithms._data.replay import Replay
from canter.algorithms._data.rollouts import Rollouts
from canter.algorithms._data.self_play import SelfPlay, SelfPlayConfig
from canter.algorithms._data.team import TeamReplay
from canter.algorithms._specs import EnvSpecs, GameSpecs
from canter.algorithms.a2c import A2C
from canter.algorithms.alphazero import AlphaZero
from canter.algorithms.base import Algorithm, Metrics, soft_update, stacked
from canter.algorithms.bc import BC
from canter.algorithms.cql import CQL
from canter.algorithms.crossq import CrossQ
from canter.algorithms.ddpg import DDPG
from canter.algorithms.dqn import DQN
from canter.algorithms.grpo import GRPO
from canter.algorithms.iql import IQL
from canter.algorithms.ppo import PPO
from canter.algorithms.pqn import PQN
from canter.algorithms.qmix import QMIX
from canter.algorithms.redq import REDQ
from canter.algorithms.reinforce import Reinforce
from canter.algorithms.sac import SAC
from canter.algorithms.td3 import TD3
from canter.algorithms.td3_bc import TD3BC
from canter.algorithms.tqc import TQC

__all__ = [
    "A2C",
    "BC",
    "CQL",
    "DDPG",
    "DQN",
    "GRPO",
    "IQL",
    "PPO",
    "PQN",
    "QMIX",
    "REDQ",
    "SAC",
    "TD3",
    "TD3BC",
    "TQC",
    "Advantages",
    "Algorithm",
    "AlgorithmConfig",
    "AlphaZero",
    "CrossQ",
    "Dataset",
    "EntropyKeys",
    "EnvSpecs",
    "GameSpecs",
    "Metrics",
    "OffPolicyConfig",
    "OfflineConfig",
    "OnPolicyConfig",
    "RecurrentKeys",
    "Reinforce",
    "Replay",
    "ReplayConfig",
    "Rollouts",
    "Schedule",
    "SelfPlay",
    "SelfPlayConfig",
    "TeamReplay",
    "soft_update",
    "stacked",
]
