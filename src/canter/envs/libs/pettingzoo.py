"""PettingZoo's parallel envs."""

import importlib
import pathlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter._errors import MissingExtraError, SpecError, UsageError, nearest, require
from canter._keys import Path
from canter._trees import Options
from canter.data import Binary, Composite, Unbounded
from canter.data.specs import TensorSpec
from canter.data.specs.base import Device
from canter.envs._frame import Arrays, writer
from canter.envs._layout import FLAGS
from canter.envs._masks import match_masks
from canter.envs.libs._adapter import RESERVED, Adapter
from canter.envs.libs._groups import GroupMap, MarlGroupMapType
from canter.envs.libs._gym_info import Info, Specs, info_writer, mask_specs
from canter.envs.libs._gym_spaces import action_reader, observation_writer, to_specs
from canter.envs.libs._replay import ReplayDriver, Reset, Step

__all__ = ["PettingZooEnv", "PettingZooWrapper"]

_OBSERVATION, _ACTION, _LEGAL, _MASK = ("observation",), ("action",), ("action_mask",), ("mask",)
_TAKEN = RESERVED | {"state"}  # root keys, which no group may have as its name


class PettingZooWrapper(Adapter):
    """Wraps a PettingZoo parallel env. Each group of agents is a group of keys, a row an agent.

    A group holds `"observation"`, `"action"`, `"reward"`, its agents' flags, `"mask"`, which is
    True for the agents that act, and `"action_mask"` if the env has one. The root's flags say
    when the episode is over. An absent agent has zeros, and keeps the flags that it left with.

    Args:
        return_state: also observe `env.state()`, as `"state"`.
        group_map: the agents of each group. By default `"red_0"` and `"red_1"` make the group
            `"red"`; if their spaces differ, each kind is a group named after its first agent.
        use_mask: False leaves out `"mask"`. No agent may then be absent.
        categorical_actions: discrete values are indices from 0, and not one-hot.
        done_on_any: end the episode when the first agent is done, and truncate the others. The
            default is `not use_mask`.

    >>> from mpe2 import simple_spread_v4
    >>> from canter.envs import PettingZooWrapper
    >>> env = PettingZooWrapper(simple_spread_v4.parallel_env())
    >>> env.rollout(5)["next", "agent", "reward"].shape
    torch.Size([5, 3, 1])
    """

    def __init__(
        self,
        env: object,
        return_state: bool = False,
        group_map: GroupMap = None,
        use_mask: bool = True,
        categorical_actions: bool = True,
        seed: int | None = None,
        done_on_any: bool | None = None,
        *,
        device: Device = None,
    ) -> None:
        super().__init__(device=device)
        if not isinstance(env, require("pettingzoo", "pettingzoo").ParallelEnv):
            raise TypeError(
                f"PettingZooWrapper takes a parallel env, not a {type(env).__name__}: "
                "make it with parallel_env(), and not env()"
            )
        if not getattr(env, "possible_agents", None):
            raise UsageError(
                f"{type(env).__name__} has no possible_agents, and canter keeps a row for each "
                "agent: in its __init__, list every agent that may ever appear"
            )
        if isinstance(group_map, MarlGroupMapType):
            group_map = group_map.get_group_map(env.possible_agents)
        self.group_map = _groups(env) if group_map is None else _checked_groups(env, group_map)
        if taken := self.group_map.keys() & _TAKEN:
            raise UsageError(f'a group cannot be named "{min(taken)}": pass another group_map')
        done_on_any = not use_mask if done_on_any is None else done_on_any
        self._driver = _ZooDriver(env, self.group_map, categorical_actions, done_on_any)
        infos = env.reset()[1]  # only a reset shows whether `info` holds masks
        flag = Binary(1, dtype=torch.bool)
        observed: dict[str, object] = {}
        actions, rewards, flags = Composite(), Composite(), Composite(done=flag)
        for group, agents in self.group_map.items():
            space, action = env.observation_space(agents[0]), env.action_space(agents[0])
            own = to_specs(_without_mask(space), _OBSERVATION, categorical_actions)
            acts = to_specs(action, _ACTION, categorical_actions)
            own |= _mask_specs(space, acts, [infos.get(agent, {}) for agent in agents])
            if use_mask:
                own[_MASK] = Binary(shape=(), dtype=torch.bool)
            count = len(agents)
            observed[group] = Composite(own).expand(count)
            actions[group] = Composite(acts).expand(count)
            rewards[group] = Composite(reward=Unbounded((1,))).expand(count)
            flags[group] = Composite(done=flag).expand(count)
        if return_state:
            state = torch.as_tensor(env.state())
            observed["state"] = Unbounded(state.shape, dtype=state.dtype)
        self.observation_spec, self.action_spec = Composite(observed), actions
        self.reward_spec, self.done_spec = rewards, flags
        for group in self.group_map:
            if (group, *_LEGAL) in self.observation_spec:
                found = match_masks(self._step_layout, (group, *_ACTION), (group, *_LEGAL))
                self._action_masks.update(found)
        if seed is not None:
            self.set_seed(seed)


