"""Training: single updates, the loop around them, and ready-made recipes."""

from canter.trainers._deploy.exporting import export_policy
from canter.trainers._deploy.loading import load_policy
from canter.trainers._phase import Phase
from canter.trainers._recipes.a2c import A2CConfig, A2CTrainer
from canter.trainers._recipes.alphazero import AlphaZeroConfig, AlphaZeroTrainer
from canter.trainers._recipes.cql import CQLConfig, CQLTrainer
from canter.trainers._recipes.ddpg import DDPGConfig, DDPGTrainer
from canter.trainers._recipes.dqn import DQNConfig, DQNTrainer
from canter.trainers._recipes.iql import IQLConfig, IQLTrainer
from canter.trainers._recipes.ppo import PPOConfig, PPOTrainer
from canter.trainers._recipes.redq import REDQConfig, REDQTrainer
from canter.trainers._recipes.reinforce import ReinforceConfig, ReinforceTrainer
from canter.trainers._recipes.sac import SACConfig, SACTrainer
from canter.trainers._recipes.td3 import TD3Config, TD3Trainer
from canter.trainers._runs.resuming import resume
from canter.trainers.evaluation import evaluate
from canter.trainers.learner import Learner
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
