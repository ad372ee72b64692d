"""Layers that reinforcement learning has brought about."""

import math

import torch
from tensordict.nn import InteractionType, interaction_type
from torch import Tensor, nn
from torch.nn.functional import linear

from canter.data.specs.base import Device


class NoisyLinear(nn.Module):
    """A linear layer with learned, factorised noise on its weights (Fortunato et al. 2018).

    The noise applies where the exploration type is RANDOM, and in training mode where none is set.
    With `use_exploration_type=False` only the mode decides. It stays the same until `reset_noise`,
    unless `resample` draws it anew for each call.

    >>> import torch
    >>> from canter.modules import NoisyLinear
    >>> layer, x = NoisyLinear(3, 2, resample=True), torch.ones(3)
    >>> torch.equal(layer(x), layer(x)), torch.equal(layer.eval()(x), layer(x))
    (False, True)
    """

    weight_epsilon: Tensor
    bias_epsilon: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        std_init: float = 0.5,
        use_exploration_type: bool = True,
        *,
        resample: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.std_init = in_features, out_features, std_init
        self.use_exploration_type, self.resample = use_exploration_type, resample
        weight = torch.empty(out_features, in_features, device=device, dtype=dtype)
        self.weight_mu, self.weight_sigma = nn.Parameter(weight), nn.Parameter(weight.clone())
        self.bias_mu, self.bias_sigma = (
            nn.Parameter(weight.new_empty(out_features)) if bias else None for _ in range(2)
        )
        self.register_buffer("weight_epsilon", weight.clone())
        self.register_buffer("bias_epsilon", weight.new_empty(out_features))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        limit = 1 / math.sqrt(self.in_features)
        self.weight_mu.uniform_(-limit, limit)
        self.weight_sigma.fill_(self.std_init * limit)
        if self.bias_mu is not None and self.bias_sigma is not None:
            self.bias_mu.uniform_(-limit, limit)
            self.bias_sigma.fill_(self.std_init / math.sqrt(self.out_features))
        self.reset_noise()

    def _noise(self) -> tuple[Tensor, Tensor]:
        like = self.weight_mu
        noise = torch.randn(sum(like.shape), dtype=like.dtype, device=like.device)
        rows, columns = (noise.sign() * noise.abs().sqrt()).split(list(like.shape))
        return rows[:, None] * columns, rows

    def reset_noise(self) -> None:
        weight, bias = self._noise()
        self.weight_epsilon.copy_(weight)
        self.bias_epsilon.copy_(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        mode = interaction_type() if self.use_exploration_type else None
        if not (self.training if mode is None else mode is InteractionType.RANDOM):
            return linear(inputs, self.weight_mu, self.bias_mu)
        weight, bias = self._noise() if self.resample else (self.weight_epsilon, self.bias_epsilon)
        weight = self.weight_mu + self.weight_sigma * weight
        if self.bias_mu is None or self.bias_sigma is None:
            return linear(inputs, weight)
        return linear(inputs, weight, self.bias_mu + self.bias_sigma * bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


def reset_noise(layer: nn.Module) -> None:
    """Draw new noise if the layer is noisy. For a whole network, `network.apply(reset_noise)`."""
    if isinstance(layer, NoisyLinear):
        layer.reset_noise()


class BatchRenorm1d(nn.Module):
    """Batch renormalisation of the last dimension (Ioffe 2017).

    In training mode it standardises by the batch's statistics, and then corrects the result towards
    what the running ones would give: by a factor within `max_r`, and a shift within `max_d`. The
    correction starts after `warmup_steps` batches, or grows over them if `smooth`.

    >>> import torch
    >>> from canter.modules import BatchRenorm1d
    >>> BatchRenorm1d(1)(torch.tensor([[1.0], [5.0]])).detach().T
    tensor([[-1.0000,  1.0000]])
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.01,
        eps: float = 1e-5,
        max_r: float = 3.0,
        max_d: float = 5.0,
        warmup_steps: int = 10_000,
        smooth: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.num_features, self.momentum, self.eps = num_features, momentum, eps
        self.max_r, self.max_d, self.warmup_steps, self.smooth = max_r, max_d, warmup_steps, smooth
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("num_batches_tracked", torch.tensor(0))
        self.to(device)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1:] != (self.num_features,):
            raise ValueError(f"expected [..., {self.num_features}], got {list(inputs.shape)}")
        running_std = (self.running_var + self.eps).sqrt()
        if not self.training:
            return (inputs - self.running_mean) * (self.weight / running_std) + self.bias
        rows = inputs.reshape(-1, self.num_features)
        if len(rows) < 2:
            raise ValueError(
                "in training mode BatchRenorm1d needs several rows: to act, call eval()"
            )
        mean = rows.mean(0)
        centred = rows - mean
        variance = centred.square().mean(0)
        std = (variance + self.eps).sqrt()
        with torch.no_grad():
            warmth = ((self.num_batches_tracked + 1e-9) / (self.warmup_steps + 1e-9)).clamp(max=1)
            if not self.smooth:
                warmth = (self.num_batches_tracked >= self.warmup_steps).to(std.dtype)
            max_r, max_d = 1 + (self.max_r - 1) * warmth, self.max_d * warmth
            r = (std / running_std).clamp(1 / max_r, max_r)
            d = ((mean - self.running_mean) / running_std).clamp(-max_d, max_d)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * (len(rows) / (len(rows) - 1)), self.momentum)
            self.num_batches_tracked.add_(1)
        out = centred * (self.weight * r / std) + (self.weight * d + self.bias)
        return out.reshape(inputs.shape)

    def extra_repr(self) -> str:
        return str(self.num_features)