class PettingZooEnv(PettingZooWrapper):
    """The env of PettingZoo or MPE of that name, such as "sisl.pursuit_v4" or "pursuit_v4".

    Keywords that `PettingZooWrapper` lacks go to the env.

    >>> from canter.envs import PettingZooEnv
    >>> PettingZooEnv("simple_spread_v4", N=2).group_map
    {'agent': ['agent_0', 'agent_1']}
    """

    def __init__(
        self,
        task: str,
        parallel: bool = True,
        return_state: bool = False,
        group_map: GroupMap = None,
        use_mask: bool = True,
        categorical_actions: bool = True,
        seed: int | None = None,
        done_on_any: bool | None = None,
        *,
        device: Device = None,
        **kwargs: object,
    ) -> None:
        if not parallel:
            raise UsageError("canter steps all agents at once: pass parallel=True")
        modules = {module.rpartition(".")[2]: module for module in zoo_modules().values()}
        if (short := re.split("[./]", task)[-1]) not in modules:
            raise UsageError(f'unknown PettingZoo env "{task}"{nearest(short, modules)}')
        try:
            module = importlib.import_module(zoo_modules().get(task, modules[short]))
        except ImportError as error:
            raise MissingExtraError(f'"pettingzoo/{task}" cannot be imported: {error}') from error
        if not hasattr(module, "parallel_env"):
            raise UsageError(f'"pettingzoo/{task}" is played in turns, and has no parallel env')
        options = group_map, use_mask, categorical_actions, seed, done_on_any
        super().__init__(module.parallel_env(**kwargs), return_state, *options, device=device)


def zoo_modules() -> dict[str, str]:
    """The module behind each name. Files are listed, so that no other module is ever imported."""
    zoo, mpe = (
        pathlib.Path(require(name, "pettingzoo").__path__[0]) for name in ("pettingzoo", "mpe2")
    )
    modules = {f"mpe2.{file.stem}": f"mpe2.{file.stem}" for file in mpe.glob("*_v[0-9]*.py")}
    for file in zoo.glob("*/*_v[0-9]*.py"):
        short = f"{file.parent.name}.{file.stem}"
        modules[short] = modules[f"pettingzoo.{short}"] = f"pettingzoo.{short}"
    return modules


class _ZooDriver(ReplayDriver):
    def __init__(
        self, env: object, groups: dict[str, list[object]], categorical: bool, done_on_any: bool
    ) -> None:
        super().__init__(env)
        self.groups, self.categorical, self.done_on_any = groups, categorical, done_on_any
        self.flags: dict[
            object, tuple[bool, bool]
        ] = {}  # each agent's last terminated and truncated
        self.running = False
        self.seeder = np.random.default_rng()  # seeds each episode if the env shows no generator

    def _rows(self, arrays: Arrays) -> dict[object, Arrays]:
        """Each agent's part of the arrays, by its key within the group."""
        return {
            agent: {path[1:]: array[row, ...] for path, array in arrays.items() if path[0] == group}
            for group, agents in self.groups.items()
            for row, agent in enumerate(agents)
        }

    def observer(self, arrays: Arrays) -> Callable[[Any], None]:
        env, possible = self.env, set(self.env.possible_agents)
        writers = [self._agent_observer(agent, own) for agent, own in self._rows(arrays).items()]
        write_state = writer(arrays["state",], ("state",)) if ("state",) in arrays else None

        def write(observed: tuple[object, object]) -> None:
            acting = set(env.agents)
            if not acting <= possible:
                raise SpecError(
                    f"the agent {(acting - possible).pop()!r} is not in possible_agents"
                )
            for write_agent in writers:
                write_agent(*observed, acting)
            if write_state is not None:
                write_state(env.state())

        return write

    def _agent_observer(self, agent: object, own: Arrays) -> Callable[[Any, Any, set[Any]], None]:
        space = self.env.observation_space(agent)
        write = observation_writer(_without_mask(space), own, _OBSERVATION, self.categorical)
        blanks = [array for path, array in own.items() if path[:1] == _OBSERVATION]
        mask, in_observation = own.get(_MASK), _has_mask(space)
        legal = {path: array for path, array in own.items() if path[:1] == _LEGAL}
        write_legal = info_writer(list(legal), legal)

        def write_agent(observations: Any, infos: Any, acting: set[object]) -> None:
            acts = agent in acting
            if agent in observations:
                write(observations[agent])
            elif acts:
                raise SpecError(f"the env returned no observation for {agent!r}, which acts next")
            else:
                for array in blanks:
                    array.fill(0)
            if mask is not None:
                mask[()] = acts
            elif self.running and not acts:
                raise UsageError(f"{agent!r} is absent from a running episode: pass use_mask=True")
            if legal:
                given = (observations if in_observation else infos).get(agent, {})
                if given.get("action_mask") is not None:
                    write_legal(given, not acts)
                elif acts:
                    raise SpecError(f'the env returned no "action_mask" for {agent!r}')
                else:  # padding gives a policy something to draw
                    for array in legal.values():
                        array.fill(1)

        return write_agent

    def simulate(self, now: Arrays, next: Arrays) -> tuple[Step, Reset]:
        env = self.env
        readers = {
            agent: action_reader(env.action_space(agent), own, _ACTION, self.categorical)
            for agent, own in self._rows(now).items()
        }
        outcomes = {
            agent: (writer(own["reward",], ("reward",)), _flag_writer(own))
            for agent, own in self._rows(next).items()
        }
        write_first, write_next = self.observer(now), self.observer(next)
        write_root = _flag_writer(next)

        def step() -> Any:
            if not self.running:
                raise UsageError("the env has no running episode: reset it before it steps")
            actions = {agent: readers[agent]() for agent in env.agents}
            observations, rewards, terminated, truncated, infos = env.step(actions)
            if missing := actions.keys() - (rewards.keys() & terminated.keys() & truncated.keys()):
                raise SpecError(f"the env returned no reward or no flags for {missing.pop()!r}")
            self.flags |= {a: (bool(terminated[a]), bool(truncated[a])) for a in terminated}
            ends = [self.flags[agent] for agent in actions if any(self.flags[agent])]
            self.running = bool(env.agents) and not (self.done_on_any and ends)
            for agent, (write_reward, write_flags) in outcomes.items():
                write_reward(rewards.get(agent, 0.0))
                ended, cut = self.flags.get(agent, (False, False))
                write_flags(ended, cut or not (ended or self.running))
            if self.running:
                write_root(False, False)
            else:
                ended = bool(ends) and (any if self.done_on_any else all)(end[0] for end in ends)
                write_root(ended, not ended or any(end[1] for end in ends))
            write_next((observations, infos))
            return observations, infos

        def reset(arguments: Options) -> Any:
            if (seed := arguments.get("seed")) is not None:
                self.seeder = np.random.default_rng(seed)
            elif self._generator() is self.seeder:
                seed = int(self.seeder.integers(2**31))
            observed = env.reset(seed=seed)
            self.flags, self.running = {}, True
            write_first(observed)
            return observed

        return step, reset

    def _generator(self) -> np.random.Generator:
        own = getattr(self.env.unwrapped, "np_random", None)
        return own if isinstance(own, np.random.Generator) else self.seeder

    def get_random(self) -> Any:
        return self._generator().bit_generator.state

    def set_random(self, state: Any) -> None:
        self._generator().bit_generator.state = state


