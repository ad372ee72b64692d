import os
import re
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from adapter_checks import (
    Counting,
    assert_paths_agree,
    assert_restores,
    assert_same,
    needs_opengl,
    run,
    through_json,
)
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from tensordict import TensorDict
from toys import Unrepeatable

from canter._errors import NonFiniteError, SpecError, UsageError
from canter.data import Unbounded
from canter.envs import ActionMask, GymEnv, GymWrapper, SerialEnv, check_env_specs

SPACES = {
    "box": spaces.Box(-1, 1, (2, 3)),
    "scalar": spaces.Box(-1, 1, (), np.float64),
    "whole box": spaces.Box(0, 60_000, (2,), np.uint16),
    "discrete": spaces.Discrete(3, start=-1),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]]),
    "multi-binary": spaces.MultiBinary((2, 2)),
    "tuple": spaces.Tuple([spaces.Discrete(2, start=7), spaces.Box(0, 1, (2,))]),
    "dict": spaces.Dict(z=spaces.Discrete(4), a=spaces.Dict(b=spaces.MultiBinary(3))),
}


class Echo(gymnasium.Env):
    """Shows the action that it was given, which must be in its space."""

    def __init__(self, space):
        self.observation_space = spaces.Dict(seen=space)
        self.action_space = spaces.Dict(action=space)
        self.given = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        self.given.append(action["action"])
        return {"seen": action["action"]}, 0.0, False, False, {}


def encoded(space, value, categorical):
    """What a value of `space` must be in a TensorDict, as lists."""
    if isinstance(space, spaces.Dict):
        return {name: encoded(space[name], value[name], categorical) for name in space}
    if isinstance(space, spaces.Tuple):
        return {str(i): encoded(part, value[i], categorical) for i, part in enumerate(space)}
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.atleast_1d(value).tolist()
    return (value - space.start if categorical else spaces.flatten(space, value)).tolist()


def as_lists(entry):
    if isinstance(entry, torch.Tensor):
        return entry.tolist()
    return {name: as_lists(value) for name, value in entry.items()}


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("name", SPACES)
def test_values_of_every_space_go_both_ways(name, categorical, vector):
    space, raws = SPACES[name], []

    def make():
        raws[:] = [Echo(space), Echo(space)]
        vectorised = SyncVectorEnv([lambda raw=raw: raw for raw in raws]) if vector else raws[1]
        return GymWrapper(vectorised, categorical)

    data = assert_paths_agree(make, 12)
    assert make().full_action_spec_unbatched.is_in(data.select("action"))
    data = run(make(), 12)
    for step, given in zip(data[1] if vector else data, raws[1].given, strict=True):
        assert as_lists(step["action"]) == encoded(space, given, categorical)
        assert as_lists(step["next", "seen"]) == encoded(space, given, categorical)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("CartPole-v1", {}),
        ("Pendulum-v1", {"max_episode_steps": 20}),
        ("FrozenLake-v1", {}),
        ("Hopper-v5", {}),
        ("HalfCheetah-v5", {"max_episode_steps": 20}),
    ],
)
def test_real_envs_match_gymnasium_and_restore(name, kwargs):
    def make():
        return GymEnv(name, categorical_action_encoding=True, **kwargs)

    data, raw = assert_paths_agree(make, 70), gymnasium.make(name, **kwargs)
    observation, _ = raw.reset(seed=0)
    for step in data:
        np.testing.assert_array_equal(step["observation"], observation)
        observation, reward, terminated, truncated, _ = raw.step(step["action"].numpy()[()])
        np.testing.assert_array_equal(step["next", "observation"], observation)
        assert step["next", "reward"] == np.float32(reward)
        assert (step["next", "terminated"], step["next", "truncated"]) == (terminated, truncated)
        if terminated or truncated:
            observation, _ = raw.reset()
    assert_restores(make, 51, 70)


def test_an_env_that_reuses_its_buffer_keeps_its_final_observations():
    data = assert_paths_agree(lambda: GymWrapper(Counting(2, reuse=True)), 4)
    assert data["observation"].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert data["next", "observation"].tolist() == [[0, 1], [0, 2], [1, 1], [1, 2]]


