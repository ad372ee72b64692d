"""Mixers: a team's action value from those of its agents."""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import elu

from canter.data.specs.base import Device


def _checked(values: Tensor, n_agents: int) -> Tensor:
    if values.shape[-2:] != (n_agents, 1):
        raise ValueError(f"expected values [..., {n_agents} agents, 1], got {list(values.shape)}")
    return values


class VDNMixer(nn.Module):
    """The sum of the agents' values (Sunehag et al. 2018).

    >>> import torch
    >>> from canter.modules import VDNMixer
    >>> VDNMixer(3)(torch.ones(3, 1))
    tensor([3.])
    """

    def __init__(self, n_agents: int, device: Device = None) -> None:
        super().__init__()
        self.n_agents = n_agents

    def forward(self, chosen_action_value: Tensor) -> Tensor:
        return _checked(chosen_action_value, self.n_agents).sum(-2)


class QMixer(nn.Module):
    """A monotonic mix of the agents' values, with weights from the state (Rashid et al. 2018).

    >>> import torch
    >>> from canter.modules import QMixer
    >>> QMixer((3, 4), 32, 3)(torch.ones(5, 3, 1), torch.ones(5, 3, 4)).shape
    torch.Size([5, 1])
    """

    def __init__(
        self,
        state_shape: Sequence[int],
        mixing_embed_dim: int,
        n_agents: int,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.n_agents, self.state_shape = n_agents, tuple(state_shape)
        size, width = math.prod(state_shape), mixing_embed_dim
        self.hyper_w_1, self.hyper_b_1 = nn.Linear(size, n_agents * width), nn.Linear(size, width)
        self.hyper_w_final = nn.Linear(size, width)
        self.V = nn.Sequential(nn.Linear(size, width), nn.ReLU(), nn.Linear(width, 1))
        self.to(device)

    def forward(self, chosen_action_value: Tensor, state: Tensor) -> Tensor:
        values = _checked(chosen_action_value, self.n_agents)
        if state.shape != (wanted := (*values.shape[:-2], *self.state_shape)):
            raise ValueError(f"expected a state of shape {list(wanted)}, got {list(state.shape)}")
        state = state.reshape(*values.shape[:-2], -1)
        weights = self.hyper_w_1(state).abs().unflatten(-1, (self.n_agents, -1))
        hidden = elu((values * weights).sum(-2) + self.hyper_b_1(state))
        return (hidden * self.hyper_w_final(state).abs()).sum(-1, keepdim=True) + self.V(state)