def _flag_writer(arrays: Mapping[Path, np.ndarray]) -> Callable[[bool, bool], None]:
    done, terminated, truncated = (arrays[name,].data for name in FLAGS)

    def write(ended: bool, cut: bool) -> None:
        terminated[0], truncated[0], done[0] = ended, cut, ended or cut

    return write


def _has_mask(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and "action_mask" in space.spaces


def _mask_specs(space: Any, actions: Specs, infos: Sequence[Info]) -> dict[Path, TensorSpec]:
    """The specs of a group's action masks, from its observation space or its first `infos`."""
    if not _has_mask(space):
        return mask_specs(infos, actions)
    switches = [spec.shape for spec in actions.values() if isinstance(spec, Binary)]
    return {
        path: spec if spec.shape in switches else Binary(shape=spec.shape, dtype=torch.bool)
        for path, spec in to_specs(space["action_mask"], _LEGAL, True).items()
    }


def _without_mask(space: Any) -> spaces.Space:
    if not _has_mask(space):
        return space
    return spaces.Dict([(name, part) for name, part in space.items() if name != "action_mask"])


def _alike(env: Any, a: object, b: object) -> bool:
    return all(space(a) == space(b) for space in (env.observation_space, env.action_space))


def _groups(env: Any) -> dict[str, list[object]]:
    kinds: dict[str, list[list[object]]] = {}  # for each name without its number, the equal agents
    for agent in env.possible_agents:
        name = re.sub(r"_?\d+$", "", str(agent)) or "agent"
        own = kinds.setdefault(f"{name}_agents" if name in _TAKEN else name, [])
        if (kind := next((kind for kind in own if _alike(env, kind[0], agent)), None)) is None:
            own.append([agent])
        else:
            kind.append(agent)
    return {
        name if len(own) == 1 else str(kind[0]): kind for name, own in kinds.items() for kind in own
    }


def _checked_groups(env: Any, groups: Mapping[str, Sequence[object]]) -> dict[str, list[object]]:
    listed = [agent for agents in groups.values() for agent in agents]
    if sorted(map(repr, listed)) != sorted(map(repr, env.possible_agents)) or not all(
        groups.values()
    ):
        raise UsageError(
            f"group_map must have no empty group, and list each of {env.possible_agents} once"
        )
    for group, (first, *others) in groups.items():
        if odd := [agent for agent in others if not _alike(env, first, agent)]:
            raise UsageError(
                f'{first!r} and {odd[0]!r} have different spaces, so "{group}" cannot hold both'
            )
    return {group: list(agents) for group, agents in groups.items()}
