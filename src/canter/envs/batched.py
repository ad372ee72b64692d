"""Several envs as one, stepped in turn."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from tensordict import TensorDictBase

from canter._errors import SpecError
from canter._keys import leaves, show
from canter._torchrl.keywords import ignores_tuning
from canter._trees import GivenOptions, Saved, State
from canter.data import Composite
from canter.data.specs.base import Device
from canter.envs._core import derive_seed
from canter.envs._frame import Arrays, Rows, Stepper, row_of
from canter.envs._in_place import Bridge, InPlaceEnv, in_place
from canter.envs._layout import chosen
from canter.envs._specs import ROLES
from canter.envs.base import EnvBase

Factory = Callable[..., EnvBase]
MAX_ENVS = 65_536


class EnvCreator:
    """A function that makes an env, together with its arguments.

    >>> from canter.envs import EnvCreator, GymEnv
    >>> EnvCreator(GymEnv, {"env_name": "CartPole-v1"})().action_spec.n
    2
    """

    @ignores_tuning("EnvCreator")
    def __init__(
        self, create_env_fn: Factory, create_env_kwargs: GivenOptions | None = None
    ) -> None:
        if isinstance(create_env_fn, EnvBase) or not callable(create_env_fn):
            raise TypeError(
                f"pass a function that makes an env, not a {type(create_env_fn).__name__}"
            )
        self.create_env_fn, self.create_env_kwargs = create_env_fn, dict(create_env_kwargs or {})

    def __call__(self, **kwargs: object) -> EnvBase:
        env = self.create_env_fn(**(self.create_env_kwargs | kwargs))
        if not isinstance(env, EnvBase):
            raise TypeError(
                f"the env function returned a {type(env).__name__}, not a canter env; "
                "wrap a Gymnasium env in GymWrapper"
            )
        return env


def creators(count: int, functions: object, arguments: object) -> list[EnvCreator]:
    """One creator for each env, from one function or a list, and one set of arguments or a list."""
    if not 1 <= count <= MAX_ENVS:
        raise ValueError(f"the number of envs must be from 1 to {MAX_ENVS:,}, got {count}")
    lists = [x if isinstance(x, Sequence) else [x] * count for x in (functions, arguments)]
    for name, values in zip(("create_env_fn", "create_env_kwargs"), lists, strict=True):
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} entries for {count} envs")
    return [EnvCreator(function, kwargs) for function, kwargs in zip(*lists, strict=True)]


def description(env: EnvBase) -> dict[str, Any]:
    """What a batch must know about one of its envs."""
    return {
        "specs": {role: env._role_spec(role) for role in ROLES},
        "masks": env._action_masks,
        "primed": env._primed,
        "bridged": isinstance(env, Bridge),
    }


class BatchedEnv(InPlaceEnv):
    """What `SerialEnv` and `ParallelEnv` share. `_each` is how they reach their envs."""

    def _describe(self, members: Sequence[Mapping[str, Any]]) -> None:
        """Set the specs from the `description` of each env."""
        self.batch_size = (len(members), *members[0]["specs"]["action"].shape)
        for role in ROLES:
            self._set_role_spec(role, _stacked([member["specs"][role] for member in members]))
        self._action_masks, self._primed = members[0]["masks"], members[0]["primed"]
        self._reads_reset_input = any(member["bridged"] for member in members)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        """A user's env gets its row of any input, such as the parameters of its next episode."""
        if (
            self._reads_reset_input
            and tensordict is not None
            and any(path[-1] != "_reset" for path in leaves(tensordict))
        ):
            rows = chosen(tensordict, "_reset")
            self._each(
                _offer,
                [
                    own.clone() if rows is None or rows[i].any() else None
                    for i, own in enumerate(tensordict.unbind(0))
                ],
            )
        return super()._reset(tensordict, **kwargs)

    def _each(
        self, function: Callable[..., object], arguments: Sequence[object] | None = None
    ) -> list[Any]:
        """`function(env)`, or `function(env, arguments[i])`, for every env."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self.batch_size[0]

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Give each env a seed of its own, or all the same one with `static_seed`."""
        if not static_seed:
            return super().set_seed(seed)
        self._each(_set_seed, [seed] * len(self))
        return seed

    def _set_seed(self, seed: int) -> None:
        self._each(_set_seed, [derive_seed(seed, index) for index in range(len(self))])

    def train(self, mode: bool = True) -> Self:
        self._each(_train, [mode] * len(self))
        self.training = mode
        return self

    def state_dict(self) -> State:  # type: ignore[override]
        return {"envs": self._each(_state_dict)}

    def load_state_dict(self, state: Saved) -> None:  # type: ignore[override]
        if len(state["envs"]) != len(self):
            raise ValueError(
                f"the state is of {len(state['envs'])} envs, but there are {len(self)}"
            )
        self._each(_load_state_dict, state["envs"])

    @property
    def _restored(self) -> bool:
        return all(self._each(_restored))

    def __getattr__(self, name: str) -> Any:
        """Other names are looked up in every env, and give a list. A method calls them all."""
        if name.startswith("_") or "_action_masks" not in self.__dict__:
            return super().__getattr__(name)
        values = self._each(_get, [name] * len(self))
        if not all(value is _Method for value in values):
            return values
        return lambda *args, **kwargs: self._each(_call, [(name, args, kwargs)] * len(self))


