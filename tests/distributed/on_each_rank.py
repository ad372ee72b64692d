"""The program that test_torchrun.py has torchrun start twice. It fails if a check does."""

import contextlib
import copy
import csv
import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from toys import critic, discrete_actor

from canter import _ranks
from canter._errors import NonFiniteError, UsageError
from canter.cli import main
from canter.distributed import sync_normalizers
from canter.envs import GymEnv, TransformedEnv, VecNorm
from canter.modules import QValueActor
from canter.objectives import ClipPPOLoss, DQNLoss, SoftUpdate
from canter.trainers import (
    A2CTrainer,
    AlphaZeroTrainer,
    Learner,
    Phase,
    PPOTrainer,
    SACTrainer,
    resume,
)

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])
# The ranks meet in a file: torch's usual store listens on every interface, and asks DNS for names.
torch.distributed.init_process_group = partial(
    torch.distributed.init_process_group,
    init_method=f"file://{FOLDER}/store",
    world_size=2,
    rank=RANK,
)


def tensors(module):
    return {k: x for k, x in module.state_dict().items() if isinstance(x, torch.Tensor)}


def assert_alike_on_both(module):
    for name, value in tensors(module).items():
        assert torch.equal(*_ranks.of_each(value.double())), name


def a_recipe_learns_as_one_process_does_from_the_same_frames():
    """The first check, because it trains alone before the ranks have joined."""
    settings = {"total_frames": 256, "frames_per_batch": 64, "num_envs": 4, "progress": False}
    batches = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORLD_SIZE", "1")
        alone = A2CTrainer("CartPole-v1", **settings)
        alone.add_hook("batch", lambda trainer: batches.append(trainer.batch))
        expected = alone.train()
    shared, own = A2CTrainer("CartPole-v1", **settings), []

    def swap(batch):
        own.append(batch)
        return batches[len(own) - 1].chunk(2)[RANK]

    shared.collector.own.postproc = swap
    metrics = shared.train()
    assert [batch.shape for batch in own] == [(2, 16)] * 4
    assert not torch.equal(*_ranks.of_each(own[0]["observation"][:, 0]))
    assert not torch.equal(*_ranks.of_each(own[0]["action"]))
    assert expected["episodes"] > 0
    assert metrics | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, rel=1e-4, abs=1e-6)
    assert_alike_on_both(shared.policy)
    weights = [
        {k: x for k, x in tensors(trainer.policy).items() if not k.endswith("count")}
        for trainer in (shared, alone)
    ]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


def ppo():
    loss = ClipPPOLoss(discrete_actor(), critic())
    return loss, lambda loss: [Phase(torch.optim.Adam(loss.parameters(), 0.01), None, 0.1)]


def dqn():
    def phases(loss):  # unlike Adam, plain descent shows a gradient's scale
        return [
            Phase(torch.optim.SGD(loss.parameters(), 0.1), after=SoftUpdate(loss, tau=0.3).step)
        ]

    network = QValueActor(nn.Linear(4, 2), in_keys=["observation"], action_space="categorical")
    return DQNLoss(network, action_space="categorical"), phases


def two_ranks_equal_one_with_the_doubled_batch():
    for make, compile in [(ppo, False), (ppo, True), (dqn, False), (dqn, True)]:
        torch.manual_seed(RANK)
        loss, phases = make()
        learner = Learner(loss, phases(loss), compile=compile)
        assert_alike_on_both(loss)
        twin = copy.deepcopy(loss)
        alone = Learner(twin, phases(twin), distributed=False)
        torch.manual_seed(7)
        for _ in range(5):
            after = {"observation": torch.randn(32, 4), "reward": torch.randn(32, 1)}
            after |= dict.fromkeys(["done", "terminated"], torch.rand(32, 1) < 0.2)
            batch = TensorDict(
                observation=torch.randn(32, 4),
                action=torch.randint(2, (32,)),
                action_log_prob=-torch.rand(32),
                advantage=torch.randn(32, 1),
                value_target=torch.randn(32, 1),
                collector={"mask": torch.rand(32) < torch.linspace(0.2, 1, 32)},  # unevenly
                next=after,
                batch_size=[32],
            )
            got, expected = learner.update(batch.chunk(2)[RANK]), alone.update(batch)
            for name in expected.keys():  # noqa: SIM118
                if name.startswith(("loss", "grad_norm")):
                    torch.testing.assert_close(got[name], expected[name])
        assert learner.captured == compile
        assert_alike_on_both(loss)
        torch.testing.assert_close(tensors(loss), tensors(twin))


class Branching(nn.Module):
    def __init__(self, width=1):
        super().__init__()
        self.norm = nn.BatchNorm1d(width)
        self.one_rank, self.no_rank = (nn.Parameter(torch.ones(())) for _ in range(2))

    def forward(self, batch):
        return self.norm(batch["x"]).square().mean() + (self.one_rank if RANK else 0)


