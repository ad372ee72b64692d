"""The network of a search."""

import math

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from canter._keys import as_key
from canter.algorithms._configs import AlgorithmConfig
from canter.algorithms._specs import GameSpecs
from canter.algorithms.networks._layers import features, mlp
from canter.modules._sampling import required
from canter.search._models import EnvModel


def policy_value(specs: GameSpecs, config: AlgorithmConfig) -> TensorDictModuleBase:
    """For `SelfPlay`: writes `"logits"`, `"state_value"`, and the best legal logit's action."""
    return _PolicyValue(specs, config)


class _PolicyValue(TensorDictModuleBase):
    def __init__(self, specs: GameSpecs, config: AlgorithmConfig) -> None:
        super().__init__()
        self._model = model = EnvModel(specs.game)
        observed = specs.game.observation_spec_unbatched.leaves()
        self.in_keys = [as_key(path) for path in observed]
        self.out_keys = ["logits", "state_value", as_key(model.action)]
        self._masked, self._reads = model.legal in observed, [*specs.observations]
        self.features = features(specs, config)
        self.mlp = mlp(self.features.size, model.actions + 1, config)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        model = self._model
        out = self.mlp(self.features(*(required(tensordict, path) for path in self._reads)))
        logits = out[..., :-1]
        if self._masked:
            logits = logits.where(required(tensordict, model.legal).bool(), -math.inf)
        tensordict.set("logits", logits).set("state_value", out[..., -1:])
        return tensordict.set(model.action, model.encode(logits.argmax(-1)))
