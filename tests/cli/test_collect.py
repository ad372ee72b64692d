import gymnasium
import minari
import numpy as np
import pytest
import torch

from canter.cli import main
from canter.trainers import Trainer, load_policy


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def run(env, out, algorithm="ppo", **settings):
    with Trainer(algorithm, env, out=out, progress=False, hidden=[16], **settings) as trainer:
        trainer.train()
    return trainer


def collect(*words):
    with pytest.raises(SystemExit) as end:
        main(["collect", *map(str, words)])
    return end.value.code


def test_a_dataset_has_the_envs_own_steps_and_the_policys_actions(tmp_path, capsys):
    """The transforms are the policy's business, and its memory starts anew with each episode."""
    transforms = [{"name": "CatFrames", "N": 2, "dim": -1, "in_keys": ["observation"]}]
    transforms.append({"name": "RewardScaling", "loc": 0, "scale": 5})
    run("CartPole-v1", out := tmp_path / "my run", total_frames=512, transforms=transforms)
    assert collect(out, "--episodes", 7) == 0
    assert "dataset=canter/my_run-v0" in capsys.readouterr().out
    dataset, policy = minari.load_dataset("canter/my_run-v0"), load_policy(out)
    assert dataset.total_episodes == 7
    simulator = gymnasium.make("CartPole-v1").unwrapped
    for episode in dataset:
        policy.reset()
        assert [policy.act(x) for x in episode.observations[:-1]] == episode.actions.tolist()
        assert set(episode.rewards) == {1}
        assert episode.terminations.nonzero()[0].tolist() == [len(episode) - 1]
        simulator.reset()
        simulator.state = episode.observations[0]
        replayed = [simulator.step(action)[0] for action in episode.actions]
        np.testing.assert_allclose(replayed, episode.observations[1:], atol=1e-3)
    assert collect(out, "--episodes", 1) == 2
    assert "already exists" in capsys.readouterr().err


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_cloning_takes_the_actions_of_the_data(env, tmp_path):
    teacher = run(env, tmp_path / "a", total_frames=512, lr=1e-2)
    assert collect(tmp_path / "a", "--episodes", 5, "--dataset", "logs-v0", "--seed", 1) == 0
    pupil = run(env, tmp_path / "b", "bc", dataset="logs-v0", total_frames=600, lr=3e-2)
    seen = np.concatenate([x.observations[:-1] for x in minari.load_dataset("logs-v0")])
    theirs, ours = (torch.tensor(load_policy(x.out).act(seen)).float() for x in (teacher, pupil))
    assert (ours - theirs).square().mean() < 0.1 * theirs.var()
    run(env, tmp_path / "c", total_frames=512, init_from=tmp_path / "b")


def test_exploring_and_the_seed_decide_the_episodes(tmp_path):
    run("Pendulum-v1", out := tmp_path / "a", total_frames=512)
    actions = []
    for index, words in enumerate([[], ["--explore"], ["--explore"], ["--explore", "--seed", 1]]):
        assert collect(out, "--episodes", 1, "--dataset", f"logs-v{index}", *words) == 0
        actions.append(minari.load_dataset(f"logs-v{index}")[0].actions.tobytes())
    assert actions[1] == actions[2]
    assert len(set(actions)) == 3
