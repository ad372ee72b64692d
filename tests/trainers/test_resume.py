import contextlib
import csv
import errno
import os
import random
import resource
import shutil
import signal
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from toys import ROOT, TRAINERS, Drift, Unrepeatable

from canter._errors import UsageError
from canter._runs import checkpoints
from canter._storage.tree import load_tree, save_tree
from canter.data.datasets import write_minari
from canter.envs import GymEnv
from canter.trainers import _recorder as saving
from canter.trainers import _signals as signals
from canter.trainers import resume

# An inexact resume warns, so no test may pass over one.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COMMON = {"hidden": 8, "total_frames": 384, "checkpoint_every": 128, "progress": False}
ON_POLICY = {"num_envs": 4, "frames_per_batch": 64, "minibatch_size": 32, "epochs": 1}
OFF_POLICY = {"num_envs": 2, "frames_per_batch": 16, "minibatch_size": 16, "warmup_frames": 160}
OFF_POLICY |= {"updates_per_frame": 1 / 8}
RANKED = {"replay": {"prioritized": True, "capacity": 200, "n_steps": 3}}


class Killed(BaseException):
    """Nothing handles it, so it leaves the folder as `kill -9` would."""


def new(out, algorithm="ppo", env="CartPole-v1", **settings):
    sizes = ON_POLICY if algorithm in ("ppo", "pqn") else OFF_POLICY
    return TRAINERS[algorithm](env, out=out, **COMMON | sizes | settings)


def finish(trainer):
    with trainer:
        trainer.train()
    return trainer


def kill(trainer, at):
    def hook(trainer):
        if trainer.frames >= at:
            raise Killed

    trainer.add_hook("batch", hook)
    with trainer, pytest.raises(Killed):
        trainer.train()


def again(out, **settings):
    return resume(out, progress=False, **settings)


def rows(out):
    with (out / "metrics.csv").open() as file:
        return [row | {"seconds": ""} for row in csv.DictReader(file)]


def saved(out):
    return [int(path.name) for path in sorted((out / "checkpoints").iterdir())]


