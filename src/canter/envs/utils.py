"""Helpers for stepping envs by hand."""

from tensordict.nn import InteractionType as ExplorationType
from tensordict.nn import set_interaction_type as set_exploration_type

from canter.envs._check import check_env_specs
from canter.envs._mdp import step_mdp
from canter.envs._specs import make_composite_from_td
from canter.envs.libs._groups import MarlGroupMapType

__all__ = [
    "ExplorationType",
    "MarlGroupMapType",
    "check_env_specs",
    "make_composite_from_td",
    "set_exploration_type",
    "step_mdp",
]
