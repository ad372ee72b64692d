"""Stacks of layers beyond the plain MLP: residual, normalised, with dropout or with noise."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from canter.modules import BatchRenorm1d, NoisyLinear

Norm = Literal["layer", "batch"] | None
EXPANSION = 4  # of a residual block's inner layer
_RENORM_AFTER = 100_000  # updates, before which it is plain batch normalisation, as in CrossQ


@dataclasses.dataclass(frozen=True)
class Design:
    """What a stack has besides linear layers and activations."""

    norm: Norm = None
    dropout: float = 0.0
    noisy: bool = False
    acts: bool = True  # if not, targets have dropout too, as in DroQ

    def linear(self, inputs: int, outputs: int) -> nn.Module:
        kind = functools.partial(NoisyLinear, resample=True) if self.noisy else nn.Linear
        return kind(inputs, outputs)

    def normalizer(self, size: int) -> nn.Module:
        if self.norm == "batch":
            return BatchRenorm1d(size, eps=1e-3, warmup_steps=_RENORM_AFTER)
        return nn.LayerNorm(size)

    def dropping(self) -> list[nn.Module]:
        return [Dropout(self.dropout, always=not self.acts)] if self.dropout else []


def plain(sizes: Sequence[int], activation: Callable[[], nn.Module], design: Design) -> nn.Module:
    """Batch statistics come before each linear layer, and a layer's own before each activation."""
    layers: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(itertools.pairwise(sizes), 2):
        layers += [design.normalizer(inputs)] if design.norm == "batch" else []
        layers.append(design.linear(inputs, outputs))
        if index < len(sizes):
            layers += design.dropping()
            layers += [nn.LayerNorm(outputs)] if design.norm == "layer" or design.dropout else []
            layers.append(activation())
    return nn.Sequential(*layers)


def residual(
    sizes: Sequence[int], activation: Callable[[], nn.Module], design: Design
) -> nn.Module:
    """SimBa (Lee et al. 2025, section 4): a block for each hidden size, which are all equal."""
    inputs, *hidden, outputs = sizes
    width, inner = hidden[0], EXPANSION * hidden[0]
    blocks = (
        _Residual(
            design.normalizer(width),
            design.linear(width, inner),
            *design.dropping(),
            activation(),
            design.linear(inner, width),
        )
        for _ in hidden
    )
    return nn.Sequential(
        design.linear(inputs, width),
        *blocks,
        design.normalizer(width),
        design.linear(width, outputs),
    )


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Dropout(nn.Module):
    """Its mask is a hash of one draw for each row and one for each feature.

    A draw for each entry would take longer than the layer before it.
    """

    def __init__(self, rate: float, always: bool) -> None:
        super().__init__()
        self.rate, self.always = rate, always

    def forward(self, x: Tensor) -> Tensor:
        if not (self.always or self.training):
            return x
        rows, columns = (
            torch.randint(2**31 - 1, shape, dtype=torch.int32, device=x.device)
            for shape in ((*x.shape[:-1], 1), x.shape[-1:])
        )
        mixed = (rows ^ columns) * 0x2C1B3C6D
        mixed = (mixed ^ (mixed >> 15)) * 0x297A2D39
        kept = mixed >= round(self.rate * (2**32 - 1)) - 2**31
        return x * kept / (1 - self.rate)
