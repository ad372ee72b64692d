"""What every ready-made trainer shares: its envs, its evaluations and its run folder."""

import contextlib
import copy
import os
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from canter import _ranks
from canter._capture import using_cores
from canter._clock import counted_as
from canter._errors import UsageError, require
from canter._storage.generators import forked, seed_all
from canter._storage.tree import UnsavableError
from canter.envs import EnvBase
from canter.envs.base import derive_seed
from canter.trainers._config.base import RunConfig, plain
from canter.trainers._envs.sources import EnvSource, allowed_cores, checked_device
from canter.trainers._episodes import EpisodeLog, ReturnScaler
from canter.trainers._loops.shares import own_seed
from canter.trainers._runs import progress, run_folder, signals
from canter.trainers._runs.checkpoints import machine
from canter.trainers._runs.metrics import MetricsFile, open_logger
from canter.trainers.evaluation import Evaluation, evaluate, evaluation_env
from canter.trainers.trainer import Trainer

_COLUMNS = ("frames", "seconds", "return", "length", "episodes", "eval_return")
_ROWS = 1000
# These may name a machine's own devices, files and ports.
_OWN_TO_A_RANK = {"device", "num_threads", "env_kwargs", "transforms", "network", "encoder", "loss"}
_OWN_TO_A_RANK |= {"loss_kwargs"}
# With checkpoint_every=auto, the wait after a checkpoint: in seconds, and in the time that it took.
_LEAST_WAIT, _WAIT_PER_COST = 15.0, 100


