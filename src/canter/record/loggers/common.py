"""What all loggers share."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self, SupportsFloat

from numpy.typing import ArrayLike
from tensordict import TensorDictBase
from torch import Tensor

from canter._keys import as_path, show
from canter._trees import GivenOptions, Saved, State


class Logger:
    """A subclass defines `log_scalar`, and those of the other `log_` methods that it can serve.

    >>> from canter.record.loggers import Logger
    >>> class Printer(Logger):
    ...     def log_scalar(self, name, value, step=None):
    ...         print(step, name, value)
    >>> _ = Printer("trial").log_metrics({"loss": {"actor": 0.5}}, step=3)
    3 loss/actor 0.5
    """

    def __init__(self, exp_name: str, log_dir: str | os.PathLike[str] | None = None) -> None:
        self.exp_name, self.log_dir = exp_name, log_dir
        self._counts: Counter[str] = Counter()

    def log_scalar(self, name: str, value: SupportsFloat, step: int | None = None) -> None:
        """Log one number. Without `step`, the numbers of each name are counted from 0."""
        raise NotImplementedError(f"{type(self).__name__} must define log_scalar")

    def log_metrics(
        self,
        metrics: Mapping[Any, Any] | TensorDictBase,
        step: int | None = None,
        *,
        keys_sep: str = "/",
    ) -> dict[str, Any]:
        """Log every number of a mapping, and return them. Nested keys are joined by `keys_sep`.

        A tensor of several numbers is logged as their mean. None and empty tensors are left out.
        """
        found = {name: _mean(value) for name, value in flat(metrics, keys_sep).items()}
        numbers = {name: number(name, x) for name, x in found.items() if x is not None}
        self._log_numbers(numbers, step)
        return numbers

    def _log_numbers(self, numbers: Mapping[str, float], step: int | None) -> None:
        for name, value in numbers.items():
            self.log_scalar(name, value, step)

    def log_video(
        self, name: str, video: Tensor, step: int | None = None, *, fps: float | None = None
    ) -> None:
        """Log frames shaped [time, channels, height, width], or a batch of such videos.

        They are uint8, or floats from 0 to 1.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot log a video")

    def log_hparams(self, cfg: GivenOptions) -> None:
        """Log the settings of the run."""
        raise NotImplementedError(f"{type(self).__name__} cannot log settings")

    def log_histogram(
        self, name: str, data: ArrayLike | Tensor, *, step: int | None = None, bins: int = 10
    ) -> None:
        raise NotImplementedError(f"{type(self).__name__} cannot log a histogram")

    def with_prefix(self, prefix: str) -> "Logger":
        """A view of this logger that puts `prefix/` before each name."""
        return _Prefixed(self, prefix)

    def state_dict(self) -> State:
        """What `get_logger` needs to go on with this log."""
        folder = None if self.log_dir is None else os.path.abspath(os.path.expanduser(self.log_dir))
        return {"exp_name": self.exp_name, "log_dir": folder, "counts": dict(self._counts)}

    def load_state_dict(self, state_dict: Saved) -> None:
        self._counts = Counter(state_dict["counts"])

    def flush(self) -> None:
        """Write out whatever is still buffered."""

    def close(self) -> None:
        """Flush, and end the log. Closing twice is harmless."""
        self.flush()

    def _step_of(self, name: str, step: int | None) -> int:
        self._counts[name] += 1
        return self._counts[name] - 1 if step is None else int(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(exp_name={self.exp_name!r})"


class _Prefixed(Logger):
    def __init__(self, logger: Logger, prefix: str) -> None:
        super().__init__(logger.exp_name, logger.log_dir)
        self._logger, self._prefix = logger, prefix.strip("/") + "/"

    def log_scalar(self, name: str, value: SupportsFloat, step: int | None = None) -> None:
        self._logger.log_scalar(self._prefix + name, value, step)

    def _log_numbers(self, numbers: Mapping[str, float], step: int | None) -> None:
        self._logger.log_metrics({self._prefix + name: x for name, x in numbers.items()}, step)

    def log_video(
        self, name: str, video: Tensor, step: int | None = None, *, fps: float | None = None
    ) -> None:
        self._logger.log_video(self._prefix + name, video, step, fps=fps)

    def log_histogram(
        self, name: str, data: ArrayLike | Tensor, *, step: int | None = None, bins: int = 10
    ) -> None:
        self._logger.log_histogram(self._prefix + name, data, step=step, bins=bins)

    def log_hparams(self, cfg: GivenOptions) -> None:
        self._logger.log_hparams(cfg)

    def flush(self) -> None:
        self._logger.flush()


def _mean(value: object) -> object:
    if not isinstance(value, Tensor) or value.numel() == 1:
        return value
    return value.float().mean() if value.numel() else None


def flat(tree: Any, separator: str, prefix: tuple[str, ...] = ()) -> dict[str, Any]:
    out: dict[str, object] = {}
    for key, value in tree.items():
        path = (*prefix, *(as_path(key) if isinstance(key, tuple) else [str(key)]))
        nested = isinstance(value, Mapping | TensorDictBase)
        out |= flat(value, separator, path) if nested else {separator.join(path): value}
    return out


def number(name: str, value: Any) -> float:
    """A Python number, from one that may be in a tensor or an array."""
    try:
        plain = value.item() if hasattr(value, "item") else value
    except (RuntimeError, ValueError):
        raise ValueError(
            f"{show(name)} has shape {list(value.shape)}, but must be one number: log its mean"
        ) from None
    if not isinstance(plain, int | float):
        raise TypeError(f"{show(name)} must be a number, not {plain!r:.60}")
    return int(plain) if isinstance(plain, bool) else plain
