"""Two classic control problems, with the constants of Gymnasium's versions."""

import math
from types import ModuleType

import torch

from canter._errors import SpecError
from canter.data import Bounded, Categorical, Composite
from canter.data.specs.base import Device
from canter.envs.native._base import Array, NativeEnv


class CartPole(NativeEnv):
    """`num_envs` copies of CartPole-v1: push a cart left (0) or right (1) to keep its pole up.

    The equations are those of Barto, Sutton and Anderson (1983), without friction. `num_envs=None`
    gives one env with no batch dimension.

    >>> from canter.envs.native import CartPole
    >>> CartPole(16).rollout(100, break_when_any_done=False)["observation"].shape
    torch.Size([16, 100, 4])
    """

    _spread = (0.05, 0.05, 0.05, 0.05)  # position, velocity, angle, angular velocity
    _TRACK, _TILT = 2.4, math.radians(12)  # past either, the episode terminates

    def __init__(
        self, num_envs: int | None, *, max_episode_steps: int = 500, device: Device = None
    ) -> None:
        super().__init__(num_envs, max_episode_steps, device)
        high = torch.tensor([2 * self._TRACK, math.inf, 2 * self._TILT, math.inf])
        observation = Bounded(-high, high, dtype=torch.float32)
        self.observation_spec_unbatched = Composite(observation=observation)
        self.action_spec_unbatched = Categorical(2)

    def _check(self, action: Array) -> None:
        if (action * action != action).any():
            raise SpecError(f'"action" must be 0 or 1, but is {action.tolist()}')

    def _move(self, xp: ModuleType, state: Array, action: Array) -> tuple[Array, Array, Array]:
        gravity, pole, total, half_length, dt = 9.8, 0.1, 1.1, 0.5, 0.02  # in m, kg and s
        velocity, angle, spin = state[..., 1], state[..., 2], state[..., 3]
        one = xp.ones_like(angle)
        force = xp.where(action * action == action, (20 * action - 10) * one, math.nan)
        sin, cos = xp.sin(angle), xp.cos(angle)
        push = (force + pole * half_length * spin * spin * sin) / total
        turn = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole / total * cos * cos))
        acceleration = push - pole * half_length / total * turn * cos
        state = state + dt * xp.stack([velocity, acceleration, spin, turn], -1)
        return state, one, (abs(state[..., 0]) > self._TRACK) | (abs(state[..., 2]) > self._TILT)


class Pendulum(NativeEnv):
    """`num_envs` copies of Pendulum-v1: swing a rod up with a torque from -2 to 2, and hold it.

    `g` is the gravity. `num_envs=None` gives one env with no batch dimension.

    >>> from canter.envs.native import Pendulum
    >>> Pendulum(16).rollout(1000)["next", "reward"].shape
    torch.Size([16, 200, 1])
    """

    _spread = (math.pi, 1.0)  # angle from upright, angular velocity

    def __init__(
        self,
        num_envs: int | None,
        *,
        g: float = 10.0,
        max_episode_steps: int = 200,
        device: Device = None,
    ) -> None:
        super().__init__(num_envs, max_episode_steps, device)
        self.g = g
        high = torch.tensor([1.0, 1.0, 8.0])
        observation = Bounded(-high, high, dtype=torch.float32)
        self.observation_spec_unbatched = Composite(observation=observation)
        self.action_spec_unbatched = Bounded(-2, 2, (1,), dtype=torch.float32)

    def _move(self, xp: ModuleType, state: Array, action: Array) -> tuple[Array, Array, Array]:
        dt = 0.05  # the rod weighs 1 kg and is 1 m long
        angle, spin, torque = state[..., 0], state[..., 1], action[..., 0].clip(-2, 2)
        from_upright = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = from_upright * from_upright + 0.1 * spin * spin + 0.001 * torque * torque
        spin = (spin + dt * (1.5 * self.g * xp.sin(angle) + 3 * torque)).clip(-8, 8)
        return xp.stack([angle + dt * spin, spin], -1), -cost, xp.zeros_like(cost, dtype=xp.bool)

    def _observe(self, xp: ModuleType, state: Array) -> Array:
        return xp.stack([xp.cos(state[..., 0]), xp.sin(state[..., 0]), state[..., 1]], -1)
