import json
import os
import re
import signal
import subprocess
import sys

import pytest
import yaml
from toys import ROOT

from canter._runs import run_folder
from canter.trainers._trainer import Trainer

SMALL = ["total_frames=2.56e2", "num_envs=4", "frames_per_batch=128"]
ONE_BY_ONE = ["--workers", "1"]  # in this process, where patches apply


def test_train_then_eval(canter, tmp_path):
    settings = [
        *SMALL,
        "hidden=[8, 8]",
        "lr=3e-4",
        "env_kwargs.max_episode_steps=7",
        "compile=False",
    ]
    status, out, err = canter("train", "ppo", "CartPole-v1", *settings)
    (run,) = (tmp_path / "runs").iterdir()
    assert status == 0
    assert run.name in out
    assert all(word in err for word in ("return", "frames/s", "left"))
    names = {"config.yaml", "metrics.csv", "policy.safetensors", "best.safetensors", "checkpoints"}
    names.add("evaluation.json")
    assert {file.name for file in run.glob("[!.]*")} == names
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["hidden"], config["lr"], config["total_frames"]) == ([8, 8], 3e-4, 256)
    status, out, _ = canter("eval", run, "--episodes", 13, "--json")
    assert json.loads(out) == {"mean_return": 7, "returns": [7] * 13, "lengths": [7] * 13}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train pop CartPole-v1", 'unknown algorithm "pop"; the nearest is "ppo"'),
        ("train grop rows.jsonl", 'the nearest is "grpo"'),
        ("train ppo cartpole-v1", 'unknown env "cartpole-v1"; the nearest is "CartPole-v1"'),
        ("train ppo CartPole-v1 gama=0.9", 'unknown key "gama"; the nearest is "gamma"'),
        ("train CartPole-v1 ppo", 'unknown algorithm "CartPole-v1"; there are ppo, a2c'),
        ("train ppo CartPole-v1 learning_rate=1", "`canter config ALGO` lists the keys"),
        ("train ppo math:pi", '"pi" in math is a float: name a class or a function'),
        ("train ppo CartPole-v1 out=x", 'unknown key "out"'),
        (
            "train ppo CartPole-v1 gamma=1.5",
            "gamma cannot be 1.5: it must be less than or equal to 1",
        ),
        ("train ppo CartPole-v1 lr=nan", "lr cannot be"),
        ("train ppo CartPole-v1 lr=0,001", "lr cannot be '0,001'"),
        ("train ppo CartPole-v1 total_frames=1.5", "total_frames cannot be"),
        ("train ppo CartPole-v1 num_envs=1e9", "num_envs cannot be"),
        ("train ppo CartPole-v1 hidden=64,0", "hidden cannot be"),
        ("train ppo CartPole-v1 compile=maybe", "it must be 'auto', True or False"),
        ("train ppo CartPole-v1 device=abacus", "device cannot be 'abacus'"),
        ("train ppo CartPole-v1 minibatch_size=64 frames_per_batch=32", "cannot exceed"),
        ("train ppo CartPole-v1 env_kwargs.speed=1", "env_kwargs does not fit"),
        ("train ppo native/CartPole-v1 env_kwargs.foo=1", "unexpected keyword argument 'foo'"),
        ("train ppo CartPole-v1 env_kwargs.device=foo", "set the key device instead"),
        ("train ppo CartPole-v1 env_kwargs.max_episode_steps=0", "max_episode_steps"),
        ("train ppo CartPole-v1 env_kwargs.frame_skip=0", "frame_skip must be"),
        ("train ppo FrozenLake-v1 env_kwargs.map_name=5x5", "fit the env: KeyError: '5x5'"),
        pytest.param(
            "train ppo Hopper-v3",
            '"Hopper-v3" cannot be imported',
            marks=pytest.mark.filterwarnings("ignore:.*out of date"),
        ),
        ("train ppo nomod:Env-v0", 'there is no module "nomod"'),
        ("train ppo a:b:C-v0", "named as module:Env-v0"),
        (
            "train ppo CartPole-v1 transforms={name:\tObservationNorm,loc:\t[0,0],scale:\t1}",
            'ObservationNorm) do not fit an env that observes "observation" [4]',
        ),
        (
            "train ppo CartPole-v1 transforms={name:\tResize,w:\t8,in_keys:\tobservation}",
            'Resize) do not fit an env that observes "observation" [4]',
        ),
        ("train --config blank.yaml", "blank.yaml names no env"),
        ("resume nowhere env=5", "env cannot be 5"),
        ("train ppo CartPole-v1 seed=1 seed=2", '"seed" is given twice'),
        ("train ppo CartPole-v1 fast", "write it as key=value"),
        ("train ppo CartPole-v1 --otu x", "--out"),
        ("train ppo missing.py:Env", "there is no file"),
        ("train ppo mine.py", "name the env's class too"),
        ("train ppo mine.py:Brokn", 'the nearest is "Broken"'),
        ("train ppo mine.py:Wordy", '"observation" is a Text space'),
        ("train ppo mine.py:Broken --out nan", 'env 0 returned NaN in "observation" at step 3'),
        (
            "train ppo mine.py:Misshapen --out shape",
            "with shape [2], but its spec says [1] (in env 0)",
        ),
        ("train ppo CartPole-v1 --out mine.py/run", "Not a directory"),
        ("train ppo", "Missing argument"),
        ("train ppo CartPole-v1 seeds=[1,1]", "each once"),
        ("train ppo CartPole-v1 seeds=[1,2] seed=3", "not both"),
        ("train ppo CartPole-v1 env_kwargs.g=9,81", "with a point"),
        ("train ppo CartPole-v1 --config none.yaml", "there is no file none.yaml"),
        ("train ppo CartPole-v1 --config .", "Is a directory"),
        ("train ppo CartPole-v1 --config mine.py", "mine.py, line"),
        ("config", "Missing argument"),
        ("resume nowhere", "no run folder"),
        ("eval nowhere", "no run folder"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(canter, tmp_path, words, message):
    (tmp_path / "mine.py").write_text(
        "from gymnasium import spaces\nfrom toys import Faulty\n"
        "def Broken(): return Faulty('nan')\ndef Misshapen(): return Faulty('shape')\n"
        "def Wordy():\n    env = Broken()\n"
        "    env.observation_space = spaces.Text(5)\n    return env\n"
    )
    (tmp_path / "blank.yaml").write_text("algorithm: ppo\nenv:\n")
    status, out, err = canter(*(word.replace("\t", " ") for word in words.split(" ")))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "runs").exists()


