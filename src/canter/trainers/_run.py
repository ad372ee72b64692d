"""A run's folder: its config, its metrics and its policies."""

import csv
import itertools
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from torch import nn

from canter._errors import UsageError
from canter._storage.atomic import atomic_write
from canter._storage.tree import load_tree, save_tree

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


def load_weights(policy: nn.Module, folder: Path, name: str) -> None:
    file = folder / f"{name}.safetensors"
    if not file.is_file():
        raise UsageError(f"{folder} has no {file.name}")
    try:
        policy.load_state_dict(load_tree(file, _POLICY))
    except RuntimeError as error:
        detail = " ".join(str(error).split("\n")[1:2]).strip()
        raise UsageError(f"{file} does not fit this env and config: {detail:.200}") from None
