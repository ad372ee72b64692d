import copy
import json
import subprocess
import sys
import zipfile
from functools import cache

import gymnasium
import numpy as np
import pytest
import torch
import without_canter
from tensordict import TensorDict
from toys import ROOT, TRAINERS, Counting, Squad
from without_canter import EPISODES, SEED, make, open_export, play

from canter._errors import NonFiniteError, SpecError, UsageError
from canter._sources.env_source import EnvSource
from canter._sources.evaluation import evaluation_seed
from canter.algorithms import Rollouts
from canter.deploy import _formats as formats
from canter.deploy import _omissions as omissions
from canter.envs import GymEnv, GymWrapper, Transform
from canter.trainers import PPOTrainer, evaluate, export_policy, load_policy, resume

SMALL = {"total_frames": 64, "num_envs": 2, "frames_per_batch": 32, "hidden": (16,), "lr": 0.01}
OURS = f"{without_canter.__file__}:"
SCREEN = """[ToTensorImage, GrayScale, {name: Resize, w: 10, h: 9},
    {name: CatFrames, N: 3, dim: -3, padding: constant}]"""
NUMBERS = """[{name: VecNorm, in_keys: [observation]}, StepCounter,
    {name: CatFrames, N: 2, dim: -1, in_keys: [observation]},
    {name: ObservationNorm, loc: 0.5, scale: 2, in_keys_inv: [action]}]"""
