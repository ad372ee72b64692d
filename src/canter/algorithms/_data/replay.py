"""Off-policy data: each batch is stored, and followed by the updates that are due on samples."""

from collections.abc import Sequence
from typing import SupportsFloat

import torch
from tensordict import TensorDictBase
from torch import nn

from canter import _ranks
from canter._config.base import merged
from canter._errors import UsageError
from canter._keys import MASK, TRAJ_IDS, Leaves, Path, as_path, build, leaves
from canter._limits import gigabytes, memory_room
from canter._sources.preprocessed import innermost
from canter._storage.generators import forked
from canter._trees import Options
from canter.algorithms._configs import OffPolicyConfig, SampledConfig
from canter.algorithms._data import schedules
from canter.algorithms._data.adapter import ACTION, AdaptedPolicy, SpaceAdapter, action_kind
from canter.algorithms._data.ranks import share
from canter.algorithms._data.sampled import SampledData
from canter.algorithms._data.sizes import (
    check_minibatch,
    observation_bytes,
    rounded_up,
    with_compile,
    with_sizes,
)
from canter.algorithms._specs import GOALS, EnvSpecs, has_goals, has_sparse_goals, refuse_names
from canter.algorithms.base import Algorithm
from canter.data import (
    Hindsight,
    LazyMemmapStorage,
    LazyTensorStorage,
    MultiStep,
    PrioritizedSampler,
    RandomSampler,
    TensorDictReplayBuffer,
)
from canter.data.replay_buffers.samplers._around import PrioritizedSlicesAround, SlicesAround
from canter.data.replay_buffers.samplers._base import Sampler
from canter.envs import EnvBase
from canter.modules.recurrent import state_specs
from canter.objectives import LossModule

FLAGS = ("done", "terminated", "truncated")
_TAKEN = (  # what samples and critics write beside the observations
    *("index", "priority_weight", "write_stamp", "gamma", "steps_to_next_obs", "nonterminal"),
    *("original_reward", "action_value", "chosen_action_value", "state_action_value"),
)
_UPDATE_SECONDS = 3e-3  # what capture saves in one update, on a typical CPU
_ON_DISK = "set replay.on_disk=true"


class AdaptedData(SampledData):
    """Its algorithm sees the env through a `SpaceAdapter`."""

    config: SampledConfig

    @classmethod
    def accepts(cls, kind: type[Algorithm], groups: Sequence[EnvSpecs]) -> bool:
        is_alone = len(groups) == 1 and groups[0].num_agents is None
        return is_alone and action_kind(groups[0]) in kind.actions

    def _needs(self) -> str:
        has_agents = len(self.groups) > 1 or self.groups[0].num_agents
        return f"{'a single agent with ' if has_agents else ''}{super()._needs()}"

    def _fit_sizes(self, env: EnvBase, defaults: Options, ranks: int) -> None:
        if self.config.architecture == "simba":  # a block has eight times a layer's weights
            defaults = defaults | {"hidden": (128,), "normalize_observations": True}
        refuse_names(self.groups[0], _TAKEN)
        chosen, unit = self.config.model_fields_set, self.config.sequence_steps or 1
        config = with_sizes(self.config, defaults, env, 1, 1, ranks)
        if "minibatch_size" not in chosen:
            size = rounded_up(config.minibatch_size, unit * _ranks.count())
            config = config._updated({"minibatch_size": size})
        check_minibatch(config.minibatch_size, unit)
        self.config = config

    def _decide_compile(self) -> None:
        updates = self._updates_by(self.config.total_frames)
        self.config = with_compile(self.config, updates * _UPDATE_SECONDS)

    def _updates_by(self, frames: int) -> int:
        return int(frames * self.config.updates_per_frame)

    def _algorithm_specs(self) -> list[EnvSpecs]:
        self.adapter = SpaceAdapter(self.groups[0], self.config.normalize_observations)
        return [self.adapter.adapted_specs()]

    def _deployed(self, policies: list[nn.Module]) -> nn.Module:
        if ACTION not in map(as_path, getattr(policies[0], "out_keys", ())):
            raise UsageError(
                f'the policy of {self.name} must be a TensorDictModule that writes "action"'
            )
        return AdaptedPolicy(self.adapter, policies[0])

    def _adapted(self, entries: Leaves) -> Leaves:
        return self._standardized(entries)

    def _standardized(self, entries: Leaves) -> Leaves:
        return (
            entries
            | self.adapter.standardized(entries)
            | self.adapter.standardized(entries, "next")
        )

    def _learn_due(self, frames: int) -> dict[str, SupportsFloat]:
        due = self._updates_by(frames) - self._updates_by(frames - self.collector.frames_per_batch)
        return self._set_learning_rates(frames) | self._make_updates(due)