def assert_same_run(a, b):
    assert rows(a) == rows(b) != []
    for name in ("policy", "best"):
        first, second = (load_tree(x / f"{name}.safetensors", "canter.policy") for x in (a, b))
        torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A default run that nothing disturbed, and that made no checkpoint on its way."""
    return finish(new(tmp_path_factory.mktemp("alone"), checkpoint_every=0)).out


def case(algorithm, env, **settings):
    marks = [pytest.mark.processes] if "num_workers" in settings else []
    return pytest.param(
        algorithm,
        env,
        settings,
        marks=marks,
        id=" ".join([algorithm, getattr(env, "__name__", env), *settings]),
    )


def strict_in_workers(parent):
    """An env function that makes it an error for a worker to fall back to eager code."""

    def pendulum():
        if os.getpid() != parent:
            warnings.filterwarnings("error", ".*runs eagerly")
        return gymnasium.make("Pendulum-v1")

    return pendulum


EVALUATED = {"eval_every": 100, "eval_episodes": 2}
NORMALIZED = {"transforms": [{"name": "VecNorm", "in_keys": ["observation"]}]}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        case("ppo", "CartPole-v1", **EVALUATED, **NORMALIZED),
        case("ppo", "native/CartPole-v1", compile=True),
        case("ppo", "pettingzoo/mpe2.simple_spread_v4"),
        case("ppo", "CartPole-v1", recurrent="lstm", sequence_length=4),
        case("ppo", "Pendulum-v1", recurrent="gru", sequence_length=4, compile=True),
        case("ppo", "CartPole-v1", recurrent="lstm", sequence_length=4, num_workers=2),
        case("dqn", "CartPole-v1", **RANKED),
        case("dqn", "CartPole-v1", **RANKED, compile=True),
        case("dqn", "CartPole-v1", **RANKED, recurrent="gru", sequence_length=4),
        case("sac", strict_in_workers(os.getpid()), **RANKED, num_workers=1, compile=True),
        case("td3", "Pendulum-v1", replay={"compact": True}),
        case("ddpg", "Pendulum-v1", architecture="simba", critic_dropout=0.1, compile=True),
        case("crossq", "Pendulum-v1", compile=True),
        case("tqc", "FetchReach-v4"),
        case("pqn", "MinAtar/Breakout-v1", **EVALUATED),
        case("dqn", f"{ROOT}/examples/bit_flipping.py:BitFlipping", noisy=True),
        case("qmix", "vmas/balance", env_kwargs={"continuous_actions": False, "max_steps": 30}),
        case("ppo", "vmas/navigation", central_critic=True, env_kwargs={"max_steps": 30}),
    ],
)
def test_a_resumed_run_ends_as_one_left_alone(tmp_path, algorithm, env, settings):
    """A copy of the folder between two checkpoints is what a kill there leaves."""
    whole = new(tmp_path / "a", algorithm, env, **settings)
    whole.add_hook("batch", lambda t: t.frames == 384 and shutil.copytree(t.out, tmp_path / "b"))
    assert finish(whole).learner.captured == bool(settings.get("compile"))
    trainer = again(tmp_path / "b", env=env if callable(env) else None, trust_code=True)
    assert trainer.frames == 256
    assert 0 < trainer.timings["update"] < whole.timings["update"]
    finish(trainer)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    states = (x.learner.state_dict()["loss"] for x in (whole, trainer))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_an_offline_run_resumes_on_the_same_dataset_only(tmp_path, monkeypatch):
    def record(home):
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(home))
        write_minari("swings-v0", GymEnv("Pendulum-v1").rollout(50))

    def start(out):
        sizes = {"frames_per_batch": 64, "minibatch_size": 8, "updates_per_frame": 1 / 32}
        settings = COMMON | sizes | {"eval_every": 0, "dataset": "swings-v0"}
        return TRAINERS["iql"]("Pendulum-v1", out=out, **settings)

    record(tmp_path / "data")
    finish(start(tmp_path / "a"))
    kill(start(tmp_path / "b"), at=320)
    finish(again(tmp_path / "b"))
    assert_same_run(tmp_path / "a", tmp_path / "b")
    record(tmp_path / "other data")
    with pytest.raises(UsageError, match="dataset is not the one"):
        again(tmp_path / "b")


def test_a_kill_at_every_write_loses_nothing(tmp_path, monkeypatch, alone):
    """A copy of the folder, taken before a rename or a removal, is what a kill there leaves."""
    copies = []

    def copying(function):
        def call(*arguments, **more):
            if not busy:
                busy.append(True)
                copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))
                busy.clear()
            return function(*arguments, **more)

        return call

    with monkeypatch.context() as patch:
        busy = []
        for name in ("rename", "replace", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        finish(new(tmp_path / "run", checkpoint_every=192))
    assert len(copies) > 10
    for copy in copies:
        finish(again(copy) if (copy / "config.yaml").exists() else new(copy))
        assert_same_run(alone, copy)
        assert not list(copy.rglob("*.tmp"))


def test_every_generator_and_a_hooks_late_metric_go_on(tmp_path):
    def draw(trainer):
        if trainer.frames == 256:  # between two rows, and just before a checkpoint
            trainer.metrics["late"] = 7
        trainer.metrics["noise"] = random.random() + np.random.randn() + torch.rand(()).item()

    def hooked(trainer):
        trainer.add_hook("update", draw)
        return trainer

    outside = random.getstate()
    finish(hooked(new(tmp_path / "a", log_every=192)))
    assert random.getstate() == outside
    kill(hooked(new(tmp_path / "b", log_every=192)), at=320)
    random.seed(1), np.random.seed(1)
    finish(hooked(again(tmp_path / "b")))
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert [(row["frames"], row["late"]) for row in rows(tmp_path / "b")] == [
        ("192", ""),
        ("384", "7"),
    ]


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_at_the_end_of_the_batch(tmp_path, alone, number, raised):
    trainer = new(tmp_path, checkpoint_every=0)
    trainer.add_hook("batch", lambda t: t.frames == 192 and signal.raise_signal(number))
    with trainer, handling_ctrl_c(), pytest.raises(raised):
        trainer.train()
    assert saved(tmp_path) == [0, 192]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    finish(again(tmp_path))
    assert_same_run(alone, tmp_path)


@contextlib.contextmanager
def handling_ctrl_c():
    """A process in the background starts out ignoring it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_second_ctrl_c_saves_no_half_batch(tmp_path, monkeypatch, alone):
    monkeypatch.setattr(signals, "_ECHO", -1)
    trainer = new(tmp_path)
    for _ in range(2):
        trainer.add_hook("update", lambda t: t.frames == 192 and signal.raise_signal(signal.SIGINT))
    with trainer, handling_ctrl_c(), pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert saved(tmp_path) == [0, 128]
    with again(tmp_path) as resumed:
        policy = load_tree(tmp_path / "policy.safetensors", "canter.policy")
        torch.testing.assert_close(policy, dict(resumed.policy.state_dict()), atol=0, rtol=0)
    finish(again(tmp_path))
    assert_same_run(alone, tmp_path)


