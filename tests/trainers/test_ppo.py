import csv

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from toys import ROOT, Drift, Faulty, Squad

from canter._errors import NonFiniteError, UsageError
from canter._storage.tree import load_tree, save_tree
from canter.envs import GymWrapper
from canter.objectives.value import GAE
from canter.trainers import PPOConfig, PPOTrainer, load_policy

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")
SMALL = {"num_envs": 4, "frames_per_batch": 128, "total_frames": 512, "progress": False}
QUICK = {"frames_per_batch": 256, "minibatch_size": 64, "lr": 5e-3, "progress": False}


def weights(env="CartPole-v1", **settings):
    with PPOTrainer(env, **SMALL | settings) as trainer:
        torch.rand(settings.get("eval_every", 1))  # the caller's draws are none of its business
        trainer.train()
        return trainer.learner.state_dict()["loss"]


def assert_equal(a, b):
    torch.testing.assert_close(a, b, atol=0, rtol=0)


def test_cartpole_is_solved_with_the_default_settings():
    with PPOTrainer("CartPole-v1", progress=False) as trainer:
        assert trainer.train()["frames"] <= 150_000
        assert trainer.evaluate().mean_return >= 475
        assert trainer.learner.captured


def test_a_users_env_with_a_dict_and_a_mask_learns():
    with PPOTrainer(f"{ROOT}/examples/my_env.py:MyEnv", total_frames=10_000, **QUICK) as trainer:
        before = trainer.evaluate(50).mean_return
        trainer.train()
        assert before < 0 < 0.5 < trainer.evaluate(50).mean_return


def test_a_mask_in_info_is_obeyed_and_a_hooks_metric_is_logged(tmp_path):
    with PPOTrainer(lambda: gymnasium.make("Taxi-v4"), out=tmp_path, **SMALL) as trainer:
        trainer.add_hook("update", lambda t: t.metrics.update({"=mine": 7}))
        trainer.train()
    assert trainer.batch["action_mask"].gather(-1, trainer.batch["action"][..., None]).all()
    assert (
        next(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))["'=mine"] == "7"
    )


class Mimic(gymnasium.Env):
    """One step: it shows a cue, and pays for nearness to the action that belongs to it."""

    def __init__(self, observation_space, action_space, cues, answers):
        self.observation_space, self.action_space = observation_space, action_space
        self.cues, self.answers = cues, answers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.index = self.np_random.integers(2)
        return self.cues[self.index], {}

    def step(self, action):
        assert self.action_space.contains(action)
        mine, right = (
            spaces.flatten(self.action_space, x) for x in (action, self.answers[self.index])
        )
        return self.cues[self.index], -float(np.abs(mine - right).mean()), True, False, {}


def box(*values):
    return np.float32(values)


BIT = (spaces.Discrete(2, start=5), [5, 6])
FAR = (spaces.Box(-np.inf, np.inf, (1,), np.float64), [np.array([1000.0]), np.array([1001.0])])
PAIR = (
    spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
    [([0, 2], [1, 1]), ([1, 0], [1, 1])],
)
IMAGE = (
    spaces.Box(0, 255, (8, 8, 3), np.uint8),
    [np.uint8(np.eye(8)[::s, :, None] * [255, 0, 9]) for s in (1, -1)],
)
MIXED = spaces.Dict(gear=spaces.Discrete(3), steer=spaces.Box(0, 2, (1,)))
TASKS = {
    "box": (BIT, spaces.Box(box(-3, 0), box(1, 1)), [box(-2, 0.8), box(0, 0.2)]),
    "unbounded": (FAR, spaces.Box(-np.inf, np.inf, (1,)), [box(-1), box(1)]),
    "multi-discrete": (PAIR, spaces.MultiDiscrete([2, 4]), [np.array([0, 3]), np.array([1, 1])]),
    "multi-binary": (BIT, spaces.MultiBinary(2), [np.int8([0, 1]), np.int8([1, 0])]),
    "mixed": (BIT, MIXED, [{"gear": 2, "steer": box(0.5)}, {"gear": 0, "steer": box(1.5)}]),
    "pixels": (IMAGE, spaces.Discrete(3), [0, 2]),
}


@pytest.mark.parametrize(
    ("task", "one_hot"),
    [*((task, False) for task in TASKS), ("multi-discrete", True), ("mixed", True)],
)
def test_it_learns_on_every_kind_of_space(task, one_hot):
    (observations, cues), actions, answers = TASKS[task]

    def make():
        return GymWrapper(Mimic(observations, actions, cues, answers), not one_hot)

    with PPOTrainer(make, total_frames=8192, epochs=4, num_threads=1, **QUICK) as trainer:
        returns = []
        trainer.add_hook("update", lambda t: returns.append(t.metrics["return"]))
        trainer.train()
        assert returns[0] < -0.25 < -0.1 < trainer.evaluate(20).mean_return


@pytest.mark.parametrize("share_params", [True, False])
def test_agents_learn_with_shared_or_separate_policies(share_params):
    with PPOTrainer(Squad, total_frames=1536, share_params=share_params, **QUICK) as trainer:
        trainer.train()
        assert trainer.evaluate().mean_return == 3
        layers = [m for m in trainer.policy.modules() if isinstance(m, torch.nn.Linear)]
        assert len(layers) == (3 if share_params else 9)


