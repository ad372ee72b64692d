"""The state of a VMAS simulator, which lies in the attributes of its many objects."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from canter._trees import Saved, State


def _objects(env: Any) -> Iterator[tuple[str, Any]]:
    """The simulator, its scenario, and each object of VMAS's that they reach, by a lasting name."""
    pending = [(f"entity {i}", entity) for i, entity in enumerate(env.world.entities)]
    pending += [("world", env.world), ("scenario", env.scenario), ("env", env)]
    seen = {id(thing) for _, thing in pending}
    for name, thing in pending:  # which grows
        yield name, thing
        for key, value in sorted(vars(thing).items()):
            for place, part in _inside(f"{name}.{key}", value):
                packages = {kind.__module__.partition(".")[0] for kind in type(part).__mro__}
                is_state = "vmas" in packages and "enum" not in packages and key != "viewer"
                if is_state and hasattr(part, "__dict__") and id(part) not in seen:
                    seen.add(id(part))
                    pending.append((place, part))


def _inside(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list | tuple | dict):
        for index, part in enumerate(value.values() if isinstance(value, dict) else value):
            yield from _inside(f"{name}.{index}", part)
    else:
        yield name, value


class _NotData(Exception):
    pass


def _encoded(value: object, entities: dict[int, int]) -> object:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if value is None or type(value) in (bool, int, float):
        return value
    if id(value) in entities:  # a scenario may pick an agent's goal anew in each episode
        return {"entity": entities[id(value)]}
    if type(value) is list:
        return [_encoded(part, entities) for part in value]
    if type(value) is dict:
        pairs = [[k if type(k) is str else _encoded(k, entities), x] for k, x in value.items()]
        return {"dict": [[key, _encoded(part, entities)] for key, part in pairs]}
    raise _NotData


def _decoded(value: Any, env: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(env.device, copy=True)
    if isinstance(value, list):
        return [_decoded(part, env) for part in value]
    if isinstance(value, dict):
        if "entity" in value:
            return env.world.entities[value["entity"]]
        return dict(_decoded(value["dict"], env))
    return value


def save_world(env: Any) -> State:
    entities = {id(entity): i for i, entity in enumerate(env.world.entities)}
    state: State = {}
    for name, thing in _objects(env):
        state[name] = {}
        for key, value in vars(thing).items():
            if thing is env and key != "steps":  # the rest is settings, and its window
                continue
            try:
                state[name][key] = _encoded(value, entities)
            except _NotData:
                continue
    return state


def load_world(env: Any, state: Saved) -> None:
    objects = dict(_objects(env))
    if objects.keys() != state.keys() or state["env"]["steps"].shape != env.steps.shape:
        raise ValueError("the state is of another VMAS scenario, or of another number of envs")
    for name, thing in objects.items():
        vars(thing).update({key: _decoded(value, env) for key, value in state[name].items()})
