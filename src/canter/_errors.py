"""Errors that the command line reports in one line, and helpers for wording them."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UsageError(ValueError):
    """A mistake in what the user asked for."""


class SpecError(UsageError):
    """A value does not fit the spec that was declared for it."""


class NonFiniteError(FloatingPointError):
    """An env, a policy or a loss produced NaN or infinity."""


class WorkerError(RuntimeError):
    """A worker process raised an error, died or hung."""

    original: Exception | None = None  # what it raised, if that can be pickled


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


def nearest(name: str, choices: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about an unknown name: the closest valid one.

    `otherwise` is advice that takes its place if none is close.
    """
    lowered = {choice.lower(): choice for choice in choices}
    match = difflib.get_close_matches(name.lower(), lowered, n=1, cutoff=0.6 if otherwise else 0)
    if match:
        return f'; the nearest is "{lowered[match[0]]}"'
    return otherwise and f"; {otherwise}"


def install_hint(extra: str) -> str:
    return f"""run `pip install ".[{extra}]"` in canter's checkout"""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{error.name} is not installed; {install_hint(extra)}") from error


def score_text(score: float) -> str:
    """A return for a message. Those of tasks that pay about 1 need more digits."""
    return f"{score:.{3 if abs(score) < 10 else 1}f}"