def what_differs_between_ranks_is_agreed_or_refused():
    def learner_of(loss):
        return Learner(loss, torch.optim.SGD(loss.parameters(), 1.0, weight_decay=0.25))

    learner = learner_of(loss := Branching())
    learner.update(batch := TensorDict(x=torch.tensor([[0.0], [2.0]]) + 10 * RANK, batch_size=[2]))
    assert (loss.one_rank.item(), loss.no_rank.item()) == (1 - 0.5 - 0.25, 1)
    assert loss.norm.running_mean.item() == pytest.approx(0.1 * 6)
    before = copy.deepcopy(dict(loss.named_parameters()))
    with pytest.raises(NonFiniteError):
        learner.update(batch / RANK)
    torch.testing.assert_close(dict(loss.named_parameters()), before, rtol=0, atol=0)
    with pytest.raises(UsageError, match="as many updates"):
        learner.fit(batch.repeat(1 + RANK), epochs=1, minibatch_size=2)
    with pytest.raises(UsageError, match="different networks"):
        learner_of(Branching(1 + RANK))
    with pytest.raises(UsageError, match="the same settings"):
        PPOTrainer("CartPole-v1", seed=RANK)
    with pytest.raises(UsageError, match="num_envs=3 must be a multiple of ranks=2"):
        PPOTrainer("CartPole-v1", num_envs=3)
    with pytest.raises(UsageError, match="alphazero runs in one process"):
        AlphaZeroTrainer("native/TicTacToe")


def normalizers_hold_what_all_ranks_saw():
    env = TransformedEnv(GymEnv("Pendulum-v1"), norm := VecNorm(["observation"], ["z"], decay=1.0))
    env.set_seed(RANK)
    seen = []
    for steps in (5, 9):
        data = env.rollout(steps)
        seen += [data["observation"][:1], data["next", "observation"]]
        sync_normalizers(env)
    seen = _ranks.of_each(torch.cat(seen)).flatten(0, 1).double()
    torch.testing.assert_close(norm.loc["observation"], seen.mean(0))
    torch.testing.assert_close(norm.scale["observation"], seen.std(0, correction=0))
    assert_alike_on_both(norm)


def a_run_that_one_rank_stops_resumes_exactly():
    ppo = {"num_envs": 4, "minibatch_size": 16, "transforms": [{"name": "VecNorm"}]}
    sac = {"warmup_frames": 64, "updates_per_frame": 0.1, "normalize_observations": True}
    common = {"total_frames": 192, "frames_per_batch": 32, "hidden": (8,), "progress": False}
    for name, recipe, own in [("ppo", PPOTrainer, ppo), ("sac", SACTrainer, sac)]:
        (whole := recipe("Pendulum-v1", **common, **own)).train()
        assert_alike_on_both(whole.policy)
        for value in whole._data.weights().values():
            assert torch.equal(*_ranks.of_each(value.double()))
        out = FOLDER / name
        first = recipe("Pendulum-v1", out=out, checkpoint_every=32, **common, **own)
        first.add_hook("update", lambda trainer: RANK and trainer.stop(), every=128)
        assert first.train()["frames"] == 128
        with _ranks.together():
            if RANK:
                (out / f"checkpoints/{128:014}/rank-1/state.safetensors").unlink()
        with pytest.warns(UserWarning, match="damaged.*going back to frame 96"):
            second = resume(out, progress=False)
        second.train()
        torch.testing.assert_close(second._data.weights(), whole._data.weights(), rtol=0, atol=0)
        with (out / "metrics.csv").open() as file:
            assert [int(row["frames"]) for row in csv.DictReader(file)] == [*range(32, 193, 32)]
    with pytest.raises(UsageError, match="already exists"):
        PPOTrainer("CartPole-v1", out=FOLDER / "ppo")


def ranks_that_would_share_a_gpu_are_refused():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "get_backend_config", lambda: "cpu:gloo,cuda:nccl")
        for visible, gpus, device, is_shared in [
            ("", 1, "cuda", True),
            ("", 1, "cpu", False),
            ("", 2, "cuda", False),
            ("", 2, "cuda:0", True),
            ("3", 1, "cuda", True),
            (str(RANK), 1, "cuda", False),
        ]:
            patch.setenv("CUDA_VISIBLE_DEVICES", visible)
            patch.setattr(torch.cuda, "device_count", partial(int, gpus))
            patch.setattr(torch.cuda, "current_device", partial(int, RANK % gpus))
            refused = pytest.raises(UsageError, match=r"2 ranks would share 1 GPU.*nproc-per-node")
            with refused if is_shared else contextlib.nullcontext():
                _ranks.refuse_shared_gpu(device)
            _ranks.refuse_shared_gpu.cache_clear()


def the_command_line_makes_one_run():
    os.chdir(FOLDER)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["train", "dqn", "CartPole-v1", "total_frames=256", "eval_episodes=1"])


a_recipe_learns_as_one_process_does_from_the_same_frames()
two_ranks_equal_one_with_the_doubled_batch()
what_differs_between_ranks_is_agreed_or_refused()
normalizers_hold_what_all_ranks_saw()
a_run_that_one_rank_stops_resumes_exactly()
ranks_that_would_share_a_gpu_are_refused()
the_command_line_makes_one_run()
