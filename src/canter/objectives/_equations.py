"""The algorithms' equations, as functions of tensors. They know no keys, and reduce nothing."""

import math

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from canter.modules.distributions import masked

_BETA_RANGE = (1e-6, 1e6)  # from 0 or infinity, no factor would bring it back
_MAX_WEIGHT = 100


def distance(error: Tensor, kind: str) -> Tensor:
    """Each error's penalty, [...]: |e| for "l1", e^2 for "l2", and Huber's for "smooth_l1"."""
    if kind == "smooth_l1":
        return smooth_l1_loss(error, torch.zeros_like(error), reduction="none")
    return error.square() if kind == "l2" else error.abs()


def policy_gradient(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """The loss whose gradient is the policy's, -A log pi(a | s) (Williams 1992). All are [...]."""
    return -log_prob * advantage


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, epsilon: Tensor) -> Tensor:
    """PPO's pessimistic loss, -min(r A, clip(r, 1 - eps, 1 + eps) A) (Schulman et al. 2017, eq. 7).

    `log_ratio` is log r, the new policy's log-probability less the old. It, `advantage` and the
    result are [...], and `epsilon` is a scalar.

    >>> import torch
    >>> from canter.objectives import clipped_surrogate
    >>> clipped_surrogate(torch.tensor([2.0]).log(), torch.tensor([1.0]), torch.tensor(0.2))
    tensor([-1.2000])
    """
    # A good action gains nothing above 1 + eps, and a bad one nothing below 1 - eps. That is
    # clamped before the exponential, whose overflow would give a clipped step a NaN gradient.
    low, high = (-epsilon.clamp(max=1)).log1p(), epsilon.log1p()
    kept = torch.where(advantage >= 0, log_ratio.clamp(max=high), log_ratio.clamp(min=low))
    return -kept.exp() * advantage


def clipped_value_loss(
    value: Tensor, old: Tensor, target: Tensor, limit: Tensor, kind: str
) -> Tensor:
    """max(d(V - target), d(clip(V, old - limit, old + limit) - target)), with d a `distance`.

    `limit` is a scalar, and the other tensors are [...].
    """
    kept = old + (value - old).clamp(-limit, limit)
    return torch.maximum(distance(value - target, kind), distance(kept - target, kind))


