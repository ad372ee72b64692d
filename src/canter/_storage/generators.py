"""The global random generators of torch, numpy and Python, as one state of tensors and numbers."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def random_state() -> dict[str, Any]:
    (version, words, gauss), numpy = random.getstate(), np.random.get_state(legacy=False)
    inner: Any = numpy["state"]
    if "key" in inner:
        inner["key"] = torch.from_numpy(inner["key"].astype(np.int64))
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "numpy": numpy,
        "python": [version, torch.from_numpy(np.array(words, np.int64)), gauss],
    }


def set_random_state(state: Mapping[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    inner = {k: x.tolist() if k == "key" else x for k, x in state["numpy"]["state"].items()}
    np.random.set_state(state["numpy"] | {"state": inner})
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))


@contextlib.contextmanager
def forked(seed: int | None = None) -> Iterator[None]:
    """Leave every generator as it was."""
    before = random_state()
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        set_random_state(before)
