"""Runs that hang in their own process."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import types

import gymnasium
import pytest

from canter.trainers import PPOTrainer, resume
from canter.trainers import _watchdog as watchdog

pytestmark = pytest.mark.processes

TINY = {"num_envs": 1, "frames_per_batch": 8, "hidden": 4, "epochs": 1, "total_frames": 24}
TINY |= {"checkpoint_every": 8, "eval_episodes": 1, "compile": False, "progress": False}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "PATIENCE", 0.5)
    monkeypatch.setattr(watchdog, "_LOOK_EVERY", 0.05)
    monkeypatch.setattr(watchdog, "GRACE", 600.0)  # the process is pytest's


def wait_for_ever():
    while True:
        with contextlib.suppress(Exception):
            threading.Event().wait()


HANG = types.SimpleNamespace(where="nowhere", signalled=False)  # outside the env's saved state


class Sticky(gymnasium.Wrapper):
    """Hangs in the method that `HANG.where` names."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=4))

    @staticmethod
    def at(place):
        if HANG.where == place:
            if HANG.signalled:
                os.kill(os.getpid(), signal.SIGTERM)
            wait_for_ever()

    def step(self, action):
        self.at("step")
        return super().step(action)

    def reset(self, **options):
        self.at("reset")
        return super().reset(**options)


def sticking(out, monkeypatch, where, **settings):
    """It hangs after its first checkpoint: in the second batch, or in an evaluation after it."""
    trainer = PPOTrainer(Sticky, out=out, **TINY | settings)
    if where == "hook":
        trainer.add_hook("update", lambda t: t.frames == 16 and Sticky.at(HANG.where))
    else:
        event, every = ("batch", 16) if "eval_every" in settings else ("update", 8)
        trainer.add_hook(event, lambda t: monkeypatch.setattr(HANG, "where", where), every=every)
    return trainer


@pytest.mark.parametrize(
    ("where", "settings"), [("step", {}), ("reset", {}), ("step", {"eval_every": 16}), ("hook", {})]
)
def test_sigterm_ends_a_run_that_hangs(tmp_path, monkeypatch, capfd, where, settings):
    trainer = sticking(tmp_path, monkeypatch, where, **settings)
    trainer.add_hook("start", lambda t: monkeypatch.setattr(HANG, "signalled", True))
    with trainer, pytest.raises(SystemExit, match="143"):
        trainer.train()
    assert "in wait_for_ever" in capfd.readouterr().err
    monkeypatch.setattr(HANG, "where", "nowhere")
    with resume(tmp_path, env=Sticky, progress=False) as resumed:
        assert (resumed.frames, resumed.train()["frames"]) == (8, 24)


def test_a_step_that_hangs_is_reported_after_the_timeout(monkeypatch, capfd):
    trainer = sticking(None, monkeypatch, "step", timeout=2)
    with trainer, pytest.raises(TimeoutError, match=r"did not return.*timeout=2"):
        trainer.train()
    assert 'self.at("step")' in capfd.readouterr().err


def test_a_slow_hook_is_reported_but_not_ended(capfd):
    def slow(trainer):
        while "in slow" not in capfd.readouterr().err:
            time.sleep(0.05)

    with PPOTrainer("CartPole-v1", timeout=2, **TINY) as trainer:
        trainer.add_hook("update", slow, every=24)
        assert trainer.train()["frames"] == 24


def test_a_batch_of_many_steps_may_outlast_the_patience_and_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "PATIENCE", 1.5)
    settings = TINY | {"frames_per_batch": 100, "total_frames": 200, "checkpoint_every": 0}
    trainer = PPOTrainer(Sticky, out=tmp_path, **settings)
    monkeypatch.setattr(Sticky, "at", lambda self, place: time.sleep(0.02))
    trainer.add_hook("start", lambda t: signal.raise_signal(signal.SIGTERM))
    with trainer, pytest.raises(SystemExit):
        trainer.train()
    assert trainer._recorder.checkpoints == [0, 100]


IN_C = """
import ctypes, os, signal, sys
from canter.trainers import PPOTrainer
from canter.trainers import _watchdog as watchdog

def deadlock(trainer):
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)  # it keeps the GIL
    libc.pthread_mutex_lock(mutex)
    print(flush=True)
    libc.pthread_mutex_lock(mutex)

watchdog.PATIENCE = watchdog.GRACE = 0.5
trainer = PPOTrainer("CartPole-v1", out=sys.argv[1], **eval(sys.argv[2]))
trainer.add_hook("batch", deadlock, every=16)
trainer.train()
"""


def test_sigterm_ends_a_run_that_hangs_in_c_with_the_gil(tmp_path):
    command = [sys.executable, "-c", IN_C, tmp_path, repr(TINY)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, process_group=0, **pipes) as process:
        try:
            process.stdout.readline()
            os.killpg(process.pid, signal.SIGTERM)
            _, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "in deadlock" in errors
    with resume(tmp_path) as resumed:
        assert resumed.frames == 8
