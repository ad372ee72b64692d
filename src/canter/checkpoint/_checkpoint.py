"""The states of several named things, in one file."""

import contextlib
import os
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, MutableMapping
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import torch
from torch import nn

from canter._errors import UsageError, nearest
from canter._storage import objects
from canter._storage.archive import read_archive, write_archive
from canter._storage.generators import forked, random_state, set_random_state
from canter._trees import GivenOptions, Saved, State
from canter.data import ReplayBuffer
from canter.data.specs.base import Device

CheckpointFormat: TypeAlias = Literal["directory", "archive"]
Place: TypeAlias = str | os.PathLike[str]

VERSION = 1
FILE_NAME = "checkpoint.canter"
_MISSING: Any = object()


class GlobalRNGState:
    """The global random generators of torch, numpy and Python, as a part of a `Checkpoint`.

    >>> import torch
    >>> from canter.checkpoint import GlobalRNGState
    >>> state, first = GlobalRNGState().state_dict(), torch.rand(())
    >>> GlobalRNGState().load_state_dict(state)
    >>> bool(torch.rand(()) == first)
    True
    """

    def state_dict(self) -> State:
        return random_state()

    def load_state_dict(self, state_dict: Saved) -> None:
        set_random_state(state_dict)


class Checkpoint:
    """Named components, saved together without pickle, so that a kill leaves one whole save.

    A component has `state_dict` and `load_state_dict`, or is a dict of plain data, which `load`
    refills. With `format="directory"` the path is a folder, and otherwise a file. `strict` says
    what `load` does about a component that the save lacks.

    >>> import tempfile
    >>> from torch import nn
    >>> from canter.checkpoint import Checkpoint
    >>> progress = {"frames": 7}
    >>> checkpoint = Checkpoint(policy=nn.Linear(3, 1), progress=progress)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = checkpoint.save(folder)
    ...     progress["frames"] = 0
    ...     _ = checkpoint.load(folder)
    >>> progress
    {'frames': 7}
    """

    def __init__(
        self,
        *,
        format: CheckpointFormat = "directory",
        strict: Literal["error", "warn", "ignore"] = "error",
        **components: object,
    ) -> None:
        if format not in ("directory", "archive") or strict not in ("error", "warn", "ignore"):
            raise UsageError(
                'format is "directory" or "archive", and strict is "error", "warn" or "ignore"; '
                f"got {format!r} and {strict!r}"
            )
        self.format, self.strict = format, strict
        self.components: dict[str, Any] = {}
        for name, component in components.items():
            self.register(name, component)

    def register(self, name: str, component: object) -> Self:
        if name in self.components:
            raise UsageError(f'the checkpoint already has a component "{name}"')
        if not (hasattr(component, "load_state_dict") or isinstance(component, MutableMapping)):
            raise TypeError(
                f'"{name}" is a {type(component).__name__}, which could not be restored: give it '
                "state_dict and load_state_dict, or put it in a dict"
            )
        self.components[name] = component
        return self

    def _chosen(self, names: Collection[str] | None) -> dict[str, Any]:
        for name in set(names or ()) - self.components.keys():
            raise UsageError(f'there is no component "{name}"{nearest(name, self.components)}')
        return {k: x for k, x in self.components.items() if names is None or k in names}

    def _calls(self) -> dict[str, Any]:
        """Each loss's counts, by which it is captured, and so rounds, as in an unbroken run."""
        parts = {name: getattr(x, "loss_module", x) for name, x in self.components.items()}
        return {
            f"{name}/{path}": module._calls
            for name, part in parts.items()
            for path, module in (part.named_modules() if isinstance(part, nn.Module) else ())
            if "_calls" in vars(module)
        }

    def save(self, path: Place, *, components: Collection[str] | None = None) -> Path:
        """Save all components, or those named. An earlier save stays whole until this one is."""
        file = Path(path, FILE_NAME) if self.format == "directory" else Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        saved: dict[str, object] = {}
        with contextlib.ExitStack() as stack:
            for name, part in self._chosen(components).items():
                if isinstance(part, ReplayBuffer):  # streamed, since it may not fit RAM twice
                    stack.enter_context(part._still())
                    saved[name] = part._state()
                else:
                    state = part.state_dict() if hasattr(part, "state_dict") else part
                    saved[name] = objects.encode([_plain(state)])
            calls = {name: dict(own.counts) for name, own in self._calls().items()}
            write_archive(file, {"version": VERSION, "components": saved, "calls": calls})
        return Path(path)

    def load(
        self,
        path: Place,
        *,
        components: Collection[str] | None = None,
        map_location: Device = None,
        tensor_load_kwargs: GivenOptions | None = None,
    ) -> list[str]:
        """Restore all components, or those named, and return the names of the restored ones.

        Each keeps its device, so `map_location` and `tensor_load_kwargs` have nothing to decide.
        """
        chosen, tree = self._chosen(components), _read(path)
        saved = tree["components"]
        if (missing := [name for name in chosen if name not in saved]) and self.strict != "ignore":
            message = f"{path} lacks {', '.join(missing)}; it has {', '.join(saved)}"
            if self.strict == "error":
                raise UsageError(message)
            warnings.warn(message, stacklevel=2)
        found = {name: part for name, part in chosen.items() if name in saved}
        generators = [name for name, part in found.items() if isinstance(part, GlobalRNGState)]
        with forked():  # envs draw numbers as they play their episodes again
            for name in (name for name in found if name not in generators):
                _restore(found[name], _decoded(saved[name]))
        for name, own in self._calls().items():
            if name.partition("/")[0] in found:
                own.counts = Counter(tree["calls"].get(name, {}))
        for name in generators:
            _restore(found[name], _decoded(saved[name]))
        return list(found)

    @staticmethod
    def read_component(
        path: Place, name: str, *, map_location: Device = None, default: object = _MISSING
    ) -> Any:
        """The saved state of one component, with its tensors on the CPU."""
        if name in (saved := _read(path)["components"]):
            return _decoded(saved[name])
        if default is _MISSING:
            raise UsageError(f'{path} has no component "{name}"{nearest(name, saved)}')
        return default


