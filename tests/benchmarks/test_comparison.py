"""The comparison of two commits. Times are made up, or not looked at."""

import random
import subprocess

import compare
import pytest
from common import text
from report import Comparison, report


def steady(*slowdowns, seconds=1e-3):
    """A pair of processes for each factor by which the head is slower."""
    return Comparison([[(seconds, seconds * factor)] * 8 for factor in slowdowns])


@pytest.mark.parametrize(
    ("factors", "change", "verdict"),
    [
        ([1.0] * 5, 0, None),
        ([1.25] * 5, -0.2, "worsened"),
        ([0.5] * 5, 1, "improved"),
        ([1.04] * 5, -0.0385, None),  # beyond its noise, but small
        ([1, 1, 1, 1, 2], -0.1294, None),  # large, but due to one process
    ],
)
def test_a_change_is_flagged_if_it_is_large_and_beyond_its_noise(factors, change, verdict):
    row = steady(*factors)
    assert (row.change, row.verdict) == (pytest.approx(change, abs=1e-4), verdict)


def test_noise_is_four_standard_errors_between_pairs():
    assert steady(1, 1.1).noise == pytest.approx(4 * 0.09531 / 2, rel=1e-4)


def test_a_pause_in_every_pair_moves_the_mean_but_not_the_verdict():
    row = Comparison([[(1, 1)] * 7 + [(1, 7.4)]] * 5)
    assert (row.change, row.verdict) == (0, None)
    assert "| `x` | 7.40 s | 1.80 s | 1.00 | 1.00 | +0.0% ± 0.0% |" in report({"x": row}, *"abc")


class Machine:
    """It changes speed up to twofold and pauses, and each process has a bias in each row."""

    def __init__(self, slower):
        self.random, self.slower, self.speed, self.asked = random.Random(0), slower, 1, []

    def start(self, name):
        machine, draw = self, self.random

        class Worker:
            def ask(self, side=None):
                if side:
                    slower = name == "head" and side in machine.slower
                    self.cost = draw.lognormvariate(0, 0.03) * (1.2 if slower else 1)
                machine.asked.append((name, side))
                machine.speed = draw.uniform(1, 2) if draw.random() < 0.1 else machine.speed
                pause = 10 if draw.random() < 0.03 else 1
                return self.cost * machine.speed * pause * draw.lognormvariate(0, 0.03)

            def close(self):
                pass

        return Worker()


SIDES = [(f"row {n}", "canter") for n in range(200)]


@pytest.mark.parametrize("slower", [[], SIDES[::10]])
def test_on_a_noisy_machine_just_the_slower_rows_are_flagged(slower):
    rows = compare.compare(SIDES, 5, Machine(slower).start)
    flagged = {name: row.verdict for name, row in rows.items() if row.verdict}
    assert flagged == {name: "worsened" for name, _ in slower}
    assert all(len(rows[name].pairs) == 10 for name in flagged)
    assert sum(len(row.pairs) == 5 for row in rows.values()) > 150


def test_the_sides_take_turns_and_neither_always_goes_first():
    compare.compare(SIDES[:1], 2, (machine := Machine([])).start)
    turns = [name[0] for name, side in machine.asked if not side]
    assert "".join(turns[:32]) == "bhhb" * 4 + "hbbh" * 4


def test_the_report_has_the_totals_and_then_the_flagged_rows_first():
    rows = {"same": steady(1, 1), "faster": steady(0.5, 0.5), "slower": steady(1.25, 1.25)}
    rows["new"] = Comparison(errors={"base": "KeyError('x')"})
    assert report(rows, "abc", "def", "a CPU").split("\n\n")[:3] == [
        "## Benchmarks of `def` against `abc`",
        "**Improved: 1. Worsened: 1.** Compared: 3. Not compared: 1.",
        "| Name | Max | Mean | Ops | Ops on the base | Change |\n"
        "| --- | --- | --- | --- | --- | --- |\n"
        "| `slower` | 1.25 ms | 1.25 ms | 800 | 1,000 | **-20.0% ± 0.0%, worsened** |\n"
        "| `faster` | 500.00 µs | 500.00 µs | 2,000 | 1,000 | **+100.0% ± 0.0%, improved** |\n"
        "| `same` | 1.00 ms | 1.00 ms | 1,000 | 1,000 | +0.0% ± 0.0% |",
    ]
    assert report(rows, *"abc").endswith("| `new` | base | `KeyError('x')` |\n")


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("<b>@me</b> [a](b) *c*", "`<b>@me</b> [a](b) *c*`"),
        ("a | b\n\n# c", r"`a \| b # c`"),
        ("`a`` <b>", "``` `a`` <b> ```"),
    ],
)
def test_names_and_errors_stay_text(name, cell):
    rows = {name: steady(1, 1), "x": Comparison(errors={"head": name})}
    assert text(name) == cell
    assert report(rows, *"abc").count(f"| {cell} |") == 2


@pytest.fixture
def repository(tmp_path):
    """Two commits of a canter that has only `step_mdp`, which says which of them it is."""

    def git(*words):
        settings = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", *settings, *words], cwd=tmp_path, check=True, capture_output=True)

    (package := tmp_path / "src/canter").mkdir(parents=True)
    (package / "__init__.py").touch()
    git("init")
    for body in "print('noise'); raise KeyError('the first')", "import os; os._exit(7)":
        (package / "envs.py").write_text(f"def step_mdp(step): {body}")
        git("add", ".")
        git("commit", "-m", "A commit")
    return tmp_path


def test_each_side_runs_its_own_commit_and_failures_are_reported(repository):
    out = repository / "report.md"
    words = ["HEAD~", "--rows", "envs/step_mdp", "--repository", repository, "--out", out]
    assert compare.main([str(word) for word in words]) == 1
    assert out.read_text(encoding="utf-8").splitlines()[-2:] == [
        "| `envs/step_mdp/step_mdp` | base | `KeyError('the first')` |",
        "| `envs/step_mdp/step_mdp` | head | `the process ended with status 7` |",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nothing"], "git cannot rev-parse 'nothing"),
        (["HEAD", "--rows", "nothing"], "no row matches 'nothing'"),
        (["HEAD", "--rows", "memory"], "none of these rows times canter"),
        (["HEAD", "--pairs", "1"], "at least 2 pairs"),
        (["HEAD", "--device", "gpu"], "the device is cpu, cuda or cuda:N"),
        (["HEAD", "--device", "cuda:99"], "no device cuda:99"),
    ],
)
def test_bad_arguments_are_named(repository, capsys, words, message):
    with pytest.raises(SystemExit):
        compare.main([*words, "--repository", str(repository)])
    assert message in capsys.readouterr().err
