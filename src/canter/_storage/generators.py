"""The global random generators of torch, numpy and Python, as one state of tensors and numbers."""

import contextlib
import random
from collections.abc import Iterator
from types import ModuleType

import numpy as np
import torch

from canter._trees import Saved

# Torch's own three, and the one that it was built for, if that is another.
_BUILT_FOR = torch.accelerator.current_accelerator()
_ACCELERATORS = sorted({"cuda", "mps", "xpu"} | ({_BUILT_FOR.type} if _BUILT_FOR else set()))


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)  # which seeds every accelerator too
    np.random.seed(seed % 2**32)
    random.seed(seed)


def random_state() -> dict[str, object]:
    (version, words, gauss), numpy = random.getstate(), np.random.get_state(legacy=False)
    inner = numpy["state"]
    if "key" in inner:
        inner["key"] = torch.from_numpy(inner["key"].astype(np.int64))
    return {
        "torch": torch.get_rng_state(),
        **{name: _device_states(getattr(torch, name)) for name in _ACCELERATORS},
        "numpy": numpy,
        "python": [version, torch.from_numpy(np.array(words, np.int64)), gauss],
    }


def set_random_state(state: Saved) -> None:
    torch.set_rng_state(state["torch"])
    for name in _ACCELERATORS:
        _set_device_states(getattr(torch, name), state.get(name, []))
    inner = {k: x.tolist() if k == "key" else x for k, x in state["numpy"]["state"].items()}
    np.random.set_state(state["numpy"] | {"state": inner})
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))


def _has_started(accelerator: ModuleType) -> bool:
    """Asking CUDA or XPU for a state would start it, in a run that may never use it."""
    return getattr(accelerator, "is_initialized", accelerator.is_available)()


def _device_states(accelerator: ModuleType) -> list[torch.Tensor]:
    count = accelerator.device_count() if _has_started(accelerator) else 0
    return [accelerator.get_rng_state(index) for index in range(count)]


def _set_device_states(accelerator: ModuleType, states: list[torch.Tensor]) -> None:
    if states and not _has_started(accelerator) and accelerator.is_available():
        accelerator.init()  # or a seed that waits for its start would replace the states
    if not _has_started(accelerator):
        return
    count = accelerator.device_count()
    if len(states) < count:  # a device that had not started had only been given torch's seed
        getattr(accelerator, "manual_seed_all", accelerator.manual_seed)(torch.initial_seed())
    for index, state in enumerate(states[:count]):
        accelerator.set_rng_state(state, index)


@contextlib.contextmanager
def forked(seed: int | None = None) -> Iterator[None]:
    """Leave every generator as it was."""
    before, first_seed = random_state(), torch.initial_seed()
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        if seed is not None:  # an accelerator that is yet to start has only its seed to restore
            torch.manual_seed(first_seed)
        set_random_state(before)