def flip(file):
    data = bytearray(file.read_bytes())
    data[-100] ^= 1
    file.write_bytes(data)


def misnumber(file):
    file.write_bytes(file.read_bytes().replace(b'"version":"1"', b'"version":"3"'))


@pytest.mark.parametrize("damage", [flip, misnumber, lambda f: os.truncate(f, 999), os.remove])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, alone, damage):
    finish(new(tmp_path))
    assert saved(tmp_path) == [256, 384]
    older, newest = sorted(tmp_path.glob("checkpoints/*/state.safetensors"))
    damage(newest)
    with pytest.warns(UserWarning, match="384.* is damaged.*going back to frame 256"):
        trainer = again(tmp_path)
    finish(trainer)
    assert_same_run(alone, tmp_path)
    damage(older), damage(newest)
    with pytest.raises(UsageError, match="has no whole checkpoint"):
        again(tmp_path)
    assert_same_run(alone, tmp_path)


def test_a_checkpoint_during_the_warm_up_loads_and_a_damaged_buffer_is_noticed(tmp_path):
    sizes = {"warmup_frames": 1000, "total_frames": 1200, "frames_per_batch": 50}
    whole = finish(new(tmp_path / "a", "dqn", **sizes, checkpoint_every=0))
    kill(new(tmp_path / "b", "dqn", **sizes, checkpoint_every=300), at=700)
    flip(max(tmp_path.glob("b/checkpoints/*/replay/*")))
    with pytest.warns(UserWarning, match=r"replay\.canter is damaged"):
        trainer = again(tmp_path / "b")
    assert len(trainer.replay) == 300
    assert len(finish(trainer).replay) == len(whole.replay) == 1200
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_an_extended_run_keeps_schedules_that_were_pinned(tmp_path):
    finish(new(tmp_path / "a", "dqn", total_frames=512, schedule={"frames": 384}))
    finish(new(tmp_path / "b", "dqn", schedule={"frames": 384}))
    kill(again(tmp_path / "b", total_frames=512), at=400)  # before it has a checkpoint of its own
    finish(again(tmp_path / "b"))
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_an_extended_run_stretches_its_schedules(tmp_path):
    finish(new(tmp_path, "dqn", **RANKED, exploration_fraction=1, final_epsilon=0))
    trainer, seen = again(tmp_path, total_frames=768), []
    trainer.add_hook("batch", lambda t: seen.append(t.epsilon_greedy.eps.item()) or t.stop())
    metrics = finish(trainer).metrics
    assert seen == [0.5]  # the first batch already explores as a long run would
    assert metrics["lr"] == pytest.approx(1e-3 * (1 - 0.98 * 384 / 768))
    assert metrics["epsilon"] == pytest.approx(1 - 400 / 768)
    assert trainer.replay.sampler.beta == pytest.approx(0.4 + 0.6 * 400 / 768)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        case("ppo", "Pendulum-v1", compile=True),
        case("ppo", "CartPole-v1", num_workers=1),
        case("alphazero", "native/TicTacToe", simulations=2, normalize_observations=True),
    ],
)
def test_an_extended_run_ends_as_a_long_one(tmp_path, algorithm, env, settings):
    """The normaliser takes in the batch at the old end, which the final policy had left out."""
    settings = COMMON | ON_POLICY | settings | {"schedule": {"lr": "constant"}}
    del settings["epochs"]
    for name, total in (("a", 192), ("b", 128)):
        finish(TRAINERS[algorithm](env, out=tmp_path / name, **settings | {"total_frames": total}))
    finish(again(tmp_path / "b"))
    finish(again(tmp_path / "b", total_frames=192))
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_the_learning_rate_and_its_schedule_may_change(tmp_path, alone):
    out = shutil.copytree(alone, tmp_path / "run")
    finish(again(out, total_frames=448, lr=0.01, schedule={"lr": "constant"}))
    edit(out, "lr: constant", "lr: linear")
    finish(again(out, total_frames=512, schedule={"frames": 896, "final_lr": 0}))
    assert [row["lr"] for row in rows(out)[6:]] == ["0.01", "0.005"]


