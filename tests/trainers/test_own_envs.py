"""Envs with normalisers, changed rewards, or a memory of their own."""

import shutil
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from without_canter import open_export

from canter._errors import UsageError
from canter.envs import GymWrapper, RewardScaling, TransformedEnv, VecNorm
from canter.trainers import (
    DQNTrainer,
    PPOTrainer,
    Trainer,
    evaluate,
    export_policy,
    load_policy,
    resume,
)

TINY = {"num_envs": 2, "frames_per_batch": 32, "minibatch_size": 16, "total_frames": 128}
TINY |= {"hidden": 8, "compile": False, "progress": False}


class Offset(gymnasium.Env):
    """Pays 1 for telling whether a number near `centre` is above it, ten times."""

    def __init__(self, centre=1000.0, dtype=np.float32):
        self.centre, self.dtype = centre, dtype
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), dtype)
        self.action_space = spaces.Discrete(2)

    def _draw(self):
        self.side = self.np_random.integers(2)
        return np.array(
            [self.centre + (self.side - 0.5) * self.np_random.uniform(2, 10)], self.dtype
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._draw(), {}

    def step(self, action):
        reward, self.t = float(action == self.side), self.t + 1
        return self._draw(), reward, self.t == 10, False, {}


def normalized():
    return wrappers.NormalizeObservation(Offset())


def clipped_and_stacked():
    env = wrappers.NormalizeObservation(Offset(1000, np.float64))
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -5, 5), env.observation_space)
    return wrappers.FrameStackObservation(wrappers.NormalizeReward(env), 2)


def with_vec_norm():
    env = GymWrapper(Offset(), categorical_action_encoding=True)
    return TransformedEnv(env, VecNorm(decay=1))


def score(act, env):
    observation, total = env.reset(seed=0)[0], 0
    for _ in range(10):
        observation, reward, *_ = env.step(act(observation))
        total += reward
    return total


@pytest.mark.parametrize(
    ("make", "raw", "settings"),
    [
        (normalized, Offset, {}),
        (with_vec_norm, Offset, {}),
        (
            clipped_and_stacked,
            lambda: wrappers.FrameStackObservation(Offset(1000, np.float64), 2),
            {},
        ),
        pytest.param(normalized, Offset, {"num_workers": 1}, marks=pytest.mark.processes),
    ],
)
def test_the_envs_normaliser_is_part_of_the_policy(make, raw, settings, tmp_path):
    settings = (
        TINY | settings | {"total_frames": 2048, "frames_per_batch": 128, "lr": 0.01, "gamma": 0}
    )
    with PPOTrainer(make, out=tmp_path, normalize_observations=False, **settings) as trainer:
        assert 8 < trainer.train()["return"] <= 10
        assert trainer.evaluate().returns == [10] * 10
    policy = load_policy(tmp_path, env=make)
    for own, env in ((trainer.policy, make), (policy, make), (policy, raw)):
        assert evaluate(own, env, seed=0).returns == [10] * 10
    assert score(policy.act, raw()) == 10
    notes = export_policy(tmp_path, tmp_path / "p.pt2", env=make)["notes"]
    assert not any("Norm" in note for note in notes)
    _, run = open_export(str(tmp_path / "p.pt2"))
    assert score(lambda x: run({"observation": x[None]})["action"][0], raw()) == 10


def test_a_policy_that_knows_no_statistics_is_not_evaluated_on_fresh_ones():
    with PPOTrainer(Offset, **TINY) as trainer, pytest.raises(UsageError, match="start afresh"):
        evaluate(trainer.policy, normalized)


class Bonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 7, *rest


def pole():
    return gymnasium.make("CartPole-v1")


@pytest.mark.parametrize("trainer", [PPOTrainer, DQNTrainer])
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: wrappers.NormalizeReward(pole()), {}),
        (lambda: Bonus(wrappers.ClipReward(pole(), 0, 0.5)), {}),
        (lambda: GymWrapper(pole()).append_transform(RewardScaling(3, 2)), {}),
        (lambda: wrappers.vector.NormalizeReward(gymnasium.make_vec("CartPole-v1", 2, "sync")), {}),
        ("CartPole-v1", {"transforms": [{"name": "RewardScaling", "loc": 3, "scale": 2}]}),
    ],
)
def test_returns_are_the_envs_own(trainer, make, settings):
    with trainer(make, **TINY | settings) as own:
        metrics, result = own.train(), own.evaluate(3)
        assert (own.batch["next", "reward"] != 1).any()
    assert metrics["return"] == metrics["length"]
    assert result.returns == result.lengths


