"""An algorithm of the user's gets all that a built-in one does."""

import ast
import collections
import inspect
import math
import shutil
import sys

import numpy as np
import pytest
import surface
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from toys import ROOT, TRAINERS

from canter import algorithms
from canter._config.user_code import load
from canter._errors import UsageError
from canter.algorithms import (
    DQN,
    PPO,
    SAC,
    Algorithm,
    OffPolicyConfig,
    OnPolicyConfig,
    Replay,
    Rollouts,
    networks,
)
from canter.cli import main
from canter.trainers import Learner, Trainer, export_policy, load_policy, resume
from canter.trainers._named import TRAINERS as BUILT_IN

MINE = f"{ROOT}/examples/own_algorithm.py:MyAlgorithm"
CURIOUS = f"{ROOT}/examples/curiosity.py:CuriousPPO"
TINY = {"num_envs": 2, "frames_per_batch": 16, "minibatch_size": 8, "total_frames": 64}
TINY |= {"hidden": 4, "compile": False, "progress": False, "eval_episodes": 1}


def command(capsys, *words):
    with pytest.raises(SystemExit) as stopped:
        main([*map(str, words)])
    return stopped.value.code, "".join(capsys.readouterr())


def trained(*arguments, **settings):
    with Trainer(*arguments, **TINY | settings) as trainer:
        trainer.train()
    return trainer


def killed_and_whole(kind, env, folder, **settings):
    """A run as a kill after its second batch would have left it, and one that was left alone."""
    with Trainer(kind, env, out=folder / "a", checkpoint_every=32, **TINY | settings) as whole:
        whole.add_hook("batch", lambda t: t.frames == 48 and shutil.copytree(t.out, folder / "b"))
        whole.train()
    return folder / "b", whole


def assert_same_algorithm(first, second):
    one, other = (x.state_dict()["parts"]["algorithm"]["parts"] for x in (first, second))
    for state in (*one.values(), *other.values()):
        for optimizer in state.get("optimizers", [state]):
            optimizer.pop("param_groups", None)
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("file", ["own_algorithm.py", "curiosity.py"])
def test_an_example_is_short(file):
    assert len((ROOT / "examples" / file).read_text().splitlines()) < 80


def test_the_example_learns_captured():
    with Trainer(MINE, "Pendulum-v1", total_frames=12_000, progress=False) as trainer:
        trainer.train()
        assert trainer.learner.captured
        assert trainer.evaluate().mean_return > -400  # random actions get about -1,200


@pytest.mark.parametrize(
    ("name", "key"), [(MINE, "noise"), (CURIOUS, "bonus")], ids=["own", "curious"]
)
def test_every_command_takes_it(name, key, tmp_path, capsys):
    words = [f"{k}={x}" for k, x in TINY.items() if k != "progress"]
    assert (
        command(
            capsys, "train", name, "Pendulum-v1", *words, f"{key}=0.3", "--out", tmp_path / "a"
        )[0]
        == 0
    )
    status, text = command(capsys, "config", name, "Pendulum-v1")
    assert (status, f"\n{key}: 0." in text, "# The " in text.partition(f"\n{key}:")[0][-110:]) == (
        0,
        True,
        True,
    )
    for use in (["eval"], ["resume", "total_frames=80"], ["export", tmp_path / "p.pt2"]):
        status, text = command(capsys, use[0], tmp_path / "a", *use[1:])
        assert (status, "--trust-code" in text, name.partition(":")[0] in text) == (2, True, True)
        assert command(capsys, use[0], tmp_path / "a", *use[1:], "--trust-code")[0] == 0
    again = [
        "train",
        "--config",
        tmp_path / "a/config.yaml",
        "seeds=1,2",
        "--workers",
        "1",
        "--out",
        tmp_path / "b",
    ]
    assert command(capsys, *again)[0] == 2
    assert "over 2 seeds" in command(capsys, *again, "--trust-code")[1]


