"""Hooks and subclasses that change what a recipe learns."""

import collections
import shutil

import pytest
import torch
from toys import TRAINERS, Counting

from canter._errors import UsageError
from canter.cli import main
from canter.trainers import DQNTrainer, PPOTrainer, load_policy, resume

TINY = {"num_envs": 2, "frames_per_batch": 16, "minibatch_size": 8, "total_frames": 64}
TINY |= {"hidden": 4, "compile": False, "progress": False}


def in_place(trainer):
    trainer.batch["next", "reward"].add_(10)


def replaced(trainer):
    trainer.batch = trainer.batch.clone().set(
        ("next", "reward"), trainer.batch["next", "reward"] + 10
    )


@pytest.mark.parametrize("hook", [in_place, replaced])
@pytest.mark.parametrize(("algorithm", "env"), [("ppo", Counting), ("dqn", "CartPole-v1")])
def test_a_bonus_is_learned_from_but_not_logged(algorithm, env, hook):
    def run(*hooks):
        with TRAINERS[algorithm](env, **TINY | {"total_frames": 128}) as trainer:
            for own in hooks:
                trainer.add_hook("batch", own)
            return trainer.train()

    plain, helped = run(), run(hook)
    assert helped["return"] == helped["length"] > 1
    assert helped["grad_norm"] != plain["grad_norm"]


def test_a_bonus_in_self_play_is_not_logged():
    with TRAINERS["alphazero"]("native/TicTacToe", simulations=2, **TINY) as trainer:
        trainer.add_hook("batch", in_place)
        metrics = trainer.train()
    assert metrics["episodes"] > 0
    assert abs(metrics["return"]) <= 1


@pytest.mark.parametrize("compile", [False, True])
def test_a_learning_rate_that_a_hook_sets_holds(compile):
    def freeze(trainer):
        if trainer.frames == 16:
            trainer.learner.phases[0].optimizer.param_groups[0]["lr"] = 0.0
        seen.append(torch.cat([x.detach().flatten() for x in trainer.policy.parameters()]))

    seen = []
    with PPOTrainer("CartPole-v1", **TINY | {"compile": compile}) as trainer:
        trainer.add_hook("update", freeze)
        assert trainer.train()["lr"] == 0
    assert torch.equal(seen[0], seen[-1])


def test_a_scheduler_of_torchs_takes_the_learning_rate_over():
    with DQNTrainer("CartPole-v1", warmup_frames=0, **TINY) as trainer:
        halving = torch.optim.lr_scheduler.ExponentialLR(trainer.learner.phases[0].optimizer, 0.5)
        trainer.add_hook("update", lambda t: halving.step())
        assert trainer.train()["lr"] == pytest.approx(1e-3 / 8)


def half_of(trainer, *hooks):
    """Train to the end. `out`/../half is what a kill after the second batch would have left."""
    half = trainer.out.with_name("half")
    trainer.add_hook("batch", lambda t: t.frames == 48 and shutil.copytree(t.out, half))
    for event, hook in hooks:
        trainer.add_hook(event, hook)
    with trainer:
        trainer.train()
    return half


def assert_same_end(whole, resumed):
    with resumed:
        assert resumed.train()["frames"] == 64
    states = (x.learner.state_dict()["loss"] for x in (whole, resumed))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def through_numpy(trainer):
    trainer.batch["next", "reward"].numpy()[-1, -1] += 1


def shrink(trainer):
    [*trainer.policy.parameters()][-1].data[-1] += 0.01


def slow_down(trainer):
    trainer.learner.phases[0].optimizer.param_groups[0]["lr"] *= 0.5


def anneal(trainer):
    for module in trainer.learner.loss.modules():
        if hasattr(module, "entropy_coeff"):
            module.entropy_coeff = 1 / trainer.frames


def repeat_rows(trainer):
    trainer.replay.extend(trainer.replay[:][:, -2:].exclude("index"))


def freeze(trainer):
    next(trainer.policy.parameters()).requires_grad_(False)


class Fading:
    """A hook with a state."""

    bonus = 1.0

    def __call__(self, trainer):
        self.bonus /= 2
        trainer.batch["next", "reward"][0] += self.bonus

    def state_dict(self):
        return {"bonus": self.bonus}

    def load_state_dict(self, state):
        self.bonus = state["bonus"]


@pytest.mark.parametrize(
    ("algorithm", "event", "hook", "changed"),
    [
        ("ppo", "batch", in_place, "batch"),
        ("ppo", "batch", replaced, "batch"),
        ("ppo", "batch", through_numpy, "batch"),
        ("ppo", "batch", Fading, "batch"),
        ("ppo", "update", shrink, "weights"),
        ("ppo", "update", slow_down, "learning rate"),
        ("ppo", "update", anneal, "(weights|settings)"),
        ("dqn", "batch", in_place, "batch"),
        ("dqn", "update", repeat_rows, "replay buffer"),
    ],
)
def test_a_hook_that_changes_the_run_must_be_added_again(tmp_path, algorithm, event, hook, changed):
    make = hook if hook is Fading else lambda: hook
    own = {"replay": {"n_steps": 1}} if algorithm == "dqn" else {}
    whole = TRAINERS[algorithm](
        "CartPole-v1", out=tmp_path / "a", checkpoint_every=32, **TINY, **own
    )
    half = half_of(whole, (event, make()))
    config = (half / "config.yaml").read_text()
    with resume(half, total_frames=128, progress=False) as resumed:
        resumed.add_hook(event, lambda t: None)
        with pytest.raises(UsageError, match=f'its {changed}: .*"{event}", {hook.__name__}'):
            resumed.train()
    assert (half / "config.yaml").read_text() == config
    resumed = resume(half, progress=False)
    resumed.add_hook(event, make())
    assert_same_end(whole, resumed)
    assert (half / "config.yaml").read_text() == config


