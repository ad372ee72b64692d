"""A trainer that keeps its run in a folder: metrics, checkpoints and policies."""

import contextlib
import copy
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch

from canter import _ranks
from canter._clock import counted_as
from canter._errors import UsageError
from canter._storage.generators import forked
from canter._storage.tree import UnsavableError
from canter.trainers._config.base import plain
from canter.trainers._runs import hooks, run_folder, subclasses
from canter.trainers._runs.checkpoints import machine
from canter.trainers._runs.metrics import MetricsFile
from canter.trainers._runs.sinks import open_logger
from canter.trainers.trainer import Hook, Trainer

_COLUMNS = ("frames", "seconds", "return", "length", "episodes", "eval_return")
_ROWS = 1000
# With checkpoint_every=auto, the wait after a checkpoint: in seconds, and in the time that it took.
_LEAST_WAIT, _WAIT_PER_COST = 15.0, 100


class SavedRun(Trainer):
    """A subclass sets `config`, and gives `_settings` and `_weights`."""

    _columns: ClassVar[tuple[str, ...]]  # the metrics that its updates give

    config: Any
    _loggers: list[str]
    _subclass: Mapping[str, Any]  # what config.yaml says of the user's subclass
    _recipes_own: set[str]  # the attributes that are not that subclass's
    _own_hook: Hook | None = None

    def __init__(
        self, collector: Any, update: Callable[[Any], Any], *, parts: Mapping[str, Any]
    ) -> None:
        self._best = _Best()
        super().__init__(collector, update, parts={**parts, "best": self._best})
        # A replay buffer may be too large to copy, so it writes itself.
        self._buffers = {name: part for name, part in parts.items() if hasattr(part, "dumps")}
        self._others = {k: part for k, part in self._parts.items() if k not in self._buffers}
        self._folder: run_folder.RunFolder | None = None
        self._checkpoints: list[int] = []  # those in the folder when this trainer last held it
        self._unlogged: dict[str, Any] = {}  # the newest value of each metric since the last row
        self._changers: list[hooks.Changer] = []
        self._hook_states: dict[str, Any] = {}  # that wait for their hooks to be added again
        self._show: Callable[[Any], None] | None = None
        self._witness: hooks.Witness | None = None
        self._in_checkpoint = False
        self._opened_with: Mapping[str, Any] = {}  # the settings, which a hook may change since
        self._save_at = 0.0

    def _settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _weights(self) -> dict[str, Any]:
        """What a policy's file holds."""
        raise NotImplementedError

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [part for part in self._parts.values() if isinstance(part, torch.optim.Optimizer)]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole run, as one tree of tensors and plain values."""
        return self._state(self._others) if self._in_checkpoint else super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load(state, self._others if self._in_checkpoint else self._parts)

    @contextlib.contextmanager
    def _checkpointing(self) -> Iterator[None]:
        """Checkpoints go through `state_dict`, which a subclass may extend, but without buffers."""
        self._in_checkpoint = True
        try:
            yield
        finally:
            self._in_checkpoint = False

    def _state(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        held = {id(part) for part in self._parts.values()}
        added = vars(self).keys() - self._recipes_own if self._subclass else set()
        own = {k: x for k in sorted(added) if id(x := vars(self)[k]) not in held}
        states = {"attributes": subclasses.state_of(own), "hooks": hooks.states_of(self)}
        return super()._state(parts) | states

    def _load(self, state: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
        super()._load(state, parts)
        if self._subclass:
            subclasses.restore(self, copy.deepcopy(state.get("attributes", {})))
        self._hook_states = dict(state.get("hooks", {}))
        hooks.restore(self, self._hook_states)

    def add_hook(self, event: str, hook: Hook, *, every: int = 0) -> None:
        super().add_hook(event, hook, every=every)
        hooks.restore(self, self._hook_states)

    def _call(self, event: str, hook: Hook, every: int) -> None:
        if self._witness is None or event == "end" or hook is self._own_hook:
            hook(self)
        elif self._witness.call(event, hook, every):
            self._write_config()

    def _before_loop(self) -> None:
        with _ranks.together():
            self._check_hooks()

    def _check_hooks(self) -> None:
        if self.frames < self.config.total_frames and not _ranks.rank():
            hooks.refuse_missing(self._changers, self._hooks, self.frames)

    def _write_config(self) -> None:
        assert self._folder is not None
        settings = {**self._opened_with, **self._subclass}
        settings |= {"hooks": plain(self._changers)} if self._changers else {}
        if settings != run_folder.read_config(self._folder.path).values:
            self._folder.write_config(settings)

    @contextlib.contextmanager
    def _writing(self, out: Path) -> Iterator[None]:
        """Hold the run's folder, and first make it agree with this trainer."""
        with contextlib.ExitStack() as stack:
            with _ranks.together():
                if not _ranks.rank():
                    self._open_files(out, stack)
            self._folder = self._folder or run_folder.RunFolder(out)
            if _ranks.any_of(not (self._folder.path / "config.yaml").exists()):
                raise UsageError(f"not every rank sees {out}: put it on a shared file system")
            if hasattr(self.collector, "_ask"):
                self.collector._ask("outlast_sigterm")
            self._save_at = self.seconds + _LEAST_WAIT
            try:
                yield
            except OSError as error:
                if self.seconds:
                    error.add_note(
                        f"the last checkpoint is whole: go on with `canter resume {out}`"
                    )
                raise
            self._save_policies()

    def _open_files(self, out: Path, stack: contextlib.ExitStack) -> None:
        if not self._hooks["start"]:  # which may add others
            self._check_hooks()
        self._opened_with = settings = self._settings()
        if is_new := self._folder is None:
            self._folder = run_folder.RunFolder.create(out, {**settings, **self._subclass})
        folder = self._folder
        assert folder is not None
        stack.enter_context(folder.locked())
        if folder.checkpoints.frames() != self._checkpoints:
            raise UsageError(f"another trainer has gone on with {out}: resume it anew")
        stack.callback(lambda: setattr(self, "_checkpoints", folder.checkpoints.frames()))
        if is_new:
            stack.enter_context(self._discarding_a_false_start(folder))
        self._write_config()
        self._witness = hooks.Witness(self, self._changers)
        folder.go_back(self.frames)
        columns = (*_COLUMNS, *self._columns)
        self._file = MetricsFile(folder.path / "metrics.csv", columns, self.frames)
        if self._best.weights is not None:
            self._save_policy(self._best.weights, "best")
        with forked():
            self._sinks = [
                stack.enter_context(
                    open_logger(name, folder.path, settings, self._file, self.frames)
                )
                for name in self._loggers
            ]

    @contextlib.contextmanager
    def _discarding_a_false_start(self, folder: run_folder.RunFolder) -> Iterator[None]:
        """After an error in the first batch, the corrected command can have the same folder."""
        try:
            yield
        except Exception:
            if not self.seconds:
                folder.discard()
                self._folder = None
            raise

    def _after_batch(self, before: int) -> None:
        if self._show is not None:
            self._show(self)
        if self._folder is None:
            return
        config, frames = self.config, self.frames
        if (found := self._found if self._metrics is None else self._metrics) is not None:
            self._unlogged.update(found)
        every = config.log_every
        every = -(-config.total_frames // _ROWS) if every == "auto" else every or 1
        if (
            frames // every > before // every
            or frames >= config.total_frames
            or "eval_return" in self._unlogged
        ):
            self._log()
        if (every := config.checkpoint_every) == "auto":
            if _ranks.any_of(self.seconds >= self._save_at):
                self._save()
        elif every and frames // every > before // every:
            self._save()

    def _should_stop(self) -> bool:
        return _ranks.any_of(self._stopping)  # a signal may reach the ranks at different batches

    def _after_loop(self) -> None:
        if self._folder is not None:
            self._save()

    def _row(self) -> dict[str, float]:
        return self._as_metrics(self._unlogged) | {"frames": self.frames, "seconds": self.seconds}

    @counted_as("logging")
    def _log(self) -> None:
        row, self._unlogged = self._row(), {}
        if _ranks.rank():
            return
        self._file.log(row)
        for logger in self._sinks:
            logger.log_metrics({k: x for k, x in row.items() if k != "frames"}, self.frames)

    @counted_as("saving", whole=True)
    def _save(self) -> None:
        assert self._folder is not None
        if _ranks.any_of(self.frames in self._folder.checkpoints.frames()):
            return
        began = time.perf_counter()
        if not _ranks.rank():
            self._file.sync()  # a checkpoint must never be ahead of the rows
            for logger in self._sinks:
                logger.flush()
        with self._checkpointing():
            state = self.state_dict() | {"unlogged": self._row()}
        state |= {"settings": self._settings(), "machine": machine(self.config)}
        try:
            keep = self.config.keep_checkpoints
            self._folder.checkpoints.save(self.frames, state, self._buffers, keep)
        except UnsavableError as error:
            warnings.warn(f"only the policy is saved, because it {error}", stacklevel=1)
            self._folder.checkpoints.drop_start()
        self._save_policy(self._weights(), "policy")
        self._save_at = self.seconds + max(
            _LEAST_WAIT, _WAIT_PER_COST * (time.perf_counter() - began)
        )

    def _save_policy(self, weights: Any, name: str) -> None:
        assert self._folder is not None
        if not _ranks.rank():
            self._folder.save_policy(weights, name)

    def _save_policies(self) -> None:
        weights = self._weights()
        for name in ("policy", "best") if self._best.weights is None else ("policy",):
            self._save_policy(weights, name)


class _Best:
    """The evaluations so far."""

    latest: float | None = None
    score: float | None = None
    weights: Mapping[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self.latest, "score": self.score, "weights": self.weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.latest, self.score, self.weights = state["latest"], state["score"], state["weights"]