OFF_POLICY = {"warmup_frames": 32, "minibatch_size": 16, "updates_per_frame": 0.1}
KINDS = {  # the env, the formats, and the settings
    "discrete": ("CartPole-v1", "onnx", {"algorithm": "dqn", **OFF_POLICY}),
    "continuous": ("Pendulum-v1", "pt2", {"algorithm": "sac", **OFF_POLICY}),
    "dict with mask": (f"{ROOT}/examples/my_env.py:MyEnv", "pt2", {}),
    "tuple with mask in info": (OURS + "odd_observations", "onnx pt2", {"recurrent": "lstm"}),
    "several actions": (OURS + "odd_actions", "onnx", {"recurrent": "gru"}),
    "pixels": (OURS + "screen", "pt2", {"lr": 1e-4}),
    "pixels and transforms": (OURS + "screen", "onnx", {"lr": 1e-4, "transforms": SCREEN}),
    "numbers and transforms": ("Pendulum-v1", "pt2", {"transforms": NUMBERS}),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run's folder, and the returns of its trainer's own policy in an env like its own."""

    @cache
    def run(kind):
        (env, _, settings), folder = KINDS[kind], tmp_path_factory.mktemp("run")
        trainer = small_run(folder, env, **settings)
        return folder, evaluate(
            trainer.policy, trainer._data.source.one(), EPISODES, seed=SEED
        ).returns

    return run


def small_run(folder, env, algorithm="ppo", **settings):
    with TRAINERS[algorithm](env, out=folder, progress=False, **SMALL | settings) as trainer:
        trainer.train()
    return trainer


def same(returns):
    return pytest.approx(returns, rel=1e-5, abs=1e-5)


def test_every_kind_earns_the_same_return_wherever_it_runs(trained, tmp_path):
    jobs, expected = {}, {}
    for number, (kind, (env, suffixes, _)) in enumerate(KINDS.items()):
        folder, returns = trained(kind)
        policy = load_policy(folder, trust_code=True)
        assert play(make(env), policy.act, policy.reset) == same(returns), kind
        bare = EnvSource(env, {}).one()
        assert evaluate(policy, bare, EPISODES, seed=SEED).returns == same(returns), kind
        for file in (f"{tmp_path}/{number}.{ending}" for ending in suffixes.split()):
            export_policy(folder, file, trust_code=True)
            jobs[file], expected[file] = env, same(returns)
    command = [sys.executable, without_canter.__file__, json.dumps(jobs)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == expected
    for file in tmp_path.iterdir():
        assert str(ROOT).encode() not in file.read_bytes()
    with zipfile.ZipFile(tmp_path / "1.pt2") as archive:  # a pickle starts with 0x80, or is zipped
        parts = [archive.read(name) for name in archive.namelist() if "/weight_" not in name]
    assert not any(part.startswith((b"PK", b"\x80")) for part in parts)


def test_act_takes_what_a_vector_env_gives(trained):
    policy = load_policy(trained("tuple with mask in info")[0], trust_code=True)
    envs = gymnasium.vector.SyncVectorEnv([without_canter.odd_observations] * 5)
    actions = policy.act(*envs.reset(seed=0))
    alone = []
    for seed, env in enumerate(envs.envs):
        policy.reset()
        alone.append(policy.act(*env.reset(seed=seed)))
    assert (actions.tolist(), {type(action) for action in alone}) == (alone, {int})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda x, info: (x,),
            SpecError,
            r'info has no "action_mask": call act\(observation, info',
        ),
        (lambda x, info: (x[:2], info), SpecError, 'the observation has no "observation.2.level"'),
        (lambda x, info: ((2, *x[1:]), info), SpecError, r"is 2, not in Discrete\(4, start=-2\)"),
        (lambda x, info: ((0.5, *x[1:]), info), SpecError, "int64 cannot hold"),
        (lambda x, info: ((0, [1.0], x[2]), info), SpecError, r"shape \[1\], but must have \[2\]"),
        (lambda x, info: ((0, [1, np.nan], x[2]), info), NonFiniteError, "NaN"),
        (lambda x, info: (([0, 0], *x[1:]), info), SpecError, "differ in their batch"),
        (lambda x, info: ((x, info), info), SpecError, "must be an array of numbers"),
    ],
)
def test_act_refuses_what_the_env_would_not_give(trained, change, error, message):
    policy = load_policy(trained("tuple with mask in info")[0], trust_code=True)
    with pytest.raises(error, match=message):
        policy.act(*change(*without_canter.odd_observations().reset(seed=0)))


def test_envs_of_canters_own_kind(tmp_path):
    def one_hot():
        return GymWrapper(without_canter.odd_actions())

    trainer = small_run(tmp_path / "hot", one_hot)
    policy = load_policy(tmp_path / "hot", env=one_hot)
    returns = evaluate(trainer.policy, one_hot(), EPISODES, seed=SEED).returns
    assert play(without_canter.odd_actions(), policy.act, policy.reset) == same(returns)

    trainer, cue = small_run(tmp_path / "squad", Squad), torch.rand(4, 3, 1)
    actions = trainer.policy(TensorDict(agents={"cue": cue}))["agents", "action"].tolist()
    policy = load_policy(tmp_path / "squad", env=Squad)
    assert policy.act({"agents": {"cue": cue}})["agents"]["action"].tolist() == actions
    export_policy(tmp_path / "squad", file := f"{tmp_path}/squad.pt2", env=Squad)
    assert open_export(file)[1]({"agents_cue": cue.numpy()})["agents_action"].tolist() == actions


def test_reset_clears_the_chosen_envs_only(trained):
    policy = load_policy(trained("numbers and transforms")[0])
    first, second = np.random.default_rng(0).uniform(-1, 1, (2, 2, 3))
    fresh = policy.act(second)
    policy.reset()
    policy.act(first)
    policy.reset([True, False])
    assert (policy.act(second) == fresh).tolist() == [[True], [False]]
    with pytest.raises(UsageError, match="call its reset"):
        policy.act(first[0])
    with pytest.raises(UsageError, match="a boolean for each of the 2 envs"):
        policy.reset([0, 1])


class EightTwelve(Counting):
    def reset(self, *, seed=None, options=None):
        return np.float32([8]), {}

    def step(self, action):
        return np.float32([12]), 0.0, True, False, {}


class Echo(torch.nn.Module):
    """Gives as its action what it is shown, and ignores the weights of the run's own policy."""

    in_keys = ("observation",)

    def forward(self, tensordict):
        return tensordict.set("action", tensordict["observation"])

    def load_state_dict(self, state):
        pass


def test_a_normaliser_stays_as_it_was_saved(tmp_path, monkeypatch):
    """Having seen mean 10 and variance 4, it turns 14 into 2: each time, and also after export."""
    transforms = "[{name: VecNorm, in_keys: [observation], decay: 1}]"
    small_run(tmp_path / "here", EightTwelve, transforms=transforms)
    run = (tmp_path / "here").rename(tmp_path / "elsewhere")
    monkeypatch.setattr(Rollouts, "_deployed", lambda *_: Echo())
    policy, fourteen = load_policy(run, env=EightTwelve).train(), np.float32([[14]])
    found = [policy.act(fourteen) for _ in range(100)]
    for file in (f"{run}.onnx", f"{run}.pt2"):
        export_policy(run, file, env=EightTwelve)
        exported = open_export(file)[1]
        found += [exported({"observation": fourteen})["action"] for _ in range(100)]
    assert [x.item() for x in found] == [2] * 300


class Cube(Transform):
    def _apply_transform(self, obs):
        return obs**3


class Difference(Transform):
    def _step(self, tensordict, next_tensordict):
        change = next_tensordict["observation"] - tensordict["observation"]
        return next_tensordict.set("observation", change)

    def _reset(self, tensordict, tensordict_reset):
        return tensordict_reset


def test_a_users_transform_is_trusted_and_carried_or_refused(tmp_path):
    cube = [{"name": Cube, "in_keys": ["observation"]}]
    trainer = small_run(tmp_path / "cube", "Pendulum-v1", transforms=cube)
    with pytest.raises(UsageError, match=r"pass it again|--trust-code"):
        load_policy(tmp_path / "cube")
    raw = torch.rand(5, 3)
    expected = trainer.policy(TensorDict(observation=raw**3))["action"].detach().numpy()
    export_policy(tmp_path / "cube", file := f"{tmp_path}/cube.pt2", transforms=cube)
    assert open_export(file)[1]({"observation": raw.numpy()})["action"] == same(expected)

    small_run(tmp_path / "difference", "Pendulum-v1", transforms=[Difference])
    with pytest.raises(UsageError, match="Difference cannot be taken out of the env"):
        load_policy(tmp_path / "difference", transforms=[Difference])


@pytest.mark.processes
def test_the_statistics_of_workers_reach_evaluation_and_the_saved_policy(tmp_path):
    settings = {"transforms": "[{name: VecNorm, in_keys: [observation], decay: 1}]"}
    with PPOTrainer("Pendulum-v1", out=tmp_path, num_workers=2, **SMALL | settings) as trainer:
        trainer.train()
        returns = trainer.evaluate(2).returns
    policy = load_policy(tmp_path)
    assert policy.state_dict()["transforms.0.moments.0.count"] == 64 + 2
    seed = evaluation_seed(trainer.config.seed)
    assert evaluate(policy, "Pendulum-v1", 2, seed=seed).returns == same(returns)


def test_a_run_with_transforms_resumes_exactly(tmp_path):
    settings = SMALL | {"transforms": NUMBERS, "eval_every": 32, "eval_episodes": 1}
    settings["env_kwargs"] = {"max_episode_steps": 9}
    small_run(tmp_path / "whole", "Pendulum-v1", **settings)
    with PPOTrainer("Pendulum-v1", out=tmp_path / "parts", progress=False, **settings) as trainer:
        trainer.add_hook("update", PPOTrainer.stop)
        assert trainer.train()["frames"] == 32
    with resume(tmp_path / "parts", progress=False) as trainer:
        trainer.train()
    whole, parts = (load_policy(tmp_path / name).state_dict() for name in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)


def test_a_loaded_policy_takes_its_own_state_dict(trained):
    policy = load_policy(trained("continuous")[0])
    other = copy.deepcopy(policy)
    other.load_state_dict({name: 0 * x + 1 for name, x in policy.state_dict().items()})
    assert other.act([1, 0, 0]) != policy.act([1, 0, 0])
    other.load_state_dict(policy.state_dict())
    assert other.act([1, 0, 0]) == policy.act([1, 0, 0])


@pytest.mark.parametrize(("kind", "spoil"), [("continuous", 1e-2), ("discrete", 1)])
def test_an_export_that_disagrees_is_not_published(trained, tmp_path, monkeypatch, kind, spoil):
    def faulty(module, example, description):
        return b"new", lambda inputs: {"action": module(**inputs)["action"] + spoil}

    monkeypatch.setitem(formats.FORMATS, ".pt2", faulty)
    (file := tmp_path / "policy.pt2").write_bytes(b"old")
    with pytest.raises(UsageError, match='its "action" differs'):
        export_policy(trained(kind)[0], file)
    assert [own.read_bytes() for own in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {"env_kwargs": {"frame_skip": 3}}, "repeat each of its actions for 3"),
        ("Pendulum-v1", {"transforms": "{name: FrameSkipTransform, frame_skip: 2}"}, "for 2 steps"),
        (lambda: GymEnv("Pendulum-v1").append_transform(Transform()), {}, "own transforms"),
        (
            lambda: gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1")),
            {},
            "wrapper ClipAction",
        ),
    ],
)
def test_what_an_export_leaves_out_is_stated(tmp_path, monkeypatch, env, settings, message):
    monkeypatch.setitem(formats.FORMATS, ".pt2", lambda step, *_: (b"", lambda x: step(**x)))
    small_run(tmp_path, env, total_frames=2, frames_per_batch=2, epochs=1, **settings)
    with pytest.warns(UserWarning, match=message) as caught:
        description = export_policy(tmp_path, tmp_path / "policy.pt2", env=env)
    assert description["notes"] == [str(caught[-1].message)]