class Replay(AdaptedData):
    """Batches go into a replay buffer, and `update` gets one minibatch from it at a time.

    Its config is an `OffPolicyConfig`. A minibatch has the observations, `"action"`, and under
    `"next"` the observations, `"reward"`, `"done"`, `"terminated"` and `"truncated"`: see
    `EnvSpecs`. With `replay.n_steps` it also has `"gamma"`, the discount of its next value, which a
    loss's `value_estimator` uses. With `replay.prioritized`, write `"td_error"` into it.

    >>> from canter.algorithms import SAC, Replay
    >>> SAC.data is Replay
    True
    """

    config_type = OffPolicyConfig
    config: OffPolicyConfig
    _judge: EnvBase | None = None  # gives the rewards for other goals

    def _fit_config(self, env: EnvBase, defaults: Options) -> None:
        """A default warm-up gives way in a short run. Settings that learn nothing are refused."""
        is_chosen = "warmup_frames" in self.config.model_fields_set
        self._fit_sizes(env, self._with_hindsight(env, defaults), _ranks.count())
        config, replay = self.config, self.config.replay
        if not is_chosen:
            warmup = min(config.warmup_frames, config.total_frames // 2)
            self.config = config = config._updated({"warmup_frames": warmup})
        if config.warmup_frames >= config.total_frames:
            raise UsageError(
                f"warmup_frames={config.warmup_frames} leaves nothing of "
                f"total_frames={config.total_frames} to learn in"
            )
        if config.replay.capacity < config.frames_per_batch:
            raise UsageError(
                f"replay.capacity={config.replay.capacity} cannot hold one batch of "
                f"frames_per_batch={config.frames_per_batch}"
            )
        needed = share(replay.capacity) * observation_bytes(env) * (1 if replay.compact else 2)
        if not replay.on_disk and needed > memory_room():
            raise UsageError(
                f"replay.capacity={replay.capacity:,} cannot fit: it needs over "
                f"{gigabytes(needed)} of memory, and this process may have "
                f"{gigabytes(memory_room())}; lower it, or {_ON_DISK}"
            )
        self._decide_compile()

    def _kinds(self, env: EnvBase) -> set[str]:
        kinds, given = super()._kinds(env), self.config
        config = given._with_defaults(given._defaults_for(kinds))
        relabels = "goals" in kinds and config.replay.hindsight and self._samples_steps(config)
        matters = given._defaults_for({"sparse_goals"}).keys() - given.model_fields_set
        return kinds | {"sparse_goals"} if relabels and matters and has_sparse_goals(env) else kinds

    def _is_chosen(self, replay_key: str) -> bool:
        given = self.config
        return "replay" in given.model_fields_set and replay_key in given.replay.model_fields_set

    def _samples_steps(self, config: OffPolicyConfig) -> bool:
        """Whether the user asks for neither sequences nor returns of several steps."""
        sums_steps = self._is_chosen("n_steps") and config.replay.n_steps > 1
        return not (config.sequence_steps or sums_steps)

    def _with_hindsight(self, env: EnvBase, defaults: Options) -> Options:
        """It relabels single steps. Its default gives way to a choice that it does not go with."""
        config = self.config._with_defaults(defaults)
        if config.replay.hindsight is None:
            return defaults
        if self._samples_steps(config):
            if not has_goals(env) or self.source.transforms or self.source.normalizes:
                raise UsageError(
                    "replay.hindsight needs an env that observes achieved_goal and desired_goal, "
                    "and has compute_reward, with no transforms or normalisers around it"
                )
            return merged(defaults, {"replay": {"n_steps": 1}})
        if self._is_chosen("hindsight"):
            raise UsageError("replay.hindsight takes neither replay.n_steps nor recurrent")
        return merged(defaults, {"replay": {"hindsight": None}})

    def _updates_by(self, frames: int) -> int:
        return super()._updates_by(max(frames - self.config.warmup_frames, 0))

    def _open(self) -> None:
        config, own, hindsight = self.config, self.config.replay, None
        self._states = {as_path(key): shape for key, shape in state_specs(self.policy).items()}
        self._observed = [*self._read_paths(), *self._states]
        powers = [x._td_error_power for x in self._modules if isinstance(x, LossModule)]
        if own.hindsight:
            with forked():
                self._judge = self.source.one()
            hindsight = Hindsight(
                innermost(self._judge),
                own.hindsight,
                share=own.hindsight_share,
                reward_scale=config.reward_scale,
            )
        self.parts["replay"] = self.replay = _new_replay(config, max(powers, default=1), hindsight)
        random_frames = config.warmup_frames if config.init_from is None else 0
        self._open_collector(self._deployed(self._exploration_policies()), random_frames)

    def learn(self, batch: TensorDictBase, frames: int) -> dict[str, SupportsFloat]:
        self._store(batch)
        if isinstance(self.replay.sampler, PrioritizedSampler):
            beta = self.config.replay.beta
            self.replay.sampler.beta = beta + (1 - beta) * schedules.progress(self.config, frames)
        return {**self.episodes.metrics(), **self._learn_due(frames), **self._end_batch(frames)}

    def _store(self, batch: TensorDictBase) -> None:
        entries = leaves(batch)
        for path in self._states:  # a first step has none yet
            if path not in entries:
                entries[path] = torch.zeros_like(entries["next", *path])
        rows = {key: entries[key] for path in self._observed for key in (path, ("next", *path))}
        rows |= {key: entries[key] for key in (TRAJ_IDS, MASK) if key in entries}
        rows |= self._outcomes(entries, rows, batch.shape)
        if (scale := self.config.reward_scale) != 1:
            rows["next", "reward"] = rows["next", "reward"] * scale
        self.replay.extend(self.algorithms[0].prepare(build(rows, batch.shape)))
        self._observe_stored(entries)

    def _read_paths(self) -> list[Path]:
        return self.adapter.reads

    def _outcomes(self, entries: Leaves, rows: Leaves, shape: torch.Size) -> Leaves:
        """What is stored besides the observations, which `rows` has."""
        specs, adapter = self.groups[0], self.adapter
        out: Leaves = {("next", name): entries["next", *specs.flags, name] for name in FLAGS}
        out |= adapter.masks(rows, shape) | adapter.masks(rows, shape, "next")
        out[ACTION] = adapter.from_env(entries, shape)
        out["next", "reward"] = entries[specs.reward_key].reshape(*shape, 1).float()
        return out

    def _observe_stored(self, entries: Leaves) -> None:
        if self.config.replay.hindsight:  # achieved goals stand in for desired ones: one scale
            both = torch.cat([entries[path] for path in GOALS])
            entries = entries | {path: both.to(entries[path].dtype) for path in GOALS}
        self.adapter.observe(entries)

    def close(self) -> None:
        super().close()
        if self._judge is not None:
            self._judge.close()

    def _adapted(self, entries: Leaves) -> Leaves:
        entries = super()._adapted(entries)
        if (weight := entries.get(("priority_weight",))) is not None:
            # They shrink as the errors spread out, and Adam would take long to make up for it.
            entries["priority_weight",] = weight / weight.mean()
        if self.config.sequence_steps:
            # Where fewer than n steps are left, one row's "next" is also that of the row before.
            index = entries["index",]
            steps = entries.get(("steps_to_next_obs",), torch.ones_like(index))
            entries["next", "is_init"] = (steps < self.config.replay.n_steps).reshape(
                *index.shape, 1
            )
        return entries


def _new_replay(
    config: OffPolicyConfig, error_power: int, hindsight: Hindsight | None
) -> TensorDictReplayBuffer:
    own, steps = config.replay, config.sequence_steps
    size = share(rounded_up(own.capacity, config.num_envs))
    sampler: Sampler = SlicesAround(steps) if steps else RandomSampler()
    if own.prioritized:
        shared = size, own.alpha / error_power, own.beta, 1e-3**error_power
        sampler = PrioritizedSlicesAround(*shared, steps) if steps else PrioritizedSampler(*shared)
    storage = (LazyMemmapStorage if own.on_disk else LazyTensorStorage)(size, ndim=2)
    storage._wording = "replay.capacity", _ON_DISK
    return TensorDictReplayBuffer(
        storage=storage,
        sampler=sampler,
        multi_step=MultiStep(config.gamma, own.n_steps) if own.n_steps > 1 else None,
        hindsight=hindsight,
        compact=own.compact,
    )
