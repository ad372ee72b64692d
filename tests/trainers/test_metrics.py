import csv
import sys

import pytest
import torch
from toys import Counting, counting

from canter import _clock
from canter._errors import UsageError
from canter.collectors import Collector
from canter.data import LazyTensorStorage, ReplayBuffer
from canter.trainers import PPOTrainer, Trainer, resume
from canter.trainers import _recorder as saved
from canter.trainers._progress import breakdown

TINY = {"num_envs": 1, "frames_per_batch": 8, "hidden": 4, "epochs": 1, "progress": False}


def test_rows_go_by_frames_and_include_evaluations_and_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "_ROWS", 4)
    seen = []
    with PPOTrainer(Counting, out=tmp_path, total_frames=130, eval_every=48, **TINY) as trainer:
        trainer.add_hook("batch", lambda t: seen.append((t.frames, t.metrics.get("frames"))))
        trainer.train()
    assert seen[:3] == [(8, None), (16, 8), (24, 16)]
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [(int(row["frames"]), row["eval_return"]) for row in rows] == [
        *[(40, ""), (48, "5"), (72, ""), (96, "5"), (104, ""), (136, "")]
    ]


def test_each_moment_counts_for_one_activity(monkeypatch):
    now = [0.0]

    def spend(seconds, result=None):
        now[0] += seconds
        return result

    class Slow(Counting):
        def step(self, action):
            return spend(1, super().step(action))

    @_clock.counted_as("evaluation", whole=True)
    def evaluate(trainer):
        counting().rollout(1, policy)

    def policy(td):
        return spend(10, td.set("action", torch.zeros(1)))

    def update(batch):
        buffer.extend(batch)
        spend(1000, buffer.sample(1))

    monkeypatch.setattr(_clock, "perf_counter", lambda: now[0])
    monkeypatch.setattr(_clock.CLOCK, "since", 0.0)
    monkeypatch.setattr(_clock.CLOCK, "totals", _clock.defaultdict(float))
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), transform=lambda rows: spend(100, rows))
    env = type(counting())(Slow())
    trainer = Trainer(Collector(env, policy, frames_per_batch=3, total_frames=6), update)
    trainer.add_hook("update", evaluate)
    trainer.train()
    expected = {"env": 6, "policy": 60, "replay": 200, "update": 2000, "evaluation": 20}
    assert trainer.timings == expected
    assert breakdown(expected) == (
        "time: env 6.0 s (0%), policy 60.0 s (3%), replay 200.0 s (9%), update 2000.0 s (87%), "
        "evaluation 20.0 s (1%)"
    )


def test_loggers_get_every_row_across_a_resume(tmp_path, monkeypatch, request):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    request.addfinalizer(lambda: sys.modules["wandb"].teardown())  # it keeps those settings
    out, runs = tmp_path / "run", []

    def train(trainer):
        trainer.add_hook("end", lambda t: runs.append(t._recorder.loggers[1].experiment))
        trainer.add_hook("end", lambda t: runs.append((runs[-1].id, runs.pop().summary["step"])))
        with trainer:
            trainer.train()

    train(PPOTrainer("CartPole-v1", out=out, total_frames=16, loggers="wandb,tensorboard", **TINY))
    train(resume(out, total_frames=24, progress=False))
    assert runs == [(runs[0][0], 16), (runs[0][0], 24)]
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss_critic")
    rows = list(csv.DictReader((out / "metrics.csv").read_text().splitlines()))
    assert [event.step for event in events] == [8, 16, 24]
    assert [e.value for e in events] == pytest.approx([float(row["loss_critic"]) for row in rows])
    with pytest.raises(UsageError, match="give one with out="):
        PPOTrainer("CartPole-v1", loggers="tensorboard", **TINY).train()


def crash(trainer, at):
    def hook(trainer):
        if trainer.frames == at:
            raise ZeroDivisionError

    trainer.add_hook("batch", hook)
    with trainer, pytest.raises(ZeroDivisionError):
        trainer.train()


def test_tensorboard_has_the_rows_of_the_file_after_any_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from torch.utils.tensorboard import SummaryWriter

    def written(tag):
        files = sorted(out.glob("tensorboard/events*"))
        events = (x for file in files for x in LegacyEventFileLoader(str(file)).Load())
        return sorted(
            (e.step, x.simple_value) for e in events for x in e.summary.value if x.tag == tag
        )

    out = tmp_path / "run"
    crash(PPOTrainer("CartPole-v1", out=out, total_frames=64, checkpoint_every=24, **TINY), at=32)
    crash(resume(out, loggers="tensorboard", progress=False), at=48)  # it had no logger before
    running = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.step for event in running.Scalars("lr")] == [8, 16, 24, 32, 40]
    crash(resume(out, progress=False), at=48)
    with SummaryWriter(str(out / "tensorboard")) as own:
        own.add_scalar("mine", 1.0, 1000)
    with resume(out, lr=0.5, progress=False) as trainer:
        trainer.train()
    rows = list(csv.DictReader((out / "metrics.csv").read_text().splitlines()))
    expected = [(int(row["frames"]), pytest.approx(float(row["lr"]))) for row in rows]
    assert [step for step, _ in expected] == list(range(8, 65, 8))
    assert written("lr") == expected
    assert [(event.step, event.value) for event in running.Reload().Scalars("lr")] == expected
    assert written("mine") == [(1000, 1.0)]


def test_wandb_gets_no_row_twice(tmp_path, monkeypatch, request):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    request.addfinalizer(wandb.teardown)
    log, steps, out = wandb.Run.log, [], tmp_path / "run"
    monkeypatch.setattr(wandb.Run, "log", lambda run, x: (steps.append(x["step"]), log(run, x)))
    crash(PPOTrainer("CartPole-v1", out=out, total_frames=48, checkpoint_every=16, **TINY), at=24)
    crash(resume(out, loggers="wandb", progress=False), at=32)
    assert steps == [8, 16, 24]
    with resume(out, progress=False) as trainer:
        trainer.train()
    assert steps == [8, 16, 24, 32, 40, 48]
