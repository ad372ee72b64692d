"""Checkpoints at intervals, and going on from the newest."""

import importlib
import re
import shutil
import signal
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, Self

from canter._errors import UsageError
from canter.checkpoint._checkpoint import FILE_NAME, Checkpoint, Place, _read
from canter.data.specs.base import Device


def _saves_in(folder: Path) -> dict[int, Path]:
    """The whole ones, by their step, oldest first."""
    found = {}
    for path in folder.glob("checkpoint-*"):
        is_whole = path.is_file() or (path / FILE_NAME).is_file()
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.name)) and is_whole:
            found[int(match[1])] = path
    return dict(sorted(found.items()))


def resolve_checkpoint_path(path: Place) -> Path:
    """`path` if it is a checkpoint, and otherwise the newest one in that folder."""
    path = Path(path).expanduser()
    if path.is_file() or (path / FILE_NAME).is_file():
        return path
    if not (saves := _saves_in(path)):
        raise UsageError(f"there is no checkpoint at {path}")
    return saves[max(saves)]


def resume_config(
    cfg: object, checkpoint_path: Place, *, overrides: Sequence[str] | None = None
) -> Any:
    """The Hydra config that was saved as "config", under `overrides`, or those of this command."""
    if (saved := Checkpoint.read_component(checkpoint_path, "config", default=None)) is None:
        return cfg
    configs = importlib.import_module("omegaconf").OmegaConf
    if overrides is None:
        hydra = importlib.import_module("hydra.core.hydra_config").HydraConfig
        overrides = hydra.get().overrides.task if hydra.initialized() else []
    config = configs.create(saved)
    for override in overrides:  # Hydra has already applied them to `cfg`, in its own syntax
        key = override.partition("=")[0].lstrip("+~")
        configs.update(config, key, configs.select(cfg, key), merge=False, force_add=True)
    return config


class RunCheckpointer:
    """Saves a `Checkpoint` in `directory` every `interval` steps, and keeps the last few.

    `restore` loads `resume_path`, which may lack the components in `optional`. Without a directory
    nothing is saved. A folder that has later checkpoints than the run's own start is refused,
    since they would be taken for this run's.

    >>> import tempfile
    >>> from canter.checkpoint import Checkpoint, RunCheckpointer
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     saver = RunCheckpointer(Checkpoint(progress={}), directory=folder, interval=100)
    ...     [saver.save(step) is not None for step in (50, 100, 150, 200)]
    [False, True, False, True]
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        directory: Place | None,
        interval: int | None,
        keep_last: int = 2,
        exclude: Collection[str] = (),
        optional: Collection[str] = ("logger", "replay_buffer"),
        resume_path: Place | None = None,
    ) -> None:
        if keep_last < 1:
            raise UsageError(f"keep_last must be at least 1, got {keep_last}")
        self.checkpoint, self.interval, self.keep_last = checkpoint, interval, keep_last
        self.directory = Path(directory).expanduser().absolute() if directory else None
        self.exclude, self.optional = exclude, optional
        self.resume_path = resolve_checkpoint_path(resume_path) if resume_path else None
        start = re.fullmatch(r"checkpoint-(\d+)", self.resume_path.name if self.resume_path else "")
        self._saved_at = int(start[1]) if start else 0
        saves = _saves_in(self.directory) if self.directory else {}
        if saves and not (self.resume_path and self.resume_path.samefile(saves[max(saves)])):
            raise UsageError(
                f"{self.directory} already has {saves[max(saves)].name}: resume from that, "
                "or save in another folder"
            )

    def restore(self, *, map_location: Device = None) -> bool:
        """Whether there was a `resume_path` to load."""
        if self.resume_path is None:
            return False
        absent = {*self.optional, *self.exclude} - _read(self.resume_path)["components"].keys()
        self.checkpoint.load(
            self.resume_path, components=self.checkpoint.components.keys() - absent
        )
        return True

    def save(self, step: int, *, force: bool = False) -> Path | None:
        """Save if the interval has passed, or with `force`. Returns the path of a new save."""
        is_due = bool(self.interval) and step - self._saved_at >= (self.interval or 0)
        if self.directory is None or not (force or is_due):
            return None
        path = self.checkpoint.save(
            self.directory / f"checkpoint-{step:012d}",
            components=self.checkpoint.components.keys() - set(self.exclude),
        )
        self._saved_at = step
        for old in list(_saves_in(self.directory).values())[: -self.keep_last]:
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        return path


class StopOnSignal:
    """A block in which the first Ctrl-C or SIGTERM only sets `requested`. A second one interrupts.

    >>> import signal
    >>> from canter.checkpoint import StopOnSignal
    >>> with StopOnSignal() as stop:
    ...     signal.raise_signal(signal.SIGINT)
    >>> stop.requested
    True
    """

    def __init__(
        self,
        signals: Collection[int] = (signal.SIGINT, signal.SIGTERM),
        *,
        on_request: Callable[[str], object] | None = None,
    ) -> None:
        self.signals, self.on_request, self.requested = signals, on_request, False
        self._before: dict[int, Any] = {}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.requested:
            raise KeyboardInterrupt
        self.requested = True
        if self.on_request is not None:
            self.on_request(signal.Signals(number).name)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            self._before = {number: signal.signal(number, self._handle) for number in self.signals}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
