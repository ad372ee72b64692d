import shutil

import numpy as np
import pytest
import torch

from canter._errors import UsageError
from canter.data import write_minari
from canter.envs import ExplorationType, GymEnv, set_exploration_type
from canter.trainers import Trainer, load_policy, resume

TINY = {"frames_per_batch": 16, "minibatch_size": 8, "total_frames": 32, "eval_episodes": 1}
TINY |= {"compile": False, "progress": False, "eval_every": 0}
STACKED = [
    {"name": "VecNorm", "in_keys": "observation"},
    {"name": "CatFrames", "N": 2, "dim": -1, "in_keys": "observation"},
]


def run(algorithm, env, out, **settings):
    with Trainer(algorithm, env, out=out, **TINY | settings) as trainer:
        trainer.train()
    return out


def actions(folder, size):
    policy = load_policy(folder)
    return np.array([policy.act(x) for x in np.sin(np.arange(20.0 * size)).reshape(20, size)])


@pytest.mark.parametrize(
    ("first", "second", "env", "settings"),
    [
        ("ppo", "ppo", "CartPole-v1", {"recurrent": "gru", "sequence_length": 2, "num_envs": 2}),
        ("ppo", "a2c", "Pendulum-v1", {}),
        ("ppo", "sac", "Pendulum-v1", {}),
        ("iql", "sac", "Pendulum-v1", {"dataset": "random-v0"}),
        ("sac", "td3", "Pendulum-v1", {}),
        ("td3", "ppo", "Pendulum-v1", {"activation": "elu"}),
        ("sac", "dqn", "CartPole-v1", {}),
    ],
)
def test_the_new_policy_acts_as_the_old(first, second, env, settings, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    write_minari("random-v0", GymEnv("Pendulum-v1").rollout(50))
    old = run(first, env, tmp_path / "old", hidden=[7, 5], lr=0.1, **settings)
    own = {"dueling": False} if second == "dqn" else {}
    with Trainer(second, env, init_from=old, seed=1, **own) as new, GymEnv(env) as raw:
        assert new.config.hidden == (7, 5)
        batch = raw.rollout(20).select("observation")
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            expected, found = (x(batch.clone())["action"] for x in (load_policy(old), new.policy))
        torch.testing.assert_close(found, expected)
        if second == "td3":
            loss = new.learner.loss
            torch.testing.assert_close(
                loss.target_actor_network.state_dict(), loss.actor_network.state_dict()
            )


def test_transforms_come_along_and_the_old_run_is_then_not_needed(tmp_path):
    old = run("ppo", "Pendulum-v1", tmp_path / "old", transforms=STACKED)
    with Trainer(
        "ppo", "Pendulum-v1", init_from=old / "best.safetensors", out=tmp_path / "new", **TINY
    ) as new:
        torch.testing.assert_close(new._data.weights(), dict(load_policy(old).state_dict()))
        new.train()
    shutil.rmtree(old)
    with resume(tmp_path / "new", total_frames=48, progress=False) as resumed:
        assert resumed.train()["frames"] == 48
    assert len(actions(tmp_path / "new", 3)) == 20


def test_its_policy_collects_the_warm_up(tmp_path):
    old = run("td3", "Pendulum-v1", tmp_path / "old", hidden=4)
    with Trainer("td3", "Pendulum-v1", init_from=old, exploration_noise=0) as new:
        batch = new.collector.next()
        torch.testing.assert_close(
            batch["action"], new.policy(batch.select("observation"))["action"]
        )


def test_a_misfit_names_the_layers(tmp_path):
    old = run("ppo", "Pendulum-v1", tmp_path / "old", hidden=[7, 5])
    with pytest.raises(
        UsageError, match=r"net\.2\.weight is \[5, 7\], where actor.*2\.weight is \[6, 7\]"
    ):
        Trainer("sac", "Pendulum-v1", init_from=old, hidden=[7, 6], out=tmp_path / "new")
    with pytest.raises(UsageError, match=r"loc is \[3\], where .*loc is \[4\]"):
        Trainer("ppo", "CartPole-v1", init_from=old)
    with pytest.raises(UsageError, match="has no counterpart.*normalize_observations"):  # noqa: RUF043
        Trainer("ppo", "Pendulum-v1", init_from=old, normalize_observations=False)
    with pytest.raises(UsageError, match="init_from names no run"):
        Trainer("ppo", "Pendulum-v1", init_from=tmp_path / "nowhere")
    assert not (tmp_path / "new").exists()
