"""Files that any release wrote must open for ever.

`python tests/test_formats.py` writes those that are missing, and never replaces one. The tests of
forests, ONNX, GRPO, PPO and compressed storages have saved files of their own.
"""

import json
import os
import shutil
import tempfile

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from toys import ROOT, TRAINERS
from without_canter import open_export

import canter.data as cd
from canter._storage.tree import load_tree
from canter.trainers import export_policy, load_policy, resume

FIXTURES = ROOT / "tests/fixtures"
FRAMES = 32
COMMON = {"total_frames": FRAMES, "frames_per_batch": 16, "hidden": 4, "keep_checkpoints": 1}
COMMON |= {"eval_episodes": 1, "eval_every": 0, "compile": False, "progress": False}
SAMPLED = {"minibatch_size": 4, "updates_per_frame": 0.25}
STORED = SAMPLED | {"num_envs": 2, "warmup_frames": 16, "replay": {"capacity": 24}}
MEMORY = {"num_envs": 2, "recurrent_size": 2, "sequence_length": 2}
RANKED = {"capacity": 24, "prioritized": True, "n_steps": 2, "compact": True}
SEEN = {"in_keys": "observation"}
STACKED = [{"name": "VecNorm", **SEEN}, {"name": "CatFrames", "N": 2, "dim": -1, **SEEN}]
RUNS = {
    "a2c": ("CartPole-v1", MEMORY | {"recurrent": "lstm", "transforms": STACKED, "eval_every": 16}),
    "alphazero": ("native/TicTacToe", SAMPLED | {"num_envs": 2, "simulations": 2}),
    "cql": ("Pendulum-v1", SAMPLED | {"dataset": "saved-v0", "lagrange_threshold": 1}),
    "ddpg": ("Pendulum-v1", STORED | {"normalize_observations": True}),
    "dqn": ("CartPole-v1", STORED | {"replay": RANKED, "target_every": 3}),
    "dqn-gru": ("CartPole-v1", STORED | MEMORY | {"recurrent": "gru"}),
    "iql": ("Pendulum-v1", SAMPLED | {"dataset": "saved-v0"}),
    "ppo-workers": ("Pendulum-v1", {"num_envs": 2, "num_workers": 1, "objective": "kl"}),
    "redq": ("Pendulum-v1", STORED | {"num_critics": 3}),
    "reinforce": ("native/Pendulum-v1", {"num_envs": 2}),
    "sac": ("Pendulum-v1", STORED),
    "sac-discrete": ("CartPole-v1", STORED),
    "td3": ("Pendulum-v1", STORED),
}
OF_VERSION_1 = tuple(RUNS)
RUNS |= {
    "bc": ("Pendulum-v1", SAMPLED | {"dataset": "saved-v0"}),
    "crossq": ("Pendulum-v1", STORED),
    "pqn": ("CartPole-v1", {"num_envs": 2}),
    "qmix": (
        "pettingzoo/mpe2.simple_spread_v4",
        STORED | {"mixer_size": 2, "env_kwargs": {"N": 1}},
    ),
    "td3_bc": ("Pendulum-v1", SAMPLED | {"dataset": "saved-v0"}),
    "tqc": (
        "Pendulum-v1",
        STORED | {"quantiles": 3, "architecture": "simba", "critic_dropout": 0.1},
    ),
}
# The newer algorithms, and an older one for each source of data.
OF_VERSION_2 = ("a2c", "alphazero", "dqn", "iql", *(x for x in RUNS if x not in OF_VERSION_1))
BUFFERS = {
    "epochs": lambda: (cd.LazyTensorStorage(6), cd.SamplerWithoutReplacement()),
    "objects": lambda: (cd.ListStorage(6), cd.RandomSampler()),
    "slices": lambda: (cd.LazyMemmapStorage(6), cd.SliceSampler(slice_len=2)),
}


