"""Modules that follow a policy and make its action more random.

They act only if the exploration type is RANDOM or unset. All that changes is held in buffers, so a
captured policy sees it and `state_dict` saves it.
"""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, interaction_type
from torch import Tensor

from canter._errors import UsageError
from canter._keys import Key, align, as_key, as_keys, as_path, show, sibling, suffixed
from canter.data import Bounded
from canter.data.specs.base import Device, TensorSpec
from canter.data.specs.discrete import Choice
from canter.modules._sampling import PRE_TANH, required
from canter.modules.actors import action_spec_of


class _Exploration(TensorDictModuleBase):
    """Has a level, the buffer `name`, that `step` moves from `<name>_init` to `<name>_end`."""

    frames: Tensor
    low: Tensor | None
    high: Tensor | None

    def __init__(
        self, spec: object, action_key: Key, name: str, start: float, end: float, steps: int
    ) -> None:
        super().__init__()
        if not 0 <= end <= start < math.inf:
            raise UsageError(f"need 0 <= {name}_end <= {name}_init, got {end} and {start}")
        if not steps > 0:
            raise UsageError(f"annealing_num_steps must be above 0, got {steps}")
        self.action_key = as_key(action_key)
        self.in_keys, self.out_keys = [self.action_key], [self.action_key]
        self.spec = action_spec_of(spec, self.action_key)
        self.annealing_num_steps, self._level = steps, name
        for suffix, value in (("_init", start), ("_end", end), ("", start)):
            self.register_buffer(name + suffix, torch.tensor(float(value)))
        self.register_buffer("frames", torch.tensor(0))
        for side in ("low", "high"):
            bound = getattr(self.spec, side).clone() if isinstance(self.spec, Bounded) else None
            self.register_buffer(side, bound, persistent=False)

    def __setattr__(self, name: str, value: Any) -> None:
        """A number goes into the buffer of that name, where a captured policy sees it."""
        buffer = vars(self).get("_buffers", {}).get(name)
        if buffer is not None and isinstance(value, int | float):
            buffer.fill_(value)
        else:
            super().__setattr__(name, value)

    def step(self, frames: int = 1) -> None:
        """Move along the schedule by so many frames."""
        level, start, end = (getattr(self, self._level + x) for x in ("", "_init", "_end"))
        share = (self.frames.add_(frames) / self.annealing_num_steps).clamp(0, 1)
        level.copy_(start.lerp(end, share.to(start.dtype)))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if interaction_type() not in (InteractionType.RANDOM, None):
            return tensordict
        action = required(tensordict, self.action_key)
        if (
            self.spec is not None
            and action.shape[action.ndim - self.spec.ndim :] != self.spec.shape
        ):
            raise ValueError(
                f"{show(self.action_key)} has shape {list(action.shape)}, "
                f"which does not end in the spec's {list(self.spec.shape)}"
            )
        tensordict.pop(suffixed(self.action_key, PRE_TANH), None)  # it is of the action before
        return tensordict.set(self.action_key, self._explore(action, tensordict))

    def _explore(self, action: Tensor, tensordict: TensorDictBase) -> Tensor:
        raise NotImplementedError

    def _within(self, action: Tensor) -> Tensor:
        return action if self.low is None else action.clamp(self.low, self.high)

    def _needs_floats(self) -> None:
        if self.spec is not None and not self.spec.dtype.is_floating_point:
            raise UsageError(f"noise cannot be added to a {self.spec}: use EGreedyModule")


