"""What the on-policy and the off-policy loop share: settings, schedules, collector and loss."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Literal, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn

from canter import _ranks
from canter._errors import UsageError, nearest
from canter._keys import leaves
from canter.collectors import Collector, MultiSyncCollector
from canter.data._moments import moments_in
from canter.envs import EnvBase
from canter.objectives import LossModule
from canter.trainers._config import user_code
from canter.trainers._config.base import Code, Config, Count, Group, Number
from canter.trainers._envs.sources import allowed_cores
from canter.trainers._episodes import EpisodeLog
from canter.trainers._loops.on_ray import collector_on_ray
from canter.trainers._loops.recipe import Recipe
from canter.trainers._loops.shares import SharedCollector, SharedEpisodeLog, own_seed, share
from canter.trainers.learner import Learner

_G = TypeVar("_G", bound=Group)
_MAX_BATCH_BYTES = 2**35
_COMPILE_SECONDS = 1.2  # a first compilation of an update and a policy, on a typical CPU
_INDUCTOR_SECONDS = 45  # the same for other devices
_STEPS_LIKE_AN_UPDATE = 12  # of a recurrent network, which have as many operations as an update
_POLICY_SECONDS = 2e-4  # what capture saves in one call of a policy


def defaults(**values: Any) -> Callable[[type[_G]], type[_G]]:
    """Gives inherited settings other defaults, with their limits and descriptions kept."""

    def change(kind: type[_G]) -> type[_G]:
        for name, value in values.items():
            kind.model_fields[name].default = value
        kind.model_rebuild(force=True)
        return kind

    return change


class Schedule(Group):
    """What changes in the course of a run."""

    lr: Literal["constant", "linear", "cosine"] = "linear"
    """How the learning rate falls."""
    final_lr: Number = Field(0.02, ge=0, le=1)
    """The share of the learning rate that is left at the end."""
    frames: Count | None = Field(None, ge=1)
    """The frames after which schedules stay at their final values. By default they end with the
    run, also with one that is extended."""


class AgentConfig(Config):
    """The settings of every recipe that learns from rewards."""

    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    """What follows each hidden layer."""
    network: Code = None
    """Your own network in place of each MLP, made as `network(in_features, out_features)`."""
    encoder: Code = None
    """Your own module from observations to features, made as `encoder(specs)`."""
    loss: Code = None
    """Your own loss, made with the arguments of the recipe's: a subclass of it, say."""
    loss_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More arguments for the loss, as in `loss_kwargs.loss_function=l1`."""
    schedule: Schedule = Schedule()
    """What changes in the course of a run."""
    max_grad_norm: Number | None = Field(0.5, gt=0)
    """Gradients are scaled down to this norm."""
    normalize_observations: bool = True
    """Standardise numeric observations inside the policy, by running statistics."""


class Memory(Group):
    """The settings of the recipes whose policy can be recurrent."""

    recurrent: Literal["lstm", "gru"] | None = None
    """Give the policy a memory, for tasks in which an observation does not tell all."""
    recurrent_size: Count = Field(64, ge=1, le=16_384)
    """The size of that memory."""
    sequence_length: Count = Field(16, ge=1, le=100_000)
    """Consecutive steps that a recurrent policy is trained on: how far back it learns to look."""


class Agent(Recipe):
    learner: Learner
    _takes_ranks = True
    _postponed: Mapping[str, Tensor] = {}  # see `_observing`
    _update_seconds: ClassVar[float]  # what capture saves in one update, on a typical CPU

    @classmethod
    def _decided(cls, config: Any, updates: float) -> Any:
        """`config` with `compile=auto` decided: whether capture saves more than it takes."""
        if config.compile != "auto":
            return config
        unrolled = (sequence_steps(config) or 0) / _STEPS_LIKE_AN_UPDATE
        calls = config.total_frames / config.num_envs
        saved = updates * cls._update_seconds * (1 + unrolled) + calls * _POLICY_SECONDS
        taken = _COMPILE_SECONDS if torch.device(config.device).type == "cpu" else _INDUCTOR_SECONDS
        return config._updated({"compile": saved > taken * (1 + unrolled)})

    def _new_loss(self, default: type[LossModule], *networks: Any, **options: Any) -> Any:
        """The recipe's loss or the user's own, from the same arguments."""
        make: Callable[..., Any] = user_code.load(self.config.loss or default)
        options |= self.config.loss_kwargs
        try:
            inspect.signature(make).bind(*networks, **options)
            loss = make(*networks, **options)
        except (TypeError, ValueError) as error:
            if make is default and not self.config.loss_kwargs:
                raise
            known = inspect.signature(default).parameters
            hints = (nearest(key, known) for key in self.config.loss_kwargs if key not in known)
            raise UsageError(
                f"cannot make the loss: {error}{next(hints, '')}; "
                f"it gets {default.__name__}'s arguments and loss_kwargs"
            ) from error
        if not isinstance(loss, LossModule):
            raise UsageError(f"loss must make a LossModule, not a {type(loss).__name__}")
        return loss

    def _adam(self, parameters: Iterable[Tensor], eps: float = 1e-8) -> torch.optim.Adam:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        return torch.optim.Adam(self._scheduled(trained), self.config.lr, eps=eps, fused=True)

    def _scheduled(self, parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
        """An optimiser's one group, which `_set_lr` sets until somebody else does."""
        return [{"params": list(parameters), "scheduled_lr": self.config.lr}]

    def _new_collector(self, env: EnvBase, policy: nn.Module, **options: Any) -> Any:
        config, envs, ranks = self.config, share(self.config.num_envs), _ranks.count()
        self._episodes = (EpisodeLog if ranks == 1 else SharedEpisodeLog)(envs)
        self._step_layout = env._step_layout
        warmup = options.get("init_random_frames", 0)
        options |= {
            "frames_per_batch": share(config.frames_per_batch),
            "total_frames": -(-config.total_frames // ranks),
            "init_random_frames": -(-warmup // ranks),
            "compile_policy": config.compile,
            "storing_device": config.device,
        }
        collector: Any
        if workers := config.num_workers:
            options |= {"num_workers": workers, "cat_results": 0, "timeout": config.timeout}
            if config.ray.address is None:
                make = partial(self._source.batch, envs // workers, config.device)
                collector = MultiSyncCollector(make, policy, **options)
            else:
                collector = collector_on_ray(
                    config, self._source, envs // workers, policy, **options
                )
        else:
            batch = self._source.training_batch(
                envs, config.device, cores=allowed_cores(config), frames=config.total_frames
            )
            collector = Collector(batch, policy, **options)
        collector.set_seed(own_seed(config.seed))
        if ranks == 1:
            return collector
        for moments in moments_in(policy) + moments_in(self.learner.loss):
            moments.pooled = True
        return SharedCollector(collector)

    def _on_batch(self) -> None:
        """Count the episodes, before a hook or a subclass can change their rewards."""
        self._episodes.add_batch(self._step_layout, leaves(self.batch), self.batch.shape)

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        """A block that moves the normalisers. The final policy keeps the scale that it learned on,
        so after the last batch their new values are put aside, in case the run is extended."""
        if self.frames < self.config.total_frames:
            yield
            return
        before = {name: x.clone() for name, x in self.policy.named_buffers()}
        yield
        now = dict(self.policy.named_buffers())
        self._postponed = {k: x.clone() for k, x in now.items() if not x.equal(before[k])}
        for name in self._postponed:
            now[name].copy_(before[name])

    def _before_loop(self) -> None:
        super()._before_loop()
        if self._postponed and self.frames < self.config.total_frames:
            for name, value in self._postponed.items():
                self.policy.get_buffer(name).copy_(value)
            self._postponed = {}
            self.collector.update_policy_weights_()

    def _state(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        return super()._state(parts) | {"postponed": self._postponed}

    def _load(self, state: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
        super()._load(state, parts)
        self._postponed = dict(state.get("postponed", {}))

    def _pool_statistics(self) -> None:
        """Let the transforms of the ranks' envs agree."""
        if _ranks.count() > 1 and hasattr(self.collector, "env"):
            for moments in moments_in(self.collector.env):
                moments.pool()

    def _done(self, frames: int) -> float:
        """How far along the schedules are after `frames`, from 0 to 1."""
        return min(frames / (self.config.schedule.frames or self.config.total_frames), 1)

    def _set_lr(self) -> float:
        """Set the learning rate for the newest batch."""
        config, done = self.config, self._done(self.frames - self.config.frames_per_batch)
        fallen = {"constant": 0, "linear": done, "cosine": (1 - math.cos(math.pi * done)) / 2}
        lr = config.lr * (1 - (1 - config.schedule.final_lr) * fallen[config.schedule.lr])
        for phase in self.learner.phases:
            for group in phase.optimizer.param_groups:
                if group.get("scheduled_lr", group["lr"]) == group["lr"]:
                    group["lr"] = group["scheduled_lr"] = lr
                else:  # the user has taken it over, from a hook or with a scheduler of torch's
                    group["scheduled_lr"] = None
        return float(self.learner.phases[0].optimizer.param_groups[0]["lr"])

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [phase.optimizer for phase in self.learner.phases]


def with_sizes(config: Any, usual: dict[str, Any], env: EnvBase, steps: int, unit: int) -> Any:
    """Apply the `usual` settings, bend sizes that were not chosen, and refuse odd ones that were.

    A batch has a multiple of `unit` steps from each env, and by default at least `steps`.
    """
    ranks = 1 if hasattr(config, "dataset") else _ranks.count()
    workers = (config.num_workers or 1) * ranks
    if env.batch_size.numel() > 1:  # it batches itself
        usual = usual | {"num_envs": env.batch_size.numel() * workers}
    chosen, first = config.model_fields_set, config._with_defaults(usual)
    envs, frames = first.num_envs, first.frames_per_batch
    if "num_envs" not in chosen and env.batch_size.numel() == 1:
        envs = rounded_up(envs, workers)
        while "frames_per_batch" in chosen and frames % (envs * unit) and envs > workers:
            envs -= workers
    if "frames_per_batch" not in chosen:
        frames = rounded_up(max(frames, steps * envs), envs * unit)
    check_multiple("num_envs", envs, "num_workers", first.num_workers or 1)
    check_multiple("num_envs", envs, "num_workers*ranks" if first.num_workers else "ranks", workers)
    check_multiple("frames_per_batch", frames, "num_envs", envs)
    check_multiple("frames_per_batch", frames, "num_envs*sequence_length", envs * unit)
    if (size := 2 * frames * observation_bytes(env)) > _MAX_BATCH_BYTES:
        raise UsageError(
            f"frames_per_batch={frames} needs {size / 2**30:.0f} GiB a batch; the limit is 32"
        )
    return first._updated({"num_envs": envs, "frames_per_batch": frames})


def observation_bytes(env: EnvBase) -> int:
    specs = [spec for spec in env._step_layout.observations.values() if spec.dtype is not None]
    return sum(s.shape.numel() * s.dtype.itemsize for s in specs) // env.batch_size.numel()


def rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def check_multiple(name: str, size: int, of: str, count: int) -> None:
    if size % count:
        raise UsageError(f"{name}={size} must be a multiple of {of}={count}")


def check_minibatch(size: int, steps: int) -> None:
    """Each rank takes whole sequences of `steps`."""
    check_multiple("minibatch_size", size, "sequence_length", steps)
    of = "ranks" if steps == 1 else "sequence_length*ranks"
    check_multiple("minibatch_size", size, of, steps * _ranks.count())


def sequence_steps(config: Any) -> int | None:
    """The length of the sequences that a recurrent policy is trained on. None for any other."""
    return config.sequence_length if getattr(config, "recurrent", None) else None
