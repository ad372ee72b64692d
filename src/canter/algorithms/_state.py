"""Finding an algorithm's modules, optimisers and other state, by walking its attributes."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from canter._config.base import Group
from canter._learner.learner import Learner
from canter._trees import Saved, State
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm, Stateful
from canter.envs._plain_data import PlainData, warn_of
from canter.envs._plain_data.objects import IDLE, has_own_state, is_users
from canter.objectives import LossModule

# What a module's `state_dict` has, and canter's own attributes of a loss.
_SKIPPED = {"_parameters", "_buffers", "_modules", *vars(LossModule())}


def is_stateful(value: object) -> bool:
    has_both = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_both and not isinstance(value, type)


def stateful_parts(algorithm: Algorithm) -> dict[str, Stateful]:
    """Each thing with a `state_dict`, by the first path that leads to it."""
    seen: set[int] = {id(algorithm)}

    def walk(path: str, value: Any) -> Iterator[tuple[str, Stateful]]:
        if id(value) in seen or isinstance(value, (int, float, str, Tensor, Group, EnvSpecs)):
            return
        seen.add(id(value))
        inside: Mapping[Any, object] = {}
        if is_stateful(value):
            yield path, value
        if isinstance(value, Learner):  # a target updater may count its steps
            inside = {i: getattr(x.after, "__self__", None) for i, x in enumerate(value.phases)}
        elif isinstance(value, dict):
            inside = value
        elif isinstance(value, list | tuple | deque):
            inside = dict(enumerate(value))
        elif is_users(type(value)) and not isinstance(value, IDLE):
            inside = {k: x for k, x in getattr(value, "__dict__", {}).items() if k not in _SKIPPED}
        for key, item in inside.items():
            yield from walk(f"{path}.{key}", item)

    return dict(pair for name, value in vars(algorithm).items() for pair in walk(name, value))


def learners_in(algorithm: Algorithm) -> list[Learner]:
    return [x for x in stateful_parts(algorithm).values() if isinstance(x, Learner)]


def modules_in(algorithm: Algorithm) -> dict[nn.Module, str]:
    """Every module at any depth, with its path."""
    found: dict[nn.Module, str] = {}
    for path, part in stateful_parts(algorithm).items():
        if isinstance(root := part.loss if isinstance(part, Learner) else part, nn.Module):
            for name, module in root.named_modules(prefix=path):
                found.setdefault(module, name)
    return found


def optimizers_in(algorithm: Algorithm) -> list[Optimizer]:
    found = [phase.optimizer for learner in learners_in(algorithm) for phase in learner.phases]
    found += [x for x in stateful_parts(algorithm).values() if isinstance(x, Optimizer)]
    return list(dict.fromkeys(found))


class _Counters(PlainData):
    keeps_unchanged_numbers = False  # one that was copied from the config follows it on resuming

    def is_idle(self, thing: object) -> bool:
        return super().is_idle(thing) or is_stateful(thing) or isinstance(thing, Group | EnvSpecs)


class AlgorithmState:
    """An algorithm's part of a checkpoint. Make it while the algorithm is new."""

    def __init__(self, algorithm: Algorithm, saved_elsewhere: Sequence[nn.Module] = ()) -> None:
        self.algorithm = algorithm
        self._elsewhere = {x for module in saved_elsewhere for x in module.modules()}
        own = [x for x in modules_in(algorithm) if x not in self._elsewhere and is_users(type(x))]
        self._counters = _Counters([algorithm, *(x for x in own if not has_own_state(x))], _SKIPPED)

    def _parts(self) -> dict[str, Stateful]:
        """Without those that the state of another has."""
        parts, covered = stateful_parts(self.algorithm), set[object](self._elsewhere)
        for part in parts.values():
            if isinstance(part, Learner):
                covered |= {*part.loss.modules(), *(phase.optimizer for phase in part.phases)}
            elif isinstance(part, nn.Module):
                covered |= set(part.modules()) - {part}
        held = set(map(id, covered))
        return {path: part for path, part in parts.items() if id(part) not in held}

    def state_dict(self) -> State:
        parts = {path: part.state_dict() for path, part in self._parts().items()}
        return {"parts": parts, "counters": self._counters.save()}

    def load_state_dict(self, state: Saved) -> None:
        parts, name = self._parts(), type(self.algorithm).__name__
        if odd := parts.keys() ^ state["parts"].keys():
            raise KeyError(f"only one of it and a new {name} has {min(odd)}: make that in __init__")
        for path, part in parts.items():
            part.load_state_dict(state["parts"][path])
        warn_of(self._counters.load(state["counters"]), name)