@pytest.mark.parametrize(("written", "kept"), [(20_000, None), (30_000, 30_000)])
def test_a_schedule_that_an_extension_once_froze_stretches(tmp_path, written, kept):
    """Version 0.1 wrote the old total into `schedule.frames`."""
    warnings.filterwarnings("ignore", ".*perhaps not bit for bit")
    out = shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "run")
    edit(out, "  frames: null", f"  frames: {written}")
    edit(out, "total_frames: 20000", "total_frames: 40000")
    for settings, expected in (({}, written), ({"total_frames": 90_000}, kept)):
        with again(out, **settings) as trainer:
            assert trainer.config.schedule.frames == expected


@pytest.mark.parametrize("lost", ["checkpoints", "*384"])
def test_a_run_without_its_checkpoints_is_not_trained_over(tmp_path, alone, lost):
    shutil.copytree(alone, tmp_path / "run", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(UsageError, match="canter train --config"):
        again(tmp_path / "run")


def edit(out, old, text):
    file = out / "config.yaml"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, text))


@pytest.mark.parametrize(
    ("old", "text", "message"),
    [
        ("env_kwargs: {}", "env_kwargs: {max_episode_steps: 40}", "max_episode_steps=unset"),
        ("\nepochs: 1\n", "\n", "epochs=1"),
        ("recurrent: null", "recurrent: gru", "recurrent=None"),
        ("loss: null", "loss: canter.objectives:ClipPPOLoss", "loss=None"),
        ("CartPole-v1", "native/CartPole-v1", "env=CartPole-v1"),
    ],
)
def test_an_edit_of_the_config_is_refused(tmp_path, alone, old, text, message):
    edit(out := shutil.copytree(alone, tmp_path / "run"), old, text)
    with pytest.raises(UsageError, match=f"{message}, but its config.yaml has"):
        again(out, trust_code=True)


def test_a_total_that_is_raised_in_the_config_extends_the_run(tmp_path, alone):
    edited, extended = (shutil.copytree(alone, tmp_path / name) for name in "ab")
    edit(edited, "total_frames: 384", "total_frames: 512")
    assert finish(again(edited)).metrics["lr"] == pytest.approx(1e-3 * (1 - 0.98 * 448 / 512))
    finish(again(extended, total_frames=512))
    assert_same_run(edited, extended)


def test_a_key_that_is_newer_than_the_checkpoint_must_have_its_default(tmp_path, alone):
    out = shutil.copytree(alone, tmp_path / "run")
    state = load_tree(file := max(out.glob("checkpoints/*/state*")), "canter.checkpoint")
    del state["settings"]["recurrent_size"]
    save_tree(state, file, "canter.checkpoint")
    again(out).close()
    edit(out, "recurrent_size: 64", "recurrent_size: 8")
    with pytest.raises(UsageError, match="recurrent_size=64"):
        again(out)


def test_the_simulator_cannot_be_replaced(alone):
    for env in ("CartPole-v0", Drift, 5):
        with pytest.raises(UsageError, match='cannot change "env"'):
            again(alone, env=env)
    again(alone, env="CartPole-v1").close()


@pytest.mark.parametrize(
    "name", ["checkpoints", "checkpoints/.448.tmp", "metrics.csv", "tensorboard", "wandb/x", "best"]
)
def test_a_link_out_of_the_run_needs_trust(tmp_path, alone, name):
    out = shutil.copytree(alone, tmp_path / "run")
    (link := out / name).parent.mkdir(exist_ok=True)
    link.rename(tmp_path / "mine") if link.exists() else (tmp_path / "mine").mkdir()
    link.symlink_to(tmp_path / "mine")
    with pytest.raises(UsageError, match=f"{name} is a link.*mine.*--trust-code"):
        again(out)
    with again(out, trust_code=True) as trainer:
        assert trainer.frames == 384