def test_nothing_of_it_is_imported_without_trust(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from canter.algorithms import PPO\nclass A(PPO): ..."
    )
    trained(f"{file}:A", "CartPole-v1", out=tmp_path / "a")
    file.write_text("import sys\nsys.was_imported = True")
    for opening in (load_policy, resume):
        with pytest.raises(UsageError, match=r"would import .*mine\.py"):
            opening(tmp_path / "a")
    assert not hasattr(sys, "was_imported")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (MINE, {"replay": {"prioritized": True, "n_steps": 2}}),
        (MINE, {"compile": True}),
        pytest.param(MINE, {"num_workers": 1}, marks=pytest.mark.processes),
        (CURIOUS, {}),
    ],
)
def test_it_resumes_exactly(name, settings, tmp_path):
    half, whole = killed_and_whole(name, "Pendulum-v1", tmp_path, **settings)
    with resume(half, trust_code=True, progress=False) as resumed:
        assert (resumed.frames, resumed.train()["frames"]) == (32, 64)
        if "num_workers" not in settings:
            assert_same_algorithm(whole, resumed)
    torch.testing.assert_close(
        whole.policy.state_dict(), resumed.policy.state_dict(), rtol=0, atol=0
    )


def test_a_bonus_is_learned_from_but_not_logged():
    plain, curious = (trained(CURIOUS, "CartPole-v1", bonus=x, total_frames=128) for x in (0, 5))
    assert curious.metrics["return"] == curious.metrics["length"]
    assert curious.metrics["loss_critic"] != plain.metrics["loss_critic"]


class Tally:
    def __init__(self):
        self.recent, self.layer = collections.deque(maxlen=3), nn.Linear(1, 1)


class Counted(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x).tanh()


class Plain(Algorithm):
    """No learner, no loss, and state of every kind."""

    class Config(OffPolicyConfig):
        hidden: tuple[int, ...] = (5,)
        lr: float = 0.1

    data = Replay

    def __init__(self, config, specs):
        super().__init__(config, specs)
        self.policy = TensorDictModule(
            Counted(specs.observation_size, 1), ["observation"], ["action"]
        )
        self.offset = nn.Parameter(torch.zeros(()))
        weights = [{"params": self.policy.parameters()}, {"params": [self.offset], "lr": 0.01}]
        self.optimizers = {"all": torch.optim.SGD(weights, config.lr, momentum=0.9)}
        self.updates, self.tally, self.visits = 0, Tally(), collections.Counter()
        self.random, self.average, self.total = np.random.default_rng(), None, config.total_frames
        self.random.bit_generator.state = np.random.default_rng(1).bit_generator.state

    def update(self, batch):
        assert batch.shape == (8,)
        self.updates += 1
        self.visits[self.updates % 3] += 1
        self.tally.recent.append(self.random.normal())
        self.tally.layer.bias.data += 1
        mean = batch["observation"].mean()
        self.average = mean if self.average is None else 0.9 * self.average + mean
        target = (
            sum(self.tally.recent) / self.visits[1] + self.average / self.policy.module.calls
            if self.policy.module.calls
            else 0
        )
        loss = (self.policy(batch)["action"] + self.offset - target).square().mean()
        (optimizer := self.optimizers["all"]).zero_grad()
        loss.backward()
        optimizer.step()
        return {"loss": loss, "ignored": torch.zeros(3)}


def test_all_that_it_holds_is_checkpointed_unlisted(tmp_path):
    half, whole = killed_and_whole(Plain, "Pendulum-v1", tmp_path, warmup_frames=0)
    with resume(half, algorithm=Plain, progress=False) as resumed:
        assert resumed.updates == 32
        assert resumed.train()["loss"] == whole.metrics["loss"]
    assert_same_algorithm(whole, resumed)
    assert (resumed.updates, resumed.visits, resumed.offset) == (64, whole.visits, whole.offset)
    assert "ignored" not in resumed.metrics
    with resume(half, algorithm=Plain, total_frames=80, progress=False) as extended:
        assert extended.algorithm.total == 80


