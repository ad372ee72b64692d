"""Gymnasium envs."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase

from canter._errors import MissingExtraError, SpecError, UsageError, install_hint, nearest
from canter._keys import show
from canter.data import Composite
from canter.data.specs.base import Device
from canter.envs._frame import Arrays, Frame, Rows, Stepper, scratch, writer
from canter.envs._in_place import InPlaceEnv
from canter.envs._layout import FLAGS
from canter.envs.libs._gym_spaces import action_reader, observation_writer, root_path, to_specs

__all__ = ["GymEnv", "GymWrapper"]

_MAX_LOG = 2**24  # bytes of actions kept for one episode; a longer one cannot be restored


class _Episode:
    """How to get back to the present without pickle: the last reset, and the actions since."""

    def __init__(self) -> None:
        self.pending: dict[str, Any] = {}  # arguments for the next reset
        self.start: dict[str, Any] | None = None  # the last reset's arguments and random state
        self.actions = bytearray()
        self.observation: Any = None
        self.restored = False


class GymWrapper(InPlaceEnv):
    """Wraps a Gymnasium env.

    Discrete values are one-hot, or indices from 0 with `categorical_action_encoding`. The
    entries of a Dict space become root keys. Attributes that the wrapper lacks are looked up in
    the env.

    >>> import gymnasium
    >>> from canter.envs import GymWrapper
    >>> env = GymWrapper(gymnasium.make("CartPole-v1"), categorical_action_encoding=True)
    >>> env.action_spec
    Categorical(n=2, shape=[], dtype=torch.int64)
    """

    def __init__(
        self,
        env: gymnasium.Env,
        categorical_action_encoding: bool = False,
        *,
        device: Device = None,
    ) -> None:
        super().__init__(device=device)
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"GymWrapper takes a gymnasium.Env, not a {type(env).__name__}")
        self._env, self._categorical = env, categorical_action_encoding
        self._episode = _Episode()
        self._observed_at = root_path(env.observation_space, "observation")
        self._acts_at = root_path(env.action_space, "action")
        observations = to_specs(env.observation_space, self._observed_at, self._categorical)
        actions = to_specs(env.action_space, self._acts_at, self._categorical)
        taken = {*FLAGS, "reward", "next", "collector"}
        for path in (*observations, *actions):
            if path[0] in taken or (path in observations and path in actions):
                raise SpecError(f"{show(path)} already has a meaning: rename it in the env's space")
        self.observation_spec = Composite(observations)
        self.action_spec = Composite(actions)

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        env, episode, log = self._env, self._episode, self._episode.actions
        read_action = action_reader(env.action_space, now, self._acts_at, self._categorical)
        write_first, write_next = (self._observation_writer(arrays) for arrays in (now, next))
        write_reward = writer(next["reward",], ("reward",))
        # Memoryviews, because setting one of their items takes a third of numpy's time.
        actions = [now[path].data for path in self._layout.actions]
        reward: Any = next["reward",].data
        done, terminated, truncated = (next[name,].data for name in FLAGS)
        env_step = env.step

        def step(rows: Rows) -> None:
            observation, gain, ended, cut, _ = env_step(read_action())
            write_next(observation)
            episode.observation = observation
            if isinstance(gain, float):
                reward[0] = gain
            else:
                write_reward(gain)
            terminated[0], truncated[0], done[0] = ended, cut, ended or cut
            if len(log) < _MAX_LOG:
                for action in actions:
                    log.extend(action)

        def reset(rows: Rows) -> None:
            arguments, episode.pending = episode.pending, {}
            episode.start = {"arguments": arguments, "random": self._generator.state}
            log.clear()
            out = env.reset(**arguments)
            if not isinstance(out, tuple) or len(out) != 2:
                raise SpecError("a Gymnasium env's reset must return (observation, info)")
            episode.observation = out[0]
            write_first(episode.observation)
            for name in FLAGS:
                now[name,][0] = False

        return Stepper(step, reset)

    def _observation_writer(self, arrays: Arrays) -> Any:
        space = self._env.observation_space
        return observation_writer(space, arrays, self._observed_at, self._categorical)

    @property
    def _generator(self) -> Any:
        return self._env.unwrapped.np_random.bit_generator

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        given: dict[str, Any] = {
            name: kwargs.pop(name) for name in ("seed", "options") if name in kwargs
        }
        self._episode.pending |= given
        return super()._reset(tensordict, **kwargs)

    def _set_seed(self, seed: int) -> None:
        self._episode.pending["seed"] = seed

    def close(self) -> None:
        if not self.is_closed:
            self._env.close()
        super().close()

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        """The random state before the last reset, the actions since, and what they led to."""
        episode = self._episode
        return {
            "pending": dict(episode.pending),
            "start": episode.start,
            "actions": torch.from_numpy(np.frombuffer(episode.actions, np.uint8).copy()),
            "observation": self._fingerprint(),
            "random": self._generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # type: ignore[override]
        """Play the saved episode again, and warn if it does not lead to the saved observation."""
        self._episode.restored = state["start"] is None or self._replay(state)
        self._generator.state = state["random"]
        self._episode.pending = dict(state["pending"])
        if not self._episode.restored:
            warnings.warn(
                f"{self._env.unwrapped} did not return to its saved observation when its episode "
                "was replayed, so it must be reset",
                stacklevel=2,
            )

    def _replay(self, state: Mapping[str, Any]) -> bool:
        log = state["actions"].numpy()
        if len(log) >= _MAX_LOG:
            return False
        frame = Frame(self._layout)
        stepper = self._bind(frame.now, frame.next)
        self._generator.state = state["start"]["random"]
        self._episode.pending = dict(state["start"]["arguments"])
        stepper.reset(None)
        at = 0
        while at < len(log):
            if frame.next["done",][0]:
                return False
            for path in self._layout.actions:
                raw = frame.now[path].reshape(-1).view(np.uint8)
                raw[:], at = log[at : at + len(raw)], at + len(raw)
            stepper.step(None)
        return torch.equal(self._fingerprint(), state["observation"])

    def _fingerprint(self) -> torch.Tensor:
        """The bytes of the last observation."""
        arrays = {path: scratch(spec) for path, spec in self._layout.observations.items()}
        if self._episode.start is not None:
            self._observation_writer(arrays)(self._episode.observation)
        return torch.from_numpy(
            np.concatenate([a.reshape(-1).view(np.uint8) for a in arrays.values()])
        )

    @property
    def _restored(self) -> bool:
        return self._episode.restored

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_env" not in self.__dict__:
            return super().__getattr__(name)
        return self._env.get_wrapper_attr(name)


class GymEnv(GymWrapper):
    """The Gymnasium env of that name. Other keywords go to `gymnasium.make`.

    >>> from canter.envs import GymEnv
    >>> env = GymEnv("Pendulum-v1", g=9.81)
    >>> env.rollout(3)["next", "observation"].shape
    torch.Size([3, 3])
    """

    def __init__(
        self,
        env_name: str,
        *,
        categorical_action_encoding: bool = False,
        device: Device = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(make(env_name, **kwargs), categorical_action_encoding, device=device)
        self.env_name = env_name


def make(name: str, **kwargs: Any) -> gymnasium.Env:
    """`gymnasium.make`, with errors that say what to do."""
    try:
        return gymnasium.make(name, **({"disable_env_checker": True} | kwargs))
    except gymnasium.error.DependencyNotInstalled as error:
        hint = install_hint("mujoco") if "mujoco" in str(error).lower() else str(error)
        raise MissingExtraError(f'"{name}" needs a package that is missing; {hint}') from error
    except gymnasium.error.Error:
        if name.rpartition(":")[2] in gymnasium.registry:
            raise
        raise UsageError(f'unknown env "{name}"{nearest(name, gymnasium.registry)}') from None
