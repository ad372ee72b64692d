"""Hooks and subclasses that change what a recipe learns."""

import pytest
import torch
from toys import Counting

from canter.trainers import DQNTrainer, PPOTrainer
from canter.trainers._recipes.registry import RECIPES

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
        with RECIPES[algorithm](env, **TINY | {"total_frames": 128}) as trainer:
            for own in hooks:
                trainer.add_hook("batch", own)
            return trainer.train()

    plain, helped = run(), run(hook)
    assert helped["return"] == helped["length"] > 1
    assert helped["grad_norm"] != plain["grad_norm"]


def test_a_bonus_in_self_play_is_not_logged():
    with RECIPES["alphazero"]("native/TicTacToe", simulations=2, **TINY) as trainer:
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
