"""Checks that every adapter must pass, and small Gymnasium envs to check them on."""

import json
from ctypes.util import find_library

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter._keys import leaves

needs_opengl = pytest.mark.skipif(not find_library("EGL"), reason="MuJoCo draws with libEGL")


def run(env, steps, policy=None, *, seed=0, general=False, **kwargs):
    """A seeded rollout that goes on past the ends of episodes."""
    env.set_seed(seed)
    torch.manual_seed(seed)
    callback = (lambda env, td: None) if general else None
    return env.rollout(steps, policy, callback, **kwargs or {"break_when_any_done": False})


def assert_same(a, b):
    a, b = leaves(a), leaves(b)
    assert a.keys() == b.keys()
    for path, value in a.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(value, b[path], atol=0, rtol=0, msg=f"{path} differs")
        else:
            assert value.tolist() == b[path].tolist()


def assert_paths_agree(make, steps, **kwargs):
    fast, general = (run(make(), steps, general=general, **kwargs) for general in (False, True))
    assert_same(fast, general)
    return fast


def through_json(state):
    """`state` as it comes back from a file that holds only tensors and JSON."""
    tensors = []

    def put(value):
        assert isinstance(value, torch.Tensor), f"a state holds a {type(value).__name__}"
        tensors.append(value.clone())
        return {"__tensor__": len(tensors) - 1}

    text = json.dumps(state, default=put)
    return json.loads(
        text, object_hook=lambda d: tensors[d["__tensor__"]] if "__tensor__" in d else d
    )


def assert_restores(make, before, after):
    """An env that is saved in a later episode and loaded elsewhere goes on as the original."""
    env, twin = make(), make()
    data = run(env, before)
    assert data["next", "done"][..., :-1, :].any()
    assert not data["next", "done"][..., -1, :].all()
    twin.load_state_dict(through_json(env.state_dict()))
    assert twin._restored
    runs = []
    for each in (env, twin):
        torch.manual_seed(1)
        root = each.maybe_reset(each.step_mdp(data[..., -1]))
        runs.append(
            each.rollout(after, auto_reset=False, tensordict=root, break_when_any_done=False)
        )
    assert runs[0]["next", "done"][..., :-1, :].any()
    assert_same(*runs)


class Counting(gymnasium.Env):
    """Shows [episode, step], and ends after `length` steps. Step `t` pays `t`."""

    observation_space = spaces.Box(-1, 1000, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, reuse=False):
        self.length, self.reuse = length, reuse
        self.shown = np.array([-1, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown[:] = (self.shown[0] + 1 if seed is None else 0), 0
        return self.shown if self.reuse else self.shown.copy(), {"time": 0}

    def step(self, action):
        self.shown[1] += 1
        time = int(self.shown[1])
        shown, info = self.shown if self.reuse else self.shown.copy(), {"time": time, "paid": 0.5}
        return shown, float(time), time == self.length, False, info
