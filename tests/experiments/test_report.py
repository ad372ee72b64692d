import csv
import html
import json

import markdown
import pytest
import yaml
from PIL import Image

from canter._errors import UsageError
from canter.experiments import report


def write(folder, scores, env="A-v0", evaluated=True, **keys):
    """A run for each score. None is one that is half done, and a text one that failed."""
    for seed, score in enumerate(scores):
        (run := folder / f"seed-{seed}").mkdir(parents=True)
        config = {"version": 2, "algorithm": "ppo", "env": env, "total_frames": 100, "seed": seed}
        (run / "config.yaml").write_text(yaml.dump(config | keys))
        is_done = isinstance(score, int | float)
        rows = ["50,1,7", *([f"95,2,{score - 1}", f"100,4,{score - 3}"] if is_done else [])]
        (run / "metrics.csv").write_text("\n".join(["frames,seconds,return", *rows, ""]))
        if isinstance(score, str):
            failure = {"version": 1, "cause": "diverged", "message": score}
            (run / "failure.json").write_text(json.dumps(failure))
        elif is_done and evaluated:
            final = {"frames": 100, "mean_return": score, "returns": [score], "lengths": [1]}
            (run / "evaluation.json").write_text(json.dumps({"version": 1, **final}))


def rows_of(found, title):
    return next(own.rows for own in found._comparison.tables if own.title == title)


def test_settings_are_named_by_the_keys_that_differ_and_ranked(tmp_path):
    write(tmp_path / "a", [1, 2, 3, 4, 1000], lr=0.1, num_threads=1)
    write(tmp_path / "b", [11, 12, 13, 14, 15], lr=0.2, num_threads=2)
    write(tmp_path / "c", [21, 22, 23, 24, 25], algorithm="sac", lr=0.1)
    found = report([tmp_path, tmp_path / "a"])
    assert {k: x.value for (_, k), x in found.estimates.items()} == pytest.approx(
        {"ppo lr=0.1": 3, "ppo lr=0.2": 13, "sac": 23}
    )
    verdicts = [
        (a, b, chance.value, word) for _, a, b, chance, word in rows_of(found, "Which beats which")
    ]
    assert verdicts == [
        ("sac", "ppo lr=0.2", 1, "better"),
        ("sac", "ppo lr=0.1", 0.8, "not clear"),
        ("ppo lr=0.2", "ppo lr=0.1", 0.8, "not clear"),
    ]
    assert rows_of(found, "Keys that differ") == [
        ("A-v0", "lr", "0.1 (ppo lr=0.1, sac); 0.2 (ppo lr=0.2)")
    ]
    assert not any("Too few" in note for note in found.notes)


def test_three_seeds_decide_nothing_and_a_repeated_seed_is_no_more_evidence(tmp_path):
    write(tmp_path / "a", [1, 2, 3], lr=0.1)
    write(tmp_path / "b", [7, 8, 9], lr=0.2)
    write(tmp_path / "again", [7, 8, 9], lr=0.2)
    found = report(tmp_path)
    assert [len(own) for own in found.scores["A-v0"].values()] == [3, 3, 3]
    assert {row[-1] for row in rows_of(found, "Which beats which")} == {"too few seeds"}
    assert any(note.startswith("Too few seeds") for note in found.notes)


