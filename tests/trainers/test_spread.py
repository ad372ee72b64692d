"""Envs that move to idle cores give the data and the state of a `SerialEnv`."""

import os
import random
import signal
import threading
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

from canter._sources.env_source import EnvSource
from canter._storage.generators import seed_all
from canter.algorithms._configs import allowed_cores
from canter.envs import SerialEnv
from canter.envs._spread import env as spread
from canter.envs._spread.copies import NotTransferableError
from canter.envs._spread.transfer import ByValue
from canter.envs._stream import Stream
from canter.trainers import PPOConfig, PPOTrainer

SETTINGS = {"gain": 1.0}


class Drift(gymnasium.Env):
    """It remembers earlier episodes, so playing the present one again would not restore it."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    total = 0

    def __init__(self, quirk=None, file=None):
        self.quirk, self.file, self.episodes, self.steps = quirk, file, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.x = self.episodes + 1, self.np_random.normal()
        return np.array([self.x, self.episodes], np.float32), {}

    def step(self, action):
        self.steps += 1
        self.x += SETTINGS["gain"] * float(action[0])
        if self.steps > 45 and self.quirk is not None:
            self.x += getattr(self, self.quirk)()
        ended = self.np_random.random() < 0.2
        return np.array([self.x, self.episodes], np.float32), self.x, ended, False, {}

    def numpy(self):
        return np.random.rand()

    def python(self):
        return random.random()

    def torch(self):
        return torch.rand(()).item()

    def counter(self):
        Drift.total += 1
        return Drift.total

    def write(self):
        with open(self.file, "a") as file:
            file.write("x")
        return os.path.getsize(self.file)


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setattr(spread, "_WINDOW", np.inf)
    monkeypatch.setattr(Drift, "total", 0)
    monkeypatch.setitem(SETTINGS, "gain", 1.0)


def lend(env):
    if env._helpers is None:
        env._start(1)
        env._helpers.pool.results(env._helpers.pool.starts)
    env._lend()


def history(source, cores, events, check=None):
    """Four batches and the state after each. `events` come between them."""
    seed_all(0)
    np.random.bit_generator.randbits = random.Random(0).getrandbits  # for before the first seed
    Drift.total, SETTINGS["gain"] = 0, 1.0
    with source.batch(3, "cpu", cores=cores, frames=10**6) as env:
        assert type(env) is (SerialEnv if cores == 1 else spread.SpreadEnv)
        env.set_seed(1)
        stream, out = Stream(env), []
        stream.restart()
        for event in (*events, None):
            out.append((stream.run(20, None), env.state_dict()))
            if event is not None:
                event(env)
        if check is not None:
            check(env)
    return out


def assert_same(one, other):
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        one, other = list(one.values()), [other[key] for key in one]
    if isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    else:
        assert torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other


def is_lent(env):
    assert env._is_lent


def recall(env):
    is_lent(env)
    env._recall()


def snapshot(env):
    env._helpers.take_snapshot()


def kill(env):
    is_lent(env)
    os.kill(env._helpers.pool.workers[0].process.pid, signal.SIGKILL)


def stays(env):
    assert env._helpers is env._transfer is None


def wrapped():
    """Both wrappers hold a closure, and the outer one's leads to the env."""
    env = gymnasium.wrappers.FlattenObservation(inner := Drift())
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward + inner.episodes)


@pytest.mark.parametrize("env", ["Pendulum-v1", wrapped], ids=["replay", "value"])
def test_envs_move_back_and_forth_and_outlive_their_worker(env):
    source = EnvSource(env, {"max_episode_steps": 13} if isinstance(env, str) else {})
    events = [lend, recall, lend, snapshot, kill]
    assert_same(history(source, 2, events, stays), history(source, 1, [None] * 5))


@pytest.mark.parametrize("quirk", ["numpy", "counter", "write"])
def test_a_late_use_of_shared_state_brings_the_envs_back(quirk, tmp_path):
    spread_out, serial = (EnvSource(Drift, {"quirk": quirk, "file": tmp_path / n}) for n in "ab")
    assert_same(history(spread_out, 2, [lend, is_lent], stays), history(serial, 1, [None] * 2))


def test_a_setting_that_the_script_changes_reaches_every_env():
    def change(env):
        assert getattr(env, "_is_lent", True)
        SETTINGS["gain"] = 3.0

    source = EnvSource(Drift, {})
    assert_same(history(source, 2, [lend, change], stays), history(source, 1, [None, change]))