def steps():
    """Two episodes that fit Pendulum, in numbers that are exact on every machine."""
    count = torch.arange(8).unsqueeze(-1)
    seen, done = count.expand(8, 3) / 8, count % 4 == 3
    after = {"observation": seen + 1 / 8, "reward": -count / 2, "done": done, "truncated": done}
    return TensorDict(
        observation=seen,
        action=count / 4 - 1,
        next=after | {"terminated": done & False},
        collector={"traj_ids": count.flatten() // 4},
        batch_size=[8],
    )


def rows_of(name):
    if name != "objects":
        return steps()
    notes = TensorDict(one=NonTensorData("a"), each=NonTensorStack("b", "c"), batch_size=[2])
    return [
        {"plain": [None, True, 1, 0.5, "text", b"bytes"], (1, 2): {3}},
        (torch.ones(2, dtype=torch.bfloat16), np.arange(3, dtype=np.int16), np.float32(2)),
        notes,
        steps().refine_names("time"),
    ]


def new_buffer(name):
    storage, sampler = BUFFERS[name]()
    collate = list if name == "objects" else None
    return cd.ReplayBuffer(storage=storage, sampler=sampler, batch_size=2, collate_fn=collate)


def actions(run):
    """What the policy makes of some observations, one after another."""
    if run.name == "alphazero":  # its search draws random numbers
        return []
    if run.name == "qmix":
        policy, seen = load_policy(run), np.sin(np.arange(48.0)).reshape(8, 1, 6) * 3
        return [policy.act({"agent": {"observation": x}})["agent"]["action"].item() for x in seen]
    policy, size = load_policy(run), 4 if "CartPole" in RUNS[run.name][0] else 3
    seen = np.sin(np.arange(8.0 * size)).reshape(8, size) * 3
    return [np.asarray(policy.act(observation)).item() for observation in seen]


def assert_holds(now, saved, place="the save"):
    """All that was saved is there again. A dict may have gained keys since."""
    if is_non_tensor(saved):
        assert now.tolist() == saved.tolist(), place
    elif isinstance(saved, dict | TensorDictBase):
        for key, value in saved.items():
            own = now[key] if isinstance(now, dict) else now.get(key)
            assert_holds(own, value, f"{place}/{key}")
    elif isinstance(saved, list | tuple):
        for index, pair in enumerate(zip(now, saved, strict=True)):
            assert_holds(*pair, f"{place}/{index}")
    elif isinstance(saved, torch.Tensor | np.ndarray | np.generic):
        torch.testing.assert_close(now, saved, rtol=0, atol=0, equal_nan=True, msg=place)
    else:
        assert now == saved, place


def as_version_1(trainer):
    """A trainer's state, under the names that version 1 gave its parts."""
    parts, algorithm = trainer.state_dict()["parts"], trainer.algorithm
    learner = parts["learner"] = trainer.learner.state_dict()
    if hasattr(trainer.policy, "border"):
        parts["border"] = trainer.policy.border.state_dict()
        if algorithm.exploration_policy is not None:
            parts["explorer"] = algorithm.exploration_policy[-1].state_dict()
        if hasattr(algorithm, "epsilon_greedy"):
            parts["target"] = trainer.learner.phases[0].after.__self__.state_dict()
    if hasattr(algorithm, "advantages"):
        critic, loss = algorithm.critic, algorithm.loss
        features = next(x for x in critic.modules() if type(x).__name__ == "Features")
        team = torch.nn.ModuleDict({"features": features, "critic": critic, "loss": loss})
        state = team.state_dict() | algorithm.advantages.state_dict()
        state |= critic[-1].state_dict(prefix="loss.critic_network.")
        learner["loss"] = {f"teams.0.{name}": x for name, x in state.items()}
        optimizer = trainer.learner.phases[0].optimizer
        order = dict(enumerate(optimizer.state[x] for x in team.parameters()))
        learner["optimizers"][0]["state"] = order
    return parts


def test_every_recipe_has_a_saved_run():
    assert {name.partition("-")[0] for name in RUNS} == TRAINERS.keys()


@pytest.mark.filterwarnings("ignore:.*perhaps not bit for bit")
@pytest.mark.parametrize(
    ("name", "version"),
    [
        pytest.param(x, 1, marks=[pytest.mark.processes] * x.endswith("workers"))
        for x in OF_VERSION_1
    ]
    + [(x, 2) for x in OF_VERSION_2],
)
def test_a_saved_run_acts_as_it_did_and_goes_on(name, version, tmp_path, monkeypatch):
    run = shutil.copytree(FIXTURES / f"runs-v{version}" / name, tmp_path / name)
    if "dataset" in RUNS[name][1]:
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        cd.write_minari("saved-v0", steps())
    expected = json.loads((run / "actions.json").read_text())
    assert actions(run) == pytest.approx(expected, abs=1e-4)
    for file in ("policy", "best"):
        weights = load_tree(run / f"{file}.safetensors", "canter.policy")
        assert_holds(load_policy(run, best=file == "best").state_dict(), weights)

    saved = load_tree(run / f"checkpoints/{FRAMES:014}/state.safetensors", "canter.checkpoint")
    with resume(run, total_frames=FRAMES + 16, progress=False) as trainer:
        state = trainer.state_dict()
        assert_holds(state, {key: saved[key] for key in ("random", "frames", "metrics")})
        assert_holds(state["parts"] if version > 1 else as_version_1(trainer), saved["parts"])
        if "replay" in state["parts"]:
            assert trainer.replay.write_count == FRAMES
        assert trainer.train()["frames"] == FRAMES + 16
    rows = (run / "metrics.csv").read_text().splitlines()
    assert [row.partition(",")[0] for row in rows] == ["frames", "16", "32", "48"]


@pytest.mark.parametrize("name", BUFFERS)
def test_a_saved_buffer_holds_its_rows(name):
    loaded, fresh = new_buffer(name), new_buffer(name)
    loaded.loads(FIXTURES / "buffers-v1" / name)
    fresh.extend(rows_of(name))
    assert (len(loaded), loaded.write_count) == (len(fresh), fresh.write_count)
    assert_holds(loaded[:], fresh[:])
    assert len(loaded.sample()) == 2


def test_a_saved_program_runs():
    described, run = open_export(str(FIXTURES / "export-v1/policy.pt2"))
    assert described["version"] == 1
    leaning = np.array([[0, 0, -0.1, -1], [0, 0, 0.1, 1]], np.float32)
    assert run({"observation": leaning})["action"].tolist() == [0, 1]


def write_the_missing():
    cd.write_minari("saved-v0", steps())
    for name in OF_VERSION_2:
        env, settings = RUNS[name]
        if not (run := FIXTURES / "runs-v2" / name).exists():
            with TRAINERS[name.partition("-")[0]](env, out=run, **COMMON | settings) as trainer:
                trainer.train()
            (run / ".lock").unlink(missing_ok=True)
            (run / "actions.json").write_text(json.dumps(actions(run)) + "\n")
    for name in BUFFERS:
        if not (folder := FIXTURES / "buffers-v1" / name).exists():
            (buffer := new_buffer(name)).extend(rows_of(name))
            buffer.sample()
            buffer.dumps(folder)
    if not (file := FIXTURES / "export-v1/policy.pt2").exists():
        export_policy(FIXTURES / "run-v1", file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["MINARI_DATASETS_PATH"]:
        write_the_missing()
