"""Small helpers for scripts. TorchRL has them in `_utils`, another name of this module."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from canter.record import timeit

__all__ = ["compile_with_warmup", "get_available_device", "logger", "timeit"]

logger = logging.getLogger("canter.script")
logger.setLevel(logging.INFO)
logger.propagate = False
logger.addHandler(logging.StreamHandler())
logger.handlers[-1].setFormatter(logging.Formatter("%(asctime)s [%(levelname)s] %(message)s"))


def get_available_device(return_str: bool = False) -> torch.device | str:
    """The first device of this machine's accelerator, or else the CPU.

    >>> from canter.utils import get_available_device
    >>> device = get_available_device()
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device("cpu") if accelerator is None else torch.device(accelerator.type, 0)
    return str(device) if return_str else device


def compile_with_warmup(
    model: Callable[..., Any] | None = None, *, warmup: int = 1, **options: Any
) -> Callable[..., Any]:
    """`torch.compile(model, **options)`, but the first `warmup` calls run eagerly.

    Those give lazy layers their sizes, and an optimiser its state. Without `model` it is a
    decorator. A `Learner` compiles sooner, and its updates are quicker.

    >>> from canter.utils import compile_with_warmup
    >>> compile_with_warmup(abs, warmup=1)(-2)
    2
    """
    if model is None:
        return functools.partial(compile_with_warmup, warmup=warmup, **options)
    compiled = functools.cache(lambda: torch.compile(model, **options))
    calls = 0

    def call(*arguments: object, **keywords: object) -> object:
        nonlocal calls
        calls += 1
        return (model if calls <= warmup else compiled())(*arguments, **keywords)

    return functools.update_wrapper(call, model, updated=())