@pytest.mark.parametrize("quirk", ["numpy", "python", "torch", "counter"])
def test_a_worker_notices_shared_state(quirk):
    envs = [EnvSource(Drift, {}).one() for _ in range(2)]
    transfer = ByValue(Drift, envs[0])
    transfer.prepare(envs)
    transfer.arrive(1)
    assert transfer.is_unchanged()
    getattr(Drift(), quirk)()
    assert not transfer.is_unchanged()


class Forgetful:
    def __getstate__(self):
        return {}


@pytest.mark.parametrize(
    "part",
    [lambda: [x := np.zeros(4), x[:2]], lambda: {1, 2}, Forgetful, threading.Lock],
    ids=["view", "set", "getstate", "lock"],
)
def test_an_env_without_an_exact_copy_is_not_moved(part):
    envs = [EnvSource(Drift, {}).one() for _ in range(2)]
    for env in envs:
        env.unwrapped.part = part()
    with pytest.raises((NotTransferableError, TypeError)):
        ByValue(Drift, envs[0]).prepare(envs)


def test_envs_that_the_script_holds_stay():
    made = []

    def make():
        made.append(Drift())
        return made[-1]

    stays(EnvSource(make, {}).batch(2, "cpu", cores=2, frames=10**6))
    env = EnvSource(Drift, {}).batch(2, "cpu", cores=2, frames=10**6)
    assert env.steps == [0, 0]
    assert env._transfer is not None
    assert len(env.unwrapped) == 2
    stays(env)


@pytest.mark.parametrize(
    ("step", "frames", "idle", "workers"),
    [
        (8e-3, 10**5, 1, 1),
        (8e-3, 10**6, 15, 7),
        (8e-3, 10**5, 0, 0),
        (8e-3, 4000, 1, 0),
        (5e-5, 10**9, 1, 0),
    ],
)
def test_workers_start_only_where_they_pay(step, frames, idle, workers):
    env = EnvSource("CartPole-v1", {}).batch(8, "cpu", cores=16, frames=frames)
    assert env._workers_that_pay(step, idle) == workers


@pytest.mark.parametrize(
    ("step", "busy", "recalled"),
    [(0.55, 0, False), (0.9, 0, False), (1.1, 0, True), (0.55, 1, False), (0.9, 1, True)],
)
def test_envs_come_back_while_workers_do_not_pay(step, busy, recalled, monkeypatch):
    env, recalls = EnvSource("CartPole-v1", {}).batch(2, "cpu", cores=2, frames=1), []
    env._helpers = SimpleNamespace(parts=[slice(1, 2)], is_sound=True, snapshot_at=np.inf)
    env._serial_step, env._recall = 1.0, lambda: recalls.append(True)
    monkeypatch.setattr(spread.LoadMeter, "busy_cores", lambda meter: busy)
    for _ in range(2):
        env._review_loan(step)
    assert bool(recalls) == recalled


def test_the_clock_moves_envs_and_leaves_the_weights_alone(monkeypatch):
    def train(**settings):
        settings |= {"num_envs": 4, "frames_per_batch": 64, "minibatch_size": 32, "epochs": 1}
        with PPOTrainer(
            Drift, total_frames=256, compile=False, progress=False, **settings
        ) as trainer:
            trainer.train()
            return trainer.policy.state_dict(), trainer.collector.state_dict()

    def start(env, count):
        started(env, count)
        env._helpers.pool.results(env._helpers.pool.starts)

    started, moves = spread.SpreadEnv._start, []
    alone = train(num_threads=1)
    monkeypatch.setattr("canter.algorithms._data.acting.allowed_cores", lambda config: 2)
    monkeypatch.setattr(spread, "_WINDOW", 0)
    monkeypatch.setattr(spread.LoadMeter, "busy_cores", lambda meter: 0)
    monkeypatch.setattr(spread.SpreadEnv, "_workers_that_pay", lambda *_: 1)
    monkeypatch.setattr(spread.SpreadEnv, "_start", start)
    monkeypatch.setattr(spread._LOG, "info", lambda text, *values: moves.append(text % values))
    assert_same(train(num_threads=1), alone)
    assert "go to workers" in moves[0]


def test_one_thread_means_one_core():
    assert allowed_cores(PPOConfig(num_threads=1)) == 1