def test_a_failed_run_counts_as_the_worst_and_an_unfinished_one_is_told(tmp_path):
    write(tmp_path / "a", [10, 20, "a NaN", None], lr=0.1)
    write(tmp_path / "b", [4, 5], lr=0.2)
    found = report(tmp_path, out=tmp_path / "scores.csv")
    assert found.scores["A-v0"]["ppo lr=0.1"] == [10, 20, 4]
    first = next(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [first[key] for key in ("runs", "failed", "unfinished", "median")] == [
        "4",
        "1",
        "1",
        "10.0",
    ]
    assert rows_of(found, "Failed runs") == [(str(tmp_path / "a/seed-2"), "diverged", "a NaN")]
    assert sum("runs" in note and ": 1." in note for note in found.notes) == 2


def test_what_is_not_finite_has_diverged_and_stops_no_report(tmp_path):
    write(tmp_path / "a", [5, "a NaN", float("nan")])
    (tmp_path / "a/seed-1/metrics.csv").write_text("frames,return\n50,nan\n")
    write(tmp_path / "b", ["a NaN"], env="B-v0")
    found = report(tmp_path, out=tmp_path / "all.png")
    assert found.scores == {"A-v0": {"ppo": [5, 5, 5]}, "B-v0": {"ppo": []}}
    assert any(note.startswith("Not compared across envs") for note in found.notes)


def test_a_run_alone_joins_the_seeds_of_a_study(tmp_path):
    write(tmp_path / "a", [1, 2])
    (tmp_path / "a/group.json").write_text('{"version": 1, "label": "mine", "env": "A-v0"}')
    (tmp_path / "a/seed-1").rename(tmp_path / "b")
    assert report(tmp_path).scores == {"A-v0": {"mine": [1, 2]}}


def test_evaluations_and_training_returns_are_never_mixed(tmp_path):
    write(tmp_path / "a", [10], lr=0.1)
    write(tmp_path / "b", [20], lr=0.2, evaluated=False)
    found = report(tmp_path, against="seconds")
    assert found.scores["A-v0"] == {"ppo lr=0.2": [18], "ppo lr=0.1": [8]}
    assert '"return" over its last tenth' in found.notes[0]
    assert report(tmp_path / "a", metric="seconds").scores["A-v0"] == {"ppo": [3]}


def test_envs_count_alike_whatever_their_scale_and_arguments_make_another(tmp_path):
    for name, g, scale in (("low", 1, 1), ("high", 2, 1000)):
        write(tmp_path / name / "a", [0, scale, 2 * scale], env_kwargs={"g": g})
        write(
            tmp_path / name / "b",
            [2 * scale, 3 * scale, 4 * scale],
            algorithm="sac",
            env_kwargs={"g": g},
        )
    found = report(tmp_path, out=tmp_path / "all.png")
    assert sorted(found.scores) == ["A-v0 g=1", "A-v0 g=2"]
    assert [(k, x.value) for k, x in rows_of(found, "Across envs")] == [
        ("sac", pytest.approx(0.75)),
        ("ppo", pytest.approx(0.25)),
    ]
    assert Image.open(tmp_path / "all.png").size == (1250, 1200)


def test_names_stay_text_in_every_form(tmp_path, capsys):
    name = r"=<b>a|b_$\x$[red]*&%#"
    write(tmp_path / "a", [1, 2], env=name)
    files = [tmp_path / f"out.{form}" for form in ("html", "md", "tex", "csv", "pdf")]
    report(tmp_path / "a", out=files).show()
    page, text, latex, table = (file.read_text() for file in files[:4])
    assert name in capsys.readouterr().out
    assert f"<td>{html.escape(name)}</td>" in page
    assert "http" not in page
    rendered = markdown.markdown(text.replace("\\$", "$"), extensions=["tables"])
    assert f"<td>{html.escape(name)}</td>" in rendered
    assert (
        r"=\textless{}b\textgreater{}a\textbar{}b\_\$\textbackslash{}x\${[}red]{*}\&\%\#" in latex
    )
    assert table.splitlines()[1].startswith(f"'{name},ppo,2,0,0,1.5,1.0,2.0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": ["a.md", "b.docx"]}, "ends in one of"),
        ({"out": "no/a.md"}, "there is no folder"),
        ({"metric": "retrun", "out": "a.md"}, 'the nearest is "return"'),
        ({"folders": "nowhere"}, "there is no run in"),
    ],
)
def test_a_mistake_writes_nothing(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a", [1])
    with pytest.raises(UsageError, match=message):
        report(**{"folders": "a"} | options)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
