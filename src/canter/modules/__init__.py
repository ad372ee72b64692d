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
from canter.modules.recurrent import GRUModule, LSTMModule, set_recurrent_mode

__all__ = [
    "MLP",
    "Actor",
    "ActorValueOperator",
    "ConvNet",
    "GRUModule",
    "IndependentNormal",
    "LSTMModule",
    "MaskedCategorical",
    "MultiAgentMLP",
    "NormalParamExtractor",
    "OneHotCategorical",
    "ProbabilisticActor",
    "RandomPolicy",
    "TanhNormal",
    "ValueOperator",
    "set_recurrent_mode",
]
