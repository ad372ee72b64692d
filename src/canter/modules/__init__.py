"""Networks, distributions, policies and critics."""

from tensordict.nn import NormalParamExtractor

from canter.modules.actors import (
    Actor,
    ActorValueOperator,
    ProbabilisticActor,
    RandomPolicy,
    ValueOperator,
)
from canter.modules.distributions import (
    IndependentNormal,
    MaskedCategorical,
    OneHotCategorical,
    TanhNormal,
)
from canter.modules.networks import MLP, ConvNet, MultiAgentMLP

__all__ = [
    "MLP",
    "Actor",
    "ActorValueOperator",
    "ConvNet",
    "IndependentNormal",
    "MaskedCategorical",
    "MultiAgentMLP",
    "NormalParamExtractor",
    "OneHotCategorical",
    "ProbabilisticActor",
    "RandomPolicy",
    "TanhNormal",
    "ValueOperator",
]