class SerialEnv(BatchedEnv):
    """`num_workers` envs in this process, as one env with a batch dimension.

    `create_env_fn` and `create_env_kwargs` may be lists, with an entry for each env.

    >>> from canter.envs import GymEnv, SerialEnv
    >>> env = SerialEnv(4, lambda: GymEnv("Pendulum-v1"))
    >>> env.rollout(10)["next", "reward"].shape
    torch.Size([4, 10, 1])
    """

    @ignores_tuning("SerialEnv")
    def __init__(
        self,
        num_workers: int,
        create_env_fn: Factory | Sequence[Factory],
        *,
        create_env_kwargs: GivenOptions | Sequence[GivenOptions] | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(device=device)
        self._envs: list[EnvBase] = []
        try:
            for create in creators(num_workers, create_env_fn, create_env_kwargs):
                self._envs.append(in_place(create()))
            if len(set(map(id, map(_unbridged, self._envs)))) != len(self._envs):
                raise ValueError("create_env_fn returned the same env twice: it must make new ones")
            self._describe([description(env) for env in self._envs])
        except BaseException:
            self.close()
            raise

    def _each(
        self, function: Callable[..., object], arguments: Sequence[object] | None = None
    ) -> list[Any]:
        if arguments is None:
            return [function(env) for env in self._envs]
        return [function(env, value) for env, value in zip(self._envs, arguments, strict=True)]

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        return bind_rows(self._envs, now, next)

    def close(self) -> None:
        if not self.is_closed:
            for env in self._envs:
                env.close()
        super().close()


def bind_rows(envs: Sequence[EnvBase], now: Arrays, next: Arrays, first: int = 0) -> Stepper:
    """Steps `envs` in turn, in the rows from `first` on. Its masks cover only those rows."""
    steppers = [env._bind(row_of(now, i), row_of(next, i)) for i, env in enumerate(envs, first)]
    return Stepper(*(_over_rows(calls, first) for calls in zip(*steppers, strict=True)))


def _over_rows(calls: Sequence[Callable[[Rows], None]], first: int) -> Callable[[Rows], None]:
    def run(rows: Rows) -> None:
        call = None
        try:
            if rows is None:
                for call in calls:
                    call(None)
            elif rows.ndim == 1:
                for index in rows.nonzero()[0].tolist():
                    (call := calls[index])(None)
            else:
                for index in np.unique(rows.nonzero()[0]).tolist():
                    (call := calls[index])(rows[index])
        except Exception as error:
            if call is not None:
                error.add_note(f"in env {first + calls.index(call)}")
            raise

    return run


def _stacked(specs: Sequence[Composite]) -> Composite:
    """The spec of a batch. Its envs may differ in their bounds, and in nothing else."""
    out = specs[0].expand(len(specs), *specs[0].shape)
    first = specs[0].leaves()
    for index, spec in enumerate(specs[1:], 1):
        own = spec.leaves()
        if odd := sorted(own.keys() ^ first.keys()):
            raise SpecError(f"only one of env 0 and env {index} has {show(odd[0])}")
        for path, leaf in own.items():
            if (
                all(hasattr(x, "low") for x in (leaf, first[path]))
                and leaf.shape == first[path].shape
            ):
                out[path].low[index], out[path].high[index] = leaf.low, leaf.high
                leaf = leaf.clone()
                leaf.low, leaf.high = first[path].low, first[path].high
            if leaf != first[path]:
                raise SpecError(
                    f"{show(path)} is {own[path]} in env {index}, but {first[path]} in env 0"
                )
    return out


# Named functions, because `ParallelEnv` sends them to its workers.


class _Method:
    """Stands for a method in the answer to an attribute lookup."""


def _unbridged(env: EnvBase) -> EnvBase:
    return env.env if isinstance(env, Bridge) else env


def _get(env: EnvBase, name: str) -> Any:
    value = getattr(_unbridged(env), name)
    return _Method if callable(value) and hasattr(value, "__name__") else value


def _call(env: EnvBase, call: tuple[str, tuple[object, ...], dict[str, object]]) -> Any:
    name, args, kwargs = call
    return getattr(_unbridged(env), name)(*args, **kwargs)


def _offer(env: EnvBase, given: TensorDictBase | None) -> None:
    if isinstance(env, Bridge):
        env.offered = given


def _set_seed(env: EnvBase, seed: int) -> None:
    env.set_seed(seed)


def _train(env: EnvBase, mode: bool) -> None:
    env.train(mode)


def _state_dict(env: EnvBase) -> Any:
    return env.state_dict()


def _load_state_dict(env: EnvBase, state: Any) -> None:
    env.load_state_dict(state)


def _restored(env: EnvBase) -> bool:
    return env._restored
