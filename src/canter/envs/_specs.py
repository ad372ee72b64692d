"""How an env declares its specs, and the ways of reading them."""

from functools import cached_property
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import nn

from canter._errors import SpecError
from canter._keys import Key, is_group, sibling
from canter.data import Categorical, Composite, NonTensor, Unbounded
from canter.data.specs.base import Device, Shape, as_device, as_size
from canter.envs._layout import FLAGS, Layout

ROLES = ("observation", "action", "reward", "done", "state")


def _spec_property(role: str, *, unwrap: bool = False, batched: bool = True) -> Any:
    def get(env: "HasSpecs") -> Any:
        spec = env._role_spec(role)
        if not batched:
            spec = spec[(0,) * len(env.batch_size)]
        return spec[role] if unwrap and spec.keys(True) == [role] else spec

    def set_(env: "HasSpecs", spec: Any) -> None:
        env._set_role_spec(role, spec if batched else spec.expand(*env.batch_size, *spec.shape))

    return property(get, set_)


def _keys_property(role: str) -> Any:
    return property(lambda env: env._role_spec(role).keys(True, True))


def _key_property(role: str) -> Any:
    def get(env: "HasSpecs") -> Key:
        keys = env._role_spec(role).keys(True, True)
        keys = [key for key in keys if role != "done" or "done" in (key, key[-1])]
        if len(keys) != 1:
            raise KeyError(f"the env has {len(keys)} {role} keys: use {role}_keys")
        return keys[0]

    return property(get)


class HasSpecs(nn.Module):
    """The specs of an env. Each is a `Composite`, but for a lone "action" or "reward"."""

    observation_spec = full_observation_spec = _spec_property("observation")
    state_spec = full_state_spec = _spec_property("state")
    done_spec = full_done_spec = _spec_property("done")
    action_spec = _spec_property("action", unwrap=True)
    reward_spec = _spec_property("reward", unwrap=True)
    full_action_spec = _spec_property("action")
    full_reward_spec = _spec_property("reward")
    observation_spec_unbatched = full_observation_spec_unbatched = _spec_property(
        "observation", batched=False
    )
    state_spec_unbatched = full_state_spec_unbatched = _spec_property("state", batched=False)
    done_spec_unbatched = full_done_spec_unbatched = _spec_property("done", batched=False)
    action_spec_unbatched = _spec_property("action", unwrap=True, batched=False)
    reward_spec_unbatched = _spec_property("reward", unwrap=True, batched=False)
    full_action_spec_unbatched = _spec_property("action", batched=False)
    full_reward_spec_unbatched = _spec_property("reward", batched=False)
    observation_keys, action_keys, reward_keys, done_keys, state_keys = map(_keys_property, ROLES)
    action_key, reward_key, done_key = map(_key_property, ("action", "reward", "done"))

    def __init__(self, device: Device, batch_size: Shape | None) -> None:
        super().__init__()
        self.device = as_device(device)
        self._batch_size = as_size(batch_size)
        self._role_specs: dict[str, Composite] = {}

    @property
    def batch_size(self) -> torch.Size:
        return self._batch_size

    @batch_size.setter
    def batch_size(self, size: Shape) -> None:
        self._batch_size = as_size(size)
        for role, spec in self._role_specs.items():
            self._set_role_spec(role, spec)

    @property
    def shape(self) -> torch.Size:
        return self._batch_size

    @property
    def reset_keys(self) -> list[Key]:
        return [sibling(path, "_reset") for path in self._step_layout.ends]

    @property
    def input_spec(self) -> Composite:
        return self._bundle("action", "state")

    @property
    def output_spec(self) -> Composite:
        return self._bundle("observation", "reward", "done")

    @property
    def specs(self) -> Composite:
        parts = {"input_spec": self.input_spec, "output_spec": self.output_spec}
        return Composite(parts, shape=self.batch_size)

    def to(self, device: Device) -> Self:  # type: ignore[override]
        """Return data on `device` from now on, and move parameters and buffers there."""
        super().to(device)
        self.device = as_device(device)
        for role, spec in self._role_specs.items():
            self._set_role_spec(role, spec.to(device))
        return self

    def _bundle(self, *roles: str) -> Composite:
        parts = {f"full_{role}_spec": self._role_spec(role) for role in roles}
        return Composite(parts, shape=self.batch_size)._lock()

    def _role_spec(self, role: str) -> Composite:
        if role not in self._role_specs:
            shape = (*self.batch_size, 1)
            self._set_role_spec(role, Unbounded(shape) if role == "reward" else Composite())
        return self._role_specs[role]

    def _set_role_spec(self, role: str, spec: object) -> None:
        entries = spec if isinstance(spec, Composite) else {role: spec}
        try:
            full = Composite(entries, shape=self.batch_size, device=self.device)
        except ValueError as error:
            raise SpecError(f"{type(self).__name__}.{role}_spec: {error}") from None
        if role == "done":
            found = {path[:-1]: s.shape for path, s in full.leaves().items() if path[-1] in FLAGS}
            for group, shape in (found or {(): (*self.batch_size, 1)}).items():
                for name in FLAGS:
                    full[(*group, name)] = Categorical(2, shape, self.device, torch.bool)
        self._role_specs[role] = full
        self._specs_changed()

    def _specs_changed(self) -> None:
        self.__dict__.pop("_step_layout", None)

    @cached_property
    def _step_layout(self) -> Layout:
        return Layout({role: self._role_spec(role) for role in ROLES}, self.batch_size)


def make_composite_from_td(
    data: TensorDictBase, *, unsqueeze_null_shapes: bool = True
) -> Composite:
    """Unbounded specs with the keys, shapes and dtypes of `data`.

    `unsqueeze_null_shapes` gives a scalar the shape [1].

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import make_composite_from_td
    >>> make_composite_from_td(TensorDict(x=torch.zeros(3)))["x"]
    Unbounded(shape=[3], dtype=torch.float32, device=cpu)
    """
    out = Composite(shape=data.shape, device=data.device)
    for name, value in data.items():
        if is_group(value):
            out[name] = make_composite_from_td(value, unsqueeze_null_shapes=unsqueeze_null_shapes)
        elif isinstance(value, torch.Tensor):
            shape = value.shape or ((1,) if unsqueeze_null_shapes else ())
            out[name] = Unbounded(shape, value.device, value.dtype)
        else:
            out[name] = NonTensor(example_data=value.data)
    return out
