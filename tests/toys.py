"""Small envs and networks that the tests share. Worker processes import them too."""

import itertools
import os
import signal
import threading
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from canter.data import Bounded, Categorical, Composite, NonTensor, Unbounded
from canter.envs import EnvBase, GymWrapper
from canter.modules import MLP, NormalParamExtractor, ProbabilisticActor, TanhNormal, ValueOperator

ROOT = Path(__file__).parent.parent


def __getattr__(name):
    """TRAINERS has those for an env, by name. Workers import this file, and need none."""
    if name != "TRAINERS":
        raise AttributeError(name)
    from canter.algorithms.base import name_of
    from canter.trainers._named import TRAINERS

    return {name_of(kind): x for kind, x in TRAINERS.items() if kind.__name__ != "GRPO"}


class Counting(gymnasium.Env):
    """Observes 100 * episode + step, pays 1 a step, and writes over one array as real envs do."""

    def __init__(self, length=5, truncate=False):
        self.observation_space = spaces.Box(0, np.inf, (1,), np.float32)
        self.action_space = spaces.Box(-1e3, 1e3, (1,), np.float32)
        self.length, self.truncate = length, truncate
        self.steps = self.resets = 0
        self.buffer = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.buffer[0] = 0, 100 * self.resets
        self.resets += 1
        return self.buffer, {}

    def step(self, action):
        self.t += 1
        self.steps += 1
        self.buffer += 1
        over = self.t >= self.length
        return self.buffer, 1.0, over and not self.truncate, over and self.truncate, {}

    def set_length(self, length):
        self.length = length
        return length


_RESETS = itertools.count()


class Unrepeatable(Counting):
    """Shows a count from outside itself, and holds an object that only a replay could restore."""

    def reset(self, *, seed=None, options=None):
        self.resets, self.simulator = next(_RESETS) % 1000, gymnasium.spec("CartPole-v1")
        return super().reset(seed=seed)


def counting(length=5, truncate=False):
    return GymWrapper(Counting(length, truncate))


class Faulty(Counting):
    """Goes wrong at its `at`th step. With a `marker` file, only the first env that gets there."""

    def __init__(self, fault, at=3, marker=None, length=50):
        super().__init__(length)
        self.fault, self.at, self.marker = fault, at, marker

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.steps != self.at or (self.marker and Path(self.marker).exists()):
            return observation, reward, *rest
        if self.marker:
            Path(self.marker).touch()
        if self.fault == "raise":
            raise ZeroDivisionError("the simulator broke")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hang":
            print("hanging", flush=True)
            threading.Event().wait()
        bad = {"nan": np.full(1, np.nan), "huge": np.full(1, 1e300), "shape": np.zeros(2)}
        return bad.get(self.fault, observation), np.inf if self.fault == "reward" else reward, *rest


def faulty(*args, **kwargs):
    return GymWrapper(Faulty(*args, **kwargs))


class Drift(EnvBase):
    """A user's own env: nested keys, a string, torch's global generator, and state in the data."""

    def __init__(self, batch_size=()):
        super().__init__(batch_size=batch_size)
        size = self.batch_size
        self.observation_spec = Composite(
            {("body", "x"): Unbounded((*size, 2)), "t": Unbounded((*size, 1), dtype=torch.int64)},
            shape=size,
        )
        if not size:
            self.observation_spec["say"] = NonTensor(example_data="")
        self.action_spec = Bounded(-1, 1, (*size, 2))

    def _out(self, x, t, **more):
        out = TensorDict({"body": {"x": x}, "t": t, **more}, self.batch_size)
        return out if self.batch_size else out.set("say", f"step {int(t)}")

    def _reset(self, tensordict):
        size = self.batch_size
        return self._out(torch.randn(*size, 2), torch.zeros(*size, 1, dtype=torch.int64))

    def _step(self, tensordict):
        x, t = tensordict["body", "x"] + tensordict["action"], tensordict["t"] + 1
        far = x.norm(dim=-1, keepdim=True)
        return self._out(x, t, reward=-far, terminated=far > 2.5, truncated=t >= 6)

    def _set_seed(self, seed):
        torch.manual_seed(seed)


class Squad(EnvBase):
    """Three agents with done flags of their own only. Each is paid for repeating its cue."""

    def __init__(self, length=3):
        super().__init__()
        self.length, self.steps, self.resets = length, 0, 0

        def agents(**specs):
            return Composite(agents=Composite(specs, shape=(3,)))

        self.observation_spec = agents(cue=Bounded(0, 1, (3, 1)))
        self.action_spec = agents(action=Categorical(2, (3,)))
        self.reward_spec = agents(reward=Unbounded((3, 1)))
        self.done_spec = agents(done=Categorical(2, (3, 1), dtype=torch.bool))

    def _out(self, **more):
        self.cue = torch.randint(2, (3, 1)).float()
        return TensorDict(agents=TensorDict(cue=self.cue, **more, batch_size=[3]))

    def _reset(self, tensordict):
        self.t, self.resets = 0, self.resets + 1
        return self._out()

    def _step(self, tensordict):
        self.t, self.steps = self.t + 1, self.steps + 1
        reward = (tensordict["agents", "action"][:, None] == self.cue).float()
        return self._out(reward=reward, done=torch.full((3, 1), self.t >= self.length))

    def _set_seed(self, seed):
        pass


def discrete_actor(inputs=4, actions=2, **kwargs):
    net = TensorDictModule(MLP(inputs, actions, num_cells=[16]), ["observation"], ["logits"])
    kwargs.setdefault("distribution_class", torch.distributions.Categorical)
    return ProbabilisticActor(net, ["logits"], return_log_prob=True, **kwargs)


def continuous_actor(inputs=3, actions=1, bound=2.0):
    net = torch.nn.Sequential(MLP(inputs, 2 * actions, num_cells=[16]), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -bound, "high": bound},
        return_log_prob=True,
    )


def critic(inputs=4):
    return ValueOperator(MLP(inputs, 1, num_cells=[16]))


class Memory(torch.nn.Module):
    """A policy that counts the steps of its episode, by passing a state through "next"."""

    def forward(self, td):
        count = td.get("count", torch.zeros(*td.shape, 1))
        return td.set("action", count.clone()).set(("next", "count"), count + 1)


def assert_same(a, b, **tolerance):
    """Equal keys, shapes, names, dtypes and values. Exactly equal unless a tolerance is given."""
    assert (a.batch_size, a.names) == (b.batch_size, b.names)
    assert set(a.keys(True)) == set(b.keys(True))
    for key, value in a.items(True):
        if isinstance(value, torch.Tensor):
            exact = tolerance or {"rtol": 0, "atol": 0}
            torch.testing.assert_close(value, b[key], **exact, msg=lambda m, k=key: f"{k}: {m}")
        elif isinstance(value, TensorDict):
            assert value.batch_size == b[key].batch_size
        else:
            assert value.tolist() == b.get(key).tolist()


def general(env, *args, **kwargs):
    """A rollout on the general path, which a callback forces."""
    return env.rollout(*args, callback=lambda env, td: None, **kwargs)


def seeded(env, seed=0):
    env.set_seed(seed)
    torch.manual_seed(seed)
    return env
