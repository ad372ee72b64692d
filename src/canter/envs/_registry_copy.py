"""Lets a worker process make the Gymnasium envs that the user registered in this one."""

import contextlib
import pickle

import cloudpickle
import gymnasium


def registered() -> dict[str, bytes]:
    out = {}
    for name, spec in gymnasium.registry.items():
        if not str(spec.entry_point).startswith(("gymnasium.", "ale_py.")):
            with contextlib.suppress(Exception):  # it matters only if a worker asks for this env
                out[name] = cloudpickle.dumps(spec)
    return out


def register(specs: dict[str, bytes]) -> None:
    for name, spec in specs.items():
        with contextlib.suppress(Exception):
            gymnasium.registry.setdefault(name, pickle.loads(spec))
