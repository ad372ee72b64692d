"""The DQN recipe."""

from typing import Any, ClassVar

from pydantic import Field

from canter.modules import EGreedyModule
from canter.objectives import DQNLoss, HardUpdate, LossModule
from canter.trainers._config.base import Count, Number
from canter.trainers._loops.agent import Memory, Schedule, defaults
from canter.trainers._loops.off_policy import SMALL, OffPolicy, OffPolicyConfig, Replay
from canter.trainers._networks.border import Border
from canter.trainers._networks.critics import q_actor
from canter.trainers._phase import Phase


@defaults(
    total_frames=300_000,
    num_envs=8,
    frames_per_batch=64,
    minibatch_size=128,
    updates_per_frame=0.25,
    hidden=(128, 128),
    tau=0.02,
    max_grad_norm=10.0,
    schedule=Schedule(lr="linear"),
    replay=Replay(capacity=100_000, n_steps=3),
)
class DQNConfig(Memory, OffPolicyConfig):
    """DQN's settings.

    >>> from canter.trainers import DQNConfig
    >>> DQNConfig(replay={"prioritized": True}).replay.n_steps
    3
    """

    double: bool = True
    """Let the online network choose the next action, and the target network value it."""
    dueling: bool = True
    """Split the network's output into a state's value and the actions' advantages."""
    target_every: Count | None = Field(None, ge=1)
    """Copy the target network after so many updates, and do not move it by `tau`."""
    final_epsilon: Number = Field(0.02, ge=0, le=1)
    """The chance of a random action in the end. It starts at 1."""
    exploration_fraction: Number = Field(0.2, gt=0, le=1)
    """The share of the schedule over which that chance falls."""


class DQNTrainer(OffPolicy):
    """Deep Q-learning, for one Discrete action. It is used like `PPOTrainer`.

    >>> from canter.trainers import DQNTrainer
    >>> trainer = DQNTrainer("CartPole-v1", total_frames=256, progress=False)
    >>> trainer.train()["frames"], len(trainer.replay), trainer.learner.updates
    (256, 256, 32)
    """

    _algorithm, _config_class, _update_seconds = "dqn", DQNConfig, 2.5e-3
    _columns = ("loss", "epsilon", "grad_norm", "lr")
    _defaults: ClassVar[Any] = {
        "small": SMALL | {"total_frames": 150_000, "replay": {"n_steps": 10}},
        "images": {"total_frames": 1_000_000, "lr": 1e-4, "target_every": 500},
    }

    _actor = staticmethod(q_actor)

    def _loss_of(self, actor: Any, border: Border) -> LossModule:
        # Huber's loss, the paper's, would discount the rare large errors at an episode's end.
        return self._new_loss(
            DQNLoss,
            actor,
            loss_function="l2",
            double_dqn=self.config.double,
            action_space="categorical",
        )

    def _phases(self, loss: Any) -> list[Phase]:
        if (every := self.config.target_every) is None:
            return super()._phases(loss)
        self._stateful["target"] = copier = HardUpdate(loss, value_network_update_interval=every)
        optimizer = self._adam(loss.parameters())
        return [Phase(optimizer, None, self.config.max_grad_norm, after=copier.step)]

    def _explorer(self, border: Border) -> EGreedyModule:
        return EGreedyModule(border.spec, action_mask_key=border.mask)

    def _explore(self, frames: int) -> dict[str, float]:
        done = min(self._done(frames) / self.config.exploration_fraction, 1)
        epsilon = 1 - (1 - self.config.final_epsilon) * done
        self._exploring.eps.fill_(epsilon)
        return {"epsilon": epsilon}
