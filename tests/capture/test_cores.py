"""More cores change a run's speed, and nothing else."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from canter._capture.cpu import threads
from canter.trainers import PPOTrainer, SACTrainer, TD3Trainer, _setup

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")
OFF_POLICY = {"total_frames": 320, "warmup_frames": 256, "hidden": (96, 96)}


def with_regions(inputs, outputs):
    """Convolutions, which are compiled, and a pooling between them, which torch runs."""
    layers = [nn.Linear(inputs, 128), nn.Unflatten(-1, (8, 16)), nn.Conv1d(8, 32, 3), nn.ReLU()]
    layers += [nn.MaxPool1d(2), nn.Conv1d(32, 32, 3), nn.Flatten(), nn.Linear(160, outputs)]
    return nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("kind", "env", "settings"),
    [
        (PPOTrainer, "native/CartPole-v1", {"total_frames": 4096}),
        (SACTrainer, "Pendulum-v1", OFF_POLICY | {"replay": {"prioritized": True}}),
        (TD3Trainer, "Pendulum-v1", OFF_POLICY),
        (PPOTrainer, "CartPole-v1", {"total_frames": 2048, "network": with_regions}),
    ],
)
def test_the_weights_do_not_depend_on_the_cores(monkeypatch, kind, env, settings):
    used, run_script = set(), threads.run_script

    def counted(script, count, *rest):
        used.add(count)
        return run_script(script, count, *rest)

    monkeypatch.setattr(threads, "run_script", counted)
    monkeypatch.setattr(threads.Pace, "shares", lambda self, _: self.alone is not None)

    def weights(cores):
        monkeypatch.setattr(_setup, "allowed_cores", lambda config: cores)
        with kind(env, compile=True, progress=False, **settings) as trainer:
            trainer.train()
            return trainer.learner.state_dict()["loss"]

    alone = weights(1)
    assert used <= {1}  # a graph with regions runs without a script on one core
    for cores in (2, 4):
        torch.testing.assert_close(weights(cores), alone, atol=0, rtol=0)
    assert max(used) > 1


def test_threads_that_lose_to_one_rest_for_longer_and_longer(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(threads.time, "monotonic", lambda: now[0])

    def share_of_runs(seconds_together):
        """Of those that several threads take, when one thread needs 0.01 s for each."""
        counts = []
        for _ in range(3000):
            counts.append(count := 2 if pace.shares(1e7) else 1)
            now[0] += (seconds := 0.01 if count == 1 else seconds_together)
            pace.record(count, seconds, 1e7)
        return counts.count(2) / len(counts)

    pace = threads.Pace()
    assert share_of_runs(0.006) > 0.98
    assert share_of_runs(0.02) < 0.005
    assert share_of_runs(0.006) > 0.8
    assert not pace.shares(1e5)  # too little to wake a thread for


def test_the_default_command_is_captured_with_no_compiler_and_no_numba(tmp_path):
    script = """
import contextlib, sys
from canter._capture.cpu.executable import Executable
from canter.cli import main
graphs, make = [], Executable.__init__
Executable.__init__ = lambda self, *arguments: make(self, *arguments) or graphs.append(self)
with contextlib.suppress(SystemExit):
    main(["train", "ppo", "CartPole-v1", "total_frames=30000", "--out", "run"])
print(len(graphs) >= 3, [x for graph in graphs for x in graph.in_torch], "numba" in sys.modules)
"""
    missing = str(tmp_path / "missing")
    env = os.environ | {
        "PATH": missing,
        "CXX": missing,
        "CANTER_CACHE_DIR": str(tmp_path / "cache"),
    }
    options = {"env": env, "cwd": tmp_path, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", script], **options)
    assert done.stdout.splitlines()[-1] == "True [] False", done.stderr
    assert "eagerly" not in done.stderr
    assert "compile: true" in (tmp_path / "run/config.yaml").read_text()
    assert all(x.isfinite().all() for x in load_file(tmp_path / "run/policy.safetensors").values())