@pytest.mark.parametrize(
    "env",
    [
        "pettingzoo/mpe2.simple_adversary_v3",
        "native/Pendulum-v1",
        "envpool/CartPole-v1",
        "Taxi-v4",
        Drift,
        lambda: Drift((4,)),
    ],
)
def test_the_same_seed_gives_the_same_weights(env):
    first = weights(env)
    assert_equal(first, weights(env))
    assert any(not torch.equal(x, first[name]) for name, x in weights(env, seed=1).items())


@pytest.mark.parametrize("compile", [False, True])
def test_the_recipes_advantages_are_those_of_gae(compile, compiled):
    options = {"env_kwargs": {"max_episode_steps": 13}, "normalize_rewards": False}
    with PPOTrainer("CartPole-v1", **SMALL | options | {"compile": compile}) as trainer:
        batch = trainer.collector.next()
    expected = GAE(gamma=0.999, lmbda=0.95, value_network=trainer.critic)(batch.clone())
    batch = trainer.advantages(batch)
    assert len(compiled) == 2 * compile
    assert batch["next", "terminated"].any()
    assert batch["next", "truncated"].any()
    torch.testing.assert_close(batch["advantage"], expected["advantage"])


def test_evaluations_do_not_change_the_training():
    assert_equal(weights(), weights(eval_every=128))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "native/CartPole-v1"])
def test_a_captured_run_follows_the_eager_one(compiled, env):
    torch.testing.assert_close(weights(env, compile=True), weights(env), atol=1e-3, rtol=1e-3)
    assert len(compiled) == 3  # the policy, the critic and the update


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.processes)])
def test_one_tree_holds_the_whole_run(tmp_path, workers):
    settings = SMALL | {"num_workers": workers}
    with (
        PPOTrainer("Pendulum-v1", **settings) as first,
        PPOTrainer("Pendulum-v1", seed=9, **settings) as second,
    ):
        first.add_hook(
            "update", lambda t: t.frames == 256 and save_tree(t.state_dict(), tmp_path / "f", "run")
        )
        expected = first.train()
        second.load_state_dict(load_tree(tmp_path / "f", "run"))
        assert second.train() | {"seconds": 0} == expected | {"seconds": 0}
        assert_equal(first.learner.state_dict()["loss"], second.learner.state_dict()["loss"])
        assert abs(expected["kl_approx"]) < 0.01  # the workers act on the newest weights


def test_the_saved_policy_has_its_statistics(tmp_path):
    with PPOTrainer("Pendulum-v1", out=tmp_path, eval_every=256, **SMALL) as trainer:
        trainer.train()
    raw = TensorDict(observation=4 * torch.randn(5, 3), batch_size=[5])
    loaded = load_policy(tmp_path)
    assert_equal(loaded(raw.copy())["action"], trainer.policy(raw.copy())["action"])
    assert [x.item() for name, x in loaded.state_dict().items() if name.endswith("count")] == [384]
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [(row["frames"], bool(row["eval_return"])) for row in rows] == [
        ("128", False),
        ("256", True),
        ("384", False),
        ("512", True),
    ]
    trainer.policy = load_policy(tmp_path, best=True)
    best = max(float(row["eval_return"]) for row in rows[1::2])
    assert trainer.evaluate().mean_return == pytest.approx(best)


def test_a_run_from_the_first_format_still_opens():
    policy = load_policy(ROOT / "tests/fixtures/run-v1")
    leaning = torch.tensor([[0, 0, -0.1, -1], [0, 0, 0.1, 1]])
    assert policy(TensorDict(observation=leaning, batch_size=[2]))["action"].tolist() == [0, 1]


def test_an_env_from_python_must_be_passed_again(tmp_path):
    def make():
        return gymnasium.make("CartPole-v1")

    PPOTrainer(make, out=tmp_path, **SMALL).train()
    with pytest.raises(UsageError, match="pass it again"):
        load_policy(tmp_path)
    with pytest.raises(UsageError, match="does not fit this env"):
        load_policy(tmp_path, env="Acrobot-v1")
    assert load_policy(tmp_path, env=make).in_keys == ["observation"]


def test_nan_from_the_env_spoils_no_weight(tmp_path):
    trainer = PPOTrainer(lambda: Faulty("nan", at=40), out=tmp_path, **SMALL)
    with pytest.raises(NonFiniteError, match='env 0 returned NaN in "observation" at step 40'):
        trainer.train()
    assert all(x.isfinite().all() for x in trainer.learner.state_dict()["loss"].values())
    trainer.add_hook("batch", PPOTrainer.stop)
    trainer.train()
    assert_equal(
        load_policy(tmp_path, env=lambda: Faulty(None)).state_dict(), trainer.policy.state_dict()
    )


def test_defaults_fit_the_env_and_give_way_to_choices():
    def config(env, **settings):
        with PPOTrainer(env, **settings) as trainer:
            return trainer.config

    assert config("Pendulum-v1").epochs > config("CartPole-v1").epochs
    assert config("Pendulum-v1", config=PPOConfig(epochs=4), lr=0.1).epochs == 4
    assert config("CartPole-v1", num_envs=5).frames_per_batch % 5 == 0
    assert config("CartPole-v1", frames_per_batch=100).num_envs == 10
    assert config("CartPole-v1", total_frames=1e7).compile is True
    with pytest.raises(UsageError, match="multiple of num_envs=3"):
        config("CartPole-v1", num_envs=3, frames_per_batch=100)
    with pytest.raises(UsageError, match="no algorithm can choose the action"):
        config(lambda: Mimic(BIT[0], spaces.Box(0, np.inf, (1,)), BIT[1], None))
