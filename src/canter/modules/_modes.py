"""Saving and restoring which parts of a module are in training mode."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn


def modes_of(module: nn.Module) -> dict[str, bool]:
    return {name: part.training for name, part in module.named_modules(remove_duplicate=False)}


def set_modes(module: nn.Module, modes: Mapping[str, bool]) -> None:
    """A part that `modes` does not name keeps its mode."""
    wanted = {**modes_of(module), **modes}
    # Outermost first, and through `train`, which a batched env passes on to its envs.
    for name, part in module.named_modules(remove_duplicate=False):
        if part.training != wanted[name]:
            part.train(wanted[name])


@contextmanager
def in_eval_mode(thing: object) -> Iterator[None]:
    """Each part gets its own mode back afterwards. What is no module is left alone."""
    if not isinstance(thing, nn.Module):
        yield
        return
    modes = modes_of(thing)
    thing.eval()
    try:
        yield
    finally:
        set_modes(thing, modes)