def test_a_search_exports_its_network(tmp_path):
    settings = {"total_frames": 16, "hidden": (8,), "progress": False}
    TRAINERS["alphazero"]("native/TicTacToe", out=tmp_path, **settings).train()
    with pytest.warns(UserWarning, match="the network alone"):
        export_policy(tmp_path, file := f"{tmp_path}/policy.pt2")
    board = {"observation": np.zeros((9, 2, 3, 3), np.float32), "player": np.zeros(9, np.int64)}
    out = open_export(file)[1](board | {"action_mask": np.eye(9, dtype=bool)})
    assert (out["action"].tolist(), out["state_value"].shape) == (list(range(9)), (9, 1))


def test_the_atari_preprocessing_is_spelt_out():
    (note,) = omissions.of_env(EnvSource("ALE/Pong-v5", {"frame_skip": 3}).sample())
    assert "AtariPreprocessing(env, frame_skip=3)" in note


def test_the_first_export_format_is_kept(tmp_path):
    old, run = open_export(str(ROOT / "tests/fixtures/export-v1/policy.onnx"))
    assert export_policy(ROOT / "tests/fixtures/run-v1", tmp_path / "policy.pt2") == old
    leaning = np.array([[0, 0, -0.1, -1], [0, 0, 0.1, 1]], np.float32)
    assert run({"observation": leaning})["action"].tolist() == [0, 1]
