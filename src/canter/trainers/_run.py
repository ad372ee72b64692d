"""A run's folder: its config, its metrics and its policies."""

import csv
import itertools
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from torch import nn

from canter._errors import UsageError, nearest
from canter._storage.atomic import atomic_write
from canter._storage.tree import load_tree, save_tree
from canter.trainers._code import UNNAMED, Reference
from canter.trainers.config import Config, Group

if TYPE_CHECKING:
    from canter.trainers.recipe import Recipe

CONFIG_VERSION = 1
_POLICY = "canter.policy"
_MAX_CONFIG_BYTES = 2**20


def refuse_if_taken(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists, and a run is never overwritten: choose another")


def fresh_folder(algorithm: str, env: str) -> Path:
    """An unused name under runs/."""
    name = re.sub(r"[^\w.-]+", "_", env.rpartition(":")[2])[:60]
    stem = f"{algorithm}-{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (Path("runs", stem + (f"-{n}" if n > 1 else "")) for n in itertools.count(1))
    return next(folder for folder in names if not folder.exists())


class RunFolder:
    def __init__(self, folder: Path, config: Mapping[str, Any], columns: Sequence[str]) -> None:
        try:
            text = yaml.safe_dump({"version": CONFIG_VERSION, **config}, sort_keys=False)
        except yaml.YAMLError:
            raise UsageError(
                "env_kwargs must be plain values to be saved with a run; "
                "pass a function that makes the env instead"
            ) from None
        refuse_if_taken(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.columns, self._has_header = folder, list(columns), False
        try:  # of two runs that start at once, only one can create this file
            (folder / "metrics.csv").touch(exist_ok=False)
        except FileExistsError:
            refuse_if_taken(folder)
            raise
        with atomic_write(folder / "config.yaml") as file:
            file.write(text.encode())

    def log(self, metrics: Mapping[str, float]) -> None:
        if not self._has_header:  # the first row also names what the user's hooks add
            self.columns += [name for name in metrics if name not in self.columns]
            # A spreadsheet would run a name that starts like a formula.
            self._write_row([re.sub(r"^(?=[=+\-@\t\r])", "'", name) for name in self.columns])
            self._has_header = True
        values = (metrics.get(name, "") for name in self.columns)
        self._write_row([f"{x:.7g}" if isinstance(x, float) else x for x in values])

    def _write_row(self, row: Sequence[Any]) -> None:
        with (self.folder / "metrics.csv").open("a", newline="") as file:
            csv.writer(file, lineterminator="\n").writerow(row)

    def save(self, policy: nn.Module, name: str) -> None:
        save_tree(policy.state_dict(), self.folder / f"{name}.safetensors", _POLICY)


def read_config(folder: Path) -> dict[str, Any]:
    file = folder / "config.yaml"
    if not file.is_file():
        raise UsageError(f"{folder} is no run folder: it has no config.yaml")
    if file.stat().st_size > _MAX_CONFIG_BYTES:
        raise UsageError(f"{file} is larger than 1 MiB, so it is no config")
    try:
        text = file.read_bytes()
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > 16:
            raise UsageError(f"{file} has more than 16 aliases")
        config = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"cannot read {file}: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or not {"version", "algorithm", "env"} <= config.keys():
        raise UsageError(f"{file} is no run's config: it must have version, algorithm and env")
    if (version := config.pop("version")) != CONFIG_VERSION:
        raise UsageError(f"{file} has format version {version}: upgrade canter")
    return {str(key): value for key, value in config.items()}


def open_config(
    folder: Path,
    *,
    trust_code: bool,
    env: str | Callable[..., Any] | None = None,
    unused: Collection[str] = (),
    **objects: Any,
) -> tuple[type["Recipe"], str | Callable[..., Any], Any]:
    """A run's recipe, env and config. Nothing is imported, and untrusted code is refused.

    `env` and `objects` replace the code that the run names. The keys in `unused`, which the
    caller will not follow, get their defaults.
    """
    from canter.trainers._registry import recipe_named  # the recipes import this module

    folder = folder.expanduser()
    saved = read_config(folder)
    recipe, named = recipe_named(str(saved.pop("algorithm"))), saved.pop("env")
    objects = {key: value for key, value in objects.items() if value is not None}
    if unknown := objects.keys() - saved.keys():
        raise TypeError(f'unknown keyword "{min(unknown)}"{nearest(min(unknown), saved)}')
    saved = {key: value for key, value in saved.items() if key not in {*unused, *objects}}
    lost = ["env"] if env is None and not isinstance(named, str) else []
    lost += [path[0] for path, value in _values(saved) if value == UNNAMED]
    if lost:
        raise UsageError(
            f"the {lost[0]} of {folder} was passed from Python: pass it again, as {lost[0]}=..."
        )
    config = recipe._config_class(**saved)
    if not trust_code:
        _refuse_code(folder, named if env is None else "", config)
    return recipe, named if env is None else env, config._updated(objects)


def _refuse_code(folder: Path, env: str, config: Config) -> None:
    references = [env, *(value for _, value in _values(config) if isinstance(value, Reference))]
    places = [name.rpartition(":")[0] for name in references if ":" in name]
    steps = [f"import {place}" for place in dict.fromkeys(places)]
    # A simulator may import a module, or run a program, that one of its arguments names.
    steps += [
        f"pass {'.'.join(path)}={value} to the env, which may import or run it"
        for path, value in _values({"env_kwargs": config.env_kwargs})
        if isinstance(value, str)
        and (re.search(r":\D|[/\\]", value) or path[-1].endswith(("path", "file", "dir", "args")))
    ]
    if steps:
        what = "".join(c if c.isprintable() else "?" for c in ", and ".join(steps))
        raise UsageError(
            f"opening {folder} would {what}; "
            "if you trust that code, pass --trust-code (in Python, trust_code=True)"
        )


def _values(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each single value of some settings, with the keys above it."""
    if isinstance(node, Group | Mapping):
        for key, value in dict(node).items():
            yield from _values(value, (*path, str(key)))
    elif isinstance(node, list | tuple):
        for value in node:
            yield from _values(value, path)
    else:
        yield path, node


def load_weights(policy: nn.Module, folder: Path, name: str) -> None:
    file = folder / f"{name}.safetensors"
    if not file.is_file():
        raise UsageError(f"{folder} has no {file.name}")
    try:
        policy.load_state_dict(load_tree(file, _POLICY))
    except RuntimeError as error:
        detail = " ".join(str(error).split("\n")[1:2]).strip()
        raise UsageError(f"{file} does not fit this env and config: {detail:.200}") from None
