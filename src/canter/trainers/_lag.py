"""Learning on-policy from batches that an older policy collected."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._keys import align
from canter.modules import _sampling
from canter.objectives._base import shaped
from canter.objectives.value import GAE
from canter.objectives.value._scan import scan
from canter.objectives.value.estimators import cuts
from canter.objectives.value.functional import td0_return_estimate


class LaggedGAE(GAE):
    """V-trace with lambda (Espeholt et al. 2018, remark 2), which without lag is GAE.

    With rho = min(1, the action's probability now / when it was taken):

    A[t] = rho[t] (r[t] + gamma V'[t] - V[t] + gamma lambda A[t + 1])
    """

    lmbda: Tensor
    rho: Tensor  # for the next batch

    def _estimate(
        self, batch: TensorDictBase, value: Tensor, next_value: Tensor, time_dim: int | None
    ) -> tuple[Tensor, Tensor]:
        gamma, reward, done, terminated = self._outcome(batch)
        rho, time, zero = self.rho, self._time(batch, time_dim), torch.zeros_like(reward)
        step = rho * (td0_return_estimate(gamma, next_value, reward, terminated) - value)
        advantage = scan(
            gamma, self.lmbda * rho, zero, zero, step, cuts(batch, done, time), terminated, time
        )
        return advantage, value + advantage


def catch_up(actor: Any, batch: TensorDictBase, shape: torch.Size, real: Tensor | None) -> Tensor:
    """Give the batch the present policy's log-probabilities, and return rho in `shape`.

    PPO then keeps its steps near the present policy, and the lag is weighed in once, by rho
    (Hilton et al. 2022).
    """
    seen = batch.select(*actor.in_keys, strict=False)
    heads = _sampling.heads(actor.get_dist(seen), actor.dist_sample_keys)
    log_ratio = torch.zeros(())
    for (key, head), old_key in zip(heads.items(), actor.log_prob_keys, strict=True):
        old = batch.get(old_key)
        new = shaped(_sampling.log_prob(head, batch, key), old.shape, key)
        if real is not None:  # the action in a row of padding may be an illegal one
            new = new.where(align(real, old), old)
        batch.set(old_key, new)
        log_ratio = log_ratio + shaped(new - old, shape, old_key)
    return log_ratio.clamp(max=0).exp()