def test_a_seed_gives_one_run():
    def weights():
        make = lambda: wrappers.NormalizeReward(wrappers.NormalizeObservation(pole()))  # noqa: E731
        with PPOTrainer(make, **TINY) as trainer:
            trainer.train()
        return trainer.policy.state_dict()

    torch.testing.assert_close(weights(), weights(), rtol=0, atol=0)


class Levels(Offset):
    """Its pay rises with each episode, which no observation shows."""

    def __init__(self):
        super().__init__(0)
        self.level = 0

    def reset(self, *, seed=None, options=None):
        self.level += 1
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * self.level, *rest


class Secretive(Levels):
    """It keeps its level where only its own methods find it."""

    def __init__(self):
        self.local = threading.local()
        super().__init__()

    level = property(lambda self: self.local.level, lambda self, x: setattr(self.local, "level", x))


class Telling(Secretive):
    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


def half_and_whole(make, folder):
    with PPOTrainer(make, out=folder / "a", checkpoint_every=64, **TINY) as whole:
        whole.add_hook("batch", lambda t: t.frames == 96 and shutil.copytree(t.out, folder / "b"))
        whole.train()
    return folder / "b", whole


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make",
    [
        Levels,
        Telling,
        lambda: wrappers.NormalizeReward(Levels()),
        clipped_and_stacked,
        with_vec_norm,
    ],
)
def test_an_env_that_remembers_resumes_exactly(make, tmp_path):
    half, whole = half_and_whole(make, tmp_path)
    with resume(half, env=make, progress=False) as resumed:
        assert resumed.train()["return"] == whole.metrics["return"]
    torch.testing.assert_close(resumed._data.weights(), whole._data.weights(), rtol=0, atol=0)


def test_what_cannot_be_restored_is_named(tmp_path):
    half, _ = half_and_whole(Secretive, tmp_path)
    with pytest.warns(UserWarning, match=r"goes on without Secretive\.local"):
        resume(half, env=Secretive, progress=False).close()


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_float64_observation_far_from_zero_keeps_its_precision(algorithm):
    settings = {
        "total_frames": 3000,
        "frames_per_batch": 100,
        "minibatch_size": 50,
        "lr": 0.01,
        "gamma": 0,
    }
    with Trainer(algorithm, lambda: Offset(1.7e9, np.float64), **TINY | settings) as trainer:
        trainer.train()
        assert trainer.evaluate().returns == [10] * 10


class Far(Offset):
    def __init__(self):
        super().__init__(0)
        self.action_space = spaces.Box(1.7e9 + 50, 1.7e9 + 60, (1,), np.float64)
        self.taken = set()

    def step(self, action):
        assert self.action_space.contains(action)
        self.taken.add(action.item())
        return super().step(0)


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3"])
def test_no_action_leaves_a_box_far_from_zero(algorithm):
    with Trainer(algorithm, Far, **TINY) as trainer:
        trainer.train()
        assert len(trainer.batch["action"].unique()) > 16


def showing(shape):
    space = spaces.Box(0, 255, shape, np.uint8)
    return lambda: wrappers.TransformObservation(
        Offset(), lambda _: np.zeros(shape, np.uint8), space
    )


def channels(make, **settings):
    with PPOTrainer(make, num_envs=1, **settings) as trainer:
        return [x.in_channels for x in trainer.policy.modules() if isinstance(x, torch.nn.Conv2d)][
            :1
        ]


def test_an_images_layout_is_inferred_or_asked_for():
    assert channels(lambda: wrappers.FrameStackObservation(showing((84, 84, 3))(), 4)) == [12]
    with pytest.raises(UsageError, match="image_layout=HWC or CHW"):
        channels(showing((12, 10, 9)))
    for layout, expected in (("HWC", [9]), ("CHW", [12]), ("flat", [])):
        assert channels(showing((12, 10, 9)), image_layout=layout) == expected
    with pytest.raises(UsageError, match="fits no observation"):
        channels(showing((12, 10, 9)), image_layout="THWC")
