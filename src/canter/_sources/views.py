"""What a trainer puts around an env without changing what the policy sees."""

from collections.abc import Iterator

from canter._trees import Saved, State
from canter.envs import EnvBase, SerialEnv, Transform, TransformedEnv
from canter.envs._in_place import Bridge
from canter.envs._plain_data.modules import ModuleData


class View(TransformedEnv):
    """A `TransformedEnv` whose transform has no state, so that its state is its env's."""

    def __init__(self, env: EnvBase, transform: Transform | None = None) -> None:
        super().__init__(env, transform)
        self.training = env.training

    def state_dict(self) -> State:  # type: ignore[override]
        return self.base_env.state_dict()

    def load_state_dict(self, state: Saved) -> None:  # type: ignore[override]
        self.base_env.load_state_dict(state)


class Remembering(View):
    """Its state also has the plain data of the user's classes, as that of an env in a batch has."""

    def __init__(self, env: EnvBase, data: ModuleData) -> None:
        super().__init__(env)
        self._data = data

    def state_dict(self) -> State:  # type: ignore[override]
        return {"remembering": super().state_dict(), "data": self._data.save()}

    def load_state_dict(self, state: Saved) -> None:  # type: ignore[override]
        self._data.load(state["data"] if "remembering" in state else None)
        super().load_state_dict(state.get("remembering", state))

    @property
    def _restored(self) -> bool:
        return super()._restored or self._data.restored


def remembering(env: EnvBase) -> EnvBase:
    data = ModuleData(env)
    return env if data.data is None else Remembering(env, data)


def is_own(transform: Transform) -> bool:
    return type(transform).__module__.startswith("canter.")


def chain_of(env: TransformedEnv) -> list[Transform]:
    return list(env._flat(env.transform))


def parts_of(env: EnvBase) -> Iterator[EnvBase]:
    """`env` and what lies inside it in this process, from the outside in. A batch has its first."""
    yield env
    if isinstance(env, TransformedEnv):
        yield from parts_of(env.base_env)
    elif isinstance(env, Bridge):
        yield from parts_of(env.env)
    elif isinstance(env, SerialEnv):
        yield from parts_of(env._envs[0])
