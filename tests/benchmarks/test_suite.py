"""The suite, its runner and its page. No test looks at a real time."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from itertools import count

import page
import peers
import pytest
import suite
import tables
import torch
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
        "| TD(0) 300x500 | 10.0 | 8.00 |  | 0.80x |  |",
        "",
        "`make bench-peers ROWS=returns` on a CPU, with torch 2; and on another, with torch 2. "
        "4 of its 7 rows have not been measured.",
    ]
    assert made["missed"].startswith("1 of the 2 ")
    assert made["missed"].endswith("| returns/GAE 1x512 | TorchRL | 11.0x | 12x |")
    assert made["lost"].endswith("--- |\n| returns/TD(0) 300x500 | TorchRL | 0.80x |")


TRAINING = {"canter, captured": 10, "Stable-Baselines3, 1 thread": 80, "SBX": 5}
TRAINING = {"training/DQN, CartPole-v1": entry(**TRAINING, **{"Stable-Baselines3, 2 threads": 40})}


def test_whole_training_shows_a_peer_on_its_better_number_of_threads():
    assert tables.tables(TRAINING)["training"].splitlines()[2:5] == [
        "| DQN, CartPole-v1 | canter, captured | 100,000 | 0 |  |  |",
        "|  | SBX | 200,000 | 0 | 0.50x |  |",
        "|  | Stable-Baselines3, 2 threads | 25,000 | 0 | 4.00x | 5x, **missed** |",
    ]


def test_the_page_shows_the_committed_results():
    text = (page.DOCS / "benchmarks.md").read_text(encoding="utf-8")
    assert page.filled(text, tables.load(tables.RESULTS)) == text, "run make bench-page"


def test_one_command_rewrites_the_tables_and_draws_the_chart(tmp_path):
    text = (page.DOCS / "benchmarks.md").read_text(encoding="utf-8")
    (tmp_path / "benchmarks.md").write_text(text, encoding="utf-8")
    results = TRAINING | {"returns/GAE 1x512": entry(canter=1, TorchRL=2)}
    (tmp_path / "results.json").write_text(json.dumps(results))
    page.main(["--results", str(tmp_path / "results.json"), "--docs", str(tmp_path)])
    new = (tmp_path / "benchmarks.md").read_text(encoding="utf-8")
    assert "|  | SBX | 200,000 |" in new
    assert page.BLOCK.sub("", new) == page.BLOCK.sub("", text)
    assert (tmp_path / "images/speed.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="differ in missed"):
        page.filled(text.replace("<!-- end -->", "", 1), results)