def test_a_run_is_never_overwritten(canter, tmp_path):
    canter("train", "ppo", "CartPole-v1", *SMALL, "--out", "run")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    status, _, err = canter("train", "ppo", "CartPole-v1", *SMALL, "seed=1", "--out", "run")
    assert (status, "never overwritten" in err) == (2, True)
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*.*")}


def test_runs_that_start_in_the_same_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run_folder.time, "strftime", lambda form: "now")
    with (
        run_folder.fresh_folder("ppo", "X") as first,
        run_folder.fresh_folder("ppo", "X") as second,
    ):
        assert (first.name, second.name) == ("ppo-X-now", "ppo-X-now-2")


@pytest.mark.parametrize("seeds", ["seed=0", "seeds=[0,1]"])
def test_a_false_start_does_not_block_the_corrected_command(canter, tmp_path, seeds):
    words = [
        "train",
        "ppo",
        f"{ROOT}/tests/toys.py:Faulty",
        *SMALL,
        "epochs=1",
        "eval_episodes=1",
        seeds,
        *ONE_BY_ONE,
    ]
    for out in ([], ["--out", "run"]):
        with pytest.raises(ZeroDivisionError):
            canter(*words, "env_kwargs.fault=raise", *out)
    assert not (tmp_path / "runs").exists()
    assert canter(*words, "env_kwargs.fault=none", "--out", "run")[0] == 0


@pytest.mark.parametrize(
    ("env", "flag"), [("CartPole-v1", ""), (f"{ROOT}/examples/my_env.py:MyEnv", " --trust-code")]
)
def test_the_hint_after_ctrl_c_goes_on_with_every_seed(canter, monkeypatch, env, flag):
    def interrupt(self, before):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "_after_batch", interrupt)
    err = canter("train", "ppo", env, *SMALL, "seeds=[0,1]", "--out", "my runs", *ONE_BY_ONE)[2]
    assert f"`canter resume 'my runs'{flag}` goes on" in err


