import io
import json

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from tensordict import TensorDict

from canter.envs import GymEnv, SerialEnv
from canter.record import CSVLogger, TensorboardLogger, VideoRecorder, WandbLogger, _timing, timeit
from canter.record.loggers import Logger

GREYS = torch.tensor([0, 120, 240], dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 3, 15, 21)


def greys_of(file):
    """The first pixel of each frame, and the frames' size."""
    with av.open(file) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return [int(frame[0, 0, 0]) for frame in frames], frames[0].shape[:2]


def test_csv_files(tmp_path):
    logger = CSVLogger("trial", tmp_path)
    logger.log_scalar("loss/actor", torch.tensor([1.5], requires_grad=True))
    logger.log_scalar("loss/actor", np.float32(2))
    logged = logger.log_metrics(TensorDict(loss={"actor": torch.tensor(3.0)}), step=10)
    assert logged == {"loss/actor": 3}
    logger.log_hparams({"lr": 0.1, "env": "é"})
    assert (tmp_path / "trial/scalars/loss/actor.csv").read_text() == "0,1.5\n1,2.0\n10,3.0\n"
    assert (tmp_path / "trial/texts/hparams0.txt").read_text("utf-8") == "env: é\nlr: 0.1"


@pytest.mark.parametrize(("kind", "size"), [("mp4", (16, 22)), ("gif", (15, 21))])
@pytest.mark.parametrize("video", [GREYS, GREYS[None, :, :1] / 255])
def test_videos_hold_their_frames(tmp_path, kind, size, video):
    CSVLogger("trial", tmp_path, kind).log_video("clip", video, step=7)
    greys, found = greys_of(tmp_path / f"trial/videos/clip_7.{kind}")
    assert (greys, found) == (pytest.approx([0, 120, 240], abs=3), size)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda log: log.log_scalar("../out", 1), "cannot name a file"),
        (lambda log: log.log_scalar("x", "=1+1"), "must be a number"),
        (lambda log: log.log_metrics({"x": 1, "y": "two"}), "must be a number"),
        (lambda log: log.log_scalar("y", torch.ones(2)), r'"y" has shape \[2\]'),
        (lambda log: log.log_video("v", GREYS.movedim(1, -1)), r"is \[3, 15, 21, 3\]"),
        (lambda log: log.log_video("v", GREYS.float()), "goes from 0 to 240"),
        (lambda log: log.log_video("v", GREYS, fsp=3), "fsp"),
        (lambda log: CSVLogger("trial", log.log_dir, "pt"), '"mp4" or "gif"'),
    ],
)
def test_bad_input_writes_nothing(tmp_path, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(CSVLogger("trial", tmp_path))
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def test_tensorboard_reads_what_was_logged(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with TensorboardLogger("trial", tmp_path) as logger:
        logger.log_metrics({"loss": {"actor": 0.5}}, step=3)
        logger.log_video("clip", GREYS, step=4)
        logger.log_histogram("ages", [1, 2, 2], step=5)
        logger.log_hparams({"env": {"name": "<b>"}})
    events = EventAccumulator(str(tmp_path / "trial")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss/actor")] == [(3, 0.5)]
    assert events.Histograms("ages")[0].histogram_value.sum == 5
    gif = Image.open(io.BytesIO(events.Images("clip")[0].encoded_image_string))
    assert [f.convert("L").getpixel((0, 0)) for f in ImageSequence.Iterator(gif)] == [0, 120, 240]
    (text,) = events.Tensors("hparams/text_summary")[0].tensor_proto.string_val
    assert b"env.name: &lt;b&gt;" in text


def test_wandb_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        with WandbLogger("trial", offline=True, save_dir=tmp_path, project="tests") as logger:
            logger.log_hparams({"lr": 0.1})
            logger.log_metrics({"loss": 0.5, "eval/return": 9}, step=200)
            logger.log_scalar("eval/return", 7, step=100)
            logger.log_video("clip", GREYS, step=1)
            logger.log_histogram("ages", torch.arange(4))
            assert (logger.experiment.name, logger.experiment.config["lr"]) == ("trial", 0.1)
    finally:
        wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    data, at, rows = file.read_bytes(), 7, []  # a header, then LevelDB records with 7 bytes each
    while at < len(data):
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        items, at = Record.FromString(data[at + 7 : end]).history.item, end
        rows.append({x.key or "/".join(x.nested_key): json.loads(x.value_json) for x in items})
    found = [(row["eval/step"], row["eval/return"]) for row in rows if "eval/return" in row]
    assert found == [(200, 9), (100, 7)]
    (video,) = tmp_path.glob("wandb/offline-run-*/files/media/videos/*.mp4")
    assert len(greys_of(video)[0]) == 3


class Keeper(Logger):
    def log_video(self, name, video, step=None, fps=None):
        self.last = name, video, step, fps


def test_the_recorder_films_a_batch_and_leaves_the_data_alone():
    recorder = VideoRecorder(logger := Keeper("trial"), "swing", skip=2, center_crop=100, fps=5)
    env = SerialEnv(2, lambda: GymEnv("Pendulum-v1", from_pixels=True))
    pixels = env.append_transform(recorder).rollout(4)["next", "pixels"]
    recorder.dump("late")
    name, video, step, fps = logger.last
    assert (name, step, fps, recorder.obs) == ("swing_late", 0, 5, [])
    shown = pixels[:, ::2, 200:300, 200:300].movedim(-1, -3)
    assert torch.equal(video[0], torch.cat(list(shown), -1))
    with pytest.raises(ValueError, match="from_pixels=True"):
        GymEnv("Pendulum-v1").append_transform(VideoRecorder(logger, "none")).reset()


def test_timeit_adds_up(monkeypatch, capsys):
    monkeypatch.setattr(_timing, "perf_counter", iter(range(100)).__next__)
    monkeypatch.setattr(timeit, "_totals", {})

    @timeit("down")
    def down(n):
        return n and down(n - 1)

    down(1)  # from 0 to 3, around a call from 1 to 2
    with pytest.raises(KeyError), timeit("fails"):
        raise KeyError
    assert timeit.todict(prefix="time") == {"time/down": 2, "time/fails": 1}
    assert timeit.todict(percall=False)["down"] == 4
    assert timeit.print() + "\n" == capsys.readouterr().out
    timeit.erase()
    assert not timeit.todict()