class EGreedyModule(_Exploration):
    """With probability `eps`, replaces the action by a random one.

    It is legal under `action_mask_key`, or under an `"action_mask"` beside the action. Each env
    decides for itself, and so does each agent in the action's group.

    >>> from tensordict.nn import TensorDictSequential
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import EGreedyModule, QValueActor
    >>> env = GymEnv("CartPole-v1")
    >>> explore = EGreedyModule(env.action_spec, eps_end=0.5, annealing_num_steps=10)
    >>> policy = TensorDictSequential(QValueActor(nn.Linear(4, 2), spec=env.action_spec), explore)
    >>> explore.step(env.rollout(5, policy).numel())
    >>> explore.eps
    tensor(0.7500)
    """

    eps: Tensor

    def __init__(
        self,
        spec: TensorSpec,
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        *,
        action_key: Key = "action",
        action_mask_key: Key | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(spec, action_key, "eps", eps_init, eps_end, annealing_num_steps)
        if spec is None or eps_init > 1:
            raise UsageError("EGreedyModule needs a spec to draw from, and an eps_init up to 1")
        if action_mask_key is not None and not isinstance(self.spec, Choice):
            raise UsageError(f"a mask needs a Categorical or OneHot spec, not a {self.spec}")
        self.action_mask_key = action_mask_key and as_key(action_mask_key)
        self.in_keys = [self.action_key, *as_keys(action_mask_key)]
        self._uniform = self.low is not None and self.spec.dtype.is_floating_point
        self._uniform = self._uniform and bool((self.spec.high - self.spec.low).isfinite().all())
        self.to(device)

    def _explore(self, action: Tensor, tensordict: TensorDictBase) -> Tensor:
        spec, group = self.spec, as_path(self.action_key)[:-1]
        lead = action.shape[: action.ndim - spec.ndim]
        key = self.action_mask_key or sibling(self.action_key, "action_mask")
        if self.action_mask_key or (isinstance(spec, Choice) and key in tensordict.keys(True)):
            mask = required(tensordict, key).bool().to(spec.device)
            shape = (*lead, *spec._choices_shape, spec.n)
            if mask.shape[-1] != spec.n or mask.numel() != math.prod(shape):
                raise ValueError(f"a mask of shape {list(mask.shape)} does not fit {list(shape)}")
            random = spec._rand(lead, mask.reshape(shape))
        elif isinstance(spec, Choice) and spec.mask is None:  # both draws are then of one kind
            random = spec._rand(lead, torch.ones(spec.n, dtype=torch.bool, device=spec.device))
        elif self._uniform:  # the spec's own draw branches on its bounds, which cannot be captured
            random = torch.lerp(self.low, self.high, torch.rand_like(action))  # type: ignore[arg-type]
        else:
            random = spec.rand(lead)
        deciders = (tensordict.get(group) if group else tensordict).batch_size
        chosen = torch.rand(deciders, device=action.device) < self.eps
        return torch.where(align(chosen, action), random.to(action), action)


class AdditiveGaussianModule(_Exploration):
    """Adds `sigma` times Gaussian noise to the action, and keeps it within the spec's bounds.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.data import Bounded
    >>> from canter.modules import AdditiveGaussianModule
    >>> explore = AdditiveGaussianModule(Bounded(-1, 1, (2,)), mean=9.0)
    >>> explore(TensorDict(action=torch.zeros(2)))["action"]
    tensor([1., 1.])
    """

    sigma: Tensor
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        spec: object = None,
        sigma_init: float = 1.0,
        sigma_end: float = 0.1,
        annealing_num_steps: int = 1000,
        mean: float = 0.0,
        std: float = 1.0,
        *,
        action_key: Key = "action",
        safe: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__(spec, action_key, "sigma", sigma_init, sigma_end, annealing_num_steps)
        self._needs_floats()
        if safe and spec is None:
            raise UsageError("safe=True needs a spec to project actions into")
        self.register_buffer("mean", torch.as_tensor(mean, dtype=self.sigma.dtype).clone())
        self.register_buffer("std", torch.as_tensor(std, dtype=self.sigma.dtype).clone())
        self.to(device)

    def _explore(self, action: Tensor, tensordict: TensorDictBase) -> Tensor:
        noise = torch.addcmul(self.mean, self.std, torch.randn_like(action))
        return self._within(torch.addcmul(action, self.sigma, noise))


class OrnsteinUhlenbeckProcessModule(_Exploration):
    """Adds `eps` times noise that drifts back to `mu` (Lillicrap et al. 2016, section 7).

    noise' = noise + theta (mu - noise) dt + sigma sqrt(dt) N(0, 1)

    The noise travels with the data, as `"_ou_prev_noise"`, so each env has its own. It starts from
    `x0` in each episode. With `sigma_min`, sigma falls to that over an episode's first
    `n_steps_annealing` steps. With `safe`, actions stay within the spec's bounds.

    >>> from tensordict.nn import TensorDictSequential
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import Actor, OrnsteinUhlenbeckProcessModule
    >>> env = GymEnv("Pendulum-v1")
    >>> explore = OrnsteinUhlenbeckProcessModule(env.action_spec)
    >>> env.rollout(3, TensorDictSequential(Actor(nn.Linear(3, 1)), explore))["_ou_steps"].T
    tensor([[0, 1, 2]])
    """

    eps: Tensor
    theta: Tensor
    mu: Tensor
    sigma: Tensor
    sigma_min: Tensor | None
    x0: Tensor

    def __init__(
        self,
        spec: TensorSpec,
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        theta: float = 0.15,
        mu: float = 0.0,
        sigma: float = 0.2,
        dt: float = 1e-2,
        x0: float | Tensor | None = None,
        sigma_min: float | None = None,
        n_steps_annealing: int = 1000,
        *,
        action_key: Key = "action",
        is_init_key: Key = "is_init",
        safe: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__(spec, action_key, "eps", eps_init, eps_end, annealing_num_steps)
        self._needs_floats()
        if not (dt > 0 and n_steps_annealing > 0):
            raise UsageError("dt and n_steps_annealing must be above 0")
        self.dt, self.n_steps_annealing, self.safe = dt, n_steps_annealing, safe
        numbers = {"theta": theta, "mu": mu, "sigma": sigma, "x0": 0 if x0 is None else x0}
        for name, value in (numbers | {"sigma_min": sigma_min}).items():
            held = None if value is None else torch.as_tensor(value, dtype=self.eps.dtype).clone()
            self.register_buffer(name, held)
        self.is_init_key = as_key(is_init_key)
        self._state = [sibling(action_key, name) for name in ("_ou_prev_noise", "_ou_steps")]
        after = [("next", *as_path(key)) for key in self._state]
        self.out_keys = [self.action_key, *self._state, *after]
        self.to(device)

    def _explore(self, action: Tensor, tensordict: TensorDictBase) -> Tensor:
        noise, steps = (tensordict.get(key, None) for key in self._state)
        if noise is None or steps is None:
            noise, steps = torch.zeros_like(action), torch.zeros_like(action, dtype=torch.long)
        if (first := tensordict.get(self.is_init_key, None)) is not None:
            steps = steps.masked_fill(
                align(first.bool().reshape(_lead(first, tensordict)), steps), 0
            )
        noise, sigma = noise.where(steps > 0, self.x0), self.sigma
        if self.sigma_min is not None:
            sigma = sigma + (self.sigma_min - sigma) * (steps / self.n_steps_annealing).clamp(max=1)
        kick = sigma * math.sqrt(self.dt) * torch.randn_like(action)
        new = noise + self.theta * self.dt * (self.mu - noise) + kick
        for key, value in zip(self.out_keys[1:], (noise, steps, new, steps + 1), strict=True):
            tensordict.set(key, value)
        action = action + self.eps * new
        return self._within(action) if self.safe else action


def _lead(flag: Tensor, tensordict: TensorDictBase) -> torch.Size:
    """The shape of a flag without its last dimension of 1."""
    return flag.shape[:-1] if flag.ndim > tensordict.ndim else flag.shape
