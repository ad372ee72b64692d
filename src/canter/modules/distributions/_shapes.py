"""The shapes of a distribution and of what it scores."""

from typing import Any

import torch


def _describe(distribution: Any, shape: torch.Size, event_dims: int) -> None:
    """What `Distribution.__init__` does, without its checks of the parameters."""
    split = len(shape) - event_dims
    distribution._batch_shape, distribution._event_shape = shape[:split], shape[split:]
    distribution._validate_args = False


def _check_batch(given: torch.Size, own: torch.Size) -> None:
    if given[len(given) - len(own) :] != own:
        raise ValueError(
            f"cannot score values of shape {list(given)}: this distribution's are {list(own)}"
        )
