from functools import partial

import numpy as np
import pytest
import torch
from adapter_checks import assert_paths_agree, assert_restores, run
from gymnasium import spaces
from mpe2 import collect_treasure_v1, simple_adversary_v3, simple_spread_v4
from pettingzoo import ParallelEnv
from pettingzoo.butterfly import knights_archers_zombies_v11

from canter._errors import SpecError, UsageError
from canter.envs import (
    ActionMask,
    Compose,
    PettingZooWrapper,
    RewardSum,
    SerialEnv,
    StepCounter,
    check_env_specs,
)


class Leaving(ParallelEnv):
    """Agent `i` leaves after `lives[i]` steps. It sees the time and some noise, and is paid 1."""

    def __init__(self, lives=(1, 3), mask_in=None, sizes=None):
        self.possible_agents = [f"red_{i}" for i in range(len(lives))]
        self.lives = dict(zip(self.possible_agents, lives, strict=True))
        self.sizes = dict(zip(self.possible_agents, sizes or [3] * len(lives), strict=True))
        self.mask_in = mask_in

    def observation_space(self, agent):
        box = spaces.Box(0, 99, (2,), np.float64)
        masked = spaces.Dict(observation=box, action_mask=spaces.MultiBinary(3))
        return masked if self.mask_in == "observation" else box

    def action_space(self, agent):
        return spaces.Discrete(self.sizes[agent])

    def _seen(self):
        mask = {"action_mask": np.eye(3, dtype=np.int8)[self.time % 3]}
        seen = {agent: np.array([self.time, self.noise.random()]) for agent in self.agents}
        if self.mask_in == "observation":
            seen = {agent: {"observation": value} | mask for agent, value in seen.items()}
        return seen, dict.fromkeys(self.agents, mask if self.mask_in == "info" else {})

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.noise = [*self.possible_agents], 0, np.random.default_rng(seed)
        return self._seen()

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        seen, infos = self._seen()
        ended = {agent: self.time == self.lives[agent] for agent in self.agents}
        self.agents = [agent for agent in self.agents if not ended[agent]]
        return seen, dict.fromkeys(ended, 1), ended, dict.fromkeys(ended, False), infos


@pytest.mark.parametrize(
    ("make", "steps", "groups"),
    [
        (simple_spread_v4.parallel_env, 30, {"agent": 3}),
        (
            partial(simple_adversary_v3.parallel_env, continuous_actions=True),
            30,
            {"adversary": 1, "agent": 2},
        ),
        (
            partial(knights_archers_zombies_v11.parallel_env, spawn_delay=1, max_zombies=40),
            170,
            {"archer": 2, "knight": 2},
        ),
    ],
    ids=["spread", "adversary", "zombies"],
)
def test_real_envs_match_pettingzoo(make, steps, groups):
    env, raw = PettingZooWrapper(make(), return_state=True), make()
    data = run(env, steps)
    assert {group: data[group].shape[-1] for group in env.group_map} == groups
    places = {a: (g, i) for g, agents in env.group_map.items() for i, a in enumerate(agents)}
    raw.reset(seed=0)
    for step in data:
        np.testing.assert_array_equal(step["state"], raw.state())
        own = {agent: step[group][i] for agent, (group, i) in places.items()}
        assert {agent for agent in own if own[agent]["mask"]} == set(raw.agents)
        results = raw.step({agent: own[agent]["action"].numpy()[()] for agent in raw.agents})
        for agent in results[0]:
            after = step["next", places[agent][0]][places[agent][1]]
            keys = ("observation", "reward", "terminated", "truncated")
            for key, values in zip(keys, results, strict=False):
                np.testing.assert_allclose(after[key], values[agent], rtol=1e-6)
        assert step["next", "done"] == (not raw.agents)
        if not raw.agents:
            raw.reset()
    assert data["next", "done"][:-1].any()
    assert all(data[group, "mask"].all() for group in groups) == ("archer" not in groups)


