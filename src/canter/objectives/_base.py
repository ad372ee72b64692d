"""What losses and value estimators share: named keys, and settings held in tensors."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._errors import nearest
from canter._keys import MASK, Key, align, as_key, build, groups, leaves, show
from canter._torchrl.keywords import ignores_tuning
from canter.modules._sampling import log_prob
from canter.modules.actors import with_distribution
from canter.modules.recurrent import _Recurrent, check_order, following


class Keyed(nn.Module):
    """A module whose keys, the fields of `_AcceptedKeys`, can be changed."""

    @dataclasses.dataclass
    class _AcceptedKeys:
        pass

    _tuning: ClassVar[str]  # whose keywords its constructors drop

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls) and cls.__module__.startswith("canter.objectives."):
            cls.__init__ = ignores_tuning(cls._tuning)(cls.__init__)  # type: ignore[method-assign]

    def __init__(self) -> None:
        super().__init__()
        self.tensor_keys: Any = self._AcceptedKeys()
        self._recurrent: list[_Recurrent] = []  # those in its networks
        self._ranges: dict[str, tuple[float, float]] = {}

    def set_keys(self, **keys: Key | None) -> Self:
        """Read and write other entries than the default ones. None restores a default."""
        defaults = vars(self._AcceptedKeys())
        for name in keys.keys() - defaults.keys():
            raise TypeError(f'{type(self).__name__} has no key "{name}"{nearest(name, defaults)}')
        for name, key in keys.items():
            setattr(self.tensor_keys, name, defaults[name] if key is None else as_key(key))
        return self

    def _check_order(self, batch: TensorDictBase) -> None:
        for module in self._recurrent:
            check_order(module, batch)

    def _following(self, batch: TensorDictBase) -> TensorDictBase:
        """What a network reads at the following step. Sequences start where the batch's do, too."""
        return following(self._recurrent, batch)

    def _setting(self, name: str, value: float | Tensor, low: float, high: float) -> None:
        """Keep a number in a buffer, where a captured step sees later changes to it."""
        self._ranges[name] = low, high
        tensor = self._in_range(name, value).clone()
        self.register_buffer(name, tensor if tensor.is_floating_point() else tensor.float())

    def _in_range(self, name: str, value: object) -> Tensor:
        low, high = self._ranges[name]
        tensor = torch.as_tensor(math.nan if value is None else value).detach()
        if not ((tensor >= low) & (tensor <= high)).all():
            raise ValueError(f"{name} must be from {low} to {high}, got {value}")
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_ranges", ()):
            value, buffer = self._in_range(name, value), getattr(self, name)
            if value.shape in ((), buffer.shape):
                value = buffer.copy_(value)
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            self._recurrent = [m for m in self.modules() if isinstance(m, _Recurrent)]


def shaped(value: Tensor, shape: torch.Size, key: Key) -> Tensor:
    """`value` in `shape`, which it may differ from only by a last dimension of 1."""
    if value.shape == shape:
        return value
    if value.shape == (*shape, 1) or (*value.shape, 1) == shape:
        return value.reshape(shape)
    raise ValueError(f"{show(key)} has shape {list(value.shape)}, where {list(shape)} is needed")


def joint_log_prob(heads: dict[Key, object], batch: TensorDictBase) -> Tensor:
    """The log-probability of the batch's actions together, given the distribution of each."""
    first, *rest = (log_prob(head, batch, key) for key, head in heads.items())
    return sum((shaped(x, first.shape, "an action's log-probability") for x in rest), first)


def stochastic(policy: object, user: str) -> Any:
    """`policy`, with a `get_dist`."""
    if not hasattr(policy := with_distribution(policy), "get_dist"):
        raise TypeError(f"{user} needs a stochastic policy, such as a ProbabilisticActor")
    return policy


def real_rows(tensordict: TensorDictBase) -> Tensor | None:
    """Which rows are not padding, in the batch's shape. None if nothing marks any."""
    mask = tensordict.get(MASK, None)
    return None if mask is None else mask.bool().reshape(tensordict.batch_size)


def fill_padding(tensordict: TensorDictBase) -> TensorDictBase:
    """See `LossModule.fill_padding`."""
    if (real := real_rows(tensordict)) is None or not real.ndim:
        return tensordict.copy()
    first = real.flatten().int().argmax(0, keepdim=True)
    entries = leaves(tensordict)
    for path, value in entries.items():
        if path != MASK and isinstance(value, Tensor):
            stand_in = value.flatten(0, real.ndim - 1).index_select(0, first).squeeze(0)
            entries[path] = value.where(align(real, value), stand_in)
    out = build(entries, tensordict.batch_size, groups(tensordict), tensordict.device)
    if any(names := tensordict.names):
        out.names = names
    return out


def standardize(x: Tensor, real: Tensor | None, keep: tuple[int, ...] = ()) -> Tensor:
    """Mean 0 and deviation 1 over the real elements, apart for each index of dimensions `keep`."""
    dims = [dim for dim in range(x.ndim) if dim not in [k % x.ndim for k in keep]]
    if real is None and not keep and x.numel() > 1:
        deviation, mean = torch.std_mean(x)
        return (x - mean) / deviation.clamp(min=1e-6)
    real = torch.ones_like(x, dtype=torch.bool) if real is None else align(real, x).expand_as(x)
    count = real.sum(dims, keepdim=True)
    centred = (x - x.where(real, 0).sum(dims, keepdim=True) / count.clamp(min=1)).where(real, 0)
    variance = centred.square().sum(dims, keepdim=True) / (count - 1).clamp(min=1)
    return centred / variance.clamp(min=1e-12).sqrt()