class Returns(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, observation, reward=0.0):
        self.observation_space, self.result = space, (observation, reward, False, False, {})

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.result


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((spaces.Box(0, 1, (3,)), np.zeros(1)), SpecError, r"shape \[1\], but its spec says \[3\]"),
        ((spaces.Box(0, 1, (3,)), 0.5), SpecError, r"shape \[\]"),
        ((spaces.Box(0, 1, (1,)), [np.nan]), NonFiniteError, 'NaN in "observation" at step 1'),
        ((spaces.Box(0, 1, (1,)), [1e300]), NonFiniteError, "infinity"),
        ((spaces.Box(0, 255, (1,), np.uint8), [256]), SpecError, "uint8 cannot hold"),
        ((spaces.Discrete(3, start=1), 0), SpecError, "not in Discrete"),
        ((spaces.Discrete(3), 1.5), SpecError, "cannot hold"),
        ((spaces.Dict(a=spaces.Discrete(2)), {"b": 0}), SpecError, 'no "a"'),
        ((spaces.Discrete(2), 0, None), SpecError, "no number"),
        ((spaces.Discrete(2), 0, np.zeros(2)), SpecError, '"reward" with shape'),
        ((spaces.Discrete(2), 0, np.inf), NonFiniteError, 'infinity in "reward"'),
        ((spaces.Text(3), "abc"), UsageError, "Text space"),
        ((spaces.Dict(reward=spaces.Discrete(2)), {}), SpecError, "already has a meaning"),
    ],
)
def test_bad_values_from_the_env_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        GymWrapper(Returns(*arguments), True).rollout(2)


@pytest.mark.parametrize(
    ("space", "categorical", "action", "message"),
    [
        (spaces.Discrete(2), True, 2, "from 0 to 1"),
        (spaces.Discrete(2), True, 0.5, "cannot hold"),
        (spaces.Discrete(2), False, [1, 1], "one-hot"),
        (spaces.MultiDiscrete([2, 3]), True, [0, -1], r"from 0 to \[1 2\]"),
        (spaces.MultiDiscrete([2, 2]), False, [1, 1, 0, 0], "one-hot"),
        (spaces.Box(0, 1, (3,)), True, [0.0], "shape"),
    ],
)
def test_bad_actions_are_refused(space, categorical, action, message):
    with pytest.raises(SpecError, match=message):
        GymWrapper(Echo(space), categorical).rollout(
            1, lambda td: td.set("action", torch.tensor(action))
        )


def test_a_batch_of_gym_envs_restores():
    assert_restores(lambda: SerialEnv(2, lambda: GymEnv("CartPole-v1")), 45, 50)


def test_a_seed_that_is_not_yet_used_is_saved():
    env, twin = GymEnv("CartPole-v1"), GymEnv("CartPole-v1")
    env.set_seed(5)
    twin.load_state_dict(through_json(env.state_dict()))
    assert_same(twin.reset(), GymEnv("CartPole-v1").reset(seed=5))


@pytest.mark.parametrize(("low", "restored"), [(0.04, True), (np.array(0.04), False)])
def test_reset_options_are_saved_if_they_are_json(low, restored, recwarn):
    env, twin = GymEnv("CartPole-v1"), GymEnv("CartPole-v1")
    assert (env.reset(options={"low": low})["observation"] >= 0.04).all()
    twin.load_state_dict(through_json(env.state_dict()))
    assert twin._restored == restored == (not recwarn)


def test_an_episode_that_does_not_replay_is_reported():
    env, twin = GymWrapper(Unrepeatable()), GymWrapper(Unrepeatable())
    run(env, 7)
    with pytest.warns(UserWarning, match="must be reset"):
        twin.load_state_dict(env.state_dict())
    assert not twin._restored


def test_frame_skip_sums_rewards_and_stops_at_the_end():
    data = GymWrapper(Counting(5), frame_skip=3).rollout(9)
    assert data["next", "reward"].flatten().tolist() == [1 + 2 + 3, 4 + 5]


@pytest.mark.parametrize("name", ["CartPole-v1", pytest.param("Hopper-v5", marks=needs_opengl)])
def test_pixels_are_the_rendered_frames(name):
    kwargs = {"from_pixels": True, "categorical_action_encoding": True}
    with GymEnv(name, pixels_only=False, frame_skip=2, **kwargs) as env:
        data = run(env, 2)
    with gymnasium.make(name, render_mode="rgb_array") as raw:
        raw.reset(seed=0)
        np.testing.assert_array_equal(data["pixels"][0], raw.render())
        observation = [raw.step(data["action"][0].numpy()[()])[0] for _ in range(2)][-1]
        np.testing.assert_array_equal(data["next", "pixels"][0], raw.render())
    np.testing.assert_array_equal(data["next", "observation"][0], observation)
    assert not torch.equal(data["pixels"][0], data["next", "pixels"][1])
    with GymEnv(name, **kwargs) as env:
        assert env.observation_keys == ["pixels"]


def test_a_process_without_a_display_imports_no_extra_draws_and_can_be_terminated():
    script = """
import os, signal, sys, time, canter.envs, canter.envs.libs.registry
print({"ale_py", "cv2", "dm_control", "envpool", "mujoco", "pettingzoo", "pygame"} & {*sys.modules})
print(canter.envs.GymEnv("Acrobot-v1", from_pixels=True).reset()["pixels"].shape, flush=True)
print(canter.envs.DMControlEnv("walker", "walk").rollout(2).shape, flush=True)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(5)
"""
    variables = {k: v for k, v in os.environ.items() if not re.search("DISPLAY|SDL|_GL|OPENGL", k)}
    variables["__EGL_VENDOR_LIBRARY_DIRS"] = os.devnull  # EGL without a driver
    done = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["set()", "torch.Size([500, 500, 3])", "torch.Size([2])"]
    assert done.returncode == -15


