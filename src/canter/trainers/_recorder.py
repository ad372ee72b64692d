"""Keeping a run in its folder: its config, metrics, checkpoints and policies."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import SupportsFloat

from torch import Tensor

from canter import _ranks
from canter._clock import counted_as
from canter._config.text import read_settings
from canter._errors import UsageError
from canter._runs import outcomes, run_folder
from canter._runs.checkpoints import machine
from canter._runs.metrics import MetricsFile
from canter._runs.sinks import open_logger
from canter._storage.generators import forked
from canter._storage.tree import UnsavableError
from canter._trees import GivenOptions, Saved, State
from canter.algorithms.base import DataSource
from canter.data import ReplayBuffer
from canter.record.loggers import Logger
from canter.trainers._loop import Loop

_COLUMNS = ("frames", "seconds", "return", "length", "episodes", "eval_return")
_ROWS = 1000
# With checkpoint_every=auto, the wait after a checkpoint: in seconds, and in the time that it took.
_LEAST_WAIT, _WAIT_PER_COST = 15.0, 100


class Best:
    """The evaluations so far."""

    latest: float | None = None
    score: float | None = None
    weights: Mapping[str, Tensor] | None = None

    def state_dict(self) -> State:
        return {"latest": self.latest, "score": self.score, "weights": self.weights}

    def load_state_dict(self, state: Saved) -> None:
        self.latest, self.score, self.weights = state["latest"], state["score"], state["weights"]


class Recorder:
    """Writes what `loop` does. `state` gives its checkpoint, without the replay buffers."""

    def __init__(
        self, loop: Loop, data: DataSource, state: Callable[[], dict[str, object]]
    ) -> None:
        self.loop, self.data, self._state = loop, data, state
        self.best = Best()
        # A replay buffer may be too large to copy, so it writes itself.
        self.buffers = {name: x for name, x in data.parts.items() if isinstance(x, ReplayBuffer)}
        self.folder: run_folder.RunFolder | None = None
        self.checkpoints: list[int] = []  # those in the folder when this run last held it
        self.unlogged: dict[
            str, SupportsFloat
        ] = {}  # each metric's newest value since the last row
        self.loggers: list[Logger] = []
        self._save_at = 0.0

    @contextlib.contextmanager
    def writing(self, out: Path, settings: GivenOptions) -> Iterator[None]:
        """Hold the run's folder, and first make it agree with the run."""
        with contextlib.ExitStack() as stack:
            with _ranks.together():
                if not _ranks.rank():
                    self._open_files(out, settings, stack)
            self.folder = self.folder or run_folder.RunFolder(out)
            if _ranks.any_of(not (self.folder.path / "config.yaml").exists()):
                raise UsageError(f"not every rank sees {out}: put it on a shared file system")
            self.loop.collector._outlast_sigterm()
            self._save_at = self.loop.seconds + _LEAST_WAIT
            try:
                yield
            except OSError as error:
                if self.loop.seconds:
                    error.add_note(
                        f"the last checkpoint is whole: go on with `canter resume {out}`"
                    )
                raise
            weights = self.data.weights()
            for name in ("policy", "best") if self.best.weights is None else ("policy",):
                self.save_policy(weights, name)

    def _open_files(self, out: Path, settings: GivenOptions, stack: contextlib.ExitStack) -> None:
        is_new, frames = self.folder is None, self.loop.frames
        self.folder = folder = self.folder or run_folder.RunFolder.create(out, settings)
        stack.enter_context(folder.locked())
        if folder.checkpoints.frames() != self.checkpoints:
            raise UsageError(f"another trainer has gone on with {out}: resume it anew")
        stack.callback(lambda: setattr(self, "checkpoints", folder.checkpoints.frames()))
        if is_new:
            stack.enter_context(self._discarding_a_false_start(folder))
        if frames < self.data.config.total_frames or outcomes.failure_of(folder.path):
            outcomes.forget(folder.path)
        self.write_config(settings)
        folder.go_back(frames)
        self._file = MetricsFile(folder.path / "metrics.csv", _COLUMNS, frames)
        if self.best.weights is not None:
            self.save_policy(self.best.weights, "best")
        with forked():
            self.loggers = [
                stack.enter_context(open_logger(name, folder.path, settings, self._file, frames))
                for name in sorted(set(self.data.config.loggers) - {"csv"})
            ]

    def write_config(self, settings: GivenOptions) -> None:
        assert self.folder is not None
        saved = read_settings(self.folder.path / "config.yaml").values
        if {"version": run_folder.CONFIG_VERSION, **settings} != saved:
            self.folder.write_config(settings)

    @contextlib.contextmanager
    def _discarding_a_false_start(self, folder: run_folder.RunFolder) -> Iterator[None]:
        """After an error in the first batch, the corrected command can have the same folder."""
        try:
            yield
        except Exception:
            if not self.loop.seconds:
                folder.discard()
                self.folder = None
            raise

    def after_batch(self, before: int) -> None:
        """Write a row and a checkpoint, if they are due. The batch began at `before` frames."""
        loop, config, frames = self.loop, self.data.config, self.loop.frames
        if (found := loop._found if loop._metrics is None else loop._metrics) is not None:
            self.unlogged.update(found)
        every = config.log_every
        every = -(-config.total_frames // _ROWS) if every == "auto" else every or 1
        if (
            frames // every > before // every
            or frames >= config.total_frames
            or "eval_return" in self.unlogged
        ):
            self._log()
        if (every := config.checkpoint_every) == "auto":
            if _ranks.any_of(loop.seconds >= self._save_at):
                self.save()
        elif every and frames // every > before // every:
            self.save()

    def _row(self) -> dict[str, float]:
        loop = self.loop
        return loop._as_metrics(self.unlogged) | {"frames": loop.frames, "seconds": loop.seconds}

    @counted_as("logging")
    def _log(self) -> None:
        row, self.unlogged = self._row(), {}
        if _ranks.rank():
            return
        self._file.log(row)
        for logger in self.loggers:
            logger.log_metrics({k: x for k, x in row.items() if k != "frames"}, self.loop.frames)

    @counted_as("saving", whole=True)
    def save(self) -> None:
        assert self.folder is not None
        checkpoints, config = self.folder.checkpoints, self.data.config
        if _ranks.any_of(self.loop.frames in checkpoints.frames()):
            return
        began = time.perf_counter()
        if not _ranks.rank():
            self._file.sync()  # a checkpoint must never be ahead of the rows
            for logger in self.loggers:
                logger.flush()
        state = self._state() | {"unlogged": self._row(), "machine": machine(config)}
        try:
            checkpoints.save(self.loop.frames, state, self.buffers, config.keep_checkpoints)
        except UnsavableError as error:
            warnings.warn(f"only the policy is saved, because it {error}", stacklevel=1)
            checkpoints.drop_start()
        self.save_policy(self.data.weights(), "policy")
        wait = max(_LEAST_WAIT, _WAIT_PER_COST * (time.perf_counter() - began))
        self._save_at = self.loop.seconds + wait

    def save_policy(self, weights: Mapping[str, Tensor], name: str) -> None:
        if self.folder is not None and not _ranks.rank():
            self.data.save_policy(weights, self.folder.path, name)
