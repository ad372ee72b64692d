"""What the data sources share that have an env: its specs, its collector and its evaluations."""

import contextlib
import copy
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, SupportsFloat

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from canter import _ranks
from canter._config import user_code
from canter._devices import widest_float
from canter._errors import UsageError
from canter._keys import Leaves, leaves
from canter._learner.learner import learner_defaults
from canter._sources.env_source import Env, EnvSource
from canter._sources.episodes import EpisodeLog, ReturnScaler
from canter._sources.evaluation import TRAINED_ON, Evaluation, evaluate, evaluation_env
from canter._sources.normalizers import Statistics, own_part
from canter._sources.preprocessed import innermost
from canter._trees import Options
from canter.algorithms._configs import AlgorithmConfig, allowed_cores
from canter.algorithms._data import schedules
from canter.algorithms._data.adapter import action_kind
from canter.algorithms._data.ranks import SharedCollector, SharedEpisodeLog, own_seed, share
from canter.algorithms._images import is_board
from canter.algorithms._specs import EnvSpecs, agent_groups, has_goals, is_far_from_zero
from canter.algorithms._state import AlgorithmState, learners_in, modules_in, optimizers_in
from canter.algorithms.base import Algorithm, DataSource, metrics_of
from canter.algorithms.networks._features import Features
from canter.algorithms.networks._heads import Heads
from canter.collectors import Collector, MultiSyncCollector
from canter.collectors._ray import RayCollector
from canter.collectors.base import BaseCollector
from canter.data._moments import RunningMoments, moments_in
from canter.envs import EnvBase, VmasWrapper
from canter.modules.exploration import _Exploration
from canter.objectives import LossModule

_SHARED_OUT = ("num_envs", "frames_per_batch", "minibatch_size")  # among the ranks
_FEW = 4  # an env with at most so many observed numbers counts as small
_NEEDS = {"discrete": "one Discrete action", "continuous": "Box actions with finite bounds"}


class UnfitActionsError(UsageError):
    """An algorithm cannot choose the env's actions."""


