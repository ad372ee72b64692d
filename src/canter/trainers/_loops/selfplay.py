"""The parts of self-play: a batch of games, the network, its targets and its loss."""

import math
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter._keys import align, as_key, leaves, unchecked
from canter.envs import EnvBase
from canter.envs._layout import chosen
from canter.envs._specs import ROLES
from canter.modules._sampling import required
from canter.objectives import LossModule
from canter.objectives.value.functional import td_lambda_return_estimate
from canter.search._models import PLAYER, EnvModel
from canter.trainers._networks.pieces import new_features, new_network
from canter.trainers._networks.teams import Team


class Games(EnvBase):
    """`count` episodes of one stateless env, which takes them all in each step."""

    batch_locked = False

    def __init__(self, env: EnvBase, count: int, *, searched: bool = True) -> None:
        super().__init__(device=env.device, batch_size=count)
        self._searched = searched  # whether the search steps `env` itself, and not a copy
        self.env, self._model, self._action_masks = env, EnvModel(env), env._action_masks
        for role in ROLES:
            spec = env._role_spec(role)[(0,) * len(env.batch_size)]
            self._set_role_spec(role, spec.expand(count, *spec.shape))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.env._next_of(tensordict)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        if (rows := chosen(tensordict, "_reset")) is None:
            return self._model.openings(*self.batch_size)
        return self._model.openings(int(rows.sum()))[(rows.cumsum(0) - 1).clamp(min=0)]

    def _set_seed(self, seed: int) -> None:
        self.env.set_seed(seed)

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return self.env.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # type: ignore[override]
        self.env.load_state_dict(state)

    @property
    def _restored(self) -> bool:
        """The positions are in the data, so only a generator of the env's own can be lost."""
        kinds = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
        if any(isinstance(x, kinds) for part in self.env.modules() for x in vars(part).values()):
            return self._searched and self.env._restored
        return True

    def close(self) -> None:
        self.env.close()
        super().close()


class PolicyValue(TensorDictModuleBase):
    """One network for the logits and the value. Used alone, it plays its best legal logit."""

    def __init__(self, env: EnvBase, config: Any) -> None:
        super().__init__()
        self._model = model = EnvModel(env)
        specs = env.observation_spec_unbatched.leaves()
        self.in_keys = [as_key(path) for path in specs]
        self.out_keys = ["logits", "state_value", as_key(model.action)]
        self._masked = model.legal in specs
        if len(specs) > 1:  # the mask says little that the position does not
            specs = {path: spec for path, spec in specs.items() if path != model.legal}
        team = Team((), None, specs, {model.action: model.spec}, {}, model.reward, ())
        self.features, self._reads = (
            new_features(config, team, config.normalize_observations),
            [*specs],
        )
        self.mlp = new_network(config, self.features.size, model.actions + 1)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        model = self._model
        out = self.mlp(self.features(*(required(tensordict, path) for path in self._reads)))
        logits = out[..., :-1]
        if self._masked:
            logits = logits.where(required(tensordict, model.legal).bool(), -math.inf)
        tensordict.set("logits", logits).set("state_value", out[..., -1:])
        return tensordict.set(model.action, model.encode(logits.argmax(-1)))


class SelfPlayLoss(LossModule):
    """Cross-entropy to the search's policy, and the squared error of the value."""

    def __init__(self, network: PolicyValue, critic_coeff: float) -> None:
        super().__init__()
        self.network, self.critic_coeff = network, critic_coeff

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        out = self.network(batch.copy())
        log_probs = out.get("logits").log_softmax(-1).nan_to_num(math.nan, neginf=0.0)
        error = out.get("state_value") - batch.get("value_target")
        terms = {
            "loss_policy": self.reduce(-(batch.get("search_probs") * log_probs).sum(-1), batch),
            "loss_value": self.critic_coeff * self.reduce(error.square(), batch),
            "entropy": self._average(-(log_probs.exp() * log_probs).sum(-1), batch),
        }
        return unchecked(terms, torch.Size())


def side_of(step: TensorDictBase) -> Tensor:
    """[..., 1]: 1 where player 0 is to move, and -1 where the other is."""
    player = leaves(step).get(PLAYER, torch.zeros(step.shape, device=step.get("done").device))
    return 1 - 2 * player.reshape(*step.shape, 1).float()


@torch.no_grad()
def value_targets(
    batch: TensorDictBase, reward: Tensor, network: PolicyValue, gamma: float, lmbda: float
) -> Tensor:
    """The lambda-return over the search's values, for the player to move, from [envs, time].

    Where the data ends short of a termination, the network's value stands in for the search's.
    """
    following, side = batch.get("next"), side_of(batch)
    done, terminated = (following.get(name).reshape(side.shape) for name in ("done", "terminated"))
    last = done[..., 0].clone()
    last[:, -1] = True
    next_value = batch.get("search_value").roll(-1, 1)
    next_value[last] = network(following.select(*network.in_keys)[last]).get("state_value")
    reward, next_value = side * align(reward, side).float(), side_of(following) * next_value
    return side * td_lambda_return_estimate(gamma, lmbda, next_value, reward, done, terminated)