class Recipe(Trainer):
    """A subclass defines `_settle`, `_make_policy` and `_assemble`."""

    _algorithm: ClassVar[str]
    _config_class: ClassVar[type[RunConfig]]
    _columns: ClassVar[tuple[str, ...]]  # the metrics that its updates give
    _takes_ranks: ClassVar[bool] = False  # whether it can be shared out under torchrun

    policy: nn.Module

    def __init__(
        self,
        env: str | Callable[..., Any],
        config: RunConfig | str | os.PathLike[str] | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        progress: bool = True,
        trust_code: bool = False,
        **settings: Any,
    ) -> None:
        if isinstance(config, str | os.PathLike):
            *_, config, seeds = run_folder.open_file(
                Path(config), type(self), env, settings, trust_code
            )
            if seeds and "seed" not in settings:
                raise UsageError("a trainer runs one of the file's seeds: choose it, as seed=0")
        elif isinstance(config, self._config_class):
            config = config._updated(settings)
        elif config is None:
            config = self._config_class(**settings)
        else:
            kind = self._config_class.__name__
            raise TypeError(f"config must be a {kind} or a file's path, not {config!r:.60}")
        assert isinstance(config, RunConfig)
        if _ranks.join() > 1:
            self._check_ranks(config, out is None)
        self.out = None if out is None else Path(_ranks.first_text(os.fspath(out))).expanduser()
        if self.out is not None:
            run_folder.refuse_if_taken(self.out)
        self._loggers = sorted(set(config.loggers) - {"csv"})
        for name in self._loggers:
            require(name, name)
        checked_device(config.device)
        self._source = self._open_source(env, config)
        self._env_name, self._progress = self._source.name, progress and not _ranks.rank()
        self._folder: run_folder.RunFolder | None = None
        self._checkpoints: list[int] = []  # those in the folder when this trainer last held it
        self._eval_env: EnvBase | None = None
        self._best = _Best()
        self._rescheduled = False  # whether it was resumed with other schedules
        self._unlogged: dict[str, Any] = {}  # the newest value of each metric since the last row
        with forked(config.seed), self._source.sample() as sample:
            self.config: Any = self._settle(config, sample)
            seed_all(config.seed)
            with _threads(self.config):
                collector, update, parts = self._assemble(sample)
            if _ranks.rank():
                seed_all(own_seed(config.seed))
            parts = {"policy": self.policy, **parts, "best": self._best}
            super().__init__(collector, update, parts=parts)
        # A replay buffer may be too large to copy, so it writes itself.
        self._buffers = {name: part for name, part in parts.items() if hasattr(part, "dumps")}
        self._others = {k: part for k, part in self._parts.items() if k not in self._buffers}
        if self.config.eval_every:
            self.add_hook("update", Recipe._evaluate_now, every=self.config.eval_every)

    def _check_ranks(self, config: RunConfig, unsaved: bool) -> None:
        if not self._takes_ranks:
            raise UsageError(f"{self._algorithm} runs in one process, so not under torchrun")
        shared = {key: x for key, x in plain(config).items() if key not in _OWN_TO_A_RANK}
        if not _ranks.same(zlib.crc32(repr((self._algorithm, shared, unsaved)).encode())):
            raise UsageError("the ranks share one run, so each must be given the same settings")

    @classmethod
    def _open_source(cls, env: Any, config: Any) -> EnvSource:
        return EnvSource(env, config.env_kwargs, config.transforms)

    @classmethod
    def _settle(cls, config: Any, env: EnvBase) -> RunConfig:
        """The config with defaults that fit `env`, and with nothing left to decide."""
        raise NotImplementedError

    @classmethod
    def _make_policy(cls, config: Any, env: EnvBase) -> nn.Module:
        raise NotImplementedError

    def _assemble(self, env: EnvBase) -> tuple[Any, Callable[[Any], Any], Mapping[str, Any]]:
        """Set `policy`, and return the collector, the update and the other stateful parts."""
        raise NotImplementedError

    def evaluate(self, episodes: int | None = None) -> Evaluation:
        """Evaluate the policy on envs of its own, with the same seed each time."""
        episodes = self.config.eval_episodes if episodes is None else episodes
        seed = evaluation_seed(self.config)
        with forked(seed), _threads(self.config):
            if self._eval_env is None:
                self._eval_env = evaluation_env(self._source, self.config.eval_episodes)
            self._source.follow(self.collector, self._eval_env)
            seed_all(seed)
            return evaluate(self.policy, self._eval_env, episodes, seed=seed)

    def train(self) -> dict[str, float]:
        """Train, and return the last metrics. With `out`, Ctrl-C and SIGTERM first save the run."""
        if self.out is None and self._loggers:
            raise UsageError("loggers write into the run's folder, so give one with out=")
        self._stopping, frames = False, self.frames
        with contextlib.ExitStack() as stack:
            stack.enter_context(_threads(self.config))
            if self.out is not None:
                stack.enter_context(signals.deferred(self.stop, self._progress))
                stack.enter_context(self._writing(self.out))
            total = len(self.collector) * self.collector.frames_per_batch
            shown = progress.progress(total, self.frames, self.seconds)
            with shown if self._progress else contextlib.nullcontext() as self._show:
                metrics = self._loop()
            if self._progress and self.frames > frames:
                progress.say(progress.breakdown(self.timings))
        return metrics

    def _settings(self) -> dict[str, Any]:
        return {"algorithm": self._algorithm, "env": self._env_name, **plain(self.config)}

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
        settings, is_new = self._settings(), self._folder is None
        folder = self._folder = self._folder or run_folder.RunFolder.create(out, settings)
        stack.enter_context(folder.locked())
        if folder.checkpoints.frames() != self._checkpoints:
            raise UsageError(f"another trainer has gone on with {out}: resume it anew")
        stack.callback(lambda: setattr(self, "_checkpoints", folder.checkpoints.frames()))
        if is_new:
            stack.enter_context(self._discarding_a_false_start(folder))
        if settings != run_folder.read_config(folder.path).values:
            folder.write_config(settings)
        folder.go_back(self.frames)
        columns = (*_COLUMNS, *self._columns)
        self._file = MetricsFile(folder.path / "metrics.csv", columns, self.frames)
        if self._best.weights is not None:
            self._save_policy(self._best.weights, "best")
        with forked():
            self._sinks = [
                stack.enter_context(open_logger(name, folder.path, settings))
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
        state = self._state(self._others) | {"unlogged": self._row()}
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

    def _weights(self) -> dict[str, Any]:
        """What a policy's file holds."""
        self._source.follow(self.collector)
        return self.policy.state_dict() | self._source.statistics

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [part for part in self._parts.values() if isinstance(part, torch.optim.Optimizer)]

    def _forget_episodes(self) -> None:
        for part in self._parts.values():
            part = getattr(part, "loss", part)
            for piece in part.modules() if isinstance(part, nn.Module) else [part]:
                if isinstance(piece, EpisodeLog | ReturnScaler):
                    piece.carry.zero_()

    @counted_as("evaluation", whole=True)
    def _evaluate_now(self) -> None:
        best = self._best
        self.metrics["eval_return"] = best.latest = self.evaluate().mean_return
        if best.score is None or best.latest >= best.score:
            best.score, best.weights = best.latest, copy.deepcopy(self._weights())
            if self._folder is not None:
                self._save_policy(best.weights, "best")

    def close(self) -> None:
        if self._eval_env is not None:
            self._eval_env.close()
        super().close()


class _Best:
    """The evaluations so far."""

    latest: float | None = None
    score: float | None = None
    weights: Mapping[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self.latest, "score": self.score, "weights": self.weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.latest, self.score, self.weights = state["latest"], state["score"], state["weights"]


def evaluation_seed(config: RunConfig) -> int:
    """A seed that no training env has."""
    return derive_seed(config.seed, 2**32 + 2)


@contextlib.contextmanager
def _threads(config: RunConfig) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(config._torch_threads)
    try:
        with using_cores(allowed_cores(config)):
            yield
    finally:
        torch.set_num_threads(before)