def test_an_agent_that_leaves_is_padded():
    data = assert_paths_agree(lambda: PettingZooWrapper(Leaving()), 4)
    red, after = data["red"], data["next", "red"]
    assert red["mask"].T.tolist() == [[True, False, False, True], [True] * 4]
    assert after["observation"][..., 0].T.tolist() == [[1, 0, 0, 1], [1, 2, 3, 1]]
    assert after["reward"][..., 0].T.tolist() == [[1, 0, 0, 1], [1, 1, 1, 1]]
    assert after["terminated"][..., 0].T.tolist() == [[True] * 4, [False, False, True, False]]
    assert data["next", "terminated"].flatten().tolist() == [False, False, True, False]
    assert not data["next", "truncated"].any()
    assert not red["done"][3].any()


def test_a_time_limit_truncates_the_root():
    last = PettingZooWrapper(simple_spread_v4.parallel_env(max_cycles=3)).rollout(9)[-1]["next"]
    assert (last["truncated"], last["terminated"]) == (True, False)


def test_done_on_any_truncates_the_agents_that_are_left():
    data = PettingZooWrapper(Leaving(), use_mask=False).rollout(9)
    assert "mask" not in data["red"]
    assert data["next", "terminated"].tolist() == [[True]]
    assert data["next", "red", "truncated"].flatten().tolist() == [False, True]
    with pytest.raises(UsageError, match="'red_0' is absent"):
        PettingZooWrapper(Leaving(), use_mask=False, done_on_any=False).rollout(9)


@pytest.mark.parametrize("categorical", [True, False])
@pytest.mark.parametrize("mask_in", ["observation", "info"])
def test_random_actions_obey_action_masks(mask_in, categorical):
    def make():
        env = PettingZooWrapper(Leaving((2, 5), mask_in), categorical_actions=categorical)
        return env.append_transform(ActionMask(("red", "action"), ("red", "action_mask")))

    red = assert_paths_agree(make, 5)["red"]
    actions = red["action"] if categorical else red["action"].argmax(-1)
    assert (actions[:2, 0].tolist(), actions[:, 1].tolist()) == ([0, 1], [0, 1, 2, 0, 1])
    assert red["action_mask"][3:, 0].all()
    check_env_specs(make())


def test_unequal_agents_get_groups_of_their_own():
    raw = Leaving((1, 1, 1), sizes=(2, 3, 2))
    assert PettingZooWrapper(raw).group_map == {"red_0": ["red_0", "red_2"], "red_1": ["red_1"]}
    env = PettingZooWrapper(raw, group_map={"big": ["red_1"], "small": ["red_2", "red_0"]})
    assert env.action_keys == [("big", "action"), ("small", "action")]
    with pytest.raises(UsageError, match="different spaces"):
        PettingZooWrapper(raw, group_map={"all": raw.possible_agents})
    with pytest.raises(UsageError, match="list each"):
        PettingZooWrapper(raw, group_map={"some": ["red_0"]})


def test_no_group_takes_a_key_that_has_a_meaning():
    assert "collector_agents" in PettingZooWrapper(collect_treasure_v1.parallel_env()).group_map
    with pytest.raises(UsageError, match='cannot be named "next"'):
        PettingZooWrapper(Leaving(), group_map={"next": ["red_0", "red_1"]})


def test_a_batch_of_them_takes_transforms_and_partial_steps():
    def make():
        env = SerialEnv(2, [lambda n=n: PettingZooWrapper(Leaving((1, n))) for n in (2, 4)])
        return env.append_transform(Compose(StepCounter(), RewardSum()))

    data = assert_paths_agree(make, 9, break_when_all_done=True)
    assert data["red"].shape == (2, 4, 2)
    assert data["next", "red", "episode_reward"][:, -1, :, 0].tolist() == [[1, 2], [1, 4]]


@pytest.mark.parametrize("make", [partial(simple_spread_v4.parallel_env, max_cycles=3), Leaving])
def test_an_episode_restores_with_or_without_a_visible_generator(make):
    assert_restores(lambda: PettingZooWrapper(make()), 5, 8)


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="parallel_env"):
        PettingZooWrapper(simple_spread_v4.env())
    env = PettingZooWrapper(Leaving())
    env.rollout(9)
    with pytest.raises(UsageError, match="reset it before"):
        env.rand_step()
    with pytest.raises(SpecError, match="from 0 to 2"):
        env.rollout(1, lambda td: td.set(("red", "action"), torch.tensor([0, 3])))
