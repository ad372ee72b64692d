"""Devices that lack float64, as Apple's GPUs do."""

import functools

import torch
from torch import Tensor


@functools.cache
def widest_float(device: torch.device | str | None) -> torch.dtype:
    """float64 where the device has it, and otherwise float32."""
    try:
        return torch.empty((), dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def held_as(dtype: torch.dtype, device: torch.device | str | None) -> torch.dtype:
    return widest_float(device) if dtype is torch.float64 else dtype


def moved(value: Tensor, device: torch.device | str | None) -> Tensor:
    """`value` on the device, rounded only if it cannot be held there."""
    return value.to(held_as(value.dtype, device)).to(device)
