import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium import spaces

from canter._errors import UsageError
from canter._runs.opening import open_file
from canter.algorithms._registry import ALGORITHMS
from canter.experiments import _running, _trial, report, resume_study, sweep
from canter.experiments._cells import Maker
from canter.experiments._plan import Plan
from canter.experiments._running import Needs, lanes
from canter.experiments._search import space_of
from canter.trainers import Trainer

ROOT = Path(__file__).parents[2]  # a command imports this file too, without the tests' helpers
TINY = {"total_frames": 64, "num_envs": 2, "frames_per_batch": 16, "hidden": 4, "eval_episodes": 1}
HERE = {"workers": 1, "progress": False}


class Lever(gymnasium.Env):
    """One step, which pays for the action 1. After 20 of them, it may have a `fault`."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault, self.steps = fault, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        fault = self.fault if self.steps > 20 else None
        if fault == "raise":
            raise OSError("the lever broke")
        if fault == "once" and not os.path.exists(mark := os.environ["LEVER_MARK"]):
            open(mark, "x").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.zeros(1, np.float32), np.nan if fault == "nan" else float(action), True, False, {}


LEVER = f"{__file__}:Lever"


def weights(folder):
    files = sorted(folder.rglob("policy.safetensors"))
    return {str(file.parent.relative_to(folder)): file.read_bytes() for file in files}


@pytest.fixture
def trained(monkeypatch):
    """The folders of the trials that this process has taken up."""
    folders = []
    monkeypatch.setattr(
        _running, "train", lambda own: folders.append(own.folder) or _trial.train(own)
    )
    return folders


def test_a_trial_is_the_run_alone_and_more_can_be_added(tmp_path, trained):
    out, grid = tmp_path / "study", {"lr": [1e-2, 0.01, 1e-3]}
    first = sweep("ppo", "CartPole-v1", seeds="3..4", grid=grid, out=out, **HERE, **TINY)
    assert [f"{x.parent.name[-5:]} {x.name}" for x in trained] == [
        *("=0.01 seed-3", "0.001 seed-3", "=0.01 seed-4", "0.001 seed-4")
    ]
    with Trainer("ppo", "CartPole-v1", seed=4, lr=1e-3, out=tmp_path / "alone", **TINY) as alone:
        alone.train()
        assert alone.evaluate().mean_return == first[-1].score
    for name in ("policy.safetensors", "config.yaml", "evaluation.json"):
        assert (first[-1].folder / name).read_bytes() == (alone.out / name).read_bytes()
    assert resume_study(out, **HERE) == first
    assert len(trained) == 4
    assert len(sweep(seeds=[5], grid={"lr": [0.1]}, out=out, **HERE)) == len(trained) == 9
    assert {k: len(x) for k, x in report(out).scores["CartPole-v1"].items()} == {
        f"ppo lr={lr}": 3 for lr in (0.1, 0.01, 0.001)
    }
    for change in ({"total_frames": 32}, {"grid": {"gamma": [0.5]}}, {"trials": 3}):
        with pytest.raises(UsageError, match="can only be added to"):
            sweep(out=out, **change)


def test_failures_are_recorded_and_only_crashes_are_tried_again(tmp_path, trained):
    grid = {"env_kwargs.fault": ["raise", "nan", "none"]}
    results = sweep("ppo", Lever, seeds=[0], grid=grid, out=tmp_path, **HERE, **TINY)
    assert [own.state for own in results] == ["crashed", "diverged", "finished"]
    assert results[0].message == "OSError: the lever broke"
    assert "in step" in (results[0].folder / "failure.json").read_text()
    assert [row[3] for row in report(tmp_path)._comparison.finals.rows].count(1) == 2
    sweep("ppo", Lever, out=tmp_path, trust_code=True, **HERE)
    assert trained[3:] == [results[0].folder]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithms": "ppo,td3"}, "td3 needs Box"),
        ({"envs": ["CartPole-v1", "Cartpole-v1"]}, "share the name"),
        ({"envs": "CartPole-v1,Nothing-v0"}, "unknown env"),
        ({"grid": {"lr": [1e-3, -1]}}, "lr cannot be -1"),
        ({"grid": {"lr": 0.1}}, "must be a list"),
        ({"grid": {"hidden": [8]}}, "hidden is given twice"),
        ({"grid": {"lr": range(1, 1000), "epochs": range(1, 1000)}}, "the limit is 100,000"),
        ({"seeds": "0..9999999999"}, "from 1 to 1,000 seeds"),
        ({"seeds": "3..1"}, "must rise"),
        ({"seed": 1}, "give seeds as"),
        ({"search": {"lr": "log(1e-5,1e-2)"}}, "needs a number of trials"),
        ({"search": {"lr": "log(0,1)"}, "trials": 2}, "two rising numbers above 0"),
        ({"search": {"gamma": "uniform(0,2)"}, "trials": 2}, "gamma cannot be 2"),
        ({"search": {"lr": "1e-3"}, "trials": 2}, "write log"),
        ({"search": {"epochs": "log(2,64)"}, "trials": 2}, "epochs cannot be 21.7"),
        ({"workers": 0}, "workers must be from 1"),
    ],
)
def test_the_whole_study_is_checked_before_anything_is_written(tmp_path, changes, message):
    arguments = {"algorithms": "ppo", "envs": "CartPole-v1", **TINY} | changes
    with pytest.raises(UsageError, match=message):
        sweep(out=tmp_path / "study", **arguments)
    assert not any(tmp_path.iterdir())


def test_a_study_that_cannot_start_leaves_its_folder_free(tmp_path):
    env = f"{ROOT}/tests/toys.py:Faulty"
    with pytest.raises(ZeroDivisionError):
        sweep("ppo", env, seeds=[0, 1], env_kwargs={"fault": "raise"}, out=tmp_path, **HERE, **TINY)
    assert not any(tmp_path.iterdir())


def test_a_studys_code_needs_trust_and_a_function_must_be_passed_again(tmp_path):
    sweep("ppo", LEVER, seeds=[0], out=tmp_path / "a", **HERE, **TINY)
    with pytest.raises(UsageError, match=r"would import .*test_sweep\.py"):
        resume_study(tmp_path / "a")
    assert len(sweep("ppo", LEVER, seeds=[1], out=tmp_path / "a", **HERE)) == 2
    sweep("ppo", lambda: Lever(), seeds=[0], out=tmp_path / "b", **HERE, **TINY)
    with pytest.raises(UsageError, match="<lambda> was passed from Python"):
        resume_study(tmp_path / "b")
    plan = yaml.safe_load((file := tmp_path / "b/study.yaml").read_text())
    file.write_text(yaml.dump(plan | {"envs": ["CartPole-v1"], "settings": {"network": "this:s"}}))
    with pytest.raises(UsageError, match="would import this"):
        resume_study(tmp_path / "b")


def test_a_changed_trial_and_the_best_config_get_no_trust_of_their_own(tmp_path, trained):
    sweep("ppo", LEVER, seeds=[0], trials=1, out=tmp_path, **HERE, **TINY)
    with pytest.raises(UsageError, match="would import"):
        open_file(next(tmp_path.glob("*-best.yaml")), None, None, {}, False)
    (run := tmp_path / "ppo-Lever/seed-0").joinpath("evaluation.json").unlink()
    assert report(tmp_path).scores["Lever"]["ppo"] == []
    config = run / "config.yaml"
    config.write_text(
        config.read_text()
        .replace("gamma: ", "network: this:s\ngamma: ")
        .replace("network: null\n", "")
    )
    results = sweep("ppo", LEVER, out=tmp_path, **HERE)
    assert "would import" in next(own for own in results if own.folder == run).message


def test_more_trials_keep_the_size_of_a_round_and_one_setting_is_the_tuned(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/study-v1", out := tmp_path / "study")
    final = out / "search/ppo-CartPole-v1/trial-0/evaluation.json"
    final.write_text(json.dumps(json.loads(final.read_text()) | {"mean_return": -1}))
    sweep(out=out, trials=3, **HERE)
    assert sorted(report(out).scores["CartPole-v1"]) == ["ppo", "ppo trial 0", "ppo tuned"]
    maker = Maker(
        (plan := replace(Plan.read(out / "study.yaml"), trials=100)).cells()[0],
        plan,
        out,
        False,
        False,
    )
    rounds = maker.search(at_once=16)
    assert [len(next(rounds)) for _ in range(3)] == [1, 2, 4]


def test_paths_are_saved_whole():
    plan = Plan.of(
        {
            "settings": {"init_from": "a", "env_kwargs": {"x": "b.py:C"}},
            "grid": {"network": ["b.py:C"]},
        }
    )
    assert plan.settings == {"init_from": str(Path("a").absolute()), "env_kwargs": {"x": "b.py:C"}}
    assert plan.grid == {"network": [f"{Path('b.py').resolve()}:C"]}


def test_a_search_prunes_confirms_and_is_the_same_after_a_stop(tmp_path, monkeypatch):
    search = {"lr": "log(1e-9,1e-1)", "hidden": "choice([4],[4,4])"}
    options = {k: x for k, x in TINY.items() if k != "hidden"} | {"eval_episodes": 3, **HERE}
    options |= {"search": search, "trials": 12, "seeds": [0, 1]}
    results = sweep("ppo", "native/CartPole-v1", out=(whole := tmp_path / "a"), **options)
    searched, confirmed = results[:12], results[12:]
    assert {own.state for own in searched[:4]} == {"finished"}
    assert "pruned" in {own.state for own in searched}
    best = max((own for own in searched if own.score), key=lambda own: own.score)
    chosen, tried, fresh = (
        yaml.safe_load(file.read_text())
        for file in (
            *whole.glob("*-best.yaml"),
            best.folder / "config.yaml",
            confirmed[-1].folder / "config.yaml",
        )
    )
    assert all(chosen[key] == tried[key] == fresh[key] for key in search)
    assert tried["seed"] not in (0, 1)
    assert sorted(report(whole).scores["native/CartPole-v1"]) == ["ppo", "ppo tuned"]

    def interrupt(run, outcome):  # the first trial to be pruned is stopped, and not yet marked
        if isinstance(outcome, _trial.outcomes.Failure):
            raise KeyboardInterrupt
        save(run, outcome)

    save = _trial.outcomes.save
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(_trial.outcomes, "save", interrupt)
        sweep("ppo", "native/CartPole-v1", out=tmp_path / "b", **options)
    resume_study(tmp_path / "b", **HERE)
    assert weights(tmp_path / "b") == weights(whole)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_default_space_fits_its_algorithm(name):
    config = ALGORITHMS[name].Config
    space = space_of(config, {}, {})
    needed = {"model": "a/b", "reward": len} if name == "grpo" else {}
    assert all(config(**needed, **{key: x}) for key, own in space.items() for x in own.values)
    assert "lr" in space
    assert name != "bc" or list(space) == ["lr"]


def test_cores_and_memory_bound_the_trials_at_once(monkeypatch):
    monkeypatch.setattr(_running, "usable_cores", lambda: 16)
    monkeypatch.setattr(_running, "memory_available", lambda: 10e9)
    counts = [
        lanes([Needs(1, 1e8), Needs(*x)], None, None)
        for x in ((1, 1e8), (4, 1e8), (1, 2e9), (1, 1e11))
    ]
    assert counts == [16, 4, 4, 1]
    with Trainer("dqn", "CartPole-v1", replay={"capacity": 1e7}, total_frames=1e8) as large:
        assert Needs.of(large).memory > 1e7 * 2 * 16


def test_a_saved_study_of_version_1_opens_and_grows(tmp_path, trained):
    shutil.copytree(ROOT / "tests/fixtures/study-v1", out := tmp_path / "study")
    found = report(out)
    assert sorted(found.scores["CartPole-v1"]) == ["ppo", "ppo tuned"]
    assert [own.state for own in sweep(out=out, seeds=[1], **HERE)] == ["finished"] * 5
    assert [folder.name for folder in trained] == ["seed-1"] * 2


@pytest.mark.processes
def test_workers_that_are_killed_and_stopped_end_with_the_same_weights(tmp_path, monkeypatch):
    """First one worker dies by itself. Then Ctrl-C stops the study, and it is resumed."""
    monkeypatch.setenv("LEVER_MARK", str(mark := tmp_path / "mark"))
    settings = TINY | {"total_frames": 512, "checkpoint_every": 64, "compile": False, "epochs": 1}
    words = [f"{key}={x}" for key, x in settings.items()] + ["env_kwargs.fault=once", "seeds=0..3"]
    command = ["sweep", "ppo", LEVER, *words, "--out", out := tmp_path / "a", "--workers", "2"]
    process = subprocess.Popen(
        [sys.executable, "-m", "canter", *command],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not any(out.glob("*/seed-2/checkpoints/*[1-9]*")):
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert b"--trust-code` goes on" in process.communicate()[1]
    assert (process.returncode, mark.exists()) == (130, True)
    assert len(list(out.glob("*/*/evaluation.json"))) < 4
    assert {own.state for own in resume_study(out, trust_code=True, **HERE)} == {"finished"}
    sweep(config=out / "study.yaml", out=tmp_path / "b", trust_code=True, **HERE)
    assert weights(out) == weights(tmp_path / "b") != {}
