"""V-trace, for data from a policy that lags the present one (Espeholt et al. 2018)."""

import dataclasses
import math

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter._keys import Key
from canter.data.specs.base import Device
from canter.modules import _sampling
from canter.objectives._base import real_rows, shaped, standardize, stochastic
from canter.objectives.value._scan import Factor
from canter.objectives.value.estimators import ValueEstimator
from canter.objectives.value.functional import vtrace_advantage_estimate


class VTrace(ValueEstimator):
    """Advantages and value targets, corrected by truncated importance weights.

    The batch needs the `"action_log_prob"` of the policy that collected it. `actor_network` is the
    present policy. `average_adv` standardises the advantages. They already carry an importance
    weight, so they are meant for `A2CLoss` or `ReinforceLoss`.

    >>> from tensordict.nn import TensorDictModule
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
    >>> from canter.objectives.value import VTrace
    >>> net = TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"])
    >>> actor = ProbabilisticActor(
    ...     net, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True
    ... )
    >>> critic = ValueOperator(nn.Linear(4, 1))
    >>> vtrace = VTrace(gamma=0.99, actor_network=actor, value_network=critic)
    >>> vtrace(GymEnv("CartPole-v1").rollout(5, actor))["advantage"].shape
    torch.Size([5, 1])
    """

    @dataclasses.dataclass
    class _AcceptedKeys(ValueEstimator._AcceptedKeys):
        sample_log_prob: Key | None = None  # by default, the key that the actor writes

    rho_thresh: Tensor
    c_thresh: Tensor

    def __init__(
        self,
        *,
        gamma: Factor,
        actor_network: TensorDictModuleBase,
        value_network: TensorDictModuleBase | None,
        rho_thresh: Factor = 1.0,
        c_thresh: Factor = 1.0,
        average_adv: bool = False,
        differentiable: bool = False,
        time_dim: int | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(
            gamma=gamma,
            value_network=value_network,
            differentiable=differentiable,
            time_dim=time_dim,
        )
        self.actor_network, self.average_adv = stochastic(actor_network, "V-trace"), average_adv
        self._setting("rho_thresh", rho_thresh, 0, math.inf)
        self._setting("c_thresh", c_thresh, 0, math.inf)
        self.to(device)

    def _estimate(
        self, batch: TensorDictBase, value: Tensor, next_value: Tensor, time_dim: int | None
    ) -> tuple[Tensor, Tensor]:
        actor, time = self.actor_network, self._time(batch, time_dim)
        gamma, reward, done, terminated = self._outcome(batch)
        heads = _sampling.heads(actor.get_dist(batch.copy()), actor.dist_sample_keys)
        renamed = self.tensor_keys.sample_log_prob
        old_keys = [renamed] if renamed and len(heads) == 1 else actor.log_prob_keys
        log_ratio = reward.new_zeros(())
        for (key, head), old_key in zip(heads.items(), old_keys, strict=True):
            new, old = _sampling.log_prob(head, batch, key), _sampling.required(batch, old_key)
            change = shaped(new, reward.shape, key) - shaped(old, reward.shape, old_key)
            log_ratio = log_ratio + change.detach()
        advantage, target = vtrace_advantage_estimate(
            gamma,
            log_ratio,
            log_ratio.new_zeros(reward.shape),
            value,
            next_value,
            reward,
            self._cuts(batch, done, time),
            terminated,
            self.rho_thresh.to(reward),
            self.c_thresh.to(reward),
            time,
        )
        return standardize(advantage, real_rows(batch)) if self.average_adv else advantage, target

    def _target(self, batch: TensorDictBase, next_value: Tensor, time_dim: int | None) -> Tensor:
        return self._estimate(batch, self._value(batch), next_value, time_dim)[1]
