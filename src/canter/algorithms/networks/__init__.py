"""Networks that are sized from an env's specs, as the config asks: `hidden`, `network` and so on.

Actors and critics read and write TensorDicts. `features` and `mlp` take tensors.
"""

from canter.algorithms.networks._games import policy_value
from canter.algorithms.networks._layers import features, mlp, state_features
from canter.algorithms.networks._mixer import mixer
from canter.algorithms.networks._off_policy import (
    deterministic_actor,
    q_critic,
    q_critics,
    state_critic,
    stochastic_actor,
)
from canter.algorithms.networks._on_policy import actor_critic
from canter.algorithms.networks._q_actor import epsilon_greedy, q_actor

__all__ = [
    "actor_critic",
    "deterministic_actor",
    "epsilon_greedy",
    "features",
    "mixer",
    "mlp",
    "policy_value",
    "q_actor",
    "q_critic",
    "q_critics",
    "state_critic",
    "state_features",
    "stochastic_actor",
]