def test_a_full_disk_leaves_the_last_checkpoint_good(tmp_path, monkeypatch, alone):
    """The system refuses to let a file grow, as it does when the disk is full."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # or an import could cache half a module
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer = new(tmp_path)
    full = (resource.RLIMIT_FSIZE, (4096, usual[1]))
    trainer.add_hook("batch", lambda t: t.frames == 256 and resource.setrlimit(*full))
    try:
        with trainer, pytest.raises(OSError, match="canter resume") as caught:
            trainer.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (caught.value.errno, saved(tmp_path)) == (errno.EFBIG, [0, 128])
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("3")  # the start of a row
    finish(again(tmp_path))
    assert_same_run(alone, tmp_path)


def test_a_run_has_one_writer(tmp_path, alone):
    def intrude(trainer):
        with pytest.raises(UsageError, match="being written by another process"):
            again(tmp_path)
        trainer.stop()

    first = new(tmp_path)
    first.add_hook("update", intrude)
    first.train()
    finish(again(tmp_path))
    with first, pytest.raises(UsageError, match="another trainer has gone on"):
        first.train()
    assert_same_run(alone, tmp_path)


def test_a_finished_run_stays_as_it_is_or_is_extended(tmp_path, alone):
    out = shutil.copytree(alone, tmp_path / "run")
    with again(out) as trainer:
        assert trainer.train()["frames"] == 384
    assert_same_run(alone, out)
    kill(again(out, total_frames=1e7, checkpoint_every=64), at=512)
    trainer = again(out)
    assert (trainer.frames, trainer.config.total_frames) == (448, 10**7)
    assert trainer.config.compile is False
    trainer.close()
    assert rows(out)[:6] == rows(alone)
    with pytest.raises(UsageError, match="the run has done 448"):
        again(out, total_frames=100)
    with pytest.raises(UsageError, match='cannot change "gamma"'):
        again(out, gamma=0.1)
    config = out / "config.yaml"
    config.write_text(config.read_text().replace("epochs: 1", "epochs: 2"))
    with pytest.raises(UsageError, match=r"trained with epochs=1, but its config\.yaml has 2"):
        again(out)


def test_another_machine_gives_a_warning(tmp_path, monkeypatch):
    kill(new(tmp_path), at=192)
    monkeypatch.setattr(checkpoints, "processor", lambda: "abacus")
    with pytest.warns(UserWarning, match="the CPU is another, num_threads was 1 and is 2, so"):
        assert again(tmp_path, num_threads=2).frames == 128


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.processes)])
def test_an_env_that_cannot_be_replayed_starts_fresh_episodes(tmp_path, workers):
    """Every whole episode returns 5."""
    kill(new(tmp_path, env=Unrepeatable, num_workers=workers), at=192)
    with pytest.raises(UsageError, match=r"would import .*toys\.py"):
        again(tmp_path)
    with pytest.warns(UserWarning, match="could not be replayed|starts new ones"):
        trainer = again(tmp_path, env=Unrepeatable)
    finish(trainer)
    assert [row["frames"] for row in rows(tmp_path)] == [str(64 * n) for n in range(1, 7)]
    assert {row["return"] for row in rows(tmp_path)} == {"5"}


class Stateful(Drift):
    extra = np.arange(3)

    def state_dict(self):
        return {"extra": self.extra}

    def load_state_dict(self, state):
        assert state["extra"].tolist() == [0, 1, 2]


def test_an_env_with_its_own_state_goes_on_exactly(tmp_path):
    finish(new(tmp_path / "a", env=lambda: Stateful()))
    kill(new(tmp_path / "b", env=lambda: Stateful()), at=192)
    with pytest.raises(UsageError, match="pass it again, as env="):
        again(tmp_path / "b", trust_code=True)
    finish(again(tmp_path / "b", env=lambda: Stateful()))
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_state_that_needs_pickle_does_not_stop_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(Stateful, "extra", gymnasium.spaces.Discrete(2))
    with pytest.warns(UserWarning, match="only the policy is saved.*a Discrete is no tensor"):
        assert finish(new(tmp_path, env=Stateful)).frames == 384
    with pytest.raises(UsageError, match="has no whole checkpoint"):
        again(tmp_path, env=Stateful)


@pytest.mark.parametrize(("wait", "expected"), [(0, [256, 320, 384]), (1e9, [0, 384])])
def test_automatic_checkpoints_go_by_the_clock(tmp_path, monkeypatch, alone, wait, expected):
    monkeypatch.setattr(saving, "_LEAST_WAIT", wait)
    monkeypatch.setattr(saving, "_WAIT_PER_COST", 0)
    finish(new(tmp_path, checkpoint_every="auto", keep_checkpoints=3))
    assert saved(tmp_path) == expected
    assert_same_run(alone, tmp_path)


def test_a_checkpoint_of_the_first_format_still_resumes(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "run")
    before = rows(out)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*perhaps not bit for bit")
        trainer = again(out, total_frames=21_000)
    assert trainer.frames == int(before[-1]["frames"])
    assert finish(trainer).metrics["episodes"] > int(before[-1]["episodes"])
    assert rows(out)[:-1] == before
