"""The suite, its runner and its page. No test looks at a real time."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from itertools import count

import chart
import command
import numpy as np
import page
import peers
import pytest
import suite
import tables
import torch
import training
from suite import timing
from suite.rows import Group, Row
from toys import ROOT

CPU = torch.device("cpu")
CHEAP = [
    "envs/rollouts/CartPole-v1, StepCounter/canter",
    "envs/step_mdp_flags/nested, exclude_done/canter",
    "simulators/adapters/CartPole-v1",
    "simulators/native/eager policy",
    "returns/GAE, tensor gamma, 32x512/canter",
    "replay/bytes/each in a batch of 256",
    "buffers/iterate/tensor, without replacement/canter",
    "losses/eager/SAC/canter",
    "losses/update/DQN/canter, eager",
    "search/forest/get_tree/canter",
    "search/simulations/PUCT/canter, eager",
]


@pytest.mark.parametrize("pattern", CHEAP)
def test_a_row_runs(pattern):
    ((name, labels),) = suite.select([pattern]).items()
    group, row = suite.ROWS[name]
    sides = peers.measure(Group(group.name, group.unit, [], seconds=0), row, labels, CPU, rounds=1)
    assert [set(side) for side in sides.values()] == [{"seconds", "set_up"}] * len(labels)


def test_pytest_benchmark_runs_the_chosen_rows_without_the_peers(tmp_path):
    words = ["-c", ROOT / "benchmarks/pytest.ini", ROOT / "benchmarks", "-p", "no:cacheprovider"]
    words += ["--benchmark-max-time=0", "--benchmark-json=out.json", "--rows", "envs/step_mdp*"]
    words += ["--skip", "*/nested*"]
    command = [sys.executable, "-m", "pytest", *words]
    # In what looks like one of xdist's workers, pytest-benchmark would time nothing.
    env = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ran = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert [x["params"]["label"] for x in ran] == ["canter"] * 17


def test_rows_are_named_once_and_each_target_has_a_side():
    assert len(suite.ROWS) == sum(len(group.rows) for group in suite.GROUPS.values())
    for group, row in suite.ROWS.values():
        for key in "canter", *row.targets, *group.mean_targets:
            assert any(label.startswith(key) for label in row.sides), (row.name, key)


def test_a_call_on_a_gpu_waits_for_the_device(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "synchronize", events.append)
    for device in CPU, torch.device("cuda:1"):
        with timing.opened(lambda _: lambda: events.append("call"), device) as run:
            run()
    assert events == ["call", "call", torch.device("cuda:1")]


def test_set_up_is_told_from_steady_speed_and_a_failing_peer_is_recorded():
    now, closed = [0], []

    def ours(device):
        calls = count()

        def run():
            now[0] += 2 if next(calls) else 32

        yield run
        closed.append(True)

    row = Row("x", {"canter": ours, "TorchRL": lambda device: 1 / 0}, units=4)
    assert peers.measure(Group("g", "µs", []), row, row.sides, CPU, clock=lambda: now[0]) == {
        "canter": {"seconds": 0.5, "set_up": 30},
        "TorchRL": {"error": "ZeroDivisionError('division by zero')"},
    }
    assert closed


def entry(machine="a CPU", **microseconds):
    sides = {k: {"seconds": x / 1e6, "set_up": 0} for k, x in microseconds.items()}
    return {"sides": sides, "cpu_time": False, "machine": machine, "versions": "torch 2"}


def test_a_run_keeps_other_rows_and_the_earlier_result_of_one_that_fails(tmp_path, monkeypatch):
    path, names = tmp_path / "results.json", list(suite.select(["returns/GAE *"]))
    for name in names[:2]:
        peers.save(path, name, entry(canter=1))
    monkeypatch.setattr(timing, "settle", lambda: None)
    monkeypatch.setitem(suite.ROWS[names[1]][1].sides, "canter", lambda device: 1 / 0)
    monkeypatch.setitem(suite.ROWS[names[2]][1].sides, "canter", lambda device: list)
    chosen = {name: ["canter"] for name in names[1:]}
    assert not peers.run_rows(chosen, CPU, Namespace(results=path, rounds=1, cpu_time=False))
    results = tables.load(path)
    assert list(results) == names
    assert [x == entry(canter=1) for x in results.values()] == [True, True, False]


def test_a_file_that_is_not_results_is_refused_and_kept(tmp_path, capsys):
    (path := tmp_path / "notes.json").write_text('{"a": 1}')
    with pytest.raises(SystemExit):
        peers.main(["--results", str(path)])
    assert "does not hold benchmark results" in capsys.readouterr().err
    assert path.read_text() == '{"a": 1}'


def test_a_target_is_judged_against_the_peer_at_its_best():
    made = tables.tables(
        {
            "returns/GAE 1x512": entry(canter=10, TorchRL=900, **{"TorchRL, vectorised": 110}),
            "returns/GAE 32x512": entry("another", canter=10, TorchRL=300),
            "returns/TD(0) 300x500": entry(canter=10, TorchRL=8),
        }
    )
    assert made["returns"].splitlines()[2:] == [
        "| GAE 1x512 | 10.0 | 900 | 110 | 11.0x | 12x, **missed** |",
        "| GAE 32x512 | 10.0 | 300 |  | 30.0x | 25x, met |",
        "| TD(0) 300x500 | 10.0 | 8.00 |  | 0.80x | 1x, **missed** |",
        "",
        "`make bench-peers ROWS=returns` on a CPU, with torch 2; and on another, with torch 2. "
        "4 of its 7 rows have not been measured.",
    ]
    assert made["missed"].startswith("1 of the 3 ")
    assert made["missed"].splitlines()[4:] == [
        "| returns/GAE 1x512 | TorchRL | 11.0x | 12x |",
        "| returns/TD(0) 300x500 | TorchRL | 0.80x | 1x |",
    ]
    assert made["lost"].endswith("--- |\n| returns/TD(0) 300x500 | TorchRL | 0.80x |")


TRAINING = {"canter": 10, "Stable-Baselines3, 1 thread": 80, "SBX": 5}
TRAINING = {"training/DQN, CartPole-v1": entry(**TRAINING, **{"Stable-Baselines3, 2 threads": 40})}


def test_whole_training_shows_a_peer_on_its_better_number_of_threads():
    assert tables.tables(TRAINING)["training"].splitlines()[2:5] == [
        "| DQN, CartPole-v1 | canter | 100,000 | 0 |  |  |",
        "|  | SBX | 200,000 | 0 | 0.50x |  |",
        "|  | Stable-Baselines3, 2 threads | 25,000 | 0 | 4.00x | 12x, **missed** |",
    ]


def test_whole_training_is_judged_by_the_default_settings_alone():
    others = {"canter, one core": 1, "Stable-Baselines3": 20, "SBX": 5}
    results = {"training/DQN, CartPole-v1": entry(canter=10, **others)}
    made = tables.tables(results)
    assert made["missed"].endswith("| Stable-Baselines3 | 2.00x | 12x |")
    assert made["lost"].endswith("| SBX | 0.50x |")
    speeds = chart.speeds_of(results["training/DQN, CartPole-v1"]["sides"])
    assert speeds == pytest.approx({"canter": 1e5, "Stable-Baselines3": 5e4, "SBX": 2e5})
    unjudged = tables.tables({"training/DQN, CartPole-v1": entry(**others)})
    assert unjudged["missed"].startswith("0 of the 0 ")


def test_workloads_from_different_processors_each_name_theirs():
    results = TRAINING | {"training/PPO, CartPole-v1": entry("another", canter=1)}
    assert (
        "on another, with torch 2 (PPO, CartPole-v1); and on a CPU, with torch 2 (DQN, CartPole-v1)"
    ) in tables.tables(results)["training"]


@pytest.mark.parametrize("name", training.WORKLOADS)
def test_the_judged_contender_chooses_nothing_about_how_it_runs(name):
    side = training.WORKLOADS[name].contenders["canter"]
    assert not {"compile", "num_threads", "num_workers"} & {*side.args[-1], *side.keywords}


@pytest.mark.parametrize(
    ("name", "updates"), [("Small PPO, Pendulum-v1", 32), ("Small SAC, Pendulum-v1", 256)]
)
def test_a_call_makes_the_frames_and_updates_that_are_counted(name, updates):
    work = training.WORKLOADS[name]
    with timing.opened(work.contenders["canter, eager"], CPU) as run:
        trainer = run.__self__
        frames, before = trainer.frames, trainer.learner.updates
        run()
        assert (trainer.frames - frames, trainer.learner.updates - before) == (work.frames, updates)


def test_the_peer_gets_the_same_pong_frames():
    pytest.importorskip("ale_py")
    from canter.envs import GymEnv

    ours, theirs = GymEnv("ALE/Pong-v5", atari_preprocessing=True)._env, training.pong_env()
    np.testing.assert_equal(ours.reset(seed=0)[0]["pixels"], theirs.reset(seed=0)[0])
    for action in list(range(6)) * 5:
        np.testing.assert_equal(ours.step(action)[0]["pixels"], theirs.step(action)[0])


def test_a_missing_rltools_fails_its_row_and_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("RLTOOLS_VENV", str(tmp_path))
    group, row = suite.ROWS["training/Small SAC, Pendulum-v1"]
    with pytest.raises(ImportError, match="run make rltools"):
        peers.measure(group, row, ["RLtools, 1 thread"], CPU)


def test_a_slow_side_is_called_four_times():
    calls = []
    sides = {label: lambda device, x=label: lambda: calls.append(x) for label in ("slow", "quick")}
    row = Row("x", sides, slow=["slow"])
    peers.measure(Group("g", "µs", []), row, row.sides, CPU, clock=count().__next__)
    assert (calls.count("slow"), calls.count("quick")) == (4, 14)


def test_a_first_run_has_empty_caches_and_no_compiler():
    check = """
