"""Training: single updates, the loop around them, and ready-made recipes."""

from canter.trainers.a2c import A2CConfig, A2CTrainer
from canter.trainers.alphazero import AlphaZeroConfig, AlphaZeroTrainer
from canter.trainers.cql import CQLConfig, CQLTrainer
from canter.trainers.ddpg import DDPGConfig, DDPGTrainer
from canter.trainers.dqn import DQNConfig, DQNTrainer
from canter.trainers.evaluation import evaluate
from canter.trainers.exporting import export_policy
from canter.trainers.iql import IQLConfig, IQLTrainer
from canter.trainers.learner import Learner, Phase
from canter.trainers.loading import load_policy
from canter.trainers.ppo import PPOConfig, PPOTrainer
from canter.trainers.redq import REDQConfig, REDQTrainer
from canter.trainers.reinforce import ReinforceConfig, ReinforceTrainer
from canter.trainers.resuming import resume
from canter.trainers.sac import SACConfig, SACTrainer
from canter.trainers.td3 import TD3Config, TD3Trainer
from canter.trainers.trainer import Trainer

__all__ = [
    "A2CConfig",
    "A2CTrainer",
    "AlphaZeroConfig",
    "AlphaZeroTrainer",
    "CQLConfig",
    "CQLTrainer",
    "DDPGConfig",
    "DDPGTrainer",
    "DQNConfig",
    "DQNTrainer",
    "IQLConfig",
    "IQLTrainer",
    "Learner",
    "PPOConfig",
    "PPOTrainer",
    "Phase",
    "REDQConfig",
    "REDQTrainer",
    "ReinforceConfig",
    "ReinforceTrainer",
    "SACConfig",
    "SACTrainer",
    "TD3Config",
    "TD3Trainer",
    "Trainer",
    "evaluate",
    "export_policy",
    "load_policy",
    "resume",
]
