"""A `Trainer` that is made of a collector, a loss and an optimiser."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from canter._errors import UsageError
from canter.collectors import Collector
from canter.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
from canter.envs import GymEnv, StepCounter
from canter.modules import MLP, QValueActor
from canter.objectives import DQNLoss, SoftUpdate
from canter.record.loggers import CSVLogger
from canter.trainers import (
    LogScalar,
    LogValidationReward,
    OptimizerHook,
    ReplayBufferTrainer,
    Trainer,
    UpdateWeights,
)


class Square(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        nn.init.ones_(self.weight), nn.init.ones_(self.bias)

    def forward(self, batch):
        return TensorDict(loss_a=self.weight.square().sum(), loss_b=self.bias.square().sum())


def plain(loss, optimizer, **options):
    collector = Collector(GymEnv("CartPole-v1"), frames_per_batch=5, init_random_frames=5)
    options = {"total_frames": 15, "frame_skip": 1, "optim_steps_per_batch": 2} | options
    return Trainer(
        collector=collector, loss_module=loss, optimizer=optimizer, progress_bar=False, **options
    )


def test_ops_run_in_order_and_steps_wait_for_the_random_frames():
    loss, seen = Square(), []
    trainer = plain(loss, torch.optim.SGD(loss.parameters(), 0.25))
    for place in ("post_steps", "post_optim", "process_optim_batch", "batch_process"):
        trainer.register_op(place, lambda *batch, name: seen.append(name), name=place[:6])
    trainer.train()
    learning = ["batch_", *["proces", "post_o"] * 2, "post_s"]
    assert seen == ["batch_", "post_s", *learning, *learning]
    assert (loss.weight.item(), trainer.collected_frames) == (0.5**4, 15)
    with pytest.raises(UsageError, match='nearest is "post_optim"'):
        trainer.register_op("post_optimm", print)


@pytest.mark.parametrize(("by_norm", "step"), [(True, 0.1 / 2**0.5), (False, 0.1)])
def test_gradients_are_clipped_by_norm_or_by_value(by_norm, step):
    loss = Square()
    options = {"clip_norm": 0.1, "clip_grad_norm": by_norm, "total_frames": 10}
    plain(loss, torch.optim.SGD(loss.parameters(), 1), **options).train()
    assert loss.bias.item() == pytest.approx(1 - 2 * step, rel=1e-4)


def test_each_optimiser_has_its_own_terms():
    trainer = plain(loss := Square(), None)
    OptimizerHook(torch.optim.SGD([loss.weight], 0.25), ["loss_a"]).register(trainer)
    OptimizerHook(torch.optim.SGD([loss.bias], 0.5), ["loss_b"]).register(trainer)
    trainer.train()
    assert (loss.weight.item(), loss.bias.item()) == (0.5**4, 0)


def q_learning(frames, folder):
    torch.manual_seed(0)
    env = GymEnv("CartPole-v1")
    loss = DQNLoss(actor := QValueActor(MLP(4, 2, 1, 8), spec=env.action_spec))
    trainer = Trainer(
        collector=(collector := Collector(env, actor, frames_per_batch=20)),
        total_frames=frames,
        frame_skip=1,
        optim_steps_per_batch=3,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 0.01),
        logger=CSVLogger("log", folder),
        log_interval=1,
        seed=0,
        progress_bar=False,
        save_trainer_file=folder / "trainer",
    )
    buffer = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=LazyTensorStorage(100))
    ReplayBufferTrainer(buffer, 8).register(trainer)
    UpdateWeights(collector, 1).register(trainer)
    LogScalar(logname="reward").register(trainer)
    short = GymEnv("CartPole-v1").append_transform(StepCounter(4))
    LogValidationReward(
        record_interval=2, record_frames=9, policy_exploration=actor, environment=short
    ).register(trainer)
    trainer.register_op("post_optim", SoftUpdate(loss, tau=0.1).step)
    return trainer, buffer


def test_it_logs_and_goes_on_from_its_file_to_the_same_weights(tmp_path):
    whole, buffer = q_learning(80, tmp_path / "a")
    whole.train()
    whole.logger.flush()
    assert len(buffer.sample(50)["priority_weight"].unique()) > 1
    logs = {file.stem: file.read_text().split() for file in (tmp_path / "a").rglob("*.csv")}
    assert logs["reward"] == ["20,1.0", "40,1.0", "60,1.0", "80,1.0"]
    assert logs["total_r_evaluation"] == ["20,4.0", "60,4.0"]
    q_learning(40, tmp_path / "b")[0].train()
    later = q_learning(80, tmp_path / "b")[0]
    later.load_from_file(tmp_path / "b/trainer").train()
    states = (own.loss_module.state_dict() for own in (whole, later))
    torch.testing.assert_close(*states, atol=0, rtol=0)
