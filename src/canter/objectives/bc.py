"""Behaviour cloning (Pomerleau 1991)."""

import dataclasses

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Key
from canter.data.specs.base import Device
from canter.modules import _sampling
from canter.modules.actors import with_distribution
from canter.objectives._base import joint_log_prob, shaped
from canter.objectives._equations import distance
from canter.objectives._networks import Network, checked, distribution, read
from canter.objectives.common import DISTANCES, LossModule, one_of


class BCLoss(LossModule):
    """`loss_bc` makes the actor take the data's actions.

    For a stochastic actor it is -log pi(a | s). For another, or with a `loss_function` ("l1", "l2"
    or "smooth_l1"), it is the distance of the actor's most typical action from the data's.

    >>> from canter.envs import GymEnv
    >>> from canter.modules import MLP, Actor
    >>> from canter.objectives import BCLoss
    >>> BCLoss(Actor(MLP(3, 1)))(GymEnv("Pendulum-v1").rollout(5))["loss_bc"].backward()
    """

    @dataclasses.dataclass
    class _AcceptedKeys:
        action: Key = "action"
        priority_weight: Key = "priority_weight"

    def __init__(
        self,
        actor_network: Network,
        *,
        loss_function: str | None = None,
        reduction: str | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.actor_network = actor = with_distribution(checked(actor_network, "actor_network"))
        if loss_function is None and not hasattr(actor, "get_dist"):
            loss_function = "l2"
        kind = "l2" if loss_function == "mse" else loss_function
        self.loss_function = kind and one_of("loss_function", kind, DISTANCES)
        if hasattr(actor, "dist_sample_keys"):
            self.set_keys(action=actor.dist_sample_keys[0])
        self._finish(device)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        return TensorDict(loss_bc=self.loss_bc(tensordict))

    def loss_bc(self, tensordict: TensorDictBase) -> Tensor:
        batch, actor, key = self._filled(tensordict), self.actor_network, self.tensor_keys.action
        if self.loss_function is None:
            keys = [key, *actor.dist_sample_keys[1:]]
            heads = _sampling.heads(distribution(actor, batch)[0], keys)
            return self._term(-joint_log_prob(heads, batch), batch)
        with set_interaction_type(InteractionType.DETERMINISTIC):
            action = read(actor, batch, key)
        if not action.is_floating_point():
            raise UsageError("a discrete action has no distance: clone it with a stochastic actor")
        taken = shaped(_sampling.required(batch, key).detach(), action.shape, key)
        return self._term(distance(action - taken, self.loss_function), batch)