def test_each_learning_rate_falls_from_its_own_start():
    trainer = trained(Plain, "Pendulum-v1", schedule={"lr": "linear", "final_lr": 0})
    rates = [group["lr"] for group in trainer.optimizers["all"].param_groups]
    assert rates == pytest.approx([0.1 / 4, 0.01 / 4])


def test_one_without_a_name_is_passed_again(tmp_path):
    class Local(DQN):
        def update(self, batch):
            self.shapes = [*getattr(self, "shapes", []), tuple(batch.shape)]
            return super().update(batch)

    settings = {"replay": {"prioritized": True}, "out": tmp_path / "a"}
    local = trained(Local, "CartPole-v1", **settings)
    assert local.shapes == [(8,)] * local.learner.updates == [(8,)] * 8
    usual = trained(DQN, "CartPole-v1", **settings | {"out": None})
    torch.testing.assert_close(local.policy.state_dict(), usual.policy.state_dict(), rtol=0, atol=0)
    with pytest.raises(UsageError, match="pass it again, as algorithm="):
        load_policy(tmp_path / "a", trust_code=True)
    assert load_policy(tmp_path / "a", algorithm=Local).act(np.zeros(4)) in (0, 1)
    assert export_policy(tmp_path / "a", tmp_path / "p.pt2", algorithm=Local)["outputs"]


def test_a_default_that_is_declared_again_keeps_its_limits_and_wins():
    class Slow(PPO):
        class Config(PPO.Config):
            epochs: int = 2

    with Trainer(Slow, "Pendulum-v1") as trainer:
        assert (trainer.config.epochs, trainer.config.gamma) == (2, 0.99)
    assert Slow.Config.model_fields["epochs"].description == "Passes over each batch."
    assert (Slow.Config(epochs="1e1").epochs, PPO.Config().epochs) == (10, 4)
    with pytest.raises(UsageError, match="epochs cannot be 0"):
        Slow.Config(epochs=0)


def test_learners_follow_the_runs_compile():
    for compile in (False, True):
        with Trainer(load(MINE), "Pendulum-v1", compile=compile) as trainer:
            assert trainer.learner.captured is compile


def test_sac_runs_without_a_target_network():
    trainer = trained(SAC, "Pendulum-v1", loss_kwargs={"delay_qvalue": False})
    assert not any("target" in name for name, _ in trainer.learner.loss.named_modules())
    assert trainer.learner.updates == 32


@pytest.mark.parametrize("name", ["dqn", "sac", "td3", "ddpg", "redq", "crossq", "tqc", MINE])
def test_the_loss_discounts_by_the_runs_gamma(name):
    env = "CartPole-v1" if name == "dqn" else "Pendulum-v1"
    with Trainer(name, env, gamma=0.5, replay={"n_steps": 1}, hidden=4) as trainer:
        assert trainer.learner.loss.value_estimator.gamma == 0.5


def kind(data=Rollouts, config=OnPolicyConfig, **members):
    def init(self, config, specs):
        Algorithm.__init__(self, config, specs)
        self.policy = members.get("make", lambda *_: None)(specs, config)

    return type("Odd", (Algorithm,), {"data": data, "Config": config, "__init__": init})


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (nn.Linear, {}, "no subclass of canter.algorithms.Algorithm"),
        (kind(data=None), {}, "must name its data"),
        (kind(Replay), {}, r"needs a nested `class Config\(OffPolicyConfig\)`"),
        (kind(), {}, "must set self.policy"),
        (kind(make=networks.deterministic_actor), {}, "with Rollouts, use actor_critic"),
        (kind(Replay, OffPolicyConfig, make=networks.q_actor), {}, r'actions = \("discrete",\)'),
        (kind(Replay, OffPolicyConfig, make=lambda *_: nn.Linear(3, 1)), {}, 'writes "action"'),
        (MINE, {"loss_kwargs": {"a": 1}}, "does not call make_loss"),
        (MINE, {"nois": 1}, 'the nearest is "noise"'),
    ],
)
def test_a_mistake_in_it_is_named(algorithm, settings, message):
    with pytest.raises(UsageError, match=message):
        Trainer(algorithm, "Pendulum-v1", **settings)


