"""Action values that are fitted to targets from the batch."""

import dataclasses

from tensordict import TensorDictBase
from torch import Tensor

from canter._keys import Key
from canter.data.specs.base import Device
from canter.modules._sampling import required
from canter.objectives._base import shaped
from canter.objectives._equations import distance
from canter.objectives._networks import Network
from canter.objectives.dqn import DQNLoss


class QRegressionLoss(DQNLoss):
    """`"loss"` is the distance of Q(s, a) from the batch's `"value_target"`, as in PQN.

    >>> import torch
    >>> from canter.envs import GymEnv
    >>> from canter.modules import QValueActor
    >>> from canter.objectives import QRegressionLoss
    >>> env = GymEnv("CartPole-v1")
    >>> loss = QRegressionLoss(QValueActor(torch.nn.Linear(4, 2), spec=env.action_spec))
    >>> loss(env.rollout(5).set("value_target", torch.ones(5, 1)))["loss"].backward()
    """

    @dataclasses.dataclass
    class _AcceptedKeys(DQNLoss._AcceptedKeys):
        value_target: Key = "value_target"

    def __init__(
        self,
        value_network: Network,
        *,
        loss_function: str = "l2",
        reduction: str | None = None,
        device: Device = None,
    ) -> None:
        options = {"loss_function": loss_function, "reduction": reduction, "device": device}
        super().__init__(value_network, delay_value=False, **options)  # type: ignore[arg-type]

    def loss(self, tensordict: TensorDictBase) -> Tensor:
        batch, key = self._filled(tensordict), self.tensor_keys.value_target
        q = self._chosen(self._values(self.value_network, batch), batch)
        error = q - shaped(required(batch, key).detach(), q.shape, key)
        return self._term(distance(error, self.loss_function), batch)
