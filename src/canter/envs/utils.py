"""Helpers for stepping envs by hand."""

from tensordict.nn import InteractionType as ExplorationType
from tensordict.nn import set_interaction_type as set_exploration_type

from canter.envs._check import check_env_specs
from canter.envs._mdp import step_mdp

__all__ = ["ExplorationType", "check_env_specs", "set_exploration_type", "step_mdp"]
