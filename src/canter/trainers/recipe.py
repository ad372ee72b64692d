"""What every ready-made trainer shares: its envs, its evaluations and its run folder."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from canter.envs import EnvBase
from canter.envs.base import derive_seed
from canter.trainers import _run
from canter.trainers._progress import progress as show_progress
from canter.trainers._sources import EnvSource, checked_device
from canter.trainers.config import Config, plain
from canter.trainers.evaluation import Evaluation, evaluate, evaluation_env
from canter.trainers.trainer import Trainer


class Recipe(Trainer):
    """A subclass defines `_settle`, `_make_policy` and `_assemble`."""

    _algorithm: ClassVar[str]
    _config_class: ClassVar[type[Config]]
    _columns: ClassVar[tuple[str, ...]]  # the metrics that its updates give

    policy: nn.Module

    def __init__(
        self,
        env: str | Callable[..., Any],
        config: Config | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        if config is not None and not isinstance(config, self._config_class):
            raise TypeError(f"config must be a {self._config_class.__name__}, not {config!r:.60}")
        config = (config or self._config_class())._updated(settings)
        self.out = None if out is None else Path(out).expanduser()
        if self.out is not None:
            _run.refuse_if_taken(self.out)
        device = checked_device(config.device)
        self._source, self._progress = EnvSource(env, config.env_kwargs), progress
        self._folder: _run.RunFolder | None = None
        self._eval_env: EnvBase | None = None
        self._best = _Best()
        with (
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
            self._source.sample() as sample,
        ):
            self.config: Any = self._settle(config, sample)
            torch.manual_seed(config.seed)
            with _threads(self.config.num_threads):
                collector, update, parts = self._assemble(sample)
            super().__init__(collector, update, parts={**parts, "best": self._best})
        if self.config.eval_every:
            self.add_hook("update", Recipe._evaluate_now, every=self.config.eval_every)
        if self.config.checkpoint_every:
            self.add_hook("update", Recipe._save, every=self.config.checkpoint_every)

    @classmethod
    def _settle(cls, config: Any, env: EnvBase) -> Config:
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
        if self._eval_env is None:
            with torch.random.fork_rng(devices=[]):
                self._eval_env = evaluation_env(self._source, self.config.eval_episodes)
        with _threads(self.config.num_threads):
            return evaluate(
                self.policy, self._eval_env, episodes, seed=evaluation_seed(self.config)
            )

    def train(self) -> dict[str, float]:
        """Train, and return the last metrics. The policy is saved at the end, and on Ctrl-C."""
        config = self.config
        if self.out is not None and self._folder is None:
            described = {
                "algorithm": self._algorithm,
                "env": self._source.name,
                **plain(config),
            }
            columns = (
                "frames",
                "seconds",
                "return",
                "length",
                "episodes",
                "eval_return",
                *self._columns,
            )
            self._folder = _run.RunFolder(self.out, described, columns)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_threads(config.num_threads))
            last: list[Callable[[Any], Any]] = [Recipe._log]
            if self._progress:
                total = len(self.collector) * self.collector.frames_per_batch
                last.append(stack.enter_context(show_progress(total, self.frames, self.seconds)))
            for hook in last:  # after the user's hooks, which may add metrics
                self._hooks["update"].append((hook, 0))
                stack.callback(self._hooks["update"].remove, (hook, 0))
            try:
                metrics = super().train()
            except KeyboardInterrupt:
                self._save()
                raise
            self._save()
            if self._folder is not None and self._best.score is None:
                self._folder.save(self.policy, "best")
        return metrics

    def _log(self) -> None:
        if self._folder is not None:
            self._folder.log(self.metrics)

    def _save(self) -> None:
        if self._folder is not None:
            self._folder.save(self.policy, "policy")

    def _evaluate_now(self) -> None:
        self.metrics["eval_return"] = score = self.evaluate().mean_return
        if self._best.score is None or score >= self._best.score:
            self._best.score = score
            if self._folder is not None:
                self._folder.save(self.policy, "best")

    def close(self) -> None:
        if self._eval_env is not None:
            self._eval_env.close()
        super().close()


class _Best:
    score: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"score": self.score}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.score = state["score"]


def evaluation_seed(config: Config) -> int:
    """A seed that no training env has."""
    return derive_seed(config.seed, 2**32 + 2)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
