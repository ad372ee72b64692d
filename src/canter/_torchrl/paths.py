"""TorchRL's module paths. Each is a view of the canter modules in which its names live."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_VIEWS = {
    "checkpoint": "render",
    "collectors collectors.base": "collectors.collectors collectors.utils",
    "data": "data.tensor_specs data.postprocs data.postprocs.postprocs",
    "data.datasets": "data.datasets.d4rl data.datasets.minari_data",
    "data.replay_buffers": "data.replay_buffers.replay_buffers",
    "envs": "envs.common envs.batched_envs envs.env_creator",
    "envs.transforms envs.transforms.base": "envs.transforms.transforms",
    "modules": (
        "modules.distributions.continuous modules.distributions.discrete "
        "modules.models modules.models.models modules.models.multiagent "
        "modules.models.batchrenorm modules.models.exploration modules.tensordict_module "
        "modules.tensordict_module.actors modules.tensordict_module.common "
        "modules.tensordict_module.exploration modules.tensordict_module.rnn "
        "modules.tensordict_module.sequence"
    ),
    "modules.networks": "trainers.helpers trainers.helpers.models",
    "objectives": "objectives.utils objectives.multiagent objectives.multiagent.qmixer",
    "objectives.value": "objectives.value.advantages",
    "record": "record.recorder",
    "record.loggers": "record.loggers.utils",
    "trainers": "trainers.trainers",
    "utils": "_utils",
}
PATHS = {
    f"canter.{path}": [f"canter.{home}" for home in homes.split()]
    for homes, paths in _VIEWS.items()
    for path in paths.split()
}


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in PATHS else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = [importlib.import_module(name) for name in PATHS[module.__name__]]
        for home in reversed(homes):
            vars(module).update(
                (name, value)
                for name, value in vars(home).items()
                if not name.startswith("__") and not isinstance(value, ModuleType)
            )


def install() -> None:
    sys.meta_path.append(_Finder())