class Chatty(Counting):
    def step(self, action):
        *outcome, info = super().step(action)
        self.log = [*getattr(self, "log", []), "step"][: info["time"]]
        info |= {"log": self.log, "goal": {"near": info["time"] > 1}, "_own": 1, "reward": 9}
        return *outcome, info | ({"score": 7.0} if outcome[2] else {})


def test_info_entries_are_zero_or_none_where_they_are_missing():
    data = assert_paths_agree(lambda: GymWrapper(Chatty(2)).auto_register_info_dict(), 3)
    assert set(data.keys()) - {"done", "terminated", "truncated", "next", "action"} == {
        *("observation", "time", "paid", "log", "goal")
    }
    assert (data["time"].tolist(), data["next", "time"].tolist()) == ([0, 1, 0], [1, 2, 1])
    assert data["paid"].tolist() == [0, 0.5, 0]
    assert data["next", "goal", "near"].tolist() == [False, True, False]
    assert data.get("log").tolist() == [None, ["step"], None]
    assert data["next", "reward"].flatten().tolist() == [1, 2, 1]


def test_info_keys_are_chosen_by_name_or_given_a_spec():
    env = GymWrapper(Chatty(), info_keys=["goal", "time"])
    assert env.observation_keys == ["observation", ("goal", "near"), "time"]
    check_env_specs(env)
    with pytest.raises(UsageError, match=r'no "score".*dict of specs'):
        GymWrapper(Chatty(), info_keys=["score"])
    with pytest.raises(UsageError, match="key of another entry"):
        GymWrapper(Chatty(), info_keys=["reward"])
    data = GymWrapper(Chatty(3), info_keys={"score": Unbounded(())}).rollout(9)
    assert data["next", "score"].tolist() == [0, 0, 7]


@pytest.mark.parametrize("dtype", [np.int8, bool])
def test_taxis_mask_is_boolean_and_random_actions_obey_it(dtype):
    class Cast(gymnasium.Wrapper):
        def step(self, action):
            *outcome, info = self.env.step(action)
            return *outcome, {"action_mask": info["action_mask"].astype(dtype)}

    def make():
        env = GymWrapper(Cast(gymnasium.make("Taxi-v4")), True, info_keys=["action_mask"])
        return env.append_transform(ActionMask())

    data, taxi = assert_paths_agree(make, 50), gymnasium.make("Taxi-v4").unwrapped
    assert data["action_mask"].dtype == torch.bool
    for step in (data, data["next"]):
        expected = [taxi.action_mask(state) for state in step["observation"].tolist()]
        np.testing.assert_array_equal(step["action_mask"], expected)
    assert data["action_mask"].gather(-1, data["action"][:, None]).all()


def test_a_running_episode_must_have_its_mask():
    class Forgetful(Counting):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"action_mask": [1, 0]}

    with pytest.raises(SpecError, match='no "action_mask"'):
        GymWrapper(Forgetful(2), info_keys=["action_mask"]).rollout(2)
    ended = GymWrapper(Forgetful(1), info_keys=["action_mask"]).rollout(2)
    assert ended["next", "action_mask"].tolist() == [[False, False]]


@pytest.mark.parametrize("result", [None, (np.zeros(2), 0.0, False, {})])
def test_a_step_that_does_not_return_five_values_is_told_so(result):
    env = Counting()
    env.step = lambda action: result
    with pytest.raises(SpecError, match=r"step must return .*terminated, truncated"):
        GymWrapper(env).rollout(2)


def test_a_step_that_chooses_nothing_does_not_reach_the_simulator():
    env = GymWrapper(Counting())
    env.step(env.rand_action(env.reset()).set("_step", torch.tensor(False)))
    env.reset(TensorDict(_reset=torch.tensor([False])))
    assert env.shown.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: GymEnv("CartPol-v1"), UsageError, 'nearest is "CartPole-v1"'),
        (lambda: GymEnv("CartPole-v1", gravty=1), TypeError, "gravty"),
        (lambda: GymEnv("CartPole-v1", frame_skip=0), ValueError, "frame_skip"),
        (lambda: GymEnv("CartPole-v1", atari_preprocessing=True), UsageError, "needs an Atari"),
        (lambda: GymWrapper(Counting(), from_pixels=True), UsageError, "rgb_array"),
        (lambda: GymWrapper("CartPole-v1"), TypeError, "not a str"),
        (lambda: GymEnv(Counting), TypeError, "use GymWrapper"),
        (lambda: check_env_specs(Counting()), TypeError, "in GymWrapper"),
        (lambda: GymWrapper(gymnasium.Env()), SpecError, "must set self.observation_space"),
        (lambda: GymWrapper(Counting()).step(torch.tensor(0)), TypeError, "takes a TensorDict"),
    ],
)
def test_bad_arguments_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
