"""Spaces and infos that are rare, and easy to get wrong in silence."""

import math

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from canter._errors import UsageError
from canter.collectors import Collector
from canter.data import MinariExperienceReplay, write_minari
from canter.envs import ExcludeTransform, GymEnv, GymWrapper, PettingZooWrapper
from canter.trainers import IQLTrainer, PPOTrainer, load_policy


class Echo(gymnasium.Env):
    """Pays for the action -1 or the first of several, and keeps those that it was given."""

    def __init__(self, action_space=None, observation_space=None, info=None):
        self.action_space = action_space or spaces.Discrete(3, start=-1)
        self.observation_space = observation_space or spaces.Box(0, 1, (1,))
        self.info, self.taken = info or {}, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.high, self.info

    def step(self, action):
        self.taken.append(np.asarray(action).tolist())
        over = len(self.taken) % 5 == 0
        return self.observation_space.high, float(np.all(action == -1)), over, False, self.info


@pytest.fixture(autouse=True)
def _datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


@pytest.mark.parametrize("categorical", [False, True])
def test_minari_reads_back_the_actions_that_the_env_got(categorical, tmp_path):
    env = GymWrapper(echo := Echo(), categorical_action_encoding=categorical)
    echo.taken.clear()
    data = env.rollout(200, break_when_any_done=False)
    write_minari("echo-v0", data, action_space=echo.action_space)
    episodes = minari.load_dataset("echo-v0").iterate_episodes()
    assert np.concatenate([x.actions for x in episodes]).tolist() == echo.taken
    assert len(MinariExperienceReplay("echo-v0")) == 200
    settings = {"total_frames": 300, "hidden": 8, "lr": 0.01, "gamma": 0, "progress": False}
    with IQLTrainer(Echo, dataset="echo-v0", out=tmp_path / "run", **settings) as trainer:
        trainer.train()
    assert load_policy(tmp_path / "run", env=Echo).act(np.ones(1)) == -1


def test_the_env_that_minari_recovers_takes_one_hot_data():
    write_minari("pole-v0", GymEnv("CartPole-v1").rollout(50), env_id="CartPole-v1")
    dataset = minari.load_dataset("pole-v0")
    env, episode = dataset.recover_environment(), dataset[0]
    assert all(env.action_space.contains(action) for action in episode.actions)
    assert all(env.observation_space.contains(x) for x in episode.observations)


def test_integer_keys_in_info_keep_their_values():
    env = GymWrapper(Echo(info={"scores": {0: 1.5, 1: 2.5}}), info_keys=["scores"])
    scores = env.rollout(2)["next", "scores"]
    assert (scores["0"].flatten().tolist(), scores["1"].flatten().tolist()) == (
        [1.5] * 2,
        [2.5] * 2,
    )


def test_a_uint64_that_int64_cannot_hold_is_refused():
    small = spaces.Box(0, 2**62, (1,), np.uint64)
    assert GymWrapper(Echo(observation_space=small)).reset()["observation"].item() == 2**62
    whole = spaces.Box(0, np.iinfo(np.uint64).max, (1,), np.uint64)
    with pytest.raises(UsageError, match="int64 cannot hold"):
        GymWrapper(Echo(observation_space=whole)).reset()


def test_pettingzoo_without_possible_agents_is_refused_clearly():
    class Open(ParallelEnv):
        metadata = {}  # noqa: RUF012

    with pytest.raises(UsageError, match="possible_agents"):
        PettingZooWrapper(Open())


@pytest.mark.parametrize(
    ("space", "mask", "chance"),
    [
        (spaces.Discrete(3), [1, 0, 1], 1 / 2),
        (spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], 1 / 2),
    ],
)
def test_a_random_actions_probability_counts_only_legal_ones(space, mask, chance):
    def make():
        return Echo(space, info={"action_mask": np.array(mask, np.int8)})

    with PPOTrainer(make, num_envs=2) as trainer:
        env = trainer.collector.env
        batch = Collector(env, trainer.policy, frames_per_batch=6, init_random_frames=6).next()
        torch.testing.assert_close(batch["action_log_prob"], torch.full((2, 3), math.log(chance)))
        with pytest.raises(UsageError, match="would remove the action mask"):
            env.append_transform(ExcludeTransform("action_mask"))
