"""The trainer."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, SupportsFloat, overload

from tensordict import TensorDictBase
from torch import nn
from torch.optim import Optimizer

from canter import _ranks
from canter._clock import counted_as
from canter._config.base import plain
from canter._errors import UsageError
from canter._runs import outcomes, run_folder
from canter._sources.env_source import Env
from canter._sources.evaluation import Evaluation, evaluation_seed
from canter._storage.generators import forked
from canter._trees import Options, Saved, State
from canter.algorithms._configs import RunConfig
from canter.algorithms._registry import algorithm_named, reference_of
from canter.algorithms.base import Algorithm, DataSource, Stateful
from canter.collectors.base import BaseCollector
from canter.record.loggers import Logger
from canter.trainers import _hooks, _progress, _setup, _signals, _subclasses, _watchdog
from canter.trainers._loop import Hook, Loop, Update
from canter.trainers._op_loop import OpLoop
from canter.trainers._recorder import Recorder
from canter.trainers._setup import Place


class Trainer(OpLoop):
    """Runs an algorithm on an env, with its workers, replay, schedules, evaluations and folder.

    Args:
        algorithm: an `Algorithm` class, a name such as "ppo", or "file.py:Class".
        env: a Gymnasium id, "file.py:Class", or a class or function that makes one env.
        config: the algorithm's `Config`, or a file. Keywords change single settings.
        out: a new folder for the config, the metrics, the checkpoints and the policy.
        progress: show return, speed and time left on standard error.

    It also has the algorithm's attributes, such as `learner`, and its data's `replay`. It takes
    over the random state of torch, numpy and Python, and keeps it apart from the caller's.

    >>> from canter.algorithms import PPO
    >>> from canter.trainers import Trainer
    >>> trainer = Trainer(PPO, "CartPole-v1", total_frames=2048, progress=False)
    >>> trainer.train()["frames"], len(trainer.evaluate(episodes=3).returns)
    (2048, 3)

    Given a `collector` and a function `update` instead, it is only the loop, with its hooks and its
    `state_dict`. `parts` then names the other things whose state belongs to the run.

    >>> from canter.collectors import Collector
    >>> from canter.envs import GymEnv
    >>> collector = Collector(GymEnv("CartPole-v1"), frames_per_batch=10, total_frames=40)
    >>> trainer = Trainer(collector, lambda batch: {"reward": batch["next", "reward"].sum()})
    >>> trainer.add_hook("update", lambda t: print(t.frames, t.metrics["reward"]), every=20)
    >>> _ = trainer.train()
    20 10.0
    40 10.0

    Given a `collector`, a `loss_module` and an `optimizer`, it is TorchRL's: see `register_op`.
    """

    out: Path | None = None
    config: Any  # the algorithm's, with nothing left to decide
    algorithm: Algorithm  # with several groups of agents, that of the first
    policy: nn.Module  # from the env's own observations to its actions
    _arguments: tuple[tuple[object, ...], dict[str, object]]
    _data: DataSource | None = None
    _witness: _hooks.Witness | None = None

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        self = super().__new__(cls)
        self._arguments = arguments, keywords  # a subclass's own are saved with the run
        return self

    @overload
    def __init__(
        self,
        algorithm: type[Algorithm] | str,
        env: Env,
        config: RunConfig | Place | None = None,
        *,
        out: Place | None = None,
        progress: bool = True,
        trust_code: bool = False,
        **settings: object,
    ) -> None: ...

    @overload
    def __init__(
        self,
        collector: BaseCollector,
        update: Update,
        *,
        parts: Mapping[str, Stateful] | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        *,
        collector: BaseCollector,
        total_frames: int,
        frame_skip: int,
        optim_steps_per_batch: int,
        loss_module: nn.Module,
        optimizer: Optimizer | None = None,
        logger: Logger | None = None,
        clip_grad_norm: bool = True,
        clip_norm: float | None = None,
        progress_bar: bool = True,
        seed: int | None = None,
        save_trainer_interval: int = 10_000,
        log_interval: int = 10_000,
        save_trainer_file: Place | None = None,
        num_epochs: int = 1,
    ) -> None: ...

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if "loss_module" in keywords:
            self._open_ops(*arguments, **keywords)
            return
        first = arguments[0] if arguments else keywords.get("algorithm")
        if isinstance(first, Algorithm):
            raise TypeError("a trainer makes the algorithm itself: give it the class")
        (self._open_run if isinstance(first, str | type) else self._open_loop)(
            *arguments, **keywords
        )

    def _open_loop(
        self,
        collector: BaseCollector,
        update: Update,
        *,
        parts: Mapping[str, Stateful] | None = None,
    ) -> None:
        Loop.__init__(self, collector, update, parts)

    def _open_run(
        self,
        algorithm: type[Algorithm] | str,
        env: Env,
        config: RunConfig | Place | None = None,
        *,
        out: Place | None = None,
        progress: bool = True,
        trust_code: bool = False,
        **settings: object,
    ) -> None:
        users, kind = vars(self).keys() - {"_arguments"}, algorithm_named(algorithm)
        config = _setup.config_from(kind, env, config, settings, trust_code)
        _setup.check_machine(kind, config, out is not None)
        self.out = None if out is None else Path(_ranks.first_text(str(Path(out)))).expanduser()
        if self.out is not None:
            run_folder.refuse_if_taken(self.out)
        with forked(config.seed):
            self._data = data = _setup.data_for(kind, env, config)
            _setup.start(data)
            self._recorder = Recorder(self, data, self._checkpoint)
            Loop.__init__(
                self, data.collector, self._learn, {**data.parts, "best": self._recorder.best}
            )
        self.config, self.algorithm, self.policy = data.config, data.algorithms[0], data.policy
        self._names = {"algorithm": reference_of(kind), "env": data.env_name}
        self._subclass = _subclasses.settings_of(type(self), kind, *vars(self).pop("_arguments"))
        self._shows_progress = progress and not _ranks.rank()
        self._show: Callable[[Loop], None] | None = None
        self._changers: list[_hooks.Changer] = []
        self._hook_states: dict[str, object] = {}  # that wait for their hooks to be added again
        self._opened_with: dict[str, object] = {}  # the settings, which a hook may change since
        self._has_hung = self._in_checkpoint = False
        self._rescheduled = False  # whether it was resumed with other schedules
        self._witness = None
        if data.config.eval_every:
            self.add_hook("update", _evaluate_and_keep_best, every=data.config.eval_every)
        self._not_users = (vars(self).keys() - users) | {"_not_users"}

    @property
    def _run(self) -> DataSource:
        if self._data is None:
            raise AttributeError("this trainer is only a loop: it was given no algorithm")
        return self._data

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and (data := self._data) is not None:
            owner = data if name in ("algorithms", "replay") else data.algorithms[0]
            if name in vars(owner):
                return vars(owner)[name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def train(self) -> dict[str, float]:
        """Train, and return the last metrics. With `out`, Ctrl-C and SIGTERM first save the run."""
        self._stopping, frames = False, self.frames
        if self._data is None:
            return self._loop() if self._ops is None else self._train_with_ops()
        config = self._data.config
        if self.out is None and set(config.loggers) - {"csv"}:
            raise UsageError("loggers write into the run's folder, so give one with out=")
        with contextlib.ExitStack() as stack:
            stack.enter_context(_setup.threads(config))
            if self.out is not None:
                self._open_folder(self.out, stack)
            total = len(self.collector) * self.collector.frames_per_batch
            shown = _progress.progress(total, self.frames, self.seconds, self._recorder.best)
            try:
                with (
                    shown if self._shows_progress else contextlib.nullcontext() as self._show,
                    self._watching(config.timeout, sigterm=self.out is not None),
                ):
                    metrics = self._loop()
            except _watchdog.HangError:
                self._has_hung = True
                _watchdog.exit_despite_threads(143 if self._stopping else 1)
                raise
            if self._shows_progress and self.frames > frames:
                _progress.say(_progress.breakdown(self.timings))
        return metrics

    def _open_folder(self, out: Path, stack: contextlib.ExitStack) -> None:
        stack.enter_context(_signals.deferred(self.stop, self._shows_progress))
        if not self._hooks["start"]:  # which may add others
            self._check_hooks()
        self._opened_with = self._settings()
        stack.enter_context(self._recorder.writing(out, self._config_file()))
        if not _ranks.rank():
            is_users = bool(self._subclass) or _subclasses.is_users(self._run.kind)
            self._witness = _hooks.Witness(self, self._run, self._changers, is_users)

    def _watching(
        self, timeout: float, sigterm: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        return _watchdog.watching([type(self), self._run.kind], timeout, sigterm=sigterm)

    def evaluate(self, episodes: int | None = None) -> Evaluation:
        """Evaluate the policy on envs of its own, with the same seed each time.

        Without `episodes`, that of a finished run is saved in its folder.
        """
        config, folder = self._run.config, self._recorder.folder
        with forked(seed := evaluation_seed(config.seed)), _setup.threads(config):
            found = self._run.evaluate(self.policy, episodes, seed)
        is_final = episodes is None and self.frames >= config.total_frames and not self._training
        is_own = folder and folder.checkpoints.frames() == self._recorder.checkpoints
        if (
            is_final
            and folder
            and is_own
            and (folder.path / "config.yaml").exists()
            and not _ranks.rank()
        ):
            final = outcomes.FinalEvaluation(self.frames, **dataclasses.asdict(found))
            outcomes.save(folder.path, final)
        return found

    def _settings(self) -> Options:
        return {**self._names, **plain(self._run.config)}

    def _config_file(self) -> Options:
        hooks = {"hooks": plain(self._changers)} if self._changers else {}
        return {**self._opened_with, **self._subclass, **hooks}

    def _learn(self, batch: TensorDictBase) -> dict[str, SupportsFloat]:
        return self._run.learn(batch, self.frames)

    def _before_loop(self) -> None:
        if self._data is not None:
            self._check_hooks()
            self._data.begin(self.frames, self._rescheduled)
            self._rescheduled = False

    def _on_batch(self) -> None:
        if self._data is not None:
            self._data.record(self.batch, self.frames)

    def _after_batch(self, before: int) -> None:
        if self._data is not None and self._show is not None:
            self._show(self)
        if self.out is not None:
            self._recorder.after_batch(before)

    def _should_stop(self) -> bool:
        """A signal may reach the ranks at different batches."""
        return super()._should_stop() if self._data is None else _ranks.any_of(self._stopping)

    def _after_loop(self) -> None:
        if self.out is not None:
            self._recorder.save()
        elif self._data is not None:
            self._data.finish()

    def _forget_episodes(self) -> None:
        if self._data is not None:
            self._data.forget_episodes()

    def add_hook(self, event: str, hook: Hook, *, every: int = 0) -> None:
        super().add_hook(event, hook, every=every)
        if self._data is not None:
            _hooks.restore(self, self._hook_states)

    def _call(self, event: str, hook: Hook, every: int) -> None:
        if self._witness is None or event == "end" or hook is _evaluate_and_keep_best:
            hook(self)
        elif self._witness.call(event, hook, every):
            self._recorder.write_config(self._config_file())

    def _check_hooks(self) -> None:
        with _ranks.together():
            if self.frames < self._run.config.total_frames and not _ranks.rank():
                _hooks.refuse_missing(self._changers, self._hooks, self.frames)

    def state_dict(self) -> State:
        """A copy of the whole run, as one tree of tensors and plain values."""
        if self._data is None:
            return super().state_dict()
        held = {id(part) for part in self._parts.values()}
        added = sorted(vars(self).keys() - self._not_users) if self._subclass else []
        own = {name: x for name in added if id(x := vars(self)[name]) not in held}
        state = self._state(self._saved_parts())
        state |= {"attributes": _subclasses.state_of(own), "hooks": _hooks.states_of(self)}
        return state if self._in_checkpoint else copy.deepcopy(state)

    def load_state_dict(self, state: Saved) -> None:
        if self._data is None:
            return super().load_state_dict(state)
        self._load(state, self._saved_parts())
        if self._subclass:
            _subclasses.restore(self, copy.deepcopy(state.get("attributes", {})))
        self._hook_states = dict(state.get("hooks", {}))
        return _hooks.restore(self, self._hook_states)

    def _saved_parts(self) -> dict[str, Stateful]:
        apart = self._recorder.buffers if self._in_checkpoint else {}
        return {name: part for name, part in self._parts.items() if name not in apart}

    @contextlib.contextmanager
    def _checkpointing(self) -> Iterator[None]:
        """Checkpoints go through `state_dict`, which a subclass may extend, but without buffers."""
        self._in_checkpoint = True
        try:
            yield
        finally:
            self._in_checkpoint = False

    def _checkpoint(self) -> State:
        with self._checkpointing():
            return self.state_dict() | {"settings": self._settings()}

    def close(self) -> None:
        """Shut the collector down, with its envs and processes."""
        with contextlib.ExitStack() as stack:
            if self._data is not None:
                if self._has_hung:  # then the env may not close either
                    stack.enter_context(contextlib.suppress(_watchdog.HangError))
                    stack.enter_context(self._watching(_watchdog.GRACE))
                self._data.close()
            super().close()


@counted_as("evaluation", whole=True)
def _evaluate_and_keep_best(trainer: Trainer) -> None:
    recorder, best = trainer._recorder, trainer._recorder.best
    trainer.metrics["eval_return"] = best.latest = trainer.evaluate().mean_return
    if best.score is None or best.latest >= best.score:
        best.score, best.weights = best.latest, copy.deepcopy(recorder.data.weights())
        recorder.save_policy(best.weights, "best")