def sampled_kl(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r, [...]. Its mean over the old policy's actions is KL(old, new)."""
    return log_ratio.expm1() - log_ratio


def adapted_kl_weight(beta: Tensor, kl: Tensor, target: Tensor, up: float, down: float) -> Tensor:
    """PPO's next penalty (Schulman et al. 2017, section 4). All are scalars.

    It is beta * up if kl > 1.5 target, beta * down if kl < target / 1.5, and otherwise beta.
    """
    factor = torch.where(kl > 1.5 * target, up, torch.where(kl < target / 1.5, down, 1.0))
    return (beta * factor).clamp(*_BETA_RANGE).where(beta > 0, 0)


def greedy_value(values: Tensor, chooser: Tensor, legal: Tensor | None = None) -> Tensor:
    """values[argmax of chooser over the legal actions] (van Hasselt et al. 2016, eq. 4).

    The arguments are [..., actions], and the result is [..., 1]. In plain DQN the two are one.
    """
    rating = chooser if legal is None else masked(chooser, legal)
    if chooser is values:
        return rating.amax(-1, keepdim=True)
    return values.gather(-1, rating.argmax(-1, keepdim=True))


def smoothed_action(
    action: Tensor, scale: Tensor, limit: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    """clip(a + clip(N(0, scale), -limit, limit), low, high) (Fujimoto et al. 2018, eq. 14).

    `action` and the result are [..., size]. The others are scalars or [size].
    """
    out = (action + (scale * torch.randn_like(action)).clamp(-limit, limit)).clamp(low, high)
    if out.shape != action.shape:
        raise ValueError(f"the bounds do not fit actions of shape {list(action.shape)}")
    return out


def soft_value(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """V(s) = Q(s, a) - alpha log pi(a | s), for a drawn from pi (Haarnoja et al. 2019, eq. 3).

    `q` and the result are [..., 1], `log_prob` is that or [...], and `alpha` is a scalar.
    """
    if log_prob.shape not in (q.shape, q.shape[:-1]):
        raise ValueError(
            f"the action's log-probability has shape {list(log_prob.shape)}, where "
            f"{list(q.shape)} is needed"
        )
    return q - alpha * log_prob.reshape(q.shape)


def temperature_loss(log_alpha: Tensor, log_prob: Tensor, target_entropy: Tensor) -> Tensor:
    """-log(alpha) (log pi(a | s) + target_entropy), [...] (after Haarnoja et al. 2019, eq. 18).

    It raises alpha while the entropy is below its target. No gradient reaches `log_prob`, [...].
    """
    return -log_alpha * (log_prob.detach() + target_entropy)


def expectation(log_probs: Tensor, values: Tensor) -> Tensor:
    """sum_a pi(a) values[a], [..., 1], from [..., actions]. Where pi is 0, values are unread."""
    if values.shape != log_probs.shape:
        raise ValueError(f"{list(values.shape)} values for {list(log_probs.shape)} actions")
    return (log_probs.exp() * values.where(log_probs > -math.inf, 0)).sum(-1, keepdim=True)


def expected_soft_value(log_probs: Tensor, q: Tensor, alpha: Tensor) -> Tensor:
    """V(s) = sum_a pi(a | s) (Q(s, a) - alpha log pi(a | s)) (Christodoulou 2019, eq. 10).

    `log_probs` and `q` are [..., actions], and the result is [..., 1].
    """
    return expectation(log_probs, q) - alpha * expectation(log_probs, log_probs)


def expectile_loss(error: Tensor, expectile: Tensor) -> Tensor:
    """|expectile - (e < 0)| e^2, [...] (Kostrikov et al. 2022, eq. 5)."""
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


def weighted_cloning(log_prob: Tensor, advantage: Tensor, beta: Tensor) -> Tensor:
    """-min(exp(beta A), 100) log pi(a | s), [...] (Kostrikov et al. 2022, eq. 7).

    `beta` is an inverse temperature, though `IQLLoss` calls it `temperature`, as TorchRL does.
    """
    return -(beta * advantage.detach()).exp().clamp(max=_MAX_WEIGHT) * log_prob


def conservative_gap(
    q: Tensor, proposed: Tensor, log_density: Tensor, temperature: Tensor
) -> Tensor:
    """T log sum_b exp((Q(s, b) - log p(b)) / T) - Q(s, a) (Kumar et al. 2020, eq. 4, appendix F).

    `q` and the result are [critics, ...]. `proposed`, [critics, samples, ...], holds Q of actions b
    that were drawn with `log_density`, [samples, ...].
    """
    return temperature * ((proposed - log_density) / temperature).logsumexp(1) - q


def truncated_atoms(quantiles: Tensor, dropped: int) -> Tensor:
    """All critics' quantiles but the highest `dropped` for each (Kuznetsov et al. 2020, eq. 11).

    `quantiles` is [critics, ..., M], and the result is [..., critics (M - dropped)], rising.
    """
    pooled = torch.cat(quantiles.unbind(), -1).sort(-1).values
    return pooled[..., : len(quantiles) * (quantiles.shape[-1] - dropped)]


def quantile_huber_loss(quantiles: Tensor, atoms: Tensor) -> Tensor:
    """The mean of |tau - (u < 0)| Huber(u), for u = atom - quantile (Dabney et al. 2018, eq. 10).

    `quantiles` [..., M] are those at tau = (m + 1/2) / M, `atoms` [..., K] are draws from the
    target, and the result is [...].
    """
    count = quantiles.shape[-1]
    tau = (torch.arange(count, device=atoms.device, dtype=atoms.dtype)[:, None] + 0.5) / count
    error = atoms[..., None, :] - quantiles[..., None]
    return (torch.where(error < 0, 1 - tau, tau) * distance(error, "smooth_l1")).mean((-2, -1))


def projected_distribution(probs: Tensor, atoms: Tensor, support: Tensor) -> Tensor:
    """Each atom's probability, shared between its neighbours (Bellemare et al. 2017, eq. 7).

    `probs`, `atoms` and the result are [..., N]. `support`, [N], rises in equal steps.
    """
    step = (support[-1] - support[0]) / (len(support) - 1)
    gaps = (atoms.clamp(support[0], support[-1])[..., None, :] - support[:, None]).abs()
    return ((1 - gaps / step).clamp(min=0) * probs[..., None, :]).sum(-1)