import os, shutil
caches = os.environ["CANTER_CACHE_DIR"], os.environ["NUMBA_CACHE_DIR"]
print(shutil.which("g++"), list(map(os.path.exists, caches)))
os.mkdir(os.environ["CANTER_CACHE_DIR"])
"""
    for _ in range(2):
        assert command.first_run([sys.executable, "-c", check])[1] == "None [False, False]\n"


def test_a_first_run_is_judged_beside_a_second_and_an_eager_one(monkeypatch, capsys):
    used = set()

    def run(words, folder):
        seconds = 16 if "compile=false" in words else 5 if folder in used else 10
        used.add(folder)
        return seconds, "mean return 500.0"

    monkeypatch.setattr(command, "run", run)
    command.main(["first", "--repeats", "2"])
    out = capsys.readouterr().out
    assert "| 1.60x | 1.5x, met |" in out
    assert "| 2.00x | at most 1.6x, **missed** |" in out


def test_the_pages_show_the_committed_results():
    texts = page.read()
    assert page.filled(texts, tables.load(tables.RESULTS)) == texts, "run make bench-page"


def test_one_command_rewrites_the_tables_and_draws_the_chart(tmp_path):
    text, details = page.read()
    for name, own in zip(page.PAGES, (text, details), strict=True):
        (tmp_path / name).write_text(own, encoding="utf-8")
    results = TRAINING | {"returns/GAE 1x512": entry(canter=1, TorchRL=2)}
    (tmp_path / "results.json").write_text(json.dumps(results))
    page.main(["--results", str(tmp_path / "results.json"), "--docs", str(tmp_path)])
    new, new_details = page.read(tmp_path)
    assert "| GAE 1x512 | 1.00 | 2.00 |" in new_details
    assert "|  | SBX | 200,000 |" in new
    assert page.BLOCK.sub("", new) == page.BLOCK.sub("", text)
    assert (tmp_path / "images/speed.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="differ in missed"):
        page.filled([text.replace("<!-- end -->", "", 1), details], results)
