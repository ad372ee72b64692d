"""On-policy data: each batch is learned from once it is collected, and then dropped."""

import warnings
from typing import SupportsFloat

from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn

from canter import _ranks
from canter._errors import UsageError
from canter._keys import as_path, leaves
from canter._trees import Options
from canter.algorithms._configs import OnPolicyConfig
from canter.algorithms._data.acting import EnvData
from canter.algorithms._data.modes import set_to_eval
from canter.algorithms._data.sizes import check_minibatch, rounded_up, with_compile, with_sizes
from canter.algorithms._specs import refuse_names
from canter.algorithms.base import metrics_of
from canter.algorithms.networks._features import OwnFeatures
from canter.algorithms.networks._layers import OwnNetwork
from canter.envs import EnvBase

_UPDATE_SECONDS = 2.5e-3  # what capture saves in one update, on a typical CPU


class Rollouts(EnvData):
    """`update` gets each fresh batch, [envs, time], with the env's own keys and actions.

    Its config is an `OnPolicyConfig`. An env with several groups of agents gets one algorithm for
    each group. The policy stays in eval mode, so that it scores actions as it chose them.

    >>> from canter.algorithms import PPO, Rollouts
    >>> PPO.data is Rollouts
    True
    """

    config_type = OnPolicyConfig
    config: OnPolicyConfig

    def _fit_config(self, env: EnvBase, defaults: Options) -> None:
        for specs in self.groups:
            refuse_names(specs, ("advantage", "value_target"))
        config, ranks = self.config, _ranks.count()
        chosen, unit = config.model_fields_set, config.sequence_steps or 1
        if "minibatch_size" in chosen and "frames_per_batch" not in chosen:
            usual = config._with_defaults(defaults).frames_per_batch
            defaults["frames_per_batch"] = max(usual, dict(config)["minibatch_size"])
        config = with_sizes(config, defaults, env, config.least_steps, unit, ranks)
        frames, keys = config.frames_per_batch, dict(config)
        minibatch = keys.get("minibatch_size", frames)
        if "minibatch_size" in keys.keys() - chosen:
            count = min(max(round(frames / minibatch), 1), 32)
            minibatch = rounded_up(-(-frames // count), unit * ranks)
            config = config._updated({"minibatch_size": minibatch})
        if minibatch > frames:
            raise UsageError(f"minibatch_size={minibatch} cannot exceed frames_per_batch={frames}")
        check_minibatch(minibatch, unit)
        updates = config.total_frames * keys.get("epochs", 1) / minibatch
        self.config = with_compile(config, updates * _UPDATE_SECONDS)

    def _deployed(self, policies: list[nn.Module]) -> nn.Module:
        return policies[0] if len(policies) == 1 else TensorDictSequential(*policies)

    def _open(self) -> None:
        policy = self._deployed(self._exploration_policies())
        holders = [x for x in self._modules if isinstance(x, OwnNetwork | OwnFeatures)]
        acting = {x: "" for holder in (policy, *holders) for x in holder.modules()}
        kinds = {type(module).__name__ for module in set_to_eval(acting)}
        if idle := sorted(kind for kind in kinds if "Dropout" in kind or "BatchNorm" in kind):
            warnings.warn(
                f"your {idle[0]} stays in eval mode, since an on-policy update must score actions "
                "as the policy that chose them did",
                stacklevel=5,
            )
        self._open_collector(_WithoutScratch(policy) if hasattr(policy, "out_keys") else policy)

    def learn(self, batch: TensorDictBase, frames: int) -> dict[str, SupportsFloat]:
        entries, rates = leaves(batch), self._set_learning_rates(frames)
        if not all(isinstance(x, Tensor) for x in entries.values()):
            batch = batch.filter_non_tensor_data()
        if self.config.sequence_steps and "is_init" not in batch:
            starts = self.groups[0]._episode_ends(entries).roll(1, 1)
            batch = batch.copy().set("is_init", starts.unsqueeze(-1))
        metrics, *others = (
            metrics_of(own.update(own.prepare(batch.copy()))) for own in self.algorithms
        )
        for name in metrics if others else ():
            values = [float(own[name]) for own in (metrics, *others) if name in own]
            metrics[name] = sum(values) / len(values)
        self._observe(entries, frames)
        return {**self.episodes.metrics(), **metrics, **rates, **self._end_batch(frames)}


class _WithoutScratch(nn.Module):
    """Keeps a policy's inner results, whose names start with "_", out of the collected data."""

    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy
        self.scratch = [key for key in policy.out_keys if as_path(key)[-1].startswith("_")]  # type: ignore[union-attr]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        out = self.policy(tensordict)
        for key in self.scratch:
            out.pop(key, None)
        return out
