"""Gives a batch of random actions the keys that the policy's batches will have."""

import math

import torch
from torch import Tensor, nn

from canter._devices import widest_float
from canter._keys import Leaves, as_path, build, suffixed
from canter.data import Binary, Bounded, MultiCategorical
from canter.data.specs.base import TensorSpec
from canter.data.specs.discrete import Choice, Choices, MultiOneHot
from canter.envs import EnvBase
from canter.envs._acting import Acting, memory_of
from canter.modules._sampling import PRE_TANH, Sampler, heads
from canter.modules.distributions import TanhNormal


def describe_random_actions(data: Leaves, acting: Acting, env: EnvBase) -> None:
    """Add the policy's other outputs to `data` as zeros, except for those that a loss would trust.

    The log-probability is that of the random draw, and the pre-tanh value belongs to the action.
    """
    layout, ndim = env._step_layout, len(env.batch_size)
    size = data["next", *layout.ends[0]].shape[: ndim + 1]
    first = {
        path: data[path][(slice(None),) * ndim + (0,)].clone()
        for path in (layout.carried | layout.states).keys() & data.keys()
    }
    with torch.random.fork_rng(devices=[]):
        written = acting(first, env.batch_size)
    for path, value in (written | {p: written["next", *p] for p in memory_of(written)}).items():
        if not isinstance(value, Tensor):
            data.setdefault(path, torch.stack([value] * size[-1], ndim))
        elif path in layout.actions:
            data[path] = data[path].reshape(size + value.shape[ndim:]).to(value.dtype)
        else:
            data.setdefault(path, value.new_zeros(size + value.shape[ndim:]))
    modules = acting.policy.modules() if isinstance(acting.policy, nn.Module) else ()
    for sampler in (module for module in modules if isinstance(module, Sampler)):
        for key, log_prob_key in zip(sampler.dist_sample_keys, sampler.log_prob_keys, strict=True):
            path, pre_tanh = as_path(key), as_path(suffixed(key, PRE_TANH))
            if path not in layout.actions:
                continue
            if pre_tanh in data:
                dist = sampler.get_dist(build(data, size, acting.groups))
                head = heads(dist, sampler.dist_sample_keys)[key]
                assert isinstance(head, TanhNormal)
                data[pre_tanh] = head._unsquash(data[path])
            if (old := data.get(as_path(log_prob_key))) is not None:
                legal = env._action_masks.get(path)
                mask = None if legal is None else legal(data)
                terms = _log_density(layout.actions[path], data[path], mask, ndim)
                data[as_path(log_prob_key)] = terms.reshape(*old.shape, -1).sum(-1).to(old.dtype)


def _log_density(spec: TensorSpec, action: Tensor, mask: Tensor | None, time: int) -> Tensor:
    """Terms that add up to the log-probability of `spec.rand()` giving `action`."""
    one = torch.ones_like(action, dtype=widest_float(action.device))
    if isinstance(spec, Choices) and mask is not None:
        counts = spec._counts(time)
        parts = mask.reshape(*mask.shape[: time + 1], -1, sum(counts)).bool().split(counts, -1)
        return -torch.stack([x.sum(-1).clamp(min=1).log() for x in parts], -1)
    if isinstance(spec, Choice):
        if mask is not None:
            return -mask.bool().sum(-1).clamp(min=1).log()
        return -math.log(spec.n) * one / (spec.n if spec._event_dims else 1)
    if isinstance(spec, MultiOneHot):
        return -math.log(math.prod(spec.nvec)) * one / sum(spec.nvec)
    if isinstance(spec, Binary):
        return -math.log(2) * one
    if isinstance(spec, MultiCategorical):
        return -spec.nvec.unsqueeze(time).log() * one
    gaussian = -0.5 * math.log(2 * math.pi) * one
    if not isinstance(spec, Bounded):
        return gaussian - 0.5 * action.square()
    low, high = (x.unsqueeze(time).to(one.dtype) for x in (spec.low, spec.high))
    edge = low.where(low.isfinite(), high.where(high.isfinite(), 0))
    folded = math.log(2) * (low.isfinite() | high.isfinite())
    width = high - low + (not spec.dtype.is_floating_point)
    return torch.where(
        width.isfinite(), -width.log(), gaussian + folded - 0.5 * (action - edge) ** 2
    )
