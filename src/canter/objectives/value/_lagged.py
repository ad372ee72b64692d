"""Learning on-policy from batches that an older policy collected."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter.modules import _sampling
from canter.objectives._base import shaped
from canter.objectives.value import GAE
from canter.objectives.value._scan import scan
from canter.objectives.value.estimators import cuts


class LaggedGAE(GAE):
    """V-trace with lambda (Espeholt et al. 2018, remark 2), which without lag is GAE.

    With rho = min(1, the action's probability now / when it was taken), and the value target v:

    A[t] = r[t] + gamma V'[t] - V[t] + gamma lambda (v[t + 1] - V[t + 1])
    v[t] = V[t] + rho[t] A[t]

    The advantage is rho A. For a loss that has a ratio of its own, as PPO's has, it is A.
    """

    _unguarded = ("rho",)  # a new tensor for each batch, which no captured update reads

    lmbda: Tensor
    rho: Tensor  # for the next batch

    def __init__(self, gamma: float, lmbda: float, has_ratio: bool) -> None:
        super().__init__(gamma=gamma, lmbda=lmbda, value_network=None)
        self.has_ratio = has_ratio

    def _estimate(
        self, batch: TensorDictBase, value: Tensor, next_value: Tensor, time_dim: int | None
    ) -> tuple[Tensor, Tensor]:
        gamma, reward, done, terminated = self._outcome(batch)
        time = self._time(batch, time_dim)
        trace, done = self.lmbda * self.rho.roll(-1, time), cuts(batch, done, time)
        advantage = scan(gamma, trace, value, next_value, reward, done, terminated, time)
        weighted = self.rho * advantage
        return advantage if self.has_ratio else weighted, value + weighted


def truncated_ratio(
    actor: TensorDictModuleBase, batch: TensorDictBase, shape: torch.Size
) -> Tensor:
    """Rho for each action of the batch, in `shape`. `actor` is the present policy."""
    seen = batch.select(*actor.in_keys, strict=False)
    heads = _sampling.heads(actor.get_dist(seen), actor.dist_sample_keys)
    log_ratio = torch.zeros(())
    for (key, head), old_key in zip(heads.items(), actor.log_prob_keys, strict=True):
        new, old = _sampling.log_prob(head, batch, key), batch.get(old_key)
        log_ratio = log_ratio + shaped(new, shape, key) - shaped(old, shape, old_key)
    return log_ratio.clamp(max=0).exp()
