"""The recipes, by the names that the command line and a run's folder use."""

from canter._errors import UsageError, nearest
from canter.trainers.ppo import PPOTrainer
from canter.trainers.recipe import Recipe

_ALL: tuple[type[Recipe], ...] = (PPOTrainer,)
RECIPES = {recipe._algorithm: recipe for recipe in _ALL}


def recipe_named(name: str) -> type[Recipe]:
    if name not in RECIPES:
        raise UsageError(f'unknown algorithm "{name}"{nearest(name, RECIPES)}')
    return RECIPES[name]