def _plain(state: Any) -> object:
    """With dicts for other mappings, such as the OrderedDict of a module."""
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return type(state)(map(_plain, state)) if type(state) in (list, tuple) else state


def _read(path: Place) -> State:
    file = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise UsageError(f"there is no checkpoint at {path}")
    tree = read_archive(file)
    if tree.get("version") != VERSION or "components" not in tree:
        raise UsageError(f"{file} is not a Checkpoint of version {VERSION}")
    return tree


def _decoded(saved: object) -> Any:
    return objects.decode(saved)[0] if isinstance(saved, torch.Tensor) else saved


def _restore(part: Any, state: Any) -> None:
    if hasattr(part, "load_state_dict"):
        part.load_state_dict(state)
    else:
        part.clear()
        part.update(state)


def save_render_checkpoint(
    path: Place | None,
    model: nn.Module,
    *,
    env_metadata: Mapping[str, object] | None = None,
    frames: int | None = None,
    metrics: Mapping[str, object] | None = None,
    config: Mapping[str, object] | None = None,
    format: CheckpointFormat | None = None,
) -> Path | None:
    """Save a policy's weights and what describes it, as a `Checkpoint`. Without a path, do nothing.

    >>> import tempfile
    >>> from torch import nn
    >>> from canter.checkpoint import Checkpoint, save_render_checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = save_render_checkpoint(f"{folder}/policy", nn.Linear(3, 1), frames=100)
    ...     list(Checkpoint.read_component(file, "policy"))
    ['weight', 'bias']
    """
    if not path:
        return None
    return Checkpoint(
        format=format or "archive",
        policy=model,
        environment_metadata=dict(env_metadata or {}),
        trainer_state={"collected_frames": frames},
        metrics=dict(metrics or {}),
        config=dict(config or {}),
    ).save(path)
