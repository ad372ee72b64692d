"""What every ready-made trainer shares: its envs, its evaluations and its run folder."""

import contextlib
import copy
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import nn

from canter import _ranks
from canter._capture import using_cores
from canter._clock import counted_as
from canter._errors import UsageError, require
from canter._storage.generators import forked, seed_all
from canter.envs import EnvBase
from canter.envs.base import derive_seed
from canter.trainers._config.base import RunConfig, plain
from canter.trainers._envs.sources import EnvSource, allowed_cores, checked_device
from canter.trainers._episodes import EpisodeLog, ReturnScaler
from canter.trainers._loops.shares import own_seed
from canter.trainers._runs import progress, run_folder, signals, subclasses, watchdog
from canter.trainers._runs.saved import SavedRun
from canter.trainers.evaluation import Evaluation, evaluate, evaluation_env

_SET_LATER = {"_recipes_own", "_clock", "_file", "_sinks", "_postponed", "_description"}
# These may name a machine's own devices, files and ports.
_OWN_TO_A_RANK = {"device", "num_threads", "env_kwargs", "transforms", "network", "encoder", "loss"}
_OWN_TO_A_RANK |= {"loss_kwargs"}


class Recipe(SavedRun):
    """A subclass defines `_settle`, `_make_policy` and `_assemble`."""

    _algorithm: ClassVar[str]
    _config_class: ClassVar[type[RunConfig]]
    _takes_ranks: ClassVar[bool] = False  # whether it can be shared out under torchrun

    policy: nn.Module

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self._subclass = subclasses.settings_of(cls, arguments, keywords)
        return self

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
        users = vars(self).keys() - {"_subclass"}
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
        self._eval_env: EnvBase | None = None
        self._has_hung = False
        self._rescheduled = False  # whether it was resumed with other schedules
        with forked(config.seed), self._source.sample() as sample:
            self.config = self._settle(config, sample)
            seed_all(config.seed)
            with _threads(self.config):
                collector, update, parts = self._assemble(sample)
            if _ranks.rank():
                seed_all(own_seed(config.seed))
            super().__init__(collector, update, parts={"policy": self.policy, **parts})
        if self.config.eval_every:
            self._own_hook = Recipe._evaluate_now
            self.add_hook("update", self._own_hook, every=self.config.eval_every)
        self._recipes_own = (vars(self).keys() - users) | _SET_LATER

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
            try:
                with (
                    shown if self._progress else contextlib.nullcontext() as self._show,
                    watchdog.watching(self, self.config.timeout, sigterm=self.out is not None),
                ):
                    metrics = self._loop()
            except watchdog.HangError:
                self._has_hung = True
                watchdog.exit_despite_threads(143 if self._stopping else 1)
                raise
            if self._progress and self.frames > frames:
                progress.say(progress.breakdown(self.timings))
        return metrics

    def _settings(self) -> dict[str, Any]:
        return {"algorithm": self._algorithm, "env": self._env_name, **plain(self.config)}

    def _weights(self) -> dict[str, Any]:
        self._source.follow(self.collector)
        return self.policy.state_dict() | self._source.statistics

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
        with contextlib.ExitStack() as stack:
            if self._has_hung:  # then the env may not close either
                stack.enter_context(contextlib.suppress(watchdog.HangError))
                stack.enter_context(watchdog.watching(self, watchdog.GRACE))
            if self._eval_env is not None:
                self._eval_env.close()
            super().close()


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
