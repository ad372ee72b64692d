"""The advantages of a batch of rollouts."""

from functools import partial

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from canter._capture import Capture
from canter._keys import Key, Leaves, Path, as_path, build, groups, leaves
from canter._sources.episodes import ReturnScaler
from canter.algorithms._configs import OnPolicyConfig
from canter.algorithms._specs import EnvSpecs
from canter.modules import set_recurrent_mode
from canter.objectives.value import GAE
from canter.objectives.value._lagged import LaggedGAE, truncated_ratio

_ROWS_FOR_AN_END = 8


class Advantages(nn.Module):
    """Adds `"advantage"` and `"value_target"` to a copy of a batch from `Rollouts`, by GAE.

    With delta[t] = r[t] + gamma V(s[t + 1]) - V(s[t]), in which V is 0 after a termination:

        advantage[t] = delta[t] + gamma lmbda advantage[t + 1], within an episode
        value_target[t] = V(s[t]) + advantage[t]

    With `normalize_rewards`, r is first divided by the running deviation of the discounted return.
    With `ray.max_lag`, V-trace corrects for the older policy that collected; `has_ratio` says that
    the loss weights each action by the ratio of the policies itself, as PPO's does. With no
    `actor`, nothing is corrected.

    >>> from canter.trainers import PPOTrainer
    >>> with PPOTrainer("CartPole-v1") as trainer:
    ...     trainer.algorithm.advantages(trainer.collector.next())["advantage"].shape
    torch.Size([16, 64, 1])
    """

    def __init__(
        self,
        actor: TensorDictModuleBase | None,
        critic: TensorDictModuleBase,
        specs: EnvSpecs,
        config: OnPolicyConfig,
        lmbda: float,
        *,
        has_ratio: bool = False,
    ) -> None:
        super().__init__()
        self.specs, keys = specs, specs.value_keys
        self.gae = GAE(gamma=config.gamma, lmbda=lmbda, value_network=None)
        if config.ray.max_lag and actor is not None:
            self.gae = LaggedGAE(config.gamma, lmbda, has_ratio)
        self.gae._trusts_order = True
        flags = {name: (*specs.flags, name) for name in ("done", "terminated")}
        self.gae.set_keys(reward=specs.key("_reward"), **keys, **flags)
        self.shape = (config.num_envs, *([specs.num_agents] if specs.num_agents else []), 1)
        self.scaler = ReturnScaler(self.shape, config.gamma) if config.normalize_rewards else None
        is_small = not (config.recurrent or config.encoder or specs.images)
        self._values = _Values(critic, keys["value"], config.compile is True and is_small)
        self._ratio = partial(truncated_ratio, actor)

    @torch.no_grad()
    @set_recurrent_mode(False)  # each step from the state that it was collected with
    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        specs, entries, key = self.specs, leaves(batch), self._values.key
        ended, batch = specs._episode_ends(entries), batch.copy()
        reward = entries[specs.reward_key].float().reshape(*batch.shape, -1, *self.shape[2:])
        reward = reward.expand(*batch.shape, *self.shape[1:])
        if self.scaler is not None:
            reward = self.scaler(reward, ended, specs._acting_rows(entries))
        value, next_value = self._values(batch, entries, ended)
        batch.set(key, value).set(("next", key), next_value)
        if isinstance(self.gae, LaggedGAE):
            self.gae.rho = self._ratio(batch, reward.shape)
        return self.gae(batch.set(("next", specs.key("_reward")), reward))


class _Values:
    """A step's next value is the following step's own, except at the end of an episode or batch.

    The critic sees only the next observations of those ends. Their number varies, so a graph has
    room for a fixed share of the rows, and a second graph takes all of them if that is too few.
    """

    def __init__(self, critic: TensorDictModuleBase, key: Key, compile: bool) -> None:
        self.critic, self.key = critic, key
        self.paths: list[Path] = [as_path(own) for own in critic.in_keys]
        self.capture = Capture("the critic", critic) if compile else None

    def __call__(
        self, batch: TensorDictBase, entries: Leaves, ended: Tensor
    ) -> tuple[Tensor, Tensor]:
        ends = ended.clone()
        ends[:, -1] = True
        if self.capture is not None:
            paths = [*self.paths, *(("next", *path) for path in self.paths)]
            found = np.flatnonzero(ends.numpy(force=True))
            room = max(2 * len(ends), ends.numel() // _ROWS_FOR_AN_END)
            rows = np.resize(found, room if len(found) <= room else ends.numel())  # with repeats
            arguments = [torch.from_numpy(rows).to(ends.device), *(entries[p] for p in paths)]
            traced = partial(self._traced, batch, paths)
            if program := self.capture.program(traced, arguments, None):
                out = program(arguments)
                return out["now"], out["next"]
        now, after = (x.select(*self.paths, strict=False) for x in (batch, batch["next"]))
        value = self.critic(now).get(self.key)
        next_value = value.roll(-1, 1)
        next_value[ends] = self.critic(after[ends]).get(self.key)
        return value, next_value

    def _traced(
        self, like: TensorDictBase, paths: list[Path], rows: Tensor, *tensors: Tensor
    ) -> dict[str, Tensor]:
        entries, dims = dict(zip(paths, tensors, strict=True)), groups(like)
        now = {path: entries[path] for path in self.paths}
        after = {path: entries["next", *path].flatten(0, 1)[rows] for path in self.paths}
        value = self.critic(build(now, like.shape, dims)).get(self.key)
        next_value = value.roll(-1, 1).contiguous()
        next_value.flatten(0, 1)[rows] = self.critic(build(after, rows.shape, dims)).get(self.key)
        return {"now": value, "next": next_value}