def test_a_seed_that_is_a_link_needs_trust(canter, tmp_path):
    (tmp_path / "theirs").mkdir(), (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").touch()
    (tmp_path / "theirs/seed-0").symlink_to("../mine")
    assert "seed-0 is a link" in canter("resume", "theirs")[2]


def test_a_runs_code_is_imported_only_when_trusted(canter, tmp_path):
    env = f"{ROOT}/examples/my_env.py"
    assert canter("train", "ppo", f"{env}:MyEnv", *SMALL, "--out", "run")[0] == 0
    assert canter("eval", "run", "--trust-code")[0] == 0
    config = tmp_path / "run/config.yaml"
    saved = yaml.safe_load(config.read_text())
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    for name in (f"{env}:MyEnv", "trap.py:Env", "trap:Env-v0"):
        config.write_text(yaml.safe_dump(saved | {"env": name}))
        for words in (["eval", "run"], ["resume", "run"], ["train", "--config", config]):
            status, _, err = canter(*words)
            assert status == 2
            assert f"would import {name.rpartition(':')[0]}" in err
    assert not (tmp_path / "sprung").exists()


def test_help_does_not_import_torch():
    commands = ["train", "resume", "config", "eval", "export", "plot"]
    script = f"""
import contextlib, sys, canter.cli
for command in [[], *zip({commands})]:
    with contextlib.suppress(SystemExit):
        canter.cli.main([*command, "--help"])
print("torch" in sys.modules)
"""
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert all(f"Usage: canter {command} " in out for command in commands)
    assert out.endswith("False\n")


def same_policy(a, b):
    return (a / "policy.safetensors").read_bytes() == (b / "policy.safetensors").read_bytes()


def test_a_printed_config_trains_and_the_saved_one_repeats_the_run(canter, tmp_path):
    status, text, _ = canter("config", "ppo", "Pendulum-v1", "hidden=8")
    printed = yaml.safe_load(text)
    assert (status, printed["epochs"], printed["compile"]) == (0, 10, "auto")
    assert "# The discount.\ngamma: " in text
    (tmp_path / "mine.yaml").write_text(text, "utf-16")
    words = [*SMALL, "minibatch_size=128", "eval_episodes=1"]
    status, _, err = canter("train", "--config", "mine.yaml", *words, "--out", "a")
    assert status == 0
    assert re.search(r"time: env .* s \(\d+%\), policy .*, update ", err)
    assert canter("train", "ppo", "--config", "a/config.yaml", "--out", "b")[0] == 0
    assert same_policy(tmp_path / "a", tmp_path / "b")


def test_seeds_are_runs_of_their_own_and_resume_together(canter, tmp_path, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    words = ["train", "ppo", "CartPole-v1", *SMALL, "hidden=8"]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "evaluate", interrupt)  # after the first seed
        assert canter(*words, "seeds=[10,2]", "--out", "all", *ONE_BY_ONE)[0] == 130
    assert [file.parent.name for file in tmp_path.glob("all/*/metrics.csv")] == ["seed-10"]
    status, out, _ = canter("resume", "all", *ONE_BY_ONE)
    assert (status, "over 2 seeds" in out) == (0, True)
    canter(*words, "seed=2", "--out", "one")
    assert same_policy(tmp_path / "all/seed-2", tmp_path / "one")
    assert not same_policy(tmp_path / "all/seed-10", tmp_path / "one")
    assert "choose one of its seeds" in canter("export", "all", "all.pt2")[2]
    both = json.loads(canter("eval", "all", "--json")[1])
    saved = json.loads((tmp_path / "one/evaluation.json").read_text())
    assert both["runs"]["seed-2"]["returns"] == saved["returns"]
    assert both["mean_return"] == sum(own["mean_return"] for own in both["runs"].values()) / 2
    assert (
        json.loads(canter("eval", "one", "--json", "--seed", "1")[1])["returns"] != saved["returns"]
    )
    canter("resume", "all", "total_frames=1024", *ONE_BY_ONE)
    assert json.loads((tmp_path / "all/seed-2/evaluation.json").read_text())["frames"] == 1024


STALLING = """
import os
from gymnasium.envs.classic_control import CartPoleEnv

class Env(CartPoleEnv):
    '''In the middle of the third batch it speaks, and waits for a line.'''
    steps = 0
    def step(self, action):
        Env.steps += 1
        if Env.steps == 300 and "STALL" in os.environ:
            print("stalled", flush=True)
            input()
        return super().step(action)
"""


@pytest.mark.processes
@pytest.mark.parametrize(
    ("number", "status", "frame"), [(signal.SIGKILL, -9, 256), (signal.SIGTERM, 143, 384)]
)
def test_a_process_that_is_ended_resumes_exactly(canter, tmp_path, number, status, frame):
    (tmp_path / "stalling.py").write_text(STALLING)
    words = ["train", "ppo", "stalling.py:Env", *SMALL[1:], "total_frames=640", "eval_episodes=1"]
    command = [sys.executable, "-m", "canter", *words, "checkpoint_every=256", "--out", "ended"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | {"STALL": "1"}, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "stalled\n"
            assert "written by another process" in canter("resume", "ended", "--trust-code")[2]
            process.send_signal(number)
            assert "Traceback" not in process.communicate("\n")[1]
        finally:
            process.kill()
    assert process.returncode == status
    assert f"from frame {frame}" in canter("resume", "ended", "--trust-code")[2]
    canter(*words, "--out", "alone")
    assert same_policy(tmp_path / "ended", tmp_path / "alone")