@pytest.mark.parametrize(
    ("hook", "every", "needed"), [(shrink, 32, False), (shrink, 0, True), (freeze, 32, True)]
)
def test_a_hook_for_the_start_is_needed_unless_a_checkpoint_has_its_work(
    tmp_path, hook, every, needed
):
    whole = PPOTrainer("CartPole-v1", out=tmp_path / "a", checkpoint_every=every, **TINY)
    resumed = resume(half_of(whole, ("start", hook)), progress=False)
    if needed:
        with pytest.raises(UsageError, match=hook.__name__):
            resumed.train()
        resumed.add_hook("start", hook)
    assert_same_end(whole, resumed)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_hooks_that_only_look_are_not_needed(tmp_path, algorithm, compile):
    def look(trainer):
        trainer.metrics["reward"] = trainer.batch["next", "reward"].mean().item()
        trainer.batch = trainer.batch.clone().set("note", torch.zeros(trainer.batch.shape))
        trainer.policy.load_state_dict(trainer.state_dict()["parts"]["policy"])
        trainer.evaluate(1)

    settings = TINY | {"compile": compile, "checkpoint_every": 32, "eval_every": 32}
    whole = TRAINERS[algorithm]("CartPole-v1", out=tmp_path / "a", eval_episodes=1, **settings)
    half = half_of(whole, ("batch", look), ("update", look))
    assert_same_end(whole, resume(half, progress=False))


def command(capsys, *words):
    with pytest.raises(SystemExit) as stopped:
        main([*map(str, words)])
    return stopped.value.code, capsys.readouterr().err


def test_the_command_names_a_missing_hook_and_can_go_without(tmp_path, capsys):
    whole = PPOTrainer("CartPole-v1", out=tmp_path / "a", checkpoint_every=32, **TINY)
    half = half_of(whole, ("batch", lambda t: t.batch["next", "reward"].mul_(2)))
    status, text = command(capsys, "resume", half)
    assert status == 2
    assert "<lambda with batch, mul_>" in text
    status, text = command(capsys, "train", "--config", half / "config.yaml")
    assert (status, "only Python can give" in text) == (2, True)
    assert command(capsys, "resume", half, "hooks=[]")[0] == 0
    assert "hooks" not in (half / "config.yaml").read_text()


class Curious(PPOTrainer):
    """Pays for actions that were seldom taken."""

    def __init__(self, env, weight=0.0, *, shape=abs, **settings):
        self.counts = collections.Counter()
        super().__init__(env, **settings)
        self.weight, self.shape, self.batches = weight, shape, 0

    def _learn(self, batch):
        self.counts.update(batch["action"].flatten().tolist())
        self.batches += 1
        batch["next", "reward"][0] += self.shape(self.weight) * self.batches / self.counts[0]
        return super()._learn(batch)


def test_a_subclass_goes_on_as_itself(tmp_path, capsys):
    whole = Curious("CartPole-v1", 5.0, out=tmp_path / "a", checkpoint_every=32, **TINY)
    half = half_of(whole)
    assert whole.metrics["return"] == whole.metrics["length"]
    with pytest.raises(UsageError, match=r"test_hooks.*Curious.*trainer=Curious.*--trust-code"):
        resume(half)
    assert command(capsys, "resume", half)[0] == 2
    with resume(half, trust_code=True) as imported:
        assert (type(imported).__name__, imported.weight, imported.batches) == ("Curious", 5, 2)
    with pytest.raises(UsageError, match="class of a ppo trainer"):
        resume(half, trainer=DQNTrainer)
    with resume(half, trainer=PPOTrainer) as plain:
        assert (type(plain), plain.frames) == (PPOTrainer, 32)
    assert load_policy(half).in_keys == ["observation"]
    assert_same_end(whole, resume(half, trainer=Curious, progress=False))


def test_a_subclass_without_a_name_is_passed_again_with_its_objects(tmp_path):
    class Local(Curious):
        extra = None

        def state_dict(self):
            return super().state_dict() | {"extra": self.frames}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            Local.extra = state["extra"]

    whole = Local("CartPole-v1", 2.5, shape=round, out=tmp_path / "a", checkpoint_every=32, **TINY)
    half = half_of(whole)
    with pytest.raises(UsageError, match=r"pass that class again, as trainer=Local$"):
        resume(half, trust_code=True)
    with pytest.raises(UsageError, match=r"trainer_kwargs=\{'shape'"):
        resume(half, trainer=Local)
    resumed = resume(half, trainer=Local, trainer_kwargs={"shape": round}, progress=False)
    assert Local.extra == 32
    assert_same_end(whole, resumed)
