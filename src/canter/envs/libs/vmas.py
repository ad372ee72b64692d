"""VMAS, a simulator of several agents that steps many worlds at once, in torch."""

import contextlib
import random
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError, nearest, require
from canter._keys import Leaves, Path, build
from canter._trees import GivenOptions, Saved, State
from canter.data import Bounded, Categorical, Composite, MultiCategorical, OneHot, Unbounded
from canter.data.specs import TensorSpec
from canter.data.specs.base import Device
from canter.envs._core import checked_seed
from canter.envs._layout import chosen
from canter.envs.base import EnvBase
from canter.envs.libs._groups import GroupMap, MarlGroupMapType
from canter.envs.libs._vmas_state import load_world, save_world

__all__ = ["VmasEnv", "VmasWrapper"]


class VmasWrapper(EnvBase):
    """Wraps what `vmas.make_env` made. Each group of agents is a group of keys, a row an agent.

    A group holds `"observation"`, `"info"`, `"action"` and `"reward"`. The flags are at the root,
    and `max_steps` truncates. By default `"red_0"` and `"red_1"` make the group `"red"`, a lone
    group is `"agents"`, and agents whose spaces differ are each a group. Attributes that it lacks,
    such as `render`, are looked up in the simulator.

    >>> import vmas
    >>> from canter.envs import VmasWrapper
    >>> VmasWrapper(vmas.make_env("balance", 2)).rollout(3)["agents", "action"].shape
    torch.Size([2, 3, 3, 2])
    """

    def __init__(
        self, env: Any, categorical_actions: bool = True, group_map: GroupMap = None
    ) -> None:
        super().__init__(device=env.device, batch_size=(env.num_envs,))
        env.terminated_truncated, env.dict_spaces = True, False
        self._simulator, self._one_hot = [env], not categorical_actions
        self._random = [*type(env).vmas_random_state]
        self._spoilt = torch.zeros(env.num_envs, dtype=torch.bool, device=env.device)
        self.agent_names = [agent.name for agent in env.agents]
        with self._own_generators():
            shown = self._shown(*env.get_from_scenario(True, False, True, False))
        observed = [
            {p: Unbounded(x.shape[1:], dtype=x.dtype) for p, x in own.items()} for own in shown
        ]
        actions = [self._action_spec(env.get_agent_action_space(agent)) for agent in env.agents]
        self.group_map = _groups(
            self.agent_names, [*zip(observed, actions, strict=True)], group_map
        )
        self._members = {
            group: [self.agent_names.index(name) for name in names]
            for group, names in self.group_map.items()
        }
        observation, action, reward = Composite(), Composite(), Composite()
        for group, members in self._members.items():
            observation[group] = Composite(observed[members[0]]).expand(len(members))
            action[group] = Composite(action=actions[members[0]]).expand(len(members))
            reward[group] = Composite(reward=Unbounded((1,))).expand(len(members))
        self.observation_spec_unbatched = observation
        self.full_action_spec_unbatched, self.full_reward_spec_unbatched = action, reward

    @property
    def _env(self) -> Any:
        return self._simulator[0]

    def _action_spec(self, space: Any) -> TensorSpec:
        if hasattr(space, "low"):
            return Bounded(space.low, space.high)
        if hasattr(space, "nvec"):
            if self._one_hot:
                raise UsageError("multidiscrete_actions needs categorical_actions=True")
            return MultiCategorical(space.nvec)
        return OneHot(space.n) if self._one_hot else Categorical(space.n)

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """VMAS has one random state for all its envs, so evaluation would change training."""
        shared = type(self._env).vmas_random_state
        others, shared[:] = shared[:], self._random
        try:
            yield
        finally:
            self._random, shared[:] = shared[:], others

    def _set_seed(self, seed: int) -> None:
        self._random = _generators(seed)

    def _shown(self, observations: list[Any], infos: list[Any]) -> list[Leaves]:
        """The entries of each agent."""
        return [
            _flat(observation, ("observation",)) | _flat(info, ("info",))
            for observation, info in zip(observations, infos, strict=True)
        ]

    def _grouped(self, shown: list[Leaves], root: Leaves) -> TensorDictBase:
        entries = {
            (group, *path): torch.stack([shown[i][path] for i in members], 1)
            for group, members in self._members.items()
            for path in shown[members[0]]
        }
        return build(entries | root, self.batch_size, self._step_layout.groups, self.device)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        self._refuse_keywords(kwargs)
        self._check_open()
        rows = chosen(tensordict, "_reset")
        with self._own_generators():
            if rows is None or rows.all():
                self._env.reset(return_observations=False)
            else:
                for index in rows.nonzero()[:, 0].tolist():
                    self._env.reset_at(index, return_observations=False)
            shown = self._shown(*self._env.get_from_scenario(True, False, True, False))
        self._spoilt &= False if rows is None else ~rows
        return self._grouped(shown, {p: spec.zero() for p, spec in self._step_layout.flags.items()})

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._check_open()
        rows = chosen(tensordict, "_step")
        if (self._spoilt if rows is None else self._spoilt & rows).any():
            raise UsageError("VMAS steps all worlds at once: reset one that was left out of a step")
        if rows is not None:
            self._spoilt |= ~rows
        actions: list[Any] = [None] * len(self.agent_names)
        for group, members in self._members.items():
            action = tensordict.get((group, "action"))
            if isinstance(self._step_layout.actions[group, "action"], OneHot):
                action = action.float().argmax(-1)
            for index, own in zip(members, action.unbind(1), strict=True):
                actions[index] = own.reshape(len(own), -1)
        with self._own_generators():
            observations, rewards, terminated, truncated, infos = self._env.step(actions)
        shown = self._shown(observations, infos)
        for own, reward in zip(shown, rewards, strict=True):
            own["reward",] = reward.float().reshape(-1, 1)
        flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
        return self._grouped(shown, {(name,): x.reshape(-1, 1) for name, x in flags.items()})

    def to(self, device: Device) -> Any:  # type: ignore[override]
        if torch.empty(0, device=device).device != self._spoilt.device:
            raise UsageError(f"a VMAS env stays on its device: make it with device={device!r}")
        return self

    def state_dict(self) -> State:  # type: ignore[override]
        ours, (_, keys, *numpy), (version, words, gauss) = self._random
        return {
            "world": save_world(self._env),
            "spoilt": self._spoilt.clone(),
            "torch": ours.clone(),
            "numpy": [torch.from_numpy(keys.astype(np.int64)), *numpy],
            "python": [version, torch.tensor(words), gauss],
        }

    def load_state_dict(self, state: Saved) -> None:  # type: ignore[override]
        load_world(self._env, state["world"])
        self._spoilt.copy_(state["spoilt"])
        (keys, *numpy), (version, words, gauss) = state["numpy"], state["python"]
        self._random = [
            state["torch"].clone(),
            ("MT19937", keys.numpy().astype(np.uint32), *numpy),
            (version, tuple(words.tolist()), gauss),
        ]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_simulator" not in self.__dict__:
            return super().__getattr__(name)
        return getattr(self._env, name)