def test_a_refusal_names_only_algorithms_that_take_the_env_and_the_data():
    with pytest.raises(UsageError, match=r"can handle it: bc, iql, cql$"):
        TRAINERS["td3_bc"]("CartPole-v1")
    with pytest.raises(
        UsageError, match=r"MyAlgorithm needs Box.*: ppo, a2c, reinforce, pqn, dqn, sac$"
    ):
        Trainer(MINE, "CartPole-v1")


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("ppo", {"hidden": [16_384] * 6}, "hidden"),
        ("sac", {"hidden": [16_384] * 6}, "hidden"),
        ("sac", {"replay": {"capacity": 3e8}}, "replay.capacity"),
        ("sac", {"replay": {"capacity": 1e8}, "total_frames": 16}, "replay.capacity"),
        ("ppo", {"frames_per_batch": 2**26, "env_kwargs": {}}, "frames_per_batch"),
    ],
)
def test_what_cannot_fit_is_refused_by_its_key_before_it_is_allocated(
    name, settings, key, monkeypatch
):
    monkeypatch.setattr("canter._limits.memory_limit", lambda: 1.5e9 if "frames" in key else 3e9)
    with pytest.raises(UsageError, match=f"^{key}=.* cannot fit"):
        Trainer(name, "Pendulum-v1", progress=False, **settings).train()


@pytest.mark.parametrize("kind", [x for x in BUILT_IN if x is not algorithms.GRPO])
def test_a_built_in_algorithm_uses_only_what_is_public(kind):
    public = {id(getattr(module, name)) for module in surface.modules() for name in module.__all__}
    public |= set(map(id, surface.modules()))
    module = inspect.getmodule(kind)
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    ours = [x for x in nodes if isinstance(x, ast.ImportFrom) and x.module.startswith("canter")]
    assert [x.name for n in ours for x in n.names if id(vars(module)[x.name]) not in public] == []
    attributes = {x.attr for x in nodes if isinstance(x, ast.Attribute)}
    assert {name for name in attributes if name.startswith("_")} <= {"__init__"}


def test_a_users_numbers_are_read_like_the_built_in_ones():
    class Config(algorithms.PPO.Config):
        steps: int = 1
        weight: float = 1.0
        limit: float = math.inf
        env_defaults = {"continuous": {"steps": 2}}  # noqa: RUF012

    config = Config(steps="1e5", limit="inf")
    assert (config.steps, config.limit) == (100_000, math.inf)
    for wrong in ({"steps": "100.000"}, {"weight": "0,5"}, {"weight": math.nan}, {"steps": True}):
        with pytest.raises(ValueError, match=f"{next(iter(wrong))} cannot be"):
            Config(**wrong)
    defaults = Config._defaults_for({"continuous"})
    assert (defaults["steps"], defaults["epochs"]) == (2, 10)  # the second is PPO's


class Forgetful(DQN):
    def __init__(self, config, specs):
        super().__init__(config, specs)
        self.exploration_policy = None


class Unclipped(DQN):
    def __init__(self, config, specs):
        super().__init__(config, specs)
        self.learner = Learner(self.loss, self.learner.phases[0].optimizer)


class OneStepForAll(DQN):
    @algorithms.stacked
    def update(self, minibatches):
        return self.learner.update(minibatches)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (Forgetful, {}, "never acts with its EGreedyModule"),
        (Unclipped, {"max_grad_norm": 0.1}, "gives max_grad_norm to no Learner"),
        (OneStepForAll, {}, "call update_each, or take @stacked off"),
    ],
)
def test_a_mistake_that_would_pass_in_silence_is_refused(algorithm, settings, message):
    with pytest.raises(UsageError, match=message):
        Trainer(algorithm, "CartPole-v1", total_frames=128, progress=False, **settings).train()
