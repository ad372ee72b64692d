"""What a benchmark is made of."""

import importlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import lru_cache, partial

import torch

PEERS = "TorchRL", "Stable-Baselines3", "SBX", "rejax", "RLtools", "mctx", "cpprb"
LIBRARIES = {"canter": "canter", "TorchRL": "torchrl"}


@dataclass
class Row:
    """One piece of work, and each way of doing it.

    A side is given a device, sets up, and returns the function to time. One that has to clean up
    yields the function instead. Its label starts with "canter", with the name of a peer, or with
    neither if it is a floor, such as the bare simulator.
    """

    name: str
    sides: dict[str, Callable]
    # How many times as fast canter should be as the best side whose label starts with the key.
    # With None, the ratio is only reported.
    targets: dict[str, float | None] = field(default_factory=dict)
    units: int = 1  # frames, or the like, in one call
    slow: Collection[str] = ()  # the sides whose calls take seconds: one warms up, three are timed


@dataclass
class Group:
    """The rows of one table."""

    name: str
    unit: str  # a rate if it ends in "/s", and otherwise microseconds
    rows: list[Row]
    rounds: int = 11
    seconds: float = 0.02  # of each side's turn in a round
    parallel: bool = False  # whether it may use every core; if not, it is pinned to one
    mean_targets: dict[str, float] = field(default_factory=dict)  # for the geometric mean
    # If not timed, a side's function runs once and returns its figures by name. The last of them
    # is a limit to the one before.
    timed: bool = True
    judged: str | None = None  # the label of canter's side that counts; by default, its fastest
    lead_in: float = 0  # seconds that the judged side runs first, in which it may start workers


def is_ours(label):
    return label.startswith("canter")


def is_peer(label):
    return label.startswith(PEERS)


def part(library, name):
    return importlib.import_module(f"{library}.{name}")


def both(side, *arguments, form="", **keywords):
    """canter's side and TorchRL's, from a function that takes the library first."""
    return {
        label + (form and f", {form}"): partial(side, library, *arguments, **keywords)
        for label, library in LIBRARIES.items()
    }


@lru_cache(maxsize=1)
def compiled_for(*key):
    """A place for the sides with this key to share what they compile.

    A new key drops the old one's graphs, or torch.compile would reach its limit and run eagerly.
    """
    torch.compiler.reset()
    return {}
