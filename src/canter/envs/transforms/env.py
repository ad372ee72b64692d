"""An env with transforms on top."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

from tensordict import TensorDictBase

from canter._errors import UsageError
from canter._trees import Saved, State
from canter.data.specs.base import Device
from canter.envs._core import EnvCore, derive_seed, overrides
from canter.envs._frame import Arrays, Stepper, has_numpy_dtype
from canter.envs._in_place import STEPPING_METHODS
from canter.envs._specs import ROLES
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Compose, Transform, as_transform


class _Layer(EnvBase):
    """An env with one more transform. The next transform sees it as its `parent`."""

    def __init__(self, parent: EnvBase, transform: Transform) -> None:
        super().__init__(device=parent.device, batch_size=parent.batch_size)
        self.inner, self.transform = parent, transform
        self.batch_locked = parent.batch_locked
        self._ours = type(transform).__module__.startswith("canter.")
        self._traceable = parent._traceable and transform._traceable
        transform._parent, transform._attached_as = [parent], id(transform)
        transform._attach()
        if parent.device is not None:
            transform.to(parent.device)
        specs = transform.transform_output_spec(parent.output_spec.clone())
        specs.update(transform.transform_input_spec(parent.input_spec.clone()))
        for role in ROLES:
            self._set_role_spec(role, specs[f"full_{role}_spec"])
        self._action_masks = transform._masks(dict(parent._action_masks))
        self._primed = parent._primed | transform._primed

    def _checked_step(self, tensordict: TensorDictBase) -> TensorDictBase:
        out = self.transform._around_step(tensordict)
        return self._checked(out, step=True)

    def _checked_reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        return self._checked(self.transform._around_reset(tensordict, **kwargs), step=False)

    def _checked(self, out: Any, *, step: bool) -> TensorDictBase:
        if self._ours and self.transform._steps_in_place:
            return out
        size = self.batch_size if self.batch_locked else out.batch_size
        who = f"the transform {type(self.transform).__name__}"
        return self._step_layout.conform(out, size, self.device, who, step=step)

    def _set_seed(self, seed: int) -> None:
        self.inner.set_seed(seed)
        self.transform._set_seed(derive_seed(seed, 2**32 + 1))

    @property
    def _in_place(self) -> bool:
        layout = self._step_layout
        specs = (layout.carried | layout.actions | layout.rewards).values()
        able = self._ours and self.transform._steps_in_place and all(map(has_numpy_dtype, specs))
        return able and self.inner._in_place

    @property
    def _innermost(self) -> EnvCore:
        return self.inner._innermost

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        return self.transform._bind(now, next)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self._modules or "inner" not in self._modules:
            return super().__getattr__(name)
        return getattr(self.inner, name)


class TransformedEnv(EnvBase):
    """`base_env` seen through `transform`. Attributes that it lacks are looked up in `base_env`.

    >>> from canter.envs import Compose, GymEnv, RewardSum, StepCounter, TransformedEnv
    >>> env = TransformedEnv(GymEnv("Pendulum-v1"), Compose(StepCounter(5), RewardSum()))
    >>> env.rollout(100)["next", "step_count"].flatten()
    tensor([1, 2, 3, 4, 5])
    """

    def __init__(
        self,
        base_env: EnvBase,
        transform: Transform | Callable[[TensorDictBase], TensorDictBase] | None = None,
        *,
        device: Device = None,
    ) -> None:
        if not isinstance(base_env, EnvBase):
            raise TypeError(f"TransformedEnv takes a canter env, not a {type(base_env).__name__}")
        if device is not None:
            base_env = base_env.to(device)
        super().__init__(device=base_env.device, batch_size=base_env.batch_size)
        self.base_env = base_env
        self.transform: Any = Compose() if transform is None else as_transform(transform)
        self._layers: list[EnvBase] = [base_env]  # in a list, so that they are no submodules
        self._rebuild()

    def _rebuild(self) -> None:
        layers = [self.base_env]
        own = {id(layer) for layer in self._layers}
        transforms = list(self._flat(self.transform))
        if len(set(map(id, transforms))) != len(transforms) or any(
            t._in_use and id(t.parent) not in own for t in transforms
        ):
            raise UsageError("a transform can serve one env, once: give this one its clone()")
        try:
            for transform in transforms:
                layers.append(_Layer(layers[-1], transform))
        except Exception:
            for transform in transforms:
                transform._parent = []
            raise
        for old in self._layers[1:]:
            if isinstance(old, _Layer) and old.transform not in transforms:
                old.transform._parent = []  # free to serve another env
        self._layers, top = layers, layers[-1]
        for role in ROLES:
            self._set_role_spec(role, top._role_spec(role))
        self.batch_locked, self._traceable = top.batch_locked, top._traceable
        self._action_masks, self._primed = top._action_masks, top._primed

    def _flat(self, transform: Transform) -> Iterator[Transform]:
        if isinstance(transform, Compose):
            if overrides(transform, "_step", "_call", "_reset", "_inv_call"):
                raise UsageError(
                    "an env runs the parts of a Compose one by one: subclass Transform"
                )
            transform._on_change = self._rebuild
            for part in transform:
                yield from self._flat(part)
        else:
            yield transform

    def append_transform(self, transform: Any) -> Self:
        """Add a transform after the others."""
        return self.insert_transform(len(self._composed()), transform)

    def insert_transform(
        self, index: int, transform: "Transform | Callable[[TensorDictBase], TensorDictBase]"
    ) -> Self:
        self._composed().insert(index, transform)
        return self

    def _composed(self) -> Compose:
        if not isinstance(self.transform, Compose):
            self.transform = Compose(self.transform)
        return self.transform

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._layers[-1]._next_of(tensordict)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        return self._layers[-1]._first_of(tensordict, **kwargs)

    def _set_seed(self, seed: int) -> None:
        self._layers[-1].set_seed(seed)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        following = super().set_seed(seed)
        return self.base_env.set_seed(seed, True) if static_seed else following

    @property
    def _in_place(self) -> bool:
        return not overrides(self, *STEPPING_METHODS) and self._layers[-1]._in_place

    @property
    def _innermost(self) -> EnvCore:
        return self.base_env._innermost

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        return self._layers[-1]._bind(now, next)

    def to(self, device: Device) -> Self:  # type: ignore[override]
        self.base_env.to(device)
        super().to(device)
        self._rebuild()
        return self

    def close(self) -> None:
        self.base_env.close()
        super().close()

    def state_dict(self) -> State:  # type: ignore[override]
        return {"base_env": self.base_env.state_dict(), "transform": self.transform.state_dict()}

    def load_state_dict(self, state: Saved) -> None:  # type: ignore[override]
        self.transform.load_state_dict(state["transform"])
        try:
            self.base_env.load_state_dict(state["base_env"])
        except KeyError:  # TorchRL's scripts pass statistics from a batch to one env in this way
            warnings.warn(
                "the state is of another kind of env, so only its transforms were loaded; "
                "`env.transform.load_state_dict` does just that",
                stacklevel=2,
            )

    @property
    def _restored(self) -> bool:
        return self.base_env._restored

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning `transform` replaces the transforms, unless the new ones do not fit."""
        if name != "transform" or "_layers" not in self.__dict__:
            return super().__setattr__(name, value)
        before = self.transform
        super().__setattr__(name, Compose() if value is None else as_transform(value))
        try:
            return self._rebuild()
        except Exception:
            super().__setattr__(name, before)
            self._rebuild()
            raise

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self._modules or "base_env" not in self._modules:
            return super().__getattr__(name)
        return getattr(self.base_env, name)

    def __repr__(self) -> str:
        return f"TransformedEnv({self.base_env!r}, {self.transform!r})"


EnvBase._transformed = TransformedEnv
