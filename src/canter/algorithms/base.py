"""What an algorithm is, and what a trainer asks of the source of its data."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol, SupportsFloat, TypeAlias, TypeVar

from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._config import user_code
from canter._errors import UsageError, nearest
from canter._keys import STACK, leaves
from canter._sources.env_source import Env
from canter._sources.evaluation import Evaluation
from canter._storage.tree import save_tree
from canter._trees import Saved
from canter.algorithms._configs import AlgorithmConfig, RunConfig
from canter.algorithms._specs import EnvSpecs
from canter.collectors.base import BaseCollector
from canter.objectives import LossModule, SoftUpdate
from canter.objectives._targets import delayed_networks

Metrics: TypeAlias = Mapping[str, SupportsFloat]  # a TensorDict of scalars is one too
POLICY_FORMAT = "canter.policy"
_Loss = TypeVar("_Loss", bound=LossModule)


class Algorithm:
    """Builds networks for an env's specs, and updates them from batches. It does no I/O.

    A subclass has a nested `Config`, names its `data`, sets `policy` in `__init__`, and defines
    `update`. Whatever it keeps in attributes is checkpointed: modules, optimisers, learners,
    tensors, generators and counters, also inside lists, dicts and objects of your own.

    Attributes:
        Config: its settings: a subclass of the config that its `data` needs.
        data: where batches come from: `Rollouts`, `Replay`, `TeamReplay`, `Dataset` or `SelfPlay`.
        actions: the kinds of action that it takes: "discrete", "continuous" or both. With both,
            `Rollouts` takes any other kind too.
        policy: the module that is evaluated, saved and exported.
        exploration_policy: the module that collects, if that is not `policy`.

    >>> from torch.optim import Adam
    >>> from canter.algorithms import Advantages, Algorithm, OnPolicyConfig, Rollouts, networks
    >>> from canter.objectives import A2CLoss
    >>> from canter.trainers import Learner, Trainer
    >>> class Mine(Algorithm):
    ...     class Config(OnPolicyConfig):
    ...         lmbda: float = 0.9
    ...     data = Rollouts
    ...     def __init__(self, config, specs):
    ...         super().__init__(config, specs)
    ...         self.policy, critic = networks.actor_critic(specs, config)
    ...         self.advantages = Advantages(self.policy, critic, specs, config, config.lmbda)
    ...         loss = A2CLoss(self.policy, critic)
    ...         self.learner = Learner(loss, Adam(loss.parameters(), config.lr))
    ...     def update(self, batch):
    ...         return self.learner.update(self.advantages(batch))
    >>> Trainer(Mine, "CartPole-v1", total_frames=1024, progress=False).train()["frames"]
    1024
    """

    Config: ClassVar[type[RunConfig]]
    data: ClassVar[type["DataSource"]]
    actions: ClassVar[tuple[str, ...]] = ("discrete", "continuous")

    policy: nn.Module
    exploration_policy: nn.Module | None = None
    _has_made_loss = False

    def __init__(self, config: RunConfig, specs: EnvSpecs) -> None:
        self.config, self.specs = config, specs

    def prepare(self, batch: TensorDictBase) -> TensorDictBase:
        """What is kept of a batch that has just been collected, [envs, time]. By default, all."""
        return batch

    def update(self, batch: TensorDictBase) -> Metrics | None:
        """Learn from a batch, and return scalars to log. `data` says what the batch is."""
        raise NotImplementedError(f"{type(self).__name__} defines no update")

    def anneal(self, progress: float) -> Metrics | None:
        """Set what changes over the run, before a batch is collected. `progress` goes from 0 to 1.

        The trainer moves the learning rates itself.
        """
        return None

    def refuse_keys(self, *keys: str, because: str) -> None:
        """Stop a run that has changed one of these keys, which would have no effect."""
        for key in keys:
            if getattr(self.config, key) != type(self.config).model_fields[key].default:
                raise UsageError(f"{name_of(type(self))} has no use for {key}: {because}")

    def make_loss(self, default: type[_Loss], *networks: object, **options: object) -> _Loss:
        """`default(*networks, **options)`, or what the keys `loss` and `loss_kwargs` make of it.

        A loss for a group of agents gets that group's keys.
        """
        config = self.config
        assert isinstance(config, AlgorithmConfig)
        make, self._has_made_loss = user_code.load(config.loss or default), True
        options |= config.loss_kwargs
        try:
            inspect.signature(make).bind(*networks, **options)
            loss = make(*networks, **options)
        except (TypeError, ValueError) as error:
            if make is default and not config.loss_kwargs:
                raise
            known = inspect.signature(default).parameters
            hints = (nearest(key, known) for key in config.loss_kwargs if key not in known)
            raise UsageError(
                f"cannot make the loss: {error}{next(hints, '')}; "
                f"it gets {default.__name__}'s arguments and loss_kwargs"
            ) from error
        if not isinstance(loss, LossModule):
            raise UsageError(f"loss must make a LossModule, not a {type(loss).__name__}")
        if self.specs.group:
            keys = self.specs.value_keys
            loss.set_keys(**{name: keys[name] for name in keys.keys() & vars(loss.tensor_keys)})
        return loss  # type: ignore[return-value]


class stacked:
    """Marks an `update` that takes several minibatches at once, [updates, rows], which is quicker.

    Pass them to `Learner.update_each`. A subclass may still call it with a single minibatch.

    >>> from canter.algorithms import SAC, stacked
    >>> class Quiet(SAC):
    ...     @stacked
    ...     def update(self, minibatches):
    ...         self.learner.update_each(minibatches)
    """

    def __init__(self, update: Callable[[Any, TensorDictBase], Metrics | None]) -> None:
        self.function = update
        functools.update_wrapper(self, update)

    def __get__(
        self, algorithm: Algorithm | None, owner: type | None = None
    ) -> Callable[..., Metrics | None]:
        return self if algorithm is None else functools.partial(self, algorithm)

    def __call__(self, algorithm: Algorithm, batch: TensorDictBase) -> Metrics | None:
        if batch.names[0] == STACK:
            return self.function(algorithm, batch)
        metrics = self.function(algorithm, stack := batch.unsqueeze(0))
        for path in (entries := leaves(stack)).keys() - leaves(batch).keys():
            batch.set(path, entries[path][0])
        return metrics


def soft_update(loss: nn.Module, tau: float) -> Callable[[], None] | None:
    """A `Phase`'s `after` that moves the loss's target networks. None if the loss has none."""
    return SoftUpdate(loss, tau=tau).step if delayed_networks(loss) else None


def metrics_of(result: Metrics | None) -> dict[str, SupportsFloat]:
    """What `update` or `anneal` returned, without the entries that are no scalars."""
    if result is not None and not isinstance(result, Mapping):
        raise UsageError(f"an algorithm's metrics are a dict of numbers, not {result!r:.60}")
    items = () if result is None else result.items()
    return {name: x for name, x in items if not isinstance(x, Tensor) or x.numel() == 1}


def name_of(kind: type[Algorithm]) -> str:
    """As the command line takes a built-in one, and as messages call any."""
    is_built_in = kind.__module__.startswith("canter.algorithms.")
    return kind.__module__.rpartition(".")[2] if is_built_in else kind.__name__


class Stateful(Protocol):
    def state_dict(self) -> Saved: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class DataSource:
    """The envs, the collector and the stored frames of one run, and the algorithm that they feed.

    A trainer calls `resolve_config`, `build` and `start`, and then `record` and `learn` for each
    batch.
    """

    config_type: ClassVar[type[RunConfig]]
    takes_ranks: ClassVar[bool] = False  # whether it can be shared out under torchrun

    env_name: str | None  # for the run's folder; None if only Python can pass the env
    algorithms: list[Algorithm]  # one for each group of agents
    policy: nn.Module  # for the env's own observations and actions
    collector: BaseCollector
    parts: dict[str, Stateful]  # all that a checkpoint holds, besides the collector

    def __init__(self, kind: type[Algorithm], env: Env, config: RunConfig) -> None:
        self.kind, self.name, self.config = kind, name_of(kind), config

    def resolve_config(self) -> None:
        """Give `config` defaults that fit the env, and leave nothing in it to decide."""
        raise NotImplementedError

    def build(self) -> None:
        """Set `algorithms` and `policy`."""
        raise NotImplementedError

    def start(self) -> None:
        """Set `collector` and `parts`."""
        raise NotImplementedError

    def begin(self, frames: int, rescheduled: bool) -> None:
        """Training starts, or goes on after `frames`, perhaps with other schedules than before."""

    def record(self, batch: TensorDictBase, frames: int) -> None:
        """Count a new batch's episodes, before anything can change its rewards."""

    def learn(self, batch: TensorDictBase, frames: int) -> dict[str, SupportsFloat]:
        """Make the updates that are due now that `batch` has brought the run to `frames`."""
        raise NotImplementedError

    def finish(self) -> None:
        """Training has stopped, and the collector may be closed next."""

    def forget_episodes(self) -> None:
        """The open episodes will not go on, so sums over them must not."""

    def evaluate(self, policy: nn.Module, episodes: int | None, seed: int) -> Evaluation:
        raise NotImplementedError

    def weights(self) -> dict[str, Tensor]:
        """What a saved policy holds."""
        raise NotImplementedError

    def save_policy(self, weights: Mapping[str, Tensor], folder: Path, name: str) -> None:
        save_tree(weights, folder / f"{name}.safetensors", POLICY_FORMAT)

    def close(self) -> None:
        """Close all but the collector."""
