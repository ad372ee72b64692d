"""Networks, distributions, policies and critics."""

from tensordict.nn import NormalParamExtractor

from canter.modules.actors import (
    Actor,
    ActorCriticOperator,
    ActorCriticWrapper,
    ActorValueOperator,
    ProbabilisticActor,
    RandomPolicy,
    SafeModule,
    SafeSequential,
    TanhModule,
    ValueOperator,
)
from canter.modules.architectures import (
    DdpgCnnActor,
    DdpgCnnQNet,
    DdpgMlpActor,
    DdpgMlpQNet,
    DuelingCnnDQNet,
)
from canter.modules.distributions import (
    Delta,
    IndependentNormal,
    MaskedCategorical,
    OneHotCategorical,
    TanhDelta,
    TanhNormal,
    TruncatedNormal,
)
from canter.modules.exploration import (
    AdditiveGaussianModule,
    EGreedyModule,
    OrnsteinUhlenbeckProcessModule,
)
from canter.modules.layers import BatchRenorm1d, NoisyLinear, reset_noise
from canter.modules.mixers import QMixer, VDNMixer
from canter.modules.networks import MLP, ConvNet, MultiAgentMLP
from canter.modules.qvalue import (
    DistributionalQValueActor,
    DistributionalQValueModule,
    QValueActor,
    QValueModule,
)
from canter.modules.recurrent import GRUModule, LSTMModule, set_recurrent_mode

__all__ = [
    "MLP",
    "Actor",
    "ActorCriticOperator",
    "ActorCriticWrapper",
    "ActorValueOperator",
    "AdditiveGaussianModule",
    "BatchRenorm1d",
    "ConvNet",
    "DdpgCnnActor",
    "DdpgCnnQNet",
    "DdpgMlpActor",
    "DdpgMlpQNet",
    "Delta",
    "DistributionalQValueActor",
    "DistributionalQValueModule",
    "DuelingCnnDQNet",
    "EGreedyModule",
    "GRUModule",
    "IndependentNormal",
    "LSTMModule",
    "MaskedCategorical",
    "MultiAgentMLP",
    "NoisyLinear",
    "NormalParamExtractor",
    "OneHotCategorical",
    "OrnsteinUhlenbeckProcessModule",
    "ProbabilisticActor",
    "QMixer",
    "QValueActor",
    "QValueModule",
    "RandomPolicy",
    "SafeModule",
    "SafeSequential",
    "TanhDelta",
    "TanhModule",
    "TanhNormal",
    "TruncatedNormal",
    "VDNMixer",
    "ValueOperator",
    "reset_noise",
    "set_recurrent_mode",
]
