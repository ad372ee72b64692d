"""The recipes, by the names that the command line and a run's folder use."""

import importlib

from canter._errors import UsageError, nearest
from canter.trainers.a2c import A2CTrainer
from canter.trainers.alphazero import AlphaZeroTrainer
from canter.trainers.cql import CQLTrainer
from canter.trainers.ddpg import DDPGTrainer
from canter.trainers.dqn import DQNTrainer
from canter.trainers.iql import IQLTrainer
from canter.trainers.ppo import PPOTrainer
from canter.trainers.recipe import Recipe
from canter.trainers.redq import REDQTrainer
from canter.trainers.reinforce import ReinforceTrainer
from canter.trainers.sac import SACTrainer
from canter.trainers.td3 import TD3Trainer

_ALL: tuple[type[Recipe], ...] = (
    PPOTrainer,
    A2CTrainer,
    ReinforceTrainer,
    DQNTrainer,
    DDPGTrainer,
    TD3Trainer,
    SACTrainer,
    REDQTrainer,
    IQLTrainer,
    CQLTrainer,
    AlphaZeroTrainer,
)
RECIPES = {recipe._algorithm: recipe for recipe in _ALL}


def recipe_named(name: str) -> type[Recipe]:
    if name == "grpo":  # which lives above this package
        return importlib.import_module("canter.llm").GRPOTrainer
    if name not in RECIPES:
        raise UsageError(f'unknown algorithm "{name}"{nearest(name, RECIPES)}')
    return RECIPES[name]
