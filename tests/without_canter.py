"""Envs, and a player of exported policies, that know nothing of canter.

As a script, it takes JSON that maps files to envs, and prints the returns that each file earns.
"""

import json
import os
import runpy
import sys

import gymnasium
import numpy as np
from gymnasium import spaces

EPISODES, SEED = 2, 5


class Noise(gymnasium.Env):
    """Shows random values of any space, and pays a number that tells each action from the rest."""

    def __init__(self, observation_space, action_space, masked=False):
        self.observation_space, self.action_space = observation_space, action_space
        self.masked = masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.observation_space.sample(), self.info()

    def info(self):
        self.legal = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8)
        return {"action_mask": self.legal} if self.masked else {}

    def step(self, action):
        assert action in self.action_space, action
        assert not self.masked or self.legal[action - self.action_space.start]
        self.t += 1
        flat = spaces.flatten(self.action_space, action)
        reward = float(flat @ np.sin(self.t + np.arange(len(flat))))
        return self.observation_space.sample(), reward, False, self.t >= 12, self.info()


def odd_observations():
    parts = (
        spaces.Discrete(4, start=-2),
        spaces.Box(1e3, 1e3 + 1, (2,), np.float64),
        spaces.Dict(level=spaces.Box(0, 9, ()), dice=spaces.MultiDiscrete([6, 3], start=[1, 7])),
    )
    return Noise(spaces.Tuple(parts), spaces.Discrete(4, start=5), masked=True)


def odd_actions():
    keys = spaces.MultiDiscrete([2, 3], np.int32, start=[-1, 4]), spaces.MultiBinary(2)
    action = spaces.Dict(move=spaces.Box(-1, 2, (2,), np.float64), keys=spaces.Tuple(keys))
    return Noise(spaces.Discrete(7, start=1), action)


def screen():
    return Noise(spaces.Box(0, 255, (101, 12, 3), np.uint8), spaces.Box(-1, 1, (2,)))


def make(name):
    file, _, own = name.rpartition(":")
    return runpy.run_path(file)[own]() if file else gymnasium.make(name)


def play(env, act, reset):
    returns = []
    for episode in range(EPISODES):
        (observation, info), total, over = env.reset(seed=None if episode else SEED), 0, False
        reset()
        while not over:
            observation, reward, terminated, truncated, info = env.step(act(observation, info))
            total, over = total + reward, terminated or truncated
        returns.append(float(total))
    return returns


def open_export(file):
    """The description, and a function from named arrays to named arrays."""
    if file.endswith(".onnx"):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        session = onnxruntime.InferenceSession(file)
        about = json.loads(session.get_modelmeta().custom_metadata_map["canter.json"])
        return about, lambda x: dict(zip(about["outputs"], session.run(None, x), strict=True))
    import torch

    extra = {"canter.json": ""}
    module = torch.export.load(file, extra_files=extra).module()

    def run(inputs):
        out = module(**{name: torch.tensor(inputs[name]) for name in sorted(inputs)})
        return {name: x.numpy() for name, x in out.items()}

    return json.loads(extra["canter.json"]), run


def named(value, name):
    if not isinstance(value, dict | tuple):
        return {name: np.asarray(value)[None]}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        k: x for key, part in parts for k, x in named(part, f"{name}_{key}".lstrip("_")).items()
    }


def action_of(space, out, name):
    if isinstance(space, spaces.Dict):
        return {
            key: action_of(part, out, f"{name}_{key}".lstrip("_")) for key, part in space.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(action_of(part, out, f"{name}_{i}") for i, part in enumerate(space))
    return out[name][0]


def play_export(file, env):
    about, run = open_export(file)
    inputs, state = about["inputs"], {}

    def reset():
        for name in about["state"]:
            state[name] = np.zeros([1, *inputs[name]["shape"]], inputs[name]["dtype"])

    def act(observation, info):
        arrays = named(observation, "" if isinstance(observation, dict) else "observation")
        out = run(arrays | named(info, "") | state)
        state.update((name, out[after]) for name, after in about["state"].items())
        is_dict = isinstance(env.action_space, spaces.Dict)
        return action_of(env.action_space, out, "" if is_dict else "action")

    return play(env, act, reset)


if __name__ == "__main__":
    sys.modules["canter"] = sys.modules["tensordict"] = None  # importing them would raise
    jobs = json.loads(sys.argv[1])
    print(json.dumps({file: play_export(file, make(env)) for file, env in jobs.items()}))