class VmasEnv(VmasWrapper):
    """`num_envs` worlds of a VMAS scenario. Other keywords go to it, as `scenario_kwargs` do.

    Without a `seed`, one is drawn from torch's generator.

    >>> from canter.envs import VmasEnv
    >>> env = VmasEnv("navigation", num_envs=4, max_steps=5, n_agents=3)
    >>> env.rollout(100)["next", "agents", "reward"].shape
    torch.Size([4, 5, 3, 1])
    """

    def __init__(
        self,
        scenario: object,
        *,
        num_envs: int,
        continuous_actions: bool = True,
        max_steps: int | None = None,
        categorical_actions: bool = True,
        seed: int | None = None,
        group_map: GroupMap = None,
        scenario_kwargs: GivenOptions | None = None,
        device: Device = None,
        **kwargs: object,
    ) -> None:
        vmas = require("vmas", "vmas")
        if isinstance(scenario, str) and scenario not in scenario_names():
            raise UsageError(
                f'unknown VMAS scenario "{scenario}"{nearest(scenario, scenario_names())}'
            )
        seed = int(torch.randint(2**31, ())) if seed is None else checked_seed(seed)
        shared = vmas.simulator.environment.Environment.vmas_random_state
        others, shared[:] = shared[:], _generators(seed)
        try:
            env = vmas.make_env(
                scenario,
                num_envs,
                device or "cpu",
                continuous_actions,
                max_steps=max_steps,
                **(dict(scenario_kwargs or {}) | kwargs),
            )
            super().__init__(env, categorical_actions, group_map)
        finally:
            shared[:] = others
        self.scenario_name = scenario if isinstance(scenario, str) else type(scenario).__name__


def scenario_names() -> list[str]:
    vmas = require("vmas", "vmas")
    return [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]


def _generators(seed: int) -> list[Any]:
    """The states of torch's, numpy's and Python's, as VMAS keeps them."""
    return [
        torch.Generator().manual_seed(seed).get_state(),
        np.random.RandomState(seed % 2**32).get_state(),
        random.Random(seed).getstate(),
    ]


def _flat(value: Tensor | Mapping[str, Any], path: Path) -> Leaves:
    if isinstance(value, Tensor):
        return {path: (value if value.ndim > 1 else value[:, None]).float()}
    return {p: x for key, own in value.items() for p, x in _flat(own, (*path, key)).items()}


def _groups(names: list[str], specs: list[object], given: GroupMap) -> dict[str, list[Any]]:
    def are_alike(group: list[Any]) -> bool:
        return all(specs[names.index(name)] == specs[names.index(group[0])] for name in group)

    if given is None:
        kinds: dict[str, list[Any]] = {}
        for name in names:
            match = re.fullmatch(r"(.+)_\d+", name)
            kinds.setdefault(match[1] if match else "agents", []).append(name)
        groups: dict[str, list[Any]] = {}
        for kind, own in ({"agents": names} if len(kinds) == 1 else kinds).items():
            groups |= {kind: own} if are_alike(own) else {name: [name] for name in own}
        return groups
    chosen = given.get_group_map(names) if isinstance(given, MarlGroupMapType) else given
    groups = {group: list(own) for group, own in chosen.items()}
    if sorted(x for own in groups.values() for x in own) != sorted(names) or [] in groups.values():
        raise UsageError(f"group_map must have no empty group, and list each of {names} once")
    for group, own in groups.items():
        if not are_alike(own):
            raise UsageError(f'the spaces of {own} differ, so "{group}" cannot hold them all')
    return groups
