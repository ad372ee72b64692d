"""The recipes, by the names that the command line and a run's folder use."""

import importlib

from canter._errors import UsageError, nearest
from canter.trainers._loops.recipe import Recipe
from canter.trainers._recipes.a2c import A2CTrainer
from canter.trainers._recipes.alphazero import AlphaZeroTrainer
from canter.trainers._recipes.cql import CQLTrainer
from canter.trainers._recipes.ddpg import DDPGTrainer
from canter.trainers._recipes.dqn import DQNTrainer
from canter.trainers._recipes.iql import IQLTrainer
from canter.trainers._recipes.ppo import PPOTrainer
from canter.trainers._recipes.redq import REDQTrainer
from canter.trainers._recipes.reinforce import ReinforceTrainer
from canter.trainers._recipes.sac import SACTrainer
from canter.trainers._recipes.td3 import TD3Trainer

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
        known = [*RECIPES, "grpo"]
        hint = nearest(name, known, f"there are {', '.join(known)}")
        raise UsageError(f'unknown algorithm "{name}"{hint}')
    return RECIPES[name]
