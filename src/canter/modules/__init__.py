"""Networks, distributions, policies and critics."""

from tensordict.nn import NormalParamExtractor

from canter.modules.actors import (
    Actor,
    ActorValueOperator,
    ProbabilisticActor,
    RandomPolicy,
    TanhModule,
    ValueOperator,
)
from canter.modules.distributions import (
    IndependentNormal,
    MaskedCategorical,
    OneHotCategorical,
    TanhNormal,
)
from canter.modules.exploration import (
    AdditiveGaussianModule,
    EGreedyModule,
    OrnsteinUhlenbeckProcessModule,
)
from canter.modules.networks import MLP, ConvNet, MultiAgentMLP
from canter.modules.qvalue import QValueActor, QValueModule
from canter.modules.recurrent import GRUModule, LSTMModule, set_recurrent_mode

__all__ = [
    "MLP",
    "Actor",
    "ActorValueOperator",
    "AdditiveGaussianModule",
    "ConvNet",
    "EGreedyModule",
    "GRUModule",
    "IndependentNormal",
    "LSTMModule",
    "MaskedCategorical",
    "MultiAgentMLP",
    "NormalParamExtractor",
    "OneHotCategorical",
    "OrnsteinUhlenbeckProcessModule",
    "ProbabilisticActor",
    "QValueActor",
    "QValueModule",
    "RandomPolicy",
    "TanhModule",
    "TanhNormal",
    "ValueOperator",
    "set_recurrent_mode",
]
