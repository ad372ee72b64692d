"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter.data.specs.base import Device
from canter.objectives._networks import Network, checked
from canter.objectives._off_policy import OffPolicyLoss


class DDPGLoss(OffPolicyLoss):
    """`loss_actor` is -Q(s, pi(s)), and `loss_value` the distance of Q(s, a) from its target.

    The squared error is added to the batch as `"td_error"`.

    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, Actor, ValueOperator
    >>> from canter.objectives import DDPGLoss
    >>> loss = DDPGLoss(Actor(MLP(3, 1)), ValueOperator(MLP(4, 1), ["observation", "action"]))
    >>> out = loss(GymEnv("Pendulum-v1").rollout(5))
    >>> (out["loss_actor"] + out["loss_value"]).backward()
    """

    def __init__(
        self,
        actor_network: Network,
        value_network: Network,
        *,
        loss_function: str = "l2",
        delay_actor: bool = False,
        delay_value: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        use_prioritized_weights: bool | str = "auto",
        device: Device = None,
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self.actor_network = checked(actor_network, "actor_network")
        self.value_network = checked(value_network, "value_network")
        self.delay_actor, self.delay_value = delay_actor, delay_value
        self.separate_losses = separate_losses
        self._make_targets(actor_network=delay_actor, value_network=delay_value)
        self._finish(device)
        self._follow_action_key(value_network)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch = self._filled(tensordict)
        out = {"loss_actor": self._actor(batch)}
        out["loss_value"], q, target = self._critic(batch, tensordict)
        out["td_error"] = self._average(tensordict.get(self.tensor_keys.priority), batch)
        for name, values in (("pred_value", q), ("target_value", target)):
            out[name], out[f"{name}_max"] = (
                self._average(values, batch),
                self._largest(values, batch),
            )
        return self._output(out, tensordict)

    def loss_actor(self, tensordict: TensorDictBase) -> Tensor:
        return self._actor(self._filled(tensordict))

    def loss_value(self, tensordict: TensorDictBase) -> Tensor:
        return self._critic(self._filled(tensordict), tensordict)[0]

    def _actor(self, batch: TensorDictBase) -> Tensor:
        action = self._act(self.actor_network, batch)
        return self._term(-self._q(self.value_network, batch, action, stop_gradient=True), batch)

    def _critic(self, batch: TensorDictBase, out: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """The term, the values and their targets."""
        with torch.no_grad(), self._as_targets("actor_network", "value_network"):
            next_batch = self._following(batch)
            action = self._act(self._target("actor_network"), next_batch)
            target = self._returns(
                batch, self._q(self._target("value_network"), next_batch, action)
            )
        q = self._stored_q(self.value_network, batch)
        return self._bellman(q, target, batch, out), q, target
