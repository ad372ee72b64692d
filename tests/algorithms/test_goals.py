import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from toys import ROOT

from canter._errors import UsageError
from canter.algorithms import SAC
from canter.trainers import Trainer

BITS = f"{ROOT}/examples/bit_flipping.py:BitFlipping"


@pytest.mark.parametrize(("hindsight", "solved"), [("future", True), (None, False)])
def test_only_hindsight_learns_to_flip_bits(hindsight, solved):
    settings = {"total_frames": 6000, "hidden": [64], "lr": 5e-3, "tau": 0.1, "progress": False}
    replay, bits = {"hindsight": hindsight, "n_steps": 1}, {"bits": 10}
    with Trainer("dqn", BITS, replay=replay, env_kwargs=bits, **settings) as trainer:
        trainer.train()
        share = sum(total > -10 for total in trainer.evaluate(50).returns) / 50
    assert share > 0.8 if solved else share < 0.2


@pytest.mark.parametrize(
    ("given", "hindsight", "n_steps"),
    [
        ({}, "future", 1),
        ({"replay": {"capacity": 5000}}, "future", 1),
        ({"replay": {"n_steps": 2}}, None, 2),
        ({"replay": {"hindsight": None}}, None, 3),
        ({"recurrent": "gru"}, None, 3),
    ],
)
def test_a_goal_env_gets_hindsight_unless_a_choice_rules_it_out(given, hindsight, n_steps):
    with Trainer("dqn", BITS, **given) as trainer:
        assert (trainer.config.replay.hindsight, trainer.config.replay.n_steps) == (
            hindsight,
            n_steps,
        )


def test_hindsight_that_is_asked_for_is_not_dropped():
    with pytest.raises(UsageError, match=r"neither replay\.n_steps nor recurrent"):
        Trainer("dqn", BITS, replay={"hindsight": "final", "n_steps": 2})


def test_fetch_is_relabelled_by_its_own_rule():
    settings = {"total_frames": 112, "hidden": [4], "reward_scale": 2, "updates_per_frame": 0.1}
    with Trainer("sac", "FetchReach-v4", progress=False, **settings) as trainer:
        trainer.train()
        after = trainer.replay.sample(500)["next"]
    is_far = (after["achieved_goal"] - after["desired_goal"]).norm(dim=-1, keepdim=True) > 0.05
    assert after["reward"].equal(-2.0 * is_far)
    assert 0.1 < is_far.float().mean() < 0.95
    assert not after["terminated"].any()


class OneGoal(gymnasium.Env):
    """A point on a line, whose goal is always at 3."""

    action_space = Box(-1, 1, (1,))
    observation_space = Dict(dict.fromkeys(("achieved_goal", "desired_goal"), Box(-99, 99, (1,))))

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (abs(achieved - desired)[..., 0] > 0.1)

    def observe(self):
        return {"achieved_goal": self.at, "desired_goal": np.float32([3])}

    def reset(self, seed=None, options=None):
        self.at, self.steps = np.float32([0]), 0
        return self.observe(), {}

    def step(self, action):
        self.at, self.steps = self.at + action, self.steps + 1
        reward = float(self.compute_reward(self.at, 3, {}))
        return self.observe(), reward, False, self.steps == 10, {}


def test_other_goals_are_told_apart_where_the_envs_own_never_moves():
    seen = []

    class Watching(SAC):
        def update(self, minibatch):
            seen.append(minibatch.clone())
            return {}

    with Trainer(Watching, OneGoal, total_frames=320, hidden=[4], progress=False) as trainer:
        trainer.train()
    after = seen[-1]["next"]
    gap = (after["achieved_goal"] - after["desired_goal"]).abs()
    is_reached = after["reward"] == 0
    assert after["desired_goal"].abs().max() < 10  # where standardised values are cut off
    assert gap[is_reached].max() < gap[~is_reached].min()


class DenseGoal(OneGoal):
    def compute_reward(self, achieved, desired, info):
        return -abs(achieved - desired)[..., 0] / 3  # -1 at the start, as a sparse one is


@pytest.mark.parametrize("algorithm", ["sac", "tqc", "crossq", "redq"])
@pytest.mark.parametrize(
    ("env", "given", "is_held"),
    [
        (OneGoal, {}, True),
        (DenseGoal, {}, False),
        (OneGoal, {"replay": {"hindsight": None}}, False),
    ],
)
def test_entropy_keeps_a_weight_for_sparse_goals(algorithm, env, given, is_held):
    settings = {"total_frames": 32, "hidden": [4], "minibatch_size": 16, "lr": 0.02, "alpha": 0.051}
    with Trainer(algorithm, env, progress=False, compile=False, **settings, **given) as trainer:
        trainer.train()
        alpha = trainer.algorithm.loss.alpha.item()
    assert alpha == pytest.approx(0.05) if is_held else alpha < 0.049


def test_a_later_entry_of_the_defaults_wins_over_that_for_sparse_goals():
    class Own(SAC):
        class Config(SAC.Config):
            env_defaults = {"sparse_goals": {"lr": 0.1, "tau": 0.1}, "small": {"lr": 0.2}}  # noqa: RUF012

    config = Trainer(Own, OneGoal, progress=False).config
    assert (config.lr, config.tau) == (0.2, 0.1)


def test_goals_of_two_shapes_are_refused():
    class Unlike(OneGoal):
        observation_space = Dict(achieved_goal=Box(-99, 99, (2,)), desired_goal=Box(-99, 99, (3,)))

        def observe(self):
            return {"achieved_goal": self.at.repeat(2), "desired_goal": np.float32([3, 3, 3])}

    with pytest.raises(UsageError, match="goals of one shape"):
        Trainer("sac", Unlike, total_frames=32, hidden=[4], progress=False).train()
