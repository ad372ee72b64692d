import json
import re
import sys

import av
import numpy as np
import pytest
from PIL import Image
from toys import ROOT

from canter._runs.curves import read_curves
from canter.experiments._plots import band

TINY = ["total_frames=2", "num_envs=1", "frames_per_batch=2", "epochs=1", "eval_episodes=1"]
RUN = ROOT / "tests/fixtures/run-v1"


def write_run(folder, seed, rows, lr=0.1):
    folder.mkdir(parents=True)
    config = f"version: 1\nalgorithm: ppo\nenv: Any-v0\nseed: {seed}\nlr: {lr}\n"
    (folder / "config.yaml").write_text(config)
    (folder / "metrics.csv").write_text(f"frames,return,eval_return\n{rows}")


@pytest.mark.parametrize(
    ("env", "name", "size", "fps"),
    [
        ("CartPole-v1 env_kwargs.max_episode_steps=4", "film.gif", (400, 600), 50),
        ("native/Pendulum-v1 env_kwargs.max_episode_steps=4", "film.mp4", (500, 500), 30),
        pytest.param(
            *("LunarLander-v3 env_kwargs.max_episode_steps=4", "film.mp4", (400, 600), 50),
            marks=pytest.mark.skipif(sys.version_info >= (3, 14), reason="box2d has no build"),
        ),
        ("ALE/Pong-v5 env_kwargs.max_episode_steps=46", "film.mp4", (210, 160), 15),
    ],
)
def test_a_video_shows_the_first_episode(canter, monkeypatch, env, name, size, fps):
    monkeypatch.delenv("DISPLAY", raising=False)
    canter("train", "ppo", *env.split(), *TINY, "--out", "run")
    status, out, _ = canter(
        "eval", "run", "--episodes", 1 + ("ALE" not in env), "--json", "--video", name
    )
    assert status == 0
    with av.open(name) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        steps = round(container.duration / 1e6 * fps) - 1
    assert (steps, frames[0].shape[:2]) == (json.loads(out)["lengths"][0], size)
    assert (frames[0] != frames[-1]).any()


def test_an_env_that_cannot_draw_says_so(canter, tmp_path):
    canter("train", "ppo", f"{ROOT}/examples/my_env.py:MyEnv", *TINY, "--out", "run")
    status, _, err = canter("eval", "run", "--trust-code", "--video", "film.gif")
    assert (status, 'must take render_mode="rgb_array"' in err) == (2, True)
    assert [file.name for file in tmp_path.iterdir()] == ["run"]


def test_mujoco_without_opengl_says_what_to_install(canter, monkeypatch):
    canter("train", "ppo", "Hopper-v5", "env_kwargs.max_episode_steps=2", *TINY, "--out", "run")
    monkeypatch.setenv("MUJOCO_GL", "disable")
    status, _, err = canter("eval", "run", "--video", "film.mp4")
    assert (status, "libegl1" in err) == (2, True)


def test_a_transform_from_a_file_needs_trust(canter, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from canter.envs import Transform\n"
        "class Half(Transform):\n    def _apply_transform(self, x): return x / 2\n"
    )
    transforms = "transforms=[{name: mine.py:Half, in_keys: [observation]}]"
    assert canter("train", "ppo", "CartPole-v1", transforms, *TINY, "--out", "run")[0] == 0
    for command in (["eval", "run"], ["export", "run", "policy.pt2"]):
        status, _, err = canter(*command)
        assert (status, f"would import {tmp_path}/mine.py" in err) == (2, True)
    assert canter("eval", "run", "--trust-code")[0] == 0


def test_export_lists_the_arrays(canter):
    status, out, err = canter("export", RUN, "policy.pt2")
    assert (status, err) == (0, "")
    assert re.search(r"input +observation +float32 \[batch, 4\]\s+output +action +int64", out)


def test_seeds_are_found_and_banded(tmp_path):
    write_run(tmp_path / "a/seed-0", 0, "10,,\n20,0,\n40,4,\n50,")  # the last line is unfinished
    write_run(tmp_path / "a/seed-1", 1, "10,1,\n30,5,\n42,5,\n")
    write_run(tmp_path / "a/seed-2", 2, "")
    write_run(tmp_path / "b-0", 0, "10,1,7\n", lr=0.2)
    write_run(tmp_path / "b-1", 1, "10,2,8\n", lr=0.2)
    write_run(tmp_path / "repeat", 1, "10,2,8\n", lr=0.2)
    with pytest.warns(UserWarning, match="seed-2 is left out"):
        curves, metric = read_curves([tmp_path], "frames", None)
    assert {label: len(seeds) for label, seeds in curves.items()} == {"a": 2, "b": 2, "repeat": 1}
    x, y = band("a", curves["a"])
    assert (metric, x.tolist(), y.tolist()) == ("return", [20, 30, 40], [[0, 2, 4], [3, 5, 5]])
    write_run(tmp_path / "offline", 0, "10,,3\n", lr=0.3)
    assert read_curves([tmp_path / "offline", tmp_path / "b-0"], "frames", None)[1] == "eval_return"


def test_plot_draws_a_line_in_a_band(canter, tmp_path):
    for seed in range(3):
        write_run(tmp_path / f"_$\\no$/seed-{seed}", seed, f"0,{seed},\n10,{seed},\n")
    assert canter("plot", "_$\\no$") == (0, "wrote curves.png\n", "")
    image = np.asarray(Image.open("curves.png").convert("RGB")).astype(int)
    column = image[:, image.shape[1] // 2]
    banded = np.flatnonzero(column[:, 2] - column[:, 0] > 20)
    assert len(banded) > len(column) / 2
    assert column[round(banded.mean())].tolist() == [31, 119, 180]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plot nowhere", "there is no metrics.csv in"),
        ("plot run --metric retrun", 'no metric "retrun"; the nearest is "return"'),
        ("plot run --metric loss", 'no metric "loss"; it has frames, return, eval_return'),
        ("plot run --metric eval_return", 'no run has a value of "eval_return" yet'),
        ("plot run --out curves.docx", "ends in .png, .svg or .pdf"),
        ("plot run --out no/curves.png", "there is no folder no"),
        ("plot ragged", "rows of one length"),
        ("plot words", "holds what is no number"),
        ("export RUN policy.pt", "ends in .onnx or .pt2"),
        ("export RUN no/policy.onnx", "there is no folder no"),
        ("export nowhere policy.onnx", "no run folder"),
        ("eval RUN --video film.avi", "ends in .mp4 or .gif"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(canter, tmp_path, words, message):
    for name, rows in {"run": "1,2,\n", "ragged": "1,2\n", "words": "1,two,\n"}.items():
        write_run(tmp_path / name, 0, rows)
    status, out, err = canter(*(RUN if word == "RUN" else word for word in words.split()))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert len(list(tmp_path.iterdir())) == 3