class EnvData(DataSource):
    """A subclass gives `_fit_config`, `_deployed`, `_open` and `learn`."""

    takes_ranks = True
    config: AlgorithmConfig
    groups: list[EnvSpecs]
    _own_collector: BaseCollector  # without the other ranks' frames

    def __init__(self, kind: type[Algorithm], env: Env, config: AlgorithmConfig) -> None:
        super().__init__(kind, env, config)
        self.source = EnvSource(env, config.env_kwargs, config.transforms)
        self.env_name = self.source.name
        self._eval_env: EnvBase | None = None
        self._postponed = _Postponed()
        self._attributes: list[int] = []  # of the algorithms, when their optimisers were found
        self._optimizers: list[Optimizer] = []

    def read_specs(self, env: EnvBase) -> None:
        self.groups = agent_groups(env, self.config.image_layout)
        self._layout = env._step_layout

    def resolve_config(self) -> None:
        with self.source.sample() as env:
            self.read_specs(env)
            self._check_actions()
            defaults = self.config._defaults_for(self._kinds(env))
            lacks_float64 = widest_float(self.config.device) is not torch.float64
            if lacks_float64 or not self.config._with_defaults(defaults).normalize_observations:
                is_far = any(is_far_from_zero(env, specs) for specs in self.groups)
                if is_far and lacks_float64:
                    raise UsageError(
                        f"device={self.config.device} has no float64, and float32 would blur an "
                        "observation that is far from 0: subtract its offset, or use device=cpu"
                    )
                defaults |= {"normalize_observations": True} if is_far else {}
            self._fit_config(env, defaults)
        if lacks_float64:
            self.source.float32 = True
            with self.source.sample() as env:
                self.read_specs(env)

    @classmethod
    def accepts(cls, kind: type[Algorithm], groups: Sequence[EnvSpecs]) -> bool:
        """Whether that algorithm can choose the actions of these agents."""
        takes_all = set(kind.actions) >= _NEEDS.keys()
        return takes_all or all(action_kind(specs) in kind.actions for specs in groups)

    def _needs(self) -> str:
        return " or ".join(x for own, x in _NEEDS.items() if own in self.kind.actions)

    def _check_actions(self) -> None:
        if self.accepts(self.kind, self.groups):
            return
        for specs in self.groups:
            Heads(specs.actions, specs.agent_dims, {})  # raises if no algorithm can choose them
        first = self.groups[0]
        has = " and ".join(f"a {type(spec).__name__} action" for spec in first.actions.values())
        has = f"{kind} actions" if (kind := action_kind(first)) else has
        if len(self.groups) > 1 or first.num_agents:
            has = f"several agents{' in several groups' * (len(self.groups) > 1)}, with {has}"
        raise UnfitActionsError(f"{self.name} needs {self._needs()}, but the env has {has}")

    def _kinds(self, env: EnvBase) -> set[str]:
        """The entries of `env_defaults` that apply."""
        groups = self.groups
        actions = [spec for specs in groups for spec in specs.actions.values()]
        boards = [
            is_board(specs.observations[path].shape[specs.agent_dims :], layout)
            for specs in groups
            for path, layout in specs.images.items()
        ]
        kinds = {
            "continuous": any(spec.dtype.is_floating_point for spec in actions),
            "discrete": all(specs.is_discrete for specs in groups),
            "agents": any(specs.num_agents for specs in groups),
            "images": any(specs.images for specs in groups),
            "boards": bool(boards) and all(boards),
            "goals": has_goals(env) and not (self.source.transforms or self.source.normalizes),
            "batched": isinstance(innermost(env), VmasWrapper),
            "small": all(specs.observation_size <= _FEW for specs in groups),
        }
        return {kind for kind, applies in kinds.items() if applies}

    def _fit_config(self, env: EnvBase, defaults: Options) -> None:
        raise NotImplementedError

    def build(self, *, to_train: bool = True) -> None:
        config = self.config
        if to_train and _ranks.count() > 1:
            sizes = {key: x for key, x in config if key in _SHARED_OUT}
            config = config._updated({key: max(share(x), 1) for key, x in sizes.items()})
        with learner_defaults(config.compile is True, distributed=to_train):
            self.algorithms = [self.kind(config, specs) for specs in self._algorithm_specs()]
        for algorithm in self.algorithms:
            self._check(algorithm, to_train)
            for name, value in vars(algorithm).items():
                if isinstance(value, nn.Parameter):
                    value.data = value.data.to(config.device)
                elif isinstance(value, Tensor):
                    setattr(algorithm, name, value.to(config.device))
        self._modules = {k: x for own in self.algorithms for k, x in modules_in(own).items()}
        inner = {child for module in self._modules for child in module.children()}
        for module in self._modules:
            if module not in inner:
                module.to(config.device)
            if isinstance(module, LossModule):
                module._default_to_gamma(config.gamma)
                module.captures = False  # a resumed run would count its calls from 0
        self.policy = self._deployed([own.policy for own in self.algorithms]).to(config.device)
        self._scale_learning_rates(1)

    def _algorithm_specs(self) -> list[EnvSpecs]:
        return self.groups

    def _check(self, algorithm: Algorithm, to_train: bool) -> None:
        if not isinstance(getattr(algorithm, "policy", None), nn.Module):
            raise UsageError(f"{self.name}.__init__ must set self.policy to a module")
        if (self.config.loss or self.config.loss_kwargs) and not algorithm._has_made_loss:
            raise UsageError(
                f"{self.name} does not call make_loss, so it takes neither loss nor loss_kwargs"
            )
        phases = [phase for learner in learners_in(algorithm) for phase in learner.phases]
        steps_itself = set(optimizers_in(algorithm)) - {phase.optimizer for phase in phases}
        usual = type(self.config).model_fields["max_grad_norm"].default
        may_clip = steps_itself or not phases or any(phase.max_grad_norm for phase in phases)
        if to_train and self.config.max_grad_norm not in (None, usual) and not may_clip:
            raise UsageError(f"{self.name} gives max_grad_norm to no Learner or Phase")
        acting = set(algorithm.policy.modules())
        explorers = [x for x in vars(algorithm).values() if isinstance(x, _Exploration)]
        unused = [module for module in explorers if module not in acting]
        if algorithm.exploration_policy is None and unused:
            raise UsageError(
                f"{self.name} never acts with its {type(unused[0]).__name__}: set "
                "self.exploration_policy to the policy followed by that module"
            )
        if to_train and _ranks.count() > 1 and steps_itself:
            raise UsageError(
                f"{self.name} steps an optimiser itself, so the ranks' weights would drift apart: "
                "give it to a Learner, which averages their gradients"
            )

    def _deployed(self, policies: list[nn.Module]) -> nn.Module:
        """One policy for the env, from that of each algorithm."""
        raise NotImplementedError

    def start(self) -> None:
        states = [AlgorithmState(algorithm) for algorithm in self.algorithms]
        self.parts = {"policy": self.policy, "postponed": self._postponed}
        self.parts |= {f"algorithm{i or ''}": state for i, state in enumerate(states)}
        self._features = [
            (module, own.specs)
            for own in self.algorithms
            for module in modules_in(own)
            if isinstance(module, Features)
        ]
        self._anneal(0)
        self._open()
        if _ranks.count() > 1:
            for module in {*self._modules, *self.policy.modules()}:
                if isinstance(module, RunningMoments):
                    module.pooled = True
        TRAINED_ON[self.policy] = partial(_statistics, self.source, weakref.ref(self.collector))

    def _open(self) -> None:
        """Set `collector`, and add to `parts`."""
        raise NotImplementedError

    def _exploration_policies(self) -> list[nn.Module]:
        found = ((own.policy, own.exploration_policy) for own in self.algorithms)
        return [policy if explorer is None else explorer for policy, explorer in found]

    def _open_collector(self, policy: nn.Module, random_frames: int = 0) -> None:
        config, envs, ranks = self.config, share(self.config.num_envs), _ranks.count()
        self.parts["episodes"] = self.episodes = (SharedEpisodeLog if ranks > 1 else EpisodeLog)(
            envs
        )
        options: Options = {
            "frames_per_batch": share(config.frames_per_batch),
            "total_frames": -(-config.total_frames // ranks),
            "init_random_frames": -(-random_frames // ranks),
            "compile_policy": config.compile,
            "storing_device": config.device,
        }
        collector: BaseCollector
        if workers := config.num_workers:
            options |= {"num_workers": workers, "cat_results": 0, "timeout": config.timeout}
            options["update_at_each_batch"] = False  # `learn` sends the weights
            if config.ray.address is None:
                make = partial(self.source.batch, envs // workers, config.device)
                collector = MultiSyncCollector(make, policy, **options)
            else:
                on_gpu = config.ray.resources.get("GPU")
                device = config.device.partition(":")[0] if on_gpu else "cpu"
                make = partial(_with_its_code(self.source).batch, envs // workers, device)
                collector = RayCollector(make, policy, **dict(config.ray), **options)
        else:
            cores, frames = allowed_cores(config), config.total_frames
            batch = self.source.batch(envs, config.device, cores=cores, frames=frames)
            collector = Collector(batch, policy, **options)
        collector.set_seed(own_seed(config.seed))
        self._own_collector = collector
        self.collector = SharedCollector(collector) if ranks > 1 else collector

    def begin(self, frames: int, rescheduled: bool) -> None:
        is_stale = rescheduled and bool(self._anneal(frames))  # as it was under the old schedule
        if self._postponed.buffers and frames < self.config.total_frames:
            for name, value in self._postponed.buffers.items():
                self.policy.get_buffer(name).copy_(value)
            self._postponed.buffers, is_stale = {}, True
        if is_stale:
            self.collector.update_policy_weights_()

    def record(self, batch: TensorDictBase, frames: int) -> None:
        self.episodes.add_batch(self._layout, leaves(batch), batch.shape)

    def _set_learning_rates(self, frames: int) -> dict[str, SupportsFloat]:
        """For the batch that ends at `frames`."""
        self._scale_learning_rates(
            schedules.lr_factor(self.config, frames - self.config.frames_per_batch)
        )
        return {"lr": float(self._optimizers[0].param_groups[0]["lr"])} if self._optimizers else {}

    def _scale_learning_rates(self, factor: float) -> None:
        values = (x for own in self.algorithms for x in vars(own).values())
        attributes = [id(x) for x in values if not isinstance(x, int | float | Tensor)]
        if attributes != self._attributes:  # an algorithm may replace an optimiser
            self._attributes = attributes
            self._optimizers = [x for own in self.algorithms for x in optimizers_in(own)]
        schedules.scale_learning_rates(self._optimizers, factor)

    def _anneal(self, frames: int) -> dict[str, SupportsFloat]:
        done = schedules.progress(self.config, frames)
        return {k: x for own in self.algorithms for k, x in metrics_of(own.anneal(done)).items()}

    def _observe(self, entries: Leaves, frames: int) -> None:
        """Move the networks' normalisers, once a batch has been learned from."""
        is_last = frames >= self.config.total_frames
        with self._postponed.changes_to(self.policy) if is_last else contextlib.nullcontext():
            for module, specs in self._features:
                module.observe(entries, specs._acting_rows(entries))

    def _end_batch(self, frames: int) -> dict[str, SupportsFloat]:
        """Make the collector ready for the next batch."""
        if _ranks.count() > 1 and isinstance(self._own_collector, Collector):
            for moments in moments_in(self._own_collector.env):
                moments.pool()
        metrics = self._anneal(frames)
        self.collector.update_policy_weights_()
        return metrics

    def forget_episodes(self) -> None:
        for part in (*self.parts.values(), *self._modules):
            if isinstance(part, EpisodeLog | ReturnScaler):
                part.carry.zero_()

    def evaluate(self, policy: nn.Module, episodes: int | None, seed: int) -> Evaluation:
        if self._eval_env is None:
            self._eval_env = evaluation_env(self.source, self.config.eval_episodes)
        self.source.follow(self.collector)
        count = self.config.eval_episodes if episodes is None else episodes
        return evaluate(policy, self.source.freeze(self._eval_env), count, seed=seed)

    def weights(self) -> dict[str, Tensor]:
        self.source.follow(self.collector)
        return self.policy.state_dict() | self.source.statistics

    def finish(self) -> None:
        self.source.follow(self.collector)

    def close(self) -> None:
        if self._eval_env is not None:
            self._eval_env.close()


class _Postponed:
    """The final policy keeps the scale that it learned on. So what the last batch does to its
    normalisers is put aside, in case the run is extended."""

    def __init__(self) -> None:
        self.buffers: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def changes_to(self, policy: nn.Module) -> Iterator[None]:
        before = {name: x.clone() for name, x in policy.named_buffers()}
        yield
        now = dict(policy.named_buffers())
        self.buffers = {k: x.clone() for k, x in now.items() if not x.equal(before[k])}
        for name in self.buffers:
            now[name].copy_(before[name])

    def state_dict(self) -> dict[str, Tensor]:
        return self.buffers

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.buffers = dict(state)


def _statistics(source: EnvSource, collector: "weakref.ref[BaseCollector]") -> Statistics:
    if (running := collector()) is not None:
        source.follow(running)
    return own_part(source.statistics)


def _with_its_code(source: EnvSource) -> EnvSource:
    """Other machines lack the user's files, so the code in them travels in place of its name."""

    def loaded(name: object) -> Any:
        return user_code.load(name) if isinstance(name, user_code.Reference) else name

    source = copy.copy(source)
    source.env = loaded(source.env)
    source.transforms = tuple({**own, "name": loaded(own["name"])} for own in source.transforms)
    return source
