"""How far along a run is, and the learning rates that follow from that."""

import math
from collections.abc import Iterable

from torch.optim import Optimizer

from canter.algorithms._configs import AlgorithmConfig


def progress(config: AlgorithmConfig, frames: int) -> float:
    """From 0 to 1."""
    return min(frames / (config.schedule.frames or config.total_frames), 1)


def lr_factor(config: AlgorithmConfig, frames: int) -> float:
    done = progress(config, frames)
    fallen = {"constant": 0, "linear": done, "cosine": (1 - math.cos(math.pi * done)) / 2}
    return 1 - (1 - config.schedule.final_lr) * fallen[config.schedule.lr]


def scale_learning_rates(optimizers: Iterable[Optimizer], factor: float) -> None:
    """Give each group that share of the rate that it began with, until somebody else sets it."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            base = group.setdefault("base_lr", group["lr"])
            if group.get("scheduled_lr", group["lr"]) == group["lr"]:
                group["lr"] = group["scheduled_lr"] = base * factor
            else:  # the user has taken it over, from a hook or with a scheduler of torch's
                group["scheduled_lr"] = None
